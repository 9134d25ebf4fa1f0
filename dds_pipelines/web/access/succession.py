"""What an account has written, and handing that over when the account is removed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dds_pipelines.config.documents import read_document
from dds_pipelines.config.editing import edit_file
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.config.variables import escape_variables
from dds_pipelines.core.errors import InvalidConfig
from dds_pipelines.exports import ConfigLoader
from dds_pipelines.project import salvage
from dds_pipelines.web.access.model import Account


class AuthoredFile(NamedTuple):
    """A job, template or block that has an author."""

    noun: str
    name: str
    path: Path


def by_author(project_folder: ProjectFolder) -> defaultdict[str, list[AuthoredFile]]:
    """Each author's jobs, templates and blocks, the broken ones included."""
    loader, found = ConfigLoader(project_folder), defaultdict[str, list[AuthoredFile]](list)
    for noun, folder in (
        ("job", loader.exports),
        ("template", loader.templates),
        ("block", loader.blocks),
    ):
        for name in folder.names:
            if author := salvage(project_folder, folder.path(name), "author"):
                found[author.strip().lower()].append(AuthoredFile(noun, name, folder.path(name)))
    return found


def hand_over(
    project_folder: ProjectFolder,
    email: str,
    successor: Account | None,
    audit: Callable[[str, str, str], None],
) -> Sequence[AuthoredFile]:
    """Give what `email` has written to the successor or, without one, to the admins.

    Returns what was handed over. A file that does not parse cannot be edited, and stays.
    """
    handed, heir = [], successor and successor.email
    for one in by_author(project_folder)[email]:
        with suppress(InvalidConfig):
            read_document(one.path, "")
            edit_file(project_folder, one.path, {"author": heir and escape_variables(heir)})
            subject = f"{'export' if one.noun == 'job' else one.noun} {one.name}"
            audit("edit", subject, f"author: {email} -> {heir or '(nothing)'}")
            handed.append(one)
    return handed
