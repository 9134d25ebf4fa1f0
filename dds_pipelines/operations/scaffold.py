"""`dds init`: the files of a new project."""

from pathlib import Path

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.config.schemas import with_schema_comment, write_schemas
from dds_pipelines.core.errors import UsageError
from dds_pipelines.project import config_models

STARTER = Path(__file__).with_name("starter")
_FOLDERS = ("sources", "blocks", "templates", "targets", "exports", "gateways")


def project_files(examples: Path | None = None) -> dict[Path, str]:
    """The text of each starter file, and of each file in the folder `examples`, by its path."""
    models = config_models()
    files = {Path(".gitignore"): "/var/\n/.env\n/.tmp_dagster_home_*/\n"}
    for template in (STARTER, examples) if examples else (STARTER,):
        for source in sorted(path for path in template.rglob("*") if path.is_file()):
            relative = source.relative_to(template)
            files[relative] = with_schema_comment(relative, source.read_text("utf-8"), models)
    return files


def create_project(root: Path, examples: Path | None = None) -> ProjectFolder:
    """Write the files of a new project. Files that the folder already holds stay as they are."""
    project_folder = ProjectFolder(root)
    try:
        if project_folder.config.exists() and any(project_folder.config.iterdir()):
            raise UsageError(f"{project_folder.root} is a project already. Choose another folder.")
        for folder in _FOLDERS:
            (project_folder.config / folder).mkdir(parents=True, exist_ok=True)
        for relative, text in project_files(examples).items():
            if not (path := project_folder.root / relative).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, "utf-8")
        write_schemas(project_folder.root, config_models())
    except OSError as error:
        raise UsageError(
            f"Cannot create a project in {project_folder.root}: {error.strerror}."
        ) from None
    return project_folder
