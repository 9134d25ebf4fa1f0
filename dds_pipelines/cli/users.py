from typing import TYPE_CHECKING

from dds_pipelines.cli.common import command_group

if TYPE_CHECKING:
    from dds_pipelines.config.home import Home

app = command_group("Manage logins.")


def first_login(home: "Home") -> dict[str, str] | None:
    return None
