"""A folder in an S3 bucket, on Amazon or on any server that speaks its protocol."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from dds_pipelines.core.errors import PermanentError, Unreachable

# What S3 takes in one request. One request is also what makes an upload whole or nothing.
MOST_BYTES = 5 * 2**30
_TIMEOUT_SECONDS = 60
_MOST_DELETED_AT_ONCE = 1000


class S3Folder:
    """The objects under `s3://BUCKET/PREFIX`, by names relative to it. It is thread-safe."""

    def __init__(
        self,
        url: str,
        *,
        endpoint_url: str | None = None,
        region: str | None = None,
        access_key_id: str | None = None,
        secret_access_key: str | None = None,
    ) -> None:
        """Without keys, it uses those that AWS's own tools would. It makes no request yet."""
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            raise PermanentError(
                "S3 needs boto3. Install it with `pip install 'dds-pipelines[s3]'`."
            ) from None
        self.url = url.rstrip("/")
        self._bucket, _, self._prefix = f"{self.url}/".removeprefix("s3://").partition("/")
        config = Config(
            connect_timeout=10,
            read_timeout=_TIMEOUT_SECONDS,
            # The run's policy retries.
            retries={"total_max_attempts": 1},
            # Many other servers refuse Amazon's newer checksums. All know Content-MD5.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with self._explained("cannot be reached"):
            session = boto3.Session(access_key_id, secret_access_key, region_name=region)
            self._client = session.client("s3", endpoint_url=endpoint_url, config=config)

    def probe(self) -> None:
        """Raise unless the bucket answers and accepts the keys."""
        with self._explained("cannot be listed"):
            self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)

    def upload(
        self,
        path: Path,
        name: str,
        *,
        overwrite: bool = True,
        on_cancel: Callable[[Callable[[], object]], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Store a file whole or not at all, and confirm its checksum.

        Without `overwrite`, another file of that name raises FileExistsError. An equal one is fine.
        """
        if (size := path.stat().st_size) > MOST_BYTES:
            raise PermanentError(f"{name} has {size:,} bytes, and S3 takes up to 5 GiB at once.")
        place = {"Bucket": self._bucket, "Key": self._prefix + name}
        with (
            path.open("rb") as file,
            on_cancel(file.close),
            self._explained(f"did not take {name}"),
        ):
            md5 = hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False))
            file.seek(0)
            try:
                answer = self._client.put_object(
                    **place,
                    **({} if overwrite else {"IfNoneMatch": "*"}),
                    Body=file,
                    ContentMD5=base64.b64encode(md5.digest()).decode(),
                    Metadata={"md5": md5.hexdigest()},
                )
            except self._client.exceptions.ClientError as error:
                if error.response["Error"]["Code"] != "PreconditionFailed":
                    raise
                answer = self._client.head_object(**place)
                if md5.hexdigest() not in (answer["ETag"][1:-1], answer["Metadata"].get("md5")):
                    raise FileExistsError(name) from None
                return
            # An encrypted object's ETag need not be its MD5. The server has checked that itself.
            if answer["ETag"][1:-1] != md5.hexdigest() and "ServerSideEncryption" not in answer:
                self._client.delete_object(**place)
                raise Unreachable(f"{name} arrived damaged at {self.url}, and was removed.")

    def sizes(self, start: str = "") -> dict[str, int]:
        """The size of each object whose name begins with `start`, in subfolders too."""
        with self._explained("cannot be listed"):
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix + start
            )
            found = (entry for page in pages for entry in page.get("Contents", ()))
            return {entry["Key"].removeprefix(self._prefix): entry["Size"] for entry in found}

    def delete(self, names: Iterable[str]) -> None:
        """Delete the objects. One that is not there is no error."""
        keys = [{"Key": self._prefix + name} for name in names]
        with self._explained("cannot delete"):
            for first in range(0, len(keys), _MOST_DELETED_AT_ONCE):
                some = {"Objects": keys[first : first + _MOST_DELETED_AT_ONCE], "Quiet": True}
                answer = self._client.delete_objects(Bucket=self._bucket, Delete=some)
                if refusals := answer.get("Errors"):
                    raise Unreachable(f"{self.url} cannot delete: {refusals[0]['Message']}")

    @contextmanager
    def _explained(self, failure: str) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except ClientError as error:
            code, message = (error.response["Error"].get(key) for key in ("Code", "Message"))
            raise Unreachable(f"{self.url} {failure}: {message} ({code})") from None
        except BotoCoreError as error:
            raise Unreachable(f"{self.url} {failure}: {error}") from None
