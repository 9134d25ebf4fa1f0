"""People in Chromium, on a live platform."""

import re
import zipfile
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from dds_pipelines.core.clock import utc_now
from dds_pipelines_tests.conftest import SampleProject
from dds_pipelines_tests.live import command, eventually, live_platform
from dds_pipelines_tests.web.access.provider import CLIENT, SECRET, running_provider
from dds_pipelines_tests.web.browser import chromium, log_in
from dds_pipelines_tests.web.plant import AUTHOR, DAY, JOB, write_exports

pytestmark = pytest.mark.services

RUN_MILLISECONDS = 120_000
SLOW_SOURCE = """
    kind: sql
    url: ${DDS_DATABASE_URL}
    values:
      query: SELECT 1 AS id, now() AS at, 1 AS reading FROM pg_sleep(200)
      series_column: id
      time_column: at
      value_column: reading
    catalog: {query: "SELECT 1 AS series, 'far' AS point, 'load' AS variety"}
"""


@pytest.fixture(scope="module")
def provider():
    with running_provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def platform(server, tmp_path_factory, provider):
    project = SampleProject(tmp_path_factory.mktemp("project"), server.new_database("migrated"))
    write_exports(project)
    for name in ("daily", "secret"):
        path = project.root / f"config/exports/{name}.yaml"
        path.write_text(
            path.read_text().replace("start: 2024", "backfill_from: 2024-05-01\nstart: 2124")
        )
    project.write(
        "config/sources/slow.yaml", SLOW_SOURCE.replace("now()", "'2024-05-01 12:00Z'::timestamptz")
    )
    project.write("config/blocks/slow.yaml", {"source": "slow"})
    project.write("config/templates/slow.yaml", {"blocks": ["slow"]})
    project.write(
        "config/exports/slow.yaml", JOB.replace("works", "slow").replace("daily", "adhoc")
    )
    sso = {"issuer": provider.issuer, "client_id": CLIENT, "client_secret": SECRET}
    project.write("config/platform.yaml", {"single_sign_on": sso | {"groups": {"staff": {}}}})
    with live_platform(project.root) as platform:
        yield platform


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def new_page(browser, platform):
    """Opens a private window. Our pages may break no script and load nothing from outside."""
    windows, faults = [], []

    def open_page():
        windows.append(browser.new_context(base_url=platform.url))
        page = windows[-1].new_page()

        def note(fault):
            if "/dds/" in page.url:
                faults.append(fault)

        page.on("pageerror", note)
        page.on("console", lambda line: "Content Security Policy" in line.text and note(line.text))
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or note(sent.url))
        return page

    yield open_page
    for window in windows:
        window.close()
    assert faults == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).or_(
        page.get_by_role("link", name=name, exact=True)
    ).click()


def fill_range(page):
    page.get_by_label("From").fill(DAY["from"])
    page.get_by_label("To", exact=True).fill(DAY["to"])


def downloaded_rows(download):
    return zipfile.ZipFile(download.value.path()).read("data.csv").decode().splitlines()


def as_author(new_page, provider, url):
    provider.user = {"sub": "1", "email": AUTHOR, "groups": ["staff"]}
    page = new_page()
    page.goto(url)
    press(page, "Continue with single sign-on")
    return page


def test_a_new_user_gets_from_the_login_to_the_downloaded_zip(platform, new_page):
    admin = new_page()
    admin.goto("/dds/users")
    log_in(admin, **platform.login)
    admin.get_by_label("Mail address").fill("newcomer@example.org")
    press(admin, "Add user")
    login = ("newcomer@example.org", admin.locator(".secret").inner_text())

    page = new_page()
    page.goto("/dds/")
    log_in(page, *login)
    press(page, "Catalogue")
    page.get_by_label("Source").select_option("meters")
    page.get_by_label("Region").select_option("north")
    press(page, "Search")
    expect(page.locator("tbody tr")).to_have_count(1)
    press(page, "Save as block")
    page.get_by_label("Name").fill("northern")
    press(page, "Save block")
    press(page, "Use in a new template")
    page.get_by_label("Name").fill("rivers")
    press(page, "Save template")

    press(page, "Use in a new job")
    page.get_by_label("Name").fill("levels")
    page.get_by_label("Target").select_option("files")
    page.get_by_label("Period").select_option("adhoc")
    page.get_by_label("Time zone").fill("Mars/Olympus")
    press(page, "Save job")
    expect(page.locator("#timezone-problem")).to_contain_text("not a time zone")
    page.get_by_label("Time zone").fill("UTC")
    press(page, "Save job")

    press(page, "Preview")
    fill_range(page)
    press(page, "Show")
    expect(page.locator("svg path")).to_be_visible()
    expect(page.locator("tbody tr")).to_have_count(24)
    with page.expect_download() as preview:
        press(page, "Download ZIP")

    press(page, "levels")
    press(page, "Activate")
    fill_range(page)
    press(page, "Start export")
    expect(page.get_by_role("status")).to_have_text("Success", timeout=RUN_MILLISECONDS)
    expect(page.locator(".log time").first).to_be_visible()
    with page.expect_download() as download:
        press(page, "Download")
    rows = downloaded_rows(download)
    assert len(rows) == 25 and rows[4] == "river,level,2024-05-01T03:00:00+00:00,3.50"
    assert downloaded_rows(preview) == rows

    from_mail = new_page()
    from_mail.goto(f"{page.url}/download")
    with from_mail.expect_download() as download:
        log_in(from_mail, *login)
    assert downloaded_rows(download) == rows


