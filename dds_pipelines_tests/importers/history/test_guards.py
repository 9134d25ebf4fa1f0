"""Deliveries that can be read, but would damage the history, wait until they are accepted."""

import io
import zipfile
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.importers.delivery.name_dates import is_older
from dds_pipelines_tests.importers.conftest import COLUMNS, many, units, zipped


def rows(numbers, key="{}", name="unit", since="2020-01-01"):
    return [f"{key.format(number)};{name};{since}" for number in numbers]


def accept_and_run(register, name="delivery.zip"):
    register.unlock("--accept", name)
    result = register.run()
    assert result.code == 0, result.err
    return result.json["deliveries"][0]


# Older deliveries


def test_an_older_list_does_not_become_current_until_it_is_accepted(register):
    for day in ("13.04.2023", "30.08.2023", "31.12.2023", "18.04.2024"):
        register.deliver(units(f"1;{day};"), f"sp_{day}.zip")
    for result in (register.run("--dry-run"), register.run()):
        assert result.code == 1
        assert "older than sp_18.04.2024.zip" in result.json["deliveries"][2]["error"]
    assert register.current() == [("1", "18.04.2024")] and register.is_locked
    assert "has accepted" in accept_and_run(register, "sp_30.08.2023.zip")["warnings"][0]
    assert register.current() == [("1", "31.12.2023")]


def test_a_name_without_a_date_hides_no_older_one_but_cleaning_does(register):
    register.load(units("1;a;"), "2024-05-01.zip")
    register.load(units("1;b;"), "correction.zip")
    assert "older than 2024-05-01.zip" in register.refuse(units("1;c;"), "z_2024-04-01.zip")
    register.properties("clean.db.enabled=true")
    register.deliver(b"", "cleandb")
    register.unlock()
    assert register.run().code == 0 and register.current() == [("1", "c")]


def test_dates_with_two_readings_warn_unless_the_layout_decides(register):
    register.load(units("1;a;"), "01-02-2024.zip")
    assert "may be older" in register.load(units("1;b;"), "02-01-2024.zip")["warnings"][0]
    register.layout(top={"date_order": "mdy"})
    assert "older than 02-01-2024" in register.refuse(units("1;a;"), "01-02-2024.zip")


FORMATS = ["%Y-%m-%d", "%Y%m%d", "%d.%m.%Y", "%Y_%m_%dT101500", "%d%b%Y", "%B %d, %Y", "%Y/%m/%d/x"]
DAYS = st.dates(date(2000, 1, 1), date(2060, 1, 1))


@given(DAYS, DAYS, st.sampled_from(FORMATS), st.sampled_from(["%d-%m-%Y", "%m%d%Y", "%d.%m.%y"]))
def test_names_are_ordered_as_their_dates_or_not_at_all(first, second, plain, doubtful):
    def judged(form):
        return is_older(f"sor2_{first:{form}}.zip", f"sor2_{second:{form}}.zip")

    assert judged(plain) == (first < second)
    assert judged(doubtful) in (None, first < second)


@pytest.mark.parametrize(
    ("name", "other", "older"),
    [
        ("l_20240501_0800.zip", "l_20240501_1400.zip", True),
        ("l_2024-05-01.zip", "l_2024-05-01T14:00.zip", False),
        ("2024-06-01/l_2023-01-01.zip", "2024-05-01/l_2024-01-01.zip", True),
        ("l_12.2023.zip", "l_01.2024.zip", True),
        ("Liste März 2024.zip", "Liste Mai 2024.zip", True),
        ("l_13.04.2023_10.15.zip", "l_14.04.2023_08.15.zip", True),
        ("batch_00000017.zip", "batch_00000018.zip", False),
        ("market_2023.zip", "l_2024-05-01.zip", False),
    ],
)
def test_what_counts_as_a_date_in_a_name(name, other, older):
    assert is_older(name, other) is older


def test_an_older_member_time_is_a_warning(register):
    def warnings(year):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(zipfile.ZipInfo("units.csv", (year, 1, 1, 0, 0, 0)), units("1;a;"))
        return register.load(buffer.getvalue())["warnings"]

    assert warnings(2023) == warnings(2024) == []
    assert "units.csv is dated 2022-01-01" in warnings(2022)[0]
    assert warnings(1980) == []


# Closed rows


