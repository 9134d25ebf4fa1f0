"""A project as a component of a `dg` project."""

import dagster as dg

from dds_pipelines.defs.build import build_definitions


class DdsProject(dg.Component, dg.Model, dg.Resolvable):
    """The exports, gateways and importers of one dds-pipelines project.

    `project` is its folder, from the `dg` project's root. `key_prefix` keeps projects apart.
    """

    project: str
    key_prefix: str | None = None

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        return build_definitions(context.project_root / self.project, self.key_prefix)
