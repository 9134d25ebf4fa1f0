import dagster as dg
import httpx
import pytest

from dds_pipelines.defs.build import own_definitions
from dds_pipelines.defs.importers import wire
from dds_pipelines.importers import load_importer
from dds_pipelines.operations.scaffold import create_project
from dds_pipelines_tests.conftest import SampleProject
from dds_pipelines_tests.importers.conftest import Register, units, zipped
from dds_pipelines_tests.live import command, eventually, live_platform

UNITS = dg.AssetKey(["importers", "register", "Units"])


def execute(register):
    job = own_definitions(register.project.project_folder).resolve_job_def("importer_register")
    result = job.execute_in_process(raise_on_error=False)
    checks = [(check.check_name, check.passed) for check in result.get_asset_check_evaluations()]
    return result, checks


def test_each_delivery_shows_its_counts_and_checks(register):
    register.deliver(units("1;a;", "2;b;"), "1.zip")
    register.deliver(units("1;x;secret", "3;c;"), "2.zip")
    result, checks = execute(register)
    assert result.success
    _, last = (event.materialization for event in result.get_asset_materialization_events())
    counts = [last.metadata[name].value for name in ("new", "changed", "closed", "unreliable")]
    assert (last.asset_key, counts) == (UNITS, [1, 1, 1, 1])
    assert checks[3:] == [("headers", True), ("fields", False), ("row_count", True)]
    assert "secret" not in repr(result.all_events)
    result, repeated = execute(register)
    assert result.success and sorted(repeated) == sorted(checks[3:])


def test_executing_the_checks_imports_nothing(register):
    register.deliver(units("1;a;"))
    job = own_definitions(register.project.project_folder).resolve_job_def("importer_register")
    checks = {dg.AssetCheckKey(UNITS, "fields")}
    assert (
        job.get_subset(asset_selection=set(), asset_check_selection=checks)
        .execute_in_process()
        .success
    )
    assert list(register.inbox.iterdir())


def test_a_hard_error_fails_the_run_and_its_check_without_quoting_data(register):
    register.deliver(units("secret;a;", "secret;b;"))
    result, checks = execute(register)
    assert not result.success and checks == [("fields", False)] and register.is_locked
    assert "secret" not in repr(result.all_events)
    assert "Inbox is locked" in repr(execute(register)[0].all_events)


def test_an_undo_shows_as_a_change_of_the_table(register, ledger):
    register.load(units("1;a;"))
    register.dds("import", "undo", "register", "--yes")
    folder = register.project.project_folder
    (undo,) = ledger.history("importer", "register", 1)
    (event,) = wire(folder, load_importer(folder, "register")).events(undo, None)
    assert (event.asset_key, event.metadata["action"].value) == (UNITS, "undo") and event.tags


@pytest.mark.services
def test_a_live_platform_goes_from_ok_through_500_and_unlock_back_to_ok(server, tmp_path):
    root = create_project(tmp_path / "live").root
    register = Register(SampleProject(root, server.new_database()), None)
    register.properties(period=1)
    with live_platform(root) as platform:

        def page(name="register"):
            answer = httpx.get(f"{platform.url}/{name}/status", timeout=30)
            assert answer.headers["content-type"].startswith("text/plain")
            return answer.status_code, *answer.text.splitlines()

        assert page("sor2importer") == page() == (200, "OK", "Last import: Never run")
        register.deliver(units("1;a;"))
        eventually(lambda: page()[2].endswith("SUCCESS") and not list(register.inbox.iterdir()))
        register.deliver(zipped(units("1;lost;"))[:60], "a.zip")
        register.deliver(units("1;b;"), "b.zip")
        eventually(lambda: page()[2].endswith("FAILURE"))
        assert page()[:2] == (500, f"Inbox is locked: Inbox[{register.inbox}]")
        assert register.current() == [("1", "a")]
        assert command(root, "import", "unlock", "register", "--reject", "a.zip").returncode == 0
        eventually(lambda: page()[2].endswith("SUCCESS"))
        assert page()[:2] == (200, "OK") and register.current() == [("1", "b")]
        query = """{ runsOrError(filter: {pipelineName: "importer_register"}) {
                       ... on Runs { results { status } } } }"""
        expected = [{"status": state} for state in ("SUCCESS", "FAILURE", "SUCCESS")]
        eventually(lambda: platform.graphql(query)["runsOrError"]["results"] == expected, 30)
