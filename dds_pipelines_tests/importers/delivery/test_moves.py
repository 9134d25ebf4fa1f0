"""A delivery's only copy survives a failed move and a power cut."""

import errno
import os

import pytest

from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import Unreachable
from dds_pipelines.importers.delivery.inbox import Inbox


@pytest.fixture
def inbox(project):
    project.write("var/inbox/register/day/a.zip", "a")
    project.write("var/inbox/register/day/b.zip", "b")
    return Inbox(project.project_folder, "register")


@pytest.fixture
def synced(inbox, monkeypatch):
    """By inode: whether a.zip was still in the inbox when that was first synced."""
    seen, path = {}, inbox.folder / "day/a.zip"
    monkeypatch.setattr(os, "fsync", lambda fd: seen.setdefault(os.fstat(fd).st_ino, path.exists()))
    return seen


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def archived(inbox):
    return [path.name for path in inbox.archive_folder.rglob("*.zip")]


@pytest.mark.parametrize("step", ["shutil.copystat", "os.fsync"])
def test_a_failed_move_takes_back_only_its_own_copy(inbox, monkeypatch, step):
    (first, second), now = inbox.deliveries(), utc_now()
    inbox.archive(first, now)
    monkeypatch.setattr(os, "rename", failing(errno.EXDEV))
    monkeypatch.setattr(step, failing(errno.ENOSPC))
    with pytest.raises(Unreachable, match="No space"):
        inbox.archive(second, now)
    assert archived(inbox) == ["a.zip"] and second.path.exists()


def test_a_failed_sync_after_the_move_keeps_the_file(inbox, monkeypatch, caplog):
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    inbox.archive(inbox.deliveries()[0], utc_now())
    assert archived(inbox) == ["a.zip"] and "Input/output error" in caplog.text


@pytest.mark.parametrize("move", [Inbox.archive, Inbox.set_aside])
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_move_is_synced_and_a_copy_before_its_original_goes(
    inbox, synced, monkeypatch, move, is_copied
):
    if is_copied:
        monkeypatch.setattr(os, "rename", failing(errno.EXDEV))
    move(inbox, inbox.deliveries()[0], utc_now())
    var = inbox.project_folder.var
    [target] = var.rglob("a.zip")
    for path in (target, *target.parents):
        if path.is_relative_to(var):
            assert synced[path.stat().st_ino] is is_copied
    assert synced[(inbox.folder / "day").stat().st_ino] is False


def test_a_delivery_is_synced_with_its_folders_and_keeps_its_identity(inbox, synced):
    delivery = inbox.deliveries()[0]
    inbox.make_durable(delivery)
    paths = (delivery.path, delivery.path.parent, inbox.folder)
    assert set(synced) == {path.stat().st_ino for path in paths}
    assert inbox.deliveries()[0] == delivery
