"""Assembling the application and running it."""

import socket
import threading
from collections.abc import Collection
from http import HTTPStatus
from pathlib import Path

import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from gpudcis.errors import GpudcisError, InputError
from gpudcis.reviews import ReviewStore
from gpudcis.reviews.store import ReviewStoreError
from gpudcis.server import page_routes, slide_api
from gpudcis.server.access import AccessMiddleware, Authenticator
from gpudcis.server.catalog import Catalog, UnknownSlideError
from gpudcis.server.context import ServerContext
from gpudcis.server.open_result import ResultChangedError
from gpudcis.server.worklist import Worklist
from gpudcis.slides import create_array_slide

_ERROR_STATUSES = {
    UnknownSlideError: HTTPStatus.NOT_FOUND,
    ResultChangedError: HTTPStatus.CONFLICT,
    ReviewStoreError: HTTPStatus.SERVICE_UNAVAILABLE,
}


def create_app(output_directory: Path, token: str, allowed_hosts: Collection[str] = ()) -> FastAPI:
    """Return the application for `output_directory`. `allowed_hosts` are accepted in the Host header.

    Raises `GpudcisError` if the directory is missing, its review store is invalid or `token` is too short.
    """
    if not output_directory.is_dir():
        raise InputError(f"{output_directory}: no such directory; give the output directory of `gpudcis run`")
    authenticator, store = Authenticator(token), ReviewStore(output_directory)
    store.read_revisions()  # Fails now if the store is invalid.
    catalog = Catalog(output_directory, store)
    app = FastAPI(openapi_url=None)
    app.state.context = ServerContext(authenticator, catalog, store, Worklist(catalog, store))
    app.add_middleware(AccessMiddleware, authenticator, allowed_hosts)
    app.add_exception_handler(GpudcisError, _respond_with_error)
    app.add_exception_handler(RequestValidationError, _respond_with_error)
    app.include_router(slide_api.router)
    app.include_router(page_routes.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    return app


def open_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket; `port` 0 selects a free one. Raises `InputError` if the address is unavailable."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host} port {port}: {error.strerror}; change --host or --port") from error
    # Connections inherit this. Without it, Nagle's algorithm delays each small response by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_server(app: FastAPI) -> uvicorn.Server:
    """Return a server for `app`. It logs no requests, since a search can hold a patient's name."""
    threading.Thread(target=_load_resampling_kernel, daemon=True).start()
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, server_header=False, ws="none"))


def _load_resampling_kernel() -> None:
    """Compile or load the kernel now, so that the first tile does not wait for it."""
    with create_array_slide(np.zeros((8, 8, 3), np.uint8), 1.0) as slide:
        slide.read_region(2.0, 0, 0, 4, 4)


def _respond_with_error(request: Request, error: Exception) -> Response:
    status, message = _ERROR_STATUSES.get(type(error), HTTPStatus.UNPROCESSABLE_ENTITY), str(error)
    if isinstance(error, RequestValidationError):
        message = "; ".join(f"{item['loc'][-1]}: {item['msg']}" for item in error.errors()[:3])
    message = message.encode("utf-8", "backslashreplace").decode()
    if "text/html" in request.headers.get("accept", ""):
        return page_routes.render_page(request, "error.html", status, message=message)
    return JSONResponse({"detail": message}, status)
