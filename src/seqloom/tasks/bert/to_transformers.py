"""BERT, for Hugging Face's transformers."""

from pathlib import Path
from typing import Any

from seqloom.files import write_json
from seqloom.runs.weights import Weights, to_bytes, weights_of
from seqloom.tasks.bert.hub_format import FIXED, SHAPE, hub_names
from seqloom.tasks.builder import Bundle


def write(bundle: Bundle, folder: Path) -> None:
    bundle.assets.warn_of_untrained_heads()
    config = {"architectures": ["BertForPreTraining"]}
    write_encoder(bundle, folder, weights_of(bundle.model), config, bundle.settings.model.positions)


def write_encoder(
    bundle: Bundle, folder: Path, weights: Weights, of_heads: dict[str, Any], longest: int
) -> None:
    """Write those weights, a configuration with what the heads add, and the tokenizer."""
    tensors: Weights = {}
    for name, weight in weights.items():
        parts = hub_names(name)
        tensors.update(zip(parts, weight.chunk(len(parts)), strict=True))
    (folder / "model.safetensors").write_bytes(to_bytes(tensors))

    settings = bundle.settings
    tokenizer = bundle.assets.tokenizer
    flat = settings.flat()
    config = FIXED | {hub_key: flat[key] for key, hub_key in SHAPE.items()}
    config |= {
        "vocab_size": len(tokenizer),
        "pad_token_id": tokenizer.backend.token_to_id(tokenizer.markers.get("pad_token", "[PAD]")),
        "attention_probs_dropout_prob": settings.model.attention_dropout_rate,
    }
    write_json(folder / "config.json", config | of_heads)

    tokenizer.save(folder)
    pieces = "".join(f"{piece}\n" for piece in tokenizer.symbols)
    (folder / "vocab.txt").write_bytes(pieces.encode())
    options = {"do_lower_case": settings.vocab.lower_case, "model_max_length": longest}
    if settings.vocab.keep_marks:
        options["strip_accents"] = False
    write_json(folder / "tokenizer_config.json", options | tokenizer.transformers_config())
