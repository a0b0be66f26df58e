"""A region of interest from an annotation file."""

from pathlib import Path

import shapely

from gpudcis.annotations.geometry import get_polygons
from gpudcis.annotations.reader import read_annotations
from gpudcis.config.labels import LabelSettings
from gpudcis.errors import InputError, SlideError
from gpudcis.slides.info import SlideInfo

MIN_ON_SLIDE_FRACTION = 0.5
_SUFFIXES = (".geojson", ".json", ".xml")


def find_roi_file(roi_path: Path | str, slide_path: Path | str) -> Path:
    """Return `roi_path`, or if it is a directory, its annotation file for the slide at `slide_path`.

    That file has the slide's name, with or without the slide's extensions: `a.geojson` or `a.ome.tif.xml` for
    `a.ome.tif`. A relative `slide_path` selects the subdirectory of the same name, if there is one. Raises `SlideError`
    unless there is exactly one such file.
    """
    roi_path, name = Path(roi_path), Path(slide_path).name
    if not roi_path.is_dir():
        return roi_path
    if not Path(slide_path).is_absolute() and (roi_path / slide_path).parent.is_dir():
        roi_path = (roi_path / slide_path).parent
    stem = Path(name).stem
    stems = dict.fromkeys([name, stem, stem.removesuffix(".ome")])
    candidates = (
        roi_path / f"{stem}{case(suffix)}" for stem in stems for suffix in _SUFFIXES for case in (str, str.upper)
    )
    matches = list({path.stat().st_ino: path for path in candidates if path.is_file()}.values())
    if len(matches) != 1:
        actual = " and ".join(path.name for path in matches) or "none"
        raise SlideError(
            f"{roi_path}: expected one region of interest for {name}, such as {stem}.geojson; found {actual}"
        )
    return matches[0]


def read_roi(path: Path | str, info: SlideInfo) -> shapely.Geometry:
    """Return the union of the file's polygons, less those of class `Ignore`, in level-0 pixels of the slide of `info`.

    A file with only `Ignore` polygons selects the rest of the slide. Raises `SlideError` if the file is invalid, or if
    the region is empty or mostly off the slide.
    """
    try:
        annotations = read_annotations(path, info)
    except InputError as error:
        raise SlideError(str(error)) from error
    if not annotations:
        raise SlideError(f"{path}: has no polygon to use as the region of interest; outline an area")
    slide, labels = shapely.box(0, 0, info.width, info.height), LabelSettings()
    included: list[shapely.Geometry] = []
    ignored: list[shapely.Geometry] = []
    for annotation in annotations:
        (ignored if labels.resolve_class(annotation.name) == "ignore" else included).append(annotation.outline)
    roi = shapely.union_all(included or [slide])
    if (fraction := roi.intersection(slide).area / roi.area) < MIN_ON_SLIDE_FRACTION:
        raise SlideError(
            f"{path}: {1 - fraction:.0%} of the region of interest lies outside the slide of {info.width} × "
            f"{info.height} pixels; check that the file belongs to this slide and was exported at full resolution"
        )
    polygons = get_polygons(roi.intersection(slide).difference(shapely.union_all(ignored)))
    if not polygons:
        raise SlideError(f"{path}: its Ignore outlines cover the whole region of interest; remove them")
    return shapely.union_all(polygons)
