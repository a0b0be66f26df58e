"""Finds ductal carcinoma in situ in H&E whole-slide images. For research, not diagnosis."""

import lazy_loader

__version__ = "0.2.0"

# The names in __init__.pyi are imported on first use, so that `gpudcis --help` does not load the array libraries.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
