"""Where the benchmarks find their data, and keep the peers' environments and trained models."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
KEPT = HERE / ".peers"
DATA = Path(os.environ.get("SEQLOOM_DATA", "data")).resolve()
SEQLOOM = [sys.executable, "-m", "seqloom"]

REQUIREMENTS = {
    "eole": ["eole==0.6.4", "aiohttp", "torch==2.13.0"],
    "faster-whisper": ["faster-whisper", "av<17"],
    "mxnet": ["mxnet==1.9.1", "numpy==1.23.5"],
    "sentence-transformers": [
        "sentence-transformers==6.3.0",
        "accelerate",
        "seqeval",
        "torch==2.13.0",
    ],
}


class MissingData(FileNotFoundError):
    """A data set is not in the data folder."""


def data(name: str) -> Path:
    """A path under the data folder. Its first part names a public data set."""
    folder = DATA / Path(name).parts[0]
    if not folder.is_dir():
        raise MissingData(
            f"{folder} is missing; set SEQLOOM_DATA, or see docs/speed.md for how to fetch it"
        )
    return DATA / name


def multi30k() -> dict[str, str]:
    return {"data.train": str(data("multi30k/train")), "data.source": "en", "data.target": "de"}


def python_for(peer: str) -> str:
    """The interpreter that has this peer. One from PyPI is installed on first use."""
    if peer not in REQUIREMENTS:
        return sys.executable
    python, installed = KEPT / peer / "bin" / "python", KEPT / peer / "installed.txt"
    wanted = "\n".join(REQUIREMENTS[peer])
    if not installed.is_file() or installed.read_text() != wanted:
        print(f"installing {peer} in {KEPT / peer}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", KEPT / peer], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *REQUIREMENTS[peer]], check=True)
        installed.write_text(wanted)
    return str(python)
