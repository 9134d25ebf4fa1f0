import grp
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from dds_pipelines.config.project_folder import ProjectFolder, make_folder
from dds_pipelines.core.errors import InvalidConfig

STRANGER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="acting as another user needs root")


@pytest.fixture
def root():
    """Unlike pytest's own folders, open to every user."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        Path(folder, "config").mkdir()
        project_folder = ProjectFolder(Path(folder))
        (make_folder(project_folder.spool / "out") / "a.zip").write_text("result")
        (project_folder.logs / "web.log").write_text("log")
        make_folder(project_folder.inbox / "sor")
        yield project_folder.root


def may(command, root, group):
    user = {"user": STRANGER, "group": group, "extra_groups": []}
    return (
        subprocess.run(command, shell=True, cwd=root, capture_output=True, **user).returncode == 0
    )


@as_root
def test_var_is_closed_to_other_users(root):
    assert not any(may(c, root, STRANGER) for c in ("ls var", "cat var/spool/out/a.zip"))


@as_root
def test_a_configured_group_delivers_and_collects_and_nothing_more(root):
    group = grp.getgrnam("daemon").gr_gid
    (root / "config/platform.yaml").write_text(
        "folders: {inbox_group: daemon, spool_group: daemon}"
    )
    make_folder(ProjectFolder(root).inbox / "added-later")
    assert ProjectFolder(root).spool.is_dir()
    allowed = ["touch var/inbox/sor/d.zip", "touch var/inbox/added-later/d.zip"]
    allowed += ["cat var/spool/out/a.zip"]
    refused = ["ls var", "cat var/logs/web.log", "touch var/spool/out/forged.zip"]
    assert [command for command in allowed + refused if may(command, root, group)] == allowed
    assert not any(may(command, root, STRANGER) for command in allowed)


@as_root
def test_a_group_that_is_taken_out_of_the_settings_loses_its_access(root):
    group, collect = grp.getgrnam("daemon").gr_gid, "cat var/spool/out/a.zip"
    for folders, is_open in (("{spool_group: daemon}", True), ("{}", False)) * 2:
        (root / "config/platform.yaml").write_text(f"folders: {folders}")
        assert ProjectFolder(root).spool.is_dir()
        assert may(collect, root, group) == is_open


def test_an_unknown_group_is_named(root):
    (root / "config/platform.yaml").write_text("folders: {spool_group: no-such-group}")
    with pytest.raises(InvalidConfig, match='group "no-such-group"'):
        _ = ProjectFolder(root).spool
