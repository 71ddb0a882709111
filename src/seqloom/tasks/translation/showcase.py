"""A few translations and a picture of the attention, for the report."""

from seqloom.data.text import single_spaced
from seqloom.tasks.builder import Bundle
from seqloom.tasks.inference import inference
from seqloom.tasks.showcase import Picture, Showcase
from seqloom.tasks.translation.corpus import Pairs, batch_of_pairs
from seqloom.tasks.translation.search import Search

_SAMPLES = 6
_SHOWN_TOKENS = 40
_SHOWN_CHARACTERS = 300


def show_translations(bundle: Bundle, dataset: Pairs) -> Showcase:
    model = bundle.model
    tokenizer = bundle.assets
    settings = bundle.settings
    language, places = next(iter(dataset.places_by_language.items()))
    source_lengths = dataset.lengths(0)[:, 0] - 1

    def is_unsuitable(place: int) -> bool:
        return not 0 < source_lengths[place] <= _SHOWN_TOKENS

    shown = sorted(places, key=is_unsuitable)[:_SAMPLES]
    sources = [single_spaced(dataset.source_lines[x])[:_SHOWN_CHARACTERS] for x in shown]
    with inference(model) as lanes:
        search = Search(model, tokenizer, settings.decode, settings.data.source, _SAMPLES, lanes)
        translations = [best.text for (best,) in search.translate(sources, language)]
        passage = search.passages([tokenizer.finder.mask(sources[0])], language)[0]
        (hypotheses,) = search.hypotheses([passage])
        target = hypotheses[0].ids if hypotheses else []
        pair = batch_of_pairs(model.layout, [passage.ids], [target], tokenizer)
        attention = model.alignment(pair).cpu().numpy()

    def labels(ids: list[int]) -> list[str]:
        return [tokenizer.symbols[token] for token in (*ids, tokenizer.end_id)]

    references = [dataset.references[0][place] for place in shown]
    samples = list(zip(sources, translations, references, strict=True))
    picture = Picture("Attention to the source", attention, labels(passage.ids), labels(target))
    return Showcase(("Source", "Translation", "Reference"), samples, picture)
