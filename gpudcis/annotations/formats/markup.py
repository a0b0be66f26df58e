"""Reading and writing that the two XML formats share."""

import re
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, ParseError, indent

import numpy as np
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from gpudcis.annotations.annotation import Annotation, AnnotationFormatError
from gpudcis.annotations.geometry import parse_points

_ILLEGAL_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_CAPTION = re.compile(r"Region \d+(?: \((.*)\))?")
_MEASUREMENT = re.compile(r"([^;=]+)=(-?\d+(?:\.\d+)?(?:e[+-]\d+)?)")


def read_xml(path: Path) -> Element:
    """Return the root element of the file at `path`, without namespaces.

    Raises `AnnotationFormatError` for invalid XML, and for entities, which can read other files or exhaust memory.
    """
    try:
        root = fromstring(path.read_bytes())
    except DefusedXmlException as error:
        raise AnnotationFormatError(
            "declares XML entities, which are not read; save it again from the viewer"
        ) from error
    except (ParseError, LookupError, ValueError) as error:
        raise AnnotationFormatError(f"not valid XML ({error}); save it again from the viewer") from error
    if root.tag.startswith("{"):
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
    return root


def write_xml(path: Path, root: Element) -> None:
    """Write `root` to `path` as indented UTF-8."""
    indent(root, "\t")
    ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def sanitize_text(text: str) -> str:
    """Return `text` with U+FFFD in place of the characters that XML cannot hold."""
    return _ILLEGAL_CHARACTERS.sub("\ufffd", text)


def parse_vertices(vertices: Iterable[Element]) -> np.ndarray:
    """Return the X and Y attributes of `vertices` as an (n, 2) array. Some locales write decimal commas."""
    try:
        return parse_points([[float(vertex.attrib[axis].replace(",", ".")) for axis in "XY"] for vertex in vertices])
    except (KeyError, ValueError) as error:
        raise AnnotationFormatError(
            f"a vertex has no usable X and Y ({error}); save it again from the viewer"
        ) from error


def format_caption(number: int, annotation: Annotation) -> str:
    """Return a name that carries the measurements. It omits the class, which a reviewer may change."""
    measurements = "; ".join(f"{name}={value:.6g}" for name, value in annotation.finite_measurements.items())
    return sanitize_text(f"Region {number} ({measurements})" if measurements else f"Region {number}")


def parse_caption(text: str) -> dict[str, float] | None:
    """Return the measurements in a caption from `format_caption`; None for any other text."""
    match = _CAPTION.fullmatch(text)
    if match is None:
        return None
    items = (_MEASUREMENT.fullmatch(item.strip()) for item in (match[1] or "").split(";"))
    return {item[1]: float(item[2]) for item in items if item}
