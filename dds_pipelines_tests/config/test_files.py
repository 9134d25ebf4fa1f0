from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.config.editing import EditedMeanwhile, edit_file
from dds_pipelines.config.folder import ConfigFolder, hash_files
from dds_pipelines.config.model import SecretUrl, Spec, ZoneName
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.config.variables import escape_variables, expand
from dds_pipelines.core.errors import InvalidConfig, UsageError


class Thing(Spec):
    period: Literal["daily", "weekly"] = "daily"
    timezone: ZoneName = "UTC"
    count: int = 1
    active: bool = False
    codes: tuple[str, ...] = ()
    url: SecretUrl | None = None


@pytest.fixture
def read(tmp_path):
    def read(content, name="thing.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return ProjectFolder(tmp_path).load(path, Thing)

    return read


def problems(read, *arguments):
    with pytest.raises(InvalidConfig) as caught:
        read(*arguments)
    return [str(problem) for problem in caught.value.problems]


def test_all_problems_come_at_once_with_file_field_and_remedy(read):
    text = "period: dayly\ntimezone: Europe/Viena\ncuont: 2\nactive: maybe\nurl: ${NO_SUCH_URL}"
    assert problems(read, text) == [
        "thing.yaml: url: The variable NO_SUCH_URL is not set. "
        "Set it in the environment or in the project's .env.",
        'thing.yaml: period: "dayly" is unknown. Did you mean "daily"?',
        'thing.yaml: timezone: "Europe/Viena" is not a time zone. Did you mean "Europe/Vienna"?',
        'thing.yaml: active: "maybe" does not fit. '
        "It should be a valid boolean, unable to interpret input.",
        'thing.yaml: cuont: This field is unknown. Did you mean "count"?',
    ]


def test_values_mean_what_they_say_whatever_yaml_would_guess(read):
    assert read("codes: [NO, 0100, 02:30, 1.10, 1e3]").codes == (
        "NO",
        "0100",
        "02:30",
        "1.10",
        "1e3",
    )


def test_json_and_windows_files_read_alike(read):
    expected = read("count: 3\nactive: true\ncodes: [1.10]")
    assert read(b"\xef\xbb\xbfcount: 3\r\nactive: yes\r\ncodes: [1.10]\r\n") == expected
    assert read('{\t"count": 3, "active": true, "codes": [1.10]}', "thing.json") == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("count: 1\ncount: 2", 'line 2: Invalid YAML: the key "count" occurs twice'),
        ("count: 1\n\turl: x", "line 2: Invalid YAML"),
        ("- a\n- b", "not a set of fields"),
        ("codes: &a [*a]", "over 50 levels"),
        ("codes: " + "[" * 200_000, "nesting depth"),
        ("codes: [Größe]".encode("cp1252"), "not UTF-8"),
        ("count: !!python/name:os.system", "Invalid YAML"),
    ],
    ids=range(7),
)
def test_a_damaged_file_names_the_cause(read, content, cause):
    assert cause in problems(read, content)[0]


def test_a_variable_comes_from_the_environment_before_dotenv(read, tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("A=1\nB=pa$$${A}\n")
    monkeypatch.setenv("A", "7")
    thing = read('count: ${A}\ncodes: ["${B}", "$${A}"]')
    assert (thing.count, thing.codes) == (7, ("pa$$${A}", "${A}"))


def test_no_message_quotes_a_variable_or_a_broken_line(read, monkeypatch):
    monkeypatch.setenv("HIDDEN", "tiger-lily")
    said = problems(
        read, "count: ${HIDDEN}\nperiod: ${HIDDEN}\ntimezone: ${HIDDEN}\nurl: ${HIDDEN}"
    )
    said += problems(read, "url: tiger-lily: {")
    assert len(said) == 5 and "tiger-lily" not in "".join(said)


@given(st.text(alphabet="${}A_ x"))
def test_escaped_text_reads_back_unchanged(text):
    assert expand(escape_variables(text), lambda name: "secret") == (text, [])


@pytest.mark.services
def test_one_broken_file_leaves_its_neighbours_alone(project):
    project.write("config/things/good.yaml", "count: 2")
    project.write("config/things/bad.yml", "count: x")
    things = ConfigFolder(project.project_folder, "things", "thing", Thing)
    assert things.get("good").count == 2
    assert [problem.file for problem in things.problems()] == ["config/things/bad.yml"]
    with pytest.raises(UsageError, match='Did you mean "good"'):
        things.get("god")


def test_a_missing_mail_password_stops_only_mail(project):
    project.write("config/platform.yaml", "timezone: Asia/Tokyo\nmail:\n  password: ${NO_SUCH}")
    assert project.project_folder.settings.timezone == "Asia/Tokyo"
    with pytest.raises(InvalidConfig, match="NO_SUCH"):
        _ = project.project_folder.settings.mail


def test_a_misspelt_section_never_falls_back_to_its_default(project):
    project.write("config/platform.yaml", "retension: {export_days: 90}")
    with pytest.raises(InvalidConfig, match='Did you mean "retention"'):
        _ = project.project_folder.settings.retention


def test_an_edit_keeps_comments_and_notices_another_editor(project):
    text = "# why\nactive: false   # off\n"
    text += "codes: [0100, NO, 1.10, +49, TRUE, 2024-13-45, 1234567890123456.90]\n"
    path = project.write("config/things/a.yaml", text)
    seen = hash_files(path)
    edit_file(project.project_folder, path, {"active": True}, expected_hash=seen)
    assert path.read_text() == text.replace("false", "true ")
    with pytest.raises(EditedMeanwhile):
        edit_file(project.project_folder, path, {"count": 2}, expected_hash=seen)
