import csv
import html
import re
import shutil
from dataclasses import replace
from io import StringIO

import numpy as np
import pytest
import simplejpeg

from gpudcis.annotations import read_outlines
from gpudcis.config.labels import LabelSettings
from gpudcis.reviews import read_reviewed_slides
from tests.report.samples import SLIDE, make_region, make_result, write_sample
from tests.server.harness import NAVY, PINK, build_slide_url, draw_pixels, get_api_url

TRIANGLE = [[3000, 200], [3400, 200], [3000, 600]]  # 0.02 mm²


def post_decision(client, api_url, label, **target):
    return (
        client.post(f"{api_url}/events", json={"kind": "decision", "label": label, **target}).raise_for_status().json()
    )


def read_measures(review, table="slide"):
    """Return the (model, reviewed) texts of each measure in a review's table."""
    content = review["measures_html"].split(f'id="{table}-measures"')[1].split("</table>")[0]
    rows = re.findall(r'data-measure="(\w+)">(.*?)</tr>', content, re.DOTALL)
    return {
        name: tuple(re.sub("<.*?>", "", cell) for cell in re.findall(r"<td.*?>(.*?)</td>", row)) for name, row in rows
    }


def list_slide_names(client, query=""):
    return [html.unescape(name) for name in re.findall(r'<a id="slide-.*?>(.*?)</a>', client.get(f"/{query}").text)]


def test_tiles_hold_the_slides_pixels_at_every_level(server):
    server.add_result("a.tif", has_slide=True)
    client = server.connect("ann")
    api_url = get_api_url(client, "a.tif")

    def read_tile(path):
        return simplejpeg.decode_jpeg(client.get(f"{api_url}/tiles/slide/{path}").content).astype(int)

    assert np.abs(read_tile("0/12/6") - draw_pixels()[1536:1792, 3072:3328]).mean(axis=2).mean() < 15
    assert read_tile("0/15/11").shape == (3000 - 11 * 256, 4000 - 15 * 256, 3)
    for level in (2, 3, 4):
        rows, columns = np.nonzero(read_tile(f"{level}/0/0")[:250, :250, 0] < (NAVY[0] + PINK[0]) / 2)
        assert np.median(rows[rows < 1100 >> level]) * 2**level == pytest.approx(700, abs=2**level)
        assert columns.min() * 2**level == pytest.approx(400, abs=2**level)
    for path in ("0/16/0", "0/-1/0", "5/0/0", "-1/0/0"):
        assert client.get(f"{api_url}/tiles/slide/{path}").status_code == 404


def test_pixels_of_a_replaced_slide_file_are_never_served(server):
    path, other_path = (server.add_result(name, has_slide=True) for name in ("a.tif", "b.tif"))
    client = server.connect("ann")
    tile_url = f"{get_api_url(client, 'a.tif')}/tiles/slide/0/0/0"
    assert client.get(tile_url).status_code == 200
    path.write_bytes(other_path.read_bytes())
    assert client.get(tile_url).status_code == 409
    assert "stored overview" in client.get(build_slide_url("a.tif")).text


def test_measures_follow_decisions_for_the_slide_and_its_case(server):
    ink = np.zeros((150, 200), bool)
    ink[:, 180] = True  # 1.8 mm from the left edge, 0.1 mm from the triangle
    server.add_result("a.tif", identity={"case": "C1"}, margin_ink=ink)
    server.add_result("b.tif", [make_region(0, 0, 1000, 0.9, ink=0.9)], identity={"case": "C1"})
    client = server.connect("ann")
    api_url = get_api_url(client, "a.tif")
    assert all(
        model == reviewed for model, reviewed in read_measures(post_decision(client, api_url, "dcis", rank=1)).values()
    )

    review = post_decision(client, api_url, "benign", rank=2)
    assert read_measures(review)["dcis_mm2"] == ("0.100", "0.090")
    assert read_measures(review)["dcis_extent_mm"] == ("1.58", "0.424")
    assert read_measures(review)["margin"] == ("0.250", "0.500")
    assert read_measures(review, "case")["dcis_mm2"] == ("0.350", "0.340")
    assert read_measures(review, "case")["dcis_extent_mm"] == ("1.58", "0.707")

    review = post_decision(client, api_url, "invasive", points=TRIANGLE)
    assert read_measures(review)["invasive_mm2"] == ("0.040", "0.060")
    assert float(read_measures(review, "case")["margin"][1]) == pytest.approx(0.1, abs=0.011)
    assert read_measures(client.post(f"{api_url}/undo").json())["invasive_mm2"] == ("0.040", "0.040")


def test_margin_of_a_drawn_lesion_is_marked_unknown_without_an_ink_map(server):
    server.add_result("a.tif")
    client = server.connect("ann")
    review = post_decision(client, get_api_url(client, "a.tif"), "dcis", points=TRIANGLE)
    assert read_measures(review)["margin"] == ("0.250", "0.250 ?")


