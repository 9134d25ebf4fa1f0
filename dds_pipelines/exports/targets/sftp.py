"""A folder on an SFTP server whose host key is known."""

import base64
import logging
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import paramiko
from paramiko.pkey import UnknownKeyType

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import Unreachable
from dds_pipelines.exports.config.destination_spec import SendTo
from dds_pipelines.exports.sources.request import Unwatched, Watch

LOGIN_SECONDS = 20
SILENT_SECONDS = 60
_CHUNK_BYTES = 2**20

# It would log a traceback for each failure that it also raises.
logging.getLogger("paramiko").setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class SftpFolder:
    """Uploads under a hidden name, and renames the file once its size is confirmed."""

    project_folder: ProjectFolder
    spec: SendTo

    def probe(self) -> None:
        with self._session("cannot be reached", Unwatched()):
            pass

    def send(self, path: Path, name: str, watch: Watch) -> None:
        final = PurePosixPath(name)
        draft = str(final.with_name(f".{final.name}.part"))
        with self._session(f"did not take {name}", watch) as sftp:
            if _size(sftp, name) is not None:
                # The answer to an earlier attempt's rename may have been lost.
                if not _is_copy(sftp, name, path):
                    raise FileExistsError(name)
                return
            for folder in map(str, final.parents[-2::-1]):
                if _size(sftp, folder) is None:
                    sftp.mkdir(folder)
            try:
                sftp.put(path, draft, confirm=True)
                watch.check_cancelled()
                sftp.rename(draft, name)
            except BaseException as error:
                if not isinstance(error, TimeoutError):
                    with suppress(OSError, EOFError, paramiko.SSHException):
                        sftp.remove(draft)
                raise

    @contextmanager
    def _session(self, failure: str, watch: Watch) -> Iterator[paramiko.SFTPClient]:
        try:
            with closing(paramiko.SSHClient()) as client, watch.on_cancel(client.close):
                self._log_in(client)
                sftp = client.open_sftp()
                sftp.sock.settimeout(SILENT_SECONDS)
                self._enter_folder(sftp)
                yield sftp
        except FileExistsError:
            raise
        except paramiko.BadHostKeyException as error:
            raise self._refusal(error.key, "is not the expected one") from None
        except (OSError, EOFError, paramiko.SSHException, paramiko.SFTPError) as error:
            watch.check_cancelled()
            silence = "it stopped answering" if isinstance(error, TimeoutError) else ""
            reason = getattr(error, "strerror", "") or str(error).rstrip(": .") or silence
            raise Unreachable(
                f"{self.spec.place} {failure}: {reason or 'the connection was cut'}."
            ) from None

    def _log_in(self, client: paramiko.SSHClient) -> None:
        spec, url = self.spec, self.spec.parts
        host, port = url.hostname or "", url.port or 22
        if spec.host_key is None:
            client.load_system_host_keys()
        elif not spec.host_key.startswith("SHA256:"):
            # Known beforehand, the key also decides which of its keys the server is asked for.
            key = self._expected_key(spec.host_key)
            entry = host if port == 22 else f"[{host}]:{port}"
            client.get_host_keys().add(entry, key.get_name(), key)
        client.set_missing_host_key_policy(_ByFingerprint(self))
        password = (
            spec.password.get_secret_value() if spec.password else unquote(url.password or "")
        )
        login_key = self._private_key()
        uses_own_keys = not (password or login_key)
        connection = socket.create_connection((host, port), LOGIN_SECONDS)
        # paramiko would wait for ever to write to a connection that has stalled.
        connection.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(SILENT_SECONDS * 1e3)
        )
        client.connect(
            host,
            port,
            unquote(url.username or ""),
            password or None,
            login_key,
            sock=connection,
            timeout=LOGIN_SECONDS,
            auth_timeout=LOGIN_SECONDS,
            channel_timeout=LOGIN_SECONDS,
            allow_agent=uses_own_keys,
            look_for_keys=uses_own_keys,
        )

    def _expected_key(self, line: str) -> paramiko.PKey:
        words = line.split()
        data = next(word for word in words if word.startswith("AAAA"))
        try:
            return paramiko.PKey.from_type_string(
                words[words.index(data) - 1], base64.b64decode(data)
            )
        except (ValueError, paramiko.SSHException, UnknownKeyType):
            raise Unreachable(
                f"The `host_key` of {self.spec.place} is cut off or damaged."
            ) from None

    def _private_key(self) -> paramiko.PKey | None:
        if not (file := self.spec.private_key_file):
            return None
        # It takes bytes, although its type hints say text.
        phrase: Any = (
            self.spec.passphrase.get_secret_value().encode() if self.spec.passphrase else None
        )
        try:
            return paramiko.PKey.from_path(
                self.project_folder.root / Path(file).expanduser(), phrase
            )
        except OSError as error:
            raise Unreachable(f"The private key {file} cannot be read: {error.strerror}.") from None
        except (TypeError, ValueError, paramiko.SSHException, UnknownKeyType):
            raise Unreachable(
                f"{file} is no private key in OpenSSH's or PEM's format, or its `passphrase` is "
                "missing or wrong."
            ) from None

    def _enter_folder(self, sftp: paramiko.SFTPClient) -> None:
        path = unquote(self.spec.parts.path) or "/~"
        folder = f".{path[2:]}" if path.split("/")[1] == "~" else path
        try:
            sftp.chdir(folder)
        except FileNotFoundError:
            raise Unreachable(
                f"The folder {self.spec.place} does not exist. A path within the login's home "
                "folder starts with /~/."
            ) from None

    def _refusal(self, key: paramiko.PKey, verdict: str) -> Unreachable:
        return Unreachable(
            f"The host key of {self.spec.place} {verdict}, so nothing was sent. The server shows "
            f"the {key.get_name()} key {key.fingerprint}. If its owner confirms that, set it as "
            "`send_to.host_key`."
        )


@dataclass
class _ByFingerprint(paramiko.MissingHostKeyPolicy):
    folder: SftpFolder

    def missing_host_key(
        self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey
    ) -> None:
        expected = self.folder.spec.host_key
        if key.fingerprint != (expected or "").rstrip("="):
            raise self.folder._refusal(key, "is not the expected one" if expected else "is unknown")


def _size(sftp: paramiko.SFTPClient, name: str) -> int | None:
    try:
        return sftp.stat(name).st_size or 0
    except FileNotFoundError:
        return None


def _is_copy(sftp: paramiko.SFTPClient, name: str, path: Path) -> bool:
    if _size(sftp, name) != path.stat().st_size:
        return False
    with path.open("rb") as ours, sftp.open(name, "rb") as theirs:
        while chunk := ours.read(_CHUNK_BYTES):
            if theirs.read(len(chunk)) != chunk:
                return False
    return True
