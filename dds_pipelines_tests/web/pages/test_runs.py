"""Runs on the pages and in the API, downloads, and what monitoring is told."""

import io
import os
import re
import zipfile

import pytest

from dds_pipelines.core.clock import utc_now
from dds_pipelines.runs.heartbeats import DAEMON, beat
from dds_pipelines_tests.web.conftest import PASSWORD, problems_on
from dds_pipelines_tests.web.plant import (
    ADMIN,
    AUTHOR,
    DAY,
    JOB,
    READINGS,
    STRANGER,
    carry_out,
    request_run,
    write_gateway,
    write_importer,
)


def data_in(answer):
    return zipfile.ZipFile(io.BytesIO(answer.content)).read("data.csv").decode().splitlines()


def fail_a_run(plant, client):
    plant.write("readings.csv", READINGS.replace("3.50", "SECRET-VALUE"))
    number = request_run(client)
    assert carry_out(plant, number).state == "failed"
    plant.write("readings.csv", READINGS)
    return number


def test_a_script_starts_follows_and_downloads_a_run(web, plant):
    script = web.script(AUTHOR)
    number = request_run(script)
    assert script.get(f"/dds/api/runs/{number}").json()["state"] == "pending"
    carry_out(plant, number)
    run = script.get(f"/dds/api/runs/{number}").json()
    assert (run["state"], run["result"]["rows"], run["requested_by"]) == ("success", 48, AUTHOR)
    assert str(plant.root) not in str(run["result"])
    assert not script.get(run["url"], params={"after": run["log"][-1]["id"]}).json()["log"]
    assert "river,level,2024-05-01T03:00:00+00:00,3.50" in data_in(script.get(run["download"]))
    assert [entry[1] for entry in web.audit()] == ["start", "download"]


def test_a_backfill_gives_one_run_per_missing_window(web, plant):
    script = web.script(AUTHOR)
    carry_out(plant, request_run(script))
    body = {"from": "2024-05-01", "to": "2024-05-04", "missing": True}
    runs = script.post("/dds/api/exports/daily/backfills", json=body).json()["runs"]
    assert [run["from"][:10] for run in runs] == ["2024-05-02", "2024-05-03"]
    listed = script.get("/dds/api/runs?state=pending&job=daily&limit=1").json()["runs"]
    assert [run["id"] for run in listed] == [runs[-1]["id"]]
    body["to"] = "2024-05-02"
    assert script.post("/dds/api/exports/daily/backfills", json=body).json() == {"runs": []}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"from": "\\ud800"}', "not valid JSON"),
        ("[]", "not a set of fields"),
        ('{"form": "2024-05-01"}', 'Did you mean "from"?'),
        ('{"from": "2024-05-01"}', "Give both"),
        ('{"from": "2024-05-02", "to": "2024-05-01"}', "is empty"),
        ('{"from": "${DDS_DATABASE_URL}", "to": "x"}', '"${DDS_DATABASE_URL}" is not'),
        (" " * 2**21, "at most 1 MB"),
    ],
    ids=range(9),
)
def test_a_bad_request_names_its_fault(web, plant, body, message):
    answer = web.script(AUTHOR).post("/dds/api/exports/daily/runs", content=body)
    assert answer.status_code in (400, 413) and message in answer.json()["error"]
    assert plant.sql("SELECT * FROM dds.runs") == []


def test_odd_addresses_get_an_answer_and_no_fault(web, plant):
    browser = web.user(ADMIN, "admin")
    urls = ["runs/" + "9" * 30, "runs?before=x", "runs?job=%00", "jobs/%00", "jobs/..%2Fx", "none"]
    urls += ["jobs/nothing/edit", "audit?before=" + "9" * 30, "api/runs/7", "blocks/x", "user"]
    assert {browser.get(f"/dds/{url}").status_code for url in urls} == {400, 404}


