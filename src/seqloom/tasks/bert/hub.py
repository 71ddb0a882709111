"""BERT as Hugging Face's transformers stores it."""

import re
from pathlib import Path
from typing import Any

import torch

from seqloom.errors import InputError, log, optional, refuse, some
from seqloom.files import read_json
from seqloom.settings import Flat
from seqloom.tasks.bert.task import BertTask
from seqloom.tasks.bert.wordpiece import WordPieces
from seqloom.tasks.resolve import read_recipe, resolve
from seqloom.training.weights import assign, read_weights, weights_of

SHAPE = {
    "model.layers": "num_hidden_layers",
    "model.width": "hidden_size",
    "model.heads": "num_attention_heads",
    "model.ffn": "intermediate_size",
    "model.positions": "max_position_embeddings",
    "model.epsilon": "layer_norm_eps",
    "model.dropout": "hidden_dropout_prob",
}
FIXED = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "type_vocab_size": 2,
    "tie_word_embeddings": True,
    "is_decoder": False,
}
_NAMES = {
    r"entry\.word_table": "bert.embeddings.word_embeddings.weight",
    r"entry\.segment_table": "bert.embeddings.token_type_embeddings.weight",
    r"entry\.position_table": "bert.embeddings.position_embeddings.weight",
    r"entry\.norm": "bert.embeddings.LayerNorm",
    r"^layers": "bert.encoder.layer",
    r"attention\.qkv": "attention.self.{}",
    r"attention\.out\.": "attention.output.dense.",
    r"attention\.norm": "attention.output.LayerNorm",
    r"feed_forward\.inner": "intermediate.dense",
    r"feed_forward\.out": "output.dense",
    r"feed_forward\.norm": "output.LayerNorm",
    r"head\.transform": "cls.predictions.transform.dense",
    r"head\.norm": "cls.predictions.transform.LayerNorm",
    r"head\.words": "cls.predictions",
    r"head\.pooler": "bert.pooler.dense",
    r"head\.order\.table": "cls.seq_relationship.weight",
    r"head\.order": "cls.seq_relationship",
}
_FILES = [
    "config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
]


def their_names(name: str) -> list[str]:
    """The tensors that, one under the other, make ours."""
    for pattern, replacement in _NAMES.items():
        name = re.sub(pattern, replacement, name)
    return [name.format(part) for part in ("query", "key", "value")] if "{}" in name else [name]


def open_pretrained(name: str, overrides: Flat | None) -> BertTask:
    folder = Path(name) if Path(name).is_dir() else _download(name)
    config = _read_object(folder / "config.json")
    refuse(
        f"{name}: {key} is {config[key]!r}, and only {value!r} is supported"
        for key, value in FIXED.items()
        if config.get(key, value) != value
    )
    if not (folder / "model.safetensors").is_file():
        raise InputError(f"{name} has no model.safetensors; pickled weights are never opened")
    task = BertTask(resolve(_recipe_of(folder, config), overrides))  # type: ignore[arg-type]
    pieces = folder / ("tokenizer.json" if (folder / "tokenizer.json").is_file() else "vocab.txt")
    task.vocabulary = WordPieces.read(pieces, task.settings.vocab.lower_case)

    tensors = read_weights(folder / "model.safetensors")
    stored = {_modern(key): tensor for key, tensor in tensors.items()}
    live, found = weights_of(task.build().model), {}
    for ours in live:
        if all(theirs in stored for theirs in their_names(ours)):
            found[ours] = torch.cat([stored[theirs] for theirs in their_names(ours)])
    for padded in {"entry.word_table", "head.words.bias"} & set(found):
        found[padded] = found[padded][: len(task.vocabulary)]
    if fresh := [ours for ours in live if ours.startswith("head.") and ours not in found]:
        log.warning(
            "%s lacks some pre-training heads, which start untrained: %s", name, some(fresh)
        )
    assign({ours: tensor for ours, tensor in live.items() if ours not in fresh}, found, name)
    return task


def _recipe_of(folder: Path, config: dict[str, Any]) -> Flat:
    recipe, path = read_recipe("bert-base"), folder / "tokenizer_config.json"
    recipe |= {ours: config[theirs] for ours, theirs in SHAPE.items() if theirs in config}
    options = _read_object(path) if path.is_file() else {}
    return recipe | {
        "data.max_length": min(recipe["data.max_length"], recipe.get("model.positions", 512)),
        "vocab.lower_case": options.get("do_lower_case", True),
    }


def _read_object(path: Path) -> dict[str, Any]:
    record = read_json(path)
    if not isinstance(record, dict):
        raise InputError(f"{path} is damaged: it is not a JSON object")
    return record


def _modern(key: str) -> str:
    for old, new in ("gamma", "weight"), ("beta", "bias"):
        key = key.replace(f"LayerNorm.{old}", f"LayerNorm.{new}")
    return key if key.startswith(("bert.", "cls.")) else f"bert.{key}"


def _download(name: str) -> Path:
    try:
        hub = optional("huggingface_hub", "bert")
        return Path(hub.snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # its errors come from whichever HTTP library it is built on
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a folder here, and Hugging Face did not supply it: {reason}"
        ) from error
