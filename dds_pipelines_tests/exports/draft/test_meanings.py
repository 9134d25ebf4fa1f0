"""Files whose times or units do not mean what they seem to."""

import pytest

from dds_pipelines_tests.exports.draft.test_draft import IN_VIENNA, download, preview


def draft(project, dds, lines, *options):
    return dds("export", "draft", "m", download(project, "\n".join(lines)), *IN_VIENNA, *options)


@pytest.mark.parametrize(
    ("head", "cell", "first", "note"),
    [
        ("Time (UTC+1);kWh", "", "11:00", "not in Europe/Vienna"),
        ("Time GMT-02:00;kWh", "", "14:00", "not in Europe/Vienna"),
        ("Alle Zeiten in UTC\nZeit;kWh", "", "12:00", "not in Europe/Vienna"),
        ("Time;Zone;kWh", "UTC;", "12:00", "not in Europe/Vienna"),
        ("Time;Zone;kWh", "Europe/Lisbon;", "11:00", "not in Europe/Vienna"),
        ("Made at 09:30 UTC\nTime;kWh", "", "10:00", "but the times are read in Europe/Vienna"),
        ("(UTC+01:00) Wien\nTime;kWh", "", "10:00", "If they keep one offset all year"),
    ],
)
def test_a_zone_in_the_file_is_used_or_named(project, dds, head, cell, first, note):
    drafted = draft(project, dds, [head, *(f"2024-06-01 {h}:00;{cell}{h}" for h in (10, 11, 12))])
    assert note in drafted.out
    assert preview(dds, drafted)[0]["timestamp"] == f"2024-06-01T{first}:00+02:00"


def test_one_odd_cell_does_not_hide_a_column_of_zones(project, dds):
    rows = (f"2024-06-01 1{h}:00;{zone};1,5" for h, zone in enumerate(["", "UTC", "utc"]))
    assert "not in Europe/Vienna" in draft(project, dds, ["Time;Z;kWh", *rows]).out


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("start", "clock"),
    [
        (6, lambda h: f"{h % 24:02}:00"),
        (6, lambda h: f"{h % 24:02}:00-{(h + 1) % 24:02}:00"),
        (6, lambda h: f"{h % 24 + 1:02}:00"),
        (0, lambda h: f"{(h + 1) % 24:02}:00"),
    ],
)
def test_times_that_run_past_midnight_under_one_date(project, dds, start, clock, order):
    rows = [f"0{1 + n // 24}.06.2024;{clock(start + n)};{m};{n}" for n in range(48) for m in "AB"]
    lines = ["Tag;Zeit;Meter;kWh", *rows[::order]]
    drafted = draft(project, dds, lines)
    if start or order < 0:
        assert drafted.code != 0 and "--day-start" in drafted.err
        drafted = draft(project, dds, lines, "--day-start", f"0{start}:00")
    assert {(row["timestamp"][8:13], row["value"]) for row in preview(dds, drafted)} == {
        (f"0{1 + (start + n) // 24}T{(start + n) % 24:02}", str(n)) for n in range(48)
    }


@pytest.mark.parametrize(
    ("day", "hours", "is_counted"),
    [
        ("03-31", range(1, 24), True),
        ("03-31", range(23), True),
        ("10-27", range(1, 26), True),
        ("03-31", [1, 2, *range(4, 25)], False),
        ("06-01", [*range(24), *range(24)], False),
    ],
)
def test_hours_counted_through_a_clock_change_are_refused(project, dds, day, hours, is_counted):
    lines = ["Date;Hour;MWh", *(f"2024-{day};{h};{h},5" for h in hours)]
    drafted = draft(project, dds, lines, "--timestamp-marks", "end" if hours[0] else "start")
    assert (drafted.code != 0, "counted from midnight" in drafted.err) == (is_counted, is_counted)


def test_units_are_not_mixed(project, dds):
    rows = [f"2024-06-01 {h:02}:00;{h};{'Wh' if h < 12 else 'kWh'}" for h in range(24)]
    refused = draft(project, dds, ["Zeit;Wert;Einheit;Mehr", *(f"{row};1,5" for row in rows)])
    assert "changes within a series" in refused.err
    found = preview(dds, draft(project, dds, ["Zeit;Wert;Einheit", *rows]))
    assert {(r["variety"], int(r["value"]) < 12) for r in found} == {("Wh", True), ("kWh", False)}


def test_the_last_days_of_months_are_ends(project, dds):
    lines = ["Datum;Stand (kWh)", "31.01.2024;100", "29.02.2024;250", "31.03.2024;450"]
    found = preview(dds, draft(project, dds, lines))
    assert [row["timestamp"][5:10] for row in found] == ["01-01", "02-01", "03-01"]


def test_an_interval_that_changes_for_good_is_not_guessed(project, dds):
    minutes = [*range(0, 9000, 60), *range(9000, 9900, 15)]
    rows = (f"2024-06-{1 + m // 1440:02} {m // 60 % 24:02}:{m % 60:02};1,5" for m in minutes)
    refused = draft(project, dds, ["Start;kWh", *rows])
    assert "interval of 1h, and ends with 15min" in refused.err and "--interval" in refused.err
