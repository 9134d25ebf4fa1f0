import math
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from dds_pipelines.core.errors import BadData
from dds_pipelines.tabular.columns import SQL_TYPES, Column, Notation
from dds_pipelines.tabular.parsing import ColumnParser

BAD = "<unparseable>"


def parse(kind, cells, batch_size=None, **notation):
    cells = cells if isinstance(cells, pa.Array) else pa.array(cells, pa.string())
    size = batch_size or max(len(cells), 1)
    batches = [cells[start : start + size] for start in range(0, max(len(cells), 1), size)]
    parser = ColumnParser(Column("c", kind), Notation(**notation), lambda: batches)
    results = []
    for batch in batches:
        values, invalid = parser.parse(batch)
        assert values.type == parser.column.arrow_type
        pairs = zip(values.to_pylist(), invalid.to_pylist(), strict=True)
        results += [BAD if bad else value for value, bad in pairs]
    return results


@pytest.mark.parametrize(
    ("kind", "written", "value"),
    [
        ("decimal", "9.10", "9.10"),
        ("decimal", "9,10", "9.10"),
        ("decimal", "0.123", "0.123"),
        ("decimal", "1234,567", "1234.567"),
        ("decimal", "1.234.567", "1234567"),
        ("decimal", "-1,234.50", "-1234.50"),
        ("decimal", "1\u202f234,5", "1234.5"),
        ("decimal", "1’234.5", "1234.5"),
        ("decimal", "(9.10)", "-9.10"),
        ("decimal", "9,10-", "-9.10"),
        ("decimal", "−.5", "-0.5"),
        ("decimal", "+007.", "7"),
        ("decimal", "1.5E-3", "0.0015"),
        ("decimal", "1" * 90 + ".10", "1" * 90 + ".10"),
        *[
            ("decimal", bad, BAD)
            for bad in ("1,23,4", "12 34", "NaN", "-", "+-1", "(-1)", "1e9999")
        ],
        ("integer", '="21000016006"', 21000016006),
        ("integer", "12.0", 12),
        ("integer", "9223372036854775807", 2**63 - 1),
        *[
            ("integer", bad, BAD)
            for bad in ("9223372036854775808", "0x10", "1.5", "2.1E+10", "1-2")
        ],
        ("float", "0,30000000000000004", 0.1 + 0.2),
        ("float", "-Infinity", -math.inf),
        ("float", "1e999", BAD),
        ("boolean", " TRUE", True),
        ("boolean", "Nej", False),
        ("boolean", "2", BAD),
        ("text", '="0800"', "0800"),
        ("text", "362,1", "362,1"),
        ("text", " Mu\u0308ller\r\nWien\u00a0", "Müller\nWien"),
        ("text", "=A1", "=A1"),
        ("json", '{"a": 1.10}', '{"a": 1.10}'),
        ("json", "{", BAD),
        *[
            ("date", written, date(2024, 3, 13))
            for written in (
                *(
                    "2024-03-13",
                    "2024/3/13",
                    "13.03.2024",
                    "13. 3. 2024",
                    "13-03-2024",
                    "3/13/2024",
                ),
                *("13 Mar 2024", "13. März 2024", "March 13th, 2024", "13-MAR-2024", "20240313"),
                "2024-03-13T00:00:00+01:00",
            )
        ],
        ("date", "01.02.2024", date(2024, 2, 1)),
        ("date", "05/05/2024", date(2024, 5, 5)),
        ("date", "0007-01-05", date(7, 1, 5)),
        *[
            ("date", bad, BAD)
            for bad in (
                "31.02.2024",
                "2023-02-29",
                "0000-01-01",
                "2009",
                "2001?",
                "1.2.24",
                "45306",
            )
        ],
        ("timestamp", "2024-12-31 23:59:59.9999999", datetime(2024, 12, 31, 23, 59, 59, 999999)),
        ("timestamp", "1/13/2024 12:05 AM", datetime(2024, 1, 13, 0, 5)),
        ("timestamp", "31.12.2024 24:00", datetime(2025, 1, 1)),
        *[
            ("timestamp", f"2024-01-01 {bad}", BAD)
            for bad in ("24:01", "10:60", "13:00 pm", "10:00Z")
        ],
        ("timestamptz", "13.01.2024 10:00 -0530", datetime(2024, 1, 13, 15, 30, tzinfo=UTC)),
    ],
)
def test_a_value_as_people_write_it(kind, written, value):
    assert parse(kind, [written, None, " "]) == [value, None, BAD if kind == "json" else None]


@pytest.mark.parametrize("kind", SQL_TYPES)
def test_columns_without_values_keep_their_type(kind):
    assert parse(kind, []) == []
    assert parse(kind, [None]) == [None]


@pytest.mark.parametrize(
    ("kind", "cells", "setting"),
    [
        ("decimal", ["7", "1.234"], "decimal"),
        ("integer", ["7", "1,234"], "decimal"),
        ("decimal", ["1.5", "1.234", "1,5"], "decimal"),
        ("date", ["2024-01-13", "01/02/2024"], "date_order"),
        ("date", ["13/01/2024", "01/02/2024", "01/13/2024"], "date_order"),
        ("timestamptz", ["2024-01-01 10:00Z", "2024-01-01 10:00"], "timezone"),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 9])
