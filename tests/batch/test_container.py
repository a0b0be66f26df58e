import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpudcis.config import load_settings
from gpudcis.config.batch import BatchSettings

ROOT = Path(__file__).parents[2]
COMMON_EXTRAS = ["dask", "dicomweb", "s3"]


@pytest.mark.parametrize(("image", "extras"), [("cpu", COMMON_EXTRAS), ("gpu", [*COMMON_EXTRAS, "cuda13"])])
def test_pinned_versions_satisfy_requirements(image, extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = dict(line.split("==") for line in (ROOT / f"container/requirements-{image}.txt").read_text().split())
    requirements = project["dependencies"] + [
        line for extra in extras for line in project["optional-dependencies"][extra]
    ]
    for requirement in map(Requirement, requirements):
        pinned = pins.get(canonicalize_name(requirement.name))
        assert pinned and pinned in requirement.specifier, f"{requirement}: run make container-pins"


def test_images_pin_same_versions():
    cpu_pins, gpu_pins = (
        set((ROOT / f"container/requirements-{image}.txt").read_text().split()) for image in ("cpu", "gpu")
    )
    assert cpu_pins < gpu_pins


def test_container_settings_differ_from_defaults_only_in_metrics_address():
    assert load_settings(ROOT / "configs/watch.yaml").batch == BatchSettings(metrics_address="0.0.0.0")
