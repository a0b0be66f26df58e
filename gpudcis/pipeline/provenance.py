"""The record of the software, model and settings that produced a result."""

from functools import cache
from importlib import metadata

from gpudcis import __version__
from gpudcis.config import Settings
from gpudcis.result import Provenance

_LIBRARIES = ("numpy", "numba", "scipy", "shapely", "treelite", "openslide-python", "opencv-python-headless")
_GPU_LIBRARIES = ("cupy-cuda1{}x", "cucim-cu1{}", "nvidia-nvimgcodec-cu1{}")


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of gpudcis and of the installed libraries that affect its results, by distribution name."""
    names = (*_LIBRARIES, *(name.format(cuda) for name in _GPU_LIBRARIES for cuda in (2, 3)))
    return {"gpudcis": __version__} | {
        name: distribution.version for name in names for distribution in metadata.distributions(name=name)
    }


def build_provenance(model_digest: str, settings: Settings, device_name: str, decoder: str | None) -> Provenance:
    """Return the provenance of one slide's result. `decoder` is None if the slide could not be opened."""
    return Provenance(
        versions=get_library_versions(),
        model_digest=model_digest,
        settings=settings.model_dump(mode="json", include={"analysis", "reading", "quality"}),
        device=device_name,
        decoder=decoder,
    )
