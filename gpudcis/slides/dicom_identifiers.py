"""The identifiers by which a laboratory finds a DICOM slide. They do not include the patient's name or ID."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from gpudcis.slides.discovery import is_dicom

_KEYWORDS = {
    "study_instance_uid": "StudyInstanceUID",
    "series_instance_uid": "SeriesInstanceUID",
    "accession_number": "AccessionNumber",
    "container_identifier": "ContainerIdentifier",
}


def read_dicom_identifiers(files: Sequence[Path]) -> dict[str, str] | None:
    """Return the identifiers in the first regular file of a slide, or None if that is not a readable DICOM file."""
    try:
        path = next(filter(Path.is_file, files), None)
        if not path or not is_dicom(path):
            return None
        from pydicom.filereader import read_partial

        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            header = read_partial(file, stop_when=lambda tag, *_: tag > 0x00400512)
            return {key: str(header.get(keyword)) for key, keyword in _KEYWORDS.items() if header.get(keyword)}
    except Exception:  # pydicom raises many exception types for a damaged file. Opening the slide reports the cause.
        return None
