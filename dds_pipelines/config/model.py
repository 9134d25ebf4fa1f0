"""The base of all config models, and the field types that they share."""

import re
from typing import Annotated
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr

from dds_pipelines.core.errors import suggest
from dds_pipelines.core.secrets import remember_passwords_in, remember_secret
from dds_pipelines.storage.connections import RESERVED_SCHEMAS, is_postgres
from dds_pipelines.storage.names import LONGEST_NAME_BYTES

_ADDRESS = re.compile(r"[A-Za-z0-9.!#$%&'*+/=?^_`{|}~-]+@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)*")


class Spec(BaseModel):
    """The base of all config models. Every value arrives as text, so its field's type decides."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


def _secret(value: SecretStr) -> SecretStr:
    remember_secret(value.get_secret_value())
    return value


def _url(value: SecretStr) -> SecretStr:
    remember_passwords_in(value.get_secret_value())
    if "://" not in value.get_secret_value():
        raise ValueError("This is not a URL. Write it like postgresql://user:password@host/name.")
    return value


def _postgres_url(value: SecretStr) -> SecretStr:
    if not is_postgres(value.get_secret_value()):
        raise ValueError("Only PostgreSQL can be a target. Start the URL with postgresql://.")
    return value


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        remedy = suggest(name, available_timezones())
        raise ValueError(f'"{name}" is not a time zone. {remedy}') from None
    return name


def _address(text: str) -> str:
    if not _ADDRESS.fullmatch(text.strip()):
        raise ValueError(f'"{text}" is not a mail address. Write one like name@example.org.')
    return text.strip().lower()


def _result_schema(name: str) -> str:
    if name in (*RESERVED_SCHEMAS, "information_schema") or name.startswith("pg_"):
        raise ValueError(f'The schema "{name}" is reserved. Choose another name.')
    if not 0 < len(name.encode()) <= LONGEST_NAME_BYTES:
        raise ValueError(
            f"A schema's name has 1 to {LONGEST_NAME_BYTES} bytes. Choose another name."
        )
    return name


Secret = Annotated[SecretStr, AfterValidator(_secret)]
SecretUrl = Annotated[SecretStr, AfterValidator(_url)]
PostgresUrl = Annotated[SecretUrl, AfterValidator(_postgres_url)]
ZoneName = Annotated[str, AfterValidator(_zone)]
MailAddress = Annotated[str, AfterValidator(_address)]
ResultSchema = Annotated[str, AfterValidator(_result_schema)]
Text = Annotated[str, Field(min_length=1)]
