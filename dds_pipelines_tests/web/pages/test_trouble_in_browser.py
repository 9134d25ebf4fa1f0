"""People in Chromium, who meet trouble and mend it on the pages. Commands play the daemon."""

import re
import threading

import pytest
import uvicorn
from playwright.sync_api import expect

from dds_pipelines.runs.launches import store_pauses
from dds_pipelines_tests.live import eventually, free_port
from dds_pipelines_tests.web.browser import chromium, log_in
from dds_pipelines_tests.web.conftest import PASSWORD
from dds_pipelines_tests.web.plant import (
    ADMIN,
    AUTHOR,
    DAY,
    JOB,
    READINGS,
    carry_out,
    write_gateway,
    write_importer,
)

pytestmark = pytest.mark.services

ANN, JOANN = "ann@example.org", "joann@example.org"
COMMAND = re.compile(r"`|\bdds [a-z]+ | --[a-z]")


@pytest.fixture
def visit(web):
    """Logs a person in, in a window of their own."""

    def visit(email, *rights):
        web.add(email, *rights)
        page = browser.new_context(base_url=f"http://127.0.0.1:{port}").new_page()
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto("/dds/")
        log_in(page, email, PASSWORD)
        page.wait_for_url(lambda url: "login" not in url)
        return page

    server = uvicorn.Server(uvicorn.Config(web.app, port=(port := free_port()), log_config=None))
    (thread := threading.Thread(target=server.run)).start()
    try:
        eventually(lambda: server.started)
        with chromium() as browser:
            yield visit
    finally:
        server.should_exit = True
        thread.join()


def control(page, name):
    exact = isinstance(name, str)
    return page.get_by_role("button", name=name, exact=exact).or_(
        page.get_by_role("link", name=name, exact=exact)
    )


def press(page, name, twice=False):
    with page.expect_navigation():
        control(page, name).first.click(click_count=1 + twice, delay=20)


def fill(page, **values):
    for label, value in values.items():
        page.get_by_label(label, exact=True).fill(value)


def shows(page, *texts, at=None):
    """The page holds the texts, and names no command."""
    if at:
        page.goto(at)
    for text in texts:
        expect(page.locator("main")).to_contain_text(text)
    expect(page.locator("main")).not_to_contain_text(COMMAND)


def test_an_analyst_mends_her_work_and_a_successor_takes_it_over(visit, plant, web):
    plant.write("config/exports/daily.yaml", JOB.replace(AUTHOR, ANN))
    ann, admin = visit(ANN), visit(ADMIN, "admin")
    ann.goto("/dds/catalogue")
    fill(ann, Words="kW")
    press(ann, "Save as block")
    fill(ann, Name="power", Points="mill, mlil")
    press(ann, "Save block")
    shows(ann, 'Did you mean "mill"?')
    fill(ann, Points="")
    press(ann, "Save block", twice=True)
    shows(ann, "The block power is saved.", "1 series")

    def export():
        fill(ann, From=DAY["from"], To=DAY["to"])
        press(ann, "Start export", twice=True)
        return int(ann.url.rpartition("/")[2])

    ann.goto("/dds/jobs/daily")
    assert carry_out(plant, export()).state == "success"
    plant.write("readings.csv", "".join(READINGS.splitlines(keepends=True)[:5]))
    ann.goto("/dds/jobs/daily")
    carry_out(plant, export())
    shows(ann, "This revision is held back")
    press(ann, "Start export on the job's page")
    expect(ann.get_by_label("Replace")).to_be_checked()
    assert carry_out(plant, export()).state == "success"

    ann.goto("/dds/jobs/daily")
    waiting = export()
    plant.write("config/exports/daily.yaml", JOB.replace(AUTHOR, ANN).replace("daily", "dayly"))
    press(ann, "Cancel")
    shows(ann, f"Run {waiting}", "Cancelled")
    shows(ann, 'Did you mean "daily"?', at="/dds/")
    press(ann, "Go there")
    expect(ann.locator("tbody tr")).to_have_count(4)
    press(ann, "Edit")
    ann.get_by_label("Period").select_option("daily")
    press(ann, "Save job")

    admin.goto("/dds/jobs/secret")
    fill(admin, From=DAY["from"], To=DAY["to"])
    press(admin, "Start export")
    secret = carry_out(plant, waiting + 1)
    expect(control(admin, "Download")).to_be_visible()
    shows(ann, "This data is confidential", at=f"/dds/runs/{secret.id}")
    expect(control(ann, "Download")).to_have_count(0)
    shows(ann, "Not allowed", at=f"/dds/runs/{secret.id}/download")

    joann = visit(JOANN)
    shows(admin, "download refused", "period: dayly -> daily", at="/dds/audit?q=ann@")
    expect(admin.locator("main")).not_to_contain_text(JOANN)
    shows(admin, "daily", "power", at=f"/dds/user?email={ANN}")
    admin.get_by_label("New author").select_option(JOANN)
    press(admin, "Hand over and remove", twice=True)
    shows(admin, f"(2) now belong to {JOANN}")
    shows(joann, JOANN, "Start export", at="/dds/jobs/daily")


def test_an_admin_mends_a_delivery_a_closed_year_and_a_vanished_tenant(visit, project, dds, ledger):
    write_importer(project)
    write_gateway(project)
    project.write("var/inbox/shops/shops.csv", 'Id,Name\n1,"Bakery\n')
    assert dds("import", "run", "shops").code == 1
    assert dds("gateway", "run", "books").code == 0
    assert dds("gateway", "close", "books", "--year", 2023).code == 0
    project.write("books/Postings.csv", "Firm,Day,Amount\nb,2024-05-01,4.00\n")
    dds("gateway", "run", "books")
    store_pauses(ledger, [("importer", "shops", "inbox")])

    shows(visit(ANN), "The inbox is locked", "An admin can deal with this.")
    admin = visit(ADMIN, "admin")
    shows(admin, "a quote is never closed", "stopped in Dagster", at="/dds/importers/shops")
    press(admin, "Set shops.csv aside", twice=True)
    shows(admin, "The inbox is unlocked.")

    shows(admin, "The source no longer has the tenant <a>", at="/dds/gateways/books")
    press(admin, "Purge…")
    shows(admin, "has closed years: 2023")
    press(admin, "Reopen")
    press(admin, "Reopen", twice=True)
    press(admin, "Purge…")
    press(admin, "Remove 2 rows", twice=True)
    shows(admin, "Removed 2 rows of the tenant <a>")
    assert project.sql('SELECT _tenant FROM staging."Postings"') == [("b",)]
