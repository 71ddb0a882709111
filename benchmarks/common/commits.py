"""Other commits of seqloom, unpacked so that they can run beside the working tree."""

import io
import subprocess
import tarfile
from pathlib import Path

from common.places import HERE, KEPT

WORKING_TREE = HERE.parent


def checkout(commit: str | None) -> Path:
    """The folder that holds the commit's files. Without a commit it is the working tree."""
    if commit is None:
        return WORKING_TREE
    folder = KEPT / "commits" / _git("rev-parse", commit).decode().strip()
    if not folder.is_dir():
        unpacked = folder.with_suffix(".partial")
        with tarfile.open(fileobj=io.BytesIO(_git("archive", commit))) as archive:
            archive.extractall(unpacked, filter="data")
        unpacked.rename(folder)
    return folder


def importing_from(tree: Path) -> dict[str, str]:
    """The environment variables under which `import seqloom` finds that tree's source."""
    return {"PYTHONPATH": str(tree / "src")}


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=WORKING_TREE)
