import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dds_pipelines.exports.config.loader import ConfigLoader
from dds_pipelines.web.forms import fields
from dds_pipelines_tests.web.conftest import form_on, problems_on, submit
from dds_pipelines_tests.web.plant import ADMIN, AUTHOR, JOB, ROOT, STRANGER, request_run

EDIT, NEW = "/dds/jobs/daily/edit", "/dds/new/job"
JOB_FORM = {"name": "mine", "template": "works", "target": "files"}
LOST_SOURCE = """
    kind: sql
    url: sqlite:///lost.db
    catalog: {query: SELECT 1}
    values: {table: t, series_column: s, time_column: t, value_column: v}
"""


def spec_of(plant, name="daily"):
    return ConfigLoader(plant.project_folder).exports.get(name)


def file_of(plant):
    return (plant.root / "config/exports/daily.yaml").read_text()


def test_a_new_job_belongs_to_its_creator_and_starts_inactive(web, plant):
    answer = submit(web.user(STRANGER), NEW, **JOB_FORM, notify="a@example.org; A@example.org")
    assert answer.headers["location"] == "/dds/jobs/mine"
    job = spec_of(plant, "mine")
    assert (job.author, job.active, job.notify) == (STRANGER, False, ("a@example.org",))
    assert web.audit() == [(STRANGER, "create", "export mine")]


def test_saving_changes_only_what_was_edited_and_keeps_comments(web, plant):
    browser, before = web.user(AUTHOR), file_of(plant)
    assert submit(browser, EDIT).status_code == 303
    assert file_of(plant) == before
    submit(browser, EDIT, period="weekly", **{"retry.max_attempts": "4"})
    expected = before.replace("daily ", "weekly").replace("max_attempts: 1", "max_attempts: 4")
    assert file_of(plant).split() == expected.split()


def test_every_fault_is_shown_beside_its_field_and_nothing_is_saved(web, plant):
    before = file_of(plant)
    faults = {"timezone": "Europe/Viena", "start": "soon", "notify": "nobody", "draft": "on"}
    answer = submit(web.user(AUTHOR), EDIT, **faults, **{"retry.max_attempts": "0"})
    problems = problems_on(answer)
    assert problems.keys() == {"timezone", "start", "notify", "active", "retry.max_attempts"}
    assert 'Did you mean "Europe/Vienna"?' in problems["timezone"]
    assert form_on(answer)["start"] == "soon"
    assert answer.status_code == 400 and file_of(plant) == before


def test_a_concurrent_edit_is_noticed_and_can_then_be_overridden(web, plant):
    browser = web.user(AUTHOR)
    stale = form_on(browser.get(EDIT))
    submit(web.user(ADMIN, "admin"), EDIT, description="theirs")
    answer = browser.post(EDIT, data=stale | {"description": "mine"})
    assert answer.status_code == 409 and problems_on(answer) == {"description": "Saved now: theirs"}
    assert spec_of(plant).description == "theirs"
    browser.post(EDIT, data=form_on(answer))
    assert spec_of(plant).description == "mine"


TYPED = st.lists(
    st.sampled_from(["${DDS_DATABASE_URL}", "$", "<b>", ": ", "#", "'", '"', "null", "\n", "&a"])
    | st.characters(codec="utf-8", exclude_characters="\0\r"),
    max_size=5,
).map(lambda parts: "".join(parts).strip())


@pytest.mark.services
def test_what_is_typed_stays_text(web, plant):
    browser = web.user(AUTHOR)

    @settings(max_examples=25)
    @given(TYPED)
    @example("${DDS_DATABASE_URL} $${DDS_DATABASE_URL}")
    @example("</textarea><script>alert(1)</script>")
    @example("a\x85b\u2028c\x1b \ufeff")
    def check(text):
        assert submit(browser, EDIT, notes=text).status_code == 303
        assert spec_of(plant).notes == text
        assert "<script>alert" not in browser.get("/dds/jobs/daily").text

    check()


def test_a_variable_in_the_file_is_neither_shown_nor_lost(web, plant):
    plant.set_variables(DESK="desk@example.org")
    plant.write("config/exports/daily.yaml", JOB + "    notify: ['${DESK}']\n")
    browser = web.user(AUTHOR)
    assert form_on(browser.get(EDIT))["notify"] == "${DESK}"
    submit(browser, EDIT, description="changed")
    assert spec_of(plant).notify == ("desk@example.org",) and "${DESK}" in file_of(plant)


