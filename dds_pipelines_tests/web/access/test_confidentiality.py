"""Text that can quote data reaches only those who are cleared for that data today."""

import email
import email.policy
import zipfile

import pytest

from dds_pipelines.core.calendars import parse_range
from dds_pipelines.exports.config.loader import ConfigLoader
from dds_pipelines.exports.run import export_in_foreground
from dds_pipelines_tests.stalling import Relay
from dds_pipelines_tests.web.conftest import submit
from dds_pipelines_tests.web.plant import (
    ADMIN,
    AUTHOR,
    DAY,
    JOB,
    READINGS,
    ROOT,
    SOURCE,
    STRANGER,
    carry_out,
    request_run,
    write_gateway,
    write_importer,
)

LIST = "desk@example.org"
# A value of the confidential column, which a misplaced quote has joined to that of the mill.
SECRET = "771234"
GARBLED = READINGS.replace(",105,775", f',"105 kW,{SECRET}",')
WITH_GAP = READINGS.replace("2024-05-01T05:00:00Z,5.50,105,", "2024-05-01T05:00:00Z,5.50,,")
MILL_RAISED = SOURCE.replace("mill:\n", "mill:\n        confidentiality: confidential\n")


def all_about(client, number):
    """Every answer that tells of a run of the job `daily`."""
    urls = [f"/dds/runs/{number}", f"/dds/api/runs/{number}", "/dds/api/runs", "/dds/runs"]
    urls += ["/dds/", "/dds/jobs/daily", "/system/health"]
    return "".join(client.get(url).text for url in urls)


def preview(client):
    urls = ("/dds/jobs/daily/preview", "/dds/jobs/daily/preview/download")
    return "".join(client.get(url, params=DAY).text for url in urls)


def last_mail(project):
    path = max((project.root / "var/mail").glob("*.eml"))
    return email.message_from_bytes(path.read_bytes(), policy=email.policy.default).get_content()


def notify(project, *addresses):
    project.write("config/exports/daily.yaml", f"{JOB}    notify: [{', '.join(addresses)}]\n")


def export(web, project):
    return carry_out(project, request_run(web.script(ROOT, "system-admin")))


@pytest.fixture
def database(plant):
    """The same series from a database, whose catalogue states their levels."""
    plant.sql("""
        CREATE TABLE series AS SELECT * FROM (VALUES ('river', 'public'), ('mill', 'internal'),
            ('vault', 'confidential')) s (name, level);
        CREATE TABLE readings AS SELECT name, hour, '1.5'::text AS value FROM series,
            generate_series('2024-05-01 00:00Z'::timestamptz, '2024-05-01 22:00Z', '1h') hour""")
    values = {"series_column": "name", "time_column": "hour", "value_column": "value"}
    catalog = "SELECT name AS series, name AS point, 'power' AS variety, level AS confidentiality"
    source = {"kind": "sql", "url": "${DDS_DATABASE_URL}", "interval": "1h"}
    source |= {"values": values | {"table": "readings"}}
    plant.write(
        "config/sources/meters.yaml", source | {"catalog": {"query": f"{catalog} FROM series"}}
    )
    return plant


@pytest.mark.services
def test_an_error_is_as_confidential_as_anything_in_the_source(web, plant):
    plant.write("readings.csv", GARBLED)
    run = export(web, plant)
    author, admin = web.user(AUTHOR), web.user(ADMIN, "admin")
    assert SECRET in all_about(admin, run.id) and SECRET in preview(admin)
    assert SECRET not in all_about(author, run.id) + preview(author)
    junior = web.user("junior@example.org", "admin", "internal")
    assert SECRET not in all_about(junior, run.id) + preview(junior)

    # The text is still there when the config has forgotten the column.
    plant.write("config/sources/meters.yaml", SOURCE.partition("      vault:")[0])
    assert SECRET not in all_about(author, run.id)


def test_an_author_reads_errors_until_something_in_the_source_is_classified_higher(web, plant):
    plant.write("config/sources/meters.yaml", SOURCE.replace(": confidential", ": internal"))
    plant.write("readings.csv", GARBLED)
    run, author = export(web, plant), web.user(AUTHOR)
    assert SECRET in all_about(author, run.id) and SECRET in preview(author)
    plant.write("config/sources/meters.yaml", SOURCE)
    assert SECRET not in all_about(author, run.id) + preview(author)


