"""Series, and the searches that pick them from a source's catalogue."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from itertools import groupby
from typing import NamedTuple

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import TransientError
from dds_pipelines.exports.config.source_spec import Source
from dds_pipelines.exports.config.spec import BlockSpec, Search


@dataclass(frozen=True, slots=True)
class Series:
    """One time series of a catalogue: a variety at a point."""

    source: str
    point: str
    variety: str
    # What finds its values: a database's series id, or a file's column.
    key: str
    confidentiality: Confidentiality
    interval: timedelta | None
    point_metadata: Mapping[str, str]
    variety_metadata: Mapping[str, str]
    label: str | None = None
    # From this day on, no values are expected.
    retired_on: date | None = None
    # An earlier run has found it in the source's files, which no longer name it.
    has_vanished: bool = False
    # What finds the flags of its values, such as measured or estimated.
    quality_column: str | None = None

    @property
    def has_quality(self) -> bool:
        return self.quality_column is not None

    @property
    def name(self) -> str:
        return f"{self.point}/{self.variety}"

    @property
    def heading(self) -> str:
        return self.label or self.name

    @property
    def metadata(self) -> dict[str, str]:
        return {**self.point_metadata, **self.variety_metadata}


class Block(NamedTuple):
    """A block's config, together with that of its source."""

    name: str
    file: str
    spec: BlockSpec
    source: Source


class SeriesSelection(NamedTuple):
    """The series that a job's blocks match, and the warnings about the match."""

    # By source, point and variety.
    series: Sequence[Series]
    warnings: Sequence[str]

    @property
    def confidentiality(self) -> Confidentiality:
        return max({series.confidentiality for series in self.series})


class EmptyBlock(TransientError):
    """A block matches no series. It is retried, since the catalogue may still be filling."""


def level_of(*stated: Confidentiality | None) -> Confidentiality:
    """The highest of the stated levels, or internal if none is stated."""
    return max((level for level in stated if level), default=Confidentiality.INTERNAL)


def search(catalog: Iterable[Series], wanted: Search) -> list[Series]:
    """The series that meet all conditions of the search."""
    is_point, is_variety = matcher(wanted.points), matcher(wanted.varieties)
    found = [s for s in catalog if is_point(s.point) and is_variety(s.variety)]
    if wanted.exclude:
        is_excluded = matcher(wanted.exclude)
        found = [s for s in found if not (is_excluded(s.point) or is_excluded(s.name))]
    if wanted.max_confidentiality:
        found = [s for s in found if s.confidentiality <= wanted.max_confidentiality]
    for field, values in wanted.where.items():
        fits = matcher(values)
        found = [s for s in found if (value := s.metadata.get(field)) is not None and fits(value)]
    for word in wanted.text.casefold().split():
        occurs = matcher([f"*{word}*"])
        found = [series for series in found if occurs(_words(series))]
    return found


def _words(series: Series) -> str:
    values = (*series.point_metadata.values(), *series.variety_metadata.values())
    return " ".join([series.name, *values]).casefold()


def select(
    blocks: Sequence[Block], catalog_of: Callable[[str], Sequence[Series]]
) -> SeriesSelection:
    """What the blocks match now, each series once. The first label given to it counts."""
    chosen: dict[tuple[str, str, str], Series] = {}
    warnings: list[str] = []
    for block in blocks:
        found = search(catalog_of(block.spec.source), block.spec)
        if not found:
            raise EmptyBlock(
                f'The block "{block.name}" matches no series of the source "{block.spec.source}". '
                f"`dds export catalog --source {block.spec.source}` lists what there is."
            )
        warnings += _idle_names(block, found, catalog_of(block.spec.source))
        for series in found:
            known = chosen.setdefault((series.source, series.point, series.variety), series)
            if known.label is None and (label := block.spec.labels.get(series.name)):
                chosen[series.source, series.point, series.variety] = replace(known, label=label)
    selected = [chosen[key] for key in sorted(chosen)]
    return SeriesSelection(selected, [*warnings, *_vanished(selected)])


def _vanished(selected: Sequence[Series]) -> Iterator[str]:
    for source, group in groupby((s for s in selected if s.has_vanished), lambda s: s.source):
        names = [series.name for series in group]
        more = f" and {len(names) - 10:,} more" if len(names) > 10 else ""
        yield (
            f'The files of the source "{source}" no longer hold {", ".join(names[:10])}{more}. '
            "A series is expected until it is listed under `retired` in the source's file."
        )


def _idle_names(block: Block, found: Sequence[Series], catalog: Sequence[Series]) -> Iterator[str]:
    """A misspelt name beside right ones would leave its series out unnoticed."""
    for field, listed, present in (
        ("points", block.spec.points, {series.point for series in found}),
        ("varieties", block.spec.varieties, {series.variety for series in found}),
        ("labels", block.spec.labels, {series.name for series in found}),
        ("exclude", block.spec.exclude, {name for s in catalog for name in (s.point, s.name)}),
        *(
            (f"where.{name}", values, {series.metadata[name] for series in found})
            for name, values in block.spec.where.items()
        ),
    ):
        known = present | {name.rstrip(" ") for name in present}
        if idle := [name for name in listed if name not in known and "*" not in name]:
            hidden = _names_above(max(series.confidentiality for series in found), catalog)
            names = ", ".join(
                "the name of a more confidential series" if name in hidden else f'"{name}"'
                for name in idle[:10]
            )
            whose = "source" if field == "exclude" else "block"
            yield f"{block.file}: {field}: none of the {whose}'s series goes by {names}."


def _names_above(level: Confidentiality, catalog: Iterable[Series]) -> set[str]:
    """What an export of this level must not quote, since its warnings go into its manifest."""
    above = (series for series in catalog if series.confidentiality > level)
    return {name for s in above for name in (s.point, s.variety, s.name, *s.metadata.values())}


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """A test for names, in which * stands for any text. Without patterns, all names pass."""
    exact = set(patterns)
    wild = [pattern.split("*") for pattern in patterns if "*" in pattern]
    # Atomic groups take each part at its first place, so that no pattern can backtrack for long.
    regex = "|".join(
        re.escape(first)
        + "".join(f"(?>.*?{re.escape(part)})" for part in middle)
        + f".*{re.escape(last)}"
        for first, *middle, last in wild
    )
    compiled = re.compile(regex or "(?!)", re.DOTALL)

    def fits(name: str) -> bool:
        if not exact or name in exact or compiled.fullmatch(name):
            return True
        # A database pads a char(n) with blanks.
        return name.endswith(" ") and fits(name.rstrip(" "))

    return fits
