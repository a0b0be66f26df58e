import dataclasses
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import shapely
from scipy.special import expit
from typer.testing import CliRunner

import gpudcis
from gpudcis.annotations import Annotation, qupath, read_annotations, read_outlines
from gpudcis.cli import app
from gpudcis.config import load_settings
from gpudcis.config.labels import LabelSettings
from gpudcis.config.output import OutputSettings
from gpudcis.diagnostics.synthetic import draw_slide
from gpudcis.errors import InputError
from gpudcis.kernels.device import CPU
from gpudcis.manifest import ManifestEntry
from gpudcis.models.bundle import load_bundle
from gpudcis.report import write_result
from gpudcis.reviews import ReviewEvent, ReviewStore
from gpudcis.slides.digest import compute_slide_digest
from gpudcis.training import adaptation as adaptation_training
from gpudcis.training import correction
from gpudcis.training.correction import ErrorCounts, RegionSet, classify_scores, count_errors, fit_adaptation
from gpudcis.training.sampling import Sampler
from gpudcis.training.scored_samples import collect_scored_samples

BASE_MODEL = Path(__file__).parents[1] / "stored_formats" / "v1" / "model"
"""Flags the generated lesions as DCIS, and the generated lobules as invasive."""
THRESHOLDS, FEATURE_NAMES = np.array([0.4, 0.5]), ("a.x", "a.y", "b.x")


def make_regions(center, label, dcis_log_odds, count=40, seed=0):
    features = np.random.default_rng(seed).normal(center, 0.2, (count, 3))
    scores = np.tile(expit([dcis_log_odds, -5]), (count, 1))
    return RegionSet(features, np.full(count, label, "U8"), np.ones(count), np.full(count, "digest"), scores)


def predict_classes(adaptation, regions):
    return set(classify_scores(adaptation.correct_scores(regions.features, regions.base_scores), THRESHOLDS))


def test_correction_generalizes_to_similar_regions_and_leaves_distant_ones_unchanged():
    regions = make_regions(0, "benign", 2).concatenate(make_regions(2, "dcis", -2))
    regions.features[0, 0] = np.nan
    adaptation = fit_adaptation(regions, FEATURE_NAMES, THRESHOLDS)
    assert predict_classes(adaptation, make_regions(0, "benign", 2, seed=1)) == {"benign"}
    assert predict_classes(adaptation, make_regions(2, "dcis", -2, seed=1)) == {"dcis"}
    distant = make_regions(-12, "dcis", 0)
    assert adaptation.correct_scores(distant.features, distant.base_scores) == pytest.approx(distant.base_scores)


def test_labels_that_agree_with_base_change_nothing():
    regions = make_regions(0, "benign", -3).concatenate(make_regions(2, "dcis", 3))
    assert not fit_adaptation(regions, FEATURE_NAMES, THRESHOLDS).coefficients.any()


def test_two_wrong_labels_do_not_unflag_other_lesions():
    regions = make_regions(0, "benign", -3).concatenate(make_regions(2, "dcis", 3))
    regions.labels[-2:] = "benign"
    adaptation = fit_adaptation(regions, FEATURE_NAMES, THRESHOLDS)
    assert predict_classes(adaptation, make_regions(2, "dcis", 3, seed=1)) == {"dcis"}


def test_stored_regions_are_limited_to_highest_weights(monkeypatch):
    monkeypatch.setattr(correction, "MAX_LABELED_COUNT", 10)
    regions = make_regions(0, "benign", 2)._replace(weights=np.arange(40.0))
    assert fit_adaptation(regions, FEATURE_NAMES, THRESHOLDS).weights.tolist() == list(range(30, 40))


def test_error_counts_weigh_missed_lesions_above_false_flags():
    labels = np.array(["dcis", "dcis", "invasive", "benign", "benign", ""])
    predicted = np.array(["dcis", "benign", "dcis", "invasive", "benign", "dcis"])
    assert count_errors(predicted, labels) == (1, 1, 1)
    assert ErrorCounts(1, 0, 0).is_worse_than(ErrorCounts(0, 50, 0), 10)
    assert ErrorCounts(1, 0, 0).is_worse_than(ErrorCounts(0, 4, 0), 100)
    assert not ErrorCounts(1, 0, 0).is_worse_than(ErrorCounts(0, 50, 0), 100)
    assert ErrorCounts(0, 3, 0).is_worse_than(ErrorCounts(2, 0, 0), 10)
    assert not ErrorCounts(1, 1, 0).is_worse_than(ErrorCounts(1, 1, 0), 10)


