"""A few transcripts and a picture of the posteriors, for the report."""

import numpy as np

from seqloom.tasks.builder import Bundle
from seqloom.tasks.inference import inference
from seqloom.tasks.showcase import Picture, Showcase
from seqloom.tasks.speech.ctc.dataset import Transcripts
from seqloom.tasks.speech.ctc.search import Search, hear
from seqloom.tasks.speech.features import evenly_spaced

_SHOWN_STEPS = 500
_SHOWN_SYMBOLS = 20


def show_transcripts(bundle: Bundle, dataset: Transcripts) -> Showcase:
    assets = bundle.assets
    items = evenly_spaced(dataset.items)
    clips = [dataset.corpus.clips[item] for item in items]
    recordings = [(None, [dataset.corpus.stored.features[item]]) for item in items]
    with inference(bundle.model) as lanes:
        heard = hear(bundle.model, assets, bundle.settings, recordings, lanes)
        results = [list(pieces) for _, pieces in heard]
    search = Search(assets, bundle.settings.decode)
    samples = [
        (clip.key, search.text(pieces), clip.text)
        for clip, pieces in zip(clips, results, strict=True)
    ]
    first_piece = results[0][0]
    likeliest = np.sort(np.argsort(-first_piece.max(0))[:_SHOWN_SYMBOLS])
    symbols = assets.tokenizer.symbols
    labels = ["blank" if token == assets.blank_id else symbols[token] for token in likeliest]
    posteriors = np.exp(first_piece[:_SHOWN_STEPS, likeliest]).T
    picture = Picture(f"Posteriors over time for {clips[0].key}", posteriors, "step", labels)
    return Showcase(("Utterance", "Heard", "Transcript"), samples, picture)
