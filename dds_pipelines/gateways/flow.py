"""The gateway files of a project."""

from collections.abc import Iterator
from itertools import permutations
from pathlib import Path

from dds_pipelines.config.folder import ENDINGS, ConfigFolder
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.config.validation import validate
from dds_pipelines.core.errors import DdsError, InvalidConfig, Problem, UsageError
from dds_pipelines.gateways.config.kinds import any_built_in, model_of
from dds_pipelines.gateways.config.spec import GatewaySpec
from dds_pipelines.gateways.gateway import FLOW_NAME, Gateway
from dds_pipelines.runs.flow import Flow, Loaded


def read_gateway(project_folder: ProjectFolder, path: Path) -> Gateway:
    """Read and validate one gateway file."""
    file = project_folder.label(path)
    document = project_folder.document(path)
    spec: GatewaySpec = validate(model_of(document, file), document, file, project_folder.variable)
    if problems := [Problem(file, *fault) for fault in spec.faults()]:
        raise InvalidConfig(*problems)
    return Gateway(project_folder, path.stem, path, spec)


class GatewayFolder(ConfigFolder[Gateway]):
    """The files in config/gateways/."""

    def __init__(self, project_folder: ProjectFolder) -> None:
        super().__init__(project_folder, "gateways", "gateway", None)

    def parse(self, path: Path) -> Gateway:
        return read_gateway(self.project_folder, path)

    def valid(self) -> tuple[list[Gateway], dict[str, list[Problem]]]:
        gateways, broken = [], {}
        for name in self.names:
            try:
                gateways.append(self.get(name))
            except InvalidConfig as error:
                broken[name] = list(error.problems)
        return gateways, broken


def find_gateway(project_folder: ProjectFolder, name_or_path: str) -> Gateway:
    """The gateway with this name or file. One that would overwrite another's rows is refused."""
    folder, path = GatewayFolder(project_folder), Path(name_or_path)
    if name_or_path in folder.names or path.suffix.lower() not in ENDINGS:
        gateway = folder.get(name_or_path)
    elif found := [
        place for place in (path.absolute(), project_folder.path(path)) if place.is_file()
    ]:
        gateway = read_gateway(project_folder, found[0])
    else:
        raise UsageError(f"There is no file {name_or_path}.")
    # A file elsewhere that has a gateway's name stands in for it.
    others = [other for other in folder.valid()[0] if other.name != gateway.name]
    if problems := [problem for other in others if (problem := _clash(gateway, other))]:
        raise InvalidConfig(*problems)
    return gateway


def _clash(one: Gateway, other: Gateway) -> Problem | None:
    """The problem if both would fill one table. Those from patterns are checked at run time."""
    if (one.target_identity, one.spec.source_id) != (other.target_identity, other.spec.source_id):
        return None
    shared = {t.name for t in one.known_tables()} & {t.name for t in other.known_tables()}
    if not shared:
        return None
    message = (
        f'The gateway "{other.name}" fills {min(shared)} under the DatenquellenID '
        f"{one.spec.source_id} too, so the two would overwrite each other"
    )
    return Problem(one.file, "source_id", message, "Give each its own source_id.")


def load(project_folder: ProjectFolder) -> Loaded:
    """The project's valid gateways, and the problems of the others."""
    gateways, broken = GatewayFolder(project_folder).valid()
    for one, other in permutations(gateways, 2):
        if problem := _clash(one, other):
            broken.setdefault(one.name, []).append(problem)
    return Loaded([gateway for gateway in gateways if gateway.name not in broken], broken)


def probe(project_folder: ProjectFolder) -> Iterator[Problem]:
    """Try each gateway's source and target, for `dds check`."""
    from dds_pipelines.gateways.copies.sync import copy_problems
    from dds_pipelines.gateways.staging.setup import problems_of
    from dds_pipelines.gateways.verify.closing import closed_year_problems

    for gateway in GatewayFolder(project_folder).valid()[0]:
        try:
            yield from problems_of(gateway)
            yield from copy_problems(gateway)
            yield from closed_year_problems(gateway)
        except InvalidConfig as error:
            yield from error.problems
        except DdsError as error:
            yield Problem(gateway.file, "source", str(error), "Check the source and its login.")


def result_schemas(project_folder: ProjectFolder) -> set[str]:
    """The schemas of the platform's database that hold staging tables."""
    return {
        gateway.schema
        for gateway in GatewayFolder(project_folder).valid()[0]
        if not gateway.spec.target.url
    }


FLOW = Flow(FLOW_NAME, load, probe, {"gateways/*": any_built_in()}, result_schemas)
