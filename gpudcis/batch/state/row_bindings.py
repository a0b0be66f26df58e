"""Binds each row of an inbox's manifests to the slide content that it labelled. Scanners reuse file names.

A binding is a file that is named by a hash of the row and contains a slide digest. It is stored outside the result
directory, because the row can remain in its manifest after the result is deleted.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gpudcis.batch.fingerprints import compute_key
from gpudcis.batch.jobs import SlideInput, Specimen
from gpudcis.batch.state.lineage import read_specimen
from gpudcis.batch.state.metadata import ResultMetadata
from gpudcis.batch.state.store import STATE_DIRECTORY_NAME, write_text_durably


def bind_row(output_directory: Path, slide: SlideInput, metadata: ResultMetadata | None) -> None:
    """Bind the row of `slide` to the content of the result at `slide.name`, if that result has the row's values.

    `metadata` is that result's. Raises `OSError` if the binding cannot be written.
    """
    if not (slide.has_inbox_row and metadata and metadata.slide_digest):
        return
    path = _get_binding_path(output_directory, slide)
    if _read_bound_digest(path) == metadata.slide_digest:
        return
    stored_values = (*read_specimen(output_directory / slide.name), metadata.mpp)
    if all(value in (None, stored) for value, stored in zip((*slide.specimen, slide.mpp), stored_values, strict=True)):
        path.parent.mkdir(exist_ok=True)
        write_text_durably(path, metadata.slide_digest)


def drop_stale_row(output_directory: Path, slide: SlideInput, get_slide_digest: Callable[[], str | None]) -> SlideInput:
    """Return `slide` without the values of its row, if the row is bound to other content.

    `get_slide_digest` returns the digest of `slide`, or None if it is unknown. It is called only for a bound row.
    """
    bound_digest = slide.has_inbox_row and _read_bound_digest(_get_binding_path(output_directory, slide))
    if not bound_digest or bound_digest == get_slide_digest():
        return slide
    return replace(slide, mpp=None, specimen=Specimen(), inherits_mpp=True, has_inbox_row=False)


def _get_binding_path(output_directory: Path, slide: SlideInput) -> Path:
    # `mpp` is part of the key only without identifiers: a corrected pixel size must not revive a stale patient.
    key = compute_key(slide.name, *slide.specimen, None if any(slide.specimen) else slide.mpp)
    return output_directory / STATE_DIRECTORY_NAME / "row_bindings" / key


def _read_bound_digest(path: Path) -> str | None:
    try:
        return path.read_text()
    except FileNotFoundError:
        return None
