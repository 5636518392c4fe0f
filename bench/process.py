"""The time and peak memory of a whole process."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

_SAMPLE_SECONDS = 0.02


class CommandFailed(Exception):
    """A measured command exited with an error."""


def measure(command: Sequence[str]) -> tuple[float, int]:
    """Run a command to its end, and return its seconds and its peak resident bytes."""
    # Linux starts a child's peak at its parent's, so this file, run small, stands in between.
    launcher = [sys.executable, "-I", "-S", __file__, *command]
    done = subprocess.run(launcher, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        last_lines = " ".join(line.strip() for line in done.stderr.strip().splitlines()[-3:])
        raise CommandFailed(f"exit code {done.returncode}: {last_lines[-300:]}")
    seconds, peak_bytes = json.loads(done.stdout)
    return seconds, peak_bytes


def _watch(pid: int, sums: list[int]) -> None:
    """The system's peak is that of the largest process alone, so workers are added by sampling."""
    while True:
        sums.append(_resident_bytes(pid))
        time.sleep(_SAMPLE_SECONDS)


def _resident_bytes(pid: int, parent_command: bytes | None = None) -> int:
    """Of a process and all below it; 0 without /proc."""
    folder = Path(f"/proc/{pid}")
    try:
        if (command := (folder / "cmdline").read_bytes()) == parent_command:
            return 0  # between fork and exec, it shows its parent's memory
        children = [
            pid for path in folder.glob("task/*/children") for pid in path.read_text().split()
        ]
        pages = int((folder / "statm").read_text().split()[1])
    except OSError:
        return 0
    below = sum(_resident_bytes(int(child), command) for child in children)
    return pages * os.sysconf("SC_PAGE_SIZE") + below


def _launch(command: Sequence[str]) -> int:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        sums = [0]
        threading.Thread(target=_watch, args=(child.pid, sums), daemon=True).start()
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    largest = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([seconds, max(largest, *sums)]))
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code  # a signal, numbered as shells do


if __name__ == "__main__":
    sys.exit(_launch(sys.argv[1:]))
