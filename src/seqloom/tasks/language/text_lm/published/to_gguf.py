"""A model that began as a published one as one file, for llama.cpp and Ollama."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from seqloom.errors import InputError, import_extra
from seqloom.kernels.cpu.rotation import wavelengths_of
from seqloom.pretrained.adapters import merged
from seqloom.runs.weights import weights_of
from seqloom.tasks.builder import Bundle
from seqloom.tasks.language.text_lm.published.architecture import Architecture
from seqloom.tasks.language.text_lm.published.names import apart, as_stock
from seqloom.tasks.language.text_lm.published.tokenizer import PublishedTokenizer

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS % "{1,3}", "ByteLevel"): "llama-bpe",
    (_WORDS % "", "ByteLevel"): "qwen2",
}
"""llama.cpp has no patterns in its files, but names for the ways to cut a text that it knows."""

_BLOCK = 32  # the weights that share a scale in 8 bits


def write(bundle: Bundle, folder: Path, int8: bool = False) -> None:
    assets = bundle.assets
    if not isinstance(assets, PublishedTokenizer):
        raise InputError(
            "llama.cpp lacks the architecture of a text-lm that was trained from nothing; export "
            "it --to transformers, or tune a published model with train.init_from"
        )
    gguf = import_extra("gguf", "gguf")
    architecture = assets.architecture
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture.family)
    writer.add_name(assets.origin.name)
    writer.add_base_model_count(1)
    writer.add_base_model_name(0, assets.origin.name)
    writer.add_base_model_version(0, assets.origin.revision)
    writer.add_license(assets.origin.licence)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if int8 else gguf.LlamaFileType.MOSTLY_F16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, architecture)
    _add_tokenizer(writer, assets, gguf.TokenType)

    # Its Llama turns neighbours, as we do, and its GPT-2 has ordinary matrices.
    convert = as_stock if architecture.family.startswith("qwen") else apart
    kinds = gguf.GGMLQuantizationType
    known = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.family.upper()], architecture.layers
    )
    for name, weight in convert(merged(weights_of(bundle.model)), architecture).items():
        kind = kinds.F32
        if weight.dim() == 2 and ".wpe." not in name:
            kind = kinds.Q8_0 if int8 and weight.shape[1] % _BLOCK == 0 else kinds.F16
        values = gguf.quantize(weight.contiguous().numpy(force=True), kind)
        writer.add_tensor(known.get_name(name, (".weight", ".bias")), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: Any, architecture: Architecture) -> None:
    writer.add_block_count(architecture.layers)
    writer.add_context_length(architecture.positions)
    writer.add_embedding_length(architecture.width)
    writer.add_feed_forward_length(architecture.ffn)
    writer.add_head_count(architecture.heads)
    if architecture.is_gpt2:
        writer.add_layer_norm_eps(architecture.epsilon)
        return
    writer.add_head_count_kv(architecture.key_heads)
    writer.add_key_length(architecture.head_size)
    writer.add_value_length(architecture.head_size)
    writer.add_layer_norm_rms_eps(architecture.epsilon)
    rotation = architecture.rotation
    writer.add_rope_dimension_count(architecture.head_size)
    writer.add_rope_freq_base(rotation.rope_theta)
    if rotation.kind != "default":
        if architecture.family != "llama":
            raise InputError("only a Llama's scaled rotation can be exported to GGUF")
        plain = wavelengths_of(architecture.head_size, rotation.rope_theta)
        writer.add_tensor(
            "rope_freqs.weight", np.array([*map(rotation.stretch, plain)], np.float32)
        )


def _add_tokenizer(writer: Any, tokenizer: PublishedTokenizer, kinds: Any) -> None:
    backend, chat, count = tokenizer.backend, tokenizer.chat, tokenizer.architecture.tokens
    described = json.loads(backend.to_str())
    symbols = [*tokenizer.symbols, *[""] * (count - len(tokenizer))]
    types = [kinds.NORMAL if symbol else kinds.UNUSED for symbol in symbols]
    for index, added in backend.get_added_tokens_decoder().items():
        types[index] = kinds.CONTROL if added.special else kinds.USER_DEFINED
    merges = described["model"].get("merges", [])
    if described["model"].get("byte_fallback"):  # SentencePiece merges what scores highest
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(x, len(merges))) for x in symbols])
        writer.add_add_space_prefix(
            backend.encode("a", add_special_tokens=False).tokens[0][0] == "▁"
        )
        for byte in range(256):
            if (place := backend.token_to_id(f"<0x{byte:02X}>")) is not None:
                types[place] = kinds.BYTE
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(described, tokenizer.origin.name))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list([symbol or f"[PAD{index}]" for index, symbol in enumerate(symbols)])
    writer.add_token_types(types)
    first = backend.token_to_id(chat.bos_token)
    writer.add_bos_token_id(
        [tokenizer.end_id if first is None else first, *tokenizer.leading_ids][-1]
    )
    writer.add_add_bos_token(bool(tokenizer.leading_ids))
    writer.add_eos_token_id(tokenizer.answer_end_id)
    if template := tokenizer.template_to_share:
        writer.add_chat_template(template)


def _pre_tokenizer(described: dict[str, Any], name: str) -> str:
    whole = described["pre_tokenizer"] or {}
    steps = tuple(
        step.get("pattern", {}).get("Regex") or step.get("type")
        if not step.get("add_prefix_space") and step.get("individual_digits", True)
        else None
        for step in whole.get("pretokenizers", [whole])
    )
    if described["model"]["type"] != "BPE" or steps not in _PRE_TOKENIZERS:
        raise InputError(
            f"the tokenizer of {name} cuts a text otherwise than GPT-2, SmolLM, Llama and Qwen do, "
            "so llama.cpp would read other tokens; export it --to transformers"
        )
    return _PRE_TOKENIZERS[steps]
