import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.cli.users import first_login
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.runs.clearance import clearance_of
from dds_pipelines.web.access.gate import local_path
from dds_pipelines_tests.web.conftest import PASSWORD, secret_after

CLERK, ADMIN = "clerk@example.org", "admin@example.org"


def log_in(browser, email=CLERK, password=PASSWORD, **more):
    return browser.post("/dds/login", data={"email": email, "password": password} | more)


def is_logged_in(browser):
    return browser.get("/dds/account").status_code == 200


def test_the_first_start_gives_a_random_password_once(project, web, dds):
    login = first_login(project.project_folder)
    assert log_in(web.anonymous(), **login).status_code == 303
    assert web.rights(login["email"]).startswith("system-admin")
    assert first_login(project.project_folder) is None
    dds("user", "remove", login["email"])
    assert first_login(project.project_folder) is None


def test_login_leads_back_to_the_page_that_was_asked_for(web):
    web.add(CLERK)
    browser = web.anonymous()
    form = browser.get("/dds/runs?state=failed", follow_redirects=True)
    assert 'name="next" value="/dds/runs?state=failed"' in form.text
    answer = log_in(browser, " Clerk@Example.org ", next="/dds/runs?state=failed")
    assert answer.headers["location"] == "/dds/runs?state=failed"
    assert {"httponly", "samesite=lax"} <= set(answer.headers["set-cookie"].lower().split("; "))


@given(st.text("/\\\t\n.:@a ?#", max_size=8))
def test_no_destination_leaves_the_site(text):
    # Browsers drop tabs and line ends, and read a backslash as a slash.
    as_read = local_path(text).replace("\t", "").replace("\n", "").replace("\\", "/")
    assert as_read.startswith("/") and not as_read.startswith("//")


def test_the_cookie_is_secure_behind_a_proxy_with_tls(web, project):
    project.write("config/platform.yaml", {"base_url": "https://testserver"})
    web.add(CLERK)
    assert "Secure" in log_in(web.anonymous()).headers["set-cookie"]


def test_a_wrong_password_and_an_unknown_account_look_alike(web):
    web.add(CLERK)
    wrong = log_in(web.anonymous(), password="not this one")
    unknown = log_in(web.anonymous(), "ghost@example.org")
    assert wrong.status_code == unknown.status_code == 401
    assert wrong.text.replace("clerk", "ghost") == unknown.text


def test_five_failures_block_that_address_for_a_while(web, project):
    web.add(CLERK)
    with ThreadPoolExecutor(8) as pool:
        guesses = pool.map(lambda n: log_in(web.anonymous(), password=f"guess {n}"), range(8))
    assert sorted(answer.status_code for answer in guesses) == [401] * 5 + [429] * 3
    blocked = log_in(web.anonymous())
    assert blocked.status_code == 429 and int(blocked.headers["retry-after"]) > 800
    assert log_in(web.anonymous(address="another desk")).status_code == 303
    project.sql("UPDATE dds.login_attempts SET at = at - interval '15 minutes'")
    assert log_in(web.anonymous()).status_code == 303


def test_guesses_from_many_addresses_block_the_account(web):
    web.add(CLERK)
    for number in range(30):
        log_in(web.anonymous(address=f"desk {number}"), password="a guess")
    assert log_in(web.anonymous()).status_code == 429


def test_a_session_expires(web, project):
    project.write("config/platform.yaml", {"sessions": {"lifetime_hours": 2}})
    browser = web.user(CLERK)
    project.sql("UPDATE dds.sessions SET expires_at = expires_at - interval '119 minutes'")
    assert is_logged_in(browser)
    project.sql("UPDATE dds.sessions SET expires_at = expires_at - interval '1 minute'")
    assert not is_logged_in(browser)


def test_logout_ends_the_session_on_the_server(web):
    browser, copy = web.user(CLERK), web.anonymous()
    copy.cookies = dict(browser.cookies)
    assert is_logged_in(copy)
    browser.post("/dds/logout")
    assert not is_logged_in(copy)


def test_sessions_and_tokens_end_with_the_account_and_do_not_return_with_it(web, dds):
    browser, script = web.user(CLERK), web.script(CLERK)
    dds("user", "remove", CLERK)
    assert log_in(web.anonymous()).status_code == 401
    web.add(CLERK)
    assert not is_logged_in(browser)
    assert script.get("/dds/api/runs").status_code == 401


def test_a_changed_role_holds_at_once(web, dds):
    browser = web.user(CLERK, "admin")
    assert browser.get("/dds/users").status_code == 200
    dds("user", "set", CLERK, "--role", "user")
    assert browser.get("/dds/users").status_code == 403


