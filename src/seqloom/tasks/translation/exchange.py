"""Opening a translation model that Hugging Face's transformers has stored."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from seqloom.files import read_optional_object
from seqloom.pretrained.published import BART_NAMES, Published, renamed
from seqloom.runs.weights import Weights, assign, weights_of
from seqloom.settings.changes import resolve_for_inference
from seqloom.settings.schema import Overrides
from seqloom.tasks.builder import Bundle
from seqloom.tasks.translation.builder import TransformerBuilder
from seqloom.tasks.translation.published import vocabulary
from seqloom.tasks.translation.published.architecture import Architecture, read_architecture
from seqloom.tasks.translation.published.tokenizer import Heritage, PublishedTokenizer
from seqloom.tasks.translation.published.tuning import shape_of, with_new_rows
from seqloom.tasks.translation.settings import TransformerSettings
from seqloom.tasks.translation.text.span_rules import current_span_rules
from seqloom.tasks.translation.text.statistics import CorpusStatistics

_WORDS = "source_embedding.tokens.weight"
_T5 = {
    _WORDS: "shared.weight",
    r"^output": "lm_head",
    r"\d+\.(self_)?attention\.by_bucket": "0.attention.relative_attention_bias.weight",
    r"coder\.norm": "coder.final_layer_norm",
    r"coder\.layers": "coder.block",
    r"\.(self_)?attention\.": ".layer.0.SelfAttention.",
    r"cross_attention": "layer.1.EncDecAttention",
    r"^(encoder.*)feed_forward": r"\1layer.1.DenseReluDense",
    r"feed_forward": "layer.2.DenseReluDense",
    r"\w+\.norm": "layer_norm",
    r"qkv": "{q,k,v}",
    r"query": "q",
    r"key_value": "{k,v}",
    r"Attention\.out": "Attention.o",
    r"\.inner": ".wi",
    r"\.out": ".wo",
}
_GATED = {r"\.wi": ".wi_{0,1}"}
_OTHERS = {_WORDS: "shared.weight", r"^output\.bias": "final_logits_bias", **BART_NAMES}
_COPIES_OF_WORDS = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"
_UNLEARNED = {"vocab.bytes": False, "train.guided_alignment": 0, "train.subword_dropout": 0}


def open_pretrained(published: Published, overrides: Overrides) -> Bundle:
    architecture, shape = read_architecture(published)
    recipe = {"task": "transformer", "model.positions": "published", "decode.alpha": 1.0}
    settings = resolve_for_inference(TransformerSettings, recipe | shape | _UNLEARNED, overrides)
    size = shape_of(settings.model, architecture)
    published.require_room(size.body + size.words)
    published.fetch(vocabulary.FILES)

    statistics = _statistics_of(published)
    if architecture.family == "marian" and statistics.target_language:
        architecture = replace(architecture, targets=(statistics.target_language,))
    vocabularies = vocabulary.read_vocabularies(published, architecture.tokens)
    if any(symbol.startswith(">>") for symbol in vocabularies[0].controls):  # one for each target
        architecture = replace(architecture, targets=())
        statistics = replace(statistics, target_language="")
    heritage = Heritage(published.origin(None), architecture, *vocabularies)
    assets = PublishedTokenizer(heritage, current_span_rules(), statistics, settings.data)
    bundle = TransformerBuilder(settings).build(assets)
    live = weights_of(bundle.model)
    ours = _as_ours(published.weights({"model.": ""}), live, architecture, settings.model.width)
    assign(live, with_new_rows(ours, live, assets, architecture.tokens), published.name)
    return replace(bundle, folder=published.folder)


def _statistics_of(published: Published) -> CorpusStatistics:
    """Marian states its languages, and T5 knows tasks from English alone."""
    source, target = "en" if published.architecture == "t5" else "", ""
    if published.architecture == "marian":
        stated = read_optional_object(published.folder / "tokenizer_config.json")
        source, target = (str(stated.get(key) or "") for key in ("source_lang", "target_lang"))
    return CorpusStatistics(
        keeps_digits=True, folds_capitals=True, source_language=source, target_language=target
    )


def _as_ours(
    stored: Weights, names: Iterable[str], architecture: Architecture, width: int
) -> Weights:
    """Make those of our weights that the stored ones have the parts for."""
    for copy in _COPIES_OF_WORDS:  # a file has only one of the tensors that are tied
        if copy in stored:
            stored.setdefault("shared.weight", stored[copy])
    if "shared.weight" in stored:
        stored.setdefault("lm_head.weight", stored["shared.weight"])
    stored["final_logits_bias"] = stored.get(
        "final_logits_bias", torch.zeros(architecture.tokens)
    ).flatten()
    renames = _OTHERS
    if architecture.family == "t5":
        renames = _T5 | _GATED if architecture.is_gated else _T5
        # T5 scales neither its scores nor its embeddings, but does scale a tied output layer.
        for name, weight in stored.items():
            if name.endswith(".q.weight"):
                stored[name] = weight.float() * architecture.head_size**0.5
            elif name == "shared.weight":
                stored[name] = weight.float() / width**0.5
    ours = {}
    for name in names:
        parts = [stored[key] for key in renamed(name, renames) if key in stored]
        if len({part.shape for part in parts}) == 1:
            ours[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
    return ours
