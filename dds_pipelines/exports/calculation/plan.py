"""Which series a job reads, what it calculates from them, and which series result."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import NamedTuple, NoReturn

from dds_pipelines.core.errors import InvalidConfig, PermanentError, Problem
from dds_pipelines.exports.config.calculation_spec import Calculating, fills
from dds_pipelines.exports.config.source_spec import format_interval
from dds_pipelines.exports.sources.catalog import Block, Series, SeriesSelection
from dds_pipelines.exports.sources.readers import Sources


class NameClash(PermanentError):
    """Several series would be exported under one name."""

    shows_data = True


@dataclass(frozen=True)
class SeriesGroup:
    """Series of one source that go through the same calculation, or through none."""

    block: Block
    inputs: Sequence[Series]

    @property
    def sums_first(self) -> bool:
        """The peak of a sum is not the sum of the peaks, and a mean is rounded only once."""
        resample = self.block.spec.resample
        if resample is None or resample.function in ("min", "max"):
            return True
        intervals = {one.interval for one in self.inputs}
        return resample.function == "mean" and len(intervals) == 1 and None not in intervals

    @cached_property
    def numbered(self) -> Sequence[Series]:
        """The inputs, and after them their sum if there is one."""
        return [*self.inputs, self._total()] if self.block.spec.sum_as else self.inputs

    def results(self) -> list[Series]:
        spec = self.block.spec
        results = list(self.numbered[-1:] if spec.sum_as else self.inputs)
        if spec.resample or spec.factor or spec.unit or spec.variety_suffix or spec.sum_as:
            return list(map(self._described, results))
        return results

    def _total(self) -> Series:
        point, _, variety = (self.block.spec.sum_as or "").rpartition("/")
        inputs, retired = self.inputs, [one.retired_on for one in self.inputs if one.retired_on]
        return replace(
            next((one for one in inputs if one.has_quality), inputs[0]),
            point=point,
            variety=variety,
            label=None,
            confidentiality=max(one.confidentiality for one in inputs),
            point_metadata=_shared([one.point_metadata for one in inputs]),
            variety_metadata=_shared([one.variety_metadata for one in inputs]),
            retired_on=max(retired) if len(retired) == len(inputs) else None,
        )

    def _described(self, series: Series) -> Series:
        spec, unit = self.block.spec, series.metadata.get("unit")
        if unit and spec.factor and spec.factor != 1:
            unit = f"{unit} x {spec.factor:f}"
        if (unit := spec.unit or unit) and unit != series.metadata.get("unit"):
            series = replace(series, variety_metadata={**series.variety_metadata, "unit": unit})
        return replace(
            series,
            source=_source_of_results(self.block),
            variety=series.variety + (spec.variety_suffix or ""),
            interval=spec.resample.length if spec.resample else series.interval,
        )

    def check(self) -> None:
        """Refuse a calculation whose result could not be right."""
        spec, intervals = self.block.spec, {one.interval for one in self.inputs}
        if resample := spec.resample:
            if None in intervals and resample.function == "sum":
                message = "A series has no `interval`, so a sum could lack values unnoticed"
                self._refuse("resample", message, "Set `interval` in the source.")
            if odd := [i for i in intervals if i and not fills(i, resample.length)]:
                message = f"Intervals of {_listed(odd)} do not add up to {resample.interval}"
                self._refuse("resample", message, "Choose a multiple of the series' interval.")
        if spec.sum_as and self.sums_first and len(intervals) > 1:
            message = f"Series with different intervals ({_listed(intervals)}) cannot be added"
            self._refuse("sum_as", message, "Narrow the block, or resample it by sum or mean.")
        if spec.sum_as and len({one.metadata.get("unit") for one in self.inputs} - {None}) > 1:
            self._refuse("sum_as", "The series have different units", "Narrow the block.")

    def _refuse(self, field: str, message: str, remedy: str) -> NoReturn:
        raise InvalidConfig(Problem(self.block.file, field, message, remedy))


class Plan(NamedTuple):
    """The parts of an export, and the series that they result in."""

    parts: Sequence[SeriesGroup]
    selection: SeriesSelection
    # For each part, the places of its results in the selection.
    places: Sequence[Sequence[int]]

    @property
    def inputs(self) -> list[Series]:
        return [series for part in self.parts for series in part.inputs]


def plan_export(sources: Sources, blocks: Sequence[Block]) -> Plan:
    """Evaluate the blocks. Those that calculate alike share a part, and so export a series once."""
    groups: dict[tuple[object, ...], list[Block]] = {}
    for block in blocks:
        settings = (getattr(block.spec, field) for field in Calculating.model_fields)
        groups.setdefault((_source_of_results(block), *settings), []).append(block)
    parts: list[SeriesGroup] = []
    warnings: list[str] = []
    for group in groups.values():
        found = sources.select(group)
        parts.append(SeriesGroup(group[0], found.series))
        parts[-1].check()
        warnings += found.warnings
    results = [part.results() for part in parts]
    series = sorted((one for some in results for one in some), key=_key)
    places = {_key(one): place for place, one in enumerate(series)}
    if len(places) < len(series):
        name = Counter(map(_key, series)).most_common(1)[0][0]
        raise NameClash(
            f'Blocks that calculate differently both export "{name[1]}/{name[2]}". '
            "Give one of them a `variety_suffix`, or `exclude` the series there."
        )
    by_part = [[places[_key(one)] for one in some] for some in results]
    return Plan(parts, SeriesSelection(series, list(dict.fromkeys(warnings))), by_part)


def _source_of_results(block: Block) -> str:
    """Series with names of their own belong to SOURCE/BLOCK, which also classifies them."""
    is_renamed = block.spec.sum_as or block.spec.variety_suffix
    return f"{block.spec.source}/{block.name}" if is_renamed else block.spec.source


def _key(series: Series) -> tuple[str, str, str]:
    return series.source, series.point, series.variety


def _shared(mappings: Sequence[Mapping[str, str]]) -> dict[str, str]:
    return {k: v for k, v in mappings[0].items() if all(m.get(k) == v for m in mappings)}


def _listed(intervals: Iterable[timedelta | None]) -> str:
    return " and ".join(sorted(format_interval(i) if i else "none" for i in intervals))
