"""The series that runs have found in a source's files, kept so that none vanishes unnoticed."""

from collections.abc import Collection, Sequence
from contextlib import closing

from dds_pipelines.config.project_folder import ProjectFolder

# The cells of a row's naming columns: its point, its variety or both.
RowName = tuple[str, ...]
# Recorded in place of naming columns: a series' point, variety, declared unit and stated unit.
UNITS = ()


def known_names(project_folder: ProjectFolder, source: str, columns: Sequence[str]) -> set[RowName]:
    """The names that runs have found in these naming columns of the source's files."""
    query = "SELECT names FROM dds.export_known_series WHERE source = %s AND columns = %s"
    with closing(project_folder.connect()) as connection:
        return {tuple(names) for (names,) in connection.execute(query, [source, list(columns)])}


def remember_names(
    project_folder: ProjectFolder, source: str, columns: Sequence[str], names: Collection[RowName]
) -> None:
    """Record names that a run has found in the source's files."""
    if not names:
        return
    query = "INSERT INTO dds.export_known_series VALUES (%s, %s, %s) ON CONFLICT DO NOTHING"
    # In order, so that two runs cannot wait for each other's rows.
    rows = [(source, list(columns), list(name)) for name in sorted(names)]
    with closing(project_folder.connect()) as connection, connection.transaction():
        connection.cursor().executemany(query, rows)
