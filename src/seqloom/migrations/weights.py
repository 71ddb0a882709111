"""Reading format 1, which differs from format 2 in its names.

There every model was an `entry`, a list of `layers` and a `head`, and in translation that list had
the encoder's layers and then the decoder's. The names themselves tell which model they are from.
"""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

Renames = dict[str, str]
"""Patterns for the start of a name, each with its replacement. The first that matches is used."""

_OUTPUT = {r"head\.softmax\.table": "output.weight", r"head\.softmax\.bias": "output.bias"}
_RECURRENT = _OUTPUT | {
    r"entry\.table": "embedding.weight",
    r"entry\.(mean|scale)": r"normaliser.\1",
    r"layers\.0\.cells\.": "hmlstm.",
    r"head\.readout\.weight": "projection.weight",
    r"head\.readout\.": "readout.",
}
_BERT = {
    r"entry\.(word|segment|position)_table": r"embeddings.\1s.weight",
    r"entry\.norm\.": "embeddings.norm.",
    r"layers\.": "encoder.",
    r"head\.(transform|norm)\.": r"masked_lm.\1.",
    r"head\.words\.": "masked_lm.output.",
    r"head\.pooler\.": "next_sentence.pooler.",
    r"head\.order\.table": "next_sentence.output.weight",
    r"head\.order\.bias": "next_sentence.output.bias",
}
_OPTIMIZER_STATES = {"velocity": "velocity", "mean": "exp_avg", "square": "exp_avg_sq"}
_PROGRESS = {
    "validated": "validated_step",
    "best": "best_score",
    "stale": "bad_validations",
    "averaged": "averaged_updates",
}


def rename_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    renames = _renames_for(weights)
    return {_rename(name, renames): tensor for name, tensor in weights.items()}


def upgrade_optimizer_state(state: dict[str, Tensor], updates: int) -> dict[str, Tensor]:
    """Rename the keys, which are `weight/kind`, and give Adam's weights their count of steps."""
    renames = _renames_for([key.partition("/")[0] for key in state])
    upgraded = {}
    for key, tensor in state.items():
        old_name, _, kind = key.partition("/")
        name = _rename(old_name, renames)
        upgraded[f"{name}/{_OPTIMIZER_STATES.get(kind, kind)}"] = tensor
        if kind == "square":
            upgraded[f"{name}/step"] = torch.tensor(float(updates))
    return upgraded


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    """Rearrange a checkpoint's `state.json`."""
    optimizer = record["optimizer"]
    position = dict(record["position"])
    return {
        "progress": {_PROGRESS.get(key, key): value for key, value in position.items()},
        "schedule": record["schedule"],
        "optimizer": {"updates": optimizer["updates"]},
        "loss_scaler": {"scale": optimizer["loss_scale"], "clean_updates": optimizer["clean"]},
        "probe": {"loss": record["probe"]["loss"], "mixed_precision": record["probe"]["lowered"]},
        "event_bytes": record["journal"],
    }


def _rename(name: str, renames: Renames) -> str:
    for pattern, replacement in renames.items():
        if match := re.match(pattern, name):
            return match.expand(replacement) + name[match.end() :]
    return name


def _renames_for(names: Collection[str]) -> Renames:
    if "entry.word_table" in names:
        return _BERT
    layers = {name.split(".")[1] for name in names if name.startswith("layers.")}
    if "entry.source.table" in names:
        return _transformer(depth=len(layers) // 2)
    if "entry.source_table" in names:
        return _gnmt(depth=len(layers) // 2)
    return _RECURRENT


def _transformer(depth: int) -> Renames:
    renames = _OUTPUT | {
        r"entry\.(source|target)\.table": r"\1_embedding.tokens.weight",
        r"entry\.(source|target)\.norm\.": r"\1_embedding.norm.",
        rf"layers\.{depth - 1}\.norm\.": "encoder.norm.",
        r"head\.norm\.": "decoder.norm.",
    }
    for index in range(depth):
        decoder = rf"layers\.{depth + index}\."
        renames[rf"layers\.{index}\."] = f"encoder.layers.{index}."
        renames[rf"{decoder}attention\."] = f"decoder.layers.{index}.self_attention."
        renames[rf"{decoder}cross\."] = f"decoder.layers.{index}.cross_attention."
        renames[decoder] = f"decoder.layers.{index}."
    return renames


def _gnmt(depth: int) -> Renames:
    renames = _OUTPUT | {
        r"entry\.(source|target)_table": r"\1_embedding.weight",
        rf"layers\.{depth}\.": "decoder.attention_layer.",
    }
    for index in range(depth):
        renames[rf"layers\.{index}\.recurrent\."] = f"encoder.layers.{index}."
    for index in range(depth - 1):
        renames[rf"layers\.{depth + 1 + index}\.recurrent\."] = f"decoder.layers.{index}."
    return renames
