"""How often an HM-LSTM's boundaries fall at word edges: `word_edges.py MODEL TEXT`.

A boundary is at an edge if the character just read, or the one after it, is white space. Chance is
the share of all characters of which that is true.
"""

import sys

import numpy as np

import seqloom
from seqloom.data.text import read_lines

if __name__ == "__main__":
    model, text = sys.argv[1:]
    lines = seqloom.load(model).segment(filter(str.strip, read_lines(text)))
    fired = np.concatenate([line.boundaries for line in lines], axis=1)
    spaces = [np.array([c.isspace() for c in line.text + "\n"]) for line in lines]
    edges = np.concatenate([space[:-1] | space[1:] for space in spaces])
    print(f"chance: {edges.mean():.1%}")
    for layer, own in enumerate(fired, 1):
        print(
            f"layer {layer} fires on {own.mean():.1%} of characters, "
            f"{edges[own].mean():.1%} of them at edges"
        )
