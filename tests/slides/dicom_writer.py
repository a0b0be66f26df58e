"""DICOM whole-slide files, in the variants that scanners and converters write."""

import imagecodecs
import numpy as np
from pydicom import Dataset, FileMetaDataset, dcmwrite, encaps, uid
from pydicom.pixels.encoders import RLELosslessEncoder

from tests.slides.writers import (
    convert_to_ycbcr,
    downsample_image,
    encode_j2k,
    encode_jpeg,
    encode_subsampled_j2k,
    encode_unmarked_rgb_jpeg,
    split_into_tiles,
)


def _encode_rle(tile):
    shape = {"rows": 128, "columns": 128, "samples_per_pixel": 3, "number_of_frames": 1, "planar_configuration": 0}
    depth = {"bits_allocated": 8, "bits_stored": 8, "pixel_representation": 0, "photometric_interpretation": "RGB"}
    return RLELosslessEncoder.encode(tile, **shape, **depth)


def _encode_plain_422(tile):
    pairs = convert_to_ycbcr(tile).reshape(-1, 2, 3)
    return np.hstack([pairs[..., 0], pairs[..., 1:].mean(axis=1).round().astype(np.uint8)]).tobytes()


ENCODINGS = {
    "jpeg": (uid.JPEGBaseline8Bit, "YBR_FULL_422", encode_jpeg),
    "jpeg-ybr-full": (uid.JPEGBaseline8Bit, "YBR_FULL", encode_jpeg),
    "jpeg-rgb": (uid.JPEGBaseline8Bit, "RGB", encode_unmarked_rgb_jpeg),
    "j2k-rgb": (uid.JPEG2000Lossless, "RGB", encode_j2k),
    "j2k-rct": (uid.JPEG2000Lossless, "YBR_RCT", lambda tile: encode_j2k(tile, mct=True)),
    "j2k-ybr-full": (uid.JPEG2000, "YBR_FULL", lambda tile: encode_j2k(convert_to_ycbcr(tile))),
    "j2k-422": (uid.JPEG2000, "YBR_FULL_422", encode_subsampled_j2k),
    "jpeg-ls": (uid.JPEGLSLossless, "RGB", imagecodecs.jpegls_encode),
    "jpeg-xl": (
        "1.2.840.10008.1.2.4.110",
        "RGB",
        lambda tile: imagecodecs.jpegxl_encode(tile, effort=1, lossless=True),
    ),
    "rle": (uid.RLELossless, "RGB", _encode_rle),
    "plain": (uid.ExplicitVRLittleEndian, "RGB", np.ndarray.tobytes),
    "plain-422": (uid.ExplicitVRLittleEndian, "YBR_FULL_422", _encode_plain_422),
    "plain-implicit-ybr": (uid.ImplicitVRLittleEndian, "YBR_FULL", lambda tile: convert_to_ycbcr(tile).tobytes()),
}


def make_dataset(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def write_instance(
    path,
    rgb,
    *,
    encoding="jpeg",
    tiles=None,
    flavor="VOLUME",
    mpp=(0.5, 0.5),
    fragments=1,
    offset_table=None,
    **attributes,
):
    syntax, photometric, encode = ENCODINGS[encoding]
    frames = [
        tile if isinstance(tile, bytes) else encode(tile)
        for tile in (split_into_tiles(rgb) if tiles is None else tiles)
    ]
    measures = make_dataset(PixelSpacing=[mpp[1] / 1000, mpp[0] / 1000])
    dataset = make_dataset(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID="1.2.3",
        ImageType=["ORIGINAL", "PRIMARY", flavor, "NONE"],
        DimensionOrganizationType="TILED_FULL",
        TotalPixelMatrixRows=rgb.shape[0],
        TotalPixelMatrixColumns=rgb.shape[1],
        Rows=128,
        Columns=128,
        NumberOfFrames=len(frames),
        SamplesPerPixel=3,
        PlanarConfiguration=0,
        PhotometricInterpretation=photometric,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
        SharedFunctionalGroupsSequence=[make_dataset(PixelMeasuresSequence=[measures])],
    )
    dataset.update(attributes)
    for keyword in [keyword for keyword, value in attributes.items() if value is None]:
        delattr(dataset, keyword)
    is_uncompressed = encoding.startswith("plain")
    if is_uncompressed:
        dataset.PixelData = b"".join(frames)
    elif offset_table == "extended":
        pixel_data, dataset.ExtendedOffsetTable, dataset.ExtendedOffsetTableLengths = encaps.encapsulate_extended(
            frames
        )
        dataset.PixelData = pixel_data
    elif all(frames):
        dataset.PixelData = encaps.encapsulate(frames, fragments, has_bot=offset_table == "basic")
    else:  # pydicom refuses empty frames.
        dataset.PixelData = b"".join(encaps.itemize_fragment(frame + bytes(len(frame) % 2)) for frame in [b"", *frames])
    dataset["PixelData"].is_undefined_length = not is_uncompressed
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.FileMetaInformationGroupLength = 0
    dataset.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.preamble = bytes(128)
    dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    dcmwrite(path, dataset, implicit_vr=syntax == uid.ImplicitVRLittleEndian, little_endian=True, force_encoding=True)
    return path


def write_series(directory, rgb, **attributes):
    """The label comes first by name, and is black."""
    write_instance(directory / "a.dcm", np.zeros_like(downsample_image(rgb, 2)), flavor="LABEL", **attributes)
    write_instance(directory / "b.dcm", downsample_image(rgb, 4), mpp=(2, 2), **attributes)
    write_instance(directory / "c.dcm", rgb, **attributes)
    return directory / "a.dcm"


def write_sparse_instance(path, rgb, positions, *, tiles=None, path_ids=None, z_offsets=None, **attributes):
    """Write one frame at each (y, x) of `positions`, cut from `rgb` unless `tiles` is given."""
    padded = np.pad(rgb, ((128, 128), (128, 128), (0, 0)), mode="edge")
    groups = []
    for index, (y, x) in enumerate(positions):
        position = make_dataset(
            RowPositionInTotalImagePixelMatrix=y + 1,
            ColumnPositionInTotalImagePixelMatrix=x + 1,
            ZOffsetInSlideCoordinateSystem=z_offsets[index] if z_offsets else 0,
        )
        groups.append(make_dataset(PlanePositionSlideSequence=[position]))
        if path_ids:
            groups[-1].OpticalPathIdentificationSequence = [make_dataset(OpticalPathIdentifier=path_ids[index])]
    tiles = tiles or [padded[y + 128 : y + 256, x + 128 : x + 256].copy() for y, x in positions]
    attributes |= {"DimensionOrganizationType": "TILED_SPARSE", "PerFrameFunctionalGroupsSequence": groups}
    return write_instance(path, rgb, tiles=tiles, **attributes)
