"""Generated DATEV exports: for each of three clients, one posting batch a month."""

from collections.abc import Iterator
from datetime import date, datetime, timedelta
from pathlib import Path
from random import Random

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.gateways import read_preset

_CONSULTANT = 29098
_CLIENTS = {10110: 1, 10240: 1, 10385: 7}  # the month in which the fiscal year starts
_ACCOUNTS = {  # of the chart SKR 03
    1000: "Kasse",
    1200: "Bank",
    3400: "Wareneingang 19 % Vorsteuer",
    4210: "Miete",
    4930: "Bürobedarf",
    8400: "Erlöse 19 % USt",
}
_BUSINESS = (  # text, side, account, contra account, typical cents
    ("Ausgangsrechnung", "S", 10000, 8400, 240_000),
    ("Zahlungseingang", "S", 1200, 10000, 235_000),
    ("Eingangsrechnung", "H", 70000, 3400, 150_000),
    ("Überweisung", "H", 1200, 70000, 148_000),
    ("Büromaterial", "H", 1000, 4930, 4_500),
)


def top_up(project_folder: ProjectFolder, now: datetime) -> None:
    """A month's batch appears once the month is over, from January of last year on."""
    root, today = (
        project_folder.private_folder("demo") / "bookkeeping",
        now.astimezone(project_folder.zone).date(),
    )
    for client, first_month in _CLIENTS.items():
        month = date(today.year - 1, 1, 1)
        while (following := (month + timedelta(31)).replace(day=1)) <= today:
            begins = date(month.year - (month.month < first_month), first_month, 1)
            folder, last = root / str(client) / str(begins.year), following - timedelta(1)
            _write(folder / "EXTF_Kontenbeschriftungen.csv", _account_names(client, begins))
            batch = _postings(client, begins, month, last)
            _write(folder / f"EXTF_Buchungsstapel_{month:%Y-%m}.csv", batch)
            month = following


def _write(path: Path, lines: Iterator[str]) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        unfinished.write_bytes("".join(f"{line}\r\n" for line in lines).encode("windows-1252"))
        unfinished.replace(path)


def _first_line(kind: str, client: int, begins: date, made: date, period: str = ";;") -> str:
    return (
        f'"EXTF";700;{kind};{made:%Y%m%d}180000000;;"RE";"";"";{_CONSULTANT};{client};'
        f'{begins:%Y%m%d};4;{period};"";1;0;1;"EUR";;"";;;"03";;;"";""'
    )


def _account_names(client: int, begins: date) -> Iterator[str]:
    yield _first_line('20;"Kontenbeschriftungen";2', client, begins, begins)
    yield "Konto;Kontenbeschriftung;Sprach-ID"
    yield from (f'{number};"{name}";"de-DE"' for number, name in _ACCOUNTS.items())


def _postings(client: int, begins: date, first: date, last: date) -> Iterator[str]:
    titles, chance = read_preset("datev_extf"), Random(f"{client} {first}")
    period = f'{first:%Y%m%d};{last:%Y%m%d};"Buchungen {first:%m/%Y}"'
    yield _first_line('21;"Buchungsstapel";13', client, begins, last, period)
    yield ";".join(titles)
    entries = [(1, "Miete", "H", 1200, 4210, 185_000)]
    for day in sorted(chance.choices(range(1, last.day + 1), k=chance.randint(80, 160))):
        text, side, account, contra, typical = chance.choice(_BUSINESS)
        entries.append((day, text, side, account, contra, round(typical * chance.uniform(0.1, 2))))
    for number, (day, text, side, account, contra, cents) in enumerate(entries, 1):
        yield (
            f'{cents // 100},{cents % 100:02};"{side}";"";;;"";{account};{contra};"";'
            f'{day:02}{first:%m};"{first:%y%m}-{number:03}";"";;"{text}"' + ";" * (len(titles) - 14)
        )
