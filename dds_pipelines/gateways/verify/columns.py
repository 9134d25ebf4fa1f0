"""The columns in which a table is compared."""

from collections.abc import Mapping

from dds_pipelines.gateways.sources.model import Table, is_exact_number
from dds_pipelines.gateways.staging.names import quote, staged_column_name
from dds_pipelines.gateways.staging.rows import own_columns
from dds_pipelines.gateways.staging.widening import staged_type
from dds_pipelines.storage.widening import is_float


class Columns:
    """A table's columns, with types that hold the values of both source and staging."""

    def __init__(self, table: Table, staged: Mapping[str, str], earlier: list[str]) -> None:
        self.table, self._staged = table, staged
        # By the source's name. A type that is no widening of the staged one is compared as text.
        self.types: dict[str, str] = {}
        self._unrelated: set[str] = set()
        for column in table.columns:
            name, is_inferred = (
                staged_column_name(column.name),
                getattr(column, "is_inferred", False),
            )
            wide = staged_type(staged.get(name, column.sql_type), column.sql_type, is_inferred)
            self.types[column.name] = wide or column.sql_type
            if wide is None:
                self._unrelated.add(name)
        for name in earlier:
            if kind := staged.get(staged_column_name(name)):
                self.types.setdefault(name, kind)
        self.by_staged_name = {staged_column_name(n): kind for n, kind in self.types.items()}

    @property
    def summed(self) -> dict[str, str]:
        """The expression of each column whose sum is shown."""
        return {
            name: quote(staged_column_name(name))
            for name in self.table.summed
            if is_exact_number(self.types.get(name, ""))
            and staged_column_name(name) not in self._unrelated
        }

    @property
    def staged_fields(self) -> str:
        """The staged columns as the next run would leave them. One that it would add is NULL."""
        types = own_columns(self.table) | self.by_staged_name
        return ", ".join(
            f"{self._staged_value(n, kind)} AS {quote(n)}" for n, kind in types.items()
        )

    @property
    def staged_types(self) -> list[str]:
        """The types of `staged_fields`, without the gateway's own columns."""
        kinds = self.by_staged_name.items()
        return [self._staged[name] if name in self._unrelated else kind for name, kind in kinds]

    def _staged_value(self, name: str, kind: str) -> str:
        staged = self._staged.get(name)
        if staged is None:
            return f"NULL::{kind}"
        if staged == kind or name in self._unrelated:
            return quote(name)
        through = "::text" if is_float(staged) and not is_float(kind) else ""
        return f"{quote(name)}{through}::{kind}"
