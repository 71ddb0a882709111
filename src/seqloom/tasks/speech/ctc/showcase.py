"""A few transcripts and a picture of the posteriors, for the report."""

import numpy as np

from seqloom.tasks.builder import Bundle
from seqloom.tasks.inference import inference
from seqloom.tasks.showcase import Picture, Showcase
from seqloom.tasks.speech.ctc.corpus import Transcripts, stack_frames
from seqloom.tasks.speech.ctc.search import greedy_text
from seqloom.tasks.speech.features import evenly_spaced
from seqloom.tasks.speech.model import log_posteriors

_SHOWN_STEPS = 500
_SHOWN_SYMBOLS = 20


def show_transcripts(bundle: Bundle, dataset: Transcripts) -> Showcase:
    assets = bundle.assets
    items = evenly_spaced(dataset.items)
    clips = [dataset.corpus.clips[item] for item in items]
    inputs = [stack_frames(dataset.corpus.stored.features[item], dataset.stack) for item in items]
    with inference(bundle.model) as lanes:
        results = log_posteriors(bundle.model, inputs, len(items), lanes)
    samples = [
        (clip.key, greedy_text(result, assets), clip.text)
        for clip, result in zip(clips, results, strict=True)
    ]
    likeliest = np.sort(np.argsort(-results[0].max(0))[:_SHOWN_SYMBOLS])
    symbols = assets.tokenizer.symbols
    labels = ["blank" if token == assets.blank_id else symbols[token] for token in likeliest]
    posteriors = np.exp(results[0][:_SHOWN_STEPS, likeliest]).T
    picture = Picture(f"Posteriors over time for {clips[0].key}", posteriors, "step", labels)
    return Showcase(("Utterance", "Heard", "Transcript"), samples, picture)
