import errno
import os

import pytest

from dds_pipelines.storage.durable import put_in_place, sync


def test_the_content_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    draft, path, synced = tmp_path / ".draft", tmp_path / "file", []
    draft.write_text("new")
    expected = [(draft.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    put_in_place(draft, path)
    assert synced == expected and path.read_text() == "new"


def test_only_a_folder_may_be_impossible_to_sync(tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", refuse)
    sync(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Invalid"):
        sync(tmp_path / "file")
