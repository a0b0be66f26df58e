"""Training a model bundle from labelled slides."""
