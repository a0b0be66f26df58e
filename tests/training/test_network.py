"""The network's labels, crops and quantization."""

import numpy as np
import pytest

from gpudcis.config.labels import OUTLINE_CLASSES
from gpudcis.errors import InputError
from gpudcis.kernels.device import CPU
from gpudcis.manifest import ManifestEntry
from gpudcis.models.network import TissueNetwork
from gpudcis.tissue.tissue_map import TissueClass
from gpudcis.training.network import crops
from gpudcis.training.network.labels import ANY_CLASS, BENIGN, DCIS, INVASIVE, STROMA, TileTruth, label_tile
from gpudcis.training.sampling import SlideSample

LEFT, RIGHT = np.s_[20:60, 20:60], np.s_[20:60, 100:140]


def label_two_ducts(diagnosis, **outlines):
    """Return the labels at the centres of two squares of epithelium, and in the stroma far from both."""
    class_map = np.full((160, 160), TissueClass.STROMA, np.uint8)
    class_map[LEFT] = class_map[RIGHT] = TissueClass.EPITHELIUM
    masks = {name: np.zeros(class_map.shape, bool) for name in OUTLINE_CLASSES}
    for name, selection in outlines.items():
        masks[name][selection] = True
    return label_tile(TileTruth(diagnosis, class_map, masks))[(40, 40, 140), (40, 120, 80)]


def test_diagnosis_labels_epithelium_but_not_distant_stroma():
    for diagnosis, expected in (("benign", BENIGN), ("invasive", INVASIVE)):
        left, right, stroma = label_two_ducts(diagnosis)
        assert left == right == expected and stroma & STROMA and not stroma & DCIS


@pytest.mark.parametrize("diagnosis", ["dcis", None])
def test_epithelium_outside_dcis_outline_may_be_invasive_only_without_diagnosis(diagnosis):
    left, right, stroma = label_two_ducts(diagnosis, dcis=LEFT)
    assert left == DCIS and right & BENIGN and right & DCIS and not stroma & DCIS
    assert bool(right & INVASIVE) == (diagnosis is None)


def test_outlines_override_diagnosis():
    assert list(label_two_ducts("benign", dcis=LEFT, ignore=RIGHT)[:2]) == [DCIS, ANY_CLASS]
    assert list(label_two_ducts("invasive", benign=LEFT)[:2]) == [BENIGN, INVASIVE]


def create_sample(labels, densities):
    entry = ManifestEntry("slide.png", "slide.png", None, "patient")
    return SlideSample(entry, "", False, "", {"labels_0": labels, "densities_0": densities})


@pytest.mark.parametrize("crop_px", [128, 256])
def test_crop_labels_stay_aligned_with_pixels(monkeypatch, crop_px):
    monkeypatch.setattr(crops, "ARTIFACT_FRACTION", 0)
    is_dcis = np.random.default_rng(0).random((10, 10)).repeat(12, 0).repeat(12, 1) < 0.5
    densities = (is_dcis.repeat(4, 0).repeat(4, 1)[..., None] * np.uint8(150)).repeat(3, 2)
    sample = create_sample(np.where(is_dcis, DCIS, BENIGN).astype(np.uint16), densities)
    images, labels, _ = crops.CropSampler([sample], 0).sample_batch(crop_px)
    centres = images[:, 8::16, 8::16].sum(axis=3)
    assert ((centres > centres.max(axis=(1, 2), keepdims=True) / 2) == (labels == DCIS)).mean() > 0.95


def test_samples_without_dcis_are_refused():
    sample = create_sample(np.full((64, 64), BENIGN, np.uint16), np.zeros((256, 256, 3), np.uint8))
    with pytest.raises(InputError, match="no dcis epithelium"):
        crops.CropSampler([sample], 0)


def test_quantized_network_matches_pytorch_and_commutes_with_rotation():
    torch = pytest.importorskip("torch", reason="needs the network extra")
    from gpudcis.training.network.module import NetworkModule

    torch.manual_seed(0)
    images, module = torch.randint(0, 256, (2, 24, 32, 3), dtype=torch.uint8), NetworkModule()
    images = images.repeat_interleave(4, 1).repeat_interleave(4, 2)
    with torch.no_grad():
        for _ in range(100):  # Settles the running statistics.
            module(images)
    for layer in module.layers:
        layer.symmetrize_parameters()
    network, table = (
        TissueNetwork.from_bytes(module.quantize(images).to_bytes()),
        np.tile(np.arange(256, dtype=np.uint8), (3, 1)),
    )
    actual = network.predict_probabilities(CPU, images[0].numpy(), table)
    expected = 255 * module(images)[0][0].softmax(0).detach().numpy()
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.95
    rotated = network.predict_probabilities(CPU, np.rot90(images[0].numpy()), table)
    assert np.abs(rotated.astype(int) - np.rot90(actual, axes=(1, 2))).mean() < 0.3  # Tied weights can round apart.
