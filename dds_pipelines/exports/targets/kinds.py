"""Chooses the target for a file in config/targets/."""

from typing import assert_never

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.exports.config.target_spec import AnyTargetSpec
from dds_pipelines.exports.formats.kinds import open_format
from dds_pipelines.exports.targets.folder import FolderTarget
from dds_pipelines.exports.targets.protocol import Target


def open_target(project_folder: ProjectFolder, spec: AnyTargetSpec) -> Target:
    """The target that the config describes, with its format. It makes no connection yet."""
    match spec.kind:
        case "files":
            return FolderTarget(project_folder, spec, open_format(spec))
        case "database":
            # Imported late, so that an export to a file starts sooner.
            from dds_pipelines.exports.targets.postgres import PostgresTarget

            return PostgresTarget(project_folder, spec)
        case _:
            assert_never(spec)
