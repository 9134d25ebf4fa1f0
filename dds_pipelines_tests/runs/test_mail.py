import base64
import email
import email.policy
import math
import smtplib
import ssl
from datetime import timedelta
from unittest.mock import Mock
from uuid import uuid4

import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from dds_pipelines.core.clock import utc_now
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.mail import send_reports
from dds_pipelines.runs.model import Outcome
from dds_pipelines.runs.worker import Worker
from dds_pipelines_tests.live import free_port
from dds_pipelines_tests.runs.test_worker import QUICK, claim, fail, succeed
from dds_pipelines_tests.sources.http.web_server import Reply, serve  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:Session.login_data")

TO = ["desk@example.org"]


class MailServer:
    """Takes mail only after STARTTLS and a login."""

    def __init__(self, project, password="open-sesame"):
        authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        authority.cert_pem.write_to_path(project.root / "ca.pem")
        self.project, self.messages, self.port = project, [], free_port()
        self.options = {
            "hostname": "127.0.0.1",
            "port": self.port,
            "tls_context": tls,
            "require_starttls": True,
            "auth_required": True,
            "authenticator": lambda *call: AuthResult(
                success=call[-1].password == password.encode(), handled=False
            ),
        }
        self.password = password
        self.configure()

    def configure(self, others=(), **changes):
        mail = {"host": "127.0.0.1", "port": self.port, "ca_file": "ca.pem", "username": "dds"}
        settings = {"mail": mail | {"password": self.password} | changes, **dict(others)}
        self.project.write("config/platform.yaml", settings)

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("nobody"):
            return "550 5.1.1 No such mailbox"
        if envelope.mail_from.endswith(".invalid"):
            return "553 5.1.8 Sender address rejected: Domain not found"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.messages.append(
            email.message_from_bytes(envelope.content, policy=email.policy.default)
        )
        return "250 OK"

    def start(self):
        self.controller = Controller(self, **self.options)
        self.controller.start()
        return self

    def stop(self, *_):
        self.controller.stop()

    __enter__, __exit__ = start, stop

    @property
    def subjects(self):
        return [message["Subject"] for message in self.messages]


def work(project, claims, how=succeed):
    with Worker(project.project_folder) as worker:
        return worker.finish(worker.claim(claims), how)


def send_again(project, later=timedelta()):
    with project.project_folder.connect() as connection:
        send_reports(project.project_folder, Ledger(connection), utc_now() + later)


def test_a_run_gets_one_report_however_many_attempts_it_took(project):
    with MailServer(project) as server:
        work(project, [claim(notify=TO, retry=QUICK, title="Zähler\r\nBcc: x@example.org")], fail)
        send_again(project)
    [message] = server.messages
    assert message["Subject"] == "[dds] Failed: Zähler Bcc: x@example.org"
    assert (message["To"], message["Bcc"]) == (TO[0], None)
    assert "failed after 3 attempts" in message.get_content()


def test_a_batch_gets_one_report_once_all_its_runs_have_ended(project):
    batch = uuid4()
    with MailServer(project) as server, Worker(project.project_folder) as worker:
        runs = worker.claim([claim(notify=TO, batch=batch, trigger="backfill")] * 3)
        worker.finish(runs[:2], succeed)
        send_again(project)
        assert server.messages == []
        worker.finish(runs[2:], fail)
        send_again(project)
    assert server.subjects == ["[dds] Backfill of meters: 2 success, 1 failed"]


def test_a_success_with_gaps_is_called_incomplete_alone_and_in_a_batch(project):
    def with_gaps(attempt):
        return Outcome(result={"incomplete": attempt.run.title == "gaps"})

    batch = {"notify": TO, "batch": uuid4(), "trigger": "backfill"}
    with MailServer(project) as server:
        work(project, [claim(notify=TO, title="gaps")], with_gaps)
        work(project, [claim(title="whole", **batch), claim(title="gaps", **batch)], with_gaps)
    assert server.subjects == [
        "[dds] Incomplete: gaps",
        "[dds] Backfill of meters: 1 success, 1 incomplete",
    ]
    assert server.messages[1].get_content().startswith("gaps")