def test_an_inactive_job_starts_by_no_route(web, plant):
    browser = web.user(AUTHOR)
    failed = fail_a_run(plant, browser)
    browser.post("/dds/jobs/daily/deactivate")
    answers = [
        browser.post("/dds/jobs/daily/run", data=DAY),
        browser.post(f"/dds/runs/{failed}/again"),
        browser.post("/dds/api/exports/daily/runs", json=DAY),
        browser.post("/dds/api/exports/daily/backfills", json=DAY),
    ]
    assert all(a.status_code == 400 and "inactive" in a.text for a in answers)


def test_the_ad_hoc_form_marks_a_bad_range(web, plant):
    answer = web.user(AUTHOR).post("/dds/jobs/daily/run", data={"from": "", "to": "tomorrow"})
    assert problems_on(answer).keys() == {"from", "to"}


def test_a_waiting_run_is_cancelled_and_a_finished_one_stays(web, plant):
    browser = web.user(AUTHOR)
    waiting = request_run(browser)
    assert ">Cancel<" in browser.get(f"/dds/runs/{waiting}").text
    assert browser.post(f"/dds/api/runs/{waiting}/cancel").json()["state"] == "cancelled"
    done = carry_out(plant, request_run(browser)).id
    assert "already ended" in browser.post(f"/dds/runs/{done}/cancel", follow_redirects=True).text
    assert browser.get(f"/dds/api/runs/{done}").json()["state"] == "success"


def test_a_mail_link_leads_through_login_to_the_file(web, plant):
    link = f"/dds/runs/{carry_out(plant, request_run(web.user(AUTHOR))).id}/download"
    web.add(STRANGER)
    browser = web.anonymous()
    destination = re.search(
        'name="next" value="(.*?)"', browser.get(link, follow_redirects=True).text
    )
    form = {"email": STRANGER, "password": PASSWORD, "next": destination[1]}
    landing = browser.post("/dds/login", data=form, follow_redirects=True)
    assert landing.headers["refresh"] == f"0; url={link}"
    assert len(data_in(browser.get(link))) == 49


def test_a_download_needs_the_right_and_the_clearance(web, plant):
    admin = web.user(ADMIN, "admin")
    secret, usual = (carry_out(plant, request_run(admin, job)).id for job in ("secret", "daily"))
    assert admin.get(f"/dds/runs/{secret}/download").status_code == 200
    assert web.user(AUTHOR).get(f"/dds/runs/{secret}/download").status_code == 403
    barred = web.user(STRANGER, "system-admin", download=False)
    assert barred.get(f"/dds/runs/{usual}/download").status_code == 403
    assert barred.get("/dds/jobs/daily/preview/download", params=DAY).status_code == 403
    # The file keeps its level, whatever becomes of its job.
    plant.write("config/exports/secret.yaml", JOB)
    assert web.user(AUTHOR).get(f"/dds/runs/{secret}/download").status_code == 403


def test_an_expired_file_says_so(web, plant):
    browser = web.user(AUTHOR)
    number = carry_out(plant, request_run(browser)).id
    plant.sql("UPDATE dds.export_publications SET published_at = '2024-05-02 12:00Z'")
    answer = browser.get(f"/dds/runs/{number}/download")
    assert answer.status_code == 410 and "expired on 2024-05-16" in answer.text
    assert "expired on 2024-05-16" in browser.get(f"/dds/runs/{number}").text


def test_a_lowered_clearance_stops_the_authors_next_run(web, plant, dds):
    number = request_run(web.user(AUTHOR))
    dds("user", "set", AUTHOR, "--clearance", "public")
    assert "up to public" in carry_out(plant, number).error


def test_data_in_an_error_is_shown_only_to_those_who_control_the_job_and_are_cleared(web, plant):
    author = web.user(AUTHOR, clearance="confidential")
    number = fail_a_run(plant, author)
    own = [f"/dds/runs/{number}", f"/dds/api/runs/{number}"]
    assert all("SECRET-VALUE" in author.get(url).text for url in own)
    for other in (web.user(STRANGER), web.user(ADMIN, "admin", "public")):
        for url in (*own, "/dds/", "/dds/runs", "/dds/api/runs", "/dds/jobs/daily"):
            answer = other.get(url)
            assert answer.status_code == 200 and "SECRET-VALUE" not in answer.text


