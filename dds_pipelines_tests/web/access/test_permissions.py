"""Every role against every action on every route of ours. Dagster's are in test_dagster.py."""

import shutil
from dataclasses import dataclass, field

import pytest

from dds_pipelines.config.folder import hash_files
from dds_pipelines.web.app import ROUTES
from dds_pipelines_tests.web.conftest import PASSWORD, form_on
from dds_pipelines_tests.web.plant import (
    ADMIN,
    AUTHOR,
    DAY,
    ROOT,
    STRANGER,
    carry_out,
    request_run,
    write_gateway,
    write_importer,
)

ROLES = {STRANGER: "user", AUTHOR: "user", ADMIN: "admin", ROOT: "system-admin"}
SYSTEM_ADMINS = {ROOT}
ADMINS = {ADMIN, ROOT}
OWNERS = {AUTHOR, *ADMINS}
LOGINS = {STRANGER, *OWNERS}
ANYONE = {None, *LOGINS}
OTHER = "other@example.org"
# The runs that the test sets up.
DONE, FAILED, PENDING, OF_GATEWAY, OF_IMPORTER = range(1, 6)
RIGHTS = {"role": "user", "clearance": "public"}
USUAL = "user, internal, download"
JOB = {"template": "works", "target": "files", "period": "daily", "timezone": "UTC"}
JOB |= {"start": "2024-05-02T06:00", "name": "new"}
TABLES = ("runs", "accounts", "tokens")


@dataclass
class Action:
    request: str
    allowed: set
    sent: dict = field(default_factory=dict)
    # The file whose version an edit must name.
    file: str = ""
    # For an action that gets past the permissions and then has nothing to act on.
    status: int | None = None

    def send(self, client, root, **options):
        method, url = self.request.split()
        sent = self.sent | (
            {"version": hash_files(root / "config" / self.file)} if self.file else {}
        )
        way = "params" if method == "GET" else "json" if "/api/" in url else "data"
        return client.request(method, url, **{way: sent}, **options)


