"""One small archive of the libraries that gpudcis needs on a GPU host with no network.

The host must have Python 3.12, CUDA 13, CuPy, Numba, the scientific Python stack, OpenCV, Typer and pytest.
"""

import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

PACKAGES = (
    *("cucim-cu13==26.10.*", "nvidia-nvimgcodec-cu13==0.9.*", "nvidia-nvjpeg", "nvidia-nvjpeg2k-cu13"),
    *("nvidia-nvtiff-cu13", "cachetools", "defusedxml", "imagecodecs", "openslide-bin", "openslide-python"),
    *("platformdirs", "py-spy", "shapely", "simplejpeg", "treelite==4.7.*", "wsinfer==0.6.1", "wsinfer-zoo"),
)
PLATFORMS = ["manylinux1", "manylinux2014", *(f"manylinux_2_{minor}" for minor in (5, 17, 24, 26, 27, 28))]
OMITTED_FILES = re.compile(
    r"/(tests|include|cmake)/|\.a$|libopencv_ext|nvimgcodec_impl(?!.*312)|^imagecodecs\.libs/"
    r"|^imagecodecs/_(?!shared|imcd|jpeg8|jpeg2k|zlib|deflate)\w+\..*so$"
)
"""Of imagecodecs, only the common codecs are kept; the libraries that they link to are added separately."""
ACTIVATE = """\
directory=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
export PYTHONPATH="$directory${PYTHONPATH:+:$PYTHONPATH}" PATH="$PATH:$directory/bin"
export LD_LIBRARY_PATH="$(printf '%s:' "$directory"/nvidia/{nvimgcodec,*/lib})${LD_LIBRARY_PATH:-/usr/lib}"
"""


def pack_libraries(archive_path: Path) -> None:
    """Write the archive. On the host, unpack it anywhere and source its `activate` in Bash."""
    with tempfile.TemporaryDirectory() as name:
        wheels, site = Path(name, "wheels"), Path(name, "site")
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", wheels, "--only-binary=:all:"]
        download += ["--python-version=3.12", *(f"--platform={platform}_x86_64" for platform in PLATFORMS)]
        subprocess.run([*download, "--no-deps", *PACKAGES], check=True)
        subprocess.run([*download, "pydantic"], check=True)
        for wheel in wheels.iterdir():
            _extract_wheel(wheel, site)
        (site / "bin").mkdir()
        for script in site.glob("*.data/scripts/*"):
            script.rename(site / "bin" / script.name).chmod(0o755)
        (site / "activate").write_text(ACTIVATE)
        with tarfile.open(archive_path, "w:xz") as archive:
            archive.add(site, ".")


def _extract_wheel(wheel: Path, site: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        kept_names = [name for name in archive.namelist() if not OMITTED_FILES.search(name)]
        if wheel.name.startswith("imagecodecs"):
            extensions = b"".join(archive.read(name) for name in kept_names if name.endswith(".so"))
            libraries = (name for name in archive.namelist() if name.startswith("imagecodecs.libs/lib"))
            kept_names += [name for name in libraries if Path(name).name.encode() in extensions]
        archive.extractall(site, kept_names)
