"""The config files of a project's exports."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from dds_pipelines.config.folder import ConfigFolder
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import InvalidConfig, Problem
from dds_pipelines.exports.config.source_spec import Source, SourceSpec
from dds_pipelines.exports.config.spec import BlockSpec, ExportSpec, MetadataSpec, TemplateSpec
from dds_pipelines.exports.config.target_spec import AnyTargetSpec, TargetSpec
from dds_pipelines.exports.sources.catalog import Block

MODELS: Mapping[str, Any] = {
    "exports/*": ExportSpec,
    "templates/*": TemplateSpec,
    "blocks/*": BlockSpec,
    "sources/*": SourceSpec,
    "targets/*": TargetSpec,
    "metadata": MetadataSpec,
}


class ConfigFiles:
    """The exports' config files. Each is read once, when needed; faults raise InvalidConfig."""

    def __init__(self, project_folder: ProjectFolder) -> None:
        self.project_folder = project_folder
        self.exports = ConfigFolder[ExportSpec](project_folder, "exports", "export job", ExportSpec)
        self.templates = ConfigFolder[TemplateSpec](
            project_folder, "templates", "template", TemplateSpec
        )
        self.blocks = ConfigFolder[BlockSpec](project_folder, "blocks", "block", BlockSpec)
        self.sources = ConfigFolder[Source](project_folder, "sources", "source", SourceSpec)
        self.targets = ConfigFolder[AnyTargetSpec](project_folder, "targets", "target", TargetSpec)
        self.metadata_path = project_folder.config / "metadata.yaml"

    def template(self, name: str, spec: TemplateSpec | None = None) -> list[Block]:
        template = spec or self.templates.get(name)
        label = self.project_folder.label(path_of(self.templates, name))

        def block(entry: str) -> Callable[[], Block]:
            return lambda: self.block(entry, self.blocks.referred_to(entry, label, "blocks"))

        return gather(*map(block, dict.fromkeys(template.blocks)))

    def block(self, name: str, spec: BlockSpec | None = None) -> Block:
        spec = spec or self.blocks.get(name)
        label = self.project_folder.label(path_of(self.blocks, name))
        return Block(name, label, spec, self.sources.referred_to(spec.source, label, "source"))

    @cached_property
    def captions(self) -> dict[str, str]:
        """The captions of the metadata fields that are flagged for export."""
        if not self.project_folder.has_optional(self.metadata_path):
            return {}
        fields: MetadataSpec = self.project_folder.load(self.metadata_path, MetadataSpec)
        return {name: field.caption or name for name, field in fields.items() if field.export}


def problems_of(load: Callable[..., object], *arguments: object) -> list[Problem]:
    """The config problems that the call raises, if any."""
    try:
        load(*arguments)
    except InvalidConfig as error:
        return list(error.problems)
    return []


def path_of(folder: ConfigFolder[Any], name: str) -> Path:
    """The file of that name, or where it would be saved."""
    return folder.path(name) if name in folder.names else folder.folder / f"{name}.yaml"


def gather(*steps: Callable[[], Any]) -> list[Any]:
    """Every step's result, or the problems of all that fail."""
    results: list[Any] = []
    problems = [p for step in steps for p in problems_of(lambda s=step: results.append(s()))]
    if problems:
        raise InvalidConfig(*problems)
    return results