def test_a_value_with_two_readings_names_the_setting(kind, cells, setting, batch_size):
    with pytest.raises(BadData) as refusal:
        parse(kind, cells, batch_size)
    assert f'"{cells[1]}"' in str(refusal.value)
    assert f"`{setting}`" in str(refusal.value)


def test_a_later_batch_settles_an_earlier_one():
    assert parse("decimal", ["1.234", "7", "2,5"], 1) == ["1234", "7", "2.5"]
    assert parse("date", ["01/02/2024", "01/13/2024"], 1) == [date(2024, 1, 2), date(2024, 1, 13)]


def test_a_setting_decides_and_what_contradicts_it_is_unparseable():
    assert parse("decimal", ["1.234", "1.5"], decimal=",") == ["1234", BAD]
    assert parse("date", ["01/02/2024", "13/01/2024"], date_order="mdy") == [date(2024, 1, 2), BAD]
    assert parse("date", ["010224", "310224"], time_format="%d%m%y") == [date(2024, 2, 1), BAD]
    assert parse("decimal", ["n/a", "1"], missing=["n/a"]) == [None, "1"]
    assert parse("text", [' ="1" '], exact_text=True) == [' ="1" ']


def test_values_of_one_shape_are_still_judged_by_their_own_digits():
    assert parse("decimal", ["1.234", "0.234", "-0.234", "01.5", "-01.5", "10.5"]) == [
        *("1.234", "0.234", "-0.234", "1.5", "-1.5", "10.5")
    ]
    assert parse("date", ["29.02.2024", "29.02.2023", "20240229", "18990101"]) == [
        *(date(2024, 2, 29), BAD, date(2024, 2, 29), BAD)
    ]
    midnights = ["1.2.2024 00:00", "1.2.2024 10:00"]
    assert parse("date", midnights, time_format="%d.%m.%Y 00:00") == [date(2024, 2, 1), BAD]


def test_times_that_a_clock_change_skips_or_repeats_are_not_moved():
    cells = ["2024-03-31 02:30", "2024-10-27 02:30", "2024-10-27 02:30+02:00", "2024-10-27 03:00"]
    summer, winter = (datetime(2024, 10, 27, *at, tzinfo=UTC) for at in ((0, 30), (2, 0)))
    assert parse("timestamptz", cells, timezone="Europe/Vienna") == [BAD, BAD, summer, winter]


def test_typed_cells_ignore_the_local_notation():
    assert parse("decimal", pa.array([1.234, 1e-7]), decimal=",") == ["1.234", "0.0000001"]
    assert parse("decimal", pa.array([Decimal("9.100")])) == ["9.100"]
    assert parse("integer", pa.array([1e15, 2.1e10, 1.5])) == [10**15, 21 * 10**9, BAD]


def test_typed_cells_of_another_width_or_unit_keep_their_value():
    assert parse("integer", pa.array([7, None], pa.int8())) == [7, None]
    assert parse("integer", pa.array([7, 2**63], pa.uint64())) == [7, BAD]
    in_vienna = pa.array([0, None], pa.timestamp("ms", "Europe/Vienna"))
    assert parse("timestamptz", in_vienna) == [datetime(1970, 1, 1, tzinfo=UTC), None]
    assert parse("timestamp", in_vienna) == [BAD, None]
    assert parse("timestamp", pa.array([1999], pa.timestamp("ns"))) == [
        datetime(1970, 1, 1, microsecond=1)
    ]
    assert parse("timestamp", pa.array([3 * 10**11], pa.timestamp("s"))) == [BAD]


def test_nul_characters_are_removed_and_counted():
    parser = ColumnParser(Column("c"))
    assert parser.parse(pa.array(["a\0\0", "b"])).values.to_pylist() == ["a", "b"]
    assert parser.nul_values == 1


@pytest.mark.parametrize(
    "bad", [{"time_format": "%d.%m"}, {"time_format": "%Y%q"}, {"timezone": "X"}]
)
def test_a_notation_that_cannot_work_is_refused(bad):
    with pytest.raises(ValidationError):
        Notation(**bad)


def outcome(*arguments):
    try:
        return parse(*arguments)
    except BadData:
        return "refused"


TRICKY = ["1.234", "1,234", "2.5", "2,5", "7", "1.234,5", "x", None, "01/02/2024", "13/01/2024"]


@given(
    st.sampled_from(["decimal", "integer", "date"]),
    st.lists(st.sampled_from([*TRICKY, "01/13/2024", "2024-01-02", "007", "1.000"]), max_size=6),
    st.integers(1, 3),
)
def test_batch_boundaries_never_change_the_result(kind, cells, batch_size):
    assert outcome(kind, cells, batch_size) == outcome(kind, cells)