def test_the_error_of_an_earlier_attempt_stays_hidden_after_a_success(web, plant):
    plant.write("config/exports/daily.yaml", JOB.replace("max_attempts: 1", "max_attempts: 2"))
    plant.write("readings.csv", GARBLED)
    number = export(web, plant).id
    plant.write("readings.csv", READINGS)
    assert carry_out(plant, number).state == "success"
    assert SECRET in all_about(web.user(ADMIN, "admin"), number)
    assert SECRET not in all_about(web.user(AUTHOR), number)


def test_an_error_of_a_database_is_judged_by_its_catalogue(web, database):
    database.sql(f"UPDATE series SET level = '{SECRET}' WHERE name = 'vault'")
    run, author = export(web, database), web.user(AUTHOR)
    assert SECRET in all_about(web.user(ROOT), run.id)
    assert SECRET not in all_about(author, run.id) + preview(author)
    database.sql("UPDATE series SET level = 'confidential' WHERE name = 'vault'")
    assert SECRET in all_about(web.user(ADMIN, "admin"), run.id)
    assert SECRET not in all_about(author, run.id)


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_file_and_its_warnings_follow_the_present_level_of_its_series(web, plant, is_recorded):
    plant.write("readings.csv", WITH_GAP)
    run, author = export(web, plant), web.user(AUTHOR)
    if not is_recorded:
        plant.sql("DELETE FROM dds.export_reads")
    download = f"/dds/runs/{run.id}/download"
    assert author.get(download).status_code == 200 and "mill/power" in all_about(author, run.id)

    plant.write("config/sources/meters.yaml", MILL_RAISED)
    plant.write("config/blocks/works.yaml", {"source": "meters", "points": ["river"]})
    assert author.get(download).status_code == 403 and "mill" not in all_about(author, run.id)
    assert web.user(ADMIN, "admin").get(download).status_code == 200


def test_a_file_follows_a_catalogue_in_a_database_and_waits_while_that_is_down(web, database):
    run, author = export(web, database), web.user(AUTHOR)
    download = f"/dds/runs/{run.id}/download"
    assert author.get(download).status_code == 200
    database.sql("UPDATE series SET level = 'confidential' WHERE name = 'mill'")
    assert author.get(download).status_code == 403
    database.sql("UPDATE series SET name = 'mill 2' WHERE name = 'mill'")
    database.write("config/blocks/works.yaml", {"source": "meters", "points": ["mill*"]})
    assert author.get(download).status_code == 403
    database.sql("DROP TABLE series")
    assert author.get(download).status_code == 503
    assert web.user(ROOT).get(download).status_code == 200


def test_a_manifest_does_not_quote_the_error_of_a_look_back(plant):
    plant.write("config/exports/daily.yaml", f"{JOB}    look_back_windows: 1\n")
    job = ConfigLoader(plant.project_folder).job("daily")
    export_in_foreground(job, [parse_range("2024-05-01", "2024-05-02", job.zone)], "adhoc")
    plant.write("readings.csv", READINGS.replace(",105,", f",x{SECRET},"))
    second = [parse_range("2024-05-02", "2024-05-03", job.zone)]
    [run] = export_in_foreground(job, second, "adhoc", look_back=True)
    with zipfile.ZipFile(plant.project_folder.spool / run.result["file"]) as archive:
        manifest = archive.read("manifest.json").decode()
    assert "could not be checked" in manifest and SECRET not in manifest


@pytest.mark.parametrize(
    ("recipients", "is_quoted"),
    [
        ([ADMIN], True),
        (["cleared@example.org", ADMIN], True),
        ([AUTHOR], False),
        ([LIST], False),
        (["gone@example.org"], False),
        ([ADMIN, LIST], False),
    ],
)
def test_mail_quotes_an_error_only_if_every_recipient_is_cleared(web, plant, recipients, is_quoted):
    web.add(ADMIN, "admin"), web.add(AUTHOR), web.add("cleared@example.org", "user", "confidential")
    web.accounts.remove(web.add("gone@example.org", "admin").email, "now")
    notify(plant, *recipients)
    plant.write("readings.csv", GARBLED)
    run = export(web, plant)
    assert (SECRET in last_mail(plant)) is is_quoted
    assert "failed" in last_mail(plant) and f"/dds/runs/{run.id}" in last_mail(plant)


