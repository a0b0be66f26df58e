import numpy as np
import pytest
from pydicom import uid

from gpudcis.config.reading import ReadingSettings
from gpudcis.errors import SlideError
from gpudcis.slides import open_slide
from tests.slides.dicom_writer import ENCODINGS, make_dataset, write_instance, write_series
from tests.slides.writers import (
    compute_mean_difference,
    downsample_image,
    make_image,
    read_whole_slide,
    split_into_tiles,
)

RGB = make_image(200, 300)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_decodes_to_source_image(tmp_path, encoding):
    assert (
        compute_mean_difference(read_whole_slide(write_instance(tmp_path / "a.dcm", RGB, encoding=encoding)), RGB) < 2.5
    )


@pytest.mark.parametrize("encoding", ["jpeg", "jpeg-rgb", "j2k-rgb", "plain"])
def test_colors_match_openslide(tmp_path, encoding):
    path = write_instance(tmp_path / "a.dcm", RGB, encoding=encoding)
    assert np.array_equal(read_whole_slide(path), read_whole_slide(path, settings=ReadingSettings(decoder="openslide")))


def test_series_opens_from_any_file_and_skips_label(tmp_path):
    write_series(tmp_path, RGB)
    for path in (tmp_path, *tmp_path.iterdir()):
        for factor in (1, 2, 4):
            assert compute_mean_difference(read_whole_slide(path, 0.5 * factor), downsample_image(RGB, factor)) < 4


def test_frames_in_several_fragments_decode(tmp_path):
    assert compute_mean_difference(read_whole_slide(write_instance(tmp_path / "a.dcm", RGB, fragments=3)), RGB) < 2.5


def test_sparse_frames_are_positioned_and_gaps_are_white(tmp_path):
    order = [5, 0, 2, 3, 4]
    positions = [
        make_dataset(
            RowPositionInTotalImagePixelMatrix=n // 3 * 128 + 1,
            ColumnPositionInTotalImagePixelMatrix=n % 3 * 128 + 1,
            ZOffsetInSlideCoordinateSystem=n,
        )
        for n in order
    ]
    path = write_instance(
        tmp_path / "a.dcm",
        RGB,
        encoding="plain",
        tiles=[split_into_tiles(RGB)[n] for n in order],
        DimensionOrganizationType="TILED_SPARSE",
        PerFrameFunctionalGroupsSequence=[
            make_dataset(PlanePositionSlideSequence=[position]) for position in positions
        ],
    )
    expected = RGB.copy()
    expected[:128, 128:256] = 255
    assert np.array_equal(read_whole_slide(path), expected)


def test_concatenation_requires_all_files(tmp_path):
    for name, first in (("a.dcm", 3), ("b.dcm", 0)):
        tiles = split_into_tiles(RGB)[first : first + 3]
        write_instance(tmp_path / name, RGB, encoding="plain", tiles=tiles, ConcatenationFrameOffsetNumber=first)
    assert np.array_equal(read_whole_slide(tmp_path), RGB)
    (tmp_path / "a.dcm").unlink()
    with pytest.raises(SlideError, match="files are missing"):
        open_slide(tmp_path)


def test_middle_focal_plane_is_read(tmp_path):
    tiles = split_into_tiles(RGB // 2) + split_into_tiles(RGB) + split_into_tiles(RGB // 3)
    with open_slide(write_instance(tmp_path / "a.dcm", RGB, encoding="plain", tiles=tiles)) as slide:
        assert np.array_equal(slide.read_region(0.5, 0, 0, 200, 300), RGB)
        assert "3 focal planes" in slide.warnings[0]


def test_pixel_spacing_lists_rows_first(tmp_path):
    with open_slide(write_instance(tmp_path / "a.dcm", RGB, mpp=(0.25, 0.5))) as slide:
        assert (slide.info.mpp, slide.get_shape(0.5)) == ((0.25, 0.5), (200, 150))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"flavor": "LABEL"}, "only a label"),
        ({"SamplesPerPixel": 1}, "not H&E"),
        ({"SOPClassUID": uid.CTImageStorage}, "not a whole-slide image"),
        ({"SharedFunctionalGroupsSequence": []}, "--mpp"),
    ],
)
def test_invalid_instance_is_rejected(tmp_path, change, message):
    with pytest.raises(SlideError, match=message):
        open_slide(write_instance(tmp_path / "a.dcm", RGB, **change))


@pytest.mark.parametrize(
    ("rgb", "attributes"),
    [(RGB[:100], {}), (RGB, {"TotalPixelMatrixOriginSequence": [make_dataset(XOffsetInSlideCoordinateSystem=9)]})],
)
def test_series_with_two_scans_is_rejected(tmp_path, rgb, attributes):
    write_instance(tmp_path / "a.dcm", RGB)
    write_instance(tmp_path / "b.dcm", rgb, **attributes)
    with pytest.raises(SlideError, match="2 separate images"):
        open_slide(tmp_path)


@pytest.mark.parametrize("encoding", ["jpeg", "plain"])
@pytest.mark.parametrize("keep", [140, 400, 700, 20_000, -100])
def test_truncated_instance_is_rejected(tmp_path, encoding, keep):
    path = write_instance(tmp_path / "a.dcm", RGB, encoding=encoding)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(SlideError, match="truncated"):
        open_slide(path)
