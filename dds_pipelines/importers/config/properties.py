"""config/importers/NAME/config.properties, in Java's format and with the old importer's keys."""

import re
from pathlib import Path

from pydantic import Field, PositiveInt

from dds_pipelines.config.model import Spec
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.config.validation import validate
from dds_pipelines.config.variables import expand
from dds_pipelines.core.errors import InvalidConfig, Problem

DEFAULT_PREFIX = "field.default."
_ENTRY = re.compile(r"((?:\\.|[^=:\\])+?)\s*[=:]\s*(.*)")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))")
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r"}


class Properties(Spec):
    """The settings in an importer's config.properties."""

    chunk_size: PositiveInt = Field(
        10_000,
        alias="transaction.chunksize",
        description="Rows written per commit of a transactional* delivery.",
    )
    clean_enabled: bool = Field(
        False, alias="clean.db.enabled", description="Whether a cleandb* file empties the tables."
    )
    most_days_between_runs: float | None = Field(
        None,
        gt=0,
        le=36_500,
        alias="spooler.max.days.between.runs",
        description="With no import for longer than this, the importer is overdue.",
    )
    stabilization_seconds: float = Field(
        10,
        ge=0,
        le=86_400,
        alias="sdm.stabilizationPeriod",
        description="How long a delivery must have stayed unchanged before it is taken.",
    )


def read_properties(project_folder: ProjectFolder, path: Path) -> tuple[Properties, dict[str, str]]:
    """Read the settings, and the fields' default values by their whole key."""
    label = project_folder.label(path)
    entries = _entries(project_folder.text(path), label) if path.exists() else {}
    written = {key: entries.pop(key) for key in list(entries) if key.startswith(DEFAULT_PREFIX)}
    defaults, unset = expand(written, project_folder.variable)
    problems = [
        Problem(label, str(place[0]), f"The variable {name} is not set", "Set it.")
        for place, name in unset
    ]
    try:
        properties = validate(Properties, entries, label, project_folder.variable)
    except InvalidConfig as error:
        raise InvalidConfig(*error.problems, *problems) from None
    if problems:
        raise InvalidConfig(*problems)
    return properties, defaults


def _entries(text: str, label: str) -> dict[str, str]:
    entries: dict[str, str] = {}
    problems, begun = [], ""
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if not begun and line.lstrip().startswith(("#", "!")):
            continue
        line, begun = begun + line.strip(), ""
        if (len(line) - len(line.rstrip("\\"))) % 2:
            begun = line[:-1]
        elif (entry := _ENTRY.fullmatch(line)) and _unescaped(entry[1]) not in entries:
            entries[_unescaped(entry[1])] = _unescaped(entry[2])
        elif line:
            fault = "Its key occurs twice" if entry else "This is no setting"
            problems.append(Problem(label, f"line {number}", fault, "Write each key=value once."))
    if problems:
        raise InvalidConfig(*problems)
    return entries


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda m: chr(int(m[1], 16)) if m[1] else _CONTROLS.get(m[2], m[2]), text)