@pytest.mark.parametrize(
    ("before", "after", "refused"),
    [(1, 0, True), (100, 79, True), (100, 80, False), (99, 1, False)],
)
def test_a_delivery_that_looks_cut_off_is_stopped(register, before, after, refused):
    register.load(many(before))
    if refused:
        assert "may be cut off" in register.refuse(many(after))
        register.unlock()
        assert register.run().code == 1
        register.unlock("--accept-shrink", "delivery.zip")
        assert register.run().code == 0
    else:
        register.load(many(after))
    assert len(register.current()) == after


def test_keys_that_lose_their_leading_zeros_are_stopped(register):
    register.load(units(*rows(range(1000), "{:05}")))
    assert register.counts(units(*rows(range(1000), "{:05}", "renamed"))) == (0, 1000, 0)
    assert "1,000 of 1,000 open rows" in register.refuse(many(1000))


def test_a_table_without_a_key_is_judged_by_its_net_loss(register):
    register.layout(key=[])
    register.load(many(100))
    assert register.counts(many(100, "renamed")) == (100, 0, 100)
    assert "21 of 100 open rows" in register.refuse(many(79, "again"))


@pytest.mark.parametrize("place", [{"top": {"max_closed_percent": 60}}, {"max_closed_percent": 60}])
def test_the_layout_sets_how_many_rows_may_close(register, place):
    register.layout(**place)
    register.load(many(300))
    assert register.counts(many(120)) == (0, 0, 180)
    register.refuse(many(47))


# Unparseable columns


def test_a_column_that_stops_parsing_is_stopped_once(register):
    register.load(many(100))
    error = register.refuse(units(*rows(range(100), since="day one")))
    assert '100 of 100 values of "Since"' in error and "day one" not in error
    accept_and_run(register)
    assert register.counts(units(*rows(range(300), since="day two"))) == (200, 100, 0)


@pytest.mark.parametrize(("bad", "refused"), [(20, False), (21, True)])
def test_most_of_a_column_counts_unchanged_values_and_no_empty_ones(register, bad, refused):
    register.layout(columns=COLUMNS | {"Since": {"type": "date", "on_error": "default"}})
    register.properties("field.default.Units.Since=1900-01-01")
    empty = rows(range(40, 200), since="")
    register.load(units(*rows(range(40)), *empty))
    broken = units(*rows(range(bad), since="?"), *rows(range(bad, 40)), *empty)
    (register.refuse if refused else register.load)(broken)


def test_for_sor2_an_unparseable_column_stays_soft(register):
    register.layout(top={"id": "sor2importer"})
    register.load(many(100))
    assert register.counts(units(*rows(range(100), since="day one"))) == (0, 100, 0)


# Accepting and rejecting


def test_one_acceptance_answers_all_the_alarms_that_were_shown(register):
    register.load(many(200), "2024-02-01.zip")
    error = register.refuse(units(*rows(range(50), since="?")), "2024-01-01.zip")
    assert "older than" in error and "cut off" in error and '"Since"' in error
    accept_and_run(register, "2024-01-01.zip")
    assert len(register.current()) == 50


@pytest.mark.parametrize("action", ["--accept-shrink", "--reject"])
@pytest.mark.parametrize("by_an_earlier_release", [False, True])
def test_a_file_that_replaced_the_stopped_one_is_left_alone(
    register, action, by_an_earlier_release
):
    register.load(many(400))
    register.refuse(many(150))
    if by_an_earlier_release:
        lock = register.inbox / "LOCKED"
        lock.write_text("\n".join(lock.read_text().splitlines()[:4]))
    path = register.deliver(many(0))
    result = register.dds("import", "unlock", "register", action, "delivery.zip")
    assert result.code == 2 and "has been replaced" in result.err
    assert path.exists() and register.is_locked
    register.unlock()
    assert register.run().code == 1 and len(register.current()) == 400


def test_a_lock_that_an_earlier_release_wrote_can_be_accepted(register):
    register.load(many(400))
    register.refuse(many(150))
    lock = register.inbox / "LOCKED"
    lock.write_text("\n".join(lock.read_text().splitlines()[:4]))
    accept_and_run(register)


def test_an_acceptance_holds_for_the_same_bytes_and_for_the_next_import(register):
    small = zipped(many(150))
    register.load(many(400))
    register.refuse(small)
    register.deliver(small)
    register.unlock("--accept", "delivery.zip")
    register.refuse(many(1))
    register.unlock()
    register.load(many(400))
    register.refuse(small)
    register.unlock("--accept", "delivery.zip")
    assert register.counts(small) == (0, 0, 250)
