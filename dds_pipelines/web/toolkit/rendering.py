"""Pages and JSON. Templates escape everything, and the browser may load only our own files."""

import json
import re
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode
from zoneinfo import available_timezones

import jinja2
from markupsafe import Markup
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, Response

from dds_pipelines.config.folder import hash_files
from dds_pipelines.core.clock import utc_now
from dds_pipelines.web.toolkit.next_steps import on_pages

STATIC = Path(__file__).parent.parent / "static"
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_TITLES = {
    400: "That does not work",
    401: "Not logged in",
    403: "Not allowed",
    404: "Not found",
    409: "A config file is broken",
    410: "The file is gone",
    503: "Not available",
}


def wants_json(request: HTTPConnection) -> bool:
    """Whether the request is for an API, whose errors are JSON."""
    path: str = request.scope["path"]
    return path.startswith(("/dds/api/", "/graphql", "/report_asset"))


def link(*parts: object, **query: object) -> str:
    """The URL of one of our pages."""
    path = "/".join(quote(str(part), safe="@") for part in parts)
    given = urlencode({k: v for k, v in query.items() if v not in (None, "")}, doseq=True)
    return f"/dds/{path}" + (f"?{given}" if given else "")


def json_response(data: object, status: int = 200) -> Response:
    """Answer with JSON, in which times are in ISO 8601."""

    def as_text(value: object) -> str:
        return value.isoformat() if isinstance(value, datetime) else str(value)

    return Response(json.dumps(data, default=as_text), status, HEADERS, "application/json")


def html_response(
    request: HTTPConnection, template: str, status: int = 200, /, **values: Any
) -> Response:
    """Render a template as the answer."""
    common = {"account": request.scope.get("user"), "request": request, "zone": UTC}
    page = _templates().get_template(f"{template}.html").render(common | values)
    # A file's name need not be valid text.
    return HTMLResponse(page.encode(errors="replace"), status, HEADERS)


def error_response(request: HTTPConnection, status: int, reason: str) -> Response:
    """Answer with an error, as JSON for an API and as a page otherwise."""
    if wants_json(request):
        return json_response({"error": reason}, status)
    title = _TITLES.get(status, HTTPStatus(status).phrase)
    return html_response(request, "error", status, heading=title, reason=reason, code=status)


def duration(span: timedelta) -> str:
    """Format a span of time in one unit, such as "5 min"."""
    seconds = abs(span.total_seconds())
    for unit, length, least in (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 1)):
        if seconds >= least * length:
            return f"{int(seconds // length)} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def _ago(moment: datetime) -> str:
    span = utc_now() - moment
    if span < timedelta(0):
        return f"in {duration(span)}"
    return "just now" if span < timedelta(minutes=1) else f"{duration(span)} ago"


def _local(moment: datetime, zone: tzinfo, pattern: str = "%Y-%m-%d %H:%M") -> str:
    return moment.astimezone(zone).strftime(pattern)


def _counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def _words(value: object) -> str:
    """A config value as prose."""
    special = {"adhoc": "ad hoc", "quarter_hourly": "quarter-hourly"}
    return special.get(str(value), str(value).replace("_", " "))


@jinja2.pass_context
def _with_code(page: jinja2.runtime.Context, text: str) -> Markup:
    return on_pages(text, page.get("account"))


def _is_plain_time(text: str) -> bool:
    """Whether a browser's picker can hold it."""
    return re.fullmatch(r"(\d{4}-\d\d-\d\dT\d\d:\d\d)?", text) is not None


@cache
def _zones() -> list[str]:
    return sorted(available_timezones())


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent.parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    edition = hash_files(*sorted(STATIC.iterdir()))
    environment.globals.update(link=link, zones=_zones, edition=edition)
    environment.tests["plain_time"] = _is_plain_time
    environment.filters |= {
        "ago": _ago,
        "counted": _counted,
        "duration": duration,
        "local": _local,
        "number": "{:,}".format,
        "with_code": _with_code,
        "words": _words,
    }
    return environment
