"""A few utterances' aligned and likeliest pdfs, for the report."""

import numpy as np

from seqloom.data.arrays import Ids
from seqloom.tasks.builder import Bundle
from seqloom.tasks.showcase import Picture, Showcase
from seqloom.tasks.speech.acoustic.corpus import Frames
from seqloom.tasks.speech.acoustic.loaded import frame_log_posteriors
from seqloom.tasks.speech.features import evenly_spaced

_SHOWN_FRAMES = 500
_SHOWN_RUNS = 30


def show_alignments(bundle: Bundle, dataset: Frames) -> Showcase:
    corpus = dataset.corpus
    items = evenly_spaced(dataset.items)
    lengths = np.minimum(corpus.labels.lengths, _SHOWN_FRAMES)
    utterances = [corpus.stored.features[item][: lengths[item]] for item in items]
    results = frame_log_posteriors(bundle.model, bundle.settings, utterances)
    samples = []
    for item, result in zip(items, results, strict=True):
        aligned = corpus.labels[item][: lengths[item]]
        likeliest = result.argmax(1)
        accuracy = f"{(likeliest == aligned).mean():.0%}"
        samples.append((corpus.keys[item], _runs(aligned), _runs(likeliest), accuracy))
    title = f"Posteriors over time for {corpus.keys[items[0]]}"
    picture = Picture(title, np.exp(results[0]).T, "frame", "pdf")
    return Showcase(
        ("Utterance", "Aligned pdfs", "Likeliest pdfs", "Frames right"), samples, picture
    )


def _runs(labels: Ids) -> str:
    """Write each run of equal labels once."""
    firsts = labels[np.diff(labels, prepend=-1) != 0]
    return " ".join(map(str, firsts[:_SHOWN_RUNS]))
