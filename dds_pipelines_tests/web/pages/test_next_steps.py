"""Each problem comes with a step that its reader can take on a page."""

import ast
import re
from html import unescape

import pytest

from dds_pipelines.core.clock import utc_now
from dds_pipelines.health.rules import assess
from dds_pipelines.project import load_project
from dds_pipelines.runs.launches import store_pauses
from dds_pipelines.web.access.model import Account, Rights, Role
from dds_pipelines.web.toolkit import routing
from dds_pipelines.web.toolkit.next_steps import STEPS, on_pages
from dds_pipelines_tests.conftest import REPOSITORY
from dds_pipelines_tests.live import eventually
from dds_pipelines_tests.web.conftest import problems_on, submit
from dds_pipelines_tests.web.plant import (
    ADMIN,
    AUTHOR,
    JOB,
    ROOT,
    STRANGER,
    carry_out,
    request_run,
    write_gateway,
    write_importer,
)

# Their messages only answer a command that has no page.
NOT_FOR_PAGES = (
    *("cli/", "server/", "config/project_folder.py", "defs/dbt.py", "web/toolkit/next_steps.py"),
    *("operations/backup.py", "operations/dagster_home.py", "operations/readers.py"),
    *("exports/draft/", "gateways/sources/sql/draft.py"),
    *("importers/adoption/", "importers/config/drafting.py", "importers/config/profiling.py"),
)
SQL_SOURCE = """
    kind: sql
    url: ${DDS_DATABASE_URL}
    values: {table: readings, series_column: id, time_column: at, value_column: reading}
    catalog: {query: "SELECT id AS series, point, 'load' AS variety, unit FROM points",
              variety_fields: [unit]}
"""


def text_of(page):
    return " ".join(unescape(re.sub(r"<[^>]*>", "", page.text)).split())


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            "Read it with `dds runs show 3`.",
            'Read it on <a href="/dds/runs/3">the page of run 3</a>.',
        ),
        ("Run `dds check`.", "Use the Check page (admins only)."),
        ("Turn `draft` off, or set `id`.", "Turn <b>Draft</b> off, or set <code>id</code>."),
        (
            "Load it with `--force`, or take it over with `dds import adopt a b`.",
            "Load it with <b>Reload everything</b>, or take it over with the help of whoever "
            "operates the server.",
        ),
        (
            "See `dds export catalog --source 'a'\"'\"'s b'`.",
            'See <a href="/dds/catalogue?source=a%27s+b">the catalogue</a>.',
        ),
        (
            "`dds export run a --from 2024-05-01T00:00+02:00 --replace`",
            '<a href="/dds/jobs/a?from=2024-05-01T00%3A00%2B02%3A00&amp;replace=on">'
            "Start export on the job&#39;s page</a>",
        ),
        ("<b> `<i>` `` `", "&lt;b&gt; <code>&lt;i&gt;</code> <code></code> `"),
    ],
)
def test_a_command_becomes_a_link_that_its_reader_may_follow(message, shown):
    assert on_pages(message, Account(AUTHOR, Rights.of(Role.USER))) == shown