@pytest.mark.parametrize("field", ["name", "template", "target", "timezone"])
def test_no_field_names_a_path_or_a_variable(web, plant, field):
    browser = web.user(AUTHOR)
    for text in ("../sources/meters", "/etc/hostname", "${DDS_DATABASE_URL}", ""):
        answer = submit(browser, NEW, **JOB_FORM | {field: text})
        assert field in problems_on(answer) and "postgresql" not in answer.text
    assert ConfigLoader(plant.project_folder).exports.names == ["daily", "secret"]


def test_a_new_job_cannot_take_the_place_or_the_history_of_another(web, plant):
    plant.write("config/exports/renamed.yaml", JOB + "    id: former-name\n")
    author, stranger = web.user(AUTHOR), web.user(STRANGER)
    number = request_run(author)
    author.post("/dds/jobs/daily/delete")
    assert author.get(f"/dds/api/runs/{number}").json()["state"] == "cancelled"
    for name in ("Secret", "former_name", "daily"):
        assert "name" in problems_on(submit(stranger, NEW, **JOB_FORM | {"name": name}))


def test_only_a_system_admin_sets_or_clears_the_health_flag(web, plant):
    for browser in (web.user(AUTHOR), web.user(ADMIN, "admin")):
        assert submit(browser, EDIT, health_check="on").status_code == 403
        assert submit(browser, NEW, **JOB_FORM, health_check="on").status_code == 403
    submit(web.user(ROOT, "system-admin"), EDIT, health_check="on")
    submit(web.user(AUTHOR), EDIT, health_check="", description="edited")
    assert (spec_of(plant).health_check, spec_of(plant).description) == (True, "edited")


def test_only_an_admin_names_another_author(web, plant):
    assert submit(web.user(AUTHOR), EDIT, author=STRANGER).status_code == 403
    assert submit(web.user(AUTHOR), NEW, **JOB_FORM, author=ROOT).status_code == 403
    submit(web.user(AUTHOR), EDIT, author="")
    assert spec_of(plant).author == AUTHOR
    admin = web.user(ADMIN, "admin")
    assert "no such account" in problems_on(submit(admin, EDIT, author=STRANGER))["author"]
    web.add(STRANGER)
    submit(admin, EDIT, author=STRANGER)
    assert web.user(AUTHOR).get(EDIT).status_code == 403


def test_a_job_holds_nothing_above_its_editor_its_author_or_its_target(web, plant):
    author, admin = web.user(AUTHOR), web.user(ADMIN, "admin")
    vault = {"template": "vault", "target": "safe"}
    assert "your clearance" in problems_on(submit(author, EDIT, **vault))["template"]
    assert "author's clearance" in problems_on(submit(admin, EDIT, **vault))["template"]
    assert "target" in problems_on(submit(admin, "/dds/jobs/secret/edit", target="files"))


def test_an_empty_block_does_not_switch_the_check_off(web, plant):
    plant.write("config/blocks/empty.yaml", {"source": "meters", "points": "nowhere"})
    plant.write("config/templates/mixed.yaml", {"blocks": ["empty", "vault"]})
    answer = submit(web.user(AUTHOR), EDIT, template="mixed", target="safe")
    assert "your clearance" in problems_on(answer)["template"]


def test_while_its_source_is_down_a_job_can_be_edited_but_not_pointed_elsewhere(web, plant):
    plant.write("config/sources/meters.yaml", LOST_SOURCE)
    browser = web.user(AUTHOR)
    assert submit(browser, EDIT, period="weekly").status_code == 303
    assert "cannot be read" in problems_on(submit(browser, EDIT, template="vault"))["template"]


def test_an_author_mends_a_broken_job(web, plant):
    plant.write("config/exports/daily.yaml", JOB.replace("period: daily", "period: dayly"))
    browser = web.user(AUTHOR)
    assert "Did you mean" in browser.get("/dds/jobs/daily").text
    assert "dayly" in browser.get("/dds/jobs").text
    assert web.user(STRANGER).get(EDIT).status_code == 403
    submit(browser, EDIT, period="daily")
    assert spec_of(plant).period == "daily"


