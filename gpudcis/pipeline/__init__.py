"""The detector, which runs the three stages on one slide and builds its result."""
