"""Drafts a gateway file from what a source's catalogue says."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from dds_pipelines.config.drafts import WithVariables, as_yaml, new_file, settings, write_lines
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.config.validation import validate
from dds_pipelines.config.variables import expand
from dds_pipelines.core.errors import InvalidConfig, UsageError, suggest
from dds_pipelines.core.secrets import redact, remember_passwords_in
from dds_pipelines.gateways.config.table_spec import matches
from dds_pipelines.gateways.flow import GatewayFolder
from dds_pipelines.gateways.sources.context import Context
from dds_pipelines.gateways.sources.model import TableUnfit
from dds_pipelines.gateways.sources.sql.database import Relation
from dds_pipelines.gateways.sources.sql.places import Place, Places
from dds_pipelines.gateways.sources.sql.spec import SELF, SqlGateway

log = logging.getLogger(__name__)

Keys = list[tuple[str, dict[str, str]]]

_TENANT = re.compile(
    r"(tenant|mandant|company|organi[sz]ation|firma|bukrs)_?(id|key|no|nr|code)?|entity", re.I
)
_POSTING_DATE = re.compile(
    r"^(date|datum|day|budat|(tran|doc|ord)_?date)$"
    r"|(post|book|buch|beleg|invoice|order|pay|entry|trans).*(dat|_at|_on)",
    re.I,
)
_YEAR = re.compile(r"(fiscal|financial|geschaefts|geschäfts|wirtschafts|g)?_?(year|jahr)", re.I)
_PERIOD = re.compile(r"periode", re.I)
_MONEY = re.compile(r"amount|betrag|price|preis|total|debit|credit|soll|haben|cost|saldo", re.I)
# Of a name whose words are set apart by "_".
_PRIVATE = re.compile(
    r"pass_?(word|wort|wd|phrase|hash)|kennwort|adgangskode|secret|(api|private|access)_?key|iban"
    r"|(^|_)(pwd?|pass|pin|salt|token|bic|swift|blz|cvv|cvc|ssn|bankn|bankl)(_|$)"
    r"|bank_?(acc|acct|account|konto|code|branch|leitzahl|verbindung)(?!.*(group|type|name))"
    r"|routing_?number|card_?(no|nr|number)(_|$)"
)
# Bank details too, in a table of bank accounts.
_ACCOUNT_NUMBER = re.compile(r"((acc|acct|account|konto)_?)?(no|nr|number|nummer)")
_BANK_TABLE = re.compile(r"bank_?(acc|konto|verbindung)|(^|_)rib(\d|_|$)")
_REFERENCE = re.compile(r"^fk_|_id$")


def write_draft(
    project_folder: ProjectFolder,
    name: str,
    url: str,
    schema: str | None,
    patterns: Sequence[str],
    tenant_column: str | None,
) -> Path:
    """Write a gateway file from the tables of a SQL source, and return its path."""
    path = new_file(project_folder.config / "gateways", name)
    # Asked first, since reading config makes the variables' passwords known too.
    has_password = _contains_password(url)
    document: dict[str, Any] = {
        "source_id": 1 + max(_source_ids(project_folder), default=0),
        "source": {"kind": "sql", "url": url} | ({"schema": schema} if schema else {}),
    }
    tenants, datasets = _read(project_folder, document, patterns, tenant_column)
    document["source"]["url"] = WithVariables(_url_variable(name) if has_password else url)
    write_lines(path, _lines(document, tenants, datasets))
    return path


def _source_ids(project_folder: ProjectFolder) -> Iterator[int]:
    """Of broken gateways too: one that only lacks a variable here may well have staged rows."""
    folder = GatewayFolder(project_folder)
    for name in folder.names:
        with suppress(InvalidConfig, LookupError, TypeError, ValueError):
            written = project_folder.document(folder.path(name))["source_id"]
            yield int(expand(written, project_folder.variable)[0])


def _contains_password(url: str) -> bool:
    literal = re.sub(r"\$\{\w+\}", "", url)
    remember_passwords_in(literal)
    return redact(literal) != literal


def _url_variable(name: str) -> str:
    variable = re.sub(r"\W", "_", name, flags=re.ASCII).upper().lstrip("_0123456789") + "_URL"
    log.warning("The URL has a password, so the file says ${%s}. Set that in .env.", variable)
    return f"${{{variable}}}"


def _read(
    project_folder: ProjectFolder,
    document: dict[str, Any],
    patterns: Sequence[str],
    column: str | None,
) -> tuple[dict[str, str], dict[str, dict[str, Any]]]:
    def places(tenants: dict[str, str]) -> Places:
        written = document | {"datasets": {}, "tenants": tenants}
        spec = validate(SqlGateway, written, "--url", project_folder.variable)
        return Places(spec, Context(project_folder, spec, "--url", log.warning, lambda: None))

    with closing(places({})) as plain:
        names = plain.shared(None)[0].names
        has_prefixes = not column and sum("$" in name for name in names) > len(names) / 2
        if not has_prefixes:
            return _by_column(plain.shared(None)[0], patterns, column)
    tenants = {"table_prefix": "$"}
    with closing(places(tenants)) as prefixed:
        own = {n: r for p in prefixed.of_tenants(None) for n, r in _relations(p, patterns).items()}
        shared = _relations(prefixed.shared(None)[0], patterns)
    tables = {name: _entry(relation) for name, relation in sorted(own.items())}
    tables |= {
        name: {"shared": True} | _private(r) for name, r in shared.items() if name not in own
    }
    return tenants, _grouped(tables)


def _relations(place: Place, patterns: Sequence[str]) -> dict[str, Relation]:
    names = [name for name in place.names if any(matches(pattern, name) for pattern in patterns)]
    relations = {}
    for name in names:
        try:
            for relation in place.relations(name)[:1]:
                relations[name] = relation
        except TableUnfit as error:
            log.warning("%s It is left out.", error)
    return relations


def _by_column(
    place: Place, patterns: Sequence[str], column: str | None
) -> tuple[dict[str, str], dict[str, dict[str, Any]]]:
    relations = _relations(place, patterns)
    if not relations:
        remedy = (
            suggest(patterns[0], place.names) if place.names else "Name its schema with --schema."
        )
        raise UsageError(f"The source has no table that matches {', '.join(patterns)}. {remedy}")
    everywhere = Counter(c.name for relation in relations.values() for c in relation.columns)
    if column and column not in everywhere:
        raise UsageError(f'No table has a column "{column}". {suggest(column, everywhere)}')
    # A tenant's column is in more than the odd table.
    common = (name for name, count in everywhere.most_common() if count >= len(relations) / 20)
    column = column or next(filter(_TENANT.fullmatch, common), None)
    tables = {name: _entry(relation) for name, relation in relations.items()}
    split = {n for n, r in relations.items() if any(c.name == column for c in r.columns)}
    for name, relation in relations.items():
        if name not in split:
            parents = split if column else {n for n in tables if _is_yearly(tables[n])}
            keys = place.database.foreign_keys(relation) or _undeclared_keys(relation, relations)
            keys = [(parent, key) for parent, key in keys if parent in parents - {name}]
            tables[name] = _under_parent(tables[name], keys, tables, bool(column))
            if parent := tables[name].get("via", {}).get("table"):
                pair = relation, relations[parent]
                tables[name] |= _year_from(tables[name], tables[parent], *pair)
    return {"column": column} if column else {}, _grouped(tables)


def _undeclared_keys(relation: Relation, others: dict[str, Relation]) -> Keys:
    """Many systems declare no foreign keys, but name a column like its parent's primary key."""
    names = {column.name for column in relation.columns} - {"id", "ID", "Id"}
    # A key that several tables have, such as "rowid", points to none of them.
    tables = Counter(tuple(other.primary_key) for other in others.values())
    return [
        (name, {column: column for column in other.primary_key})
        for name, other in others.items()
        if other.primary_key and set(other.primary_key) <= names
        if tables[tuple(other.primary_key)] == 1
    ]


