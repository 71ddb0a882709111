"""Check each tuned path against its reference on the GPU, then time it beside stock PyTorch."""

import subprocess
import sys
from pathlib import Path

import torch
from jobs import JOBS
from speed import table

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA device")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    tests = Path(__file__).resolve().parents[1] / "tests"
    status = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "gpu", tests], check=False
    ).returncode
    table(list(JOBS), "cuda")
    sys.exit(status)
