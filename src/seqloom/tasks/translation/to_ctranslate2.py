"""The Transformer, for CTranslate2, with a script that translates with it as seqloom does."""

import re
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.nn import functional as F

from seqloom.errors import import_extra
from seqloom.files import write_json
from seqloom.tasks.builder import Bundle
from seqloom.tasks.translation.published.tokenizer import PublishedTokenizer
from seqloom.tasks.translation.settings import SOURCE_LIMIT

_ACTIVATIONS = {F.relu: "RELU", F.gelu: "GELU", F.silu: "SWISH"}
_SCRIPT_PARTS = "ctranslate2_script.py", "text/spaces.py", "text/masks.py", "text/spans.py"


def write(bundle: Bundle, folder: Path, int8: bool = False) -> None:
    specs = import_extra("ctranslate2.specs", "ctranslate2")
    model = bundle.model
    tokenizer = bundle.assets
    shape = model.shape
    options = {
        "num_heads": shape.heads,
        "pre_norm": shape.pre_norm,
        "activation": specs.Activation[_ACTIVATIONS.get(shape.activation, "GELUTanh")],
        "layernorm_embedding": bundle.settings.model.input_norm,
        "rotary_dim": shape.width // shape.heads if shape.rotary else None,
        "relative_attention_bias": bool(shape.buckets),
        "ffn_glu": shape.gated,
        "rms_norm": shape.rms,
    }
    spec = specs.TransformerSpec(
        specs.TransformerEncoderSpec(len(model.encoder.layers), **options),
        specs.TransformerDecoderSpec(len(model.decoder.layers), **options),
    )

    spec.encoder.embeddings[0].weight = model.source_embedding.tokens.weight.numpy()
    _fill_stack(spec.encoder, model.source_embedding, model.encoder)
    for layer_spec, layer in zip(spec.encoder.layer, model.encoder.layers, strict=True):
        _fill_attention(layer_spec.self_attention, layer.attention, [layer.attention.qkv])

    spec.decoder.embeddings.weight = model.target_embedding.tokens.weight.numpy()
    _fill_stack(spec.decoder, model.target_embedding, model.decoder)
    for layer_spec, layer in zip(spec.decoder.layer, model.decoder.layers, strict=True):
        cross = layer.cross_attention
        _fill_attention(layer_spec.self_attention, layer.self_attention, [layer.self_attention.qkv])
        _fill_attention(layer_spec.attention, cross, [cross.query, cross.key_value])
    _fill_linear(spec.decoder.projection, model.output)

    spec.register_source_vocabulary(tokenizer.symbols)
    spec.register_target_vocabulary(tokenizer.symbols)
    spec.config.unk_token = tokenizer.symbols[tokenizer.unknown_id]
    spec.config.eos_token = tokenizer.symbols[tokenizer.end_id]
    spec.config.bos_token = spec.config.decoder_start_token = tokenizer.symbols[tokenizer.start_id]
    spec.config.add_source_eos = True
    spec.config.layer_norm_epsilon = shape.epsilon
    spec.validate()
    spec.optimize(quantization="int8" if int8 else None)
    spec.save(str(folder))
    tokenizer.vocabulary.save(folder)
    if isinstance(tokenizer, PublishedTokenizer):
        tokenizer.heritage.origin.save(folder)
    _write_script(bundle, folder)


def _write_script(bundle: Bundle, folder: Path) -> None:
    """Join the script with the modules that protect spans, and write down the model's rules."""
    tokenizer = bundle.assets
    decode, targets = bundle.settings.decode, bundle.settings.data.targets
    files = (resources.files(__package__).joinpath(name) for name in _SCRIPT_PARTS)
    script, *modules = (re.sub(r"from seqloom\..*\n", "", x.read_text("utf-8")) for x in files)
    opening, _, rest = script.partition("\n\nclass ")
    (folder / "translate.py").write_text("\n\n".join([opening, *modules, f"class {rest}"]), "utf-8")

    def symbols(ids: list[int]) -> list[str]:
        return [tokenizer.symbols[index] for index in ids]

    languages = list(tokenizer.language_ids) or targets or [""]
    rules = {
        "vocabulary": bundle.settings.vocab.kind,
        "prefixes": {x: symbols(tokenizer.source_prefix(x or None)) for x in languages},
        "moves_language": tokenizer.moves_language,
        "sentinels": symbols(tokenizer.sentinel_ids),
        "unwritable": symbols(tokenizer.unwritable_ids),
        "look_alikes": list(getattr(tokenizer, "look_alikes", {}).items()),
        "protection": asdict(tokenizer.finder.protection),
        "spaces": tokenizer.statistics.spaces,
        "longest_source": SOURCE_LIMIT,
        "max_length": decode.max_length,
        "max_ratio": decode.max_ratio,
    }
    write_json(folder / "translate.json", rules)


def _fill_stack(spec: Any, embedding: Any, stack: Any) -> None:
    """Fill in what the encoder and the decoder have alike."""
    spec.scale_embeddings = embedding.scale != 1
    if hasattr(spec, "position_encodings"):  # without a table, it would add sinusoids of its own
        spec.position_encodings.encodings = embedding.positions(2 * SOURCE_LIMIT)
    if hasattr(spec, "layernorm_embedding"):
        _fill_norm(spec.layernorm_embedding, embedding.norm)
    if embedding.shape.pre_norm:
        _fill_norm(spec.layer_norm, stack.norm)
    for layer_spec, layer in zip(spec.layer, stack.layers, strict=True):
        ffn = layer_spec.ffn
        _fill_norm(ffn.layer_norm, layer.feed_forward.norm)
        _fill_linear(ffn.linear_0, layer.feed_forward.inner)
        _fill_linear(ffn.linear_1, layer.feed_forward.out)
        if embedding.shape.gated:
            ffn.linear_0.weight, ffn.linear_0_noact.weight = np.split(ffn.linear_0.weight, 2)


def _fill_attention(spec: Any, attention: Any, projections: list[nn.Linear]) -> None:
    shape = attention.shape
    spec.queries_scale = (shape.attention_width // shape.heads) ** -0.5
    if hasattr(attention, "by_bucket"):
        spec.relative_attention_bias = attention.by_bucket.numpy()
        spec.relative_attention_max_distance = np.int32(shape.farthest)
    _fill_norm(spec.layer_norm, attention.norm)
    for linear_spec, linear in zip(spec.linear, [*projections, attention.out], strict=True):
        _fill_linear(linear_spec, linear)


def _fill_linear(spec: Any, linear: nn.Linear) -> None:
    spec.weight = linear.weight.numpy()
    if linear.bias is not None:
        spec.bias = linear.bias.numpy()


def _fill_norm(spec: Any, norm: nn.LayerNorm | nn.RMSNorm) -> None:
    spec.gamma = norm.weight.numpy()
    if isinstance(norm, nn.LayerNorm):
        spec.beta = norm.bias.numpy()
