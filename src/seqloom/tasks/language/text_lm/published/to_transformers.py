"""A model that began as a published one, for transformers, with its adapters for PEFT."""

from pathlib import Path
from typing import Any

from seqloom.files import write_json
from seqloom.pretrained.adapters import merged, rank_of
from seqloom.runs.weights import Weights, weights_of, write_weights
from seqloom.tasks.builder import Bundle
from seqloom.tasks.language.text_lm.published.names import as_stock
from seqloom.tasks.language.text_lm.published.tokenizer import PublishedTokenizer

_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_ADAPTERS = {".lora_a": ".lora_A.weight", ".lora_b": ".lora_B.weight"}


def write_published(bundle: Bundle, folder: Path) -> None:
    """Write all but the tokenizer."""
    assets: PublishedTokenizer = bundle.assets
    architecture, weights = assets.architecture, weights_of(bundle.model)
    write_weights(folder / "model.safetensors", as_stock(merged(weights), architecture))
    config: dict[str, Any] = {"architectures": [_CLASSES[architecture.family]]}
    config |= dict.fromkeys(["dtype", "torch_dtype"], "float32")
    write_json(folder / "config.json", (assets.origin.config or {}) | config)
    assets.origin.write_card(folder)
    if rank_of(weights) and assets.lineage.has_published_base:
        _write_adapter(weights, assets, folder / "adapter")


def _write_adapter(weights: Weights, assets: PublishedTokenizer, folder: Path) -> None:
    adapters = {name: x for name, x in weights.items() if name.endswith(tuple(_ADAPTERS))}
    tensors, layers = {}, set()
    for name, weight in as_stock(adapters, assets.architecture).items():
        layer, dot, kind = name.rpartition(".")
        tensors[f"base_model.model.{layer}{_ADAPTERS[dot + kind]}"] = weight
        layers.add(layer.rpartition(".")[2])
    folder.mkdir()
    write_weights(folder / "adapter_model.safetensors", tensors)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": assets.origin.name,
        "revision": assets.origin.revision or None,
        **dict.fromkeys(["r", "lora_alpha"], rank_of(weights)),
        "target_modules": sorted(layers),
        "fan_in_fan_out": assets.architecture.is_gpt2,
    }
    write_json(folder / "adapter_config.json", config)
