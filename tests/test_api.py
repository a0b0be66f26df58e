import json
import re
import subprocess
import sys
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import psutil
import pytest
import shapely
import tifffile
from matplotlib.figure import Figure

import gpudcis
from gpudcis.diagnostics.synthetic import draw_image
from gpudcis.regions.feature_sets import FEATURE_NAMES, get_feature_family
from tests.test_roi import write_geojson

DOCS = Path(__file__).parents[1] / "docs" / "api.md"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("api")
    rgb = draw_image(size_mm=(1.0, 0.8))[0]
    tifffile.imwrite(directory / "slide.tif", rgb, tile=(256, 256), resolution=(2e4, 2e4), resolutionunit="centimeter")
    for name in ("roi.geojson", "slide.geojson"):
        write_geojson(directory / name, ("Region*", shapely.box(0, 0, 1000, 1600)))
    return directory


@pytest.fixture(scope="module")
def examples(directory):
    """The variables that the examples in docs/api.md define."""
    variables = {}
    with chdir(directory):
        for code in re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL):
            exec(code, variables)
    return variables


def test_array_gives_result_of_file(examples):
    assert examples["result"].regions and examples["from_array"].regions == examples["result"].regions


def test_measures_and_table_equal_saved_files(examples, directory):
    result, record = examples["result"], json.loads((directory / "saved/result.json").read_text())
    names = [name for name in record if re.search(r"_(mm2?|regions|count|score|flagged)$", name)]
    assert len(names) > 15 and {name: getattr(result, name) for name in names} == {name: record[name] for name in names}
    expected = pandas.read_csv(directory / "saved/regions.csv", encoding="utf-8-sig").select_dtypes(float)
    pandas.testing.assert_frame_equal(examples["table"][expected.columns], expected, atol=1e-4)
    features = list(result.features)
    assert features and examples["loaded"].to_dataframe()[features].equals(examples["table"][features])
    assert [outline.area for outline in examples["outlines"]] == pytest.approx([r.outline.area for r in result.regions])


def test_measures_follow_threshold(examples):
    result = examples["result"]
    assert replace(result, threshold=0).flagged_regions == len(result.regions)
    assert replace(result, threshold=2).flagged_mm2 == 0


def test_detect_many_keeps_order_and_matches_detect(examples, directory):
    slide, detector = directory / "slide.tif", examples["detector"]
    sources = [np.full((50, 50, 3), 240, np.uint8), slide, directory / "absent.svs"]
    results = list(detector.detect_many(iter(sources), mpp=0.5, roi=directory))
    assert [result.status for result in results] == ["failed", "ok", "failed"] and "array.geojson" in results[0].error
    assert results[1].regions == examples["limited"].regions and results[1].threshold == 0.4
    assert not [child for child in psutil.Process().children() if "gpudcis" in " ".join(child.cmdline())]


def test_every_view_of_limited_result_names_roi(examples):
    result = examples["limited"]
    assert "roi_mm2=0.4" in repr(result) and "region of interest only" in result._repr_html_()
    assert "region of interest only" in result.plot(Figure().add_subplot()).get_title()
    assert result.to_dataframe().attrs["roi_mm2"] == 0.4 and result.__geo_interface__["roi"]


def test_run_command_stores_roi(examples, directory, tmp_path):
    command = [sys.executable, "-m", "gpudcis", "run", "slide.tif", "--roi", "roi.geojson", "-o", tmp_path]
    log = subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stderr
    assert "region of interest only" in log and gpudcis.load_result(tmp_path / "slide.tif").roi.equals(
        examples["limited"].roi
    )


def test_views_are_short_and_escape_user_text(examples):
    result = replace(examples["result"], path=Path("<b>$a^$.tif"), warnings=["<script>"])
    assert len(repr(result)) < 150 and "<script>" not in result._repr_html_() and "<b>" not in result._repr_html_()
    axes = result.plot(Figure().add_subplot())
    axes.figure.draw_without_rendering()
    assert sum(len(lines.get_segments()) for lines in axes.collections) >= len(result.regions)


def test_failed_result_has_no_measures_or_table(examples, tmp_path):
    result = examples["detector"].detect(tmp_path / "absent.svs")
    assert set(result.measures.values()) == {None} and "absent.svs" in repr(result) and "failed" in result._repr_html_()
    for export in (result.to_dataframe, result.plot, lambda: result.__geo_interface__):
        with pytest.raises(gpudcis.InputError, match="absent"):
            export()
    assert gpudcis.load_result(result.save(tmp_path / "saved")).error == result.error


def test_result_without_regions_has_empty_table(examples, tmp_path):
    result = examples["detector"].detect(np.full((300, 300, 3), 240, np.uint8), mpp=0.5)
    assert result.status == "no_tissue" and result.to_dataframe().empty and "no tissue" in result._repr_html_()
    assert gpudcis.load_result(result.save(tmp_path)).status == "no_tissue"


def test_save_never_overwrites_files(examples, tmp_path):
    (tmp_path / "regions.geojson").write_text("edited")
    with pytest.raises(gpudcis.InputError, match="not empty"):
        examples["result"].save(tmp_path)
    assert (tmp_path / "regions.geojson").read_text() == "edited"


def test_invalid_source_names_its_cause(examples):
    detector, rgb = examples["detector"], np.zeros((9, 9, 3), np.uint8)
    for call, message in (
        (lambda: detector.detect(rgb), "mpp"),
        (lambda: detector.detect(["a.svs"]), "type list"),
        (lambda: detector.detect_many("a.svs"), "one slide"),
    ):
        with pytest.raises(gpudcis.InputError, match=message):
            call()
    assert "float64" in detector.detect(rgb / 255, mpp=0.5).error and "too coarse" in detector.detect(rgb, mpp=4).error


def test_dir_lists_api_without_importing_it():
    code = "import sys, gpudcis; print(*dir(gpudcis)); assert 'numpy' not in sys.modules"
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"Detector", "GpudcisError", "Region", "Result", "detect", "load_result"} <= set(names)


def test_feature_dictionary_lists_every_family():
    cells = re.findall(r"^\| (`.*?`) \|", DOCS.read_text().partition("## Features")[2], re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(cells))) == set(map(get_feature_family, FEATURE_NAMES))
