"""Registers the importers as a flow: how they are loaded, checked and run."""

from collections.abc import Iterator
from contextlib import suppress

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import DdsError, Problem, Unreachable, describe
from dds_pipelines.importers.config.loader import load, load_importers
from dds_pipelines.importers.config.spec import Layout
from dds_pipelines.importers.errors import HardError
from dds_pipelines.importers.history.retyping import pending_retypings
from dds_pipelines.importers.importer import FLOW_NAME, Importer, default_key
from dds_pipelines.runs.flow import Flow


def _probe(project_folder: ProjectFolder) -> Iterator[Problem]:
    for importer in load_importers(project_folder)[0].values():
        yield from _folder_problems(importer)
        yield from _invalid_defaults(importer)
        yield from _conversions(importer)


def _conversions(importer: Importer) -> Iterator[Problem]:
    label = importer.project_folder.label(importer.layout_path)
    try:
        # A database that is down is reported once, for the whole project.
        with suppress(Unreachable), importer.project_folder.connect() as connection:
            for change in pending_retypings(connection, importer):
                yield Problem(label, "", str(change), is_warning=change.is_safe)
    except HardError as error:
        yield Problem(label, "", str(error))


def _folder_problems(importer: Importer) -> Iterator[Problem]:
    try:
        importer.inbox.deliveries()
    except DdsError as error:
        yield Problem(importer.project_folder.label(importer.layout_path), "", describe(error))


def _invalid_defaults(importer: Importer) -> Iterator[Problem]:
    label = importer.project_folder.label(importer.properties_path)
    for file in importer.files.values():
        for name, text in importer.defaults_of(file).items():
            from dds_pipelines.importers.delivery.rows import parse_default

            try:
                parse_default(file, name, text)
            except ValueError as error:
                yield Problem(label, default_key(file, name), str(error), "Correct it.")


FLOW = Flow(
    FLOW_NAME,
    load=load,
    probe=_probe,
    models={"importers/*/layout": Layout},
    result_schemas=lambda project_folder: {
        found.schema for found in load_importers(project_folder)[0].values()
    },
)
