import hashlib
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
import yaml
from PIL import Image
from typer.testing import CliRunner

import gpudcis
from gpudcis.annotations import Annotation
from gpudcis.annotations.formats import qupath
from gpudcis.cli import app
from gpudcis.diagnostics.synthetic import draw_image
from gpudcis.errors import InputError
from gpudcis.kernels.device import CPU
from gpudcis.models.bundle import load_bundle
from gpudcis.models.network import NetworkClass
from gpudcis.slides.info import SlideInfo
from gpudcis.training import tissue as tissue_training
from gpudcis.training.sampling import Sampler

PAPER_CONFIG = Path(__file__).parents[2] / "configs" / "paper.yaml"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Three patients' slides with masks, and outlines that call the lesions benign and the normal ducts DCIS."""
    directory, rows = tmp_path_factory.mktemp("dataset"), ["slide,patient,mpp,mask,annotations"]
    for seed in range(3):
        rgb, ducts = draw_image(size_mm=(1.2, 0.9), seed=seed)
        mask = np.full(rgb.shape[:2], 2, np.uint8)
        for duct in ducts:
            cv2.fillPoly(mask, [shapely.get_coordinates(duct.outline).astype(np.int32)], 1)
        Image.fromarray(rgb).save(directory / f"{seed}.jpg", quality=90)
        Image.fromarray(mask[::4, ::4]).save(directory / f"{seed}.png")
        outlines = [Annotation(duct.outline, "Benign" if duct.is_dcis else "DCIS") for duct in ducts]
        qupath.write_annotations(
            directory / f"{seed}.geojson", outlines, SlideInfo(*rgb.shape[1::-1], (0.5, 0.5), "override", "jpeg")
        )
        rows.append(f"{seed}.jpg,patient-{seed},0.5,{seed}.png,{seed}.geojson")
    (directory / "all.csv").write_text("\n".join(rows))
    (directory / "two.csv").write_text("\n".join(rows[:3]))
    (directory / "one.csv").write_text("\n".join(rows[:2]))
    (directory / "quick.yaml").write_text("training: {augmented_copies: 1, folds: 2, data: Drawn slides.}")
    return directory


@pytest.fixture(autouse=True)
def use_small_forests_and_temporary_cache(dataset, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(dataset / "cache"))
    monkeypatch.setattr(tissue_training, "FOREST_TREE_COUNT", 12)


def run_train(part, manifest, output_directory, config, from_scratch=True):
    arguments = ["train", part, manifest, "-o", output_directory, "--config", config, "--device", "cpu"]
    arguments += ["--from-scratch"] if from_scratch and part == "regions" else []
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    return load_bundle(output_directory)


def test_train_regions_learns_outlines_and_copies_other_parts_from_base(dataset, tmp_path, monkeypatch):
    bundle, base = (
        run_train("regions", dataset / "all.csv", tmp_path / "model", dataset / "quick.yaml"),
        load_bundle(None),
    )
    assert bundle.manifest.tissue == base.manifest.tissue
    assert bundle.regions.files["invasive-benign"] == base.regions.files["invasive-benign"]
    card = (tmp_path / "model" / "MODEL_CARD.md").read_text()
    assert set(bundle.regions.slide_digests) >= {hashlib.sha256((dataset / "0.jpg").read_bytes()).hexdigest()}
    assert "Drawn slides." in card and "non-commercial" in card and "patient-0" not in card

    rgb, ducts = draw_image(size_mm=(1.2, 0.9), seed=7)
    Image.fromarray(rgb).save(tmp_path / "unseen.jpg", quality=90)
    regions = gpudcis.detect(tmp_path / "unseen.jpg", mpp=0.5, model=tmp_path / "model").regions
    lesions = shapely.union_all([duct.outline for duct in ducts if duct.is_dcis])
    in_lesion = [lesions.contains(region.outline.centroid) for region in regions]
    assert not in_lesion[0] and in_lesion[-1]

    monkeypatch.setattr(Sampler, "_extract_from_slide", lambda *_: pytest.fail("the features were not cached"))
    assert run_train("regions", dataset / "all.csv", tmp_path / "again", dataset / "quick.yaml").digest == bundle.digest


@pytest.mark.parametrize("features", ["texture", "architecture", "additions"])
def test_train_regions_uses_only_configured_feature_set(dataset, tmp_path, features):
    (tmp_path / "one.yaml").write_text(f"training: {{augmented_copies: 1, folds: 2, features: [{features}]}}")
    bundle = run_train("regions", dataset / "all.csv", tmp_path / "model", tmp_path / "one.yaml")
    assert bundle.manifest.network is None and bundle.regions.record["without_invasive_class"]
    families = {name.split(".")[0] for name in bundle.regions.features}
    assert ("gabor" in families, "architecture" in families, "nuclei" in families) == tuple(
        features == each for each in ("texture", "architecture", "additions")
    )


