"""Writers of small slide files in each scanner's format, and the image that they hold."""

import struct
from functools import cache

import cv2
import imagecodecs
import numpy as np
import tifffile

from gpudcis.slides import open_slide

MPP = 0.5
RESOLUTION = {"resolution": (1e4 / MPP,) * 2, "resolutionunit": "centimeter"}
TILED = {"tile": (128, 128), "compression": "jpeg", "compressionargs": {"level": 95}, "metadata": None}


@cache
def make_image(height=387, width=515, seed=0):
    """Pink and purple blotches: smooth enough to survive JPEG, sharp enough to show a shift of one pixel."""
    coarse = np.random.default_rng(seed).uniform(0, 1, (height // 6 + 2, width // 6 + 2)).astype(np.float32)
    stain = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC).clip(0, 1)[..., None]
    rgb = ((1 - stain) * (240, 190, 215) + stain * (110, 40, 130)).astype(np.uint8)
    rgb.flags.writeable = False
    return rgb


def downsample_image(rgb, factor):
    height, width = rgb.shape[0] // factor, rgb.shape[1] // factor
    return cv2.resize(rgb[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA)


def compute_mean_difference(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(int) - expected).mean()


def read_whole_slide(path, read_mpp=MPP, **options):
    with open_slide(path, **options) as slide:
        return slide.device.to_host(slide.read_region(read_mpp, 0, 0, *slide.get_shape(read_mpp)))


def split_into_tiles(rgb, side=128):
    padded = np.pad(rgb, ((0, -rgb.shape[0] % side), (0, -rgb.shape[1] % side), (0, 0)), mode="edge")
    rows, columns = range(0, len(padded), side), range(0, padded.shape[1], side)
    return [np.ascontiguousarray(padded[y : y + side, x : x + side]) for y in rows for x in columns]


def convert_to_ycbcr(rgb):
    return np.ascontiguousarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]])


def encode_jpeg(tile):
    return imagecodecs.jpeg8_encode(tile, level=95, optimize=False)


def encode_unmarked_rgb_jpeg(tile):
    """As Aperio writes it: RGB, with no marker or component name that says so."""
    data = imagecodecs.jpeg8_encode(tile, level=95, colorspace="RGB", outcolorspace="RGB")
    data = data[:2] + data[data.index(b"\xff\xdb") :]
    data = data.replace(b"R\x11\x00G\x11\x00B", b"\x01\x11\x00\x02\x11\x00\x03", 1)
    return data.replace(b"\x03R\x00G\x00B", b"\x03\x01\x00\x02\x00\x03", 1)


def encode_j2k(samples, mct=False):
    return imagecodecs.jpeg2k_encode(np.ascontiguousarray(samples), codecformat="j2k", mct=mct, resolutions=3)


def encode_subsampled_j2k(tile):
    """4:2:2, which no Python encoder writes: three grey streams spliced in component-first order."""
    planes = convert_to_ycbcr(tile)
    chroma = cv2.resize(planes, None, fx=0.5, fy=1, interpolation=cv2.INTER_AREA)
    streams = [encode_j2k(planes[..., 0]), encode_j2k(chroma[..., 1]), encode_j2k(chroma[..., 2])]
    body = b"".join(stream[stream.index(b"\xff\x93") + 2 : -2] for stream in streams)
    luma = streams[0]
    size = luma[:4] + struct.pack(">H", 47) + luma[6:40] + b"\0\3" + b"\7\1\1" + b"\7\2\1" * 2
    coding = bytearray(luma[45 : luma.index(b"\xff\x90")])
    coding[coding.index(b"\xff\x52") + 5] = 4
    return size + coding + struct.pack(">HHHIBBH", 0xFF90, 10, 0, len(body) + 14, 0, 1, 0xFF93) + body + b"\xff\xd9"


def write_svs(path, rgb, *, encode=encode_jpeg, compression=7, photometric="ycbcr", mpp="0.5", factors=(1, 4), omit=()):
    """With a thumbnail, and a black label and macro image. `omit` has the (level, index) of tiles to leave out."""
    header = "Aperio Image Library v12\r\n"
    with tifffile.TiffWriter(path) as writer:
        for level, factor in enumerate(factors):
            pixels = downsample_image(rgb, factor)
            tiles = (b"" if (level, n) in omit else encode(tile) for n, tile in enumerate(split_into_tiles(pixels)))
            writer.write(
                tiles,
                shape=pixels.shape,
                dtype="u1",
                tile=(128, 128),
                compression=compression,
                compressionargs={"outcolorspace": photometric} if compression == 7 else None,
                photometric="rgb",
                description=f"{header}scan|AppMag = 20" + (f"|MPP = {mpp}" if mpp else ""),
                metadata=None,
            )
            if not level:
                writer.write(downsample_image(rgb, 8), description=f"{header}thumbnail", metadata=None)
        for name, kind in (("label", 1), ("macro", 9)):
            black = np.zeros_like(downsample_image(rgb, 2))
            writer.write(black, description=f"{header}{name} 1x1", subfiletype=kind, compression="lzw", metadata=None)
    return path