ACTIONS = [
    Action("GET /system/health", ANYONE, status=503),
    Action("GET /system/metrics", ANYONE),
    Action("GET /shops/status", ANYONE),
    Action("GET /dds/login", ANYONE),
    Action("POST /dds/login", ANYONE, {"email": OTHER, "password": "wrong"}, status=401),
    Action("GET /dds/login/sso", ANYONE, status=404),
    Action("GET /dds/login/callback", ANYONE, status=404),
    Action("POST /dds/logout", LOGINS),
    Action("GET /dds/account", LOGINS),
    Action(
        "POST /dds/account/password", LOGINS, dict.fromkeys(("current", "new", "again"), PASSWORD)
    ),
    Action("POST /dds/account/tokens", LOGINS),
    Action("POST /dds/account/tokens/999/revoke", LOGINS, status=400),
    Action("GET /dds/users", ADMINS),
    Action("POST /dds/users", ADMINS, RIGHTS | {"email": "new@example.org"}),
    Action("POST /dds/users", SYSTEM_ADMINS, RIGHTS | {"email": "a@b.c", "role": "system-admin"}),
    Action("GET /dds/user", ADMINS, {"email": OTHER}),
    Action("POST /dds/user/rights", ADMINS, RIGHTS | {"email": OTHER, "rights_shown": USUAL}),
    Action("POST /dds/user/password", ADMINS, {"email": OTHER}),
    Action("POST /dds/user/revoke", ADMINS, {"email": OTHER}),
    Action("POST /dds/user/remove", ADMINS, {"email": OTHER}),
    Action("POST /dds/user/successor", ADMINS, {"email": OTHER}, status=404),
    Action("GET /dds/audit", ADMINS),
    Action("GET /dds/check", ADMINS),
    Action("GET /dds/login/done", LOGINS),
    Action("GET /", LOGINS),
    Action("GET /dds/", LOGINS),
    Action("GET /dds/runs", LOGINS),
    Action(f"GET /dds/runs/{DONE}", LOGINS),
    Action(f"GET /dds/runs/{OF_GATEWAY}", LOGINS),
    Action(f"GET /dds/runs/{DONE}/download", LOGINS),
    Action(f"POST /dds/runs/{PENDING}/cancel", OWNERS),
    Action(f"POST /dds/runs/{OF_GATEWAY}/cancel", ADMINS),
    Action(f"POST /dds/runs/{FAILED}/again", OWNERS),
    Action(f"POST /dds/runs/{FAILED}/acknowledge", OWNERS),
    Action(f"POST /dds/runs/{OF_IMPORTER}/acknowledge", ADMINS),
    Action("GET /dds/jobs", LOGINS),
    Action("GET /dds/new/job", LOGINS),
    Action("POST /dds/new/job", LOGINS, JOB),
    Action("POST /dds/new/job", SYSTEM_ADMINS, JOB | {"health_check": "on"}),
    Action("GET /dds/jobs/daily", LOGINS),
    Action("GET /dds/jobs/daily/edit", OWNERS),
    Action("POST /dds/jobs/daily/edit", OWNERS, {"notes": "x"}, "exports/daily.yaml"),
    Action("POST /dds/jobs/daily/edit", ADMINS, {"author": OTHER}, "exports/daily.yaml"),
    Action(
        "POST /dds/jobs/daily/edit", SYSTEM_ADMINS, {"health_check": "on"}, "exports/daily.yaml"
    ),
    Action("POST /dds/jobs/daily/run", OWNERS, DAY),
    Action("POST /dds/jobs/daily/activate", OWNERS),
    Action("POST /dds/jobs/daily/deactivate", OWNERS),
    Action("POST /dds/jobs/daily/delete", OWNERS),
    Action("GET /dds/jobs/daily/preview", LOGINS, DAY),
    Action("GET /dds/jobs/daily/preview/download", LOGINS, DAY),
    Action("GET /dds/jobs/secret/preview", ADMINS, DAY),
    Action("GET /dds/catalogue", LOGINS),
    Action("GET /dds/new/block", LOGINS),
    Action("POST /dds/new/block", LOGINS, {"name": "new", "source": "meters", "points": "mill"}),
    Action("GET /dds/blocks/works", LOGINS),
    Action("GET /dds/blocks/works/edit", OWNERS),
    Action("POST /dds/blocks/works/edit", OWNERS, {"points": "mill"}, "blocks/works.yaml"),
    Action("POST /dds/blocks/spare/delete", OWNERS),
    Action("GET /dds/templates", LOGINS),
    Action("GET /dds/new/template", LOGINS),
    Action("POST /dds/new/template", LOGINS, {"name": "new", "blocks": "works"}),
    Action("GET /dds/templates/works", LOGINS),
    Action("GET /dds/templates/works/edit", OWNERS),
    Action("POST /dds/templates/spare/edit", OWNERS, {"blocks": "spare"}, "templates/spare.yaml"),
    Action("POST /dds/templates/spare/delete", OWNERS),
    Action("GET /dds/gateways/books", ADMINS),
    Action("POST /dds/gateways/books/refresh", ADMINS),
    Action("POST /dds/gateways/books/verify", ADMINS),
    Action("GET /dds/gateways/books/purge", ADMINS, status=400),
    Action("POST /dds/gateways/books/purge", ADMINS, status=400),
    Action("GET /dds/gateways/books/reopen", ADMINS, status=400),
    Action("POST /dds/gateways/books/reopen", ADMINS, {"tenant": "b", "year": "2024"}, status=400),
    Action(f"GET /dds/runs/{OF_GATEWAY}/report", ADMINS, status=404),
    Action("GET /dds/importers/shops", ADMINS),
    Action("POST /dds/importers/shops/unlock", ADMINS),
    Action("GET /dds/importers/shops/deliveries/1", ADMINS, status=404),
    Action("GET /dds/importers/shops/stopped", ADMINS, status=404),
    Action("GET /dds/importers/shops/history", ADMINS),
    Action("POST /dds/importers/shops/undo", ADMINS, status=400),
    Action("GET /dds/api/runs", LOGINS),
    Action(f"GET /dds/api/runs/{DONE}", LOGINS),
    Action(f"POST /dds/api/runs/{PENDING}/cancel", OWNERS),
    Action(f"POST /dds/api/runs/{OF_GATEWAY}/cancel", ADMINS),
    Action("POST /dds/api/exports/daily/runs", OWNERS),
    Action("POST /dds/api/exports/daily/backfills", OWNERS, DAY),
    Action("POST /dds/api/gateways/books/runs", ADMINS),
]


class Stage:
    """A project with all that the actions act on, put back after each of them."""

    def __init__(self, web, project, tmp_path):
        self.web, self.project, self.original = web, project, tmp_path / "original"
        self.db = web.connection
        web.add(OTHER)
        self.browsers = {who: web.user(who, role) for who, role in ROLES.items()}
        self.scripts = {who: web.script(who) for who in ROLES}
        self.browsers[None], self.scripts[None] = web.anonymous(), web.with_token("dds_unknown")
        self._add_runs()
        shutil.copytree(project.root / "config", self.original)
        for table in (*TABLES, "sessions"):
            self.db.execute(f"CREATE TABLE kept_{table} AS TABLE dds.{table}")
        self.cookies = {who: dict(browser.cookies) for who, browser in self.browsers.items()}
        self.at_first = self.state()

    def _add_runs(self):
        admin = self.browsers[ADMIN]
        carry_out(self.project, request_run(admin))
        for day in (2, 3):
            request_run(admin, **{"from": f"2024-05-0{day}", "to": "2024-05-04"})
        admin.post("/dds/api/gateways/books/runs")
        request_run(admin)
        self.db.execute(
            f"UPDATE dds.runs SET flow = 'importer', job = 'shops' WHERE id = {OF_IMPORTER}"
        )
        failing = f"state = 'failed', finished_at = now() WHERE id IN ({FAILED}, {OF_IMPORTER})"
        self.db.execute(f"UPDATE dds.runs SET {failing}")

    def state(self):
        files = {path: path.read_bytes() for path in self.project.root.glob("config/**/*.*")}
        self.db.execute("UPDATE dds.tokens SET last_used_at = NULL")
        return files, [sorted(self.db.execute(f"SELECT t::text FROM dds.{t} t")) for t in TABLES]

    def restore(self):
        if self.state()[0] != self.at_first[0]:
            shutil.rmtree(self.project.root / "config")
            shutil.copytree(self.original, self.project.root / "config")
        with self.db.transaction():
            self.db.execute("SET LOCAL session_replication_role = replica")
            self.db.execute("DELETE FROM dds.login_attempts")
            for table in (*TABLES, "sessions"):
                self.db.execute(f"DELETE FROM dds.{table}")
                self.db.execute(
                    f"INSERT INTO dds.{table} OVERRIDING SYSTEM VALUE TABLE kept_{table}"
                )
        for who, browser in self.browsers.items():
            browser.cookies = self.cookies[who]

    def fault_of(self, action, client, is_allowed, **options):
        answer = action.send(client, self.project.root, **options)
        to_login = answer.headers.get("location", "").startswith("/dds/login?next=")
        if is_allowed:
            is_right = answer.status_code in ([action.status] if action.status else (200, 202, 303))
            is_right = is_right and not to_login
        else:
            is_right = answer.status_code in (401, 403) or to_login
        may_change = is_allowed and action.request.startswith("POST")
        changed = not may_change and self.state() != self.at_first
        if may_change or changed:
            self.restore()
        return None if is_right and not changed else f"{answer.status_code}, changed: {changed}"


