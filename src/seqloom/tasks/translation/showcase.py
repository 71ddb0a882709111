"""A few translations and a picture of the attention, for the report."""

from seqloom.tasks.builder import Bundle
from seqloom.tasks.inference import inference
from seqloom.tasks.showcase import Picture, Showcase
from seqloom.tasks.translation.corpus import Pairs, batch_of_pairs
from seqloom.tasks.translation.search import search

_SAMPLES = 6
_SHOWN_TOKENS = 40


def show_translations(bundle: Bundle, dataset: Pairs) -> Showcase:
    model = bundle.model
    tokenizer = bundle.assets
    settings = bundle.settings.decode
    all_sources = dataset.source_ids()

    def is_unsuitable(item: int) -> bool:
        return not 0 < len(all_sources[item]) <= _SHOWN_TOKENS

    items = sorted(range(len(all_sources)), key=is_unsuitable)[:_SAMPLES]
    sources = [all_sources[item][:_SHOWN_TOKENS] for item in items]
    with inference(model) as lanes:
        ranked = search(
            model,
            tokenizer,
            sources,
            settings,
            beam=settings.beam,
            batch_size=_SAMPLES,
            lanes=lanes,
        )
        targets = [hypotheses[0].ids for hypotheses in ranked]
        first_pair = batch_of_pairs(model.layout, sources[:1], targets[:1], tokenizer)
        attention = model.alignment(first_pair).cpu().numpy()

    def labels(ids: list[int]) -> list[str]:
        return [tokenizer.symbols[token] for token in (*ids, tokenizer.end_id)]

    samples = [
        (tokenizer.decode(source), tokenizer.decode(target), dataset.references[0][item])
        for item, source, target in zip(items, sources, targets, strict=True)
    ]
    picture = Picture("Attention to the source", attention, labels(sources[0]), labels(targets[0]))
    return Showcase(("Source", "Translation", "Reference"), samples, picture)
