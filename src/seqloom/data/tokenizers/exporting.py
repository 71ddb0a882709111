"""Writing a tokenizer for other programs, which do not read text as seqloom does."""

import json
from pathlib import Path
from typing import Any

from seqloom.files import write_json

_AS_READ = [
    {"type": "Replace", "pattern": {"Regex": r"\ufeff|\r+\z"}, "content": ""},
    {"type": "NFC"},
]
"""What our readers do to a line before any tokenizer sees it."""


def export_tokenizer(
    backend: Any, folder: Path, options: dict[str, Any], as_read: bool = True
) -> None:
    """Write one of Hugging Face's tokenizers so that transformers gives the ids that we do.

    Its classes for particular models would rebuild the normaliser from a few options.
    """
    description = json.loads(backend.to_str())
    own = description["normalizer"] or {"normalizers": []}
    steps = [step for step in own.get("normalizers", [own]) if step not in _AS_READ]
    if as_read:
        description["normalizer"] = {"type": "Sequence", "normalizers": _AS_READ + steps}
    (folder / "tokenizer.json").write_bytes(json.dumps(description, ensure_ascii=False).encode())
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | options
    write_json(folder / "tokenizer_config.json", config)
