"""What the benchmarks share. Nothing here is run by itself."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))  # for their made-up data