def test_review_follows_geometry_through_a_rerun_with_another_model(server):
    server.add_result("a.tif", [make_region(400, 400, 600, 0.9)])
    client = server.connect("ann")
    old_url = get_api_url(client, "a.tif")
    post_decision(client, old_url, "benign", rank=1)
    assert client.post(f"{old_url}/events", json={"kind": "sign_off"}).json()["status"] == "signed_off"
    assert list_slide_names(client, "?unreviewed=true") == []

    regions = [make_region(2000, 2000, 200, 0.95), make_region(420, 380, 600, 0.8)]
    server.add_result("a.tif", regions, provenance={"model_digest": "other"})
    assert client.post(f"{old_url}/events", json={"kind": "decision", "rank": 1, "label": "dcis"}).status_code == 409
    review = client.get(f"{get_api_url(client, 'a.tif')}/review").json()
    assert (list(review["decision_by_rank"]), review["status"], review["undecided_count"]) == (["2"], "new_flags", 1)
    assert read_measures(review)["dcis_mm2"] == ("0.100", "0.010")
    assert list_slide_names(client, "?unreviewed=true") == ["a.tif"]


def test_worklist_groups_ranks_and_filters(server):
    for name, regions, identity in [
        ("low", [make_region(0, 0, score=0.2)], {"case": "C1", "patient": "A"}),
        ("dcis", [make_region(0, 0, score=0.7)], {"case": "C1"}),
        ("invasive", [make_region(0, 0, score=0.1, invasive=0.95)], {"patient": "B"}),
        ("clear", [], {}),
    ]:
        server.add_result(name, regions, identity=identity)
    client = server.connect("ann")
    assert list_slide_names(client) == ["invasive", "dcis", "low", "clear"]
    assert re.findall(r'"rowgroup">(.*)', client.get("/").text) == ["Patient B", "Case C1"]
    assert list_slide_names(client, "?search=c1") == ["dcis", "low"]
    post_decision(client, get_api_url(client, "clear"), "dcis", points=TRIANGLE)
    assert list_slide_names(client, "?flagged=true") == ["invasive", "dcis", "clear"]
    assert (
        client.get(f"{build_slide_url('dcis')}/next?flagged=true").headers["Location"]
        == f"{build_slide_url('clear')}?flagged=True"
    )

    server.add_result("failed", [], status="failed", error="truncated", slide=None, identity={"case": "C1"})
    assert list_slide_names(client)[0] == "failed"
    assert "Incomplete: 1 not fully analysed" in client.get("/").text
    assert "truncated" in client.get(build_slide_url("failed")).text


def test_patients_who_share_a_case_number_are_not_summed(server):
    for patient in "AB":
        server.add_result(f"caf\udce9-{patient}", identity={"case": "1", "patient": patient})
    assert server.connect("ann").get("/").text.count('"rowgroup">Case 1') == 2


def test_exports_carry_geometry_author_and_time(server, tmp_path):
    info = replace(SLIDE, bounds_origin=(100, 50))
    server.add_result("a.tif", slide=info, identity={"patient": "P1"})
    first, second = server.connect("=ann"), server.connect("bo")
    api_url = get_api_url(first, "a.tif")
    post_decision(first, api_url, "dcis", rank=1)
    post_decision(second, api_url, "artefact", rank=1)
    post_decision(second, api_url, "dcis", points=TRIANGLE)
    second.post(f"{api_url}/events", json={"kind": "comment", "rank": 1, "text": 'A "fold",\nI think'})

    response = first.get(f"{api_url}/reviews.geojson")
    (path := tmp_path / "reviews.geojson").write_bytes(response.content)
    outlines = read_outlines(path, info, LabelSettings())
    assert [outline.bounds for outline in outlines["ignore"] + outlines["dcis"]] == [
        (400, 400, 1000, 1000),
        (3000, 200, 3400, 600),
    ]
    metadata = response.json()["features"][0]["properties"]["metadata"]
    assert (metadata["author"], metadata["comments"]) == ("bo", 'bo: A "fold",\nI think')

    rows = list(csv.DictReader(StringIO(first.get("/reviews.csv").text)))
    assert [(row["author"], row["label"], row["in_effect"], row["area_mm2"]) for row in rows] == [
        ("'=ann", "dcis", "false", "0.09"),
        ("bo", "artefact", "true", "0.09"),
        ("bo", "dcis", "true", "0.02"),
        ("bo", "", "true", "0.09"),
    ]
    assert (rows[1]["patient"], rows[1]["created_at"]) == ("P1", metadata["created_at"])


def test_result_written_through_the_python_api_can_be_reviewed(server):
    path = server.add_result("a.tif", has_slide=True)
    write_sample(make_result(path=path), server.output_directory / "api.tif", name="api.tif", crops=0)
    shutil.rmtree(server.output_directory / "a.tif")
    client = server.connect("ann")
    api_url = get_api_url(client, "api.tif")
    assert client.get(f"{api_url}/tiles/slide/0/0/0").status_code == 200
    post_decision(client, api_url, "dcis", rank=1)
    assert "In progress" in client.get("/").text
    assert [slide.path for slide in read_reviewed_slides(server.output_directory)] == [path]
