import csv
import hashlib
import json
import shutil
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from shapely import box
from typer.testing import CliRunner

from gpudcis.annotations import Annotation
from gpudcis.annotations.formats import qupath
from gpudcis.cli import app
from gpudcis.config.labels import LabelSettings
from gpudcis.config.output import OutputSettings
from gpudcis.errors import InputError
from gpudcis.evaluation.error_analysis import find_false_positives, render_thumbnails
from gpudcis.evaluation.result_lookup import ResultLookup
from gpudcis.evaluation.run import run_evaluation
from gpudcis.manifest import read_manifest
from gpudcis.report import write_result
from gpudcis.result import Region, Result, ResultImages
from gpudcis.slides.info import SlideInfo

INFO = SlideInfo(1000, 800, (0.5, 0.5), "vendor", "mirax", bounds_origin=(40, 20))
MANIFEST = """slide,label,patient,annotations,mask
outlined.svs,dcis,a,outlined.geojson,mask.png
missed.svs,dcis,b,,
<b>alarm.svs,benign,c,,
clean.svs,normal,d,,
invasive.svs,invasive,e,,
unlabelled.svs,,f,,
broken.svs,dcis,g,outlined.geojson,mask.png
never-run.svs,benign,h,,
blank.svs,,i,,
"""


def make_square(x, y=100):
    return box(x, y, x + 100, y + 100)


def store_result(directory, name, regions=(), identity=None, **changes):
    """The map's left half is epithelium; the overview is pink, with a dark square at (100, 100)."""
    tissue, overview = np.full((100, 125), 2, np.uint8), np.full((200, 250, 3), (230, 180, 210), np.uint8)
    tissue[:, :50], overview[25:50, 25:50] = 1, 60
    values = {"status": "ok", "slide": INFO, "threshold": 0.5, "invasive_threshold": 0.5, **changes}
    scored = [Region(outline, score, invasive, 0.0025) for outline, score, invasive in regions]
    result = Result(directory / name, regions=scored, pictures=ResultImages(tissue, overview), **values)
    (directory / "out" / name).mkdir(parents=True)
    write_result(result, directory / "out" / name, OutputSettings(crops=0), name=name, **identity or {})


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    # Three lesions: one half covered by a flag, one under a low score, and one that a flag only borders.
    qupath.write_annotations(
        directory / "outlined.geojson", [Annotation(make_square(x), "DCIS") for x in (100, 400, 700)], INFO
    )
    store_result(
        directory, "outlined.svs", [(make_square(150), 0.9, 0), (make_square(800), 0.8, 0), (make_square(400), 0.3, 0)]
    )
    store_result(directory, "missed.svs", [(make_square(100), 0.4, 0)])
    store_result(
        directory, "<b>alarm.svs", [(make_square(100), 0.7, 0), (make_square(300), 0.6, 0), (make_square(500), 0.35, 0)]
    )
    store_result(directory, "clean.svs")
    store_result(directory, "invasive.svs", [(make_square(100), 0.05, 0.9)])
    store_result(directory, "unlabelled.svs", [(make_square(100), 0.99, 0)])
    store_result(directory, "broken.svs", status="failed", error="the file is truncated", slide=None)
    store_result(directory, "blank.svs", status="no_tissue")
    # Columns of 200 pixels. Of the map's two of epithelium, one is right and one unlabelled; it misses a third.
    Image.fromarray(np.tile(np.uint8([1, 0, 1, 2, 2]), (4, 1))).save(directory / "mask.png")
    (directory / "manifest.csv").write_text(MANIFEST)
    return directory


@pytest.fixture(scope="module")
def invocation(study):
    arguments = ["evaluate", study / "manifest.csv", "--results", study / "out", "-o", study / "evaluation"]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def metrics(study, invocation):
    return json.loads((study / "evaluation" / "metrics.json").read_bytes())


def write_manifest(study, tmp_path, text):
    """`@` stands for the study's directory. Each slide is its own patient unless `text` has that column."""
    if "patient" not in text:
        text = "".join(f"{line},{number or 'patient'}\n" for number, line in enumerate(text.splitlines()))
    (tmp_path / "manifest.csv").write_text(text.replace("@", f"{study}/"))
    return tmp_path / "manifest.csv"