def test_a_new_password_needs_the_old_one_and_ends_the_other_sessions(web):
    browser, other = web.user(CLERK), web.anonymous()
    log_in(other)
    form = {"current": "not this one", "new": "a new password", "again": "a new password"}
    assert "not your password" in browser.post("/dds/account/password", data=form).text
    browser.post("/dds/account/password", data=form | {"current": PASSWORD})
    assert is_logged_in(browser) and not is_logged_in(other)
    assert log_in(other, password="a new password").status_code == 303


def test_a_token_works_until_it_is_revoked_or_expires(web, dds, project):
    web.add(CLERK)
    first = web.with_token(dds("user", "token", CLERK).out.rstrip("\n"))
    second = web.with_token(dds("user", "token", CLERK, "--days", 1).out.rstrip("\n"))
    assert first.get("/dds/api/runs").status_code == second.get("/dds/api/runs").status_code == 200
    dds("user", "revoke", CLERK, dds("user", "tokens", CLERK, "--json").json["tokens"][0]["id"])
    project.sql("UPDATE dds.tokens SET expires_at = expires_at - interval '1 day'")
    assert first.get("/dds/api/runs").status_code == second.get("/dds/api/runs").status_code == 401


def test_a_token_is_revoked_on_its_owners_page_only(web):
    browser = web.user(CLERK)
    script = web.with_token(secret_after(browser, "/dds/account/tokens", {"days": "30"}))
    web.user(ADMIN, "admin").post("/dds/account/tokens/1/revoke")
    assert script.get("/dds/api/runs").status_code == 200
    browser.post("/dds/account/tokens/1/revoke")
    assert script.get("/dds/api/runs").status_code == 401


def test_no_secret_is_stored_as_it_is(web, project, dds):
    session = next(iter(web.user(CLERK).cookies.values()))
    token = dds("user", "token", CLERK).out.strip()
    log_in(web.anonymous(), email=PASSWORD)
    tables = ("accounts", "sessions", "tokens", "audit", "login_attempts")
    stored = str([project.sql(f"SELECT * FROM dds.{table}") for table in tables])
    assert "$argon2id$" in stored
    assert not any(secret in stored for secret in (PASSWORD, session, token))


def test_an_admin_adds_a_user_who_can_log_in(web):
    form = {"email": CLERK, "role": "user", "clearance": "public"}
    password = secret_after(web.user(ADMIN, "admin"), "/dds/users", form)
    assert log_in(web.anonymous(), password=password).status_code == 303
    assert web.rights(CLERK) == "user, public, no download"


def test_an_admin_gains_no_right_through_another_account(web):
    admin = web.user(ADMIN, "admin")
    web.add("root@example.org", "system-admin")
    web.add("auditor@example.org", clearance="strictly_confidential")
    fair = {"email": CLERK, "role": "user", "clearance": "public"}
    attempts = [
        ("/dds/users", fair | {"role": "system-admin"}),
        ("/dds/users", fair | {"clearance": "strictly_confidential"}),
        ("/dds/user/rights", fair | {"email": ADMIN}),
        ("/dds/user/rights", fair | {"email": "root@example.org"}),
        ("/dds/user/password", {"email": "root@example.org"}),
        ("/dds/user/password", {"email": "auditor@example.org"}),
        ("/dds/user/remove", {"email": "root@example.org"}),
    ]
    assert [admin.post(url, data=form).status_code for url, form in attempts] == [403] * 7


def test_the_command_line_takes_a_password_from_standard_input(web, dds, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(" spaces count \r\n"))
    added = dds("user", "add", CLERK, "--role", "admin", "--password-stdin")
    assert added.code == 0 and "spaces" not in added.out
    assert log_in(web.anonymous(), password=" spaces count ").status_code == 303


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "nobody"], "not a mail address"),
        (["add", CLERK], "already exists"),
        (["add", ADMIN, "--password-stdin"], "8 to 1000 characters"),
        (["token", ADMIN], "no account"),
        (["revoke", CLERK, 7], "no token 7"),
    ],
)
def test_a_wrong_command_names_its_fault(web, dds, monkeypatch, arguments, message):
    monkeypatch.setattr("sys.stdin", io.StringIO("short\n"))
    web.add(CLERK)
    result = dds("user", *arguments)
    assert result.code == 2 and message in result.err and result.out == ""


def test_removing_an_author_does_not_lift_the_limit_on_their_jobs(web, dds, project):
    web.add(CLERK, clearance="confidential")
    with project.project_folder.connect() as connection:
        assert clearance_of(connection, CLERK) is Confidentiality.CONFIDENTIAL
        dds("user", "remove", CLERK)
        assert clearance_of(connection, CLERK) is Confidentiality.PUBLIC
        assert clearance_of(connection, ADMIN) is None
