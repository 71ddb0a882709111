"""Opening a wav2vec 2.0 that Hugging Face's transformers has stored, and exporting to that."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from seqloom.data.tokenizers import Characters
from seqloom.errors import InputError
from seqloom.files import read_optional_object, write_json
from seqloom.pretrained.published import Published
from seqloom.pretrained.stock import blaming, complete_config
from seqloom.runs.weights import assign, weights_of, write_weights
from seqloom.settings.changes import resolve_for_inference
from seqloom.settings.schema import Overrides
from seqloom.tasks.builder import Bundle
from seqloom.tasks.speech.ctc.assets import AudioStatistics, CTCAssets
from seqloom.tasks.speech.ctc.builder import CTCBuilder
from seqloom.tasks.speech.ctc.settings import CTCSettings
from seqloom.tasks.speech.ctc.wav2vec import OUTPUT_RATE, shape_of
from seqloom.tasks.speech.recognition.filterbanks import FRAME_SAMPLES, RATE

_FILES = ["vocab.json", "tokenizer_config.json", "preprocessor_config.json"]
_FIXED = {"add_adapter": False, "adapter_attn_dim": None}
_PREPROCESSING = {"sampling_rate": RATE, "do_normalize": True}
_WITHOUT_MASKS = {"mask_time_prob": 0.0, "mask_feature_prob": 0.0}
_OLD_NAMES = {
    "conv.weight_g": "conv.parametrizations.weight.original0",
    "conv.weight_v": "conv.parametrizations.weight.original1",
    "wav2vec2.": "",
}


def open_pretrained(published: Published, overrides: Overrides) -> Bundle:
    published.require_values(_FIXED)
    with blaming(f"the configuration of {published.name}"):
        config: dict[str, Any] = complete_config(published.config) | _WITHOUT_MASKS
        shape = shape_of(config)
        stack, rest = divmod(math.prod(config["conv_stride"]), FRAME_SAMPLES)
    if rest:
        raise InputError(f"{published.name}: its steps are not a whole number of 10 ms")
    recipe = {"task": "ctc", "model.encoder": "wav2vec2", "model.stack": stack}
    recipe |= {"model.layers": shape.layers, "model.width": shape.width}
    recipe |= {"features.sample_rate": RATE, "model.dropout": 0}
    builder = CTCBuilder(resolve_for_inference(CTCSettings, recipe, overrides))
    published.require_room(shape.body)
    published.fetch(_FILES)
    published.require_values(_PREPROCESSING, "preprocessor_config.json")

    stored = published.weights(_OLD_NAMES)
    weights = {f"body.{name}": x for name, x in stored.items()}
    rows = {}
    if {"lm_head.weight", "lm_head.bias"} <= stored.keys():
        rows = _rows_of_symbols(published, len(stored["lm_head.weight"]))
        weights["output.weight"] = stored["lm_head.weight"][[*rows.values()]] / OUTPUT_RATE
        weights["output.bias"] = stored["lm_head.bias"][[*rows.values()]]
        if (
            rows["<unk>"] == rows[Characters.end_symbol]
        ):  # it has no such symbol, and never writes it
            weights["output.bias"][Characters.unknown_id] = -1e4
    tokenizer = Characters([*rows]) if rows else Characters.learn([], 2)
    origin = published.origin(config)
    assets = CTCAssets(AudioStatistics([], [], RATE), tokenizer, None, None, origin)
    bundle = builder.build(builder.as_published(assets))
    live = weights_of(bundle.model)
    assign({x: live[x] for x in live if rows or x.startswith("body.")}, weights, published.name)
    return replace(bundle, folder=published.folder)


def _rows_of_symbols(published: Published, count: int) -> dict[str, int]:
    """List the model's symbols as we have them, each with its row of the output layer.

    An alphabet of capitals alone becomes small letters, as transcripts do. The markers of a
    sentence's ends go, since CTC never writes them.
    """
    vocabulary = read_optional_object(published.folder / "vocab.json")
    options = read_optional_object(published.folder / "tokenizer_config.json")
    blank = published.config.get("pad_token_id", 0)
    ids = [blank, *vocabulary.values()]
    if len(ids) < 2 or not all(isinstance(x, int) and 0 <= x < count for x in ids):
        raise InputError(f"{published.name} has no vocab.json that fits its output layer")

    def marker(role: str, usual: str) -> str:
        token: Any = options.get(f"{role}_token") or usual
        return str(token.get("content") if isinstance(token, dict) else token)

    unknown = marker("unk", "<unk>")
    markers = unknown, marker("bos", "<s>"), marker("eos", "</s>")
    letters = {x: row for x, row in vocabulary.items() if x not in markers and row != blank}
    if marker("word_delimiter", "|") in letters:
        letters[" "] = letters.pop(marker("word_delimiter", "|"))
    if any(len(symbol) != 1 for symbol in letters):
        raise InputError(f"{published.name} writes pieces or phonemes, and not single characters")
    if "".join(letters).isupper():
        letters = {symbol.lower()[0]: row for symbol, row in letters.items()}
    return {"<unk>": vocabulary.get(unknown, blank), Characters.end_symbol: blank, **letters}


def write(bundle: Bundle, folder: Path) -> None:
    assets = bundle.assets
    if not assets.config:
        raise InputError("only a model of wav2vec 2.0 runs in transformers; export this --to onnx")
    if "|" in assets.tokenizer.symbols:
        raise InputError("this model writes |, which transformers takes for a space")
    weights = {f"wav2vec2.{name}": x for name, x in weights_of(bundle.model.body).items()}
    output = bundle.model.output
    weights |= {"lm_head.weight": output.weight * OUTPUT_RATE, "lm_head.bias": output.bias}
    write_weights(folder / "model.safetensors", weights)

    tokens = [{" ": "|", "\n": "<pad>"}.get(x, x) for x in assets.tokenizer.symbols]
    of_head = {"architectures": ["Wav2Vec2ForCTC"], "vocab_size": len(tokens)}
    ids = {"pad_token_id": assets.blank_id, "bos_token_id": None, "eos_token_id": None}
    write_json(folder / "config.json", assets.config | of_head | ids)
    write_json(folder / "vocab.json", {token: number for number, token in enumerate(tokens)})
    options = {"tokenizer_class": "Wav2Vec2CTCTokenizer"}
    write_json(folder / "tokenizer_config.json", options | {"bos_token": None, "eos_token": None})
    extractor = {
        "feature_extractor_type": "Wav2Vec2FeatureExtractor",
        "return_attention_mask": assets.config["feat_extract_norm"] == "layer",
    }
    write_json(folder / "preprocessor_config.json", _PREPROCESSING | extractor)
    assets.origin.write_card(folder)