def _under_parent(
    entry: dict[str, Any], keys: Keys, tables: dict[str, dict[str, Any]], has_tenants: bool
) -> dict[str, Any]:
    if not keys or (not has_tenants and _is_yearly(entry)):
        return ({"shared": True} if has_tenants else {}) | entry
    parent, key = max(keys, key=lambda found: (_is_yearly(tables[found[0]]), len(found[1])))
    return entry | {"via": {"table": parent, "key": key}}


def _year_from(
    entry: dict[str, Any], parents_entry: dict[str, Any], child: Relation, parent: Relation
) -> dict[str, str]:
    """Where both have the year's column, the lines follow a header that goes by it."""
    column = _year_source(entry) or _year_source(parents_entry)
    if not all(any(c.name == column for c in table.columns) for table in (child, parent)):
        return {}
    return {"year_from": parent.name if column == _year_source(parents_entry) else SELF}


def _entry(relation: Relation) -> dict[str, Any]:
    dates = [c.name for c in relation.columns if c.kind in ("date", "timestamp", "instant")]
    numbers = [c.name for c in relation.columns if c.kind == "integer"]
    guesses = [("year_column", name) for name in numbers if _YEAR.fullmatch(name)]
    guesses += [("period_column", name) for name in numbers if _PERIOD.fullmatch(name)]
    guesses += [("date_column", name) for name in dates if _POSTING_DATE.search(name)]
    money = [c.name for c in relation.columns if c.kind == "float" and _MONEY.search(c.name)]
    return dict(guesses[:1]) | ({"decimals": money} if money else {}) | _private(relation)