def test_slide_metrics_exclude_invasive_and_unlabelled_slides(metrics):
    # DCIS scores 0.9 and 0.4 against 0.7 and 0: three pairs of four are in order.
    assert (metrics["auc"], metrics["auc_ci95"]) == (0.75, [0, 1])
    assert (metrics["sensitivity"], metrics["specificity"], metrics["false_positives_per_slide"]) == (0.5, 0.5, 1)
    assert metrics["slide_froc"]["sensitivity"] == {"0.5": 0.5, "1": 1, "2": 1, "3": 1, "4": 1}
    assert metrics["slide_froc"]["sensitivity_ci95"]["2"] == pytest.approx(binomtest(2, 2).proportion_ci())


def test_lesion_metrics(metrics):
    lesions = metrics["lesions"]
    assert (lesions["count"], lesions["found"], lesions["flags_outside"], lesions["dice"]) == (3, 1, 1, 0.5)
    assert list(metrics["lesion_froc"]["sensitivity"].values()) == [1 / 3, 1 / 3, 2 / 3, 2 / 3, 2 / 3]


def test_epithelium_and_invasive_metrics(metrics):
    assert metrics["epithelium"]["dice"] == metrics["epithelium"]["mean_dice"] == 2 * 1 / (2 + 1)
    invasive = metrics["invasive"]
    assert (invasive["slides"], invasive["auc"], invasive["sensitivity"], invasive["flagged_as_dcis"]) == (1, 1, 1, 0)


def test_slides_that_were_not_analysed_are_counted_and_named(invocation, metrics):
    assert invocation.exit_code == 1
    assert "6 of 9 slides analysed" in invocation.output
    assert metrics["slides"] == {"total": 9, "ok": 6, "no_tissue": 1, "failed": 1, "missing": 1}
    assert [row["slide"] for row in metrics["not_analysed"]] == ["broken.svs", "never-run.svs", "blank.svs"]
    with_errors = metrics["not_analysed_as_errors"]
    assert [with_errors[key] for key in ("auc", "sensitivity", "specificity")] == pytest.approx([3 / 9, 1 / 3, 1 / 3])
    assert (with_errors["lesions"]["sensitivity"], with_errors["epithelium"]["dice"]) == (1 / 6, 2 / 5)


def test_the_table_gives_no_score_to_a_slide_that_was_not_analysed(study, invocation):
    with (study / "evaluation" / "per_slide.csv").open(newline="") as file:
        rows = {row["slide"]: (row["status"], row["score"], row["flagged"]) for row in csv.DictReader(file)}
    assert len(rows) == 9
    assert (rows["outlined.svs"], rows["never-run.svs"]) == (("ok", "0.9", "true"), ("missing", "", ""))


def test_page_sorts_errors_and_escapes_names(study, invocation):
    page = (study / "evaluation" / "evaluation.html").read_text(encoding="utf-8")
    order = ["the file is truncated", "no region found", "score 0.300", "score 0.400", "score 0.700", "score 0.600"]
    assert sorted(order, key=page.index) == order
    assert "&lt;b&gt;alarm.svs" in page
    assert "<b>alarm" not in page
    assert sorted(path.name for path in (study / "evaluation").glob("*.png")) == [
        *("lesion_froc.png", "roc.png", "slide_froc.png")
    ]


def test_thumbnail_is_centered_on_the_error(study):
    entry = read_manifest(study / "manifest.csv")[2]
    thumbnail, _ = render_thumbnails(
        find_false_positives([ResultLookup(study / "out").compare_entry(entry, LabelSettings())])
    )
    rows, columns = np.nonzero(np.asarray(Image.open(BytesIO(thumbnail.jpeg))).max(axis=2) < 100)
    assert thumbnail.center == (150, 150)
    assert (rows.mean(), columns.mean()) == pytest.approx((191.5, 191.5), abs=2)


def test_results_are_matched_by_path_and_undefined_metrics_are_null(study, tmp_path):
    (tmp_path / "roc.png").write_text("from an earlier evaluation")
    path = write_manifest(study, tmp_path, "slide,annotations\n@outlined.svs,@outlined.geojson\n")
    arguments = ["evaluate", path, "--results", study / "out", "-o", tmp_path]
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    metrics = json.loads((tmp_path / "metrics.json").read_bytes())
    assert (metrics["labels"]["dcis"], metrics["lesions"]["found"]) == (1, 1)
    assert [metrics[key] for key in ("auc", "auc_ci95", "lesion_froc", "not_analysed_as_errors")] == [None] * 4
    assert not (tmp_path / "roc.png").exists()


