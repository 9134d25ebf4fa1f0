"""The export files of a project, and the jobs that they add up to."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from dds_pipelines.config.folder import ConfigFolder
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import InvalidConfig, Problem
from dds_pipelines.exports.config.source_spec import Source, SourceSpec
from dds_pipelines.exports.config.spec import BlockSpec, ExportSpec, MetadataSpec, TemplateSpec
from dds_pipelines.exports.config.target_spec import Target, TargetSpec
from dds_pipelines.exports.job import ExportJob
from dds_pipelines.exports.sources.catalog import Block

MODELS: Mapping[str, Any] = {
    "exports/*": ExportSpec,
    "templates/*": TemplateSpec,
    "blocks/*": BlockSpec,
    "sources/*": SourceSpec,
    "targets/*": TargetSpec,
    "metadata": MetadataSpec,
}


class ConfigLoader:
    """Reads each file once, and only when it is needed. Faults raise InvalidConfig."""

    def __init__(self, project_folder: ProjectFolder) -> None:
        self.project_folder = project_folder
        self.exports = ConfigFolder[ExportSpec](project_folder, "exports", "export job", ExportSpec)
        self.templates = ConfigFolder[TemplateSpec](
            project_folder, "templates", "template", TemplateSpec
        )
        self.blocks = ConfigFolder[BlockSpec](project_folder, "blocks", "block", BlockSpec)
        self.sources = ConfigFolder[Source](project_folder, "sources", "source", SourceSpec)
        self.targets = ConfigFolder[Target](project_folder, "targets", "target", TargetSpec)
        self._metadata_path = project_folder.config / "metadata.yaml"

    def job(self, name: str, spec: ExportSpec | None = None) -> ExportJob:
        """With `spec`, the job as it would be if that were saved."""
        path = _path(self.exports, name) if spec else self.exports.path(name)
        label, job = self.project_folder.label(path), spec or self.exports.get(name)
        template, target, captions = _all(
            lambda: self._template_of(job, label),
            lambda: self.targets.referred_to(job.target, label, "target"),
            lambda: self.captions,
        )
        files = [path, self.templates.path(job.template), self.targets.path(job.target)]
        files += [self.blocks.path(block.name) for block in template]
        files += [self.sources.path(block.spec.source) for block in template]
        files.append(self._metadata_path)
        return ExportJob(self, name, job, template, target, captions, files)

    def template(self, name: str, spec: TemplateSpec | None = None) -> list[Block]:
        template = spec or self.templates.get(name)
        label = self.project_folder.label(_path(self.templates, name))

        def block(entry: str) -> Callable[[], Block]:
            return lambda: self.block(entry, self.blocks.referred_to(entry, label, "blocks"))

        return _all(*map(block, dict.fromkeys(template.blocks)))

    def block(self, name: str, spec: BlockSpec | None = None) -> Block:
        spec = spec or self.blocks.get(name)
        label = self.project_folder.label(_path(self.blocks, name))
        return Block(name, label, spec, self.sources.referred_to(spec.source, label, "source"))

    @cached_property
    def captions(self) -> dict[str, str]:
        """Of the metadata fields that are flagged for export."""
        if not self.project_folder.has_optional(self._metadata_path):
            return {}
        fields: MetadataSpec = self.project_folder.load(self._metadata_path, MetadataSpec)
        return {name: field.caption or name for name, field in fields.items() if field.export}

    def _template_of(self, job: ExportSpec, label: str) -> list[Block]:
        self.templates.referred_to(job.template, label, "template")
        return self.template(job.template)


def problems_of(load: Callable[..., object], *arguments: object) -> list[Problem]:
    try:
        load(*arguments)
    except InvalidConfig as error:
        return list(error.problems)
    return []


def _path(folder: ConfigFolder[Any], name: str) -> Path:
    return folder.path(name) if name in folder.names else folder.folder / f"{name}.yaml"


def _all(*steps: Callable[[], Any]) -> list[Any]:
    """Every step's result, or the problems of all that fail."""
    results: list[Any] = []
    problems = [p for step in steps for p in problems_of(lambda s=step: results.append(s()))]
    if problems:
        raise InvalidConfig(*problems)
    return results
