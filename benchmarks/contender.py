"""One side of a comparison, in a process of its own."""

import json
import os
import re
import subprocess
import time
from pathlib import Path
from typing import Any, Self

from jobs import Side
from places import DATA, HERE, python_for


class Contender:
    """Runs a side's program, a round at a time."""

    def __init__(self, side: Side, brief: dict[str, Any]) -> None:
        told = json.dumps(brief | side.options)
        program = "-m", f"sides.{side.program}"
        self._command = [python_for(side.program), "-W", "ignore", *program, told]
        own = {"SEQLOOM_DATA": str(DATA), "OMP_NUM_THREADS": str(brief["threads"])}
        self._environment = os.environ | own | side.environment

    def __enter__(self) -> Self:
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._process = subprocess.Popen(self._command, cwd=HERE, env=self._environment, **pipes)
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def round(self) -> float:
        """Tokens or sentences a second."""
        time.sleep(0.3)  # threads of the side before may still be spinning
        begun = time.perf_counter()
        self._process.stdin.write(b"\n")
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"this stopped: {' '.join(self._command)}")
        return int(answer.split()[0]) / (time.perf_counter() - begun)

    def peak_mebibytes(self) -> float:
        """Read the peak of the process. `getrusage` would count the parent's too."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) / 1024
