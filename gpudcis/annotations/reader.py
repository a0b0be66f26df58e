"""Reading any annotation format into the slide's coordinate frame."""

from collections.abc import Iterator
from pathlib import Path

import shapely

from gpudcis.annotations.annotation import Annotation, AnnotationFormatError
from gpudcis.annotations.formats import asap, imagescope, markup, qupath
from gpudcis.errors import InputError
from gpudcis.slides.info import SlideInfo

MAX_BYTES = 128 << 20
MAX_ANNOTATIONS = 200_000
_SHAPE_TOKENS = (b'"coordinates"', b"<Coordinates", b"<Vertices")


def read_annotations(path: Path | str, info: SlideInfo) -> list[Annotation]:
    """Return the valid polygons in the file at `path`, with class names as written. Raises `InputError`."""
    return [annotation for annotation in read_shapes(Path(path), info) if annotation.outline.area > 0]


def read_shapes(path: Path, info: SlideInfo) -> list[Annotation]:
    """Return what `read_annotations` does, and also the file's points and lines as multipoints."""
    try:
        _check_limits(path)
        return [annotation for annotation in _parse_file(path, info) if not annotation.outline.is_empty]
    except OSError as error:
        raise InputError(f"{path}: cannot read the annotations: {error.strerror}") from error
    except AnnotationFormatError as error:
        raise InputError(f"{path}: {error}") from error
    except shapely.errors.GEOSException as error:
        raise InputError(f"{path}: an outline cannot be repaired ({str(error).strip()}); draw it again") from error


def _check_limits(path: Path) -> None:
    """Shapes are counted before the file is parsed, so that a refusal is quick."""
    if path.stat().st_size > MAX_BYTES:
        raise AnnotationFormatError(
            f"larger than the limit of {MAX_BYTES >> 20} MB; export the annotations without cells"
        )
    if max(map(path.read_bytes().count, _SHAPE_TOKENS)) > MAX_ANNOTATIONS:
        raise AnnotationFormatError(
            f"more than the limit of {MAX_ANNOTATIONS:,} shapes; export the annotations without cells"
        )


def _parse_file(path: Path, info: SlideInfo) -> Iterator[Annotation]:
    match path.suffix.lower():
        case ".geojson" | ".json":
            return qupath.parse_annotations(path.read_bytes(), info)
        case ".xml":
            root = markup.read_xml(path)
            if root.tag == asap.ROOT_TAG:
                return asap.parse_annotations(root)
            if root.tag == imagescope.ROOT_TAG and all(layer.find("Regions") is not None for layer in root):
                return imagescope.parse_annotations(root)
            raise AnnotationFormatError(
                f"this <{root.tag}> is neither ASAP nor ImageScope XML; export it as one, or as GeoJSON"
            )
        case ".dcm":
            from gpudcis.annotations.formats import dicom  # highdicom is slow to import.

            return dicom.read_annotations(path)
        case _:
            raise AnnotationFormatError(
                "not an annotation format; use QuPath's .geojson, or the .xml of ASAP or ImageScope"
            )
