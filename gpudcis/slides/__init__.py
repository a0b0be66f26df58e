"""Slide reading: any supported file in, RGB at a requested pixel size out, on the device."""

import lazy_loader

# Loaded on first use, so that listing files does not import the array libraries. The names are in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
