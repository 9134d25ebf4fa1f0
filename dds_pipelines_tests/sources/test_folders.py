import pytest

from dds_pipelines.sources.folders import find_files

NAMES = ("a.csv", "b [1].csv", "A.CSV", "~$a.csv", "in/a.csv", "in/deep/a.csv", "other/a.txt")


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("*.csv", ["a.csv", "b [1].csv"]),
        ("b [1].csv", ["b [1].csv"]),
        ("*/a.*", ["in/a.csv", "other/a.txt"]),
        ("in/**/a.csv", ["in/a.csv", "in/deep/a.csv"]),
        ("**/deep/*", ["in/deep/a.csv"]),
        ("absent/*.csv", []),
    ],
)
def test_files_are_found_by_relative_and_absolute_patterns(tmp_path, pattern, found):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    expected = [tmp_path / name for name in found]
    assert find_files(tmp_path, pattern) == expected
    assert find_files(tmp_path / "in", f"{tmp_path}/{pattern}") == expected
