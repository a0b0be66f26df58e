"""Persistent state in the output directory: result directories, their metadata and the journal."""
