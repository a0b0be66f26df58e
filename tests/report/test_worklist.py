import csv

import pytest

from gpudcis.report import read_summary_row, write_worklist
from tests.report.printing import print_page
from tests.report.samples import make_failed_result, make_no_tissue_result, make_region, make_result, write_sample

SPECIAL_NAME = "=<b>é #1?%/s.svs"


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("output_directory")
    slides = [
        ("low", "A", make_result([make_region(0, 0, score=0.1)], warnings=["Pale.", "Coarse."])),
        (SPECIAL_NAME, "B", make_result([make_region(0, 0, score=0.4)])),
        ("blank", None, make_no_tissue_result()),
        ("invasive", "B", make_result([make_region(0, 0, score=0.05, invasive=0.9)])),
        ("dcis", "A", make_result([make_region(0, 0, score=0.8)])),
        ("broken", "B", make_failed_result()),
    ]
    rows = [
        read_summary_row(write_sample(result, output_directory / name, name=name, patient=patient))
        for name, patient, result in slides
    ]
    write_worklist(output_directory, rows)
    return output_directory


def read_summary(output_directory):
    with (output_directory / "summary.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def get_slide_names(page):
    return page.locator("tbody a").all_inner_texts()


def test_summary_is_sorted_by_priority(batch):
    rows = read_summary(batch)
    assert [(row["slide"], row["score"], row["flagged"], row["invasive_flagged"]) for row in rows] == [
        ("broken", "", "", ""),
        ("dcis", "0.8", "true", "false"),
        ("invasive", "0.05", "false", "true"),
        ("blank", "", "", ""),
        (f"'{SPECIAL_NAME}", "0.4", "false", "false"),
        ("low", "0.1", "false", "false"),
    ]
    assert rows[-1]["warnings"] == "Pale. | Coarse."
    assert not list(batch.glob(".*"))


def test_a_name_that_is_not_utf8_is_listed(tmp_path):
    write_worklist(
        tmp_path, [read_summary_row(write_sample(make_failed_result(), tmp_path / "s", name="caf\udce9.svs"))]
    )
    assert read_summary(tmp_path)[0]["slide"].startswith("caf")
    assert "caf%E9.svs" in (tmp_path / "index.html").read_text(encoding="utf-8")


def test_page_sorts_filters_groups_and_links(open_page, batch):
    page = open_page(batch / "index.html")
    assert get_slide_names(page) == ["broken", "dcis", "invasive", "blank", SPECIAL_NAME, "low"]
    badges = page.locator("tbody .badge").all_inner_texts()
    assert badges == ["Failed", "DCIS", "Invasive", "No tissue", "Not flagged", "Not flagged"]

    page.click("#by-score button")
    assert get_slide_names(page) == ["dcis", SPECIAL_NAME, "low", "invasive", "broken", "blank"]
    page.check("#group")
    assert get_slide_names(page) == ["dcis", "low", SPECIAL_NAME, "invasive", "broken", "blank"]
    page.click("#filters .unflagged")
    assert get_slide_names(page) == [SPECIAL_NAME, "low"]
    assert page.locator("tr.patient").first.locator(".badge").all_inner_texts() == [
        *("Failed: 1", "Invasive: 1", "Not flagged: 1")
    ]
    assert page.inner_text("#unscored").startswith("2 slides without a result")
    page.fill("#search", "<B>")
    page.click("tbody a")
    page.wait_for_selector("#verdict")
    assert page.inner_text("h1") == SPECIAL_NAME
    page.go_back()
    assert get_slide_names(page) == [SPECIAL_NAME]


def test_ten_thousand_slides_are_paged(open_page, batch, tmp_path):
    row = read_summary_row(batch / "low")
    write_worklist(
        tmp_path, [row.model_copy(update={"slide": f"s{number}", "score": number / 1e5}) for number in range(10_000)]
    )
    assert (tmp_path / "index.html").stat().st_size < 2 << 20
    page = open_page(tmp_path / "index.html")
    page.click("#next")
    assert get_slide_names(page) == [f"s{number}" for number in range(9899, 9799, -1)]
    page.fill("#search", "s4321")
    assert get_slide_names(page) == ["s4321"]


def test_empty_batch_writes_empty_worklist(open_page, tmp_path):
    write_worklist(tmp_path, [])
    assert read_summary(tmp_path) == []
    assert open_page(tmp_path / "index.html").inner_text("#count") == "0 slides"


def test_printing_keeps_every_row_and_column(open_page, batch, tmp_path):
    row = read_summary_row(batch / "dcis").model_copy(update={"case": "B27-00412", "excluded_total_mm2": 7.77})
    rows = [
        row.model_copy(update={"slide": f"scans/2027/s{n:03}.svs", "threshold": 0.5 + n % 2 / 10}) for n in range(120)
    ]
    write_worklist(tmp_path, rows)
    page = open_page(tmp_path / "index.html")
    text = print_page(page)[1]
    assert text.count("7.77") == 120
    assert page.locator("tbody tr").count() == 100


def test_mixed_models_and_superseded_results_are_marked(open_page, batch, tmp_path):
    assert open_page(batch / "index.html").is_hidden("#mixed")
    row = read_summary_row(batch / "dcis")
    changes = {"slide": "dcis.superseded-0a1b2c3d", "superseded_by": "dcis", "model_digest": "fedcba9876"}
    write_worklist(tmp_path, [row, row.model_copy(update=changes)])
    page = open_page(tmp_path / "index.html")
    assert "2 combinations of model and thresholds" in page.inner_text("#mixed")
    superseded = page.locator("tbody tr").last
    assert all(text in superseded.inner_text() for text in ("DCIS", "Superseded: dcis", "fedcba98, thresholds 0.5"))
    assert superseded.locator("a").get_attribute("href") == "./dcis.superseded-0a1b2c3d/report.html"
    assert [row["superseded_by"] for row in read_summary(tmp_path)] == ["", "dcis"]
