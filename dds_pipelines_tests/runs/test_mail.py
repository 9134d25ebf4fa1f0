import email
import email.policy
import ssl
from uuid import uuid4

import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from dds_pipelines.core.clock import utc_now
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.mail import send_reports
from dds_pipelines.runs.worker import Worker
from dds_pipelines_tests.live import free_port
from dds_pipelines_tests.runs.test_worker import QUICK, claim, fail, succeed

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
    with Worker(project.home) as worker:
        return worker.finish(worker.claim(claims), how)


def send_again(project):
    with project.home.connect() as connection:
        send_reports(project.home, Ledger(connection), utc_now())


def test_a_run_gets_one_report_however_many_attempts_it_took(project):
    with MailServer(project) as server:
        work(project, [claim(notify=TO, retry=QUICK, title="Zähler\r\nBcc: x@example.org")], fail)
        send_again(project)
    [message] = server.messages
    assert message["Subject"] == "[dds] Failed: Zähler Bcc: x@example.org"
    assert (message["To"], message["Bcc"]) == (TO[0], None)
    assert "failed after 3 attempt(s)" in message.get_content()


def test_a_batch_gets_one_report_once_all_its_runs_have_ended(project):
    batch = uuid4()
    with MailServer(project) as server, Worker(project.home) as worker:
        runs = worker.claim([claim(notify=TO, batch=batch, trigger="backfill")] * 3)
        worker.finish(runs[:2], succeed)
        send_again(project)
        assert server.messages == []
        worker.finish(runs[2:], fail)
        send_again(project)
    assert server.subjects == ["[dds] Backfill of meters: 2 success, 1 failed"]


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
