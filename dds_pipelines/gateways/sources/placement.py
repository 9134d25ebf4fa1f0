"""Gives each row of a connector its tenant and fiscal year."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData, suggest
from dds_pipelines.gateways.config.privacy import ColumnRules, tenant_columns
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.connector import IN_ROWS, Connector, InRows, Piece, Rows
from dds_pipelines.gateways.refresh.routing import implausible_year
from dds_pipelines.gateways.sources.model import Table, TableUnfit, Tenant
from dds_pipelines.tabular.arrays import bytes_of, keep, matches
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.numbers import normalized

_LEADING_YEAR, _WRITTEN_DATE = r"^(?P<n>[1-9]\d{3})", r"^\d{4}[-/.]\d\d?[-/.]\d"
_DOTTED = r"^(\d\d?)\.(\d\d?)\.(\d{4})"
_LONGEST_KEY_BYTES = 500


def known_key(table: Table, piece: Piece) -> TenantYear:
    """The piece's slice, as far as it is known without reading it."""
    tenant = None if not table.by_tenant or isinstance(piece.tenant, InRows) else piece.tenant
    year = None if not table.by_year or isinstance(piece.year, InRows) else piece.year
    return TenantYear(tenant or None, year)


class Placement:
    """The slices of one table's rows: by their piece, their columns or their parent's row."""

    def __init__(
        self,
        connector: Connector,
        table: Table,
        parent: "Placement | None",
        tenants: Callable[[], Sequence[Tenant]],
    ) -> None:
        self._connector, self._context = connector, connector.context
        self.table, self._parent, self._tenants = table, parent, tenants
        self._tenant_columns = tenant_columns(self._context.spec, table)
        present = {column.name for column in table.columns}
        if parent and not present.issuperset(self._tenant_columns):
            self._tenant_columns = ()
        self._index: tuple[TenantYear, _Index] | None = None

    def evidence(self, pieces: Sequence[Piece]) -> list[Piece]:
        """The pieces, and those of the parents that decide where their rows belong."""
        if not (parent := self._parent):
            return list(pieces)
        scopes = {known_key(self.table, piece) for piece in pieces}
        theirs = [p for p in parent.pieces if any(_is_within(p, scope) for scope in scopes)]
        config = Piece(fingerprint=parent.table.spec.model_dump_json())
        return [*pieces, config, *parent.evidence(theirs)]

    @cached_property
    def pieces(self) -> list[Piece]:
        return list(self._connector.pieces(self.table, self._tenants()))

    def place(self, piece: Piece, rows: Rows, batch: pa.RecordBatch) -> tuple[pa.Array, pa.Array]:
        """The tenant and the fiscal year of each row of the batch, which has `rows`' values."""
        table, known = self.table, known_key(self.table, piece)
        lacks_tenant = table.by_tenant and piece.tenant is IN_ROWS
        lacks_year = table.by_year and piece.year is IN_ROWS
        tenants = pa.repeat(pa.scalar(known.tenant, pa.string()), len(batch))
        years = pa.repeat(pa.scalar(known.year, pa.int64()), len(batch))
        if lacks_tenant and (self._tenant_columns or not self._parent):
            tenants, lacks_tenant = self._tenants_in(batch), False
        has_own_year = lacks_year and (table.spec.year_source or not self._parent)
        if lacks_tenant or (lacks_year and not has_own_year):
            theirs = self._of_parents(piece, batch, None if lacks_tenant else tenants)
            tenants = theirs[0] if lacks_tenant else tenants
            years = theirs[1] if lacks_year else years
        return tenants, self._years_in(batch, tenants, rows) if has_own_year else years

    def _tenants_in(self, batch: pa.RecordBatch) -> pa.Array:
        parts = [as_text(self._column(batch, name)) for name in self._tenant_columns or [""]]
        if len(parts) == 1:
            return keep(parts[0], pc.not_equal(parts[0], ""))
        for sign, escape in (("%", "%25"), ("/", "%2F")):
            parts = [pc.replace_substring(part.fill_null(""), sign, escape) for part in parts]
        text = pc.binary_join_element_wise(*parts, "/")
        return keep(text, pc.not_equal(text, "/" * (len(parts) - 1)))

    def _years_in(self, batch: pa.RecordBatch, tenants: pa.Array, rows: Rows) -> pa.Array:
        values = self._column(batch, self.table.spec.year_source or "")
        if not pa.types.is_temporal(values.type):
            _refuse_implausible_years(self.table, as_text(values))
        if not self.table.spec.date_column:
            return _number_in(as_text(values), _LEADING_YEAR)
        encoded = pc.dictionary_encode(tenants, null_encoding="encode")
        starts = [self._context.year_start(tenant) for tenant in encoded.dictionary.to_pylist()]
        start = pa.array([int(start.replace("-", "")) for start in starts]).take(encoded.indices)
        zone = self._context.chosen_timezone or rows.timezone
        days = _day_numbers(values if zone or rows.days is None else rows.days, zone or "UTC")
        return pc.divide(pc.subtract(days, start), 10_000)

    def _column(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        if name in batch.schema.names:
            return batch[name]
        if any(column.name == name for column in self.table.columns):
            return pa.nulls(len(batch), pa.string())
        remedy = suggest(name, batch.schema.names)
        error = TableUnfit(f'{self.table.name} has no column "{name}". {remedy}')
        error.shows_data = True  # the names may be the first row of a file that has no header
        raise error

    # Parents

    @property
    def _join(self) -> dict[str, str]:
        """This table's columns, each with the parent's that it must equal."""
        return dict(getattr(self.table.spec, "via").key)  # noqa: B009

    def check_join(self) -> None:
        """Raise unless the two tables' keys can be equal."""
        if self.table.error or not (parent := self._parent):
            return
        if parent.table.error:
            raise TableUnfit(f"Its parent {parent.table.name} cannot be read.")
        for pair in self._join.items():
            sides = list(zip((self, parent), pair, strict=True))
            if len({side._kind_of(name) for side, name in sides}) > 1:
                one, other = (f'"{n}" of {s.table.name} is {s._kind_of(n)}' for s, n in sides)
                raise TableUnfit(f"`via` cannot join: {one}, and {other}. Make them alike.")

    def _kind_of(self, name: str) -> str:
        rules = ColumnRules.of(self._context.spec, self.table.name)
        types = {column.name: column.sql_type for column in self.table.columns}
        if name not in types:
            remedy = "Do not exclude it." if rules.excludes(name) else suggest(name, types)
            error = TableUnfit(f'{self.table.name} has no column "{name}" for `via`. {remedy}')
            error.shows_data = True
            raise error
        kind = "a number" if types[name] in ("bigint", "numeric") else types[name]
        return "hashed" if rules.hashes(name) else kind

    def _of_parents(
        self, piece: Piece, batch: pa.RecordBatch, tenants: pa.Array | None
    ) -> tuple[pa.Array, pa.Array]:
        """The slice of each row's parent. Rows that know their `tenants` look only there."""
        parent = self._parent
        assert parent
        scope = known_key(self.table, piece)
        by_tenant = tenants is not None and self.table.by_tenant and parent.table.by_tenant
        if not self._index or self._index[0] != scope:
            self._index = None
            self._index = scope, _Index(parent._keyed(scope, list(self._join.values()), by_tenant))
        keys = self._keys(batch, list(self._join), tenants if by_tenant else None)
        slices, is_ambiguous = self._index[1].find(keys)
        if is_ambiguous is not None:
            shown = ", ".join(str(batch[name][is_ambiguous]) for name in self._join)
            raise BadData(
                f"The key {shown} of {self.table.name} is found in several tenants or years of "
                f"{parent.table.name}. Add the columns that tell them apart to `via.key`."
            )
        return slices

    def _keyed(
        self, scope: TenantYear, names: list[str], by_tenant: bool
    ) -> Iterator[tuple[pa.Array, pa.Array, pa.Array]]:
        """The keys, tenants and years of this table's rows, for a child to look up."""
        for piece in (piece for piece in self.pieces if _is_within(piece, scope)):
            for rows in self._connector.read(self.table, piece):
                self._context.check_cancelled()
                if len(batch := named(rows)):
                    tenants, years = self.place(piece, rows, batch)
                    yield self._keys(batch, names, tenants if by_tenant else None), tenants, years

    def _keys(self, batch: pa.RecordBatch, names: list[str], tenants: pa.Array | None) -> pa.Array:
        """One text for each row's key. It is null if a part is."""
        parts = [] if tenants is None else [tenants.fill_null("")]
        for name in names:
            text = as_text(self._column(batch, name))
            parts.append(normalized(text) if self._kind_of(name) == "a number" else text)
        return pc.binary_join_element_wise(*parts, "|", "\0")


class _Index:
    """The slice of each key, in sorted arrays: a dictionary would take ten times the memory."""

    def __init__(self, batches: Iterator[tuple[pa.Array, pa.Array, pa.Array]]) -> None:
        slices: dict[tuple[str | None, int | None], int] = {(None, None): 0}
        keys, codes = [np.array([b""])], [np.zeros(1, np.int32)]
        for texts, tenants, years in batches:
            pairs = pc.binary_join_element_wise(
                tenants, as_text(years), "\0", null_handling="replace"
            ).dictionary_encode()
            indices = pairs.indices.to_numpy()
            firsts = np.unique(indices, return_index=True)[1]
            found = zip(
                tenants.take(firsts).to_pylist(), years.take(firsts).to_pylist(), strict=True
            )
            numbers = np.array([slices.setdefault(pair, len(slices)) for pair in found], np.int32)
            keys.append(_fixed(texts.drop_null()))
            codes.append(numbers[indices][np.asarray(texts.is_valid())])
        self._keys = np.concatenate(keys)
        keys.clear()
        order = np.lexsort((code := np.concatenate(codes), self._keys))
        self._keys.sort()
        self._codes = code[order]
        self._tenants = pa.array([tenant for tenant, _ in slices], pa.string())
        self._years = pa.array([year for _, year in slices], pa.int64())

    def find(self, texts: pa.Array) -> tuple[tuple[pa.Array, pa.Array], int | None]:
        """The keys' tenants and years, and the place of a key that has more than one slice."""
        # A longer key has no match, and would make NumPy widen all of ours.
        fits = pc.less_equal(pc.binary_length(texts), self._keys.itemsize)
        keys = _fixed(keep(texts, fits.fill_null(False)).fill_null("")).astype(self._keys.dtype)
        first, end = (np.searchsorted(self._keys, keys, side) for side in ("left", "right"))
        codes, last = (self._codes[np.where(first < end, at, 0)] for at in (first, end - 1))
        ambiguous = np.flatnonzero(codes != last)
        found = self._tenants.take(codes), self._years.take(codes)
        return found, int(ambiguous[0]) if len(ambiguous) else None


def _fixed(texts: pa.Array) -> np.ndarray:
    """The texts as NumPy's byte strings of one width."""
    if (width := pc.max(pc.binary_length(texts)).as_py() or 1) > _LONGEST_KEY_BYTES:
        raise BadData(f"A key under `via` has over {_LONGEST_KEY_BYTES} bytes. Choose another.")
    return np.frombuffer(bytes_of(pc.ascii_rpad(texts, width, "\0")), f"S{width}")


def _is_within(piece: Piece, scope: TenantYear) -> bool:
    pairs = zip((piece.tenant, piece.year), scope, strict=True)
    return all(wanted is None or own in (None, IN_ROWS, wanted) for own, wanted in pairs)


def named(rows: Rows) -> pa.RecordBatch:
    """The values under their columns' names."""
    return rows.data.rename_columns([column.name for column in rows.columns])


def _refuse_implausible_years(table: Table, values: pa.Array) -> None:
    values, (first, last) = values.unique(), table.spec.plausible_years
    if table.spec.date_column:
        values = keep(values, pc.invert(matches(values, _WRITTEN_DATE)))
    for year in pc.min_max(_number_in(values, _LEADING_YEAR)).as_py().values():
        if year is not None and not first <= year <= last:
            raise implausible_year(table, year)


def _day_numbers(values: pa.Array, zone: str) -> pa.Array:
    """20240630 for 30 June 2024."""
    if not pa.types.is_temporal(values.type):
        text = pc.replace_substring_regex(as_text(values), _DOTTED, r"\3-0\2-0\1")
        digits = pc.replace_substring_regex(text, r"-0?(\d\d)", r"\1")
        return _number_in(digits, r"^(?P<n>\d{4}(?:0[1-9]|1[0-2])[0-3]\d)")
    if getattr(values.type, "tz", None):
        values = values.cast(pa.timestamp("us", zone))
    month_and_day = pc.add(pc.multiply(pc.month(values), 100), pc.day(values))
    return pc.add(pc.multiply(pc.year(values), 10_000), month_and_day)


def _number_in(text: pa.Array, pattern: str) -> pa.Array:
    return pc.extract_regex(text, pattern).flatten()[0].cast(pa.int64())