def test_the_catalogue_shows_only_what_the_user_is_cleared_for(web, plant):
    def points(browser, **search):
        page = browser.get("/dds/catalogue", params=search).text
        return [name for name in ("river", "mill", "vault") if f"<td>{name}</td>" in page]

    assert points(web.user(STRANGER, clearance="public")) == ["river"]
    assert points(web.user(AUTHOR)) == ["river", "mill"]
    admin = web.user(ADMIN, "admin")
    assert points(admin, **{"where.region": "south"}) == ["mill", "vault"]
    assert points(admin, points="ri*, vault", text="kw") == ["vault"]
    assert "<td>vault</td>" not in web.user(AUTHOR).get("/dds/blocks/vault").text


def test_a_source_that_is_down_is_named_and_the_others_are_searched(web, plant):
    plant.write("config/sources/lost.yaml", LOST_SOURCE)
    page = web.user(AUTHOR).get("/dds/catalogue").text
    assert "lost cannot be read" in page and "<td>mill</td>" in page and "lost.db" not in page


def test_a_block_is_saved_with_its_conditions_and_labels(web, plant):
    url = "/dds/new/block?source=meters&where=unit+%3D+m,+kW&points=river,mill"
    submit(web.user(AUTHOR), url, name="water", labels="river/level = Level = ${HEIGHT}")
    block = ConfigLoader(plant.project_folder).blocks.get("water")
    assert (block.where, block.points) == ({"unit": ("m", "kW")}, ("river", "mill"))
    assert block.labels == {"river/level": "Level = ${HEIGHT}"}


@pytest.mark.parametrize(
    ("url", "form", "message"),
    [
        ("block", {"source": "meters", "points": "nowhere"}, "matches no series"),
        ("block", {"source": "meters", "where": "unit"}, "as name = value"),
        ("template", {"blocks": "vault"}, "above your clearance"),
        ("template", {}, "This field is required"),
    ],
)
def test_a_block_or_template_that_could_not_be_exported_is_refused(web, plant, url, form, message):
    answer = submit(web.user(AUTHOR), f"/dds/new/{url}", name="new", **form)
    assert answer.status_code == 400 and message in answer.text
    assert not list(plant.root.glob("config/*/new.*"))


def test_what_is_in_use_cannot_be_deleted(web, plant):
    browser = web.user(AUTHOR)
    steps = ["blocks/works", "templates/works", "jobs/daily", "templates/works", "blocks/works"]
    codes = [browser.post(f"/dds/{step}/delete").status_code for step in steps]
    assert codes == [400, 400, 303, 303, 303]


@given(st.lists(st.text(' ,"a=*ä').map(str.strip).filter(bool), min_size=1))
def test_a_list_reads_back_as_it_is_shown(entries):
    assert fields.LIST.read(fields.LIST.show(entries)) == entries


def test_a_block_gets_a_calculation_which_the_preview_shows(web, plant):
    browser, edit = web.user(AUTHOR), "/dds/blocks/works/edit"
    interval, function = "resample.interval", "resample.function"
    daily = {interval: "1d", function: "sum"}
    assert problems_on(submit(browser, edit, **{interval: "1d"})).keys() == {function}
    assert (
        "do not add up"
        in problems_on(submit(browser, edit, **daily | {interval: "5min"}))[interval]
    )
    assert "different units" in problems_on(submit(browser, edit, sum_as="a/b"))["sum_as"]
    assert submit(browser, edit, **daily, factor="0.5", exclude="mill").status_code == 303
    assert (
        submit(browser, EDIT, day_start="6:00", min_completeness_percent="99.5").status_code == 303
    )
    assert spec_of(plant).min_completeness_percent == 99.5
    plant.write("config/targets/files.yaml", {"kind": "files", "directory": "out", "format": "csv"})
    file = browser.get("/dds/jobs/daily/preview/download?from=2024-05-01&to=2024-05-02")
    assert file.text.splitlines()[1:] == ["river,level,2024-05-01T06:00:00+00:00,144.000"]
    assert submit(browser, edit, **dict.fromkeys(daily, "")).status_code == 303
    assert "resample" not in (plant.root / "config/blocks/works.yaml").read_text()
