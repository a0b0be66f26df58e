import gzip
import tarfile
import zipfile
from pathlib import Path

import pytest

from gpudcis.errors import SlideError
from gpudcis.slides import open_slide
from gpudcis.slides.discovery import find_slides, is_slide_name, list_slide_files
from tests.slides.dicom_writer import write_instance, write_series
from tests.slides.writers import make_image, read_whole_slide, write_mrxs, write_svs

RGB = make_image(128, 128)


def test_is_slide_name_rejects_hidden_and_temporary_files():
    assert all(is_slide_name(Path(name)) for name in ("a.1.SVS", "=é <b>.ome.tiff", "a.Jpg", "a.isyntax"))
    assert not any(is_slide_name(Path(name)) for name in ("._a.svs", "a.svs.part", "a.xml", "svs"))


def test_find_slides_skips_hidden_directories_and_link_loops(tmp_path):
    slides = ["a.1.svs", "a.2.svs", "x/s.svs", "x/s.tiff", "y/s.svs"]
    for name in (*slides, "notes.txt", ".trash/s.svs", "__MACOSX/s.svs"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "x" / "loop").symlink_to(tmp_path)
    assert find_slides(tmp_path) == [tmp_path / name for name in slides]
    with pytest.raises(SlideError, match="directory of 5 slides"):
        open_slide(tmp_path)


def test_each_dicom_series_is_one_slide(tmp_path):
    first = write_series(tmp_path, RGB)
    other = [write_instance(tmp_path / name, RGB, SeriesInstanceUID="1.2.4") for name in ("1.2.840.7", "IM0")]
    assert find_slides(tmp_path) == [other[0], first]
    assert list_slide_files(first) == [tmp_path / name for name in ("a.dcm", "b.dcm", "c.dcm")]
    assert list_slide_files(other[1]) == other[::-1]


def test_companion_files_belong_to_their_slide(tmp_path):
    mrxs = write_mrxs(tmp_path / "a.mrxs", RGB, (0, 0))
    for name in ("a/preview.jpg", "b.jpg", "b_macro.jpg"):
        (tmp_path / name).touch()
    vms = tmp_path / "b.vms"
    vms.write_text("[Virtual Microscope Specimen]\nImageFile=b.jpg\nMacroImage=b_macro.jpg\n")
    assert find_slides(tmp_path) == [mrxs, vms]
    assert list_slide_files(mrxs) == [mrxs, *sorted((tmp_path / "a").iterdir())]
    assert [path.name for path in list_slide_files(vms)] == ["b.vms", "b.jpg", "b_macro.jpg"]


def test_slide_with_unusual_name_is_listed_and_read(tmp_path):
    content = write_svs(tmp_path / "a.svs", RGB).read_bytes()
    for name in ("b.svs ", "c.SVS.", "d.svs (1)", "e", "f.svs.bak", "g.svs.part", "h.svs.xml"):
        (tmp_path / name).write_bytes(content)
    write_instance(tmp_path / "i.ima", RGB)
    (tmp_path / "LICENSE").write_text("not a slide")
    slides = find_slides(tmp_path)
    assert "".join(path.name[0] for path in slides) == "abcdefi"
    assert all(read_whole_slide(path).shape == RGB.shape for path in slides)


def test_unreadable_slide_is_listed_and_fails_with_cause(tmp_path):
    content = write_svs(tmp_path / "a.svs", RGB).read_bytes()
    (tmp_path / "a.svs.gz").write_bytes(gzip.compress(content))
    with tarfile.open(tmp_path / "b.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "a.svs", "scans/a.svs")
    for name, member in (("c.zip", "scans/a.svs"), ("notes.zip", "notes.txt")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, content)
    (tmp_path / "a.svs").rename(tmp_path / "d.nd2")
    write_mrxs(tmp_path / "e.mrxs", RGB, (0, 0)).unlink()
    causes = ["extract the slide"] * 3 + ["export the slide", r"put e\.mrxs beside"]
    for path, cause in zip(find_slides(tmp_path), causes, strict=True):
        with pytest.raises(SlideError, match=cause):
            open_slide(path)
