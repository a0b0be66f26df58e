"""Writers that pack already encoded tiles into pyramidal slide files."""

import configparser
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile

from gpudcis.utils.geometry import ceil_divide

TILE_PX = 256
JPEG_QUALITY = 80
JPEG_2000_PSNR_DB = 46
"""Gives about 12 kB per tissue tile, like the JPEG 2000 files of Aperio scanners."""


class Level(NamedTuple):
    """One pyramid level of `shape` (height, width) pixels of `mpp` µm, as encoded tiles in raster order."""

    shape: tuple[int, int]
    mpp: float
    tiles: list[bytes]

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The numbers of tile rows and columns."""
        return ceil_divide(self.shape[0], TILE_PX), ceil_divide(self.shape[1], TILE_PX)


class SlideFormat(NamedTuple):
    """A container and its codec. `write` takes the path, the levels from the finest, and an RGB thumbnail."""

    suffix: str
    encode: Callable[[np.ndarray], bytes]
    decode: Callable[[bytes], np.ndarray]
    write: Callable[[Path, list[Level], np.ndarray], None]


def _write_svs(path: Path, levels: list[Level], thumbnail: np.ndarray, **compression_options: object) -> None:
    header = "Aperio Image Library (a gpudcis benchmark slide)\r\n"
    (height, width), mpp = levels[0].shape, levels[0].mpp
    description = f"{header}{width}x{height} ({TILE_PX}x{TILE_PX})|AppMag = {20 * round(0.5 / mpp)}|MPP = {mpp}"
    tags = {"dtype": np.uint8, "tile": (TILE_PX, TILE_PX), "description": description, "metadata": None}
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for level in levels:
            writer.write(iter(level.tiles), shape=(*level.shape, 3), **tags, **compression_options)
            if level is levels[0]:  # The second page of an SVS file is its thumbnail.
                writer.write(thumbnail, description=f"{header}thumbnail", metadata=None)


def _write_dicom(path: Path, levels: list[Level], _thumbnail: np.ndarray) -> None:
    """Write a TILED_FULL series: level 0 to `path`, and the other levels beside it."""
    from pydicom import Dataset, FileMetaDataset, encaps, uid

    def build_item(**attributes: object) -> Dataset:
        item = Dataset()
        item.update(attributes)
        return item

    series_uids = {
        name: uid.generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    }
    for index, level in enumerate(levels):
        pixel_measures = build_item(PixelSpacing=[f"{level.mpp / 1000:.8f}"] * 2, SliceThickness=0.004)
        dataset = build_item(
            **series_uids,
            SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=uid.generate_uid(),
            Modality="SM",
            ImageType=["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"]
            if index
            else ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
            DimensionOrganizationType="TILED_FULL",
            TotalPixelMatrixRows=level.shape[0],
            TotalPixelMatrixColumns=level.shape[1],
            TotalPixelMatrixFocalPlanes=1,
            TotalPixelMatrixOriginSequence=[
                build_item(XOffsetInSlideCoordinateSystem=0, YOffsetInSlideCoordinateSystem=0)
            ],
            ImageOrientationSlide=[0, -1, 0, -1, 0, 0],
            SharedFunctionalGroupsSequence=[build_item(PixelMeasuresSequence=[pixel_measures])],
            NumberOfFrames=len(level.tiles),
            Rows=TILE_PX,
            Columns=TILE_PX,
            SamplesPerPixel=3,
            PhotometricInterpretation="YBR_FULL_422",
            PlanarConfiguration=0,
            BitsAllocated=8,
            BitsStored=8,
            HighBit=7,
            PixelRepresentation=0,
            PixelData=encaps.encapsulate(level.tiles),
        )
        dataset.file_meta = FileMetaDataset(build_item(TransferSyntaxUID=uid.JPEGBaseline8Bit))
        dataset.save_as(path.with_stem(f"{path.stem}-{index}") if index else path, enforce_file_format=True)


def _write_mirax(path: Path, levels: list[Level], thumbnail: np.ndarray) -> None:
    """Write a MIRAX slide with no camera overlap, whose levels are 4 times apart."""
    directory, slide_id = path.with_suffix(""), "benchmark"
    directory.mkdir()
    row_count, column_count = levels[0].grid_shape
    # Index.dat is a signature and then int32 values: two root pointers, a pointer per level, and a list of pages
    # per level. A list has an empty head page and one page of (image index, offset, length, file number) records.
    signature = f"01.02{slide_id}".encode()
    values = [len(signature) + 8, 0, *[0] * len(levels)]
    with (directory / "Data0000.dat").open("wb") as data_file:
        for index, level in enumerate(levels):
            values[2 + index] = head_page = len(signature) + 4 * len(values)
            values += [0, head_page + 8, len(level.tiles), 0]
            for (row, column), tile in zip(np.ndindex(level.grid_shape), level.tiles, strict=True):
                values += [4**index * (row * column_count + column), data_file.tell(), len(tile), 0]
                data_file.write(tile)
    (directory / "Index.dat").write_bytes(signature + struct.pack(f"<{len(values)}i", *values))

    slidedat = configparser.ConfigParser()
    slidedat.optionxform = str.upper  # type: ignore[method-assign,assignment]
    general = {"imagenumber_x": column_count, "imagenumber_y": row_count, "objective_magnification": 20}
    hierarchy = {"hier_count": 1, "hier_0_name": "Slide zoom level", "hier_0_count": len(levels)}
    hierarchy |= {"nonhier_count": 1, "nonhier_0_name": "Other", "nonhier_0_count": 1, "nonhier_0_val_0": "None"}
    sections = {
        "GENERAL": {"slide_version": "01.03", "slide_id": slide_id, **general},
        "HIERARCHICAL": {"indexfile": "Index.dat", **hierarchy},
        "DATAFILE": {"file_count": 1, "file_0": "Data0000.dat"},
    }
    for index, level in enumerate(levels):
        sections["HIERARCHICAL"][f"hier_0_val_{index}_section"] = f"LEVEL_{index}"
        sections[f"LEVEL_{index}"] = {
            **dict.fromkeys(("overlap_x", "overlap_y"), 0),
            **dict.fromkeys(("micrometer_per_pixel_x", "micrometer_per_pixel_y"), level.mpp),
            **dict.fromkeys(("digitizer_width", "digitizer_height"), TILE_PX),
            "image_format": "JPEG",
            "image_fill_color_bgr": 0xFFFFFF,
            "image_concat_factor": 2 if index else 0,
        }
    slidedat.read_dict(sections)
    with (directory / "Slidedat.ini").open("w") as file:
        slidedat.write(file)
    path.write_bytes(_encode_jpeg(thumbnail))


def _encode_jpeg(rgb: np.ndarray) -> bytes:
    return imagecodecs.jpeg8_encode(rgb, level=JPEG_QUALITY, subsampling="420")


def _encode_jpeg_2000(rgb: np.ndarray) -> bytes:
    return imagecodecs.jpeg2k_encode(rgb, level=JPEG_2000_PSNR_DB, codecformat="j2k", reversible=False, mct=True)


def _decode_jpeg_2000(tile: bytes) -> np.ndarray:
    return imagecodecs.jpeg2k_decode(tile)  # Looked up on use: some imagecodecs builds lack this codec.


_write_jpeg_svs = partial(_write_svs, compression="jpeg", photometric="ycbcr", subsampling=(2, 2))
_write_jpeg_2000_svs = partial(_write_svs, compression=tifffile.COMPRESSION.APERIO_JP2000_RGB, photometric="rgb")
FORMATS = {
    "jpeg-svs": SlideFormat(".svs", _encode_jpeg, imagecodecs.jpeg8_decode, _write_jpeg_svs),
    "j2k-svs": SlideFormat(".svs", _encode_jpeg_2000, _decode_jpeg_2000, _write_jpeg_2000_svs),
    "dicom": SlideFormat(".dcm", _encode_jpeg, imagecodecs.jpeg8_decode, _write_dicom),
    "mirax": SlideFormat(".mrxs", _encode_jpeg, imagecodecs.jpeg8_decode, _write_mirax),
}