def test_a_dead_server_fails_nothing_and_the_report_goes_later(project, dds):
    server = MailServer(project)
    [run] = work(project, [claim(notify=TO)])
    assert (run.state, run.attempt) == ("success", 1)
    assert "will be sent later" in dds("status").out
    with server:
        send_again(project)
        send_again(project)
    assert server.subjects == ["[dds] Success: t"]
    assert "will be sent later" not in dds("status").out


@pytest.mark.parametrize(
    "change",
    [{"password": "wrong-word"}, {"password": "Größe"}, {"ca_file": None}, {"security": "none"}],
)
def test_a_refused_login_or_certificate_keeps_the_report(project, dds, change):
    with MailServer(project) as server:
        server.configure(**change)
        work(project, [claim(notify=TO)])
        assert server.messages == []
        assert "Cannot use the mail server" in dds("check").out
        server.configure()
        send_again(project)
    assert len(server.messages) == 1


def test_an_unknown_mailbox_does_not_hold_back_other_reports(project):
    with MailServer(project) as server:
        work(project, [claim(notify=["nobody@example.org"]), claim(notify=TO, title="second")])
    assert server.subjects == ["[dds] Success: second"]


def test_a_report_that_is_too_large_does_not_hold_back_others(project, dds):
    server = MailServer(project)
    server.options["data_size_limit"] = 5000
    with server:
        work(project, [claim(notify=TO, title="long " * 2000), claim(notify=TO, title="second")])
    assert server.subjects == ["[dds] Success: second"]
    assert "refused the report on run 1" in dds("status").out
    assert project.sql("SELECT FROM dds.runs WHERE reported_at IS NULL") == []


def test_a_refused_sender_keeps_the_report(project):
    with MailServer(project) as server:
        server.configure(sender="dds@typo.invalid")
        work(project, [claim(notify=TO)])
        assert server.messages == []
        server.configure()
        send_again(project)
    assert len(server.messages) == 1


def test_a_report_that_reaches_only_some_says_so(project, dds):
    with MailServer(project) as server:
        work(project, [claim(notify=["nobody@example.org", *TO])])
    assert len(server.messages) == 1 and "nobody@example.org" in dds("status").out


def test_without_a_server_reports_are_files(project):
    work(project, [claim(notify=TO), claim()])
    [file] = (project.root / "var" / "mail").iterdir()
    assert file.suffix == ".eml" and b"Subject: [dds] Success: t" in file.read_bytes()


def unreported(project):
    return len(project.sql("SELECT FROM dds.runs WHERE reported_at IS NULL"))


@pytest.mark.parametrize(
    ("reply", "kept"),
    [
        ("554 5.2.252 SendAsDenied", 1),
        ("550 5.7.60 Client does not have permissions to send as this sender", 1),
        ("554 Transaction failed", 1),
        ("552 5.2.2 Mailbox full", 1),
        ("451 4.6.0 Try again", 1),
        ("552 Too much mail data", 0),
        ("550 5.3.4 Message too big", 0),
        ("554 5.6.0 Invalid message content", 0),
    ],
)
def test_only_a_reply_about_the_message_itself_drops_it(project, reply, kept):
    class Refusing(MailServer):
        async def handle_DATA(self, *_):
            return reply

    with Refusing(project):
        work(project, [claim(notify=TO)])
    assert unreported(project) == kept


class Strict(MailServer):
    """Gives no clear reason, and hangs up after 20 errors, as Postfix does."""

    refusals = 0
    refused = ("nobody", "grey")

    async def handle_RCPT(self, server, session, envelope, address, options):
        if getattr(session, "errors", 0) >= 20:
            return "421 4.7.0 Too many errors"
        if address.startswith(self.refused):
            session.errors = getattr(session, "errors", 0) + 1
            self.refusals += 1
            return "550 Unrouteable address"
        return await super().handle_RCPT(server, session, envelope, address, options)


def test_refused_reports_hold_back_no_others_and_take_turns(project):
    with Strict(project) as server:
        refused = [claim(notify=["nobody@example.org"])] * 21
        work(project, [*refused, claim(notify=["grey@example.org"]), claim(notify=TO)])
        assert [message["To"] for message in server.messages] == TO
        server.refusals, server.refused = 0, ("nobody",)
        work(project, [claim(notify=TO)])
        assert (len(server.messages), server.refusals) == (2, 5)
        for _ in range(4):
            send_again(project)
    assert server.messages[-1]["To"] == "grey@example.org" and unreported(project) == 21


