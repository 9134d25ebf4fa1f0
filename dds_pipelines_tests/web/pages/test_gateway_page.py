"""Verifications, changes and closed years on the pages, and who may see their values."""

import pytest

from dds_pipelines.gateways import Runner, find_gateway
from dds_pipelines.runs.worker import Worker
from dds_pipelines_tests.gateways.conftest import erp, source  # noqa: F401
from dds_pipelines_tests.web.plant import ADMIN, POSTINGS, STRANGER, write_gateway


@pytest.fixture
def people(web):
    return web.user(ADMIN, "admin"), web.user(STRANGER)


def carry_out(project, gateway, number):
    with Worker(project.project_folder) as worker:
        [run] = worker.adopt([worker.ledger.get(number)])
        Runner(find_gateway(project.project_folder, gateway), worker).attempt(run)


def test_one_table_is_reloaded_in_its_new_shape_or_may_lose_its_rows(web, project, dds):
    write_gateway(project)
    project.write("books/Postings.csv", POSTINGS + "b,2024-06-01,1.00\n" * 200)
    dds("gateway", "run", "books")
    file = project.root / "config/gateways/books.yaml"
    file.write_text(file.read_text().replace('"date_column": "Day",', ""))
    assert dds("gateway", "run", "books").code == 1
    admin, url = web.user(ADMIN, "admin"), "/dds/gateways/books/refresh"
    assert "anew with <b>Empty and reload" in admin.get("/dds/gateways/books").text
    assert admin.post(url, data={"once": "truncate"}).status_code == 400
    for number, once, rows in ((3, "truncate", 203), (4, "", 203), (5, "accept", 3)):
        admin.post(url, data={"table": "Postings", "once": once})
        carry_out(project, "books", number)
        assert project.sql('SELECT count(*) FROM staging."Postings"') == [(rows,)]
        project.write("books/Postings.csv", POSTINGS)
    assert "Postings; truncate" in admin.get("/dds/audit").text


def test_the_page_starts_a_verification_whose_values_only_admins_see(erp, web, people):  # noqa: F811
    admin, user = people
    erp.run()
    erp.sql("UPDATE postings SET note = '<b>secret</b>' WHERE id IN (1, 2)")
    assert admin.post("/dds/gateways/erp/verify", data={"year": "2023"}).status_code == 303
    carry_out(erp.project, "erp", 2)

    page = admin.get("/dds/runs/2").text
    assert "postings, key 1, note one to &#34;&lt;b&gt;secret" in page
    assert "key 2" not in page
    assert 'href="/dds/runs/2/report"' in page
    report = admin.get("/dds/runs/2/report")
    assert f"<dd>{ADMIN}</dd>" in report.text
    assert "attachment" in report.headers["content-disposition"]
    assert admin.get("/dds/runs/1/report").status_code == 404

    assert user.get("/dds/runs/2/report").status_code == 403
    for path in ("/dds/runs/2", "/dds/"):
        assert "Found 1 difference" in user.get(path).text
        assert "secret" not in user.get(path).text
    assert "secret" not in web.script(STRANGER).get("/dds/api/runs/2").text


@pytest.mark.services
def test_changes_and_closed_years_show_and_only_admins_see_keys_and_values(erp, web, people):  # noqa: F811
    admin, user = people
    erp.sql("INSERT INTO postings SELECT n, 'a', '2024-01-01' FROM generate_series(47100, 47119) n")
    erp.run()
    assert erp.dds("gateway", "close", "erp", "--year", 2023, "--tenant", "a").code == 0
    erp.sql("UPDATE postings SET note = 'secret' WHERE id IN (1, 47111)")
    erp.run(code=1)

    assert admin.get("/dds/gateways/erp").text.count("<b>closed</b>") == 1
    for path in ("/dds/gateways/erp", "/dds/runs/3", "/dds/"):
        assert "postings, key 1, note one to secret, in closed year 2023" in admin.get(path).text
    assert "id <code>47111</code>" in admin.get("/dds/runs/3").text
    seen = user.get("/dds/runs/3").text + user.get("/dds/").text + user.get("/system/health").text
    assert "<h2>Changes</h2>" in seen
    assert "in closed year 2023" in seen
    assert "secret" not in seen
    assert "47111" not in seen

    year = {"tenant": "a", "year": "2023"}
    assert "/dds/gateways/erp/reopen" in admin.get("/dds/gateways/erp").text
    assert user.post("/dds/gateways/erp/reopen", data=year).status_code == 403
    assert admin.post("/dds/gateways/erp/reopen", data=year).status_code == 303
    assert web.audit()[-1] == (ADMIN, "reopen year", "gateway erp")
    assert erp.loaded() == {("a", 2023)}


def test_a_source_that_is_down_leads_to_the_check_and_not_to_a_closed_year(web, project, dds):
    write_gateway(project)
    dds("gateway", "run", "books")
    assert dds("gateway", "close", "books", "--year", 2023).code == 0
    (project.root / "books").rename(project.root / "gone")
    assert dds("gateway", "run", "books").code == 1
    page = web.user(ADMIN, "admin").get("/dds/gateways/books").text
    assert "failed for 2 slices" in page and "the Check page" in page and "reopen" not in page
