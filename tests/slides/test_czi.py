import struct

import imagecodecs
import numpy as np
import pytest

from gpudcis.config.reading import ReadingSettings
from gpudcis.errors import SlideError
from gpudcis.slides import open_slide
from tests.slides.writers import compute_mean_difference, downsample_image, make_image, read_whole_slide

RGB = make_image(200, 400)
SCENES = [[(0, 0, 120, 160), (100, 0, 200, 160)], [(40, 240, 200, 400)]]
"""The (top, left, bottom, right) of each scene's subblocks."""
EXPECTED = RGB.copy()
EXPECTED[:, 160:240] = EXPECTED[:40, 240:] = 255
METADATA = (
    b"<ImageDocument><Metadata><Information><Image><SizeX>400</SizeX><SizeY>200</SizeY><SizeS>2</SizeS></Image>"
    b'</Information><Scaling><Items><Distance Id="X"><Value>5e-07</Value></Distance>'
    b'<Distance Id="Y"><Value>5e-07</Value></Distance></Items></Scaling></Metadata></ImageDocument>'
)


def pack_segment(name, content):
    padded = content + bytes(-len(content) % 32)
    return struct.pack("<16sqq", name, len(padded), len(content)) + padded


def write_czi(path, is_jpeg_xr=True, reduced_scenes=(0, 1)):
    """Each scene's reduced subblock spans the whole slide, and is black outside that scene."""
    subblocks = [(scene, box, 1, RGB[box[0] : box[2], box[1] : box[3]]) for scene in (0, 1) for box in SCENES[scene]]
    for scene in reduced_scenes:
        canvas = np.zeros_like(RGB)
        for top, left, bottom, right in SCENES[scene]:
            canvas[top:bottom, left:right] = RGB[top:bottom, left:right]
        subblocks.append((scene, (0, 0, 200, 400), 4, downsample_image(canvas, 4)))
    body, entries, header_size = b"", [], 544
    for index, (scene, (top, left, bottom, right), factor, rgb) in enumerate(subblocks):
        data = imagecodecs.jpegxr_encode(np.ascontiguousarray(rgb)) if is_jpeg_xr else rgb[..., ::-1].tobytes()
        dimensions = [(b"X", left - 9000, right - left, rgb.shape[1]), (b"Y", top + 400, bottom - top, len(rgb))]
        dimensions += [(b"C", 0, 1, 1), (b"S", scene, 1, 1), (b"M", index, 1, 1)]
        entry = struct.pack("<2siqiiB5xi", b"DV", 3, header_size + len(body), 0, 4 * is_jpeg_xr, factor > 1, 5)
        entry += b"".join(struct.pack("<4sii4xi", *dimension) for dimension in dimensions)
        entries.append(entry)
        body += pack_segment(b"ZISRAWSUBBLOCK", (struct.pack("<iiq", 0, 0, len(data)) + entry).ljust(256, b"\0") + data)
    metadata = pack_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(METADATA)) + METADATA)
    directory = pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    body += pack_segment(b"ZISRAWATTDIR", bytes(256))
    offsets = header_size + len(body) + len(metadata), header_size + len(body)
    header = struct.pack("<ii8x32xiqqiq", 1, 0, 0, *offsets, 0, header_size + len(body) - 288).ljust(512, b"\0")
    path.write_bytes(pack_segment(b"ZISRAWFILE", header) + body + metadata + directory)
    return path


def test_uncompressed_czi_matches_openslide(tmp_path):
    path = write_czi(tmp_path / "a.czi", is_jpeg_xr=False)
    for decoder in ("openslide", "czi"):
        assert np.array_equal(read_whole_slide(path, settings=ReadingSettings(decoder=decoder)), EXPECTED)


@pytest.mark.parametrize("reduced_scenes", [(0, 1), (1,)])
def test_jpeg_xr_scenes_are_read_at_every_level(tmp_path, reduced_scenes):
    with open_slide(write_czi(tmp_path / "a.czi", reduced_scenes=reduced_scenes)) as slide:
        assert (slide.decoder, slide.info.mpp) == ("czi", (0.5, 0.5))
        assert np.array_equal(slide.read_region(0.5, 0, 0, 200, 400), EXPECTED)
        assert compute_mean_difference(slide.read_region(2, 0, 0, 50, 100), downsample_image(EXPECTED, 4)) < 0.1
        assert slide.unread_boxes == []


def test_damaged_czi_is_unread_or_fails(tmp_path):
    path = write_czi(tmp_path / "a.czi")
    content = path.read_bytes()
    path.write_bytes(content[:800] + bytes(500) + content[1300:])
    with open_slide(path) as slide:
        slide.read_region(0.5, 0, 0, 200, 400)
        assert slide.unread_boxes == [(0, 0, 400, 200)]
    for byte_count in (20, len(content) // 2, len(content) - 100):
        path.write_bytes(content[:byte_count])
        with pytest.raises(SlideError, match="truncated"):
            open_slide(path)
