"""Opening a Whisper that Hugging Face's transformers has stored, and exporting to that."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError

from seqloom.errors import InputError
from seqloom.files import read_optional_object, write_json
from seqloom.pretrained.published import BART_NAMES, Published, renamed
from seqloom.pretrained.stock import stock_tokenizer
from seqloom.runs.weights import Weights, assign, write_weights
from seqloom.settings.changes import resolve_for_inference
from seqloom.settings.schema import Flat, Overrides
from seqloom.tasks.builder import Bundle
from seqloom.tasks.speech.recognition.filterbanks import FRAMES_A_SECOND
from seqloom.tasks.speech.whisper.assets import (
    TOKENIZER_FILE,
    Generation,
    WhisperAssets,
    WhisperTokenizer,
)
from seqloom.tasks.speech.whisper.builder import WhisperBuilder, shape_of
from seqloom.tasks.speech.whisper.model import TAPS
from seqloom.tasks.speech.whisper.settings import WhisperSettings

_GENERATION_FILE = "generation_config.json"
_TOKENIZER_PARTS = ["tokenizer_config.json", "vocab.json", "merges.txt", "added_tokens.json"]
_SHAPE = {
    "encoder_layers": "model.layers",
    "decoder_layers": "model.decoder_layers",
    "d_model": "model.width",
    "encoder_attention_heads": "model.heads",
    "decoder_attention_heads": "model.heads",
    "encoder_ffn_dim": "model.ffn",
    "decoder_ffn_dim": "model.ffn",
    "max_source_positions": "model.positions",
    "max_target_positions": "model.context",
    "num_mel_bins": "features.bins",
}
"""The keys of `config.json`, each with our setting."""
_FIXED = {"model_type": "whisper", "activation_function": "gelu", "tie_word_embeddings": True}
_USUAL_TOKENS = 51_865
_END_IN_ENGLISH = 50_256
"""The id of the end marker in the models that know only English."""

_RENAMES = {
    r"^front\.first": "encoder.conv1",
    r"^front\.second": "encoder.conv2",
    r"^front\.positions": "encoder.embed_positions.weight",
    r"^embedding\.": "decoder.embed_",
    **BART_NAMES,
    r"^": "model.",
}
_CONVOLUTIONS = "front.first.weight", "front.second.weight"
_KEY_BIAS = "k_proj.bias"
"""Whisper has none. Ours adds the same to all of a query's scores, so it changes nothing."""


def open_pretrained(published: Published, overrides: Overrides) -> Bundle:
    config = published.config
    recipe = {"task": "whisper"} | {key: config.get(hub_key) for hub_key, key in _SHAPE.items()}
    published.require_values(_FIXED | {hub_key: recipe[key] for hub_key, key in _SHAPE.items()})
    settings = resolve_for_inference(WhisperSettings, recipe, overrides)
    size = shape_of(settings.model, _USUAL_TOKENS)
    published.require_room(size.body + size.words)
    published.fetch([TOKENIZER_FILE, _GENERATION_FILE, *_TOKENIZER_PARTS])

    tokenizer = _tokenizer_of(published)
    generation = _generation_of(published, tokenizer)
    assets = WhisperAssets(tokenizer, generation, None, published.origin(None))
    bundle = WhisperBuilder(settings).build(assets)
    live: Weights = dict(bundle.model.named_parameters())
    assign(live, _as_ours(published.weights({}), live), published.name)
    return replace(bundle, folder=published.folder)


def _tokenizer_of(published: Published) -> WhisperTokenizer:
    """Many tuned models have only the files that transformers makes a `tokenizer.json` of."""
    if (file := published.folder / TOKENIZER_FILE).is_file():
        content = file.read_bytes()
    else:
        content = stock_tokenizer(published.folder, published.name).to_str().encode()
    return WhisperTokenizer(content, f"the tokenizer of {published.name}")


def _as_ours(stored: Weights, names: Iterable[str]) -> Weights:
    """Make those of our weights that the stored ones have the parts for."""
    for name in [x for x in stored if x.endswith("v_proj.bias")]:
        stored[name.replace("v_proj.bias", _KEY_BIAS)] = torch.zeros_like(stored[name])
    ours = {}
    for name in names:
        parts = [stored[key] for key in renamed(name, _RENAMES) if key in stored]
        if len({part.shape for part in parts}) == 1:
            joined = torch.cat(parts) if len(parts) > 1 else parts[0]
            ours[name] = joined.mT.flatten(1) if joined.dim() == 3 else joined
    return ours