@pytest.fixture
def stage(web, plant, tmp_path):
    write_importer(plant)
    write_gateway(plant)
    plant.write(
        "config/blocks/spare.yaml", {"author": AUTHOR, "source": "meters", "points": "mill"}
    )
    plant.write("config/templates/spare.yaml", {"author": AUTHOR, "blocks": ["works"]})
    return Stage(web, plant, tmp_path)


def test_the_actions_cover_every_route():
    tried = [action.request.split() for action in ACTIONS]
    untried = [
        (method, route.path)
        for routes in ROUTES
        for route in (*routes.public, *routes.private)
        for method in route.methods - {"HEAD"}
        if not any(m == method and route.path_regex.match(url) for m, url in tried)
    ]
    assert untried == []


@pytest.mark.services
def test_in_a_browser_each_role_may_do_exactly_its_own(stage):
    faults = {
        (action.request, who): fault
        for action in ACTIONS
        for who, browser in stage.browsers.items()
        if (fault := stage.fault_of(action, browser, who in action.allowed))
    }
    assert faults == {}


@pytest.mark.services
def test_a_token_has_its_accounts_rights_but_sends_no_form(stage):
    def is_allowed(action, who):
        if who is None and "/metrics" in action.request:
            return False  # It tells a scraper that its token is wrong.
        is_form = action.request.startswith("POST") and "/api/" not in action.request
        return action.allowed == ANYONE or (who in action.allowed and not is_form)

    faults = {
        (action.request, who): fault
        for action in ACTIONS
        for who, script in stage.scripts.items()
        if (fault := stage.fault_of(action, script, is_allowed(action, who)))
    }
    assert faults == {}


def test_nothing_is_changed_from_another_site(stage):
    marks = [
        {"Origin": "http://testserver:81"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ]
    statuses = {
        action.send(stage.browsers[ROOT], stage.project.root, headers=mark).status_code
        for action in ACTIONS
        for mark in marks
        if action.request.startswith("POST")
    }
    assert statuses == {403} and stage.state() == stage.at_first


def test_behind_a_proxy_the_base_url_is_our_own_origin(web, project):
    browser, origin = web.user(AUTHOR), {"Origin": "https://dds.example.org"}
    assert browser.post("/dds/account/tokens", headers=origin).status_code == 403
    project.write("config/platform.yaml", {"base_url": "https://dds.example.org/"})
    assert browser.post("/dds/account/tokens", headers=origin).status_code == 303


@pytest.mark.services
def test_every_change_is_in_the_audit_trail(stage):
    unrecorded = []
    for action in ACTIONS:
        if action.request.startswith("POST") and not action.status:
            before = len(stage.web.audit())
            stage.fault_of(action, stage.browsers[ROOT], True)
            if [entry[0] for entry in stage.web.audit()[before:]] != [ROOT]:
                unrecorded.append(action.request)
    assert unrecorded == ["POST /dds/logout"]


def test_an_old_rights_form_does_not_undo_another_admins_change(web):
    web.add(OTHER, "user", "confidential")
    slow, quick = web.user(ADMIN, "admin"), web.user(ROOT, "system-admin")
    old_form = form_on(slow.get("/dds/user", params={"email": OTHER}))
    assert (
        quick.post("/dds/user/rights", data=old_form | {"clearance": "public"}).status_code == 303
    )

    refusal = slow.post("/dds/user/rights", data=old_form | {"may_download": ""})
    assert refusal.status_code == 409 and web.rights(OTHER) == "user, public, download"
    slow.post("/dds/user/rights", data=form_on(refusal) | {"may_download": ""})
    assert web.rights(OTHER) == "user, public, no download"
