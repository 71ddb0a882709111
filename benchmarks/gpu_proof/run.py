"""Run the GPU's tests and benchmarks/gpu.py from this file alone, and write the manual's table."""

import argparse
import os
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory


def prove(folder: Path, device: str, table: Path) -> bool:
    with zipfile.ZipFile(sys.argv[0]) as packed:
        packed.extractall(folder)
    # The machine's own plugins for pytest may need other versions than those packed.
    settings = {"PYTHONPATH": str(folder / "src"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    settings["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # many processes compile side by side

    start = partial(subprocess.Popen, cwd=folder, env=os.environ | settings, text=True)

    tests = ["-m", "gpu"] if device == "cuda" else ["-m", "not gpu and not hub", "-k", "cpu"]
    tests += ["-q", "--show-capture=no", "--disable-warnings", "-p", "xdist.plugin"]
    tests += ["--numprocesses=logical", "--maxprocesses=14", "--dist=worksteal", "@gpu-tests.txt"]
    failed = start([sys.executable, "-m", "pytest", *tests]).wait()

    timing = ["benchmarks/gpu.py", f"--device={device}", *["--small"] * (device == "cpu")]
    with (
        start([sys.executable, *timing], stdout=subprocess.PIPE) as benchmark,
        table.open("w", buffering=1) as file,
    ):
        for line in benchmark.stdout:
            print(line, end="", flush=True)
            file.write(line)
    return not (failed or benchmark.returncode)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--table", type=Path, default=Path("gpu.md"), help="where to write it")
    given = parser.parse_args()
    with TemporaryDirectory() as temporary:
        has_passed = prove(Path(temporary), given.device, given.table.resolve())
    print("The proof has passed." if has_passed else "The proof has FAILED.")
    sys.exit(not has_passed)
