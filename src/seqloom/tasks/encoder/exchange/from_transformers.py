"""Opening an encoder that Hugging Face's transformers has stored, with its own head."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from seqloom.errors import InputError, log
from seqloom.files import read_optional_object
from seqloom.pretrained.hub import is_known_to_lack
from seqloom.pretrained.published import Published
from seqloom.pretrained.stock import blaming, complete_config, stock_tokenizer
from seqloom.pretrained.tuning import Shape
from seqloom.recipes import find_recipe
from seqloom.runs.weights import Weights, assign, weights_of
from seqloom.settings.changes import resolve_for_inference
from seqloom.settings.resolve import resolve
from seqloom.settings.schema import Flat
from seqloom.settings.toml import read_toml
from seqloom.tasks import find_builder
from seqloom.tasks.builder import Bundle
from seqloom.tasks.encoder.assets import Imported
from seqloom.tasks.encoder.exchange.to_transformers import FIXED, PROBLEM_TYPES, SHAPE, hub_names
from seqloom.tasks.encoder.labels.builder import VALUE
from seqloom.tasks.encoder.labels.examples import LABEL_LIMIT, LabelAssets, Outputs
from seqloom.tasks.encoder.pooling import MODULES, OPTIONAL_FILES, POOLING_FILES
from seqloom.tasks.encoder.pretraining.documents import BertAssets
from seqloom.tasks.encoder.stock import first_position
from seqloom.tasks.encoder.vectors.corpus import EmbedAssets
from seqloom.tasks.encoder.wordpiece import WordPieces

_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
    "added_tokens.json",
    *POOLING_FILES,
]
_STOCK_FILES = ["special_tokens_map.json", "vocab.json", "merges.txt", "sentencepiece.bpe.model"]
_STOCK_TOKENIZERS = [
    f"{family}Tokenizer{speed}"
    for family in ("Bert", "DistilBert", "Electra", "MobileBert")
    for speed in ("", "Fast")
]
_DISTILBERT_SHAPE = {
    "model.layers": "n_layers",
    "model.width": "dim",
    "model.heads": "n_heads",
    "model.ffn": "hidden_dim",
}
_FIXED_IN_ALL = {"is_decoder": False, "position_embedding_type": "absolute"}
_OLD_NAMES = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "predictions.decoder.bias": "predictions.bias",  # they are one tensor
}
_TASKS = {"ForSequenceClassification": "classify", "ForTokenClassification": "tag"}
_PRETRAINING_HEADS = ("masked_lm.", "next_sentence.")


class _UnusableHead(Exception):
    """The encoder may still serve as a start, or for vectors."""


def open_pretrained(published: Published, overrides: Mapping[str, Any] | None) -> Bundle:
    try:
        return _open(published, overrides)
    except _UnusableHead as reason:
        log.warning("%s is opened without its head, since %s", published.name, reason)
        published.config["architectures"] = []
        return _open(published, overrides)


def _open(published: Published, overrides: Mapping[str, Any] | None) -> Bundle:
    name = published.name
    is_bert = published.architecture == "bert"
    published.require_values(FIXED if is_bert else _FIXED_IN_ALL)
    with blaming(f"the configuration of {name}"):
        config = None if is_bert else complete_config(published.config)
    recipe = _recipe_of(published.config, config)
    kind = find_builder(recipe["task"])
    shape: Any = resolve(kind.settings_class, recipe).model
    tokens = published.config.get("vocab_size")
    size = Shape(shape.layers, shape.width, shape.ffn, tokens if isinstance(tokens, int) else 0)
    published.require_room(size.body + size.words)

    published.fetch(_FILES if is_bert else _FILES + _STOCK_FILES)
    folder = published.folder
    options = read_optional_object(folder / "tokenizer_config.json")
    recipe["vocab.lower_case"] = options.get("do_lower_case", is_bert)
    settings: Any = resolve_for_inference(kind.settings_class, recipe, overrides)
    if is_bert:
        file = _tokenizer_file(folder, options, name)
        tokenizer = WordPieces.read(file, settings.vocab.lower_case)
    else:
        tokenizer = _stock_tokenizer(published)
    imported = Imported(name, folder, [], "" if published.is_local else _unfetched(name, folder))
    known: dict[str, Any] = {"origin": published.origin(config), "imported": imported}
    if recipe["task"] in _TASKS.values():
        assets: Any = LabelAssets(tokenizer, _outputs_of(published, recipe["task"]), **known)
    else:
        assets = (BertAssets if is_bert else EmbedAssets)(tokenizer, **known)
    bundle = kind(settings).build(assets)
    imported.untrained += _take_weights(bundle.model, published.weights(_OLD_NAMES), name)
    return replace(bundle, folder=folder)


def _recipe_of(given: dict[str, Any], stock: dict[str, Any] | None) -> Flat:
    """Choose the task by the model's head, and write its shape as settings."""
    classes = str(given.get("architectures"))
    task = next((x for end, x in _TASKS.items() if end in classes), "embed" if stock else "bert")
    config = stock or given
    recipe = read_toml(find_recipe("bert-base"))
    if task != "bert":
        shape = {key: value for key, value in recipe.items() if key in SHAPE}
        recipe = {"task": task, **shape, "vocab.keep_marks": False, "model.local_start": False}
    for keys in SHAPE, _DISTILBERT_SHAPE if stock else {}:
        recipe |= {key: config[hub_key] for key, hub_key in keys.items() if hub_key in config}
    positions = recipe.setdefault("model.positions", 512)
    if isinstance(positions, int):  # or else it is refused as a setting
        recipe["model.positions"] = positions = positions - (first_position(stock) if stock else 0)
        recipe["data.max_length"] = min(recipe.get("data.max_length", 512), positions)
    if task == "classify" and "thresholds" in given:
        recipe["decode.thresholds"] = given["thresholds"]
    return recipe


