"""File formats, each of which exposes a slide as a `TileSource`."""
