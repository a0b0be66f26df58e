import csv
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpudcis.errors import InputError
from gpudcis.utils import tables
from gpudcis.utils.tables import read_table, write_table


def read_content(tmp_path, content):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, ["slide"])


@pytest.mark.parametrize(
    "content",
    [
        "slide,mpp\nä b.svs,0.25\nc.svs,\n",
        "\ufeffslide,mpp\r\nä b.svs,0.25\r\nc.svs,",
        "slide,mpp\rä b.svs,0.25\rc.svs\r",
        "slide;mpp\nä b.svs;0,25\nc.svs;\n",
        "```csv\nslide,mpp\nä b.svs,0.25\nc.svs,\n```\n",
        "sep=;\nslide;mpp\nä b.svs;0,25\nc.svs;\n",
        "slide\tmpp\nä b.svs\t2.5E-1\nc.svs\t\n",
        'Slide , MPP\n "ä b.svs", "0,25"\nc.svs ,\n',
        "Breast study, 2024\n\nslide,mpp,,\n,,,\nä b.svs,0.25,,\n\nslide,mpp,,\nc.svs,,,\n,,,\n",
        '"","mpp","slide"\n"1",0.25,"ä b.svs"\n"2",,"c.svs"\n',
    ],
)
def test_equivalent_tables_give_same_rows(tmp_path, content):
    rows = read_content(tmp_path, content)
    assert [(row["slide"], row.parse_number("mpp")) for row in rows] == [("ä b.svs", 0.25), ("c.svs", None)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no table"),
        ("file,label\na,b\n", "no column named slide (found 'file', 'label')"),
        ("slide,mpp,MPP\na,1,2\n", "two columns are named 'mpp'"),
        ("slide,mpp\na,0,25\n", "line 2: more cells than the header"),
        ('slide,note\na,"open\nb,fine\n', "line 2: a quotation mark is never closed"),
        ("slide\nä\n".encode("cp1252"), "not UTF-8"),
        ("slide\na\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_table_error_names_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        read_content(tmp_path, content)


@pytest.mark.parametrize(("cell", "cause"), [('"1,234"', "decimals or thousands"), ("inf", "plain"), ("1 µm", "plain")])
def test_ambiguous_number_error_names_line(tmp_path, cell, cause):
    with pytest.raises(InputError, match=f"line 3: .*{cause}"):
        read_content(tmp_path, f"slide,mpp\n\na,{cell}\n")[0].parse_number("mpp")


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 10), ("MAX_ROWS", 2), ("MAX_CELLS", 5)])
def test_table_past_limit_is_rejected(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(tables, limit, value)
    with pytest.raises(InputError, match="limit"):
        read_content(tmp_path, "slide,mpp\na,1\nb,1\nc,1\n")


def test_formulas_are_escaped_and_numbers_are_not(tmp_path):
    write_table(tmp_path / "t.csv", "abcde", [{"a": "=1+1", "b": -2.5, "c": True, "d": None}])
    with (tmp_path / "t.csv").open(newline="") as file:
        assert list(csv.reader(file))[1] == ["'=1+1", "-2.5", "true", "", ""]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text('aé =+-@,;|"\n', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4))
def test_written_text_round_trips(tmp_path_factory, names):
    path = tmp_path_factory.getbasetemp() / "round.csv"
    write_table(path, ["slide", "note"], [{"slide": name, "note": name} for name in names])
    assert read_table(path, ["slide"]) == [{"slide": name, "note": name} for name in names]
