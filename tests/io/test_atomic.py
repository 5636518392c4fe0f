import errno
import os

import pytest

from jitcore.errors import WriteError
from jitcore.io.atomic import write_atomically
from tests.io.builders import names_in


def test_a_new_file_gets_its_folder_and_ordinary_permissions(tmp_path):
    path = tmp_path / "a" / "b" / ("long" * 62)
    write_atomically(str(path), b"data")
    ordinary = path.with_name("ordinary")
    ordinary.write_bytes(b"")
    assert path.read_bytes() == b"data"
    assert path.stat().st_mode == ordinary.stat().st_mode
    assert names_in(tmp_path) == ["a"]


def test_a_replaced_file_keeps_its_permissions_and_a_link_stays_a_link(tmp_path):
    path, link = tmp_path / "file", tmp_path / "link"
    path.write_bytes(b"old")
    path.chmod(0o640)
    link.symlink_to(path)
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert path.read_bytes() == b"new"
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_full_disk_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "file"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(WriteError, match="No space left on device"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old"
    assert names_in(tmp_path) == ["file"]


def test_a_failed_background_sync_fails_the_write(tmp_path, monkeypatch):
    """The system reports the failure once, so neither a later sync nor the last one sees it."""
    errors = [OSError(errno.EIO, os.strerror(errno.EIO))]

    def fails_once(_):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(os, "fdatasync", fails_once, raising=False)
    with pytest.raises(WriteError, match=os.strerror(errno.EIO)):
        write_atomically(tmp_path / "file", [bytes(1 << 20)] * 70)
    assert names_in(tmp_path) == []


def test_only_files_are_replaced(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(WriteError, match="is a pipe"):
        write_atomically(tmp_path / "fifo", b"")
    with pytest.raises(WriteError, match="is a folder"):
        write_atomically(tmp_path, b"")