def test_the_cancel_button_stops_a_long_query(platform, new_page, provider):
    page = as_author(new_page, provider, "/dds/jobs/slow")
    fill_range(page)
    press(page, "Start export")
    expect(page.get_by_role("status")).to_have_text("Running", timeout=RUN_MILLISECONDS)
    press(page, "Cancel")
    expect(page.get_by_role("status")).to_have_text("Cancelled", timeout=30_000)


def test_an_author_launches_from_dagsters_ui_and_finds_the_way_back(platform, new_page, provider):
    # The latest window needs values, since an empty one fails.
    hour = utc_now().replace(minute=0, second=0, microsecond=0)
    with (platform.root / "readings.csv").open("a") as file:
        file.writelines(f"{hour + timedelta(hours=n):%FT%TZ},1.50,2,3\n" for n in range(-48, 1))
    page = as_author(new_page, provider, "/dds/jobs/secret")
    press(page, "In Dagster ↗")
    materialize = page.get_by_role("button", name="Materialize").first
    expect(materialize).to_be_disabled(timeout=60_000)

    page.goto("/assets/exports/daily")
    materialize.click()
    page.get_by_role("button", name="Latest").click()
    page.get_by_role("button", name=re.compile("Launch")).click()
    expect(page.get_by_text(re.compile("Launched run|Created backfill"))).to_be_visible(
        timeout=30_000
    )

    page.goto("/locations/dds_pipelines/jobs/export_secret__adhoc/playground")
    page.wait_for_url(lambda url: "playground" not in url, timeout=30_000)

    page.goto("/locations/dds_pipelines/jobs/export_daily__adhoc/playground")
    expect(page.get_by_role("button", name="Launch Run")).to_be_visible(timeout=30_000)
    config = "ops: {export_daily__range: {config: {start: '2024-05-01', end: '2024-05-03'}}}"
    editor = page.locator(".CodeMirror:has(.CodeMirror-linenumbers)")
    editor.evaluate("(editor, text) => editor.CodeMirror.setValue(text)", config)
    expect(page.get_by_text("No missing config")).to_be_visible(timeout=30_000)
    page.get_by_role("button", name="Launch Run").click()
    # These lines arrive over the websocket.
    expect(
        page.get_by_text("RUN_ENQUEUED").or_(page.get_by_text("STEP_START")).first
    ).to_be_visible(timeout=RUN_MILLISECONDS)
    eventually(
        lambda: command(platform.root, "export", "runs", "daily").stdout.count("success") == 2
    )
    press(page, "← dds")
    press(page, "daily")
    expect(page.locator("tbody tr")).to_contain_text([AUTHOR, AUTHOR])


def test_the_focus_outlasts_an_update_and_an_ended_session_is_noticed(platform, new_page, provider):
    page = as_author(new_page, provider, "/dds/jobs/daily")
    link = page.get_by_role("link", name="All runs")
    link.focus()
    page.evaluate("document.getElementById('live').classList.add('outdated')")
    expect(page.locator(".outdated")).to_have_count(0, timeout=30_000)
    expect(link).to_be_focused()

    dagster = page.context.new_page()
    dagster.goto("/runs")
    page.context.clear_cookies()
    expect(page.get_by_text("Your session has ended")).to_be_visible(timeout=30_000)
    dagster.wait_for_url("**/dds/login?next=*", timeout=60_000)
