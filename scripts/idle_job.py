"""Runs a command on the processor time that the builds and the tests leave over."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path


class IdleJob:
    def __init__(self, command: list[str], variables: dict[str, str]) -> None:
        self.output = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the job
        self.process = subprocess.Popen(
            [sys.executable, __file__, *command],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def finish(self) -> bool:
        """Waits for it, shows what it printed, and returns whether it succeeded."""
        status = self.process.wait()
        self.output.seek(0)
        print(self.output.read().decode(errors="replace"), end="", flush=True)
        return status == 0

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGTERM)


if __name__ == "__main__":
    os.nice(19)
    # Where Linux shares the processors out by session, only the session's own niceness counts.
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text("19")
    os.execvp(sys.argv[1], sys.argv[1:])
