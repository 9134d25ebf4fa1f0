"""Settings for reading from an HTTP API. Config models import this, so it loads no client."""

import re
from ipaddress import ip_address
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from dds_pipelines.config.model import Secret, Spec, Text
from dds_pipelines.core.waiting import LOGIN_SECONDS


def _web_address(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("This is not a web address. Write it like https://host/api.")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError("The address has a login or a query. Move it to `auth` or `query`.")
    return url


WebAddress = Annotated[str, AfterValidator(_web_address)]


class BasicLogin(Spec):
    """A login with a user name and a password."""

    kind: Literal["basic"] = Field(description="HTTP Basic.")
    username: Text = Field(description="The account.")
    password: Secret = Field(description="Its password.")


class BearerLogin(Spec):
    """A login with a fixed token."""

    kind: Literal["bearer"] = Field(description="A fixed token.")
    token: Secret = Field(description="Sent as `Authorization: Bearer`.")


class OAuth2Login(Spec):
    """A login with OAuth2 client credentials."""

    kind: Literal["oauth2"] = Field(description="OAuth2 client credentials, renewed as needed.")
    token_url: WebAddress = Field(description="Where tokens are issued.")
    client_id: Text = Field(description="The application's id.")
    client_secret: Secret = Field(description="The application's secret.")
    scope: str | None = Field(None, description="The scope to ask for.")
    send_as: Literal["form", "basic"] = Field("form", description="How id and secret are sent.")


Login = Annotated[BasicLogin | BearerLogin | OAuth2Login, Field(discriminator="kind")]


class Server(Spec):
    """An API's address, and how to speak to it."""

    url: WebAddress = Field(description="The API's base. No request leaves this origin.")
    auth: Login | None = Field(None, description="The login.")
    headers: dict[str, Secret] = Field({}, description="Sent with every request, and kept secret.")
    query: dict[str, Secret] = Field({}, description="Added to requests, such as an API key.")
    ca_file: str | None = Field(None, description="PEM certificates to trust for this server.")
    allow_http: bool = Field(
        False, description="Permit credentials over plain HTTP to another machine."
    )
    connect_timeout_seconds: PositiveFloat = Field(
        LOGIN_SECONDS, description="To open a connection."
    )
    timeout_seconds: PositiveFloat = Field(600, description="The longest silence of the server.")
    parallel_requests: int = Field(
        4, ge=1, le=32, description="How many slices are requested side by side."
    )
    max_attempts: PositiveInt = Field(
        6, description="Per request, on time-outs, lost connections, 408, 429 and 5xx."
    )
    backoff_seconds: PositiveFloat = Field(
        1, description="The first pause between attempts. It doubles, unless Retry-After is sent."
    )
    max_wait_seconds: PositiveFloat = Field(
        600, description="A longer Retry-After fails the request instead of holding the run."
    )

    @model_validator(mode="after")
    def _credentials_travel_safely(self) -> Self:
        urls = [self.url] if self.auth or self.headers or self.query else []
        urls += [self.auth.token_url] if isinstance(self.auth, OAuth2Login) else []
        if not self.allow_http and any(map(_is_unencrypted, urls)):
            raise ValueError(
                "Credentials would cross the network unencrypted. Use https, or set `allow_http`."
            )
        sent = {name: value.get_secret_value() for name, value in self.headers.items()}
        if isinstance(self.auth, BearerLogin):
            sent["Authorization"] = self.auth.token.get_secret_value()
        for name, value in sent.items():
            if not re.fullmatch(r"[\w-]+", name, re.A) or not re.fullmatch("[ -~]*", value.strip()):
                raise ValueError(f'The header "{name}" holds characters that HTTP does not allow.')
        return self


def _is_unencrypted(url: str) -> bool:
    return urlsplit(url).scheme == "http" and not is_local(url)


def is_local(url: str) -> bool:
    """Whether the URL names this machine."""
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class NoPaging(Spec):
    """A listing that comes in one response."""

    kind: Literal["none"] = Field(description="One response holds all rows.")


class OffsetPaging(Spec):
    """Paging by the number of rows to skip."""

    kind: Literal["offset"] = Field(
        description="Skips the rows read so far, until a page is empty."
    )
    offset_parameter: Text = Field("offset", description="Takes the number of rows to skip.")
    size_parameter: Text = Field("limit", description="Takes the page size.")
    size: PositiveInt = Field(1000, description="Rows asked for per page.")


class NumberPaging(Spec):
    """Paging by page number."""

    kind: Literal["page"] = Field(description="Counts pages up, until one is empty.")
    parameter: Text = Field("page", description="Takes the page number.")
    first: int | None = Field(
        None, description="The number of the first page. Unset, it is 1 and page 0 is checked."
    )


class CursorPaging(Spec):
    """Paging by a cursor that each response gives."""

    kind: Literal["cursor"] = Field(description="Sends back a cursor, until none comes.")
    field: Text = Field(description="Where a response holds the cursor, such as meta.next.")
    parameter: Text = Field("cursor", description="Takes the cursor.")


class LinkPaging(Spec):
    """Paging by a link to the next page."""

    kind: Literal["link"] = Field(description="Follows a link, until none comes.")
    field: str | None = Field(
        None, description="Where a response holds the link. By default, the Link header."
    )


Paging = Annotated[
    NoPaging | OffsetPaging | NumberPaging | CursorPaging | LinkPaging, Field(discriminator="kind")
]


class Listing(Spec):
    """A list of rows that an API offers."""

    path: str = Field(description="Below the base address.")
    query: dict[str, str] = Field({}, description="Query parameters.")
    rows: str | None = Field(
        None, description="Where a response holds its rows, such as data.items. Unset: at the top."
    )
    paging: Paging | None = Field(None, description="By default, Link headers are followed.")
    total: str | None = Field(
        None, description="Where a response states the number of rows, to be checked."
    )
    key: str | tuple[str, ...] | None = Field(
        None, description="The unique fields. Where pages overlap, each row is then taken once."
    )
