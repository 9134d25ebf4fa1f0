"""The model of a file target's `send_to`."""

import re
from typing import Annotated, Self
from urllib.parse import SplitResult, urlsplit

from pydantic import AfterValidator, Field, model_validator

from dds_pipelines.config.model import Secret, SecretUrl, Spec, Text

_FIELDS = {
    "sftp": {"host_key", "password", "private_key_file", "passphrase"},
    "s3": {"endpoint_url", "region", "access_key_id", "secret_access_key"},
}


def _host_key(text: str) -> str:
    if not re.fullmatch(
        r"SHA256:[\w+/]{43}=?|(\S+ +)?(ssh|ecdsa)-\S+ +AAAA[\w+/]+=*( .*)?", text.strip()
    ):
        raise ValueError(
            'This is no host key. Write the public key, "ssh-ed25519 AAAA...", or its fingerprint, '
            '"SHA256:...".'
        )
    return text.strip()


def _endpoint(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s@]+", url):
        raise ValueError("Write the server's address like https://s3.example.org.")
    return url


class SendTo(Spec):
    """The folder on an SFTP server or in an S3 bucket to which each finished file is delivered."""

    url: SecretUrl = Field(description="sftp://USER@HOST:PORT/FOLDER or s3://BUCKET/PREFIX.")
    host_key: Annotated[str, AfterValidator(_host_key)] | None = Field(
        None,
        description="SFTP: the server's public key, or its SHA256 fingerprint. "
        "Default: the entry in ~/.ssh/known_hosts.",
    )
    password: Secret | None = Field(None, description="SFTP: keep it in a ${VARIABLE}.")
    private_key_file: Text | None = Field(
        None, description="SFTP: the login's key. Without it or a password, those in ~/.ssh/."
    )
    passphrase: Secret | None = Field(None, description="SFTP: of the private key.")
    endpoint_url: Annotated[str, AfterValidator(_endpoint)] | None = Field(
        None, description="S3: a server other than Amazon's."
    )
    region: Text | None = Field(None, description="S3: such as eu-central-1.")
    access_key_id: Text | None = Field(
        None, description="S3: default: the keys that AWS's own tools would use."
    )
    secret_access_key: Secret | None = Field(None, description="S3: keep it in a ${VARIABLE}.")

    @property
    def parts(self) -> SplitResult:
        return urlsplit(self.url.get_secret_value(), allow_fragments=False)

    @property
    def place(self) -> str:
        """The URL without its login, for messages."""
        parts = self.parts
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

    @model_validator(mode="after")
    def _fits_its_protocol(self) -> Self:
        try:
            parts = self.parts
            is_plain = parts.hostname and parts.port != 0 and not parts.query
        except ValueError:
            is_plain = False
        if (
            not is_plain
            or parts.scheme not in _FIELDS
            or (parts.scheme == "sftp") != bool(parts.username)
        ):
            raise ValueError(
                "Write the URL like sftp://user@host:22/folder or s3://bucket/prefix, and secrets "
                "in fields of their own."
            )
        if parts.scheme == "s3" and not re.fullmatch(r"[\w.-]+", parts.netloc, re.ASCII):
            raise ValueError(
                "The URL names no bucket. A server's address goes into `endpoint_url`."
            )
        if foreign := sorted(self.model_fields_set - {"url"} - _FIELDS[parts.scheme]):
            raise ValueError(f"`{foreign[0]}` has no meaning for {parts.scheme}://. Remove it.")
        if bool(self.access_key_id) != bool(self.secret_access_key):
            raise ValueError("Set both `access_key_id` and `secret_access_key`, or neither.")
        return self
