"""`text-lm` for Hugging Face's transformers. One that was trained from nothing is a GPT-NeoX."""

from pathlib import Path
from typing import Any

from torch import Tensor

from seqloom.data.tokenizers.exporting import export_tokenizer
from seqloom.files import write_json
from seqloom.pretrained.adapters import merged
from seqloom.runs.weights import Weights, to_bytes
from seqloom.tasks.builder import Bundle
from seqloom.tasks.language.text_lm.model import TextModel
from seqloom.tasks.language.text_lm.published.to_transformers import write_published
from seqloom.tasks.language.text_lm.published.tokenizer import PublishedTokenizer
from seqloom.tasks.language.text_lm.tokenizer import TextTokenizer

_LAYER_NAMES = {
    "attention.norm": "input_layernorm",
    "attention.qkv": "attention.query_key_value",
    "attention.out": "attention.dense",
    "feed_forward.norm": "post_attention_layernorm",
    "feed_forward.inner": "mlp.dense_h_to_4h",
    "feed_forward.out": "mlp.dense_4h_to_h",
}


def write(bundle: Bundle, folder: Path) -> None:
    tokenizer: TextTokenizer = bundle.assets
    chat, is_published = tokenizer.chat, isinstance(tokenizer, PublishedTokenizer)
    (write_published if is_published else _write_own)(bundle, folder)
    end = tokenizer.answer_end_id
    generation = {"eos_token_id": [end, *sorted(tokenizer.stop_ids - {end})], "pad_token_id": end}
    write_json(folder / "generation_config.json", generation | {"bos_token_id": tokenizer.start_id})
    options = {
        "bos_token": chat.bos_token or None,
        **dict.fromkeys(["eos_token", "pad_token"], tokenizer.symbols[end]),
        "model_max_length": tokenizer.longest if is_published else bundle.model.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if template := tokenizer.template_to_share:
        options["chat_template"] = template
    export_tokenizer(tokenizer.backend, folder, options, as_read=not is_published)


def _write_own(bundle: Bundle, folder: Path) -> None:
    model = bundle.model
    tokenizer = bundle.assets
    shape = model.shape
    (folder / "model.safetensors").write_bytes(to_bytes(_weights(model)))
    config: dict[str, Any] = {
        "model_type": "gpt_neox",
        "architectures": ["GPTNeoXForCausalLM"],
        "vocab_size": len(tokenizer),
        "hidden_size": shape.width,
        "num_hidden_layers": len(model.layers),
        "num_attention_heads": shape.heads,
        "intermediate_size": shape.ffn,
        "hidden_act": "relu",
        "max_position_embeddings": model.context,
        "rotary_pct": 1.0,
        "rotary_emb_base": 10000,
        "layer_norm_eps": shape.epsilon,
        "use_parallel_residual": False,
        "attention_bias": False,
        "tie_word_embeddings": True,
        "hidden_dropout": shape.dropout,
        "attention_dropout": shape.attention_dropout,
        "bos_token_id": tokenizer.end_id,
        "eos_token_id": tokenizer.answer_end_id,
    }
    write_json(folder / "config.json", config)


def _weights(model: TextModel) -> Weights:
    """GPT-NeoX does not scale its embedding. So the matrix takes the scale, and the last norm
    undoes that for the output layer."""
    scale = model.embedding_scale
    weights = {"embed_in.weight": model.embedding.weight * scale}
    weights |= {f"final_layer_norm.{kind}": x / scale for kind, x in model.norm.named_parameters()}
    for name, weight in merged(model.layers.state_dict()).items():
        layer, _, rest = name.partition(".")
        module, _, kind = rest.rpartition(".")
        value = _by_head(weight, model.shape.heads) if module == "attention.qkv" else weight
        weights[f"layers.{layer}.{_LAYER_NAMES[module]}.{kind}"] = value
    return {f"gpt_neox.{name}": weight for name, weight in weights.items()}


def _by_head(qkv: Tensor, heads: int) -> Tensor:
    """Put each head's queries, keys and values together.

    We turn neighbouring columns together, and GPT-NeoX those that lie half a head apart.
    """
    parts = qkv.unflatten(0, (3, heads, -1)).clone()  # (3, heads, head size, width)
    parts[:2] = parts[:2].unflatten(2, (-1, 2)).transpose(2, 3).flatten(2, 3).clone()
    return parts.transpose(0, 1).flatten(0, 2)
