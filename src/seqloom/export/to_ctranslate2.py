"""The Transformer, for CTranslate2."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from seqloom.data.vocabulary import END, UNKNOWN
from seqloom.errors import optional
from seqloom.models.positions import sinusoids
from seqloom.tasks.translation.settings import SOURCE_LIMIT
from seqloom.tasks.translation.transformer import TransformerTask


def write(task: TransformerTask, folder: Path, int8: bool = False) -> None:
    shape, symbols = task.settings.model, task.vocabulary.symbols
    model: Any = task.model
    specs, rotary = optional("ctranslate2.specs", "ctranslate2"), shape.positions == "rotary"
    options = {
        "num_layers": shape.layers,
        "num_heads": shape.heads,
        "pre_norm": shape.norm == "pre",
        "layernorm_embedding": shape.input_norm,
        "rotary_dim": shape.width // shape.heads if rotary else None,
    }
    stacks = specs.TransformerEncoderSpec(**options), specs.TransformerDecoderSpec(**options)
    spec = specs.TransformerSpec(*stacks)
    encoder, decoder = model.layers[: shape.layers], model.layers[shape.layers :]
    # CTranslate2's encoder adds sinusoids unless it is given a table, so rotary gives it zeros.
    positions = sinusoids(np.arange(2 * SOURCE_LIMIT), shape.width, shape.positions == "paper")
    positions *= not rotary
    for stack, embeddings, entry, layers, last_norm in (
        (spec.encoder, spec.encoder.embeddings[0], model.entry.source, encoder, encoder[-1].norm),
        (spec.decoder, spec.decoder.embeddings, model.entry.target, decoder, model.head.norm),
    ):
        embeddings.weight = entry.table.numpy()
        if hasattr(stack, "position_encodings"):
            stack.position_encodings.encodings = positions
        if shape.input_norm:
            _norm(stack.layernorm_embedding, entry.norm)
        if shape.norm == "pre":
            _norm(stack.layer_norm, last_norm)
        for theirs, ours in zip(stack.layer, layers, strict=True):
            attention, ffn = theirs.self_attention, theirs.ffn
            _sublayer(attention, attention.linear, ours.attention, "qkv")
            _sublayer(ffn, [ffn.linear_0, ffn.linear_1], ours.feed_forward, "inner")
            if stack is spec.decoder:
                cross = theirs.attention
                _sublayer(cross, cross.linear, ours.cross, "query", "key_value")
    spec.decoder.projection.weight = model.head.softmax.table.numpy()
    spec.decoder.projection.bias = model.head.softmax.bias.numpy()

    spec.register_source_vocabulary(symbols)
    spec.register_target_vocabulary(symbols)
    spec.config.unk_token, spec.config.add_source_eos = symbols[UNKNOWN], True
    spec.config.bos_token = spec.config.eos_token = spec.config.decoder_start_token = symbols[END]
    spec.validate()
    spec.optimize(quantization="int8" if int8 else None)
    spec.save(str(folder))
    task.save_assets(folder)


def _sublayer(spec: Any, linears: list[Any], sublayer: Any, *names: str) -> None:
    _norm(spec.layer_norm, sublayer.norm)
    for theirs, name in zip(linears, [*names, "out"], strict=True):
        ours = getattr(sublayer, name)
        theirs.weight = ours.weight.numpy()
        if ours.bias is not None:
            theirs.bias = ours.bias.numpy()


def _norm(spec: Any, norm: nn.LayerNorm) -> None:
    spec.gamma, spec.beta = norm.weight.numpy(), norm.bias.numpy()
