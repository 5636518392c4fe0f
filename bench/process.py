"""The time and peak memory of a whole process."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence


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


def _launch(command: Sequence[str]) -> int:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    print(json.dumps([seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)]))
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code  # a signal, numbered as shells do


if __name__ == "__main__":
    sys.exit(_launch(sys.argv[1:]))