@given(st.sampled_from(list(SQL_TYPES)), st.lists(st.text('0129-+.,:/ eTZ()="ä\0', max_size=12)))
def test_no_text_crashes_a_parser(kind, cells):
    assert len(parse(kind, cells, decimal=",", date_order="dmy", timezone="UTC")) == len(cells)


DECIMALS = st.builds(
    lambda units, scale: Decimal(f"{units}e-{scale}"),
    st.integers(-(10**6), 10**6) | st.integers(-(10**80), 10**80),
    st.just(2) | st.integers(0, 25),
)


@given(st.lists(DECIMALS, max_size=8), st.sampled_from([".,", ",.", ", ", ".'"]))
def test_decimals_keep_every_digit(numbers, marks):
    written = [f"{number:,f}".translate(str.maketrans(".,", marks)) for number in numbers]
    parsed = parse("decimal", written, decimal=marks[0])
    assert parsed == [f"{number:f}" for number in numbers]


@given(
    st.lists(st.datetimes(datetime(1000, 1, 2), datetime(9999, 12, 30)), max_size=5),
    st.integers(0, 14 * 60) | st.sampled_from(range(-12 * 60, 0, 30)),
    st.sampled_from(
        ["%Y-%m-%dT%H:%M:%S.%f%z", "%d.%m.%Y %H:%M:%S,%f %z", "%b %d, %Y %I:%M:%S.%f %p %z"]
    ),
)
def test_any_moment_is_read_back(moments, minutes, time_format):
    moments = [moment.replace(tzinfo=timezone(timedelta(minutes=minutes))) for moment in moments]
    written = [moment.strftime(time_format) for moment in moments]
    assert parse("timestamptz", written) == moments
    assert parse("timestamptz", written, time_format=time_format) == moments
    assert parse("date", written) == [moment.date() for moment in moments]


@pytest.mark.parametrize("stored", [pa.int32(), pa.int64(), pa.float64()])
@pytest.mark.parametrize("kind", ["integer", "float"])
def test_a_typed_cell_may_stand_for_no_value(kind, stored):
    assert parse(kind, pa.array([-999, 5], stored), missing=["-999"]) == [None, 5]


def test_an_id_that_was_stored_as_a_float_keeps_its_digits_as_text():
    ids = pa.array([12345678901.0, -999999999999999.5, 1e16, None])
    assert parse("text", ids) == ["12345678901", "-999999999999999.5", "1e+16", None]


@pytest.mark.parametrize("day", ["2024-05-01", "01.05.2024"])
@pytest.mark.parametrize(
    "periods", ["09:00-10:00", "23:00-00:00", "00:00-00:15 12:00-13:00", "22:00-06:00 06:00-14:00"]
)
def test_the_end_of_a_period_is_not_read_as_an_offset(day, periods):
    cells = [f"{day} {period}" for period in periods.split()]
    assert parse("timestamptz", cells, batch_size=1) == [BAD] * len(cells)


@pytest.mark.parametrize(
    ("cells", "notation"),
    [
        (["2024-05-01T09:00-10:00"], {}),
        (["2024-05-01 09:00:00-10:00"], {}),
        (["2024-05-01 09:00-10:00", "2024-05-01 11:00-10:00"], {}),
        (["2024-05-01 09:00-10:00"], {"time_format": "%Y-%m-%d %H:%M%z"}),
    ],
)
def test_an_offset_that_cannot_be_a_period_is_read(cells, notation):
    first = parse("timestamptz", cells, batch_size=1, **notation)[0]
    assert first == datetime(2024, 5, 1, 19, tzinfo=UTC)


@pytest.mark.parametrize("kind", ["integer", "decimal", "float"])
@pytest.mark.parametrize(
    "cells",
    [
        ["-999", "-999.0", "-9.99e2", "999"],
        ["-999,00", "999-", "-0999", "999"],
        pa.array([Decimal("-999.0")] * 3 + [Decimal(999)]),
    ],
)
@pytest.mark.parametrize("marker", ["-999", "-999.0"])
def test_a_missing_number_is_missing_in_every_format(kind, cells, marker):
    *missing, other = parse(kind, cells, missing=[marker])
    assert (missing, float(other)) == ([None] * 3, 999)


@pytest.mark.parametrize(
    ("kind", "cell", "marker"),
    [
        ("text", "-999.0", "-999"),
        ("decimal", "0", "00000000"),
        ("decimal", "9.9990", "9.999"),
        ("decimal", "-999.00000000000000000001", "-999"),
    ],
)
def test_a_value_that_only_resembles_a_missing_one_stays(kind, cell, marker):
    assert parse(kind, [cell], missing=[marker]) == [cell]


@pytest.mark.parametrize("kind", ["date", "timestamp", "timestamptz"])
def test_a_stored_time_beyond_the_year_9999_is_unparseable(kind):
    column = Column("day", kind)
    far = 3_000_000 if kind == "date" else 3_000_000 * 86400 * 10**6
    parsed = ColumnParser(column).parse(pa.array([0, far, -far, None], column.arrow_type))
    assert parsed.invalid.to_pylist() == [False, True, True, False]
