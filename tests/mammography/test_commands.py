import csv
import hashlib
import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage
from typer.testing import CliRunner

from gpudcis.cli import mammo
from gpudcis.errors import InputError
from gpudcis.mammography.benchmark import run_benchmark
from gpudcis.mammography.dataset import read_dataset
from gpudcis.mammography.patches import read_patch
from gpudcis.mammography.process_pool import ProcessPool
from gpudcis.mammography.records import read_rows


def run_mammo(*arguments):
    result = CliRunner().invoke(mammo.app, [*map(str, arguments), "--jobs", "1"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write_csv(path, rows, delimiter=","):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path


def make_bcdr_rows():
    """As BCDR writes them, padded labels included. Shape separates the classes; the last two are not masses."""
    rng = np.random.default_rng(0)
    return [
        {
            "patient_id": i // 2,
            "image_view": (1, 4)[i % 2],
            "mammography_nodule": int(i < 48),
            "age": 40 + i // 2 % 7,
            "density": " NaN" if i == 5 else 1 + i // 2 % 3,
            "s_form": round(i // 2 % 2 + rng.normal(0, 0.1), 4),
            "classification": " Malign " if i // 2 % 2 else " Benign ",
        }
        for i in range(50)
    ]


@pytest.fixture
def table(tmp_path):
    return write_csv(tmp_path / "table.csv", make_bcdr_rows())


@pytest.fixture(scope="module")
def patches(tmp_path_factory):
    """A directory with an index of rough and smooth patches, its descriptors and a model."""
    directory, rng, rows = tmp_path_factory.mktemp("patches"), np.random.default_rng(0), []
    for i in range(10):
        gray = ndimage.gaussian_filter(rng.random((32, 40)), (2, 0.5)[i % 2])
        Image.fromarray((gray * 255).astype(np.uint8)).save(directory / f"{i}.png")
        rows.append({"file": f"{i}.png", "patient_id": f"=P{i}", "label": ("benign", "malignant")[i % 2]})
    run_mammo("features", write_csv(directory / "index.csv", rows), "-o", directory / "features.csv", "--centre")
    run_mammo("train", directory / "features.csv", "-o", directory / "model", "--features", "haralick")
    return directory


def test_predict_gives_same_scores_from_images_and_descriptors(patches, tmp_path):
    for name in "index.csv", "features.csv":
        run_mammo("predict", patches / "model", patches / name, "-o", tmp_path / name)
    scored = read_csv(tmp_path / "index.csv")
    assert scored == read_csv(tmp_path / "features.csv")
    assert [float(row["malignancy"]) > 0.5 for row in scored] == [False, True] * 5
    assert scored[0]["patient_id"] == "'=P0"


def test_predict_rejects_other_bit_depth(patches, tmp_path):
    Image.fromarray(np.eye(20, dtype=np.uint16) * 9000).save(tmp_path / "deep.png")
    index = write_csv(tmp_path / "index.csv", [{"file": "deep.png", "patient_id": 1}])
    with pytest.raises(InputError, match="line 2: the image has 16 bits"):
        run_mammo("predict", patches / "model", index, "-o", tmp_path / "out.csv")
    assert {path.name for path in tmp_path.iterdir()} == {"deep.png", "index.csv"}


@pytest.mark.parametrize(
    ("name", "bits", "options"),
    [("a.png", 8, {}), ("a.png", 16, {}), ("a.tif", 16, {}), ("a.tif", 16, {"photometric": "miniswhite"})],
)
def test_read_patch_crops_outline_bounding_box(tmp_path, name, bits, options):
    gray = np.random.default_rng(0).integers(256, size=(60, 80)) / 255
    pixels = ((1 - gray if options else gray) * (2**bits - 1)).round().astype(f"uint{bits}")
    if name.endswith("tif"):
        tifffile.imwrite(tmp_path / name, pixels, **options)
    else:
        Image.fromarray(pixels).save(tmp_path / name)
    outline = {"patient_id": 1, "image_filename": f" {name}", "lw_x_points": " 50 80 60", "lw_y_points": " 10 20 40"}
    patch, depth = read_patch(read_rows(write_csv(tmp_path / "outlines.csv", [outline]))[0])
    assert depth == bits
    assert patch == pytest.approx(gray[10:41, 50:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_filename": "gone.png"}, "the image 'gone.png' is missing"),
        ({"image_filename": "outlines.csv"}, "cannot read"),
        ({"image_filename": "red.png"}, "colour"),
        ({"lw_x_points": "10 300"}, "outside the image"),
        ({"lw_x_points": ""}, "pixel coordinates"),
        ({"lw_x_points": "5 5"}, "one pixel wide"),
        ({"classification": "Maligant"}, "'Maligant'"),
    ],
)
def test_invalid_outline_row_error_names_line(tmp_path, change, message):
    Image.fromarray(np.eye(30, dtype=np.uint8)).save(tmp_path / "a.png")
    Image.new("RGB", (30, 30), "red").save(tmp_path / "red.png")
    row = {"patient_id": 1, "image_filename": "a.png", "lw_x_points": "0 20", "lw_y_points": "0 20"} | change
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        run_mammo("features", write_csv(tmp_path / "outlines.csv", [row]), "-o", tmp_path / "out.csv")


@pytest.mark.parametrize(
    ("column", "text"),
    [
        ("classification", "Normal"),
        ("classification", ""),
        ("patient_id", ""),
        ("image_view", "7"),
        ("age", "1953"),
        ("s_form", "big"),
        ("s_form", ""),
    ],
)
def test_invalid_cell_error_names_line(tmp_path, column, text):
    rows = make_bcdr_rows()
    rows[3][column] = text
    with pytest.raises(InputError, match="line 5: "):
        read_dataset(write_csv(tmp_path / "table.csv", rows))


def test_one_class_is_refused_in_the_table_and_in_a_view(tmp_path):
    rows = [row | {"classification": "Benign"} for row in make_bcdr_rows()]
    with pytest.raises(InputError, match="line 2 to line 49: the lesions have 24 benign and 0 malignant"):
        read_dataset(write_csv(tmp_path / "table.csv", rows))
    rows[::2] = make_bcdr_rows()[::2]
    with pytest.raises(InputError, match="line 3 to line 49: the MLO views"):
        run_mammo("benchmark", write_csv(tmp_path / "table.csv", rows), "-o", tmp_path / "out")


def test_spreadsheet_variant_gives_same_dataset(table, tmp_path):
    rows = [
        {
            name.upper().replace("E_V", "E V"): str(cell).replace(".", ",").upper()
            for name, cell in reversed(row.items())
        }
        for row in make_bcdr_rows()
    ]
    clean, saved = read_dataset(table), read_dataset(write_csv(tmp_path / "saved.csv", rows, ";"))
    np.testing.assert_equal((*saved.samples, saved.views), (*clean.samples, clean.views))
    assert (len(clean.rows), len(read_dataset(table, all_lesions=True).rows)) == (48, 50)


def test_ambiguous_thousands_separator_is_rejected(tmp_path):
    rows = [row | {"s_form": "0,5", "s_area": "8.607"} for row in make_bcdr_rows()]
    with pytest.raises(InputError, match=r"line 2: s_area .* thousands"):
        read_dataset(write_csv(tmp_path / "saved.csv", rows, ";"))


def test_subsets_are_never_pooled_and_rows_without_a_view_are(tmp_path):
    rows = [row | {"subset": "AB"[i >= 24], "image_view": ""} for i, row in enumerate(make_bcdr_rows())]
    table = write_csv(tmp_path / "table.csv", [{name: row[name] for name in row if name != "s_form"} for row in rows])
    with pytest.raises(InputError, match="mixes the subsets A, B"):
        read_dataset(table)
    run_mammo("benchmark", table, "-o", tmp_path, "--subset", "a", "--splits", 1)
    assert {(row["view"], row["split"]) for row in read_csv(tmp_path / "runs.csv")} == {
        ("pooled", "0"),
        ("pooled", "1"),
    }


def test_benchmark_writes_its_results_and_resumes_to_the_same_ones(table, tmp_path):
    uninterrupted, resumed = tmp_path / "whole", tmp_path / "resumed"
    assert "Left out as not masses: 2" in run_mammo("benchmark", table, "-o", uninterrupted, "--splits", 1)
    ranking = {row["features"]: row for row in read_csv(uninterrupted / "ranking.csv")}
    assert float(ranking["bcdr_shape"]["nested_auc"]) == float(ranking["bcdr_shape+clinical"]["median_auc"]) == 1
    assert float(ranking["clinical"]["median_auc"]) < 1
    runs = read_csv(uninterrupted / "runs.csv")
    assert (len(runs), sum(row["nested_choice"] == "true" for row in runs)) == (50, 10)
    assert (uninterrupted / "report.html").read_text().count("data:image/png") == 3

    def interrupt(completed_count, total):
        if completed_count == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_benchmark(read_dataset(table), resumed, ProcessPool(1, interrupt), split_count=1)
    assert "Benchmarking: 3 of 3" in run_mammo("benchmark", table, "-o", resumed, "--splits", 1)
    assert read_csv(resumed / "runs.csv") == runs
    with pytest.raises(InputError, match="other data or options"):
        run_mammo("benchmark", table, "-o", uninterrupted, "--seed", 1)


def test_process_pool_preserves_order():
    assert list(ProcessPool(2).map(pow, [(i, 2) for i in range(9)])) == [i * i for i in range(9)]


def test_unscorable_rows_get_note_and_no_score(table, tmp_path):
    run_mammo("train", table, "-o", tmp_path / "model", "--features", "bcdr_shape+clinical", "--classifier", "forest")
    assert "Scored 47 of 50" in run_mammo("predict", tmp_path / "model", table, "-o", tmp_path / "out.csv")
    scored = read_csv(tmp_path / "out.csv")
    assert [(scored[i]["malignancy"], scored[i]["note"]) for i in (5, 49)] == [
        ("", "not scored: no density"),
        ("", "not scored: not a mass"),
    ]
    assert float(scored[0]["malignancy"]) < 0.2 < 0.8 < float(scored[2]["malignancy"])


def test_format_1_model_gives_analytic_score(table, tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    np.savez(model / "arrays.npz", np.array([[2.0, -1.0]]))
    manifest = {
        "format": 1,
        "kind": "mammography",
        "features": "clinical",
        "variant": "",
        "classifier": "svm",
        "parameter": 1,
        "tuning_auc": 0.7,
        "images": 9,
        "malignant": 4,
        "masses_only": True,
        "bits": [],
        "slope": 3,
        "intercept": 0.5,
        "columns": [{"name": "age", "low": 30, "factor": 0.025}],
        "sha256": hashlib.sha256((model / "arrays.npz").read_bytes()).hexdigest(),
    }
    (model / "model.json").write_text(json.dumps(manifest))
    run_mammo("predict", model, table, "-o", tmp_path / "out.csv")
    assert read_csv(tmp_path / "out.csv")[0]["malignancy"] == "0.2689"  # aged 40: log odds of -1


def test_inputs_and_models_are_never_overwritten(patches):
    for call in (
        ("features", patches / "index.csv", "-o", patches / "index.csv"),
        ("features", patches / "index.csv", "-o", patches / "3.png"),
        ("predict", patches / "model", patches / "features.csv", "-o", patches / "model/model.json"),
        ("train", patches / "features.csv", "-o", patches / "model"),
    ):
        with pytest.raises(InputError, match=r"one of the inputs|is not empty"):
            run_mammo(*call)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "this release reads"), ({"sha256": "0"}, "corrupt"), ({"columns": []}, "corrupt"), ({}, "lacks")],
)
def test_predict_rejects_invalid_model(patches, table, tmp_path, change, message):
    manifest = shutil.copytree(patches / "model", tmp_path / "model") / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InputError, match=message):
        run_mammo("predict", manifest.parent, table, "-o", tmp_path / "out.csv")


