"""DICOMweb, against Orthanc. The tests fill and inspect it through its own REST API."""

import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import requests
from pydicom.uid import generate_uid

import gpudcis
from gpudcis.batch.discovery.inputs import collect_slides
from gpudcis.diagnostics.synthetic import draw_image
from gpudcis.errors import InputError
from gpudcis.remote import dicomweb, fetch_slide
from gpudcis.slides.digest import compute_slide_digest
from tests.integration.servers import PASSWORD, USERNAME, KillingProxy, create_orthanc
from tests.slides.dicom_writer import write_instance

PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
GLASS = np.full((128, 128, 3), 240, np.uint8)


def call_orthanc(server, method, path, **options):
    with requests.Session() as session:
        session.trust_env = False
        response = session.request(method, f"{server.url}{path}", auth=(USERNAME, PASSWORD), timeout=60, **options)
    response.raise_for_status()
    return response


@pytest.fixture(scope="module")
def orthanc_process(tmp_path_factory):
    executable = shutil.which("Orthanc", path=f"{os.environ['PATH']}:/usr/sbin")
    if not executable or not PLUGIN.exists():
        pytest.skip("Orthanc is absent; install Debian's orthanc and orthanc-dicomweb")
    server = create_orthanc(
        executable, PLUGIN, tmp_path_factory.mktemp("pacs"), lambda server: call_orthanc(server, "GET", "/system")
    )
    yield server
    server.kill()


@pytest.fixture
def orthanc(orthanc_process):
    orthanc_process.start()
    for patient in call_orthanc(orthanc_process, "GET", "/patients").json():
        call_orthanc(orthanc_process, "DELETE", f"/patients/{patient}")
    return orthanc_process


def store_instance(server, path, rgb, accession="S27-1", container="A1", series="", **attributes):
    identifiers = {
        "PatientID": "SECRET-ID",
        "PatientName": "Secret^Name",
        "AccessionNumber": accession,
        "ContainerIdentifier": container,
        "StudyInstanceUID": generate_uid(entropy_srcs=[accession]),
        "SeriesInstanceUID": generate_uid(entropy_srcs=[accession, container, series]),
        "Modality": "SM",
    }
    write_instance(path, rgb, **identifiers | attributes)
    call_orthanc(server, "POST", "/instances", data=path.read_bytes())
    return path


def test_search_is_paged_filtered_and_named_by_accession_and_container(harness, orthanc, monkeypatch):
    monkeypatch.setattr(dicomweb, "_PAGE_SIZE", 2)
    series = [
        ("S27-1", "A1", ""),
        ("S27-1", "A1", "rescan"),
        ("S27-1", "B1", ""),
        ("../x y", "a/b", ""),
        ("S27-3", "", ""),
    ]
    for index, values in enumerate(series):
        store_instance(orthanc, harness.inbox / f"{index}/0.dcm", GLASS, *values)
    for index in (1, 2):
        store_instance(orthanc, harness.inbox / f"2/{index}.dcm", GLASS, "S27-1", "B1")
    store_instance(orthanc, harness.inbox / "ct.dcm", GLASS, "S27-4", Modality="CT")
    url = f"{orthanc.url}/dicom-web"
    slides = {slide.name: slide for slide in collect_slides([url], harness.output_directory)}
    assert sorted(name[:-9] for name in slides) == ["S27-1/A1", "S27-1/A1", "S27-1/B1", "S27-3/slide", "x_y/a_b"]
    assert len(collect_slides([f"{url}?AccessionNumber=S27-1"], harness.output_directory)) == 3
    with fetch_slide(next(slide.source for name, slide in slides.items() if "B1" in name)) as path:
        assert compute_slide_digest(path) == compute_slide_digest(harness.inbox / "2/0.dcm")


