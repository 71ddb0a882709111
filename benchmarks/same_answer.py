"""Train every task under two commits, and compare each logged figure and each final weight.

Run it after a change that should not alter any result. It exits with status 1 if one differs.
The second commit trains from the `config.toml` of the base's run, so both have the same settings
even where a default has changed.

A change that takes sums in another order alters the last bits, and training magnifies that. So
check such a change with --float64, where rounding stays far below what is then allowed. Only
`char-lm-normed` is chaotic even so: a change of 1e-15 in its rate moves its seventh loss by 1e-3.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common.commits import WORKING_TREE, checkout, importing_from
from corpora import TINY, VARIANTS, tiny, write_all
from safetensors.torch import load_file

UPDATES = 40
FLOAT64_TOLERANCE = 1e-6
TIMINGS = ("seconds", "minutes")
LAYOUTS = {
    "one process": (1, {"train.threads": 2}),
    "two ranks": (2, {"train.accumulate": 2}),
    "two stages": (2, {"parallel.stages": 2}),
    "two devices": (1, {"parallel.devices": ["cpu", "cpu"]}),
}
"""For each way to run, the number of ranks and the settings that ask for it."""
SET_UPS = {task: (task, {}) for task in TINY} | VARIANTS
SET_UPS["char-lm-unnormed"] = "char-lm", {"model.cell": "hmlstm", "model.layer_norm": False}
SET_UPS["word-lm-sampled"] = "word-lm", {"train.sampled_words": 5}
SET_UPS["ctc-lstm"] = "ctc", {"model.encoder": "lstm"}

Recipes = dict[str, tuple[str, dict[str, Any]]]
"""A recipe and its overrides, by the name of the set-up."""


def set_ups(base: Path, layout: str, precision: str, data: Path) -> Recipes:
    """Those whose task the `base` tree has, with dropout."""
    common = {"train.steps": UPDATES, "train.final": "last", "model.dropout": 0.1}
    common["train.precision"] = precision
    recipes = {}
    for name, (task, changes) in SET_UPS.items():
        overrides = tiny(task, data, common | changes | LAYOUTS[layout][1])
        is_known = (base / "src" / "seqloom" / "recipes" / f"{task}.toml").exists()
        is_split = layout in ("two stages", "two devices")  # which the HM-LSTM cannot be
        if is_known and not (is_split and overrides.get("model.cell") == "hmlstm"):
            recipes[name] = task, overrides
    return recipes


def train_all(tree: Path, recipes: Recipes, layout: str, folder: Path) -> None:
    """Train each set-up with that tree's code, into a folder of its name."""
    folder.mkdir()
    calls = [
        ("train", recipe, str(folder / name), overrides)
        for name, (recipe, overrides) in recipes.items()
    ]
    (folder / "calls.json").write_text(json.dumps(calls))
    command = [sys.executable]
    if (ranks := LAYOUTS[layout][0]) > 1:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [str(WORKING_TREE / "tests" / "ranks.py"), str(folder / "calls.json")]
    environment = os.environ | importing_from(tree)
    environment |= {"SEQLOOM_CACHE": str(folder / "cache"), "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if not all((Path(call[2]) / "model").is_dir() for call in calls):
        sys.exit(f"training under {tree} failed:\n{result.stderr[-4000:]}")
    if result.returncode:
        print(f"{tree} trained everything, but then exited with an error", file=sys.stderr)


def figure_gap(first: Path, second: Path) -> float:
    """The largest difference between the figures that two runs logged."""
    logs = [(run / "metrics.jsonl").read_text().splitlines() for run in (first, second)]
    if len(logs[0]) != len(logs[1]):
        return math.inf
    gap = 0.0
    for lines in zip(*logs, strict=True):
        old, new = map(json.loads, lines)
        for key in old.keys() - TIMINGS:
            if old[key] != new.get(key):
                numbers = isinstance(old[key], float) and isinstance(new.get(key), float)
                gap = max(gap, abs(old[key] - new[key]) if numbers else math.inf)
    return gap


def weight_gap(first: Path, second: Path) -> float:
    """The largest difference between two final models.

    Names may change from one commit to the next, so each weight is paired with the nearest one
    of its shape that is not yet taken.
    """
    old, new = (
        list(load_file(run / "model" / "model.safetensors").values()) for run in (first, second)
    )
    if len(old) != len(new):
        return math.inf
    gap = 0.0
    for weight in old:
        distances = [
            float((weight - other).abs().max()) if weight.shape == other.shape else math.inf
            for other in new
        ]
        gap = max(gap, min(distances))
        del new[distances.index(min(distances))]
    return gap


def main(base: str, other: str | None, layouts: list[str], precision: str, folder: Path) -> int:
    tolerance = FLOAT64_TOLERANCE if precision == "float64" else 0
    data = write_all(folder)
    differing = 0
    print("| Layout | Set-up | Logged figures | Final weights |\n| --- | --- | --- | --- |")
    for layout in layouts:
        first, second = folder / f"{layout} base", folder / f"{layout} other"
        recipes = set_ups(checkout(base), layout, precision, data)
        train_all(checkout(base), recipes, layout, first)
        resolved = {name: (str(first / name / "config.toml"), {}) for name in recipes}
        train_all(checkout(other), resolved, layout, second)
        for name in recipes:
            runs = first / name, second / name
            gaps = figure_gap(*runs), weight_gap(*runs)
            differing += max(gaps) > tolerance
            cells = (f"differ by {gap:.1e}" if gap else "the same bits" for gap in gaps)
            print(f"| {layout} | `{name}` | {' | '.join(cells)} |", flush=True)
    return int(differing > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="a commit")
    parser.add_argument("other", nargs="?", help="another; by default the working tree")
    parser.add_argument("--layout", action="append", choices=LAYOUTS, help="by default all")
    parser.add_argument("--float64", action="store_true", help="train in that precision")
    given = parser.parse_args()
    layouts = given.layout or list(LAYOUTS)
    precision = "float64" if given.float64 else "float32"
    with TemporaryDirectory() as temporary:
        sys.exit(main(given.base, given.other, layouts, precision, Path(temporary)))
