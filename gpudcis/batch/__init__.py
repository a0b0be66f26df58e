"""Batch analysis: slide discovery, scheduling, worker processes and the state of the output directory."""
