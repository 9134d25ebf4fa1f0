"""Writes the files that follow from the code. With --check, it only says which are out of date."""

import sys
from pathlib import Path

from dds_pipelines.config.schemas import schema_files
from dds_pipelines.demo import DEMO
from dds_pipelines.operations.scaffold import project_files
from dds_pipelines.project import config_models
from tools.reference import command_reference, config_reference

ROOT = Path(__file__).parent.parent


def generated_files() -> dict[Path, str]:
    """The text of each generated file, by its path in the repository."""
    files = project_files(DEMO) | schema_files(config_models())
    del files[Path(".gitignore")]
    files[Path("docs/reference/config.md")] = config_reference()
    files[Path("docs/reference/commands.md")] = command_reference()
    return files


def main() -> None:
    """Rewrite the files that are out of date, or only name them with --check."""
    stale = {
        path: text
        for path, text in generated_files().items()
        if not (ROOT / path).exists() or (ROOT / path).read_text("utf-8") != text
    }
    if "--check" in sys.argv and stale:
        sys.exit(f"Out of date; run `make generated`: {', '.join(map(str, stale))}")
    for path, text in stale.items():
        (ROOT / path).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / path).write_text(text, "utf-8")


if __name__ == "__main__":
    main()
