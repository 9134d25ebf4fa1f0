"""Loads the importers in config/importers/. A broken folder does not affect the others."""

from collections.abc import Iterator
from pathlib import Path

from dds_pipelines.config.folder import ENDINGS
from dds_pipelines.config.model import ResultSchema
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.config.validation import validate
from dds_pipelines.core.errors import InvalidConfig, Problem, UsageError, suggest
from dds_pipelines.importers.config.properties import read_properties
from dds_pipelines.importers.config.spec import Layout
from dds_pipelines.importers.importer import Importer, default_key
from dds_pipelines.runs.flow import Loaded


def importer_names(project_folder: ProjectFolder) -> list[str]:
    """The names of the folders under config/importers/, valid or not."""
    return sorted(
        path.name for path in project_folder.config.glob("importers/[!.]*") if path.is_dir()
    )


def require_importer(project_folder: ProjectFolder, name: str) -> None:
    """Raise UsageError, with a suggestion, unless an importer has this name."""
    if name not in (names := importer_names(project_folder)):
        raise UsageError(f'There is no importer "{name}". {suggest(name, names)}')


def load_importer(project_folder: ProjectFolder, name: str) -> Importer:
    """Load one importer, or raise InvalidConfig with its problems."""
    require_importer(project_folder, name)
    importers, broken = load_importers(project_folder)
    if name in broken:
        raise InvalidConfig(*broken[name])
    return importers[name]


def load_importers(
    project_folder: ProjectFolder,
) -> tuple[dict[str, Importer], dict[str, list[Problem]]]:
    """Load the valid importers, and collect the problems of the others."""
    importers: dict[str, Importer] = {}
    broken: dict[str, list[Problem]] = {}
    for name in importer_names(project_folder):
        try:
            importers[name] = _load(project_folder, name)
        except InvalidConfig as error:
            broken[name] = list(error.problems)
    for name, importer in importers.items():
        if problems := list(_shared_tables(importer, list(importers.values()))):
            broken[name] = problems
    return {name: found for name, found in importers.items() if name not in broken}, broken


def load(project_folder: ProjectFolder) -> Loaded:
    """Load every importer for the platform, and report files that belong to none."""
    importers, broken = load_importers(project_folder)
    remedy = "An importer is a folder: move the file to config/importers/NAME/layout.yaml."
    stray = [
        Problem(project_folder.label(path), "", "This file belongs to no importer", remedy)
        for path in sorted(project_folder.config.glob("importers/[!.]*"))
        if path.suffix.lower() in ENDINGS and path.is_file()
    ]
    return Loaded(list(importers.values()), broken, stray)


def _load(project_folder: ProjectFolder, name: str) -> Importer:
    folder = project_folder.config / "importers" / name
    layout_path, properties_path = _layout_path(folder), folder / "config.properties"
    problems: list[Problem] = []
    try:
        layout = project_folder.load(layout_path, Layout)
        files = layout.files_with_options(project_folder.settings.timezone)
        validate(
            ResultSchema,
            layout.schema_name or name,
            project_folder.label(layout_path),
            project_folder.variable,
        )
    except InvalidConfig as error:
        problems += error.problems
    try:
        properties, defaults = read_properties(project_folder, properties_path)
    except InvalidConfig as error:
        problems += error.problems
    if problems:
        raise InvalidConfig(*problems)
    importer = Importer(
        project_folder, name, layout_path, properties_path, layout, properties, defaults, files
    )
    if problems := list(_missing_defaults(importer)):
        raise InvalidConfig(*problems)
    return importer


def _layout_path(folder: Path) -> Path:
    paths = [folder / f"layout{ending}" for ending in ENDINGS]
    return next(filter(Path.exists, paths), paths[0])


def _missing_defaults(importer: Importer) -> Iterator[Problem]:
    for file in importer.files.values():
        for name, column in file.columns.items():
            if column.on_error == "default" and name not in importer.defaults_of(file):
                yield Problem(
                    importer.project_folder.label(importer.properties_path),
                    default_key(file, name),
                    "The column has `on_error: default`, but this setting is missing",
                    "Add it.",
                )


def _shared_tables(importer: Importer, everyone: list[Importer]) -> Iterator[Problem]:
    """Each would close the other's rows as missing."""
    for other in everyone:
        if other is not importer and other.schema == importer.schema:
            theirs = {file.table for file in other.files.values()}
            for name, file in importer.files.items():
                if file.table in theirs:
                    yield Problem(
                        importer.project_folder.label(importer.layout_path),
                        f"files.{name}.table",
                        f'The importer "{other.name}" also writes to {other.schema}.{file.table}',
                        "Give one of them another `schema`.",
                    )
