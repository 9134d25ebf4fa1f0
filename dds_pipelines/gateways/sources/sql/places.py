"""Where tenants keep their tables: together, or each under a prefix, a schema or a database."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property

from pydantic import SecretStr

from dds_pipelines.core.errors import BadData, DdsError
from dds_pipelines.gateways.config.table_spec import matches
from dds_pipelines.gateways.sources.context import Context
from dds_pipelines.gateways.sources.model import TableUnfit
from dds_pipelines.gateways.sources.sql.apps import precedence
from dds_pipelines.gateways.sources.sql.database import Database, Relation
from dds_pipelines.gateways.sources.sql.prefixes import by_prefix
from dds_pipelines.gateways.sources.sql.spec import SqlGateway
from dds_pipelines.storage.connections import is_postgres


def spelt(name: str, names: Collection[str], db: Database) -> str:
    """The one of `names` that the database takes a name from config for, or else that name."""
    if name in names or not db.ignores_case:
        return name
    return next((other for other in names if other.casefold() == name.casefold()), name)


class Place:
    """The tables of one tenant, or of all. `tenant` is None where the rows have to tell."""

    def __init__(
        self,
        tenant: str | None,
        connect: Callable[[], Database],
        schema: str | None,
        physical: dict[str, list[str]] | None = None,
    ) -> None:
        self.tenant, self._connect, self._schema = tenant, connect, schema
        # By table: its names in the source, where they differ.
        self._physical = physical
        self._described: dict[str, list[Relation]] = {}
        self._others: dict[str | None, Place] = {}

    def in_schema(self, schema: str | None) -> "Place":
        """The same tenant's tables in another schema."""
        if schema == self._schema or self._physical is not None:
            return self
        return self._others.setdefault(schema, Place(self.tenant, self._connect, schema))

    @property
    def database(self) -> Database:
        return self._connect()

    @cached_property
    def names(self) -> Sequence[str]:
        if self._physical is not None:
            return list(self._physical)
        return self.database.table_names(self._schema or self.database.default_schema)

    def relations(self, name: str) -> list[Relation]:
        """The tables of that name. In Navision, several apps may each have one."""
        name = spelt(name, self.names, self.database) if self.database.ignores_case else name
        if name not in self._described:
            physical = [name] if self._physical is None else self._physical.get(name, [])
            schema = self._schema or self.database.default_schema
            try:
                found = [r for one in physical if (r := self.database.describe(schema, one))]
            except BadData as error:  # such as a view whose table is gone
                raise TableUnfit(f"The columns of {name} cannot be read. {error}") from None
            self._described[name] = sorted(found, key=precedence)
        return self._described[name]


class Places:
    """The databases and schemas in which a gateway's tables lie."""

    def __init__(self, spec: SqlGateway, context: Context) -> None:
        self.spec, self.context = spec, context
        self.open: dict[str, Database] = {}
        self._refused: dict[str, DdsError] = {}
        self._of_tenants: dict[str | None, Sequence[Place]] = {}
        self._shared: dict[str | None, Sequence[Place]] = {}

    def close(self) -> None:
        for database in self.open.values():
            database.close()

    @property
    def are_tenants(self) -> bool:
        """Whether a row's tenant is its place's."""
        return self.spec.has_tenants and not self.spec.tenants.column

    def shared(self, schema: str | None) -> Sequence[Place]:
        schema, url = schema or self.spec.source.schema_name, self.spec.source.url
        if url and schema not in self._shared:
            place = Place(None, self._connector(url), schema)
            if self.spec.tenants.table_prefix:
                unprefixed = by_prefix(place.names, self.spec, lambda _: None).get("", {})
                place = Place(None, self._connector(url), schema, unprefixed)
            self._shared[schema] = [place]
        return self._shared.get(schema, ())

    def of_tenants(self, schema: str | None) -> Sequence[Place]:
        schema = schema or self.spec.source.schema_name
        if schema not in self._of_tenants:
            self._of_tenants[schema] = self._find(schema)
        return self._of_tenants[schema]

    def _find(self, schema: str | None) -> Sequence[Place]:
        tenants, url = self.spec.tenants, self.spec.source.url
        if tenants.databases or url is None:
            return [Place(t, self._connector(u), schema) for t, u in tenants.databases.items()]
        connect = self._connector(url)
        if tenants.schemas:
            db = connect()
            names = [
                name
                for name in db.schemas()
                if any(matches(p, name, ignore_case=db.ignores_case) for p in tenants.schemas)
            ]
            return [
                Place(name, connect, name) for name in names if name != self.spec.target.schema_name
            ]
        if tenants.table_prefix:
            found = by_prefix(Place(None, connect, schema).names, self.spec, self.context.warn)
            return [Place(p, connect, schema, tables) for p, tables in found.items() if p]
        return [Place(tenants.single, connect, schema)] if tenants.single else self.shared(schema)

    def _connector(self, secret: SecretStr) -> Callable[[], Database]:
        url = secret.get_secret_value()

        def connect() -> Database:
            if url in self._refused:
                raise self._refused[url]
            if url not in self.open:
                try:
                    self.open[url] = open_database(url, self.context)
                except DdsError as error:
                    self._refused[url] = error
                    raise
            return self.open[url]

        return connect


def open_database(url: str, context: Context) -> Database:
    """Connect to a source database."""
    if is_postgres(url):
        from dds_pipelines.gateways.sources.sql.dialects.postgres import Postgres

        return Postgres(url, context.check_cancelled)
    from dds_pipelines.gateways.sources.sql.dialects.by_url import open_dialect

    return open_dialect(url, context.home, context.check_cancelled)
