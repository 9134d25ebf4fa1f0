"""Puts a job together from the config files that it refers to."""

from zoneinfo import ZoneInfo

from dds_pipelines.core.calendars import Calendar, format_time
from dds_pipelines.core.errors import InvalidConfig, Problem
from dds_pipelines.exports.config.calculation_spec import PERIOD_LENGTHS, fills
from dds_pipelines.exports.config.file_names import names_in_use
from dds_pipelines.exports.config.files import ConfigFiles, gather, path_of
from dds_pipelines.exports.config.spec import ExportSpec
from dds_pipelines.exports.config.target_spec import FileTarget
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
        loaded = ExportJob(self, name, job, template, target, captions, files)
        if isinstance(target, FileTarget) and target.file_name and loaded.is_periodic:
            self._require_distinct_files(loaded, target.file_name)
        return loaded

    def _require_distinct_files(self, job: ExportJob, template: str) -> None:
        """Refuse a `file_name` that two scheduled windows would share, also of two jobs."""
        file, names = (
            self.targets.label(job.spec.target),
            names_in_use(template, job.calendar),
        )
        if windows := next((windows for windows in names.values() if len(windows) > 1), None):
            first, second = (format_time(window.start, job.zone) for window in windows[:2])
            message = f'The windows of "{job.name}" from {first} and from {second} get one name'
            remedy = "Add what tells them apart to {start:...}; %z does so in the repeated hour."
            raise InvalidConfig(Problem(file, "file_name", message, remedy))
        for name in () if "{job}" in template else set(self.exports.names) - {job.name}:
            try:
                other = self.exports.get(name)
            except InvalidConfig:
                continue
            if other.target == job.spec.target and other.active and other.period != "adhoc":
                calendar = Calendar(other.period, ZoneInfo(other.timezone), other.day_start)
                if names.keys() & names_in_use(template, calendar).keys():
                    message = f'The jobs "{job.name}" and "{name}" give their files the same names'
                    remedy = "Add {job}, or give each job a target of its own."
                    raise InvalidConfig(Problem(file, "file_name", message, remedy))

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
