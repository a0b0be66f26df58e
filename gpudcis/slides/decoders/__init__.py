"""Decoder selection, and the NVIDIA libraries that can decode in place of a `TileSource`."""
