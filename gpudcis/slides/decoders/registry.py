"""The decoders, in the order in which they are tried."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from gpudcis.errors import SlideError
from gpudcis.kernels.device import Device
from gpudcis.slides.base import TileSource, UnsupportedFormatError, make_truncation_error
from gpudcis.slides.decoders.cross_check import find_lost_boxes, measure_color_difference
from gpudcis.slides.decoders.cuda_jpeg import CudaJpegReader
from gpudcis.slides.decoders.nvidia import CuCimCudaReader, CuCimReader, NvImageCodecReader
from gpudcis.slides.decoders.validation import COLOR_TOLERANCE, ReaderFactory, ValidatingReader
from gpudcis.slides.discovery import (
    ARCHIVE_SUFFIXES,
    CZI_SIGNATURE,
    MRXS_INDEX_NAME,
    UNREADABLE_SUFFIXES,
    get_suffix,
    is_dicom,
)
from gpudcis.slides.formats.image import open_image
from gpudcis.slides.formats.openslide import OpenSlideSource, detect_vendor
from gpudcis.slides.formats.tiff import PLAIN_VENDORS, is_tiff, open_tiff
from gpudcis.slides.slide import HostReader, RegionReader
from gpudcis.slides.tile_cache import TileCache


class Decoder(NamedTuple):
    """An entry of `DECODERS`."""

    open: Callable[[Path], TileSource]
    """Parses the file's layout and decodes on the host. Raises `UnsupportedFormatError`."""
    reader: ReaderFactory | None = None
    """A library that decodes instead of the source. Unless requested by name, it is tried only on a GPU."""
    kernel_reader: Callable[[HostReader], RegionReader] | None = None
    """CUDA kernels that decode instead of the source, and validate the tiles themselves."""


def open_dicom(path: Path) -> TileSource:
    """Open the DICOM series that contains `path`. Raises `UnsupportedFormatError` for other formats."""
    if not is_dicom(path):
        raise UnsupportedFormatError("not a DICOM file")
    from gpudcis.slides.formats.dicom import DicomSource  # pydicom is slow to import.

    return DicomSource(path)


def open_zarr(path: Path) -> TileSource:
    """Open the OME-Zarr directory `path`. Raises `UnsupportedFormatError` for a file."""
    if not path.is_dir():
        raise UnsupportedFormatError("not an OME-Zarr directory")
    from gpudcis.slides.formats.ome_zarr import OmeZarrSource  # zarr is slow to import.

    return OmeZarrSource(path)


def open_czi(path: Path) -> TileSource:
    """Open the CZI file at `path` with czifile. Raises `UnsupportedFormatError` for other formats."""
    with path.open("rb") as file:
        if file.read(len(CZI_SIGNATURE)) != CZI_SIGNATURE:
            raise UnsupportedFormatError("not a CZI file")
    from gpudcis.slides.formats.czi import CziSource

    return CziSource(path)


def open_with_openslide(path: Path) -> TileSource:
    """Open `path` with OpenSlide. Raises `UnsupportedFormatError` if it cannot, or if it follows a wrong colour tag."""
    source = OpenSlideSource(path)
    if source.format not in ("dicom", *PLAIN_VENDORS):
        return source
    try:
        reference = open_dicom(path) if source.format == "dicom" else open_tiff(path)
    except (UnsupportedFormatError, SlideError):
        return source
    with closing(reference):
        if measure_color_difference(source, reference) > COLOR_TOLERANCE:
            source.close()
            raise UnsupportedFormatError("it gives wrong colours for this slide")
        if source.format == "aperio":  # OpenSlide copies such gaps into the reduced levels, which hides them.
            source.lost_boxes = find_lost_boxes(reference)
    return source


