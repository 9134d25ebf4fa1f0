"""DATEV's postings have no paging, so they are fetched in ranges and then added up."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal, InvalidOperation
from itertools import pairwise
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.sources.api import Days
from dds_pipelines.sources.json.values import Record, text_of

_AMOUNT = pa.decimal128(38, 10)
_DAY = timedelta(1)


def ranges(begins: date, length: int) -> list[Days]:
    """The first and the last are open-ended, since a posting may be dated outside its year."""
    cuts = [begins + days * _DAY for days in range(length, 365, length)]
    return [Days(start, end) for start, end in pairwise([None, *cuts, None])]


def date_filter(days: Days) -> dict[str, str]:
    """A day too wide on each side, in case the server's zone is not the German one."""
    sides = [f"date ge {_midnight(days.start - _DAY)}"] if days.start else []
    sides += [f"date le {_midnight(days.end + _DAY)}"] if days.end else []
    return {"filter": " and ".join(sides)} if sides else {}


def _midnight(day: date) -> str:
    """DATEV declares the field as a date with a time, and writes its own days like this."""
    return datetime.combine(day, time(), ZoneInfo("Europe/Berlin")).isoformat()


def within(postings: pa.RecordBatch, days: Days) -> pa.RecordBatch:
    """Those that belong to the range. The first takes any undated ones."""
    return postings.filter(days.hold(postings["date"]).fill_null(days.start is None))


class Balances:
    """Adds up postings by account, to compare them with DATEV's own balances."""

    def __init__(self) -> None:
        self._posted: dict[str, Decimal] = defaultdict(Decimal)

    def add(self, postings: pa.RecordBatch) -> None:
        sides = {
            side: pc.cast(postings[f"amount_{side}"], _AMOUNT, safe=False)
            for side in ("debit", "credit")
        }
        by_account = pa.table(sides | {"account": postings["account_number"]}).group_by("account")
        for sums in by_account.aggregate([(side, "sum") for side in sides]).to_pylist():
            debit, credit = sums["debit_sum"] or 0, sums["credit_sum"] or 0
            self._posted[str(sums["account"])] += debit - credit

    def differences(self, balances: Iterable[Record]) -> list[str]:
        stated: dict[str, Decimal] = defaultdict(Decimal)
        for row in balances:
            try:
                balance = Decimal(text_of(row.get("balance")) or 0)
            except InvalidOperation:
                raise BadData("A balance is not a number.") from None
            credit = row.get("balance_debit_credit_identifier") == "H"
            stated[str(text_of(row.get("account_number")))] += -balance if credit else balance
        return [
            f"{account} with {self._posted[account]:.2f} against {stated[account]:.2f}"
            for account in sorted(stated.keys() | self._posted.keys())
            if stated[account] != self._posted[account]
        ]