def _generation_of(published: Published, tokenizer: WhisperTokenizer) -> Generation:
    given = published.config | read_optional_object(published.folder / _GENERATION_FILE)
    language = given.get("language")
    is_multilingual = given.get("is_multilingual", tokenizer.end != _END_IN_ENGLISH)
    fields = {
        "tokens": given.get("vocab_size"),
        "is_multilingual": bool(tokenizer.languages) and is_multilingual,
        "suppressed": given.get("suppress_tokens") or [],
        "alignment_heads": given.get("alignment_heads") or [],
        "language": tokenizer.code_of(language.strip("<|>")) if isinstance(language, str) else "",
    }
    try:
        return TypeAdapter(Generation).validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"the configuration of {published.name} is faulty: {first['loc'][0]}: {first['msg']}"
        ) from error


def write(bundle: Bundle, folder: Path) -> None:
    tensors: Weights = {}
    for name, weight in bundle.model.named_parameters():
        parts = renamed(name, _RENAMES)
        whole = weight.unflatten(1, (TAPS, -1)).mT if name in _CONVOLUTIONS else weight
        tensors.update(zip(parts, whole.chunk(len(parts)), strict=True))
    tensors = {name: x for name, x in tensors.items() if not name.endswith(_KEY_BIAS)}
    write_weights(folder / "model.safetensors", tensors)

    tokenizer = bundle.assets.tokenizer
    write_json(folder / "config.json", config_of(bundle.settings, bundle.assets))
    write_json(folder / _GENERATION_FILE, _marker_ids(tokenizer) | _generation_config(bundle))
    write_beside_model(bundle, folder)
    markers = [
        x for x, number in tokenizer.markers.items() if tokenizer.end < number <= tokenizer.no_times
    ]
    options = {"tokenizer_class": "WhisperTokenizer", "additional_special_tokens": markers}
    write_json(folder / "tokenizer_config.json", options | {"pad_token": "<|endoftext|>"})


def config_of(settings: WhisperSettings, assets: WhisperAssets) -> Flat:
    flat = settings.flat()
    return {
        **_FIXED,
        **{hub_key: flat[key] for hub_key, key in _SHAPE.items()},
        **_marker_ids(assets.tokenizer),
        "architectures": ["WhisperForConditionalGeneration"],
        "vocab_size": assets.generation.tokens,
    }


def _marker_ids(tokenizer: WhisperTokenizer) -> Flat:
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], tokenizer.end)
    return ends | {"decoder_start_token_id": tokenizer.start}


def write_beside_model(bundle: Bundle, folder: Path) -> None:
    """Write what every runtime reads to make features and text, and the credit."""
    (folder / TOKENIZER_FILE).write_bytes(bundle.assets.tokenizer.content)
    features = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": bundle.settings.features.bins,
        "chunk_length": bundle.settings.model.window // FRAMES_A_SECOND,
    }
    write_json(folder / "preprocessor_config.json", features)
    bundle.assets.origin.write_card(folder)


def _generation_config(bundle: Bundle) -> Flat:
    assets = bundle.assets
    tokenizer, generation = assets.tokenizer, assets.generation
    config = {
        "is_multilingual": generation.is_multilingual,
        "max_length": bundle.settings.model.context,
        "suppress_tokens": [*assets.suppressed, *range(tokenizer.start, tokenizer.no_times)],
        "begin_suppress_tokens": [tokenizer.space, tokenizer.end],
        "no_timestamps_token_id": tokenizer.no_times,
        "prev_sot_token_id": tokenizer.previous,
        "alignment_heads": assets.alignment_heads(bundle.settings.model),
        "num_beams": bundle.settings.decode.beam,
    }
    if generation.is_multilingual:
        config["lang_to_id"] = {f"<|{x}|>": number for x, number in tokenizer.languages.items()}
        config["task_to_id"] = {
            "transcribe": tokenizer.transcribe,
            "translate": tokenizer.translate,
        }
    if code := assets.language(bundle.settings.data.language):
        config |= {"language": f"<|{code}|>", "task": "transcribe"}
    return config
