import numpy as np
import pydicom
import pytest
import shapely
from pydicom.uid import ExplicitVRLittleEndian, VLWholeSlideMicroscopyImageStorage, generate_uid
from shapely import Polygon, box

from gpudcis.annotations import Annotation, read_annotations
from gpudcis.annotations.formats import dicom
from gpudcis.errors import InputError
from gpudcis.slides.info import SlideInfo

INFO = SlideInfo(4000, 3000, (0.5, 0.5), "vendor", "dicom", bounds_origin=(100, 50))
TRIANGLE = Polygon([(1000.25, 1000.5), (1100, 1500), (1400, 1100.75)])
ANNOTATIONS = [
    Annotation(box(200, 100, 800, 700).difference(box(300, 300, 400, 400)), "DCIS", {"DCIS score": 0.875}),
    Annotation(TRIANGLE, "DCIS", {"DCIS score": 0.75, "Area mm2": 0.5}),
    Annotation(box(1500, 2000, 1600, 2100), "Benign"),
]


@pytest.fixture
def slide(tmp_path):
    """The headers of a two-level series, coarse level first, without the attributes that anonymisers strip."""
    study, series = generate_uid(), generate_uid()
    for name, downsample in [("0.dcm", 4), ("1.dcm", 1)]:
        header = pydicom.Dataset()
        header.SpecificCharacterSet, header.PatientName = "ISO_IR 100", "Müller"
        header.SOPClassUID, header.SOPInstanceUID = VLWholeSlideMicroscopyImageStorage, f"1.2.3.{downsample}"
        header.StudyInstanceUID, header.SeriesInstanceUID, header.Modality = study, series, "SM"
        header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows = 4000 // downsample, 3000 // downsample
        header.file_meta = pydicom.FileMetaDataset()
        header.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        header.save_as(tmp_path / name, enforce_file_format=True)
    return tmp_path / "0.dcm"


def test_round_trip_fills_holes(slide):
    dicom.write_annotations(path := slide.with_name("regions.dcm"), ANNOTATIONS, INFO, slide)
    actual = read_annotations(path, INFO)
    assert [(annotation.name, annotation.measurements) for annotation in actual] == [
        (annotation.name, annotation.measurements) for annotation in ANNOTATIONS
    ]
    assert all(a.outline.equals(Polygon(b.outline.exterior)) for a, b in zip(actual, ANNOTATIONS, strict=True))


def test_file_references_base_level_with_open_clockwise_rings(slide):
    dicom.write_annotations(path := slide.with_name("regions.dcm"), ANNOTATIONS[1:], INFO, slide.parent)
    written = pydicom.dcmread(path)
    assert written.ReferencedImageSequence[0].ReferencedSOPInstanceUID == "1.2.3.1"
    assert (written.PatientName, written.StudyInstanceUID) == ("Müller", pydicom.dcmread(slide).StudyInstanceUID)
    points = np.frombuffer(written.AnnotationGroupSequence[0].DoublePointCoordinatesData).reshape(-1, 2)
    assert sorted(points.tolist()) == [[1000.25, 1000.5], [1100, 1500], [1400, 1100.75]]
    assert shapely.LinearRing(points * (1, -1)).is_ccw is False


def test_wsidicom_reads_annotations(slide):
    from wsidicom.graphical_annotations import AnnotationInstance

    dicom.write_annotations(path := slide.with_name("regions.dcm"), ANNOTATIONS, INFO, slide)
    (instance,) = AnnotationInstance.open([path])
    assert [(group.label, len(group)) for group in instance.groups] == [("DCIS", 2), ("Benign", 1)]
    assert Polygon(instance.groups[0][1].geometry.to_coords()).equals(TRIANGLE)


def test_no_outlines_write_no_file(slide):
    dicom.write_annotations(path := slide.with_name("regions.dcm"), [], INFO, slide)
    assert not path.exists()


def test_other_dicom_files_are_rejected(slide):
    with pytest.raises(InputError, match="not a complete file of DICOM bulk annotations"):
        read_annotations(slide, INFO)
    dicom.write_annotations(path := slide.with_name("regions.dcm"), ANNOTATIONS, INFO, slide)
    foreign = pydicom.dcmread(path)
    foreign.Manufacturer = "Another"
    foreign.save_as(path)
    with pytest.raises(InputError, match="only DICOM annotations that gpudcis wrote"):
        read_annotations(path, INFO)


def test_round_trip_on_real_series(data, tmp_path):
    info = SlideInfo(2220, 2967, (0.499, 0.499), "vendor", "dicom")
    dicom.write_annotations(tmp_path / "regions.dcm", ANNOTATIONS, info, data / "formats/dicom/ybr-full/2.dcm")
    assert read_annotations(tmp_path / "regions.dcm", info)[1].outline.equals(TRIANGLE)


def test_concatenation_is_referenced_by_source_uid(slide):
    part = pydicom.dcmread(slide.with_name("1.dcm"))
    part.ConcatenationUID, part.SOPInstanceUIDOfConcatenationSource = "1.2.8", "1.2.9"
    part.save_as(slide.with_name("1.dcm"))
    dicom.write_annotations(path := slide.with_name("regions.dcm"), ANNOTATIONS, INFO, slide)
    references = [element.value for element in pydicom.dcmread(path).iterall() if element.tag == 0x00081155]
    assert set(references) == {"1.2.9"}