# The fastest first. `tiff` reads every file that `cucim-cuda` does, so the latter runs only when requested.
DECODERS = {
    "cuda-jpeg": Decoder(open_tiff, kernel_reader=CudaJpegReader),
    "nvimgcodec": Decoder(open_tiff, NvImageCodecReader),
    "cucim": Decoder(open_tiff, CuCimReader),
    "tiff": Decoder(open_tiff),
    "cucim-cuda": Decoder(open_tiff, CuCimCudaReader),
    "dicom": Decoder(open_dicom),
    "image": Decoder(open_image),
    "zarr": Decoder(open_zarr),
    "openslide": Decoder(open_with_openslide),
    "czi": Decoder(open_czi),
}


def select_decoder(path: Path, device: Device, requested_name: str) -> tuple[TileCache, RegionReader]:
    """Open `path` with the decoder `requested_name`, or for `auto` the first that reads it with correct colours.

    Raises `SlideError` with the cause if no decoder can.
    """
    is_requested = requested_name != "auto"
    names = (
        [requested_name]
        if is_requested
        else [name for name, decoder in DECODERS.items() if device.cuda or not decoder.reader]
    )
    opened: dict[Callable[[Path], TileSource], TileCache] = {}
    rejections: dict[str, str] = {}
    try:
        _check_file(path)
        for name in names:
            opener, reader, kernel_reader = DECODERS[name]
            try:
                if path.is_dir() and opener is not open_zarr:
                    raise UnsupportedFormatError("it reads only files")
                if opener not in opened:
                    opened[opener] = TileCache(opener(path))
                host = HostReader("tiff" if reader or kernel_reader else name, opened[opener], device)
                region_reader = kernel_reader(host) if kernel_reader else host
                if reader:
                    region_reader = ValidatingReader(name, reader, host, is_requested)
            except UnsupportedFormatError as error:
                rejections[name] = str(error)
            else:
                return opened.pop(opener), region_reader
    except OSError as error:
        raise SlideError(f"{path}: cannot be read: {error.strerror}") from error
    finally:
        for tile_cache in opened.values():
            tile_cache.close()
    if is_requested:
        raise SlideError(
            f"{path}: the decoder {requested_name} cannot read it ({rejections[requested_name]}): "
            "set reading.decoder to auto"
        )
    raise _make_unreadable_error(path, rejections)


def _check_file(path: Path) -> None:
    if not path.exists():
        raise SlideError(f"{path}: no such file")
    if path.is_dir():
        return
    if not path.is_file():
        raise SlideError(f"{path}: is not a regular file")
    if not path.stat().st_size:
        raise make_truncation_error(path)
    suffix = get_suffix(path)
    if path.name == MRXS_INDEX_NAME:
        raise SlideError(f"{path}: its slide file is missing: put {path.parent.name}.mrxs beside this directory")
    if suffix in ARCHIVE_SUFFIXES:
        raise SlideError(f"{path}: is compressed or an archive ({suffix}): extract the slide first")
    if suffix == ".mrxs" and not (path.with_suffix("") / MRXS_INDEX_NAME).is_file():
        raise SlideError(
            f"{path}: its data directory is missing: put the directory {path.stem}, with all its files, beside it"
        )
    # A VSI file is a TIFF that holds only previews.
    if suffix in UNREADABLE_SUFFIXES:
        raise SlideError(f"{path}: {suffix} files cannot be read: export the slide as OME-TIFF, SVS or DICOM")


def _make_unreadable_error(path: Path, rejections: dict[str, str]) -> SlideError:
    if is_dicom(path):
        cause = rejections["dicom"]
    elif detect_vendor(path) not in PLAIN_VENDORS:
        cause = rejections["openslide"]
    elif get_suffix(path) == ".mrxs" and path.suffix != ".mrxs":
        return SlideError(f"{path}: OpenSlide needs exactly the extension .mrxs: rename it to {path.stem}.mrxs")
    elif is_tiff(path):
        cause = rejections["tiff"]
    else:
        return SlideError(f"{path}: unknown format: give a scanner's slide file, TIFF, DICOM, OME-Zarr, JPEG or PNG")
    return SlideError(f"{path}: cannot be decoded ({cause}): copy it again, or export it as OME-TIFF or SVS")
