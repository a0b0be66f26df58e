"""The objects that all routes share."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from gpudcis.reviews import ReviewStore
from gpudcis.server.access import Authenticator
from gpudcis.server.catalog import Catalog
from gpudcis.server.worklist import Worklist


@dataclass(frozen=True)
class ServerContext:
    """The state of one application."""

    authenticator: Authenticator
    catalog: Catalog
    store: ReviewStore
    worklist: Worklist


async def _get_context(request: Request) -> ServerContext:
    return request.app.state.context


Context = Annotated[ServerContext, Depends(_get_context)]
