"""Our weights as the tensors of transformers, and back."""

import torch
from torch import Tensor

from seqloom.pretrained.published import renamed
from seqloom.runs.weights import Weights
from seqloom.tasks.language.text_lm.published.architecture import Architecture

_LLAMA = {
    r"^embedding": "model.embed_tokens",
    r"^(layers|norm)": r"model.\1",
    r"^output": "lm_head",
    r"attention\.norm": "input_layernorm",
    r"attention\.head_norms\.0": "self_attn.q_norm",
    r"attention\.head_norms\.1": "self_attn.k_norm",
    r"attention\.qkv": "self_attn.{q,k,v}_proj",
    r"attention\.out": "self_attn.o_proj",
    r"feed_forward\.norm": "post_attention_layernorm",
    r"feed_forward\.inner": "mlp.{gate,up}_proj",
    r"feed_forward\.out": "mlp.down_proj",
}
_GPT2 = {
    r"^embedding": "transformer.wte",
    r"^positions": "transformer.wpe",
    r"^layers": "transformer.h",
    r"^norm": "transformer.ln_f",
    r"^output": "lm_head",
    r"attention\.norm": "ln_1",
    r"attention\.qkv": "attn.c_attn",
    r"attention\.out": "attn.c_proj",
    r"feed_forward\.norm": "ln_2",
    r"feed_forward\.inner": "mlp.c_fc",
    r"feed_forward\.out": "mlp.c_proj",
}
_TURNED = (".q_proj.", ".k_proj.", ".q_norm.", ".k_norm.")


def stock_names(name: str, architecture: Architecture) -> list[str]:
    return renamed(name, _GPT2 if architecture.is_gpt2 else _LLAMA)


def joined(parts: Weights, architecture: Architecture) -> Tensor:
    """Make one of our weights from the tensors with its `stock_names`."""
    ours = [_converted(name, x, architecture, (2, -1)) for name, x in parts.items()]
    return torch.cat(ours) if len(ours) > 1 else ours[0].contiguous()


def as_stock(weights: Weights, architecture: Architecture) -> Weights:
    """Undo `joined`. An adapter of a joined layer serves each of its parts."""
    return {
        name: x if name.endswith(".lora_a") else _converted(name, x, architecture, (-1, 2))
        for name, x in apart(weights, architecture).items()
    }


def apart(weights: Weights, architecture: Architecture) -> Weights:
    """Give the weights their stock names, and leave their rows and columns as they are."""
    heads = architecture.heads, architecture.key_heads, architecture.key_heads
    stock: Weights = {}
    for name, weight in weights.items():
        names = stock_names(name, architecture)
        if name.endswith(".lora_a"):
            parts = [weight] * len(names)
        elif len(names) == len(heads):
            parts = list(weight.split([count * architecture.head_size for count in heads]))
        else:
            parts = list(weight.chunk(len(names)))
        stock.update(zip(names, parts, strict=True))
    return stock


def _converted(name: str, x: Tensor, architecture: Architecture, pairs: tuple[int, int]) -> Tensor:
    """GPT-2 stores its matrices transposed. The others turn together the columns of a head that
    lie half a head apart, where we turn neighbours."""
    if architecture.is_gpt2:
        return x.T if x.dim() == 2 and ".c_" in name and name.endswith(".weight") else x
    if not any(part in name for part in _TURNED):
        return x
    by_head = x.unflatten(0, (-1, architecture.head_size))
    return by_head.unflatten(1, pairs).transpose(1, 2).flatten(0, 2)
