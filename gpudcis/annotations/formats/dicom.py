"""DICOM bulk annotations, in pixels of the slide's finest image. There are no holes, so they are written filled."""

import math
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import shapely
from pydicom.sr.coding import Code

from gpudcis import __version__
from gpudcis.annotations.annotation import Annotation, AnnotationFormatError, get_class_color
from gpudcis.annotations.geometry import build_polygon, parse_points, snap_to_grid
from gpudcis.errors import SlideError
from gpudcis.slides.discovery import find_slides, list_slide_files
from gpudcis.slides.formats.dicom_instance import get_pixel_size, is_volume, read_header
from gpudcis.slides.info import SlideInfo

_MANUFACTURER = "gpudcis"
_PRIVATE_SCHEME = "99GPUDCIS"
_TISSUE = Code("85756007", "SCT", "Tissue")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_UNITS = {"mm2": Code("mm2", "UCUM", "square millimeter"), "mm": Code("mm", "UCUM", "millimeter")}
_NO_UNITS = Code("1", "UCUM", "no units")
# highdicom needs these, and de-identified or converted slides often lack them.
_REQUIRED_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "FrameOfReferenceUID"),
)

type Part = tuple[np.ndarray, dict[str, float]]


def write_annotations(path: Path, annotations: Iterable[Annotation], info: SlideInfo, slide_path: Path) -> None:
    """Write a group per class to `path`, in the study of the DICOM slide at `slide_path`, with its patient's identity.

    The format cannot be empty, so without outlines no file is written. Raises `SlideError` if the slide's header cannot
    be copied.
    """
    classes: dict[str, list[Part]] = {}
    for annotation in annotations:
        for part in snap_to_grid(annotation.outline):
            # DICOM asks for clockwise rings, which with y pointing down are Shapely's anticlockwise ones.
            ring = shapely.remove_repeated_points(shapely.orient_polygons(part).exterior)
            points = shapely.get_coordinates(ring)[:-1]
            classes.setdefault(annotation.name, []).append((points, annotation.finite_measurements))
    if not classes:
        return
    # The libraries' warnings about the slide's own header quote the patient's name.
    with warnings.catch_warnings(action="ignore"):
        groups = [_build_group(number, name, parts) for number, (name, parts) in enumerate(classes.items(), 1)]
        try:
            dataset = highdicom.ann.MicroscopyBulkSimpleAnnotations(
                source_images=[_read_base_level_header(slide_path, info)],
                annotation_coordinate_type="2D",
                annotation_groups=groups,
                series_instance_uid=highdicom.UID(),
                series_number=1,
                sop_instance_uid=highdicom.UID(),
                instance_number=1,
                manufacturer=_MANUFACTURER,
                manufacturer_model_name=_MANUFACTURER,
                software_versions=__version__,
                device_serial_number=_MANUFACTURER,
                content_description="For research, not diagnosis",
                specific_character_set="ISO_IR 192",
            )
        except (AttributeError, LookupError, OSError, ValueError) as error:
            raise SlideError(
                f"{slide_path}: its header cannot be copied into DICOM annotations ({error}); "
                "take dicom out of output.formats"
            ) from error
        dataset.save_as(path)


def _read_base_level_header(slide_path: Path, info: SlideInfo) -> pydicom.Dataset:
    headers = []
    for file_path in list_slide_files(find_slides(slide_path)[0] if slide_path.is_dir() else slide_path):
        with file_path.open("rb") as file:
            header = read_header(file)
        size = header.get("TotalPixelMatrixColumns"), header.get("TotalPixelMatrixRows")
        if size == (info.width, info.height) and is_volume(header):
            headers.append(header)
    if not headers:
        raise ValueError(f"no image has {info.width} × {info.height} pixels")
    header = min(headers, key=lambda candidate: get_pixel_size(candidate) or (0, 0))
    header.decode()
    for keyword in _REQUIRED_KEYWORDS:
        header.setdefault(keyword, "")
    # The files of a concatenation are parts of one image, and references name that image.
    header.SOPInstanceUID = header.get("SOPInstanceUIDOfConcatenationSource") or header.SOPInstanceUID
    return header


def _build_group(number: int, name: str, parts: list[Part]) -> highdicom.ann.AnnotationGroup:
    measurements = [
        highdicom.ann.Measurements(
            name=_build_private_code(key),
            values=np.array([values.get(key, math.nan) for _, values in parts]),
            unit=_UNITS.get(key.rpartition(" ")[2], _NO_UNITS),
        )
        for key in dict.fromkeys(key for _, values in parts for key in values)
    ]
    return highdicom.ann.AnnotationGroup(
        number=number,
        uid=highdicom.UID(),
        label=name,
        annotated_property_category=_TISSUE,
        annotated_property_type=_build_private_code(name),
        graphic_type="POLYGON",
        graphic_data=[points for points, _ in parts],
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            _MANUFACTURER, _ARTIFICIAL_INTELLIGENCE, __version__
        ),
        measurements=measurements or None,
        display_color=highdicom.color.CIELabColor.from_rgb(*get_class_color(name)),
    )


def _build_private_code(meaning: str) -> Code:
    """A detector's class is no diagnosis, so it gets no diagnostic code."""
    return Code(meaning.upper().replace(" ", "_"), _PRIVATE_SCHEME, meaning)


def read_annotations(path: Path) -> Iterator[Annotation]:
    """Yield the annotations in a file from `write_annotations`. Raises `AnnotationFormatError`.

    Files from other programs are refused: their coordinates may refer to a coarser level, whose scale they do not
    state.
    """
    try:
        dataset = highdicom.ann.annread(path)
        if dataset.Manufacturer != _MANUFACTURER:
            raise AnnotationFormatError("only DICOM annotations that gpudcis wrote are read; export these as GeoJSON")
        for group in dataset.get_annotation_groups():
            names, values, _ = group.get_measurements()
            for points, row in zip(group.get_graphic_data("2D"), values.tolist(), strict=True):
                measurements = {
                    name.meaning: value for name, value in zip(names, row, strict=True) if math.isfinite(value)
                }
                yield Annotation(build_polygon(parse_points(points)), group.label, measurements)
    except (pydicom.errors.InvalidDicomError, AttributeError, EOFError, LookupError, ValueError) as error:
        raise AnnotationFormatError("not a complete file of DICOM bulk annotations; write it again") from error
