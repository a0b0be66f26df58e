"""The complete pipeline on both devices."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from gpudcis.cli import app
from gpudcis.config import Settings
from gpudcis.config.analysis import AnalysisSettings
from gpudcis.config.reading import ReadingSettings
from gpudcis.diagnostics import checks
from gpudcis.diagnostics.parity import FEATURE_TOLERANCE, compare_results, compute_relative_error
from gpudcis.diagnostics.synthetic import draw_slide
from gpudcis.kernels import slic
from gpudcis.kernels.device import CPU
from gpudcis.models.trees import TreeEnsemble
from gpudcis.pipeline.detector import Detector
from gpudcis.regions import extraction
from gpudcis.slides import open_slide
from gpudcis.slides.decoders.registry import DECODERS
from gpudcis.tissue import superpixels as superpixel_module
from gpudcis.tissue.overview import read_overview
from gpudcis.tissue.stain import measure_stain
from gpudcis.training.augmentation import AugmentedSlide, sample_augmentation
from gpudcis.utils.thread_pool import ThreadPool

HOST_DECODER_SETTINGS = Settings(reading=ReadingSettings(decoder="tiff"))


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    path = tmp_path_factory.mktemp("parity") / "slide.tif"
    draw_slide(path, size_mm=(0.55, 0.51), seed=3)
    return path


@pytest.fixture(scope="module")
def cpu_result(slide):
    return Detector(device="cpu").analyse(slide)


def analyse_with_trace(path, device):
    """Return the result, every superpixel label image, and every feature matrix passed to a tree ensemble."""
    superpixels, features, predict = [], [], TreeEnsemble.predict_probabilities

    def trace_slic(device, *arguments):
        actual = slic.segment_slic(device, *arguments)
        superpixels.append(device.to_host(actual.labels).tobytes())
        return actual

    def trace_predictions(trees, device, rows):
        features.append(device.to_host(rows))
        return predict(trees, device, rows)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TreeEnsemble, "predict_probabilities", trace_predictions)
        for module, constant, block_side in ((superpixel_module, "BLOCK_PX", 400), (extraction, "BLOCK_PX", 100)):
            patch.setattr(module, "segment_slic", trace_slic)
            patch.setattr(module, constant, block_side)
        result = Detector(device=device, settings=HOST_DECODER_SETTINGS, threads=3).analyse(path)
    return result, sorted(superpixels), sorted(features, key=lambda rows: (rows.shape, np.nansum(rows)))


def test_multi_block_multi_thread_result_matches_cpu(gpu, slide):
    expected, expected_superpixels, expected_features = analyse_with_trace(slide, "cpu")
    actual, superpixels, features = analyse_with_trace(slide, "cuda")
    assert actual.provenance["device"] == "cuda"
    assert expected.regions
    assert len(superpixels) >= 7
    assert superpixels == expected_superpixels
    for pair in zip(expected_features, features, strict=True):
        assert compute_relative_error(*pair) <= FEATURE_TOLERANCE
    assert compare_results(expected, actual).is_within_tolerance


def test_fine_features_of_augmented_slide_match_cpu(gpu, tmp_path):
    draw_slide(tmp_path / "slide.tif", size_mm=(0.25, 0.2))
    settings = AnalysisSettings(fine_mpp=0.5)

    def compute_fine_features(device):
        with open_slide(tmp_path / "slide.tif", device=device, settings=HOST_DECODER_SETTINGS.reading) as slide:
            augmented_slide = AugmentedSlide(slide, replace(sample_augmentation(0), quarter_turns=1), settings.map_mpp)
            overview = read_overview(augmented_slide, settings.map_mpp, ThreadPool())
            extractor = superpixel_module.SuperpixelExtractor(
                augmented_slide, measure_stain(augmented_slide, overview, settings, ThreadPool()), settings
            )
            block = extractor.read_tissue_block(extractor.plan_blocks(overview)[0])
            middle = extractor.extract_middle_layer(block, planes := extractor.compute_planes(block.rgb))
            return device.to_host(
                extractor.extract_fine_layer(
                    block, planes, middle, device.xp.arange(len(middle.selected_labels))
                ).features
            )

    np.testing.assert_array_equal(compute_fine_features(gpu), compute_fine_features(CPU), strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["gpu"], indirect=True)
def test_full_size_blocks_are_deterministic_on_real_gpu(gpu, tmp_path):
    draw_slide(tmp_path / "slide.tif", size_mm=(4.3, 2.2))
    expected = Detector(device="cpu").analyse(tmp_path / "slide.tif")
    first, *later = (
        Detector(device="cuda", settings=HOST_DECODER_SETTINGS).analyse(tmp_path / "slide.tif") for _ in range(5)
    )
    assert compare_results(expected, first).is_within_tolerance
    assert all(compare_results(first, result) == (True, 0, 0) for result in later)


def test_cuda_error_is_raised_instead_of_returned(emulated_gpu, slide, monkeypatch):
    def raise_cuda_error(*_):
        raise RuntimeError("cudaErrorIllegalAddress")

    monkeypatch.setattr(emulated_gpu, "launch", raise_cuda_error)
    with pytest.raises(RuntimeError, match="IllegalAddress"):
        Detector(device="cuda", threads=2).analyse(slide)


def test_decoder_error_is_raised_if_cuda_context_is_invalid(emulated_gpu, slide, monkeypatch):
    def raise_cuda_error(*_):
        raise RuntimeError("cudaErrorIllegalAddress")

    monkeypatch.setitem(DECODERS, "nvimgcodec", DECODERS["nvimgcodec"]._replace(reader=raise_cuda_error))
    detector = Detector(device="cuda", settings=Settings(reading=ReadingSettings(decoder="nvimgcodec")))
    assert detector.analyse(slide).status == "failed"
    monkeypatch.setattr(emulated_gpu.xp.cuda.Stream, "synchronize", raise_cuda_error)
    with pytest.raises(RuntimeError, match="IllegalAddress"):
        detector.analyse(slide)


def test_compare_results_detects_each_difference(cpu_result):
    (first, *rest), (name, values) = cpu_result.regions, next(iter(cpu_result.features.items()))
    assert compare_results(cpu_result, cpu_result) == (True, 0, 0)
    for change in (
        {"regions": [replace(first, invasive_score=first.invasive_score + 0.02), *rest]},
        {"regions": [replace(first, outline=first.outline.buffer(1)), *rest]},
        {"features": cpu_result.features | {name: values * 1.001}},
        {"features": cpu_result.features | {name: values * np.nan}},
        {"pictures": replace(cpu_result.pictures, tissue=cpu_result.pictures.tissue[::-1])},
    ):
        assert not compare_results(cpu_result, replace(cpu_result, **change)).is_within_tolerance


def run_doctor(*options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checks, "SLIDE_SIZE_MM", (0.55, 0.51))
        outcome = CliRunner().invoke(app, ["doctor", *options])
    return outcome.exit_code, {line[:20].strip(): line[20:] for line in outcome.output.splitlines()}


def test_doctor_reports_device_parity(gpu):
    status, lines = run_doctor("--device", "cuda")
    assert status == 0, lines
    assert lines["GPU parity"].startswith("ok       the same regions")


def test_doctor_fails_on_score_mismatch(emulated_gpu, cpu_result, monkeypatch):
    mismatched_result = replace(
        cpu_result, regions=[replace(region, score=region.score + 0.1) for region in cpu_result.regions]
    )
    monkeypatch.setattr(
        checks.Detector, "analyse", lambda self, _: mismatched_result if self.device.cuda else cpu_result
    )
    status, lines = run_doctor()
    assert status == 1
    assert lines["GPU parity"].startswith("FAILED")


def test_doctor_skips_parity_without_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    status, lines = run_doctor()
    assert status == 0
    assert "no usable GPU" in lines["GPU"]
    assert lines["GPU parity"].startswith("skipped")
    assert all(lines[name].startswith("ok") for name in ("decoder tiff", "decoder openslide", "model", "CPU analysis"))


def test_doctor_reports_each_failure_and_continues(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "cupy", None)
    status, lines = run_doctor("--device", "cuda", "--model", str(tmp_path))
    assert status == 1
    assert lines["GPU"].startswith("FAILED")
    assert "no model here" in lines["model"]
    assert lines["decoder tiff"].startswith("ok")
