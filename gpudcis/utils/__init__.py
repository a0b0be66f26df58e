"""Utilities that are independent of slides and DCIS."""
