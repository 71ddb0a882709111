"""Whether the boundary's bias, its slope or layer normalisation make the HM-LSTM find words.

Each trial is three epochs of the `char-lm` recipe on Tiny Shakespeare, with little changed.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from places import data
from word_edges import word_edges

import seqloom
from seqloom.nn.hmlstm import HMLSTM

SPLITS = {"train": slice(950_000), "valid": slice(950_000, 1_003_854)}
"""The characters after these are the test text of other runs."""
ANNEALED = {"model.slope_epochs": 2}
TRIALS: dict[str, tuple[dict[str, Any], float]] = {
    "As in the recipe": (ANNEALED, 0),
    "Another seed": (ANNEALED | {"train.seed": 1}, 0),
    "The boundary's bias starts at -1": (ANNEALED, -1),
    "That, with another seed": (ANNEALED | {"train.seed": 1}, -1),
    "That, with a third seed": (ANNEALED | {"train.seed": 2}, -1),
    "The boundary's bias starts at 1": (ANNEALED, 1),
    "The slope stays at 1": (ANNEALED | {"model.slope": 1}, 0),
    "The slope grows to 5": (ANNEALED | {"model.slope": 5}, 0),
    "No layer normalisation": (ANNEALED | {"model.layer_norm": False}, 0),
    "That, with the bias at -1": (ANNEALED | {"model.layer_norm": False}, -1),
    "A plain LSTM": ({"model.cell": "lstm"}, 0),
}


def starting_at(boundary_bias: float) -> Any:
    initialise = HMLSTM.__init__

    def with_bias(cells: HMLSTM, *arguments: Any, **options: Any) -> None:
        initialise(cells, *arguments, **options)
        with torch.no_grad():
            for bias in list(cells.biases)[:-1]:
                bias[-1] = boundary_bias

    return patch.object(HMLSTM, "__init__", with_bias)


def study(folder: Path) -> None:
    text = data("shakespeare/input.txt").read_text(encoding="utf-8")
    for split, characters in SPLITS.items():
        (folder / split).write_text(text[characters], encoding="utf-8")
    common = {f"data.{split}": folder / split for split in SPLITS} | {"train.epochs": 3}
    print("| Trial | Loss | Layer 1 fires | At edges | Layer 2 fires | At edges |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for number, (name, (changes, boundary_bias)) in enumerate(TRIALS.items()):
        with starting_at(boundary_bias):
            run = seqloom.train("char-lm", folder / f"run{number}", common | changes)
        shares = [""] * 4
        if "model.cell" not in changes:
            chance, layers = word_edges(run.path, folder / "valid")
            shares = [f"{share:.0%}".replace("nan%", "") for layer in layers for share in layer]
        print("|", " | ".join([name, f"{run.valid['loss']:.3f}", *shares]), "|", flush=True)
    print(f"\nBy chance, {chance:.0%} of the boundaries would be at edges.")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        study(Path(temporary))
