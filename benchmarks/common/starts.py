"""The published architectures that write text, as random models in the shapes of real ones."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from published_language import publish_language_model
from published_speech import publish_wav2vec
from published_translation import publish_translator

from seqloom.pretrained.stock import library


class Start(NamedTuple):
    task: str
    publish_tiny: Any
    sizes: dict[str, Any]

    def publish(self, folder: Path, is_small: bool) -> Path:
        """The tokenizer stays tiny, and the other rows of the vocabulary are never read."""
        self.publish_tiny(folder)
        if not is_small:
            config = library().AutoConfig.from_pretrained(folder, **self.sizes)
            getattr(library(), config.architectures[0])(config).save_pretrained(folder)
        return folder


def _causal(family: str, layers: int, width: int, heads: int, tokens: int, **others: Any) -> Start:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    sizes |= {"vocab_size": tokens, "max_position_embeddings": 1024, "tie_word_embeddings": True}
    if family.startswith("qwen"):
        others["layer_types"] = ["full_attention"] * layers
    return Start("text-lm", partial(publish_language_model, family=family), sizes | others)


def _grouped(key_heads: int, head_size: int, ffn: int) -> dict[str, int]:
    return {"num_key_value_heads": key_heads, "head_dim": head_size, "intermediate_size": ffn}


def _translator(kind: str, **sizes: int) -> Start:
    return Start("transformer", partial(publish_translator, kind=kind), sizes)


def _bart(layers: int, width: int) -> dict[str, int]:
    each = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
    sides = {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in each.items()}
    return sides | {"d_model": width}


_T5_SMALL = {"num_layers": 6, "num_decoder_layers": 6, "num_heads": 8, "d_kv": 64, "d_ff": 2048}
_WAV2VEC_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
_WAV2VEC_BASE |= {"intermediate_size": 3072, "conv_dim": [512] * 7}
_WAV2VEC_BASE |= {"num_conv_pos_embeddings": 128, "num_conv_pos_embedding_groups": 16}

STARTS = {
    "wav2vec2": Start("ctc", publish_wav2vec, _WAV2VEC_BASE),
    "t5": _translator("t5", d_model=512, vocab_size=32_128, **_T5_SMALL),
    "marian": _translator("marian", vocab_size=58_101, decoder_vocab_size=58_101, **_bart(6, 512)),
    "m2m_100": _translator("m2m100", vocab_size=128_112, **_bart(12, 1024)),
    "gpt2": _causal("gpt2", 12, 768, 12, 50_257),
    "llama": _causal("llama", 30, 576, 9, 49_152, **_grouped(3, 64, 1536)),
    "qwen2": _causal("qwen2", 24, 896, 14, 151_936, **_grouped(2, 64, 4864)),
    "qwen3": _causal("qwen3", 28, 1024, 16, 151_936, **_grouped(8, 128, 3072)),
}
"""The shapes are those of wav2vec2-base, t5-small, OPUS-MT, M2M-100 418M, GPT-2, SmolLM2-135M,
Qwen2.5-0.5B and Qwen3-0.6B."""