def _private(relation: Relation) -> dict[str, list[str]]:
    """The setting that keeps out what looks like a password or bank details."""
    is_of_banks = _BANK_TABLE.search(_words(relation.name))
    names = [
        column.name
        for column in relation.columns
        if (words := _words(column.name))
        and (_PRIVATE.search(words) or (is_of_banks and _ACCOUNT_NUMBER.fullmatch(words)))
        and not (column.kind == "integer" and _REFERENCE.search(words))
        and column.name not in relation.primary_key
        and column.kind not in ("date", "timestamp", "instant")
    ]
    return {"exclude_columns": names} if names else {}


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()


def _year_source(entry: dict[str, Any]) -> str | None:
    return next((column for key, column in entry.items() if key.endswith("_column")), None)


def _is_yearly(entry: dict[str, Any]) -> bool:
    return _year_source(entry) is not None


def _grouped(tables: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    datasets: dict[str, dict[str, Any]] = {"transactions": {}, "master_data": {}}
    for name, entry in tables.items():
        is_yearly = _is_yearly(entry) or _is_yearly(
            tables.get(entry.get("via", {}).get("table"), {})
        )
        datasets["transactions" if is_yearly else "master_data"][name] = entry
    return {name: dataset for name, dataset in datasets.items() if dataset}


def _lines(
    document: dict[str, Any], tenants: dict[str, str], datasets: dict[str, dict[str, Any]]
) -> Iterator[str]:
    yield "# A draft: the tenant and date columns are guesses from their names."
    yield from settings(document | {"target": {"schema": "staging"}})
    no_tenants = "# tenants: {column: ...}    # unless there is only one"
    yield f"tenants: {as_yaml(tenants)}" if tenants else no_tenants
    yield 'fiscal_year_start: "01-01"'
    yield "datasets:"
    for dataset, tables in datasets.items():
        yield f"  {dataset}:"
        for name, entry in tables.items():
            if private := entry.get("exclude_columns"):
                yield "    # Excluded, since they look like passwords or bank details:"
                log.warning("%s: excluded as possibly private: %s.", name, ", ".join(private))
            yield from settings({name: entry}, "    ")
    yield "# schedules:"
    yield '#   nightly: {cron: "30 2 * * *", select: {fiscal_years: [current, previous]}}'
    yield '#   monthly: {cron: "0 4 1 * *"}'
