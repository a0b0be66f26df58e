import pytest

from gpudcis.batch.discovery.inputs import collect_slides
from gpudcis.errors import InputError


def collect_names(harness, *inputs):
    return [slide.name for slide in collect_slides([harness.inbox / path for path in inputs], harness.output_directory)]


def test_collect_slides_ignores_other_files(harness):
    harness.output_directory = harness.inbox / "out"
    ignored_names = (".a.svs", "~$a.svs", "a.svs.part", "a.txt", ".hidden/a.svs", "m/Data.jpg", "lost+found/a.svs")
    results = ("out/a.svs/tissue.png", "earlier/a.svs/.receipt.json", "earlier/a.svs/overlay.jpg")
    for name in ("b.SVS", "m.mrxs", "x/y/c.ndpi", *ignored_names, *results):
        harness.write_slide(name)
    (harness.inbox / "x/loop").symlink_to(harness.inbox)
    assert collect_names(harness, ".") == ["b.SVS", "m.mrxs", "x/y/c.ndpi"]


def test_equal_names_get_parent_directories(harness):
    for name in ("p/x/s.svs", "q/x/s.svs", "y/s.svs", "y/t.svs"):
        harness.write_slide(name)
    assert collect_names(harness, "p/x/s.svs", "q/x", "y", "y/t.svs") == ["p/x/s.svs", "q/x/s.svs", "y/s.svs", "t.svs"]


def test_dicom_series_is_one_slide(harness, data):
    series = data / "formats/dicom/ybr-full"
    assert len(collect_names(harness, series)) == len(collect_names(harness, *sorted(series.iterdir()))) == 1


def test_missing_slide_is_collected(harness):
    assert collect_names(harness, "gone.svs") == ["gone.svs"]


@pytest.mark.parametrize(
    ("input_name", "message"), [("gone", "no such file"), ("gone.csv", "gone.csv"), (".", "no slides")]
)
def test_input_without_slides_is_usage_error(harness, input_name, message):
    with pytest.raises(InputError, match=message):
        collect_names(harness, input_name)


@pytest.mark.parametrize("input_name", [".", "a.svs"])
def test_result_directory_cannot_replace_slide(harness, input_name):
    harness.write_slide("a.svs")
    harness.output_directory = harness.inbox
    with pytest.raises(InputError, match="output directory"):
        collect_names(harness, input_name)