def test_a_refused_report_is_given_up_after_five_days(project, caplog):
    with Strict(project):
        work(project, [claim(notify=["nobody@example.org"])])
        send_again(project, timedelta(days=4))
        assert unreported(project) == 1
        send_again(project, timedelta(days=6))
    assert unreported(project) == 0 and "The report on run 1 is given up" in caplog.text
    assert project.sql("SELECT name FROM dds.heartbeats") == [("mail",)]


def test_a_dead_server_makes_no_report_expire(project):
    MailServer(project)
    work(project, [claim(notify=TO)])
    send_again(project, timedelta(days=6))
    assert unreported(project) == 1


@pytest.mark.parametrize("security", ["starttls", "tls"])
def test_the_reply_to_the_whole_message_is_awaited_longer(project, monkeypatch, security):
    patience, getreply = {}, smtplib.SMTP.getreply

    def noting(client):
        code, text = getreply(client)
        patience[text] = client.sock.gettimeout()
        return code, text

    class Queueing(MailServer):
        async def handle_DATA(self, *_):
            return "250 Queued"

    monkeypatch.setattr(smtplib.SMTP, "getreply", noting)
    server = Queueing(project)
    if security == "tls":
        tls = server.options["tls_context"]
        server.options = {"hostname": "127.0.0.1", "port": server.port, "ssl_context": tls}
        server.configure(security="tls", username=None)
    with server:
        work(project, [claim(notify=TO)])
    assert patience.pop(b"Queued") == 30 and set(patience.values()) == {10}


def test_a_report_that_is_never_confirmed_goes_twice_and_holds_back_no_other(project, monkeypatch):
    getreply = smtplib.SMTP.getreply

    def timing_out(client):
        code, text = getreply(client)
        if text == b"Late":
            client.file = Mock(**{"readline.side_effect": TimeoutError("timed out")})
            return getreply(client)
        return code, text

    class Slow(MailServer):
        async def handle_DATA(self, *call):
            reply = await super().handle_DATA(*call)
            return "250 Late" if self.subjects[-1].endswith("slow") else reply

    monkeypatch.setattr(smtplib.SMTP, "getreply", timing_out)
    with Slow(project) as server:
        work(project, [claim(notify=TO, title="slow"), claim(notify=TO, title="next")])
        for _ in range(3):
            send_again(project)
    assert [subject.split()[-1] for subject in server.subjects] == ["slow", "next", "slow"]
    assert unreported(project) == 0


def test_no_further_report_is_begun_after_the_deadline(project):
    server = MailServer(project)
    work(project, [claim(notify=TO)] * 2)
    with server, project.project_folder.connect() as connection:
        send_reports(project.project_folder, Ledger(connection), utc_now(), deadline=-math.inf)
    assert (len(server.messages), unreported(project)) == (1, 1)


@pytest.mark.services
def test_a_host_that_is_no_name_fails_nothing(project, dds, monkeypatch):
    def encode_only(address, *_):
        address[0].encode("idna")
        pytest.fail("The name was taken for a valid one.")

    project.write("config/platform.yaml", {"mail": {"host": "smtp..invalid"}})
    monkeypatch.setattr("socket.create_connection", encode_only)
    work(project, [claim(notify=TO)])
    assert unreported(project) == 1 and "Cannot use the mail server" in dds("check").out


def test_a_login_by_oauth2_sends_the_token_that_the_provider_issued(project, serve, dds):  # noqa: F811
    class TokenServer(MailServer):
        async def auth_XOAUTH2(self, _, arguments):
            wanted = b"user=dds\1auth=Bearer issued-token\1\1"
            return AuthResult(success=base64.b64decode(arguments[1]) == wanted, handled=False)

    def issue(request):
        wanted = {"grant_type": "client_credentials", "client_secret": "right-secret"}
        if wanted.items() <= request.form.items():
            return {"access_token": "issued-token"}
        return Reply({"error_description": "The secret has expired."}, 401)

    login = {"token_url": serve(issue).url, "client_id": "platform"}
    with TokenServer(project) as server:
        server.configure(password=None, oauth2=login | {"client_secret": "old-secret"})
        work(project, [claim(notify=TO)])
        assert server.messages == [] and "The secret has expired" in dds("check").out
        server.configure(password=None, oauth2=login | {"client_secret": "right-secret"})
        send_again(project)
    assert len(server.messages) == 1
