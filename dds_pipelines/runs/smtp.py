"""The connection to the mail server."""

import smtplib
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from dds_pipelines.config.platform import Mail, MailOAuth2
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.secrets import remember_secret

_TIMEOUT_SECONDS = 10
# A server may scan a message before it confirms it. With retention, this fits a sensor's minute.
_CONFIRMATION_SECONDS = 30
_SEND_THE_MESSAGE = 354


class Unconfirmed(smtplib.SMTPServerDisconnected):
    """The server got the whole message, and did not say in time whether it takes it."""


class _Smtp(smtplib.SMTP):
    """Waits longer for the reply to a whole message than for any other."""

    _last_code = 0

    def getreply(self) -> tuple[int, bytes]:
        is_confirmation, self._last_code = self._last_code == _SEND_THE_MESSAGE, 0
        if self.sock:
            self.sock.settimeout(_CONFIRMATION_SECONDS if is_confirmation else _TIMEOUT_SECONDS)
        try:
            self._last_code, text = super().getreply()
        except smtplib.SMTPServerDisconnected as error:
            if is_confirmation and isinstance(error.__context__, TimeoutError):
                raise Unconfirmed from error
            raise
        return self._last_code, text


class _SmtpOverTls(_Smtp, smtplib.SMTP_SSL):
    pass


@contextmanager
def mail_server(project_folder: ProjectFolder) -> Iterator[smtplib.SMTP]:
    """The configured server, encrypted and logged in."""
    mail = project_folder.settings.mail
    tls = ssl.create_default_context(cafile=mail.ca_file and project_folder.path(mail.ca_file))
    host = mail.host or ""
    try:
        server = (
            _SmtpOverTls(host, mail.port, timeout=_TIMEOUT_SECONDS, context=tls)
            if mail.security == "tls"
            else _Smtp(host, mail.port, timeout=_TIMEOUT_SECONDS)
        )
    except UnicodeError:
        raise smtplib.SMTPException(f'"{host}" is not a host name.') from None
    with server:
        if mail.security == "starttls":
            server.starttls(context=tls)
        if mail.username:
            _log_in(server, mail, tls)
        yield server


def _log_in(server: smtplib.SMTP, mail: Mail, tls: ssl.SSLContext) -> None:
    password = mail.password.get_secret_value() if mail.password else ""
    if not f"{mail.username}{password}".isascii():
        raise smtplib.SMTPException("The mail login may hold ASCII characters only.")
    if not mail.oauth2:
        server.login(mail.username or "", password)
        return
    login = f"user={mail.username}\1auth=Bearer {_token(mail.oauth2, tls)}\1\1"
    server.ehlo_or_helo_if_needed()
    # A challenge holds the reason for a refusal, and wants an empty answer.
    server.auth("XOAUTH2", lambda challenge=None: login if challenge is None else "")


def _token(login: MailOAuth2, tls: ssl.SSLContext) -> str:
    import httpx

    form = login.model_dump(include={"client_id", "scope"})
    form |= {
        "grant_type": "client_credentials",
        "client_secret": login.client_secret.get_secret_value(),
    }
    # Plain HTTP goes to this machine, and must not be sent to a proxy.
    is_remote = login.token_url.startswith("https:")
    try:
        answer = httpx.post(
            login.token_url, data=form, verify=tls, timeout=_TIMEOUT_SECONDS, trust_env=is_remote
        ).json()
        if "access_token" not in answer:
            raise ValueError(answer.get("error_description") or answer.get("error"))
    except (httpx.HTTPError, ValueError, TypeError, AttributeError) as error:
        raise smtplib.SMTPException(f"{login.token_url} gave no token: {error}") from None
    remember_secret(token := str(answer["access_token"]))
    return token
