"""Lets the server say what has changed: by slice first, and then by key range."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import median_low
from typing import Any

from dds_pipelines.gateways.config.privacy import tenant_columns
from dds_pipelines.gateways.config.selection import Selection, TenantYear, shared_key
from dds_pipelines.gateways.differences import row_hash
from dds_pipelines.gateways.refresh.key_ranges import Interval, KeyRanges, Patch, within
from dds_pipelines.gateways.refresh.routing import implausible_year
from dds_pipelines.gateways.refresh.spill_file import TableSpill
from dds_pipelines.gateways.sources.model import Found, as_sum
from dds_pipelines.gateways.sources.sql.database import Field, Query
from dds_pipelines.gateways.sources.sql.part import Part
from dds_pipelines.gateways.staging.names import digest

# A smaller slice is read whole.
FEWEST_ROWS = 500
# Bounds the memory: the ranges of a very large table hold more rows each.
_MOST_RANGES = 150_000
_MOST_SPANS = 20


class Evidence:
    """The evidence of change that the server computes for one part."""

    def __init__(self, part: Part) -> None:
        self._part, self._db = part, part.db
        # As the last scan has found them.
        self._identity: object = None
        self._ranged_by: Field | None = None
        # The key ranges that the scan of a first load has brought.
        self._first: dict[TenantYear, KeyRanges] = {}

    @cached_property
    def checksums(self) -> list[str]:
        """Aggregates that change whenever a row does. Without any, only the rows can tell.

        They cover the rows that are visible now, and no version serves as a watermark. So a
        transaction that was still open at the last read shows as soon as it has committed.
        """
        part, db = self._part, self._db
        if all(relation.has_row_versions for relation in part.own):
            return [db.row_version(f"t{number}") for number in range(len(part.own))]
        versions = [
            Field(f"t{number}.{db.quote(column.name)}", column)
            for number, relation in enumerate(part.own)
            for column in relation.columns
            if column.name == relation.version_column
        ]
        if len(versions) == len(part.own):
            checksum = db.checksum([*part.key, *versions])
        elif part.version and part.key:
            checksum = db.checksum([*part.key, part.version, *part.salt])
        else:
            checksum = db.checksum([*part.fields, *part.salt]) if db.hashes_whole_rows else None
        return [checksum] if checksum else []

    @cached_property
    def _numbers(self) -> list[Field]:
        """The key's whole numbers, apart from those that are the same throughout a slice."""
        part = self._part
        fixed = (*tenant_columns(part.context.spec, part.table), part.spec.year_column)
        numbers = [f for f in part.key if f.column.kind == "integer" and f.column.name not in fixed]
        return numbers if self.checksums else []

    def scan(
        self, selection: Selection, summed: Sequence[str], spill: TableSpill
    ) -> dict[TenantYear, Found]:
        """Each slice's count, sums and evidence of change."""
        if spill.wants_digest:
            values = self._db.staged_values(self._part.fields, spill.staged_types)
            digests = [f"sum({row_hash(values, spill.staged_types.values())})"] if values else []
            return {
                key: replace(entry, digest=int(more[0] or 0)) if more else entry
                for key, entry, more in self._totals(selection, summed, digests)
            }
        ends = [f"{end}({field.sql})" for field in self._numbers for end in ("MIN", "MAX")]
        # A first load needs the key ranges of all slices, whose checksums add up to theirs.
        checksums = [] if spill.is_first and ends else self.checksums
        found, spans = {}, [dict[TenantYear, Interval]() for _ in self._numbers]
        for key, entry, more in self._totals(selection, summed, [*ends, *checksums]):
            is_proven = (checksums and more) or (ends and entry.rows == 0)
            found[key] = self._proven(entry, more[len(ends) :]) if is_proven else entry
            for by_slice, first, last in zip(spans, more[::2], more[1::2], strict=False):
                # SQLite's columns of whole numbers may hold anything.
                if isinstance(first, int) and isinstance(last, int):
                    by_slice[key] = first, last
        if spans:
            # Of a document's type, number and line, it is the number that spreads the rows.
            widest = max(spans, key=lambda of: sum(last - first for first, last in of.values()))
            self._ranged_by = self._numbers[spans.index(widest)]
            found |= {key: replace(found[key], span=span) for key, span in widest.items()}
        if checksums != self.checksums:
            is_whole = selection.tenants is None and selection.year_bounds is None
            self._first = self._ranges(found, {}, is_whole)
            found |= {k: self._proven(found[k], r.entries[2::3]) for k, r in self._first.items()}
        return found

    def _totals(
        self, selection: Selection, summed: Sequence[str], aggregates: Sequence[str]
    ) -> Iterator[tuple[TenantYear, Found, Sequence[Any]]]:
        """One scan gives each slice's count and sums, and then the `aggregates`."""
        part, db = self._part, self._db
        sums = {
            field.column.name: total
            for field in part.fields
            if field.column.name in summed and not field.convert and (total := db.exact_sum(field))
        }
        rows = part.totals(selection, [*sums.values(), *aggregates])
        self._identity = db.identity(part.relations)
        for tenant, year, implausible, count, *totals in rows:
            key = self._key(tenant, year)
            if implausible is not None:
                error = implausible_year(part.table, int(implausible))
                if not part.table.by_tenant:
                    raise error
                yield key, Found(error=error), ()
            elif count or not part.table.by_year:
                entry = Found(count, dict(zip(sums, map(as_sum, totals), strict=False)))
                yield key, entry, totals[len(sums) :]

    def _proven(self, entry: Found, checksums: Iterable[Any]) -> Found:
        return replace(entry, fingerprint=digest(self._identity, entry.rows, _added(checksums)))

    def _key(self, tenant: str | None, year: Any) -> TenantYear:
        return shared_key(self._part.tenant or tenant, None if year is None else int(year))

    def key_ranges(
        self,
        found: Mapping[TenantYear, Found],
        earlier: Mapping[TenantYear, KeyRanges],
        is_whole: bool,
    ) -> dict[TenantYear, KeyRanges]:
        """Of those slices that are large enough."""
        large = {key: entry for key, entry in found.items() if (entry.rows or 0) >= FEWEST_ROWS}
        if large.keys() <= self._first.keys():
            return {key: self._first[key] for key in large}
        return self._ranges(large, earlier, is_whole and len(large) == len(found))

    def _ranges(
        self,
        found: Mapping[TenantYear, Found],
        earlier: Mapping[TenantYear, KeyRanges],
        is_whole: bool,
    ) -> dict[TenantYear, KeyRanges]:
        """A slice keeps the width that it had `earlier`, unless the table has outgrown that."""
        sizes = {
            k: (entry.rows, entry.span) for k, entry in found.items() if entry.rows and entry.span
        }
        if not (sizes and self._ranged_by):
            return {}
        basis, by_width = digest(self._identity, self.checksums), defaultdict(list)
        same = (basis, self._ranged_by.column.name)
        known = {
            k: r.width for k, r in earlier.items() if k in sizes and (r.basis, r.column) == same
        }
        if sum(_count(sizes[key], width) for key, width in known.items()) > 2 * _MOST_RANGES:
            known = {}
        # A new slice follows the others, so that one scan serves them all.
        usual = median_low(known.values()) if known else _width(sizes, self._db.rows_per_range)
        for key in sizes:
            by_width[known.get(key, usual)].append(key)
        ranges = {}
        for width, keys in by_width.items():
            spans = None if is_whole and len(keys) == len(found) else [sizes[k][1] for k in keys]
            scanned = self._scan_ranges(self._ranged_by, width, keys, spans)
            for key in scanned.keys() & keys:
                # Rows whose key is NULL, or that were written meanwhile, leave a slice without.
                if sum((entries := scanned[key])[1::3]) == sizes[key][0]:
                    ranges[key] = KeyRanges(basis, self._ranged_by.column.name, width, entries)
        return ranges

    def _scan_ranges(
        self, field: Field, width: int, keys: list[TenantYear], spans: list[Interval] | None
    ) -> dict[TenantYear, "array[int]"]:
        part, db = self._part, self._db
        query = part.query(keys if spans else None, roughly=True)
        number = db.quotient(field.sql, width)
        tenant = part.tenant_column
        fields = [tenant.key if tenant else "NULL", query.year or "NULL", number, db.count]
        groups = [*filter(None, [tenant.group if tenant else None, query.year]), number]
        bounds = f"{within(field.sql, spans, _MOST_SPANS)} AND " if spans else ""
        entries: defaultdict[tuple[Any, Any], array[int]] = defaultdict(lambda: array("q"))
        for tenant_key, year, place, count, *checksums in db.rows(
            f"""SELECT {", ".join([*fields, *self.checksums])} FROM {query.source}
                WHERE {bounds}{query.condition} GROUP BY {", ".join(groups)}"""
        ):
            if isinstance(place, int):
                entries[tenant_key, year].extend((place, count, _added(checksums)))
        return {self._key(*key): numbers for key, numbers in entries.items()}

    def patch_query(self, known: Mapping[TenantYear, Patch], keys: list[TenantYear]) -> Query:
        """Of the rows in the changed ranges of these slices."""
        patches = {key: known[key] for key in keys}
        [column] = (f.sql for f in self._numbers if f.column.name == known[keys[0]].column)
        branches = [
            f"{self._db.quotient(column, patch.width)} IN ({', '.join(map(str, patch.numbers))}) "
            f"AND {self._part.query([key]).condition}"
            for key, patch in patches.items()
        ]
        bounds = within(column, (one for patch in patches.values() for one in patch.intervals))
        condition = f"({' OR '.join(branches)}) AND {bounds}"
        return replace(self._part.query([]), condition=condition, in_any_order=True, is_sparse=True)


def _added(checksums: Iterable[Any]) -> int:
    return sum(map(int, filter(None, checksums))) % 2**63


def _count(size: tuple[int, Interval], width: int) -> int:
    """At most about so many ranges has a slice with these rows and this span."""
    rows, (first, last) = size
    return min(rows, (last - first) // width)


def _width(slices: Mapping[TenantYear, tuple[int, Interval]], rows_per_range: int) -> int:
    """So many keys hold about `rows_per_range` rows of a typical slice."""
    sizes = sorted(slices.values())
    large = [size for size in sizes if size[0] >= FEWEST_ROWS] or sizes[-1:]
    width = max(2, median_low(rows_per_range * (last - first) // n for n, (first, last) in large))
    while sum(_count(size, width) for size in sizes) > _MOST_RANGES:
        width += width // 2
    return min(width, 2**62)