def test_corrupt_result_has_status_missing(study, tmp_path):
    shutil.copytree(study / "out" / "missed.svs", tmp_path / "missed.svs")
    (tmp_path / "missed.svs" / "regions.geojson").write_text("{")
    comparison = ResultLookup(tmp_path).compare_entry(read_manifest(study / "manifest.csv")[1], LabelSettings())
    assert (comparison.status, comparison.is_analysed) == ("missing", False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("slide\n@clean.svs\n", "nothing to evaluate against"),
        ("slide,label,patient\n@clean.svs,normal,\n", "copy the `slide` column"),
        ("slide,label\nother.svs,dcis\n", "holds no result for any slide"),
        ("slide,label,annotations\n@clean.svs,normal,@outlined.geojson\n", "outlines dcis on .* labels normal"),
        ("slide,annotations\n@missed.svs,@out/missed.svs/regions.geojson\n", "against its own regions"),
        ("slide,mask\n@missed.svs,absent.png\n", r"absent\.png: cannot read the mask"),
    ],
)
def test_usage_error_writes_nothing(study, tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        run_evaluation(write_manifest(study, tmp_path, text), study / "out", tmp_path / "evaluation", LabelSettings())
    assert not (tmp_path / "evaluation").exists()


def evaluate_directory(directory, manifest_text):
    manifest = write_manifest(directory, directory, manifest_text)
    return run_evaluation(manifest, directory / "out", directory / "evaluation", LabelSettings())


def test_training_slides_are_left_out_and_counted(tmp_path):
    store_result(tmp_path, "seen.svs", [(make_square(100), 0.9, 0)], {"in_training_set": True})
    store_result(tmp_path, "new.svs", [(make_square(100), 0.1, 0)], {"in_training_set": False})
    store_result(tmp_path, "clean.svs", [(make_square(100), 0.2, 0)])
    record = evaluate_directory(tmp_path, "slide,label,patient\nseen.svs,dcis,a\nnew.svs,dcis,a\nclean.svs,benign,b\n")
    assert (record.auc, record.sensitivity, record.slides.total, record.unchecked_slides) == (0, 0, 2, 1)
    assert (record.training_slides, record.training_patient_slides) == (["seen.svs"], ["new.svs"])
    assert "trained on them: 1 slide." in (tmp_path / "evaluation/evaluation.html").read_text(encoding="utf-8")
    assert evaluate_directory(tmp_path, "slide,label\nseen.svs,dcis\n").sensitivity is None


def test_regions_and_lesions_inside_ignore_outlines_do_not_count(tmp_path):
    ignored = Annotation(box(0, 0, 270, 400), "Ignore*")
    qupath.write_annotations(tmp_path / "benign.geojson", [ignored], INFO)
    qupath.write_annotations(
        tmp_path / "dcis.geojson", [ignored, *(Annotation(make_square(x), "DCIS") for x in (100, 500))], INFO
    )
    store_result(
        tmp_path, "benign.svs", [(make_square(100), 0.9, 0.9), (make_square(200), 0.8, 0), (make_square(250), 0.6, 0)]
    )
    store_result(tmp_path, "dcis.svs", [(make_square(100), 0.95, 0), (make_square(500), 0.4, 0)])
    record = evaluate_directory(
        tmp_path, "slide,label,annotations\nbenign.svs,benign,benign.geojson\ndcis.svs,dcis,dcis.geojson\n"
    )
    assert (record.ignored_regions, record.false_positives_per_slide, record.invasive.specificity) == (3, 1, 1)
    assert (record.auc, record.sensitivity, record.lesions.count, record.lesions.found) == (0, 0, 1, 0)
    assert "Region 3 of a benign slide" in (tmp_path / "evaluation/evaluation.html").read_text(encoding="utf-8")


def test_result_limited_to_a_region_of_interest_is_refused(tmp_path):
    store_result(tmp_path, "part.svs", roi=make_square(100))
    with pytest.raises(InputError, match="without --roi"):
        evaluate_directory(tmp_path, "slide,label\npart.svs,benign\n")


def test_result_of_other_content_under_the_same_name_is_missing(tmp_path):
    for name in ("same.svs", "reused.svs"):
        store_result(tmp_path, name, identity={"slide_digest": hashlib.sha256(b"monday").hexdigest()})
    (tmp_path / "same.svs").write_bytes(b"monday")
    (tmp_path / "reused.svs").write_bytes(b"tuesday")
    record = evaluate_directory(tmp_path, "slide,label\nsame.svs,benign\nreused.svs,benign\n")
    assert [(slide.slide, slide.status) for slide in record.not_analysed] == [("reused.svs", "missing")]