def messages_in(path):
    """A module's texts, apart from its documentation. A field becomes its command, or else x."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    commands = {
        ast.unparse(node.targets[0]): node.value
        for node in nodes
        if isinstance(node, ast.Assign) and re.match(r"f?.dds ", ast.unparse(node.value))
    }

    def text(node):
        if isinstance(node, ast.JoinedStr):
            return "".join(map(text, node.values))
        if isinstance(node, ast.FormattedValue):
            return text(commands[name]) if (name := ast.unparse(node.value)) in commands else "x"
        return str(node.value)

    parts = {n.value for n in nodes if isinstance(n, ast.Expr)}
    parts |= {n.value for n in nodes if isinstance(n, ast.keyword) and n.arg == "description"}
    parts |= {part for n in nodes if isinstance(n, ast.JoinedStr) for part in n.values}
    texts = (
        text(n) for n in nodes if isinstance(n, ast.JoinedStr | ast.Constant) and n not in parts
    )
    # A command that stands alone is put in backticks by another message.
    return [f"`{one}`" if re.match(r"dds \w+ \w", one) else one for one in texts]


@pytest.mark.services
def test_no_message_sends_the_reader_of_a_page_to_the_command_line():
    package = REPOSITORY / "dds_pipelines"
    assert all(any(package.glob(f"{name}*")) for name in NOT_FOR_PAGES)
    shown = {
        message: on_pages(message, None)
        for path in package.rglob("*.py")
        if not path.relative_to(package).as_posix().startswith(NOT_FOR_PAGES)
        for message in messages_in(path)
        if re.search(r"`dds |[ `]--[a-z]", message)
    }
    assert len(shown) > 40
    assert [one for one in shown if re.search(r"\bdds [a-z]|--[a-z]", shown[one])] == []


def test_each_step_names_a_command_and_options_that_exist(dds):
    for command, step in STEPS.items():
        words = command.split()
        usage = dds(*(word for word in words if not word.startswith("--")), "--help")
        options = [f"--{option}" for option in (*step.fields, *step.implied)]
        assert usage.code == 0 and all(word in usage.out for word in (*words, *options)), command


def test_a_broken_file_leads_to_its_form_or_to_the_operator(web, plant):
    author = web.user(AUTHOR)
    plant.write("config/templates/works.yaml", {"author": AUTHOR, "blocks": ["wroks"]})
    assert 'href="/dds/templates/works">Go there' in author.get("/dds/").text
    plant.write("config/templates/works.yaml", "blocks: [works")
    assert "operates the server has to correct the file" in text_of(author.get("/dds/"))
    assert "tell an admin" in text_of(author.get("/dds/templates/works"))


def test_a_failure_tells_each_reader_what_they_may_know_and_do(web, plant):
    author, stranger, root = web.user(AUTHOR), web.user(STRANGER), web.user(ROOT, "system-admin")
    with (plant.root / "readings.csv").open("a") as file:
        file.write("not-a-time,1,2,3\n")
    carry_out(plant, request_run(author))
    for url in ("/dds/", "/dds/jobs/daily", "/dds/runs/1"):
        mine, other, all_of_it = (text_of(one.get(url)) for one in (author, stranger, root))
        assert "not-a-time" in all_of_it and "not-a-time" not in mine + other
        assert "has to be corrected" in mine and "Run again" in mine and "Run again" not in other
        assert "dds runs" not in mine + other + all_of_it


def test_the_check_quotes_data_only_to_those_who_are_cleared_for_the_source(web, plant):
    plant.write("readings.csv", "time,river,mill,vault\nnot-a-time,1,2,3\n")
    for email, clearance in ((ADMIN, "confidential"), (STRANGER, "internal")):
        admin = web.user(email, "admin", clearance)
        while "Checking." in (text := admin.get("/dds/check").text):
            pass
        assert "meters.yaml" in text and ("not-a-time" in text) == (email == ADMIN)


def test_a_broken_job_keeps_its_runs_and_its_author(web, plant):
    author = web.user(AUTHOR)
    carry_out(plant, request_run(author))
    waiting = request_run(author)
    (plant.root / "config/exports/daily.yaml").unlink()
    plant.write("config/exports/renamed.yaml", JOB + "    id: daily\n    notes: [\n")
    row = author.get("/dds/?q=renamed")
    assert "never run" not in row.text and f"/dds/runs/{waiting}" in row.text
    assert "/dds/runs/1/download" in author.get("/dds/jobs/renamed").text
    assert web.user(STRANGER).post(f"/dds/runs/{waiting}/cancel").status_code == 403
    author.post(f"/dds/runs/{waiting}/cancel")
    assert "Cancelled" in author.get(f"/dds/runs/{waiting}").text


def test_what_is_stopped_in_dagster_shows_where_it_matters(web, plant, ledger):
    write_importer(plant)
    write_gateway(plant)
    stopped = [("", "", "dds_dispatch"), ("export", "daily", "schedule")]
    store_pauses(ledger, [*stopped, ("importer", "shops", "inbox"), ("gateway", "books", "night")])
    admin = web.user(ADMIN, "admin")
    for url in ("", "jobs/daily", "importers/shops", "gateways/books"):
        text = text_of(admin.get(f"/dds/{url}"))
        assert "Paused" in text and "dds_dispatch is stopped" in text and "daemon" not in text
    assert "Next run" not in admin.get("/dds/jobs/daily").text
    assert "06:00:00 UTC" in admin.get("/dds/jobs/secret").text.partition("Next run")[2]


def test_a_removed_users_work_is_listed_and_handed_over(web, plant, dds):
    admin, heir = web.user(ADMIN, "admin"), web.user(STRANGER)
    web.add(AUTHOR)
    assert "/dds/jobs/daily" in admin.get("/dds/user", params={"email": AUTHOR}).text
    assert "job daily" in dds("user", "remove", AUTHOR).out
    assert f"Its author, {AUTHOR}, has been removed" in text_of(admin.get("/dds/"))
    assert "Choose a new author" in admin.get("/dds/users").text
    handing = {"email": AUTHOR, "successor": "nobody@example.org"}
    assert admin.post("/dds/user/successor", data=handing).status_code == 400
    admin.post("/dds/user/successor", data=handing | {"successor": STRANGER})
    assert carry_out(plant, request_run(heir)).state == "success"
    assert heir.get("/dds/blocks/works/edit").status_code == 200

    admin.post("/dds/user/remove", data={"email": STRANGER, "successor": "none"})
    [daily] = (j for j in assess(load_project(plant.project_folder), utc_now()).jobs if j.latest)
    assert daily.author is None and not daily.concerns
    assert "# Agreed with billing." in (plant.root / "config/exports/daily.yaml").read_text()


def test_a_backfill_starts_only_what_is_missing(web, plant, ledger):
    author = web.user(AUTHOR)
    carry_out(plant, request_run(author))
    form = {"from": "2024-05-01T00:00", "to": "2024-05-04T00:00", "backfill": "missing"}
    author.post("/dds/jobs/daily/run", data=form)
    assert [run.range_start.day for run in ledger.unfinished("export", "daily")] == [2, 3]
    too_early = author.post("/dds/jobs/daily/run", data=form | {"from": "2024-01-01T00:00"})
    assert "Set its Backfills go back to" in text_of(too_early)


def test_a_block_holds_what_its_author_may_see_and_refuses_mistakes(web, plant):
    author, admin = web.user(AUTHOR), web.user(ADMIN, "admin")
    form = author.get("/dds/catalogue?text=kW&save=").headers["location"]
    labels = "mill/power = A\nriver/level = A"
    wrong = submit(author, form, name="b", text="", points="mill, river, vault", labels=labels)
    assert problems_on(wrong).keys() == {"points", "labels"}
    assert "author" in problems_on(submit(admin, form, name="b", author="nobody@example.org"))
    assert "max_confidentiality" in problems_on(submit(admin, form, name="b", author=AUTHOR))
    assert submit(author, form, name="power").status_code == 303
    held = admin.get("/dds/blocks/power").text
    assert "mill" in held and "vault" not in held

    plant.write("config/templates/broken.yaml", "blocks: [power\n")
    assert "broken" in author.post("/dds/blocks/power/delete").text
    assert (plant.root / "config/blocks/power.yaml").exists()


@pytest.mark.services
def test_a_locked_source_holds_up_no_page(web, plant, monkeypatch):
    monkeypatch.setattr(routing, "_CATALOG_SECONDS", 1)
    plant.write("config/sources/sql.yaml", SQL_SOURCE)
    plant.write("config/blocks/sql.yaml", {"source": "sql", "where": {"unit": "kWh"}})
    admin = web.user(ADMIN, "admin")
    web.connection.execute("CREATE TABLE points AS SELECT 1 id, 'far' point, 'kWh'::char(8) unit")
    with web.connection.transaction():
        web.connection.execute("LOCK points")
        catalogue = admin.get("/dds/catalogue").text
        assert "a table is locked" in catalogue and "river" in catalogue
        assert "a table is locked" in admin.get("/dds/blocks/sql").text
    assert "<td>far</td>" in admin.get("/dds/blocks/sql").text


@pytest.mark.services
def test_a_catalogue_that_is_always_slow_fails_only_the_first_request(web, plant, monkeypatch):
    monkeypatch.setattr(routing, "_CATALOG_SECONDS", 0.1)
    web.connection.execute("CREATE VIEW points AS SELECT 1 id, 'far' point, pg_sleep(1)::text unit")
    plant.write("config/sources/sql.yaml", SQL_SOURCE)
    admin = web.user(ADMIN, "admin")

    def is_listed():
        return "<td>far</td>" in admin.get("/dds/catalogue?source=sql").text

    assert not is_listed() and eventually(is_listed, seconds=20)
    assert all(is_listed() for _ in range(4))


def test_the_audit_trail_has_values_and_refusals_and_tells_addresses_apart(web, plant):
    admin, ann = web.user(ADMIN, "admin"), web.user("ann@example.org")
    web.user("joann@example.org")
    submit(admin, "/dds/jobs/daily/edit", period="weekly")
    submit(admin, "/dds/blocks/vault/edit", labels="vault/power = Gold")
    carry_out(plant, request_run(admin, "secret"))
    link = "/dds/runs/1/download"
    assert link in admin.get("/dds/runs").text and link not in ann.get("/dds/runs").text
    assert ann.get(link).status_code == 403
    trail = text_of(admin.get("/dds/audit"))
    assert "period: daily -> weekly" in trail and "labels: (confidential)" in trail
    for search in ("ann@", "ANN@example.org"):
        found = text_of(admin.get("/dds/audit", params={"q": search}))
        assert "download refused" in found and "joann" not in found


def test_a_vanished_tenant_is_purged_from_the_link_in_the_warning(web, project, dds):
    write_gateway(project)
    dds("gateway", "run", "books")
    project.write("books/Postings.csv", "Firm,Day,Amount\nb,2024-05-01,4.00\n")
    dds("gateway", "run", "books")
    admin = web.user(ADMIN, "admin")
    url = re.search(r'href="([^"]*/purge[^"]*)"', admin.get("/dds/runs/2").text)[1]
    assert "Remove 2 rows" in admin.get(url).text
    assert "Removed 2 rows of the tenant <a>" in text_of(admin.post(url, follow_redirects=True))
    assert "&lt;a&gt;</th>" not in admin.get("/dds/gateways/books").text
