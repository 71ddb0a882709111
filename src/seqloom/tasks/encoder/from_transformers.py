"""Opening a BERT that Hugging Face's transformers has stored."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from seqloom.errors import InputError, refuse
from seqloom.files import read_json_object, read_optional_object
from seqloom.recipes import find_recipe
from seqloom.runs.weights import Weights, assign, read_weights, weights_of
from seqloom.settings.changes import resolve_for_inference
from seqloom.settings.schema import Flat
from seqloom.settings.toml import read_toml
from seqloom.tasks.builder import Bundle
from seqloom.tasks.encoder.hub import download, is_known_to_lack
from seqloom.tasks.encoder.pooling import MODULES, OPTIONAL_FILES, POOLING_FILES
from seqloom.tasks.encoder.pretraining.builder import BertBuilder
from seqloom.tasks.encoder.pretraining.documents import BertAssets, Imported
from seqloom.tasks.encoder.settings import BertSettings
from seqloom.tasks.encoder.to_transformers import FIXED, SHAPE, hub_names
from seqloom.tasks.encoder.wordpiece import WordPieces

_FILES = [
    "config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
    "added_tokens.json",
    *POOLING_FILES,
]
_STOCK_TOKENIZERS = [
    f"{family}Tokenizer{speed}"
    for family in ("Bert", "DistilBert", "Electra", "MobileBert")
    for speed in ("", "Fast")
]
_HEADS = ("masked_lm.", "next_sentence.")
_PADDED = ("embeddings.words.weight", "masked_lm.output.bias")
"""The weights that may have more rows than the vocabulary has entries."""


def open_pretrained(name: str, overrides: Mapping[str, Any] | None) -> Bundle:
    """Open the model in a folder, or else download the one of that name if it is a BERT."""
    is_local = Path(name).is_dir()
    folder = Path(name) if is_local else download(name, ["config.json"])
    config = read_json_object(folder / "config.json")
    refuse(
        f"{name}: {key} is {config[key]!r}, and only {value!r} is supported"
        for key, value in FIXED.items()
        if config.get(key, value) != value
    )
    if not is_local:
        folder = download(name, _FILES)
    if not (folder / "model.safetensors").is_file():
        raise InputError(f"{name} has no model.safetensors; pickled weights are never opened")
    options = read_optional_object(folder / "tokenizer_config.json")
    settings = resolve_for_inference(BertSettings, _recipe_of(config, options), overrides)
    tokenizer = WordPieces.read(_tokenizer_file(folder, options, name), settings.vocab.lower_case)
    bundle = BertBuilder(settings).build(BertAssets(tokenizer))
    stored = read_weights(folder / "model.safetensors")
    untrained = _take_weights(weights_of(bundle.model), stored, name)
    imported = Imported(name, folder, untrained, "" if is_local else _unfetched(name, folder))
    return replace(bundle, assets=BertAssets(tokenizer, imported=imported), folder=folder)


def _unfetched(name: str, folder: Path) -> str:
    """Another program may have cached the model without the files of sentence-transformers."""
    wanted = OPTIONAL_FILES if (folder / MODULES).is_file() else [MODULES]
    absent = (file for file in wanted if not (folder / file).is_file())
    return next((file for file in absent if not is_known_to_lack(name, file)), "")


def _tokenizer_file(folder: Path, options: dict[str, Any], name: str) -> Path:
    """A `vocab.txt` says nothing of how words are cut, so it serves only the stock tokenizer."""
    if (whole := folder / "tokenizer.json").is_file():
        return whole
    kind = options.get("tokenizer_class") or "BertTokenizer"
    if kind not in _STOCK_TOKENIZERS:
        raise InputError(f"{name} cuts its text with {kind}, and only BertTokenizer is supported")
    return folder / "vocab.txt"


def _take_weights(live: Weights, stored: Weights, origin: str) -> list[str]:
    """Assign the stored weights, and return the names of those of the heads that are missing."""
    stored = {_modern_name(name): tensor for name, tensor in stored.items()}
    converted = {}
    for name, weight in live.items():
        if all(part in stored for part in hub_names(name)):
            joined = torch.cat([stored[part] for part in hub_names(name)])
            converted[name] = joined[: len(weight)] if name in _PADDED else joined
    untrained = [name for name in live if name.startswith(_HEADS) and name not in converted]
    assign(
        {name: weight for name, weight in live.items() if name not in untrained}, converted, origin
    )
    return untrained


def _modern_name(name: str) -> str:
    """Bring up to date a name from an old checkpoint, or from one of the encoder alone."""
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    name = name.replace("LayerNorm.beta", "LayerNorm.bias")
    name = name.replace("predictions.decoder.bias", "predictions.bias")  # they are one tensor
    return name if name.startswith(("bert.", "cls.")) else f"bert.{name}"


def _recipe_of(config: dict[str, Any], tokenizer_options: dict[str, Any]) -> Flat:
    recipe = read_toml(find_recipe("bert-base"))
    recipe |= {key: config[hub_key] for key, hub_key in SHAPE.items() if hub_key in config}
    return recipe | {
        "data.max_length": min(recipe["data.max_length"], recipe.get("model.positions", 512)),
        "vocab.lower_case": tokenizer_options.get("do_lower_case", True),
    }
