"""Eole's configuration and vocabulary, for the speed rounds and for the race."""

import json
from pathlib import Path
from typing import Any

MARKERS = 2
"""Our vocabularies start with this many markers. Eole adds its own."""


def write_config(
    folder: Path, symbols: list[str], model: dict[str, Any], training: dict[str, Any]
) -> Path:
    """For tied embeddings, and training text in the folder's `train.source` and `train.target`."""
    entries = "".join(f"{symbol}\t1\n" for symbol in symbols[MARKERS:])
    (folder / "vocabulary").write_text(entries, encoding="utf-8")
    corpus = {"path_src": str(folder / "train.source"), "path_tgt": str(folder / "train.target")}
    common = {
        "model_path": str(folder / "eole"),
        "num_workers": 0,
        "compute_dtype": "fp32",
        "self_attn_backend": "pytorch",
        "batch_type": "tokens",
        "normalization": "tokens",
        "adam_beta2": 0.98,
        "label_smoothing": 0.1,
        "param_init_method": "xavier_uniform",
        "log_attention_entropy": False,
    }
    config = {
        "src_vocab": str(folder / "vocabulary"),
        "share_vocab": True,
        "vocab_size_multiple": 1,
        "seed": 1,
        "report_every": 10**6,
        "data": {"corpus": corpus},
        "training": common | training,
        "model": {"share_embeddings": True, "share_decoder_embeddings": True} | model,
    }
    (folder / "eole.yaml").write_text(json.dumps(config))
    return folder / "eole.yaml"


def transformer(layers: int, width: int, heads: int, ffn: int, rotary: bool) -> dict[str, Any]:
    embeddings = {"word_vec_size": width, "position_encoding_type": "SinusoidalInterleaved"}
    model = {"layers": layers, "hidden_size": width, "heads": heads, "transformer_ff": ffn}
    if rotary:  # only its sinusoids scale the embeddings unasked
        embeddings |= {"position_encoding_type": "Rotary", "normalize": True}
        model |= {"rope_config": {"rotary_interleave": False}}
    return model | {"architecture": "transformer", "embeddings": embeddings}


def attention_lstm(layers: int, width: int) -> dict[str, Any]:
    """A bidirectional encoder, and a decoder that is fed its last attended output."""
    return {
        "layers": layers,
        "hidden_size": width,
        "embeddings": {"word_vec_size": width},
        "encoder": {"encoder_type": "brnn"},
        "decoder": {"decoder_type": "rnn"},
    }
