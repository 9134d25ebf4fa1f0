"""Puts a job together from the config files that it refers to."""

from dds_pipelines.core.errors import InvalidConfig, Problem
from dds_pipelines.exports.config.calculation_spec import PERIOD_LENGTHS, fills
from dds_pipelines.exports.config.files import ConfigFiles, gather, path_of
from dds_pipelines.exports.config.spec import ExportSpec
from dds_pipelines.exports.job import ExportJob
from dds_pipelines.exports.sources.catalog import Block


class ConfigLoader(ConfigFiles):
    """The exports' config files, and the jobs that they add up to."""

    def job(self, name: str, spec: ExportSpec | None = None) -> ExportJob:
        """The job of that name or, with `spec`, the job as it would be if that were saved."""
        path = path_of(self.exports, name) if spec else self.exports.path(name)
        label, job = self.project_folder.label(path), spec or self.exports.get(name)
        template, target, captions = gather(
            lambda: self._template_of(job, label),
            lambda: self.targets.referred_to(job.target, label, "target"),
            lambda: self.captions,
        )
        _require_whole_buckets(job, template, label)
        files = [path, self.templates.path(job.template), self.targets.path(job.target)]
        files += [self.blocks.path(block.name) for block in template]
        files += [self.sources.path(block.spec.source) for block in template]
        files.append(self.metadata_path)
        return ExportJob(self, name, job, template, target, captions, files)

    def _template_of(self, job: ExportSpec, label: str) -> list[Block]:
        self.templates.referred_to(job.template, label, "template")
        return self.template(job.template)


def _require_whole_buckets(job: ExportSpec, blocks: list[Block], label: str) -> None:
    for block in blocks:
        resample = block.spec.resample
        if (
            job.period != "adhoc"
            and resample
            and not fills(resample.length, PERIOD_LENGTHS[job.period])
        ):
            message = (
                f"{block.file} resamples to {resample.interval}, which such a window cuts apart"
            )
            raise InvalidConfig(Problem(label, "period", message, "Choose a longer period."))
