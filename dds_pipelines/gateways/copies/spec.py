"""The entries under `copies` in a gateway's file."""

import os
import re
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, model_validator

from dds_pipelines.config.model import Secret, SecretUrl, Spec, Text
from dds_pipelines.gateways.staging.names import digest


class ParquetCopy(Spec):
    """A copy as Parquet files, one for each slice."""

    kind: Literal["parquet"] = Field(description="Parquet files in a folder or on S3.")
    path: Text = Field(description="A folder, or s3://BUCKET/PREFIX. Each table gets a subfolder.")
    endpoint_url: Text | None = Field(None, description="Of an S3 server other than Amazon's.")
    region: Text | None = Field(None, description="The bucket's region.")
    access_key_id: Text | None = Field(
        None, description="Default: the keys that AWS's own tools would use."
    )
    secret_access_key: Secret | None = Field(None, description="The secret of `access_key_id`.")

    @property
    def is_on_s3(self) -> bool:
        return self.path.startswith("s3://")

    @property
    def place(self) -> str:
        """Its name in messages and in the state."""
        if not self.is_on_s3:
            return os.path.normpath(self.path)
        return self.path.rstrip("/") + (f" at {self.endpoint_url}" if self.endpoint_url else "")

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if not self.is_on_s3 and "://" in self.path:
            raise ValueError("`path` is neither a folder nor on S3. Write s3://BUCKET/PREFIX.")
        if not self.is_on_s3 and self.model_fields_set - {"kind", "path"}:
            raise ValueError("These are settings of S3. Start `path` with s3://, or remove them.")
        if bool(self.access_key_id) != bool(self.secret_access_key):
            raise ValueError("Give both `access_key_id` and `secret_access_key`, or neither.")
        return self


class SqlCopy(Spec):
    """A copy as tables in another database."""

    kind: Literal["sql"] = Field(description="Tables in a database that SQLAlchemy knows.")
    url: SecretUrl = Field(description="The database, with a login that may create tables.")
    schema_name: Text | None = Field(
        None, alias="schema", description="The schema of the tables. Default: that of the login."
    )

    @property
    def place(self) -> str:
        """Its name in messages and in the state. Login and options may change without a new one."""
        url = re.sub(r"(\+\w+)?://(.*@)?", "://", self.url.get_secret_value(), count=1)
        bare = url.partition("?")[0]
        # Such as an ODBC string, which is all options.
        place = f"{bare} {digest(url)[:8]}" if bare.rstrip("/").endswith(":") else bare
        return place + (f", schema {self.schema_name}" if self.schema_name else "")


Copy: TypeAlias = Annotated[ParquetCopy | SqlCopy, Field(discriminator="kind")]
