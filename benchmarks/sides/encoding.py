"""seqloom's `embed`, `classify` or `tag`, from strings to answers."""

from pathlib import Path

import seqloom
from sides import brief, prepared, take_turns

if __name__ == "__main__":
    told = brief()
    model = seqloom.load(Path(told.folder, "model"), "cpu", {"decode.precision": told.precision})
    verb, calls = getattr(model, told.verb), prepared("calls")
    take_turns(lambda: sum(len(verb(texts)) for texts in calls))
