"""Check each tuned path against its reference on the GPU, then time it beside stock PyTorch."""

import subprocess
import sys

import torch
from jobs import JOBS
from places import HERE
from speed import print_table

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA device")
    print(torch.cuda.get_device_name(), flush=True)
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", HERE.parent / "tests"]
    status = subprocess.run(tests, check=False).returncode
    print_table(list(JOBS), "cuda")
    sys.exit(status)
