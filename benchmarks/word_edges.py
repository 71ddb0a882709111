"""How often an HM-LSTM's boundaries fall at word edges: `word_edges.py MODEL TEXT`.

A boundary is at an edge if the character just read, or the one after it, is white space. Chance is
the share of all characters of which that is true.
"""

import sys
from pathlib import Path

import numpy as np

import seqloom
from seqloom.data.text import read_lines


def word_edges(model: Path, text: Path) -> tuple[float, list[tuple[float, float]]]:
    """Return chance, and for each layer how often it fires and how much of that is at edges."""
    lines = seqloom.load(model).segment(filter(str.strip, read_lines(text)))
    fired = np.concatenate([line.boundaries for line in lines], axis=1)
    spaces = [np.array([c.isspace() for c in line.text + "\n"]) for line in lines]
    edges = np.concatenate([space[:-1] | space[1:] for space in spaces])
    return edges.mean(), [(own.mean(), edges[own].mean()) for own in fired]


if __name__ == "__main__":
    chance, layers = word_edges(*map(Path, sys.argv[1:]))
    print(f"chance: {chance:.1%}")
    for layer, (rate, at_edges) in enumerate(layers, 1):
        print(f"layer {layer} fires on {rate:.1%} of characters, {at_edges:.1%} of them at edges")
