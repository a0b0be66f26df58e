"""Result files: a directory for each slide, and the worklist of a batch."""

import lazy_loader

# Imported on first use, so that a process that only writes the worklist does not load the imaging libraries.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
