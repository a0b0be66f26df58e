"""Annotation formats, each converted to and from one coordinate frame: level-0 pixels of the uncropped slide."""

from gpudcis.annotations.annotation import Annotation
from gpudcis.annotations.formats import asap, imagescope, qupath
from gpudcis.annotations.masks import read_mask
from gpudcis.annotations.outlines import Outlines, check_on_tissue, read_outlines
from gpudcis.annotations.reader import read_annotations

__all__ = [
    "Annotation",
    "Outlines",
    "asap",
    "check_on_tissue",
    "imagescope",
    "qupath",
    "read_annotations",
    "read_mask",
    "read_outlines",
]
