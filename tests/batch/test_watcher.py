"""When the watcher reports a slide, on a fake clock."""

import errno
import io
import os
import time
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

from gpudcis.batch.discovery import directory_watcher
from gpudcis.batch.discovery import watcher as watcher_module
from gpudcis.batch.discovery.completeness import get_incomplete_reason
from gpudcis.batch.discovery.directory_watcher import DirectoryWatcher
from gpudcis.batch.fingerprints import compute_fingerprint
from gpudcis.config.batch import BatchSettings
from tests.batch.fakes import raise_error

PIXELS = np.random.default_rng(0).integers(1, 256, (256, 256, 3), dtype=np.uint8)
DEFAULTS = BatchSettings()


def encode_tiff(**options):
    with tifffile.TiffWriter(file := io.BytesIO(), bigtiff=options.pop("bigtiff", False)) as writer:
        for step in (1, 2):
            writer.write(PIXELS[::step, ::step], photometric="rgb", metadata=None, **options)
    return file.getvalue()


def encode_image(file_format, **options):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def encode_dicom(compressed):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage, "1.2.3"
    dataset.set_pixel_data(PIXELS, "RGB", 8)
    if compressed:
        dataset.compress(pydicom.uid.RLELossless)
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


ENCODERS = {
    "jpeg tiles": lambda: encode_tiff(tile=(64, 64), compression="jpeg"),
    "big tiff": lambda: encode_tiff(tile=(64, 64), compression="zlib", bigtiff=True),
    "plain strips": encode_tiff,
    "directory last": lambda: encode_image("TIFF", compression="tiff_lzw"),
    "jpeg": lambda: encode_image("JPEG"),
    "png": lambda: encode_image("PNG"),
    "dicom": lambda: encode_dicom(False),
    "compressed dicom": lambda: encode_dicom(True),
}


@pytest.mark.parametrize("file_format", ENCODERS)
def test_truncated_or_preallocated_copy_is_incomplete(tmp_path, file_format):
    content, path = ENCODERS[file_format](), tmp_path / "slide"
    path.write_bytes(content)
    assert get_incomplete_reason([path]) is None
    for length in [0, *np.random.default_rng(1).integers(200, len(content) - 5000, 20)]:
        for partial_content in (content[:length], content[:length].ljust(len(content), b"\0")):
            path.write_bytes(partial_content)
            assert get_incomplete_reason([path]), (length, len(partial_content))


def test_real_slides_are_complete(data):
    slides = [path for path in (data / "formats").rglob("*") if path.is_file() and "annotations" not in path.parts]
    assert slides
    assert [get_incomplete_reason([path]) for path in slides] == [None] * len(slides)


@pytest.fixture
def create_watcher(harness, monkeypatch):
    clock = SimpleNamespace(now=0.0, thread_time=time.thread_time)
    clock.monotonic = lambda: clock.now
    for module in (directory_watcher, watcher_module):
        monkeypatch.setattr(module, "time", clock)

    def create_watcher(known=()):
        watcher = DirectoryWatcher(harness.inbox, harness.output_directory, DEFAULTS, dict(known))

        def poll_for(seconds):
            names, end = [], clock.now + seconds
            while clock.now < end:
                watcher.poll()
                while slide := watcher.pop_ready_slide():
                    names.append(slide.name)
                    harness.write_slide(f"../out/{names[-1]}/.receipt.json")
                clock.now += DEFAULTS.poll_s
            return names

        return watcher, poll_for

    return create_watcher


def test_complete_slide_is_reported_once_within_15_seconds(harness, create_watcher):
    _, poll_for = create_watcher()
    assert poll_for(10) == []
    harness.write_slide("x/y/a.svs")
    assert poll_for(DEFAULTS.settle_s) == []
    assert poll_for(15 - DEFAULTS.settle_s - DEFAULTS.poll_s) == ["x/y/a.svs"]
    assert poll_for(60) == []


def test_growing_file_with_old_mtime_is_not_reported(harness, create_watcher):
    _, poll_for = create_watcher()
    for size in range(1, 8):
        os.utime(harness.write_slide("a.svs", padding="x" * size), (0, 0))
        assert poll_for(DEFAULTS.poll_s) == []
    assert poll_for(15) == ["a.svs"]


def test_stalled_copy_is_reported_when_complete_or_after_stall_timeout(harness, create_watcher):
    watcher, poll_for = create_watcher()
    content = ENCODERS["jpeg tiles"]()
    for name in ("stalled.svs", "truncated.svs"):
        (harness.inbox / name).write_bytes(content[: len(content) // 2])
    assert poll_for(60) == []
    assert watcher.arriving["stalled.svs"] == "stalled.svs is truncated"
    (harness.inbox / "stalled.svs").write_bytes(content)
    assert poll_for(15) == ["stalled.svs"]
    assert poll_for(DEFAULTS.stall_s) == ["truncated.svs"]


def test_mrxs_slide_waits_for_data_files_and_is_reported_when_they_change(harness, create_watcher):
    _, poll_for = create_watcher()
    harness.write_slide("a.mrxs")
    assert poll_for(20) == []
    harness.write_slide("a/Data0000.dat")
    (harness.inbox / "a/Slidedat.ini").write_text("\ufeff[DATAFILE]\nFILE_0 = Data0000.dat\nFILE_1 = Data0001.dat\n")
    assert poll_for(20) == []
    harness.write_slide("a/Data0001.dat")
    assert poll_for(15) == ["a.mrxs"]
    harness.write_slide("a/Data0001.dat", more=1)
    assert poll_for(15) == ["a.mrxs"]


def test_known_slide_is_reported_immediately_after_restart(harness, create_watcher):
    _, poll_for = create_watcher({"a.svs": compute_fingerprint([harness.write_slide("a.svs")])})
    assert poll_for(1) == ["a.svs"]


def test_missing_inbox_is_problem_until_restored(harness, create_watcher):
    watcher, poll_for = create_watcher()
    harness.write_slide("a.svs")
    harness.inbox.rename(harness.directory / "moved")
    assert poll_for(15) == []
    assert "No such file" in watcher.get_problem()
    (harness.directory / "moved").rename(harness.inbox)
    assert poll_for(15) == ["a.svs"]
    assert watcher.get_problem() is None


def test_unreadable_subdirectory_is_problem_and_error_until_readable(harness, create_watcher, monkeypatch):
    watcher, poll_for = create_watcher()
    harness.write_slide("private/a.svs")
    scandir = os.scandir
    with monkeypatch.context() as patch:  # The superuser ignores permission bits.
        denial = PermissionError(errno.EACCES, "Permission denied")
        patch.setattr(os, "scandir", lambda path: raise_error(denial) if "private" in str(path) else scandir(path))
        assert poll_for(15) == []
    assert "private: Permission denied" in watcher.get_problem()
    assert list(watcher.errors) == ["private/"]
    assert poll_for(15) == ["private/a.svs"]
    assert (watcher.get_problem(), watcher.errors) == (None, {})


@pytest.mark.parametrize("name", ["a.ome.zarr", "a"])
def test_zarr_slide_is_reported_when_its_chunks_stop_changing(harness, create_watcher, name):
    _, poll_for = create_watcher()
    for file_name in ("0/c/0", "zarr.json", "0/c/1", "0/c/2", "0/c/3"):
        harness.write_slide(f"{name}/{file_name}")
        assert poll_for(DEFAULTS.poll_s) == []
    assert poll_for(15) == [name]
