"""seqloom's beam search, from raw text to raw text."""

from pathlib import Path

import seqloom
from sides import brief, take_turns

if __name__ == "__main__":
    told = brief()
    model = seqloom.load(Path(told.folder, "model"), "cpu", {"decode.precision": told.precision})
    lines = Path(told.folder, "source").read_text(encoding="utf-8").splitlines()
    take_turns(lambda: len(model.translate(lines, beam=5)))
