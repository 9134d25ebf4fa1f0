"""Seeded postings, and the forms in which files and APIs hold them."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from random import Random
from string import ascii_uppercase
from zipfile import ZIP_DEFLATED, ZipFile

COLUMNS = {
    "id": "integer",
    "account": "text",
    "day": "date",
    "amount": "decimal",
    "tax": "decimal",
    "currency": "text",
    "document": "text",
    "description": "text",
    "cleared": "boolean",
    "entered": "timestamptz",
}
TEXTS = ("Ausgangsrechnung Müller GmbH", "Miete Lager", "Zahlungseingang", "Büromaterial und Porto")
# Values of these types are written without quotes.
AS_JSON = "{{%s}}" % ",".join(  # noqa: UP031
    f'"{name}":{{}}' if kind in ("integer", "decimal", "boolean") else f'"{name}":"{{}}"'
    for name, kind in COLUMNS.items()
)
GERMAN_MARKS = str.maketrans(",.", ".,")

Posting = tuple[str, ...]


def postings(count: int) -> Iterator[Posting]:
    chance = Random(7)
    days = [str(date(2024, 1, 1) + timedelta(n)) for n in range(366)]
    for number in range(count):
        cents, day = chance.randrange(-(10**7), 10**8), chance.choice(days)
        yield (
            *(str(number), f"{chance.randrange(9000):04}", day),
            *(str(Decimal(cents).scaleb(-2)), str(Decimal(cents // 5).scaleb(-2)), "EUR"),
            *(f"RE-{number // 3}", chance.choice(TEXTS), chance.choice(("true", "false"))),
            f"{day}T{number % 24:02}:{number % 60:02}:00Z",
        )


def as_json(row: Posting) -> str:
    return AS_JSON.format(*row)


def as_nested_json(row: Posting) -> str:
    lines = f'[{{"id":1,"net":{row[3]},"tags":["a","b"]}},{{"id":2,"net":{row[4]},"tags":[]}}]'
    return f'{as_json(row)[:-1]},"lines":{lines},"party":{{"name":{json.dumps(row[7])}}}}}'


def as_sparse_json(row: Posting) -> str:
    some = ",".join(f'"note_{(int(row[0]) * step) % 20 + 20 * step}":"x"' for step in (3, 1, 2))
    return f'{{{some},"id":{row[0]},"day":"{row[2]}","amount":{row[3]}}}'


def in_german(row: Posting) -> Posting:
    day = f"{row[2][8:]}.{row[2][5:7]}.{row[2][:4]}"
    amounts = (f"{Decimal(amount):,}".translate(GERMAN_MARKS) for amount in row[3:5])
    text = row[7].replace(" ", "\r\n", row[0].endswith("0"))
    return (
        *(row[0], f'"{row[1]}"', day, *amounts, '"EUR"', f'"{row[6]}"', f'"{text}"'),
        *("WAHR" if row[8] == "true" else "FALSCH", f"{day} {row[9][11:19]}"),
    )


def write_csv(
    path: Path, rows: Iterable[Posting], names: Iterable[str] = COLUMNS, *, german: bool = False
) -> Path:
    """Returns the folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    mark, end, encoding = (";", "\r\n", "cp1252") if german else (",", "\n", "utf-8")
    with path.open("w", encoding=encoding, newline="") as file:
        file.write(mark.join(names) + end)
        file.writelines(mark.join(row) + end for row in rows)
    return path.parent


def write_workbook(path: Path, rows: Sequence[Posting]) -> None:
    """As Excel saves one, with shared strings and day numbers. Times lose their zone (UTC)."""
    strings: dict[str, int] = {}

    def shared(text: str) -> str:
        return f' t="s"><v>{strings.setdefault(text, len(strings))}'

    def days(text: str) -> float:
        return (datetime.fromisoformat(text.rstrip("Z")) - datetime(1899, 12, 30)) / timedelta(1)

    spellings: dict[str, Callable[[str], str]] = {
        "text": shared,
        "date": lambda text: f' s="1"><v>{days(text):.0f}',
        "timestamptz": lambda text: f' s="2"><v>{days(text)}',
        "boolean": lambda text: f' t="b"><v>{text == "true":d}',
    }
    body = [spellings.get(kind, "><v>{}".format) for kind in COLUMNS.values()]
    spec = "http://schemas.openxmlformats.org"
    main, relation = f"{spec}/spreadsheetml/2006/main", f"{spec}/officeDocument/2006/relationships"
    link = (
        f'<Relationships xmlns="{spec}/package/2006/relationships">'
        f'<Relationship Id="a" Type="{relation}/%s" Target="%s"/></Relationships>'
    )
    with ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1) as book:
        book.writestr("_rels/.rels", link % ("officeDocument", "xl/workbook.xml"))
        book.writestr("xl/_rels/workbook.xml.rels", link % ("worksheet", "worksheets/sheet1.xml"))
        book.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns="{main}" xmlns:r="{relation}">'
            '<sheets><sheet name="Postings" sheetId="1" r:id="a"/></sheets></workbook>',
        )
        formats = "".join(f'<xf numFmtId="{number}"/>' for number in (0, 14, 22))
        book.writestr(
            "xl/styles.xml", f'<styleSheet xmlns="{main}"><cellXfs>{formats}</cellXfs></styleSheet>'
        )
        with book.open("xl/worksheets/sheet1.xml", "w") as sheet:
            sheet.write(f'<worksheet xmlns="{main}"><sheetData>'.encode())
            for line, row in enumerate([tuple(COLUMNS), *rows], 1):
                cells = zip(
                    ascii_uppercase, body if line > 1 else [shared] * len(body), row, strict=False
                )
                xml = "".join(f'<c r="{c}{line}"{spell(text)}</v></c>' for c, spell, text in cells)
                sheet.write(f'<row r="{line}">{xml}</row>'.encode())
            sheet.write(b"</sheetData></worksheet>")
        texts = "".join(f"<si><t>{text}</t></si>" for text in strings)
        book.writestr("xl/sharedStrings.xml", f'<sst xmlns="{main}">{texts}</sst>')
