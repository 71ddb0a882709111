"""Run under torchrun: train the jobs in a JSON file one after another, to pay for start-up once."""

import json
import sys
from pathlib import Path

import seqloom

if __name__ == "__main__":
    for recipe, out, overrides in json.loads(Path(sys.argv[1]).read_text()):
        seqloom.train(recipe, out, overrides)
