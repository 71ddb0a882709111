"""Pack the proof of a GPU as one file, for a Linux machine that has no network.

That machine needs PyTorch, Numba, tokenizers and Matplotlib, which are too large to bring. The
file has all else: seqloom, its tests and benchmarks, and the other packages as they are here.
"""

import argparse
import shutil
import subprocess
import sys
import zipapp
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
NEEDED = "seqloom[speech,pretrained]", "pytest", "pytest-xdist", "hypothesis", "polib"
THERE = {"torch", "numpy", "numba", "llvmlite", "tokenizers", "hf-xet", "matplotlib", "fonttools"}
SOURCES = "src", "benchmarks", "tests", ":!tests/fixtures", "pyproject.toml"
NEWEST_GLIBC = 28
MOST_MEGABYTES = 60


def versions(requirement: Requirement) -> dict[str, str]:
    """Return the versions here of a package and of all that it needs, but for what is there."""
    name = canonicalize_name(requirement.name)
    if name in THERE:
        return {}
    package = distribution(name)
    found = {name: package.version}
    for needed in map(Requirement, package.requires or []):
        extras = requirement.extras or [""]
        if not needed.marker or any(needed.marker.evaluate({"extra": x}) for x in extras):
            found |= versions(needed)
    return found


def output_of(*command: str) -> list[str]:
    return subprocess.check_output(command, cwd=ROOT, text=True).splitlines()


def pack(target: Path, python: str, processor: str, folder: Path) -> None:
    for name in output_of("git", "ls-files", *SOURCES):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    shutil.copy(Path(__file__).with_name("run.py"), folder / "__main__.py")
    tests = output_of(sys.executable, "-m", "pytest", "--collect-only", "--quiet", "-m", "gpu")
    files = sorted({line.partition("::")[0] for line in tests if "::" in line})
    (folder / "gpu-tests.txt").write_text("\n".join(files))

    packages = {name: v for x in NEEDED for name, v in versions(Requirement(x)).items()}
    command = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={folder / 'src'}"]
    command += ["--no-deps", "--no-compile", "--only-binary=:all:", f"--python-version={python}"]
    command += [f"--platform=manylinux_2_{n}_{processor}" for n in range(5, NEWEST_GLIBC + 1)]
    command += [f"--platform=manylinux2014_{processor}"]
    output_of(*command, *(f"{name}=={v}" for name, v in packages.items() if name != "seqloom"))

    target.parent.mkdir(parents=True, exist_ok=True)
    zipapp.create_archive(folder, target, compressed=True)
    megabytes = target.stat().st_size / 1e6
    print(f"{target} has {megabytes:.0f} MB. On the other machine, run: python {target.name}")
    if megabytes > MOST_MEGABYTES:
        sys.exit(f"it was meant to stay under {MOST_MEGABYTES} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-proof.pyz")
    here = "{}.{}".format(*sys.version_info)
    parser.add_argument("--python", default=here, help="the other machine's version, such as 3.12")
    parser.add_argument("--processor", default="x86_64", choices=["x86_64", "aarch64"])
    given = parser.parse_args()
    with TemporaryDirectory() as temporary:
        pack(given.out, given.python, given.processor, Path(temporary))
