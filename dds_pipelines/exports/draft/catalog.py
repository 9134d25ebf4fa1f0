"""Drafts the catalogue of a file source: its points and varieties, with their intervals."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from dds_pipelines.config.drafts import as_yaml, settings
from dds_pipelines.core.errors import UsageError
from dds_pipelines.exports.draft.sample import Sample
from dds_pipelines.exports.draft.series import ColumnRoles, Variety
from dds_pipelines.exports.draft.times import Timing
from dds_pipelines.exports.series.clocks import DAY

_MOST_POINTS_LISTED = 100
# Fewer values may show a spacing by chance.
_FEWEST_ROWS_SPACED = 8
_ROWS_AT_EDGE = 48


class CatalogDraft:
    """The fields of each series, by point and variety."""

    def __init__(
        self, sample: Sample, timing: Timing, contents: ColumnRoles, name: str, interval: str | None
    ) -> None:
        """`name` is that of the point if the file names none. `interval` overrides the file's."""
        self._sample, self._timing, self._contents = sample, timing, contents
        self.varieties = list(contents.varieties())
        self._points: dict[str, dict[str, dict[str, Any]]] = {}
        for variety in self.varieties:
            usual = interval or self._interval(variety)
            for point, own in self._by_point(variety, name):
                if not interval:
                    self._refuse_change_of_interval(own)
                is_spaced = not interval and own.rows.sum() >= _FEWEST_ROWS_SPACED
                self._points.setdefault(point, {})[variety.name] = {
                    "column": sample.lasting_name(variety.column),
                    "quality_column": own.quality_column
                    and sample.lasting_name(own.quality_column),
                    "interval": (usual and is_spaced and timing.interval(own.rows)) or usual,
                    "metadata": own.unit and {"unit": own.unit},
                }
        self._series = [fields for own in self._points.values() for fields in own.values()]
        self.intervals: set[str | None] = {fields["interval"] for fields in self._series}

    def settings(self) -> Iterator[tuple[str, Any]]:
        """What all series share is stated once, for the source."""
        in_rows, shared = bool(self._contents.variety_columns), set()
        for field in ("column",) * in_rows + ("quality_column", "interval"):
            if len(values := {fields[field] for fields in self._series}) == 1:
                shared.add(field)
                yield "value_column" if field == "column" else field, values.pop()

        def own(fields: Mapping[str, Any]) -> dict[str, Any]:
            return {
                field: value for field, value in fields.items() if value and field not in shared
            }

        points = {
            point: {name: own(fields) for name, fields in varieties.items()}
            for point, varieties in self._points.items()
        }
        first, *others = points.values()
        if not self._contents.point_columns or any(other != first for other in others):
            # A gas meter must not be expected to send what the electricity meters do.
            yield "points", {point: {"varieties": listed} for point, listed in points.items()}
        else:
            yield "varieties", first

    def _by_point(self, variety: Variety, name: str) -> Iterator[tuple[str, Variety]]:
        """The variety's share of each point. Among very many points, all count as alike."""
        if not self._contents.point_columns:
            yield variety.point or name, variety
            return
        names = self._sample.joined(self._contents.point_columns)
        if len(names.unique()) > _MOST_POINTS_LISTED:
            yield name, variety
            return
        for point in names.filter(variety.rows).unique().to_pylist():
            rows = variety.rows & np.asarray(pc.equal(names, point).fill_null(False))
            unit = self._contents.unit(variety.column, rows) or variety.unit
            yield point, replace(variety, rows=rows, unit=unit)

    def _refuse_change_of_interval(self, variety: Variety) -> None:
        """As when a market goes from hours to quarter-hours."""
        local = self._timing.start.local
        if len(times := np.unique(local[variety.rows])) < 2 * _ROWS_AT_EDGE:
            return
        edges = local < times[_ROWS_AT_EDGE], local >= times[-_ROWS_AT_EDGE]
        first, last = (self._timing.interval(variety.rows & edge) for edge in edges)
        # Days among shorter rows are their totals.
        if first and last and first != last and "1d" not in (first, last):
            raise UsageError(
                f'{self._sample.file}: "{variety.name}" begins with an interval of {first}, and '
                f"ends with {last}. A series has one, so save each part by itself, or set "
                "`interval` to the one that you need."
            )

    def _interval(self, variety: Variety) -> str | None:
        """A column with few values, such as a reading at each day's end, may have its own."""
        timing, rows = self._timing, self._contents.rows
        if self._contents.variety_columns or 2 * variety.rows.sum() >= rows.sum():
            return timing.interval(variety.rows) or timing.interval(rows)
        if timing.lengths is None:
            return timing.interval(variety.rows)
        # Without an interval, totals that stand among its rows would be exported with them.
        is_mixed = np.ptp(timing.lengths[rows]) >= DAY // 2
        return timing.interval(rows) if is_mixed or timing.is_dense(variety.rows) else None


def catalog_lines(name: str, entries: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    """The setting `points` or `varieties` as YAML, with a line for each variety."""
    yield f"{indent}{name}:"
    if name == "varieties":
        yield from settings(entries, f"{indent}  ")
        return
    for point, own in entries.items():
        yield f"  {as_yaml(point, True)}:"
        yield from catalog_lines("varieties", own["varieties"], "    ")