def test_format_1_base_falls_back_to_pixel_features_and_refuses_network_features(dataset, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored_formats" / "v1" / "model", tmp_path / "model")
    (tmp_path / "network.yaml").write_text("training: {features: [network]}")
    with pytest.raises(InputError, match="first run `gpudcis train network`"):
        run_train("regions", dataset / "two.csv", tmp_path / "model", tmp_path / "network.yaml")
    base = load_bundle(tmp_path / "model")
    bundle = run_train("regions", dataset / "two.csv", tmp_path / "model", dataset / "quick.yaml")
    assert bundle.regions.features == base.regions.features
    assert bundle.regions.files["invasive-dcis"] == base.regions.files["invasive-dcis"]


def test_train_network_learns_outlines_and_keeps_other_parts(dataset, tmp_path):
    pytest.importorskip("torch", reason="needs the network extra")
    (tmp_path / "short.yaml").write_text("training: {network_steps: 80}")
    bundle, base = (
        run_train("network", dataset / "two.csv", tmp_path / "model", tmp_path / "short.yaml"),
        load_bundle(None),
    )
    assert (bundle.manifest.tissue, bundle.regions) == (base.manifest.tissue, base.regions)
    assert len(bundle.manifest.network.slide_digests) == 2
    rgb, ducts = draw_image(size_mm=(1.2, 0.9), seed=2)
    densities = np.rint(np.clip(-110 * np.log(np.arange(1, 257) / 240), 0, 255)).astype(np.uint8)
    network = bundle.load_tissue_model().network
    probabilities = network.predict_probabilities(CPU, rgb[::2, ::2], np.tile(densities, (3, 1)))
    # The outlines call the lesions benign, unlike the base model.
    x, y = (shapely.get_coordinates([duct.outline.centroid for duct in ducts if duct.duct_type == "solid"]) // 32).T
    assert (probabilities[:, y.astype(int), x.astype(int)].argmax(axis=0) == NetworkClass.BENIGN).all()


def test_train_network_without_pytorch_names_the_extra(dataset, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "gpudcis.training.network.fitting", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match="install the `network` extra"):
        run_train("network", dataset / "two.csv", tmp_path, dataset / "quick.yaml")


def test_paper_config_trains_and_runs(dataset, tmp_path):
    with pytest.raises(InputError, match="first run `gpudcis train tissue`"):
        run_train("regions", dataset / "two.csv", tmp_path, PAPER_CONFIG)
    with pytest.raises(InputError, match=r"cannot be adapted.*--from-scratch"):
        run_train("regions", dataset / "two.csv", tmp_path, PAPER_CONFIG, from_scratch=False)
    forests = run_train("tissue", dataset / "one.csv", tmp_path, PAPER_CONFIG).manifest.tissue
    bundle = run_train("regions", dataset / "two.csv", tmp_path, PAPER_CONFIG)
    assert bundle.manifest.tissue == forests and forests.classes == ("epithelium", "stroma")
    expected_names = {*forests.files.values(), *bundle.regions.files.values(), "bundle.json", "MODEL_CARD.md"}
    assert {file.name for file in tmp_path.iterdir()} == expected_names

    result = gpudcis.detect(dataset / "2.jpg", mpp=0.5, model=tmp_path)
    assert (
        result.provenance["settings"]["analysis"].items()
        >= yaml.safe_load(PAPER_CONFIG.read_text())["analysis"].items()
    )
    actual_mask = cv2.resize(result.pictures.tissue, (600, 450), interpolation=cv2.INTER_NEAREST) == 1
    expected_mask = np.asarray(Image.open(dataset / "2.png")) == 1
    assert 2 * (actual_mask & expected_mask).sum() / (actual_mask.sum() + expected_mask.sum()) > 0.75
    assert result.regions and not result.invasive_flagged
    assert len(result.warnings) == 1 and "without invasive carcinoma" in result.warnings[0]


@pytest.mark.parametrize(
    ("part", "rows", "message"),
    [
        ("regions", "slide,patient,mpp,annotations\n0.jpg,a,0.5,0.geojson", "dcis regions were found for 1 patient"),
        ("regions", "slide,patient,label\nabsent.svs,a,dcis", "absent.svs"),
        ("regions", "slide,patient,label\n0.jpg,a,dcis", "no pixel size"),
        ("regions", "slide,label\n0.jpg,dcis", "line 2: no patient.*copy the `slide` column"),
        ("tissue", "slide,patient,mask\n0.jpg,0.jpg,0.png\n1.jpg,,1.png", "line 3: no patient"),
        ("tissue", "slide,patient,label\n0.jpg,a,dcis", "no slide of the manifest has a mask"),
    ],
)
def test_invalid_manifest_reports_cause_and_writes_no_model(dataset, tmp_path, part, rows, message):
    (dataset / f"{tmp_path.name}.csv").write_text(rows)
    with pytest.raises(InputError, match=message):
        run_train(part, dataset / f"{tmp_path.name}.csv", tmp_path, dataset / "quick.yaml")
    assert not list(tmp_path.iterdir())
