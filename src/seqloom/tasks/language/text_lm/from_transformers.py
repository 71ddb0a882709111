"""Opening a causal language model that Hugging Face's transformers has stored."""

from dataclasses import replace

from seqloom.errors import InputError, first_few
from seqloom.pretrained.published import Published
from seqloom.runs.weights import Weights, weights_of
from seqloom.settings.changes import resolve_for_inference
from seqloom.settings.schema import Overrides
from seqloom.tasks.builder import Bundle
from seqloom.tasks.language.settings import TextSettings
from seqloom.tasks.language.text_lm.builder import TextLMBuilder
from seqloom.tasks.language.text_lm.published.architecture import Architecture
from seqloom.tasks.language.text_lm.published.names import as_stock, joined, stock_names
from seqloom.tasks.language.text_lm.published.tokenizer import FILES, PublishedTokenizer
from seqloom.tasks.language.text_lm.published.tuning import CONTEXT


def open_pretrained(published: Published, overrides: Overrides) -> Bundle:
    architecture = Architecture.of(published.config, published.name)
    heads = [x for x in published.config.get("architectures") or () if "For" in str(x)]
    if heads and not any("ForCausalLM" in str(x) for x in heads):
        raise InputError(f"{published.name} is a {str(heads[0])[:60]}; choose a language model")
    recipe = {
        f"model.{key}": getattr(architecture, key) for key in ("layers", "width", "heads", "ffn")
    }
    recipe |= {"model.context": min(CONTEXT, architecture.positions), "model.dropout": 0}
    settings = resolve_for_inference(TextSettings, {"task": "text-lm"} | recipe, overrides)
    published.require_room(architecture.shape.body + architecture.shape.words, bytes_each=4)
    published.fetch(FILES)
    builder = TextLMBuilder(settings)
    bundle = builder.build(PublishedTokenizer.of(published))
    weights = _as_ours(published, weights_of(bundle.model), architecture)
    builder.restore(bundle.model, weights, published.name)
    return replace(bundle, folder=published.folder)


def _as_ours(published: Published, live: Weights, architecture: Architecture) -> Weights:
    """A model that was stored without its head has no prefix to its names."""
    readers = published.readers()
    prefix = "transformer." if architecture.is_gpt2 else "model."
    readers |= {prefix + name: read for name, read in readers.items()}
    (words,) = stock_names("embedding.weight", architecture)
    if architecture.is_tied and "lm_head.weight" in readers:
        readers.setdefault(words, readers["lm_head.weight"])
    ours = {}
    for name, weight in live.items():
        wanted = as_stock({name: weight.to("meta")}, architecture)
        parts = {key: readers[key]() for key in wanted if key in readers}
        if wrong := [x for x in wanted if x not in parts or parts[x].shape != wanted[x].shape]:
            raise InputError(
                f"{published.name}: missing, or not of the shape that its configuration gives: "
                f"{first_few(wrong)}"
            )
        ours[name] = joined(parts, architecture)
    return ours