@pytest.mark.parametrize("remedy", ["acknowledge", "again"])
def test_a_failure_stays_in_view_until_it_is_exported_or_acknowledged(web, plant, remedy):
    browser = web.user(AUTHOR)
    failed = fail_a_run(plant, browser)
    carry_out(plant, request_run(browser, **{"from": "2024-05-02", "to": "2024-05-03"}))
    page = browser.get("/dds/").text
    assert f"Open run {failed}" in page
    assert re.findall('data-job="(.*?)"', page) == ["daily", "secret"]
    answer = browser.post(f"/dds/runs/{failed}/{remedy}", data={"earlier": "1"})
    if remedy == "again":
        carry_out(plant, int(answer.headers["location"].rpartition("/")[2]))
    assert f"Open run {failed}" not in browser.get("/dds/").text


def test_monitoring_is_alarmed_by_flagged_jobs_and_the_daemon_only(web, plant):
    monitor = web.anonymous()
    assert monitor.get("/system/health").text == "UNHEALTHY\ndatabase: up\ndaemon: down\n"
    beat(web.connection, DAEMON, utc_now())
    fail_a_run(plant, web.user(AUTHOR))
    assert monitor.get("/system/health").status_code == 200
    plant.write("config/exports/daily.yaml", JOB + "    health_check: true\n")
    answer = monitor.get("/system/health", headers={"Accept": "application/json"})
    assert answer.status_code == 503
    assert answer.json() == {
        "healthy": False,
        "database": True,
        "daemon": True,
        "jobs": [{"flow": "export", "name": "daily", "state": "failed"}],
    }


def test_with_the_database_down_monitoring_is_told_and_nobody_gets_in(web, plant, server):
    write_importer(plant)
    browser = web.user(AUTHOR)
    name = web.connection.info.dbname
    server.admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    ending = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s"
    server.admin.execute(ending, [name])
    answers = [browser.get(url) for url in ("/system/health", "/shops/status", "/dds/", "/")]
    assert [answer.status_code for answer in answers] == [503, 500, 503, 503]
    assert "database: down" in answers[0].text
    assert not any(name in answer.text for answer in answers)
    server.admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    assert browser.get("/dds/").status_code == 200


def test_a_locked_inbox_shows_in_the_status_until_an_admin_sets_the_delivery_aside(web, plant, dds):
    write_importer(plant)
    monitor, admin = web.anonymous(), web.user(ADMIN, "admin")
    assert monitor.get("/shops/status").text == "OK\nLast import: Never run\n"
    assert monitor.get("/other/status").status_code == 404
    plant.write("var/inbox/shops/<b>.zip", "not a ZIP")
    assert dds("import", "run", "shops").code == 1
    assert monitor.get("/shops/status").status_code == 500
    for url in ("/dds/", "/dds/importers/shops"):
        assert "Set &lt;b&gt;.zip aside" in admin.get(url).text
    outside = admin.post("/dds/importers/shops/unlock", data={"reject": "../../../readings.csv"})
    assert outside.status_code == 400
    admin.post("/dds/importers/shops/unlock", data={"reject": "<b>.zip"})
    assert monitor.get("/shops/status").status_code == 200
    assert web.audit() == [(ADMIN, "unlock", "importer shops")]


def test_the_grid_shows_admins_what_is_staged_and_refreshes_one_tenant_year(web, plant, dds):
    write_gateway(plant)
    admin = web.user(ADMIN, "admin")
    assert "Nothing is staged yet" in admin.get("/dds/").text
    assert dds("gateway", "run", "books").code == 0
    for url in ("/dds/", "/dds/gateways/books"):
        page = admin.get(url).text
        assert re.findall(r"<span>(\d+ rows?)<small>✓", page) == ["2 rows", "1 row"]
        assert 'aria-label="Refresh &lt;a&gt;, 2023"' in page
    assert "2 rows" not in web.user(AUTHOR).get("/dds/").text
    admin.post("/dds/gateways/books/refresh", data={"tenant": "<a>", "year": "2023"})
    script = web.script(ADMIN)
    script.post("/dds/api/gateways/books/runs", json={"tenants": ["b"], "years": 2024})
    titles = [run["title"] for run in script.get("/dds/api/runs?state=pending").json()["runs"]]
    assert titles == [
        "books: tenants b; fiscal years 2024",
        "books: tenants <a>; fiscal years 2023",
    ]


