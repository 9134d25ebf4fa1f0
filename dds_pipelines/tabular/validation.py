"""pandera checks over Arrow batches, with failures as plain values.

pandas and pandera take a quarter of a second to load, so they load on first use, or by `warm_up`.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import pyarrow as pa

from dds_pipelines.tabular.columns import Column

# Takes a column as an Arrow-backed Series, and gives a boolean Series: true where all is well.
Rule = Callable[[Any], Any]


@dataclass(frozen=True)
class Failure:
    """One failed check of a column or a value."""

    column: str
    check: str  # missing_column, extra_column, type, required, unique, differs, or a rule's name
    row: int | None = None  # the place in the batch
    value: Any = None


def warm_up() -> None:
    """Start loading pandera in the background, while the caller waits for a disk or a server."""
    threading.Thread(target=_pandera, name="load-pandera").start()


_loading = threading.Lock()


def _pandera() -> Any:
    with _loading:
        return import_module("pandera.pandas")


class Validator:
    """A pandera schema, built once from declarations and applied to many batches."""

    def __init__(
        self,
        columns: Iterable[Column],
        *,
        rules: Mapping[str, Mapping[str, Rule]] | None = None,
        unique: Sequence[str] = (),
        allow_extra: bool = True,
    ) -> None:
        """`rules` maps a column's name to its named rules. `unique` holds within a batch."""
        pandera = _pandera()
        import pandas as pd

        declared = {
            column.name: pandera.Column(
                pd.ArrowDtype(column.arrow_type),
                [
                    pandera.Check(rule, name=name, error=name)
                    for name, rule in (rules or {}).get(column.name, {}).items()
                ],
                nullable=not column.required,
            )
            for column in columns
        }
        self.schema = pandera.DataFrameSchema(
            declared, unique=list(unique) or None, strict=not allow_extra
        )

    def failures(self, batch: pa.RecordBatch | pa.Table) -> list[Failure]:
        import pandas as pd

        return _failures(self.schema, batch.to_pandas(types_mapper=pd.ArrowDtype))


def header_failures(found: Sequence[str], expected: Sequence[str]) -> list[Failure]:
    """A `missing_column` or `extra_column` failure for each name that only one side has."""
    pandera = _pandera()
    import pandas as pd

    schema = pandera.DataFrameSchema({name: pandera.Column() for name in expected}, strict=True)
    return _failures(schema, pd.DataFrame(columns=list(found)))


def total_failures(found: Mapping[str, Any], expected: Mapping[str, Any]) -> list[Failure]:
    """Compare named counts and sums exactly. A `differs` failure holds the value found."""
    pandera = _pandera()
    import pandas as pd

    names = list(expected)
    sides = {"found": [found.get(name) for name in names], "expected": list(expected.values())}
    # As objects, so that no Decimal or long integer passes through a float.
    frame = pd.DataFrame(sides, dtype=object)
    agrees = pandera.Check(
        lambda totals: pd.Series([a == b for a, b in totals.to_numpy()], dtype=bool),
        ignore_na=False,
    )
    try:
        pandera.DataFrameSchema(checks=agrees).validate(frame, inplace=True)
    except import_module("pandera.errors").SchemaError as error:
        rows = error.check_output.index[~error.check_output]
        return [Failure(names[row], "differs", None, sides["found"][row]) for row in rows]
    return []


_CHECKS = {
    "column_in_dataframe": "missing_column",
    "column_in_schema": "extra_column",
    "not_nullable": "required",
    "multiple_fields_uniqueness": "unique",
}


def _failures(schema: Any, frame: Any) -> list[Failure]:
    import pandas as pd
    from pandera.errors import SchemaErrors

    try:
        schema.validate(frame, lazy=True, inplace=True)
    except SchemaErrors as errors:
        cases = errors.failure_cases[["column", "check", "index", "failure_case"]]
    else:
        return []
    failures = []
    for column, check, row, value in cases.itertuples(index=False):
        check = "type" if check.startswith("dtype(") else _CHECKS.get(check, check)
        if check in ("missing_column", "extra_column"):
            failures.append(Failure(value, check))
        else:
            place = None if pd.isna(row) else int(row)
            failures.append(Failure(column, check, place, None if pd.isna(value) else value))
    return failures