def test_result_equals_local_one_across_server_kill_and_annotations_are_stored(harness, orthanc, start_server):
    path = store_instance(orthanc, harness.inbox / "0.dcm", draw_image(size_mm=0.35)[0], encoding="plain")
    proxy = start_server(KillingProxy(orthanc))
    proxy.kill_after_bytes = path.stat().st_size // 2
    harness.module = "gpudcis"
    harness.write_settings(remote={"store_annotations": True})
    process = harness.start_command("run", f"{proxy.url}/dicom-web", "--threshold", "0")
    harness.wait_until(lambda: harness.read_events("outage"))
    assert proxy.has_killed.wait(60)
    orthanc.start()
    assert process.wait(480) == 0, harness.read_log()

    (name,) = harness.read_summary().keys() - {"0.dcm"}
    local, remote, header = harness.read_result("0.dcm"), harness.read_result(name), pydicom.dcmread(path)
    for key in ("score", "region_count", "tissue_mm2", "slide_digest", "dicom", "case"):
        assert remote[key] == local[key]
    assert (remote["case"], remote["dicom"]["series_instance_uid"]) == ("S27-1", header.SeriesInstanceUID)
    assert len({(harness.output_directory / other / "regions.geojson").read_text() for other in (name, "0.dcm")}) == 1
    assert "secret" not in (json.dumps(remote) + harness.read_log()).lower()

    query = {"Level": "Instance", "Query": {"Modality": "ANN"}}
    (identifier,) = call_orthanc(orthanc, "POST", "/tools/find", json=query).json()
    stored = pydicom.dcmread(io.BytesIO(call_orthanc(orthanc, "GET", f"/instances/{identifier}/file").content))
    assert stored.StudyInstanceUID == header.StudyInstanceUID
    assert stored.ReferencedImageSequence[0].ReferencedSOPInstanceUID == header.SOPInstanceUID


def test_detect_from_series_url_equals_local_result(harness, orthanc):
    path = store_instance(orthanc, harness.inbox / "0.dcm", draw_image(size_mm=0.35)[0])
    header, detector = pydicom.dcmread(path), gpudcis.Detector(device="cpu")
    url = f"{orthanc.url}/dicom-web/studies/{header.StudyInstanceUID}/series/{header.SeriesInstanceUID}"
    remote, local = map(detector.detect, (url, path))
    assert (remote.status, remote.regions, remote.tissue_mm2) == ("ok", local.regions, local.tissue_mm2)
    assert detector.detect(f"{url}9").status == "failed"


def test_store_survives_server_kill(harness, orthanc, start_server):
    proxy = start_server(KillingProxy(orthanc))
    source, rgb = dicomweb.DicomwebSource(f"{proxy.url}/dicom-web"), np.tile(GLASS, (4, 4, 1))
    path = write_instance(harness.inbox / "a.dcm", rgb, encoding="plain", StudyInstanceUID="1.2", PatientID="1")
    proxy.kill_after_bytes = path.stat().st_size // 2
    with pytest.raises(dicomweb.RemoteUnavailableError):
        source.store_instance(path)
    assert proxy.has_killed.wait(60)
    orthanc.start()
    for _ in range(2):
        source.store_instance(path)
    assert len(call_orthanc(orthanc, "GET", "/instances").json()) == 1


def test_watch_follows_growing_series_across_outage(harness, orthanc):
    directory, harness.inbox = harness.inbox, f"{orthanc.url}/dicom-web?PatientName=Secret*"
    harness.write_settings(remote={"poll_s": 0.3, "settle_s": 0.3})
    harness.start_command("watch")
    store_instance(orthanc, directory / "0.dcm", GLASS)
    harness.wait_until(lambda: harness.read_events("finished"))
    orthanc.kill()
    harness.wait_until(lambda: harness.read_events("outage"))
    orthanc.start()
    store_instance(orthanc, directory / "1.dcm", GLASS)
    expected = [compute_slide_digest(directory / "0.dcm")]
    harness.wait_until(lambda: [row["slide_digest"] for row in harness.read_summary().values()] == expected)
    assert len(harness.read_calls()) == 2
    assert "secret" not in harness.read_log().lower()


@pytest.mark.parametrize(
    ("template", "password", "message"),
    [
        ("http://{}/dicom-web", "hunter2", "access denied"),
        ("http://user:hunter2@{}/dicom-web", PASSWORD, "credentials"),
        ("http://{}/dicom-web?token=hunter2", PASSWORD, "DICOM keywords"),
        ("http://{}/wrong-path", PASSWORD, "not found"),
        ("http://{}/slides/a.svs", PASSWORD, "must be a DICOMweb"),
        ("ftp://{}/a.svs", PASSWORD, "unsupported URL scheme"),
    ],
)
def test_refusal_is_usage_error_without_credentials(run_batch, orthanc, monkeypatch, template, password, message):
    monkeypatch.setenv("GPUDCIS_DICOMWEB_PASSWORD", password)
    with pytest.raises(InputError, match=message) as raised:
        run_batch(template.format(orthanc.url.removeprefix("http://")))
    assert "hunter2" not in str(raised.value)