def test_a_failed_refresh_is_started_again_with_the_same_scope(web, plant, dds):
    write_gateway(plant)
    (plant.root / "books/Postings.csv").unlink()
    assert dds("gateway", "run", "books", "--year", 2023).code == 1
    web.user(ADMIN, "admin").post("/dds/runs/1/again")
    failed, again = plant.sql("SELECT state, scope FROM dds.runs ORDER BY id")
    assert again == ("pending", failed[1])


def test_a_delivery_that_would_empty_a_table_waits_for_the_accept_button(web, plant, dds):
    write_importer(plant)
    for name, rows in (("1.zip", "1,corner\n"), ("2.zip", "")):
        with zipfile.ZipFile(plant.write(f"var/inbox/shops/{name}", b""), "w") as delivery:
            delivery.writestr("shops.csv", f"Id,Name\n{rows}")
    assert dds("import", "run", "shops").code == 1
    admin = web.user(ADMIN, "admin")
    assert 'name="accept_shrink" value="2.zip"' in admin.get("/dds/").text
    admin.post("/dds/importers/shops/unlock", data={"accept_shrink": "2.zip"})
    assert dds("import", "run", "shops").code == 0
    assert "2.zip: 0 rows, 0 new, 0 changed, 1 closed" in admin.get("/dds/").text


def test_a_file_name_that_is_not_text_breaks_no_page(web, plant):
    write_importer(plant)
    plant.write(os.fsdecode(b"var/inbox/shops/\xe6.zip"), "")
    admin = web.user(ADMIN, "admin")
    assert admin.get("/dds", follow_redirects=True).status_code == 200
    assert admin.get("/dds/importers/shops").status_code == 200


def test_removing_an_author_does_not_open_the_errors_of_their_runs(plant, web):
    plant.write("readings.csv", READINGS.replace(",7712\n", ",7712x\n"))
    number = request_run(web.script(ADMIN, "admin"), "secret")
    carry_out(plant, number)
    web.accounts.remove(ADMIN, utc_now())
    for clearance, is_shown in {"internal": False, "confidential": True}.items():
        admin = web.script(f"{clearance}@example.org", "admin", clearance)
        assert ("7712x" in admin.get(f"/dds/api/runs/{number}").text) == is_shown


def test_an_error_stays_closed_to_an_author_who_is_no_longer_cleared(plant, web):
    plant.write("readings.csv", READINGS.replace(",7712\n", ",7712x\n"))
    author = web.script(ADMIN, "admin")
    number = request_run(author, "secret")
    carry_out(plant, number)
    assert "7712x" in author.get(f"/dds/api/runs/{number}").text
    plant.sql("UPDATE dds.accounts SET clearance = 'internal'")
    assert "7712x" not in author.get(f"/dds/api/runs/{number}").text


def test_an_export_with_gaps_is_called_incomplete_until_a_backfill_fills_them(web, plant):
    whole = (plant.root / "readings.csv").read_text()
    plant.write("readings.csv", whole.replace(",105,", ",,"))
    author = web.user(AUTHOR)
    number = carry_out(plant, request_run(author)).id
    assert author.get(f"/dds/api/runs/{number}").json()["incomplete"]
    for url in (f"/dds/runs/{number}", "/dds/runs", "/dds/jobs"):
        assert ">Incomplete<" in author.get(url).text
    plant.write("readings.csv", whole)
    answer = author.post("/dds/api/exports/daily/backfills", json=DAY | {"missing": True})
    [revision] = answer.json()["runs"]
    carry_out(plant, revision["id"])
    assert author.get(revision["url"]).json()["result"]["revision"] == 2
    assert not author.get(revision["url"]).json()["incomplete"]
