import numpy as np
import pytest
import shapely
from PIL import Image

from gpudcis.config import Settings
from gpudcis.config.training import TrainingSettings
from gpudcis.kernels.device import CPU
from gpudcis.manifest import ManifestEntry
from gpudcis.regions.feature_sets import list_feature_names
from gpudcis.slides import create_array_slide
from gpudcis.training import sampling
from gpudcis.training.augmentation import Augmentation, AugmentedSlide, sample_augmentation
from gpudcis.training.cache import FeatureCache
from gpudcis.training.folds import assign_patient_folds
from gpudcis.training.pairwise import select_feature_columns
from gpudcis.training.regions import label_regions

DUCTS = [shapely.box(x, 0, x + 10, 10) for x in (0, 20, 40)]
NO_OUTLINES = {"benign": [], "dcis": [], "invasive": [], "ignore": []}


@pytest.mark.parametrize(
    ("label", "outlines", "expected"),
    [
        ("dcis", {}, ["dcis"] * 3),
        ("normal", {}, ["benign"] * 3),
        ("dcis", {"dcis": [shapely.box(-5, -5, 23, 15)]}, ["dcis", "", ""]),
        ("invasive", {"dcis": DUCTS[:1], "benign": DUCTS[2:]}, ["dcis", "", "benign"]),
        ("benign", {"ignore": DUCTS[1:2]}, ["benign", "ignore", "benign"]),
        (None, {"dcis": DUCTS[:2], "ignore": DUCTS[:1]}, ["ignore", "dcis", ""]),
    ],
)
def test_label_regions_prefers_outlines_to_slide_label(label, outlines, expected):
    assert label_regions(DUCTS, NO_OUTLINES | outlines, label) == expected


@pytest.mark.parametrize("seed", range(20))
def test_folds_group_patients_and_spread_classes(seed):
    rng = np.random.default_rng(seed)
    patients = np.repeat(np.arange(8), 3).astype(str)
    labels = np.repeat(rng.permutation(["dcis"] * 2 + ["benign"] * 4 + ["invasive"] * 2), 3)
    folds = assign_patient_folds(patients, labels, int(rng.integers(2, 7)), seed)
    assert all(len(set(folds[patients == each])) == 1 for each in patients)
    assert all(len(set(folds[labels == each])) > 1 for each in labels)


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("scale", [1.0, 1.1])
def test_point_transform_matches_augmented_pixels(turns, scale):
    rgb = np.full((300, 420, 3), 250, np.uint8)
    rgb[72:88, 192:208] = 0
    slide = AugmentedSlide(create_array_slide(rgb, 0.5), Augmentation("test", turns, scale), 4.0)
    (x, y), = points = slide.transform_from_level0(np.array([[200.0, 80.0]]))  # fmt: skip
    assert slide.transform_to_level0(points)[0] == pytest.approx([200, 80])
    for mpp in (0.5, 1.0):
        window = slide.read_region(mpp, int(y / mpp) - 20, int(x / mpp) - 25, 40, 60)
        assert np.argwhere(window[..., 0] < 125).mean(axis=0) == pytest.approx([20, 25], abs=1)


def test_augmentation_is_deterministic_and_preserves_white():
    rgb = np.full((64, 64, 3), 255, np.uint8)
    rgb[:, 32:] = 120, 60, 150
    first, repeated, other = (sample_augmentation(seed).transform_colors(rgb, 0.5) for seed in (1, 1, 2))
    assert (first == repeated).all() and (first != other).any()
    assert first[:, :8].min() >= 253


def test_cache_recomputes_only_missing_or_truncated_entries(tmp_path):
    cache, calls = FeatureCache(tmp_path), []

    def compute_arrays():
        calls.append(1)
        return {"rows": np.arange(3)}

    for _ in range(2):
        assert cache.get_or_compute("key", compute_arrays)["rows"].tolist() == [0, 1, 2]
    assert len(calls) == 1
    (tmp_path / "key.npz").write_bytes((tmp_path / "key.npz").read_bytes()[:40])
    assert cache.get_or_compute("key", compute_arrays)["rows"].tolist() == [0, 1, 2]


def test_file_digest_depends_only_on_content(tmp_path):
    cache, first, second = FeatureCache(tmp_path / "cache"), tmp_path / "a", tmp_path / "b"
    first.write_bytes(b"one")
    second.write_bytes(b"one")
    assert cache.get_slide_digest(first) == cache.get_slide_digest(second)
    second.write_bytes(b"other")
    assert cache.get_slide_digest(first) != cache.get_slide_digest(second)


def test_invasive_dcis_pair_excludes_cytology_unless_only_texture_is_enabled():
    def get_families(pair_name, features=("texture", "architecture", "additions")):
        columns = select_feature_columns(pair_name, list_feature_names(features), TrainingSettings(features=features))
        return {name.split(".")[0] for name in columns.values()}

    assert {"gabor", "nuclei", "surroundings"} <= get_families("dcis-benign")
    assert get_families("invasive-dcis") == {"architecture", "shape", "wall", "lumens", "contents", "surroundings"}
    assert get_families("invasive-dcis", features=["texture"]) == {"grey", "haralick", "lbp", "log", "gabor"}
    assert get_families("invasive-benign", features=["additions", "network"]) == {"invasion"}


def test_cache_key_depends_on_seed_decoder_and_code(tmp_path, monkeypatch):
    Image.new("RGB", (64, 64), "pink").save(tmp_path / "slide.png")
    entry = ManifestEntry(tmp_path / "slide.png", "slide.png", "benign", "patient", 0.5)

    def get_key(seed=0, decoder="auto"):
        training = {"cache": tmp_path / "cache", "augmented_copies": 0, "seed": seed}
        sampler = sampling.Sampler(Settings(training=training, reading={"decoder": decoder}), CPU, 1, lambda *_: None)
        return sampler.collect_samples([entry], lambda *_: {}, "test")[0].cache_key

    keys = [get_key(), get_key(), get_key(seed=1), get_key(decoder="image")]
    monkeypatch.setattr(sampling, "compute_code_digest", lambda: "edited")
    assert keys[0] == keys[1] and len({*keys, get_key()}) == 4
