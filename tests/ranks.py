"""Run under torchrun: make the calls in a JSON file one after another, to pay for start-up once."""

import gc
import json
import sys
from pathlib import Path

import seqloom

if __name__ == "__main__":
    gc.disable()  # it would take much of the start-up
    for function, *arguments in json.loads(Path(sys.argv[1]).read_text()):
        getattr(seqloom, function)(*arguments)
