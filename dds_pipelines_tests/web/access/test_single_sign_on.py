import httpx
import pytest

from dds_pipelines_tests.web.access.provider import CLIENT, SECRET, new_key, running_provider

GROUPS = {
    "staff": {"download": False},
    "finance": {"clearance": "confidential"},
    "operations": {"role": "admin", "clearance": "internal"},
}
CLERK = {"sub": "17", "email": "Clerk@example.org", "email_verified": True, "groups": ["staff"]}


@pytest.fixture
def provider(project):
    with running_provider() as provider:
        settings = {"issuer": provider.issuer, "client_id": CLIENT, "client_secret": SECRET}
        project.write("config/platform.yaml", {"single_sign_on": settings | {"groups": GROUPS}})
        yield provider


def callback_url(browser, destination="/dds/jobs"):
    away = browser.get("/dds/login/sso", params={"next": destination})
    return httpx.get(away.headers["location"]).headers["location"]


def sign_on(web, provider, **claims):
    provider.user = {key: value for key, value in (CLERK | claims).items() if value is not None}
    browser = web.anonymous()
    return browser, browser.get(callback_url(browser))


def is_logged_in(browser):
    return browser.get("/dds/account").status_code == 200


def test_the_first_login_creates_the_account_and_leads_to_the_wanted_page(web, provider):
    browser, answer = sign_on(web, provider)
    assert answer.headers["location"] == "/dds/jobs"
    assert is_logged_in(browser)
    assert web.rights("clerk@example.org") == "user, internal, no download"


def test_several_groups_add_up_and_are_read_again_at_each_login(web, provider):
    sign_on(web, provider, groups=["staff", "finance", "operations", "other"])
    assert web.rights("clerk@example.org") == "admin, confidential, download"
    sign_on(web, provider, groups="staff")
    assert web.rights("clerk@example.org") == "user, internal, no download"


def test_leaving_all_groups_ends_sessions_and_tokens(web, provider):
    earlier, _ = sign_on(web, provider)
    script = web.script("clerk@example.org")
    browser, answer = sign_on(web, provider, groups=["other"])
    assert answer.status_code == 403
    assert not is_logged_in(browser) and not is_logged_in(earlier)
    assert script.get("/dds/api/runs").status_code == 401


@pytest.mark.parametrize(
    "overage",
    [
        {"_claim_names": {"groups": "src1"}, "_claim_sources": {"src1": {"endpoint": "unused"}}},
        {"hasgroups": True},
    ],
)
def test_a_token_without_room_for_the_groups_is_refused_and_changes_nothing(web, provider, overage):
    earlier, _ = sign_on(web, provider, groups=["operations"])
    script = web.script("clerk@example.org")
    browser, answer = sign_on(web, provider, groups=None, **overage)
    assert answer.status_code == 403 and "too many groups" in answer.text
    assert not is_logged_in(browser) and is_logged_in(earlier)
    assert script.get("/dds/api/runs").status_code == 200
    assert web.rights("clerk@example.org") == "admin, internal, download"

    provider.only_in_userinfo = {"groups": ["staff"]}
    assert is_logged_in(sign_on(web, provider, groups=None, **overage)[0])


def test_groups_may_come_from_the_userinfo_endpoint(web, provider):
    provider.only_in_userinfo = {"groups": ["finance"]}
    sign_on(web, provider, groups=None)
    assert web.rights("clerk@example.org") == "user, confidential, download"


@pytest.mark.parametrize(
    "claims",
    [
        {"aud": "another client"},
        {"iss": "https://another.example.org"},
        {"nonce": "another login"},
        {"exp": 1_000_000_000},
        {"email_verified": False},
        {"email": None},
    ],
    ids=lambda claims: next(iter(claims)),
)
def test_a_token_that_does_not_hold_logs_nobody_in(web, provider, claims):
    browser, answer = sign_on(web, provider, **claims)
    assert answer.status_code == 403
    assert not is_logged_in(browser)


def test_a_token_signed_with_another_key_logs_nobody_in(web, provider):
    provider.signing_key = new_key()
    browser, answer = sign_on(web, provider)
    assert "not valid" in answer.text and not is_logged_in(browser)


def test_a_login_started_in_another_browser_is_refused(web, provider):
    provider.user = CLERK
    starter, other = web.anonymous(), web.anonymous()
    callback_url(other)
    assert other.get(callback_url(starter)).status_code == 400
    assert not is_logged_in(other)


def test_only_a_verified_address_takes_over_a_local_account(web, provider):
    web.add("clerk@example.org")
    assert sign_on(web, provider, email_verified=None)[1].status_code == 403
    assert is_logged_in(sign_on(web, provider)[0])
    assert sign_on(web, provider, sub="someone else")[1].status_code == 403


def test_a_removed_account_stays_out_until_it_is_added_again(web, provider, dds):
    sign_on(web, provider)
    dds("user", "remove", "clerk@example.org")
    assert "was removed" in sign_on(web, provider)[1].text
    dds("user", "add", "clerk@example.org", "--no-password")
    assert is_logged_in(sign_on(web, provider)[0])


def test_a_provider_that_is_down_is_named_and_passwords_still_work(web, provider):
    provider.shutdown()
    provider.server_close()
    answer = web.anonymous().get("/dds/login/sso")
    assert answer.status_code == 503
    assert "Cannot ask the provider" in answer.text and 'name="password"' in answer.text
    assert SECRET not in answer.text


def test_an_unencrypted_issuer_is_refused(project, dds):
    settings = {"issuer": "http://login.example.org", "client_id": CLIENT, "groups": GROUPS}
    project.write("config/platform.yaml", {"single_sign_on": settings})
    assert "Use an https:// URL" in dds("check").out