def test_a_list_gets_counts_the_link_and_errors_that_quote_nothing(web, plant):
    notify(plant, LIST)
    plant.write("readings.csv", WITH_GAP)
    run = export(web, plant)
    mail = last_mail(plant)
    assert "mill" not in mail and "47 of 48" in mail and f"/dds/runs/{run.id}/download" in mail

    web.add(LIST)
    export(web, plant)
    assert "mill/power" in last_mail(plant)

    (plant.root / "readings.csv").unlink()
    web.accounts.remove(LIST, "now")
    export(web, plant)
    assert "finds no file at readings.csv" in last_mail(plant)


def test_a_recipient_reads_on_the_page_what_the_mail_left_out(web, plant):
    notify(plant, STRANGER, LIST)
    plant.write("readings.csv", WITH_GAP)
    run = export(web, plant)
    assert "mill/power" in all_about(web.user(STRANGER), run.id)
    assert "mill/power" not in all_about(web.user("other@example.org"), run.id)


@pytest.mark.parametrize(("role", "is_quoted"), [("admin", True), ("user", False)])
def test_mail_of_gateways_and_importers_quotes_data_to_admins_only(
    web, project, dds, role, is_quoted
):
    web.add(LIST, role, "confidential")
    write_gateway(project)
    gateway = project.root / "config/gateways/books.yaml"
    gateway.write_text(gateway.read_text().replace("{", f'{{"notify": ["{LIST}"], ', 1))
    project.write("books/Postings.csv", f"Firm,Day,Amount\na,2023-05-01,x{SECRET}\n")
    assert dds("gateway", "run", "books").code == 1
    assert (SECRET in last_mail(project)) is is_quoted

    write_importer(project)
    layout = project.root / "config/importers/shops/layout.yaml"
    layout.write_text(f"{layout.read_text()}notify: [{LIST}]\n")
    with zipfile.ZipFile(project.root / "shops.zip", "w") as archive:
        archive.writestr("shops.csv", f"Id;x{SECRET}\n2;Grocer\n")
    assert dds("import", "run", "shops", project.root / "shops.zip").code == 1
    assert "shops" in last_mail(project) and (SECRET in last_mail(project)) is is_quoted


@pytest.mark.parametrize(
    "search",
    [
        {"points": ["vault"]},
        {"points": ["river", "vault"], "varieties": ["level"]},
        {"points": ["river"], "labels": {"vault/power": "Safe"}},
        {"text": "vault"},
    ],
)
def test_a_block_shows_its_search_only_to_those_cleared_for_what_it_names(web, plant, search):
    plant.write("config/blocks/mixed.yaml", {"author": AUTHOR, "source": "meters"} | search)
    urls = ("/dds/blocks/mixed", "/dds/blocks/mixed/edit")
    for reader in (web.user(AUTHOR), web.user("junior@example.org", "admin", "internal")):
        assert "vault" not in "".join(reader.get(url).text for url in urls)
    assert all("vault" in web.user(ADMIN, "admin").get(url).text for url in urls)


def test_a_block_hides_its_search_while_its_source_is_down(web, database):
    stranger = web.user(STRANGER)
    assert "river, mill" in stranger.get("/dds/blocks/works").text
    database.sql("DROP TABLE series")
    assert "mill" not in stranger.get("/dds/blocks/works").text


def test_the_page_of_a_run_that_waits_for_a_dead_source_does_not_ask_it(web, database):
    database.write("config/exports/daily.yaml", JOB.replace("max_attempts: 1", "max_attempts: 2"))
    source = database.root / "config/sources/meters.yaml"
    written = source.read_text()
    source.write_text(written.replace("${DDS_DATABASE_URL}", f"{database.url}&dbname=absent"))
    run, author = export(web, database), web.user(AUTHOR)
    with Relay(database.url) as relay:
        relay.stall_after = 0
        source.write_text(written.replace("${DDS_DATABASE_URL}", f"{relay.url}&connect_timeout=2"))
        page = author.get(f"/dds/runs/{run.id}").text
        assert "Cancel" in page and "cannot be read" in page and not relay.stalled.is_set()


def test_a_config_problem_names_its_series_to_dds_check_only(web, plant, dds):
    plant.write("config/sources/meters.yaml", SOURCE.replace(": confidential", ": secret"))
    check = dds("check")
    assert "points.vault" in check.out + check.err
    author = web.user(AUTHOR)
    pages = ("", "jobs", "jobs/daily", "jobs/daily/preview", "blocks/works", "templates/works")
    answers = [author.get(f"/dds/{page}") for page in pages]
    answers += [author.post("/dds/api/exports/daily/runs"), submit(author, "/dds/jobs/daily/edit")]
    for answer in answers:
        assert "meters.yaml: points" in answer.text and "points.vault" not in answer.text
