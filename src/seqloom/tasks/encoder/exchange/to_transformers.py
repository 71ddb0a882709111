"""The names that Hugging Face's transformers has for an encoder, and exporting to it."""

from pathlib import Path
from typing import Any

from seqloom.files import write_json
from seqloom.formats.tables.labels import LabelKind
from seqloom.pretrained.published import renamed
from seqloom.runs.weights import Weights, weights_of, write_weights
from seqloom.tasks.builder import Bundle
from seqloom.tasks.encoder.labels.examples import LabelAssets
from seqloom.tasks.encoder.labels.model import StockLabeller
from seqloom.tasks.encoder.pooling import copy_pooling
from seqloom.tasks.encoder.pretraining.documents import BertAssets
from seqloom.tasks.encoder.stock import ARCHITECTURES, StockEncoder
from seqloom.tasks.encoder.vectors.corpus import EmbedAssets

SHAPE = {
    "model.layers": "num_hidden_layers",
    "model.width": "hidden_size",
    "model.heads": "num_attention_heads",
    "model.ffn": "intermediate_size",
    "model.positions": "max_position_embeddings",
    "model.epsilon": "layer_norm_eps",
    "model.dropout": "hidden_dropout_prob",
}
"""Our settings, each with its key in `config.json`."""

FIXED = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "type_vocab_size": 2,
    "tie_word_embeddings": True,
    "is_decoder": False,
}
"""The keys of `config.json` for which our model has only one value."""

PROBLEM_TYPES: dict[LabelKind, str] = {
    "class": "single_label_classification",
    "several": "multi_label_classification",
    "number": "regression",
}

_RENAMES = {
    r"^embeddings\.words": "bert.embeddings.word_embeddings",
    r"^embeddings\.segments": "bert.embeddings.token_type_embeddings",
    r"^embeddings\.positions": "bert.embeddings.position_embeddings",
    r"^embeddings\.norm": "bert.embeddings.LayerNorm",
    r"^encoder": "bert.encoder.layer",
    r"attention\.qkv": "attention.self.{query,key,value}",
    r"attention\.out\.": "attention.output.dense.",
    r"attention\.norm": "attention.output.LayerNorm",
    r"feed_forward\.inner": "intermediate.dense",
    r"feed_forward\.out": "output.dense",
    r"feed_forward\.norm": "output.LayerNorm",
    r"^masked_lm\.transform": "cls.predictions.transform.dense",
    r"^masked_lm\.norm": "cls.predictions.transform.LayerNorm",
    r"^masked_lm\.output": "cls.predictions",
    r"^next_sentence\.pooler": "bert.pooler.dense",
    r"^next_sentence\.output": "cls.seq_relationship",
    r"^head\.pooler": "bert.pooler.dense",
    r"^head\.output": "classifier",
}


def hub_names(model: Any, name: str) -> list[str]:
    """Name the tensors of transformers that, one under the other, make one of our weights."""
    renames = _RENAMES
    if isinstance(model, StockEncoder):
        renames = {r"^body": model.prefix, r"^head\.stock\.": ""}
        if isinstance(model, StockLabeller):
            renames[r"^head\.output"] = model.head.stock_output
    return renamed(name, renames)


def write(bundle: Bundle, folder: Path) -> None:
    """A published model keeps its way of pooling, and gains no head that it lacked."""
    assets, settings = bundle.assets, bundle.settings
    imported = assets.imported
    weights = weights_of(bundle.model)
    longest = getattr(settings, "longest", settings.model.positions)
    kind, of_head = "Model", dict[str, Any]()
    if isinstance(assets, LabelAssets):
        kind = f"For{'Sequence' if bundle.model.head.pools else 'Token'}Classification"
        plain = bundle.model.head.plain_output(settings.decode.temperature or 1)
        weights["head.output.weight"], weights["head.output.bias"] = plain
        of_head = _of_labels(bundle)
    elif isinstance(assets, BertAssets):
        untrained = imported.untrained if imported else []
        weights = {name: x for name, x in weights.items() if name not in untrained}
        if not imported or imported.fills_masks:
            kind = "ForMaskedLM" if untrained else "ForPreTraining"
    if imported:
        longest = min(longest, copy_pooling(imported.pooling_folder(), folder) or longest)
    elif isinstance(assets, EmbedAssets):
        assets.pooling().write(folder, settings.model.width, longest)
        longest = assets.pooling().longest(longest)

    tensors: Weights = {}
    for name, weight in weights.items():
        parts = hub_names(bundle.model, name)
        tensors.update(zip(parts, weight.chunk(len(parts)), strict=True))
    write_weights(folder / "model.safetensors", tensors)

    config = assets.config or _config_of_bert(bundle)
    family = ARCHITECTURES[config["model_type"]].name if assets.config else "Bert"
    of_head |= {"architectures": [family + kind], "vocab_size": len(assets.tokenizer)}
    write_json(folder / "config.json", config | of_head)

    options: dict[str, Any] = {"model_max_length": longest}
    if not assets.config:
        options["do_lower_case"] = settings.vocab.lower_case
        options |= {"strip_accents": False} if settings.vocab.keep_marks else {}
    assets.tokenizer.export(folder, options, for_words=kind == "ForTokenClassification")
    if assets.origin:
        assets.origin.write_card(folder)


def _of_labels(bundle: Bundle) -> dict[str, Any]:
    outputs = bundle.assets.outputs
    config = {
        "problem_type": PROBLEM_TYPES[outputs.kind],
        "id2label": dict(enumerate(outputs.labels)),
        "label2id": {label: number for number, label in enumerate(outputs.labels)},
    }
    thresholds = getattr(bundle.settings.decode, "thresholds", None)
    return config | ({"thresholds": thresholds} if thresholds else {})


def _config_of_bert(bundle: Bundle) -> dict[str, Any]:
    flat, tokenizer = bundle.settings.flat(), bundle.assets.tokenizer
    return {
        **FIXED,
        **{hub_key: flat[key] for key, hub_key in SHAPE.items()},
        "pad_token_id": tokenizer.backend.token_to_id(tokenizer.markers.get("pad_token", "[PAD]")),
        "attention_probs_dropout_prob": bundle.settings.model.attention_dropout_rate,
    }