def _outputs_of(published: Published, task: str) -> Outputs:
    config = published.config
    try:
        count = min(config.get("num_labels", 2), LABEL_LIMIT)
        names = config.get("id2label") or {str(x): f"LABEL_{x}" for x in range(count)}
        labels = [str(names[str(number)]) for number in range(len(names))]
    except (KeyError, TypeError) as error:
        raise _UnusableHead("id2label does not number its labels from 0") from error
    if task == "tag":
        return Outputs(labels, "", False)
    problem = config.get("problem_type")
    if problem == PROBLEM_TYPES["several"]:
        return Outputs(labels, "", None, "several")
    if problem == PROBLEM_TYPES["number"] and len(labels) > 1:
        raise _UnusableHead("that predicts several numbers")
    return Outputs(labels, "", None) if len(labels) > 1 else Outputs([VALUE], "", None, "number")


def _stock_tokenizer(published: Published) -> WordPieces:
    backend = stock_tokenizer(published.folder, published.name)
    tokenizer = WordPieces(backend, published.name, is_stock=True)
    if tokenizer.is_ordinary.sum() < 2:  # the library makes up an empty one
        raise InputError(f"{published.name} has no tokenizer.json, and no other vocabulary")
    return tokenizer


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


def _take_weights(model: Any, stored: Weights, origin: str) -> list[str]:
    """Assign the stored weights, and return the names of the pre-training ones that are missing."""
    live = weights_of(model)
    converted = {}
    for name, weight in live.items():
        # An encoder that was stored without a head has no prefix.
        keys = [x if x in stored else x.partition(".")[2] for x in hub_names(model, name)]
        if parts := [stored[key] for key in keys if key in stored]:
            joined = parts[0] if len(parts) == 1 else torch.cat(parts)
            has_spare_rows = name in (f"{model.words}.weight", "masked_lm.output.bias")
            converted[name] = joined[: len(weight)] if has_spare_rows else joined
    if any(x.startswith("head.") and x not in converted for x in live):
        raise _UnusableHead("some of the weights of that are missing")
    untrained = [x for x in live if x.startswith(_PRETRAINING_HEADS) and x not in converted]
    assign({name: x for name, x in live.items() if name not in untrained}, converted, origin)
    return untrained