def corrupt_tile(path, page, index, corruption="zeros"):
    """Overwrites the middle of one tile or strip."""
    with tifffile.TiffFile(path) as file:
        start, size = file.pages[page].dataoffsets[index], file.pages[page].databytecounts[index]
    with path.open("r+b") as file:
        file.seek(start + size // 3)
        file.write(bytes(size // 2) if corruption == "zeros" else np.random.default_rng(1).bytes(size // 2))


def _write_tiled(path, pages, **tags):
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for number, (pixels, description) in enumerate(pages):
            writer.write(pixels, description=description, subfiletype=int(number > 0), **TILED, **tags)
    return path


def write_philips(path, rgb):
    def format_attribute(name, value):
        return f'<Attribute Name="{name}">{value}</Attribute>'

    def format_objects(name, kind, bodies):
        items = "".join(f'<DataObject ObjectType="{kind}">{body}</DataObject>' for body in bodies)
        return format_attribute(name, f"<Array>{items}</Array>")

    spacings = [format_attribute("DICOM_PIXEL_SPACING", f'"{size}" "{size}"') for size in (0.0005, 0.001)]
    image = format_attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacings[0]
    image += format_objects("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", "PixelDataRepresentation", spacings)
    images = format_objects("PIM_DP_SCANNED_IMAGES", "DPScannedImage", [image])
    xml = f'<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">{images}</DataObject>'
    # Philips pads each level to whole tiles, so its size does not give its scale.
    half = downsample_image(rgb, 2)
    half = np.pad(half, ((0, -half.shape[0] % 128), (0, -half.shape[1] % 128), (0, 0)), constant_values=255)
    return _write_tiled(path, [(rgb, xml), (half, "level=1")], software="Philips DP v1.0")


def write_bif(path, rgb):
    """Neighbouring tiles overlap by 16 px, which a reader of plain TIFF would show twice."""
    rows, columns = (-(-(side - 16) // 112) for side in rgb.shape[:2])
    padded = np.pad(rgb, ((0, 128), (0, 128), (0, 0)), mode="edge")
    frames = [[padded[112 * y :, 112 * x :][:128, :128] for x in range(columns)] for y in range(rows)]
    stored = np.vstack([np.hstack(row) for row in frames])
    joint = '<TileJointInfo Direction="{}" Tile1="1" Tile2="{}" OverlapX="{}" OverlapY="{}" Confidence="100"/>'
    stitching = (
        f'<EncodeInfo><SlideStitchInfo><ImageInfo AOIScanned="1" Width="128" Height="128" NumRows="{rows}" '
        f'NumCols="{columns}" Pos-X="0" Pos-Y="0">{joint.format("RIGHT", 2, 16, 0)}'
        f"{joint.format('UP', 2 * columns, 0, 16)}</ImageInfo></SlideStitchInfo>"
        '<AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>'
    )
    pages = [
        (np.zeros((128, 128, 3), np.uint8), "Label Image", '<iScan Magnification="20" ScanRes="0.5"/>'),
        (stored, "level=0 mag=20 quality=95", stitching),
    ]
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for pixels, description, xmp in pages:
            writer.write(pixels, description=description, extratags=[(700, "B", len(xmp), xmp.encode(), True)], **TILED)
    return path


def write_scn(path, rgb, origin):
    """The scan lies at `origin` (x, y) on a larger slide, all of which a black macro image covers."""
    height, width = rgb.shape[:2]

    def format_image(ifd, pixels, view, offset):
        return (
            f'<image><pixels><dimension sizeX="{pixels[0]}" sizeY="{pixels[1]}" r="0" ifd="{ifd}"/></pixels>'
            f'<view sizeX="{view[0] * 500}" sizeY="{view[1] * 500}" '
            f'offsetX="{offset[0] * 500}" offsetY="{offset[1] * 500}"/>'
            "<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>"
            "<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings></image>"
        )

    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="512000" sizeY="512000">{format_image(0, (128, 128), (1024, 1024), (0, 0))}'
        f"{format_image(1, (width, height), (width, height), origin)}</collection></scn>"
    )
    return _write_tiled(path, [(np.zeros((128, 128, 3), np.uint8), xml), (rgb, "")], **RESOLUTION)


def write_ndpi(path, rgb):
    """One JPEG with restart markers, under a TIFF directory with 64-bit offsets."""
    height, width = rgb.shape[:2]
    options = [cv2.IMWRITE_JPEG_RST_INTERVAL, 16, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, 0x111111]
    data = cv2.imencode(".jpg", rgb[..., ::-1], options)[1].tobytes()
    twenty = struct.unpack("<I", struct.pack("<f", 20))[0]
    tags = [(256, 4, width), (257, 4, height), (259, 3, 7), (262, 3, 6), (273, 4, 20), (277, 3, 3), (278, 4, height)]
    tags += [(279, 4, len(data)), (282, 5, 12), (283, 5, 12), (296, 3, 3), (65420, 4, 1), (65421, 11, twenty)]
    tags += [(65424, 9, 0)]
    directory = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag[:2], 1, tag[2]) for tag in tags)
    start = b"II*\0" + struct.pack("<QII", 20 + len(data), 20000, 1)
    path.write_bytes(start + data + directory + bytes(8 + 4 * len(tags)))
    return path


def write_mrxs(path, rgb, origin):
    """Camera images of 128 px, none of them above or left of `origin` (x, y)."""
    across, down = (rgb.shape[1] + origin[0]) // 128, (rgb.shape[0] + origin[1]) // 128
    data, records = b"", []
    for number, tile in enumerate(split_into_tiles(rgb)):
        row, column = divmod(number, rgb.shape[1] // 128)
        index, encoded = (row + origin[1] // 128) * across + column + origin[0] // 128, encode_jpeg(tile)
        records += [index, len(data), len(encoded), 0]
        data += encoded
    directory = path.with_suffix("")
    directory.mkdir()
    (directory / "Data0000.dat").write_bytes(data)
    numbers = [16, 0, 20, 0, 28, len(records) // 4, 0, *records]
    (directory / "Index.dat").write_bytes(b"01.02abc" + struct.pack(f"<{len(numbers)}i", *numbers))
    (directory / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_VERSION=01.03\nSLIDE_ID=abc\nIMAGENUMBER_X={across}\nIMAGENUMBER_Y={down}\n"
        "OBJECTIVE_MAGNIFICATION=20\nCameraImageDivisionsPerSide=1\n"
        "[HIERARCHICAL]\nHIER_COUNT=1\nNONHIER_COUNT=1\nINDEXFILE=Index.dat\nHIER_0_NAME=Slide zoom level\n"
        "HIER_0_COUNT=1\nHIER_0_VAL_0_SECTION=LEVEL\nNONHIER_0_NAME=Other\nNONHIER_0_COUNT=1\nNONHIER_0_VAL_0=None\n"
        "[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        "[LEVEL]\nOVERLAP_X=0\nOVERLAP_Y=0\nMICROMETER_PER_PIXEL_X=0.5\nMICROMETER_PER_PIXEL_Y=0.5\n"
        "IMAGE_FORMAT=JPEG\nIMAGE_FILL_COLOR_BGR=0\nDIGITIZER_WIDTH=128\nDIGITIZER_HEIGHT=128\nIMAGE_CONCAT_FACTOR=0\n"
    )
    path.write_bytes(encode_jpeg(downsample_image(rgb, 4)))
    return path


def write_ome_zarr(path, levels, *, zarr_format=3, axes="cyx", chunk_channels=1, name="", **metadata):
    """`levels` have the shape (..., height, width, channels), whose leading axes are the others that `axes` names."""
    import zarr

    group, datasets = zarr.open_group(path, mode="a", zarr_format=zarr_format), []
    for index, level in enumerate(levels):
        order = [axis for axis in axes if axis not in "yxc"] + list("yxc")
        pixels = level.transpose([order.index(axis) for axis in axes])
        chunks = [{"y": 128, "x": 128, "c": chunk_channels}.get(axis, 1) for axis in axes]
        group.create_array(str(index), data=pixels, chunks=tuple(chunks))
        factor = round(levels[0].shape[-2] / level.shape[-2])
        scale = [MPP * factor if axis in "yx" else 1 for axis in axes]
        datasets.append({"path": str(index), "coordinateTransformations": [{"type": "scale", "scale": scale}]})
    axis_list = [{"name": axis} | ({"type": "space", "unit": "micrometer"} if axis in "zyx" else {}) for axis in axes]
    metadata["multiscales"] = [{"name": name, "axes": axis_list, "datasets": datasets}]
    group.attrs.update({"ome": {"version": "0.5", **metadata}} if zarr_format == 3 else metadata)
    return path


def pad_to_tiles(rgb, side=128):
    return np.pad(rgb, ((0, -rgb.shape[0] % side), (0, -rgb.shape[1] % side), (0, 0)), constant_values=255)
