"""What every kind of copy offers, and the check that each makes of a written slice."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from decimal import MAX_PREC, Context, Decimal
from functools import reduce
from typing import TYPE_CHECKING, Any

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.copies.columns import CopiedTable
from dds_pipelines.gateways.sources.model import Sum, as_sum
from dds_pipelines.gateways.staging.rows import Totals

if TYPE_CHECKING:
    import pyarrow as pa

_EXACT = Context(prec=MAX_PREC, traps=[])


class CopyDestination(ABC):
    """The place of one copy. A stamp is a short text by which a lost or changed slice shows."""

    # Whether its floats can be NaN and infinite, and whether threads may write side by side.
    holds_nan = is_thread_safe = False

    @abstractmethod
    def probe(self) -> None:
        """Raise if the copy clearly cannot be written. It changes nothing."""

    @abstractmethod
    def prepare(self, table: CopiedTable, before: Mapping[str, str]) -> None:
        """Make it ready for these columns. `before` are the types that it was last given."""

    @abstractmethod
    def address(self, table: CopiedTable, key: TenantYear) -> str:
        """The slice's name in `stamps`."""

    @abstractmethod
    def stamps(self, table: CopiedTable) -> dict[str, str]:
        """The slices that it holds now, by address."""

    @abstractmethod
    def replace(
        self,
        table: CopiedTable,
        key: TenantYear,
        batches: Iterable["pa.RecordBatch"],
        expected: Totals,
    ) -> str:
        """Replace the slice whole, unless what was written fails `check`. Returns its stamp."""

    @abstractmethod
    def remove(self, table: CopiedTable, key: TenantYear) -> None:
        """Remove the slice, if it is there."""

    def write_ahead(
        self, table: CopiedTable, key: TenantYear, batches: list["pa.RecordBatch"]
    ) -> bool:
        """Take some rows of a coming `replace` already, unseen by readers, or return False."""
        return False

    def drop_drafts(self) -> None:  # noqa: B027
        """Forget what was written ahead for slices that have not been replaced."""

    def interrupt(self) -> None:  # noqa: B027
        """Abort the running statement. Another thread calls it."""

    def close(self) -> None:  # noqa: B027
        """Release connections."""


def total_of(values: Iterable[Any]) -> Sum:
    """The exact sum of numbers, which may be given as text."""
    numbers = (Decimal(value) for value in values if value is not None)
    return as_sum(reduce(_EXACT.add, numbers, Decimal()))


def check(written: Totals, expected: Totals) -> None:
    """Compare a slice in the copy with the count and sums that were proved when it was staged."""
    faults = [
        f'the sum {written.sums[name]} of "{name}", not {total}'
        for name, total in expected.sums.items()
        if written.sums[name] != total
    ]
    if written.rows != expected.rows:
        faults = [f"{written.rows:,} rows, not {expected.rows:,}"]
    if faults:
        raise BadData(f"The copy would have {faults[0]}, so its old rows stay.")
