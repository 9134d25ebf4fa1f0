from datetime import timedelta

import apprise
import pytest

from dds_pipelines.core.clock import utc_now
from dds_pipelines.health.alerts import send_alerts
from dds_pipelines.project import load_project
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.worker import Worker
from dds_pipelines_tests.health.test_rules import configure, work
from dds_pipelines_tests.runs.test_worker import claim, fail, succeed
from dds_pipelines_tests.sources.http.web_server import Reply, serve  # noqa: F401


@pytest.fixture
def hook(project, serve):  # noqa: F811
    """`hook.news()` is one round of alerts, and gives the texts that arrived."""

    def news(later=timedelta()):
        server.requests.clear()
        with project.project_folder.connect() as connection:
            send_alerts(load_project(project.project_folder), connection, utc_now() + later)
        return [line for sent in server.requests for line in sent.form["message"].splitlines()[:-1]]

    server = serve(lambda request: Reply(status=server.status))
    server.status, server.news = 200, news
    configure(project, "units")
    url = server.url.replace("http", "form") + "/secret-path"
    project.write("config/platform.yaml", {"alerts": {"desk": url}})
    return server


def test_a_failure_a_delay_and_a_recovery_are_told_once_each(project, hook):
    assert hook.news() == []
    work(project, "units", fail)
    assert hook.news() == ["The importer units has failed."]
    work(project, "units", fail)
    assert hook.news() == []
    work(project, "units", succeed)
    assert (hook.news(), hook.news()) == (["The importer units has recovered."], [])
    with project.project_folder.connect() as connection:
        Ledger(connection).claim([claim(flow="importer", job="units")], utc_now())
    late = timedelta(hours=2)
    assert (hook.news(late), hook.news(late)) == (["The importer units is overdue."], [])


def test_an_old_failure_does_not_hide_a_new_one(project, hook):
    for scope, how, told in (("a", fail, 1), ("b", succeed, 0), ("c", fail, 1)):
        with Worker(project.project_folder) as worker:
            worker.finish(worker.claim([claim(flow="importer", job="units", scope=scope)]), how)
        assert hook.news() == ["The importer units has failed."] * told


def test_a_refused_alert_is_sent_later_and_its_url_stays_secret(project, hook, dds, caplog):
    work(project, "units", fail)
    hook.status = 500
    hook.news()
    status = dds("status").out
    assert 'Alerts for "desk" will be sent later' in status
    assert "secret-path" not in status + caplog.text
    hook.status = 200
    assert hook.news() == ["The importer units has failed."]
    assert "Alerts" not in dds("status").out
    project.write("config/platform.yaml", {"alerts": {"desk": "chat.example.org/secret-path"}})
    checked = dds("check").out
    assert "alerts.desk: This is no URL that Apprise knows" in checked
    assert "secret-path" not in checked


def test_the_url_of_a_slack_webhook_is_taken_as_it_is(project, serve, monkeypatch):  # noqa: F811
    slack = serve(lambda request: Reply(b"ok"))
    monkeypatch.setattr("apprise.plugins.slack.NotifySlack.webhook_url", slack.url)
    configure(project, "units")
    url = "https://hooks.slack.com/services/T000/B000/secret"
    # So that nothing can go to Slack itself.
    assert apprise.Apprise.instantiate(url).webhook_url == slack.url
    project.write("config/platform.yaml", {"alerts": {"desk": url}})
    work(project, "units", fail)
    for _ in range(2):
        with project.project_folder.connect() as connection:
            send_alerts(load_project(project.project_folder), connection, utc_now())
    [sent] = slack.requests
    assert sent.path == "/T000/B000/secret"
    assert "The importer units has failed." in sent.body
