"""Run under torchrun: make the calls in a JSON file one after another, to pay for start-up once."""

import gc
import json
import logging
import sys
from contextlib import nullcontext
from pathlib import Path

from pretend import pretend_devices

import seqloom

if __name__ == "__main__":
    gc.disable()  # it would take much of the start-up
    logging.basicConfig(format="%(message)s")
    logging.getLogger("seqloom").setLevel(logging.INFO)
    with pretend_devices() if "--pretend" in sys.argv else nullcontext():
        for function, *arguments in json.loads(Path(sys.argv[1]).read_text()):
            getattr(seqloom, function)(*arguments)
