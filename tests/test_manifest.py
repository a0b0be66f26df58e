from collections import Counter

import pytest

from gpudcis.errors import InputError
from gpudcis.manifest import ManifestEntry, read_manifest


def read_text(directory, text):
    (directory / "manifest.csv").write_text(text, encoding="utf-8")
    return read_manifest(directory / "manifest.csv")


@pytest.mark.parametrize(
    "text",
    [
        "slide,label,patient,mpp,annotations,mask\nx/a.svs,dcis,007,0.25,a.xml,a.png\nb.svs,,,,,\n",
        "Slide;Label;Patient ID;MPP;Annotation;Mask file;Notes\nx\\a.svs;DCIS;007;0,25;a.xml;./a.png;hm\nb.svs\n",
        "slide,label,patient,mpp,annotations,mask\nx/a.svs,dcis,007,0.25,a.xml,a.png\nb.svs,NA,#N/A,NaN,NA,n/a\n",
        "slide,label,patient,mpp,annotations,mask\nx/a.svs,dcis,007,0.25,a.xml,a.png\nb.svs\n./b.svs\nTotal,,,0.25\n",
    ],
)
def test_equivalent_manifests_give_same_entries(tmp_path, text):
    entries = read_text(tmp_path, text)
    assert entries == [
        ManifestEntry(tmp_path / "x/a.svs", "x/a.svs", "dcis", "007", 0.25, tmp_path / "a.xml", tmp_path / "a.png"),
        ManifestEntry(tmp_path / "b.svs", "b.svs", None, "b.svs"),
    ]
    assert [entry.explicit_patient for entry in entries] == ["007", None]


def test_existing_slide_named_total_is_kept(tmp_path):
    (tmp_path / "Total").mkdir()
    assert [entry.name for entry in read_text(tmp_path, "slide\nTotal\n")] == ["Total"]


def test_patient_is_case_insensitive(tmp_path):
    assert {entry.patient for entry in read_text(tmp_path, "slide,patient\na.svs,P1\nb.svs,p1\n")} == {"P1"}


def test_result_names_are_unique_and_relative(tmp_path):
    entries = read_text(tmp_path, f"slide\n../s.svs\n/scans/s.svs\n{tmp_path}/s.svs\nx/s.svs\nx/s.tiff\n")
    assert [entry.name for entry in entries] == ["_up/s.svs", "_root/scans/s.svs", "s.svs", "x/s.svs", "x/s.tiff"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("slide,label\n", "lists no slides"),
        ("slide,label\na.svs,tumour\n", "line 2: unknown label 'tumour'"),
        ("slide,label\n,dcis\n", "line 2: the slide cell is empty"),
        ("slide,mpp\na.svs,0\n", "line 2: mpp is '0'"),
        ("slide,mpp\na.svs,#DIV/0!\n", "line 2: mpp is '#DIV/0!'"),
        ("slide,label\na.svs,dcis\na.svs,benign\n", "line 3: 'a.svs' is also on line 2 with another label"),
        ("slide\nseries\nseries/0.dcm\n", "line 3: its results would lie inside those of line 2"),
        ('slide,label\n"a.svs\nb.svs",dcis\n', "is not a file name"),
    ],
)
def test_invalid_manifest_error_names_line(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path, text)


def test_real_manifest_has_expected_labels(data):
    labels = Counter(entry.label for entry in read_manifest(data / "fields" / "manifest.csv"))
    assert labels == {"normal": 77, "benign": 52, "dcis": 70, "invasive": 69}


@pytest.mark.parametrize("headings", ["case,block,mpp", "Case No.,Block_ID,MPP (µm/px)", "CaseID,Block #,um/px"])
def test_case_and_block_are_text(tmp_path, headings):
    entries = read_text(tmp_path, f"slide,{headings}\na.svs,S007,01,0.5\nb.svs,s007,1E2,\nc.svs,,NA,\n")
    assert [(entry.case, entry.block, entry.mpp) for entry in entries] == [
        ("S007", "01", 0.5),
        ("S007", "1E2", None),
        (None, None, None),
    ]


@pytest.mark.parametrize(
    ("url", "expected_name"),
    [
        ("https://user:hunter2@host/a.svs?token=hunter2", "host/a.svs"),
        ("s3://key:hunter2/hunter2@bucket/a.svs", "bucket/a.svs"),
        ("s3://key:/hunter2@bucket/a.svs", "bucket/a.svs"),
        ("s3://bucket/scan@2x.svs", "bucket/scan@2x.svs"),
        ("http://host:8042/a@b", "host:8042/a@b"),
    ],
)
def test_name_and_path_of_url_hold_no_credentials(tmp_path, url, expected_name):
    (entry,) = read_text(tmp_path, f"slide\n{url}")
    assert entry.name == expected_name
    assert entry.slide == tmp_path / f"{url.partition(':')[0]}:" / expected_name


def test_url_is_kept_verbatim_and_its_name_is_relative(tmp_path):
    urls = ["s3://bucket/x//a.svs", "https://user:secret@host/../studies/1?token=secret"]
    entries = read_text(tmp_path, "\n".join(["slide", *urls, "a.svs"]))
    assert [entry.url for entry in entries] == [*urls, None]
    assert [entry.name for entry in entries] == ["bucket/x/a.svs", "host/_up/studies/1", "a.svs"]
