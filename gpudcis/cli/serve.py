"""`gpudcis serve`."""

import os
import secrets
import sys
from pathlib import Path
from typing import Annotated

import typer

TOKEN_VARIABLE = "GPUDCIS_TOKEN"
_WILDCARD_HOSTS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def serve_results(
    output_directory: Annotated[Path, typer.Argument(metavar="OUT", help="The output directory of `run` or `watch`.")],
    host: Annotated[str, typer.Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 selects a free port.")] = 8765,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A host name under which browsers reach it; repeatable.")
    ] = None,
) -> None:
    """Review results in a browser. The access token is $GPUDCIS_TOKEN, or else a new one that is printed."""
    from gpudcis.server.app import create_app, create_server, open_listener

    configured_token = os.environ.get(TOKEN_VARIABLE, "").strip()
    token = configured_token or secrets.token_urlsafe(24)
    host_name = _WILDCARD_HOSTS.get(host, host)
    app = create_app(output_directory, token, [host_name, *(allow_host or ())])
    with open_listener(host, port) as listener:
        url = f"http://{f'[{host_name}]' if ':' in host_name else host_name}:{listener.getsockname()[1]}/login"
        # A configured token outlives this process, so it is kept out of the logs.
        typer.echo(
            f"Open {url} and sign in with ${TOKEN_VARIABLE}" if configured_token else f"Open {url}#token={token}"
        )
        sys.setswitchinterval(0.001)  # A tile acquires the GIL many times, and by default waits 5 ms for each.
        create_server(app).run([listener])
