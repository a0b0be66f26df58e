"""Installation checks, CPU and GPU parity, and synthetic slides."""