def test_missing_extra_error_names_extra(monkeypatch, table, tmp_path):
    monkeypatch.setattr(mammo, "find_spec", lambda name: None if name == "pywt" else name)
    with pytest.raises(InputError, match=r"no pywt.*gpudcis\[mammo\]"):
        run_mammo("benchmark", table, "-o", tmp_path)


def test_published_bcdr_table_is_read_unmodified(data):
    dataset = read_dataset(data / "mammography/bcdr/bcdr_f01_features.csv")
    assert (len(dataset.rows), dataset.non_mass_count) == (224, 128)
    assert [len(dataset.feature_sets[name][""]) for name in ("clinical", "bcdr_all")] == [8, 28]


@pytest.mark.parametrize("separator", [" ", "", "-"])
def test_heading_spellings_and_total_row_give_same_dataset(table, tmp_path, separator):
    rows = [
        {name if name == "s_form" else name.title().replace("_", separator): cell for name, cell in row.items()}
        for row in [*make_bcdr_rows(), {"patient_id": "Total", "age": 2140}]
    ]
    expected, actual = read_dataset(table), read_dataset(write_csv(tmp_path / "saved.csv", rows))
    np.testing.assert_equal((*actual.samples, actual.views), (*expected.samples, expected.views))


def test_train_selects_knn_only_on_request(tmp_path):
    rows = [
        {"patient_id": index, "s_x": x, "s_y": y, "label": ("benign", "malignant")[(x + y) % 2]}
        for index, (x, y, _) in enumerate(np.ndindex(4, 4, 6))
    ]
    table = write_csv(tmp_path / "table.csv", rows)
    assert "with knn" not in run_mammo("train", table, "-o", tmp_path / "default")
    assert "with knn" in run_mammo("train", table, "-o", tmp_path / "requested", "--classifier", "knn")
