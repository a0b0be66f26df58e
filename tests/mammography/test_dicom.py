import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom.uid import DigitalMammographyXRayImageStorageForPresentation, JPEGLosslessSV1

from gpudcis.errors import InputError
from gpudcis.mammography.patches import read_patch
from gpudcis.mammography.records import read_rows

PIXELS = np.random.default_rng(0).integers(2048, size=(60, 80), dtype=np.uint16) * 2


def make_dataset(stored, photometric="MONOCHROME2", bits=12, **attributes):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = DigitalMammographyXRayImageStorageForPresentation
    dataset.set_pixel_data(stored, photometric, bits)
    dataset.update(attributes)
    return dataset


def make_reversed_lut_dataset():
    lut = pydicom.Dataset()
    lut.add_new("LUTDescriptor", "US", [4096, 0, 16])
    lut.add_new("LUTData", "OW", np.rint(np.linspace(65535, 0, 4096)).astype("<u2").tobytes())
    return make_dataset(4095 - PIXELS, ModalityLUTSequence=[lut])


def make_compressed_dataset(syntax):
    dataset = make_dataset(PIXELS)
    if syntax != JPEGLosslessSV1:
        dataset.compress(syntax)
        return dataset
    dataset.PixelData = pydicom.encaps.encapsulate([imagecodecs.ljpeg_encode(PIXELS, bitspersample=12)])
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def read_lesion(directory, dataset, name="IM0001"):
    dataset.save_as(directory / name, enforce_file_format=True)
    (directory / "outlines.csv").write_text(f"patient_id,image_filename,lw_x_points,lw_y_points\n1,{name},50 70,10 40")
    return read_patch(read_rows(directory / "outlines.csv")[0])


@pytest.mark.parametrize(
    ("create_dataset", "expected_bits"),
    [
        pytest.param(lambda: make_dataset(PIXELS, WindowCenter=100, WindowWidth=10), 12, id="window"),
        pytest.param(lambda: make_dataset(4095 - PIXELS, "MONOCHROME1"), 12, id="monochrome1"),
        pytest.param(lambda: make_dataset(PIXELS // 2, bits=11, RescaleSlope=2, RescaleIntercept=0), 12, id="slope"),
        pytest.param(
            lambda: make_dataset(PIXELS.astype(np.int16) - 2048, RescaleSlope=1, RescaleIntercept=2048), 12, id="signed"
        ),
        pytest.param(make_reversed_lut_dataset, 16, id="modality-lut"),
        pytest.param(lambda: make_compressed_dataset(JPEGLosslessSV1), 12, id="jpeg-lossless"),
        pytest.param(lambda: make_compressed_dataset(pydicom.uid.JPEGLSLossless), 12, id="jpeg-ls"),
        pytest.param(lambda: make_compressed_dataset(pydicom.uid.RLELossless), 12, id="rle"),
    ],
)
def test_every_encoding_gives_the_same_patch(tmp_path, create_dataset, expected_bits):
    patch, bits = read_lesion(tmp_path, create_dataset())
    assert bits == expected_bits
    assert patch == pytest.approx(PIXELS[10:41, 50:71] / 4095, abs=1e-4)


def test_multi_frame_and_truncated_files_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"line 2: cannot read .* 2 MONOCHROME2 frame"):
        read_lesion(tmp_path, make_dataset(np.stack([PIXELS, PIXELS])))
    read_lesion(tmp_path, make_dataset(PIXELS), "image.dcm")
    (tmp_path / "image.dcm").write_bytes((tmp_path / "image.dcm").read_bytes()[:-100])
    with pytest.raises(InputError, match=r"line 2: cannot read 'image.dcm'"):
        read_patch(read_rows(tmp_path / "outlines.csv")[0])
