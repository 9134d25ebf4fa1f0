"""Known values are written in random layouts, and the drafted job must give them back."""

import os
import random
from datetime import UTC, datetime, timedelta

import pytest

from dds_pipelines_tests.exports.conftest import VIENNA
from dds_pipelines_tests.exports.draft.test_draft import IN_VIENNA, download, preview

# The header, and a row's cells from its start `s`, its end `e`, and Unix time `u`.
TIMES = [
    ("Zeit", "{s:%d.%m.%Y %H:%M}"),
    ("Zeit", "{e:%d.%m.%Y %H:%M}"),
    ("Datum;Zeit", "{s:%d.%m.%y;%H:%M:%S}"),
    ("Datum;Zeit", "{e:%Y-%m-%d;%H:%M}"),
    ("Datum;von;bis", "{s:%d.%m.%Y;%H:%M};{e:%H:%M}"),
    ("End;Start", "{e:%m/%d/%Y %I:%M %p};{s:%m/%d/%Y %I:%M %p}"),
    ("Period", "{s:%d/%m/%Y %H:%M} - {e:%d/%m/%Y %H:%M}"),
    ("Tag;Zeitraum", "{s:%d.%m.%Y;%H:%M}-{e:%H:%M}"),
    ("time", "{e:%Y-%m-%dT%H:%M%z}"),
    ("time", "{u}"),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("MODEL_SEEDS", len(TIMES)))))
def test_a_day_comes_back_whole_from_any_layout(project, dds, seed):
    chance, (header, cells) = random.Random(seed), TIMES[seed % len(TIMES)]
    day = datetime(2024, *chance.choice([(3, 31), (10, 27), (6, 15)]), tzinfo=VIENNA)
    step = timedelta(minutes=chance.choice([10, 15, 30, 60]))
    first, end = day.astimezone(UTC), (day + timedelta(1)).astimezone(UTC)
    starts = [first + n * step for n in range((end - first) // step)]
    truth = {(m, start): f"{chance.randrange(9999) / 100:.2f}" for m in "AB" for start in starts}
    in_rows, mark = chance.random() < 0.5, chance.choice(".,")

    def row(start, *values):
        s, e = start.astimezone(VIENNA), (start + step).astimezone(VIENNA)
        rest = ";".join(values).replace(".", mark)
        return f"{cells.format(s=s, e=e, u=int(start.timestamp()))};{rest}\n"

    rows = [row(start, truth["A", start], truth["B", start]) for start in starts]
    if in_rows:
        rows = [row(start, meter, value) for (meter, start), value in truth.items()]
    above = chance.choice(["", "Export\n\n", "Customer;4711\n\n"])
    text = f"{above}{header};{'Name;kWh' if in_rows else 'A;B'}\n{''.join(rows)}"
    found = preview(dds, dds("export", "draft", "m", download(project, text), *IN_VIENNA))
    assert [
        (r["point" if in_rows else "variety"], datetime.fromisoformat(r["timestamp"]), r["value"])
        for r in found
    ] == [(*key, value) for key, value in truth.items()]
