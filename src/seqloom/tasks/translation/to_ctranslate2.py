"""The Transformer, for CTranslate2, with a script that translates with it as seqloom does."""

from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from seqloom.errors import import_extra
from seqloom.files import write_json
from seqloom.nn.positions import sinusoids
from seqloom.tasks.builder import Bundle
from seqloom.tasks.translation.settings import SOURCE_LIMIT, TransformerModelSettings


def write(bundle: Bundle, folder: Path, int8: bool = False) -> None:
    specs = import_extra("ctranslate2.specs", "ctranslate2")
    model = bundle.model
    tokenizer = bundle.assets
    settings = bundle.settings.model
    options = {
        "num_layers": settings.layers,
        "num_heads": settings.heads,
        "pre_norm": settings.norm == "pre",
        "layernorm_embedding": settings.input_norm,
        "rotary_dim": settings.width // settings.heads if settings.positions == "rotary" else None,
    }
    spec = specs.TransformerSpec(
        specs.TransformerEncoderSpec(**options), specs.TransformerDecoderSpec(**options)
    )

    spec.encoder.embeddings[0].weight = model.source_embedding.tokens.weight.numpy()
    _fill_stack(spec.encoder, model.source_embedding, model.encoder, settings)
    for layer_spec, layer in zip(spec.encoder.layer, model.encoder.layers, strict=True):
        _fill_attention(layer_spec.self_attention, layer.attention, [layer.attention.qkv])

    spec.decoder.embeddings.weight = model.target_embedding.tokens.weight.numpy()
    _fill_stack(spec.decoder, model.target_embedding, model.decoder, settings)
    for layer_spec, layer in zip(spec.decoder.layer, model.decoder.layers, strict=True):
        cross = layer.cross_attention
        _fill_attention(layer_spec.self_attention, layer.self_attention, [layer.self_attention.qkv])
        _fill_attention(layer_spec.attention, cross, [cross.query, cross.key_value])
    _fill_linear(spec.decoder.projection, model.output)

    end = tokenizer.symbols[tokenizer.end_id]
    spec.register_source_vocabulary(tokenizer.symbols)
    spec.register_target_vocabulary(tokenizer.symbols)
    spec.config.unk_token = tokenizer.symbols[tokenizer.unknown_id]
    spec.config.bos_token = end
    spec.config.eos_token = end
    spec.config.decoder_start_token = end
    spec.config.add_source_eos = True
    spec.validate()
    spec.optimize(quantization="int8" if int8 else None)
    spec.save(str(folder))
    tokenizer.vocabulary.save(folder)
    _write_script(bundle, folder)


def _write_script(bundle: Bundle, folder: Path) -> None:
    """Copy the script, and write down what it must know of this model."""
    tokenizer = bundle.assets
    decode = bundle.settings.decode
    script = resources.files(__package__).joinpath("ctranslate2_script.py")
    (folder / "translate.py").write_bytes(script.read_bytes())
    rules = {
        "vocabulary": bundle.settings.vocab.kind,
        "languages": {x: tokenizer.symbols[index] for x, index in tokenizer.language_ids.items()},
        "unwritable": [tokenizer.symbols[index] for index in tokenizer.unwritable_ids],
        "spaces": tokenizer.statistics.spaces,
        "longest_source": SOURCE_LIMIT,
        "max_length": decode.max_length,
        "max_ratio": decode.max_ratio,
    }
    write_json(folder / "translate.json", rules)


def _fill_stack(spec: Any, embedding: Any, stack: Any, settings: TransformerModelSettings) -> None:
    """Fill in what the encoder and the decoder have alike."""
    if hasattr(spec, "position_encodings"):
        times = np.arange(2 * SOURCE_LIMIT)
        encodings = sinusoids(times, settings.width, paired=settings.positions == "paper")
        if settings.positions == "rotary":
            encodings *= 0  # without a table, CTranslate2's encoder would add sinusoids of its own
        spec.position_encodings.encodings = encodings
    if settings.input_norm:
        _fill_norm(spec.layernorm_embedding, embedding.norm)
    if settings.norm == "pre":
        _fill_norm(spec.layer_norm, stack.norm)
    for layer_spec, layer in zip(spec.layer, stack.layers, strict=True):
        _fill_norm(layer_spec.ffn.layer_norm, layer.feed_forward.norm)
        _fill_linear(layer_spec.ffn.linear_0, layer.feed_forward.inner)
        _fill_linear(layer_spec.ffn.linear_1, layer.feed_forward.out)


def _fill_attention(spec: Any, attention: Any, projections: list[nn.Linear]) -> None:
    _fill_norm(spec.layer_norm, attention.norm)
    for linear_spec, linear in zip(spec.linear, [*projections, attention.out], strict=True):
        _fill_linear(linear_spec, linear)


def _fill_linear(spec: Any, linear: nn.Linear) -> None:
    spec.weight = linear.weight.numpy()
    if linear.bias is not None:
        spec.bias = linear.bias.numpy()


def _fill_norm(spec: Any, norm: nn.LayerNorm) -> None:
    spec.gamma = norm.weight.numpy()
    spec.beta = norm.bias.numpy()