@pytest.fixture(scope="module")
def slide_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("slides")


@pytest.fixture(scope="module")
def results(slide_directory):
    """The base model's results on seven slides, each with one lesion and one lobule."""
    detector = gpudcis.Detector(model=BASE_MODEL, device="cpu")
    for seed in range(7):
        draw_slide(slide_directory / f"{seed}.tif", size_mm=(0.8, 0.6), seed=seed)
    (slide_directory / "config.yaml").write_text(
        f"training: {{augmented_copies: 0, cache: {slide_directory / 'cache'}}}"
    )
    return [detector.analyse(slide_directory / f"{seed}.tif") for seed in range(7)]


def test_training_features_equal_inference_features(results, slide_directory):
    base, result = load_bundle(BASE_MODEL), results[0]
    sampler = Sampler(load_settings(slide_directory / "config.yaml"), CPU, 1, lambda *_: None)
    (sample,) = collect_scored_samples(sampler, [ManifestEntry(Path(result.path), "slide", "benign", "patient")], base)
    expected = np.column_stack([result.features[name] for name in base.regions.features])
    np.testing.assert_array_equal(np.sort(sample.arrays["features"], axis=0), np.sort(expected, axis=0))


def test_rejected_invasive_area_is_a_sample(results, slide_directory):
    bundled = load_bundle(None)
    # With these thresholds every candidate area is flagged, and every duct inside one is merged into it.
    regions = bundled.regions.model_copy(update={"threshold": 1, "invasive_threshold": 0})
    base = dataclasses.replace(bundled, manifest=bundled.manifest.model_copy(update={"regions": regions}))
    sampler = Sampler(load_settings(slide_directory / "config.yaml"), CPU, 1, lambda *_: None)
    entries = [ManifestEntry(Path(results[0].path), "slide", label, "patient") for label in ("benign", "invasive")]
    with patch("gpudcis.regions.scoring.outline_invasive_areas", return_value=[shapely.box(0, 0, 800, 600)]):
        benign, invasive = (sample.arrays for sample in collect_scored_samples(sampler, entries, base))
    assert len(benign["labels"]) > 1 and set(benign["labels"]) == {"benign"} and benign["scores"][-1, 0] == 0
    assert invasive["labels"].tolist() == ["invasive"]
    np.testing.assert_array_equal(invasive["features"], benign["features"][-1:])


def store_reviews(output_directory, results, label_by_class):
    for result in results:
        name, digest = Path(result.path).name, compute_slide_digest(result.path)
        settings = OutputSettings(formats=[])
        write_result(result, output_directory / name, settings, name=name, patient=f"P-{name}", slide_digest=digest)
        for region in result.regions:
            if label := label_by_class(name, result.classify(region)):
                event = ReviewEvent("decision", "reviewer", region.outline, label)
                ReviewStore(output_directory).append_event(digest, result.slide, event)
    return output_directory


def reject_lobules(_, class_name):
    return {"DCIS": "dcis", "Invasive": "artefact"}.get(class_name)


@pytest.fixture
def run_train(slide_directory):
    def invoke(*arguments):
        arguments = ["train", "regions", *arguments, "--config", slide_directory / "config.yaml", "--device", "cpu"]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return invoke


def test_reviews_adapt_base_and_repeated_adaptation_keeps_earlier_reviews(results, run_train, tmp_path):
    model = tmp_path / "model"
    first_reviews = store_reviews(tmp_path / "first", results[:4], reject_lobules)
    outcome = run_train("--reviews", first_reviews, "-o", model, "--model", BASE_MODEL)
    assert outcome.exit_code == 0 and "4 held-out patients" in outcome.stdout
    assert load_bundle(BASE_MODEL).regions.files.items() <= load_bundle(model).regions.files.items()
    assert not any(b"P-0" in path.read_bytes() or b"0.tif" in path.read_bytes() for path in model.iterdir())

    # The same reviews replace their own earlier copy, and the comparison still holds each patient out.
    first_file = load_bundle(model).regions.files["adaptation"]
    assert run_train("--reviews", first_reviews, "-o", model).exit_code == 0
    assert load_bundle(model).regions.files["adaptation"] == first_file

    second_reviews = store_reviews(tmp_path / "second", results[4:6], reject_lobules)
    assert run_train("--reviews", second_reviews, "-o", model).exit_code == 0
    bundle = load_bundle(model)
    digests = {compute_slide_digest(result.path) for result in results[:6]}
    assert set(bundle.load_region_model().adaptation.slide_digests) == bundle.training_slide_digests == digests

    detector = gpudcis.Detector(model=model, device="cpu")
    reviewed, unseen = detector.analyse(results[0].path), detector.analyse(results[6].path)
    assert results[0].invasive_flagged and reviewed.flagged and not reviewed.invasive_flagged
    assert unseen.flagged and unseen.invasive_score < results[6].invasive_score


