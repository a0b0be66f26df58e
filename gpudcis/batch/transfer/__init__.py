"""Transfers in the background: downloads of remote slides, and delivery of results."""
