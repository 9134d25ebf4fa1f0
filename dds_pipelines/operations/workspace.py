"""The code locations that a project's workspace.yaml lists beside ours."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dds_pipelines.config.documents import read_document
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import InvalidConfig, Problem, suggest
from dds_pipelines.runs.dagster_names import LOCATION

WORKSPACE_FILE = "workspace.yaml"
OUR_MODULE = "dds_pipelines.definitions"
_REMOTE = "grpc_server"
# For each kind of entry: the field that names the code, and the code server's option for it.
_KINDS = {
    "python_file": ("relative_path", "--python-file"),
    "python_module": ("module_name", "--module-name"),
    "python_package": ("package_name", "--package-name"),
    "autoload_defs_module": ("module_name", "--autoload-defs-module-name"),
}


@dataclass(frozen=True)
class Location:
    """A code location of the users' own."""

    name: str
    # What `dagster code-server start` needs to load it, and the Python that runs that.
    options: tuple[str, ...] = ()
    python: str = sys.executable
    # Its `grpc_server` entry, if the users run its server themselves.
    remote: dict[str, Any] | None = None


def other_locations(project_folder: ProjectFolder) -> tuple[list[Location], list[Problem]]:
    """The valid entries, and the problems of the others."""
    path = project_folder.root / WORKSPACE_FILE
    try:
        document = read_document(path, WORKSPACE_FILE) if path.exists() else {"load_from": []}
    except InvalidConfig as error:
        return [], list(error.problems)
    entries = document.get("load_from") if isinstance(document, dict) else None
    if not isinstance(entries, list):
        return [], [Problem(WORKSPACE_FILE, "load_from", "This must be a list of code locations")]
    locations: dict[str, Location] = {}
    problems = []
    for number, entry in enumerate(entries):
        try:
            if location := _location(project_folder.root, entry):
                if location.name in (LOCATION, *locations):
                    raise ValueError(f'The name "{location.name}" is taken. Set `location_name`.')
                locations[location.name] = location
        except ValueError as error:
            problems.append(Problem(WORKSPACE_FILE, f"load_from.{number}", str(error)))
    return list(locations.values()), problems


def _location(root: Path, entry: object) -> Location | None:
    """None for our own definitions."""
    if not isinstance(entry, dict) or len(entry) != 1:
        raise ValueError("An entry has one key, such as `python_file`.")
    [(kind, given)] = entry.items()
    if kind == _REMOTE:
        return _remote(given)
    if kind not in _KINDS:
        raise ValueError(f'"{kind}" is no kind of location. {suggest(kind, [*_KINDS, _REMOTE])}')
    field, option = _KINDS[kind]
    known = (field, "attribute", "location_name", "working_directory", "executable_path")
    fields = _fields({field: given} if isinstance(given, str) else given, known)
    if not (code := fields.get(field)):
        raise ValueError(f"`{field}` is missing.")
    if code == OUR_MODULE:
        return None
    name, is_file = code, kind == "python_file"
    if is_file:
        name, code = Path(code).name, str(root / code)
    options = [option, code, "--working-directory", str(root / fields.get("working_directory", ""))]
    if attribute := fields.get("attribute"):
        name, options = f"{name}:{attribute}", [*options, "--attribute", attribute]
    python = root / Path(fields.get("executable_path", sys.executable)).expanduser()
    if not python.is_file():
        raise ValueError(f"There is no {python}. Correct `executable_path`.")
    return Location(fields.get("location_name", name), tuple(options), str(python))


def _remote(given: object) -> Location:
    fields: dict[str, Any] = _fields(given, ("host", "port", "socket", "location_name", "ssl"))
    if ("socket" in fields) == fields.get("port", "").isdecimal():
        raise ValueError("Give either a `socket`, or a `port` as a number.")
    name = f"grpc:{fields.get('host', 'localhost')}:{fields.get('port') or fields['socket']}"
    if "port" in fields:
        fields["port"] = int(fields["port"])
    fields["ssl"] = fields.get("ssl", "").lower() == "true"
    return Location(fields.setdefault("location_name", name), remote=fields)


def _fields(given: object, known: tuple[str, ...]) -> dict[str, str]:
    if not isinstance(given, dict) or not all(isinstance(v, str) for v in given.values()):
        raise ValueError("Each of an entry's fields holds one value.")
    for name in sorted(given.keys() - set(known)):
        raise ValueError(f'The field "{name}" is unknown. {suggest(name, known)}')
    return dict(given)
