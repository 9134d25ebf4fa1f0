"""Turns plain functions into routes. Each route states the least role that may call it."""

import hashlib
import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import TypeAlias

import psycopg
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from dds_pipelines.core.errors import DdsError, InvalidConfig, Unreachable, UsageError, describe
from dds_pipelines.exports import catalog_wait_seconds
from dds_pipelines.web.access.gate import READING, has_token, read_body
from dds_pipelines.web.access.model import Refused, Role
from dds_pipelines.web.toolkit.errors import Gone, NotFound, page_text
from dds_pipelines.web.toolkit.rendering import error_response, wants_json
from dds_pipelines.web.toolkit.request_context import RequestContext

log = logging.getLogger(__name__)

# How long a page waits for a catalogue. While that reading hangs, later requests do not wait.
_CATALOG_SECONDS = 6

_STATUS = ((Refused, 403), (NotFound, 404), (Gone, 410), (Unreachable, 503), (InvalidConfig, 409))


Handler: TypeAlias = Callable[..., Response]


class Routes:
    """The routes of one module, split into those with and without a login."""

    def __init__(self) -> None:
        self.public: list[Route] = []
        self.private: list[Route] = []

    def add(self, methods: str, path: str, least: Role | None) -> Callable[[Handler], Handler]:
        """Register a handler, which gets a RequestContext and the path's parameters.

        `least` is the lowest role that may call it, or None if it needs no login.
        """

        def register(handler: Handler) -> Handler:
            async def endpoint(request: Request) -> Response:
                body = await read_body(request)
                return await run_in_threadpool(_answer, request, body, handler, least)

            route = Route(path, endpoint, methods=methods.split(), name=handler.__name__)
            (self.private if least else self.public).append(route)
            return handler

        return register


def _answer(request: Request, body: bytes, handler: Handler, least: Role | None) -> Response:
    catalog_wait_seconds.set(_CATALOG_SECONDS)
    try:
        with ExitStack() as resources:
            context = RequestContext(request.app.state.site, request, body, resources)
            if least:
                _admit(context, least)
            sent = (request.scope["path"].encode(), request.scope["query_string"], body)
            if any(b"\0" in part or b"%00" in part for part in sent):
                raise UsageError("The request holds a NUL character.")
            return _once(context, lambda: handler(context, **request.path_params))
    except DdsError as error:
        status = next((code for kind, code in _STATUS if isinstance(error, kind)), 400)
        return error_response(request, status, page_text(error))
    except psycopg.OperationalError as error:
        log.warning("%s", describe(error))
        return error_response(request, 503, "The database does not answer. Try again shortly.")


def _once(context: RequestContext, handle: Callable[[], Response]) -> Response:
    """Carry a form out once, however often it is sent. Each sending gets the same answer.

    Every page sets the cookie `view` anew, so what comes twice with one value is a double click.
    """
    view = context.cookie("view")
    if not (view and context.is_post) or wants_json(context.request):
        return handle()
    sent = (context.request.url.path, hashlib.sha256(context.body).digest())
    key, own = (context.cookie("session"), view, *sent), Future[Response]()
    answer = context.site.answers.get_or_add(key, lambda: own)
    if answer is own:
        try:
            own.set_result(handle())
        except BaseException as error:
            own.set_exception(error)
        if own.exception() or own.result().status_code >= 400:
            # It has changed nothing, and may work at the next try.
            context.site.answers.forget(key)
    return answer.result()


def _admit(context: RequestContext, least: Role) -> None:
    if context.account.rights.role.rank < least.rank:
        raise Refused("This is for admins.")
    # Otherwise a leaked token could mint others, and outlive its own revocation.
    request = context.request
    if has_token(request) and request.method not in READING and not wants_json(request):
        raise Refused("A token cannot send the pages' forms. Use /dds/api/.")