def test_worse_model_is_not_written(results, run_train, tmp_path, monkeypatch):
    def contradict_other_patients(name, class_name):
        return {"DCIS": "dcis" if name in ("0.tif", "1.tif") else "benign", "Invasive": "invasive"}.get(class_name)

    monkeypatch.setattr(correction, "FAMILY_VARIANCE", 0.01)  # A wide kernel lets the rejections reach every lesion.
    monkeypatch.setattr(adaptation_training, "CLASS_WEIGHTS", adaptation_training.CLASS_WEIGHTS[:1])
    reviews = store_reviews(tmp_path / "out", results, contradict_other_patients)
    outcome = run_train("--reviews", reviews, "-o", tmp_path / "model", "--model", BASE_MODEL)
    assert outcome.exit_code == 1 and "No model was written" in outcome.stdout
    assert not list((tmp_path / "model").iterdir())


def test_undecided_regions_are_not_labels(results, run_train, tmp_path):
    reviews = store_reviews(tmp_path / "out", results[:3], lambda _, name: "benign" if name == "Invasive" else None)
    with pytest.raises(InputError, match="DCIS or invasive were found for 0 patient"):
        run_train("--reviews", reviews, "-o", tmp_path / "model", "--model", BASE_MODEL)


def test_disputed_decisions_are_not_labels(results, run_train, tmp_path):
    reviews = store_reviews(tmp_path / "out", results[:2], reject_lobules)
    event = ReviewEvent("decision", "second reviewer", results[0].regions[0].outline, "invasive")
    ReviewStore(reviews).append_event(compute_slide_digest(results[0].path), results[0].slide, event)
    with pytest.raises(InputError, match="DCIS or invasive were found for 1 patient"):
        run_train("--reviews", reviews, "-o", tmp_path / "model", "--model", BASE_MODEL)


def test_replaced_slide_is_left_out(results, run_train, tmp_path):
    path = shutil.copy(results[3].path, tmp_path / "replaced.tif")
    replaced = gpudcis.detect(path, model=BASE_MODEL, device="cpu")
    reviews = store_reviews(tmp_path / "out", [*results[:3], replaced], reject_lobules)
    shutil.copy(results[4].path, path)
    outcome = run_train("--reviews", reviews, "-o", tmp_path / "model", "--model", BASE_MODEL)
    assert "Left out 1 slide(s)" in outcome.stdout and "3 held-out patients" in outcome.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "either a MANIFEST"), (["a.csv", "--reviews", "."], "either a MANIFEST"), (["--reviews", "."], "no review")],
)
def test_invalid_input_reports_cause(results, run_train, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        run_train(*arguments, "-o", "model")
    assert not list(tmp_path.iterdir())


def test_exported_benign_outline_is_a_label_only_if_a_person_changed_its_class(results, tmp_path):
    result = gpudcis.detect(results[0].path, model=BASE_MODEL, device="cpu", threshold=0.9999)
    write_result(result, tmp_path / "result", OutputSettings(formats=[]), name="slide")
    exported = read_annotations(tmp_path / "result" / "regions.geojson", result.slide)
    assert [annotation.name for annotation in exported][:2] == ["Benign", "Invasive"]
    lesion, lobule = (annotation.outline for annotation in exported[:2])
    annotations = [
        exported[0],
        Annotation(lobule, "Benign", exported[1].measurements),
        Annotation(lesion, "Benign", {"DCIS score": 0.1, "Invasive score": 0.1}),  # As release 0.1.0 exported it.
        Annotation(lobule, "Benign", {"DCIS score": 0.8, "Invasive score": 0.1}),
        Annotation(lobule, "Benign"),
    ]
    qupath.write_annotations(tmp_path / "edited.geojson", annotations, result.slide)
    outlines = read_outlines(tmp_path / "edited.geojson", result.slide, LabelSettings())["benign"]
    assert [outline.area for outline in outlines] == pytest.approx([lobule.area] * 3)
