import os
import sys

import pytest

from jitcore.io.locks import locked

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it has no such locks")


def test_a_folder_has_one_holder_at_a_time(tmp_path):
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    for _ in range(2):
        with locked(tmp_path, wait=False), pytest.raises(BlockingIOError):
            locked(tmp_path, wait=False).__enter__()
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


def test_the_callers_own_error_passes_through(tmp_path):
    with pytest.raises(PermissionError), locked(tmp_path, wait=True):
        raise PermissionError
