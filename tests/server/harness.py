"""An output directory of constructed results, with the real server over it."""

import re
import threading
from contextlib import ExitStack
from dataclasses import replace

import httpx
import numpy as np
import tifffile

from gpudcis.batch.fingerprints import compute_fingerprint
from gpudcis.batch.state.metadata import ResultMetadata, write_metadata
from gpudcis.config.output import OutputSettings
from gpudcis.report import write_result
from gpudcis.result import DisplayClass, ResultImages
from gpudcis.server.app import create_app, create_server, open_listener
from gpudcis.server.catalog import compute_slide_id
from gpudcis.slides.digest import compute_slide_digest
from tests.report.samples import SLIDE, make_result

TOKEN = "a-token-for-the-tests"
PINK, NAVY = (230, 180, 210), (40, 40, 120)


def draw_pixels():
    """Return a pink `SLIDE` with a navy square under the first sample region, and stripes that only level 0 shows."""
    pixels = np.full((SLIDE.height, SLIDE.width, 3), PINK, np.uint8)
    pixels[400:1000, 400:1000] = NAVY
    pixels[1536:1792, 3072:3328:2] = 0
    return pixels


def build_slide_url(name):
    return f"/slides/{compute_slide_id(name)}"


class ServerHarness(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory, self.output_directory = directory, directory / "out"
        self.output_directory.mkdir()
        listener = self.enter_context(open_listener("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = create_server(create_app(self.output_directory, TOKEN, ["review.example"]))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        self.callback(thread.join)
        self.callback(setattr, server, "should_exit", True)

    def add_result(self, name, regions=None, *, has_slide=False, identity=None, margin_ink=None, **changes):
        """Store a result as a run would. Each `name` is a different slide, whose file exists only if `has_slide`."""
        path, directory = self.directory / "slides" / name, self.output_directory / name
        digest, overview = compute_slide_id(name) * 4, np.full((375, 500, 3), PINK, np.uint8)
        overview[50:125, 50:125] = NAVY
        tissue = np.where(overview[..., 0] == NAVY[0], DisplayClass.EPITHELIUM, DisplayClass.OTHER).astype(np.uint8)
        values = {"path": path, "pictures": ResultImages(tissue, overview, margin_ink)} | changes
        result = make_result(regions, **values)
        if has_slide:
            path.parent.mkdir(exist_ok=True)
            if not path.exists():
                tifffile.imwrite(path, draw_pixels(), tile=(256, 256), compression="zstd", description=name)
            digest = compute_slide_digest(path)
        write_result(
            replace(result), directory, OutputSettings(crops=0), name=name, slide_digest=digest, **identity or {}
        )
        keys = dict.fromkeys(("analysis_key", "report_key"), str(result.provenance) + str(result.threshold))
        fingerprint = compute_fingerprint([path]) if has_slide else ""
        metadata = ResultMetadata(
            source=str(path), fingerprint=fingerprint, slide_digest=digest, failed=False, file_sizes={}, **keys
        )
        write_metadata(directory, metadata)
        return path

    def connect(self, author=None):
        """Return an HTTP client, signed in as `author` if there is one."""
        client = self.enter_context(httpx.Client(base_url=self.url, timeout=120, trust_env=False))
        if author:
            client.post("/login", json={"name": author, "token": TOKEN}).raise_for_status()
        return client


def get_api_url(client, name):
    """Return the API prefix that the viewer of the slide `name` is given."""
    return re.search(r"/api/slides/\w+/\w+", client.get(build_slide_url(name)).text)[0]
