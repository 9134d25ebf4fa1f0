"""What gateways have in common whose connector knows the tables, the tenants and the years."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any, ClassVar

import yaml

from dds_pipelines.core.errors import suggest
from dds_pipelines.gateways.config.selection import ALL
from dds_pipelines.gateways.connector import GatewaySpec, Table


@cache
def read_preset(name: str) -> dict[str, Any]:
    """The YAML preset that ships with a kind of source."""
    return dict(
        yaml.load(files(__package__).joinpath(name, f"{name}.yaml").read_bytes(), yaml.CSafeLoader)
    )


class PresetGateway(GatewaySpec):
    """Without `datasets` it has all tables of its preset. With them, it has those named."""

    brings_tables: ClassVar[bool] = True
    takes_other_tables: ClassVar[bool] = False

    def preset(self) -> list[Table]:
        raise NotImplementedError

    @property
    def has_tenants(self) -> bool:
        return True

    def chosen_tables(self) -> list[Table]:
        preset = {table.name: table for table in self.preset()}
        chosen = []
        for table in super().declared_tables():
            if known := preset.get(table.name):
                given = {name: getattr(table.spec, name) for name in table.spec.model_fields_set}
                spec = table.spec.model_copy(
                    update=known.spec.model_dump(exclude_unset=True) | given
                )
                chosen.append(replace(known, dataset=table.dataset, spec=spec))
            elif self.takes_other_tables:
                chosen.append(table)
        return chosen if self.datasets else list(preset.values())

    def declared_tables(self) -> list[Table]:
        return self.chosen_tables()

    def faults(self) -> Iterator[tuple[str, str, str]]:
        yield from super().faults()
        if self.tenants.column or self.tenants.single:
            yield "tenants", "This source names its own tenants", "Remove `column` and `single`."
        known = [table.name for table in self.preset()]
        for table in super().declared_tables():
            if table.name not in known and not self.takes_other_tables:
                field = f"datasets.{table.dataset}.{table.name}"
                yield field, "This source has no such table", suggest(table.name, known)
        datasets = {table.dataset for table in self.chosen_tables()}
        for select in (self.select, *(schedule.select for schedule in self.schedules.values())):
            for name in {*select.datasets, *select.exclude_datasets} - {*datasets, *ALL}:
                yield "select", f'There is no dataset "{name}"', suggest(name, datasets)
