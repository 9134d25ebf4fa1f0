"""Takes table names such as `CRONUS$G_L Entry$<app>` apart into company and table."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from dds_pipelines.gateways.config.table_spec import is_pattern, matches
from dds_pipelines.gateways.sources.sql.spec import SqlGateway, SqlTable
from dds_pipelines.storage.names import LONGEST_NAME_BYTES

_APP = re.compile(r"\$[0-9a-f]{8}(-[0-9a-f-]{0,27})?(\$ext)?$", re.IGNORECASE)
# PostgreSQL cuts long names, and so may leave any start of the GUID or of `$ext`.
_CUT_APP = re.compile(r"\$([0-9a-f-]{36}\$(e|ex)?|[0-9a-f]{0,7})$", re.IGNORECASE)
_SUM_INDEX = "$VSIFT$"


def app_of(name: str) -> str:
    """The end of a name that tells its app, such as `$<GUID>$ext`, or what is left of it."""
    if whole := _APP.search(name):
        return whole[0]
    cut = _CUT_APP.search(name) if len(name.encode()) == LONGEST_NAME_BYTES else None
    # After the only "$", "Fee" is a table and no GUID.
    return cut[0] if cut and "$" in name[: cut.start()] else ""


def by_prefix(
    names: Iterable[str], spec: SqlGateway, warn: Callable[[str], None]
) -> dict[str, dict[str, list[str]]]:
    """By company ("" for none) and table: its names in the source."""
    plain = {name: name.removesuffix(app_of(name)) for name in names if _SUM_INDEX not in name}
    splitter = _Splitter(set(plain.values()), spec, warn)
    found: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
    at_the_limit, whole = {}, set()
    for physical, name in plain.items():
        company, table = splitter.split(name)
        found[company].setdefault(table, []).append(physical)
        # A cut never splits a character, so it may leave a byte or two less.
        if company and LONGEST_NAME_BYTES - 2 <= len(name.encode()) <= LONGEST_NAME_BYTES:
            at_the_limit[physical] = table
        else:
            whole.add(table)
    for physical, table in at_the_limit.items():
        splitter.warn_if_cut(physical, table, whole)
    return dict(found)


class _Splitter:
    """Both a company's name and a table's may hold the separator."""

    def __init__(self, names: set[str], spec: SqlGateway, warn: Callable[[str], None]) -> None:
        self._separator, self._warn = spec.tenants.table_prefix or "", warn
        self._excluded = spec.exclude_tables
        entries = spec.entries()
        self._patterns = [entry.name for entry in entries if is_pattern(entry.name)]
        self._named = {entry.name for entry in entries}
        for table in (entry.spec for entry in entries if isinstance(entry.spec, SqlTable)):
            self._named |= {*filter(None, [table.table]), *(via.table for via in table.via)}
        firsts = [splits[0] for name in names if (splits := self._splits(name))]
        self._owners = Counter(table for _, table in firsts)
        self._companies = {
            company
            for company, table in firsts
            if table in self._named or self._separator not in table
        }

    def split(self, name: str) -> tuple[str, str]:
        """At the first separator, unless only a later one gives a table that is known."""
        first, *later = self._splits(name) or [("", name)]
        company, table = first
        if table in self._named or any(matches(one, table) for one in self._excluded):
            return first
        if self._owners[table] > 1 and company in self._companies:
            return first
        for other in later:
            if self._is_known(other[1], table):
                # Navision's tables have no "$" in their names, but north_sales_lines may well
                # be a table of north's.
                if self._separator == "$" or company not in self._companies:
                    return other
                if not self._is_matched(table):
                    self._warn(
                        f'"{name}" is left out: it is taken for the table "{table}" of the tenant '
                        f'"{company}", not for "{other[1]}" of "{other[0]}". '
                        f'If that is right, add "{table}" to a dataset or to `exclude_tables`.'
                    )
                break
        return first

    def warn_if_cut(self, name: str, table: str, whole: set[str]) -> None:
        known = whole | self._named.difference(self._patterns)
        if table in known or any(matches(one, table) for one in self._excluded):
            return
        wanted = (one for one in known if one in self._named or self._is_matched(one))
        if longer := [one for one in wanted if one.startswith(table)]:
            self._warn(
                f'The table in "{name}" may be "{min(longer)}", cut at {LONGEST_NAME_BYTES} bytes, '
                "and is not loaded as that. "
                f'Shorten the prefix, or add "{table}" to `exclude_tables`.'
            )

    def _is_known(self, table: str, instead_of: str) -> bool:
        if table in self._named:
            return True
        return self._is_matched(table) and (
            table in self._owners or not self._is_matched(instead_of)
        )

    def _is_matched(self, table: str) -> bool:
        return any(matches(pattern, table) for pattern in self._patterns)

    def _splits(self, name: str) -> list[tuple[str, str]]:
        pieces, join = name.split(self._separator), self._separator.join
        splits = [(join(pieces[:at]), join(pieces[at:])) for at in range(1, len(pieces))]
        return [split for split in splits if pieces[0] and split[1]]
