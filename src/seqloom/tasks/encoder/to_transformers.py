"""The names that Hugging Face's transformers has for BERT, and exporting to it."""

import re
from pathlib import Path
from typing import Any

from seqloom.files import write_json
from seqloom.runs.weights import Weights, to_bytes, weights_of
from seqloom.tasks.builder import Bundle
from seqloom.tasks.encoder.pooling import copy_pooling

SHAPE = {
    "model.layers": "num_hidden_layers",
    "model.width": "hidden_size",
    "model.heads": "num_attention_heads",
    "model.ffn": "intermediate_size",
    "model.positions": "max_position_embeddings",
    "model.epsilon": "layer_norm_eps",
    "model.dropout": "hidden_dropout_prob",
}
"""Our settings, each with its key in `config.json`."""

FIXED = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "type_vocab_size": 2,
    "tie_word_embeddings": True,
    "is_decoder": False,
}
"""The keys of `config.json` for which our model has only one value."""

_RENAMES = {
    r"^embeddings\.words": "bert.embeddings.word_embeddings",
    r"^embeddings\.segments": "bert.embeddings.token_type_embeddings",
    r"^embeddings\.positions": "bert.embeddings.position_embeddings",
    r"^embeddings\.norm": "bert.embeddings.LayerNorm",
    r"^encoder": "bert.encoder.layer",
    r"attention\.qkv": "attention.self.{}",
    r"attention\.out\.": "attention.output.dense.",
    r"attention\.norm": "attention.output.LayerNorm",
    r"feed_forward\.inner": "intermediate.dense",
    r"feed_forward\.out": "output.dense",
    r"feed_forward\.norm": "output.LayerNorm",
    r"^masked_lm\.transform": "cls.predictions.transform.dense",
    r"^masked_lm\.norm": "cls.predictions.transform.LayerNorm",
    r"^masked_lm\.output": "cls.predictions",
    r"^next_sentence\.pooler": "bert.pooler.dense",
    r"^next_sentence\.output": "cls.seq_relationship",
    r"^head\.pooler": "bert.pooler.dense",
    r"^head\.output": "classifier",
}


def hub_names(name: str) -> list[str]:
    """Name the tensors of transformers that, one under the other, make one of our weights."""
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return [name.format(part) for part in ("query", "key", "value")] if "{}" in name else [name]


def write(bundle: Bundle, folder: Path) -> None:
    """A model from Hugging Face keeps its way of pooling, and gains no head that it lacked."""
    weights = weights_of(bundle.model)
    longest = bundle.settings.model.positions
    kind = "BertForPreTraining"
    if imported := bundle.assets.imported:
        weights = {name: x for name, x in weights.items() if name not in imported.untrained}
        if imported.untrained:
            kind = "BertForMaskedLM" if imported.fills_masks else "BertModel"
        longest = min(longest, copy_pooling(imported.pooling_folder(), folder) or longest)
    write_encoder(bundle, folder, weights, {"architectures": [kind]}, longest)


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

    options = {"do_lower_case": settings.vocab.lower_case, "model_max_length": longest}
    if settings.vocab.keep_marks:
        options["strip_accents"] = False
    tokenizer.export(folder, options)
