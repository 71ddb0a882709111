"""From features to text, by the best symbol at each step."""

from collections.abc import Iterable

import numpy as np

from seqloom.parallel.lanes import Lanes
from seqloom.tasks.speech.ctc.assets import CTCAssets
from seqloom.tasks.speech.ctc.corpus import stack_frames
from seqloom.tasks.speech.features import Features, group_by_frames
from seqloom.tasks.speech.model import SpeechModel, log_posteriors


def transcribe(
    model: SpeechModel,
    assets: CTCAssets,
    utterances: Iterable[Features],
    *,
    stack: int,
    batch_size: int,
    lanes: Lanes,
) -> list[str]:
    """Return each utterance's text. Only a group of them is in memory at a time."""
    texts = []
    for group in group_by_frames(enumerate(utterances)):
        inputs = [stack_frames(frames, stack) for _, frames in group]
        for result in log_posteriors(model, inputs, batch_size, lanes):
            texts.append(greedy_text(result, assets))
    return texts


def greedy_text(log_probabilities: Features, assets: CTCAssets) -> str:
    """Spell the best path through (steps, symbols), without its repeats and blanks."""
    path = log_probabilities.argmax(1)
    is_new = np.diff(path, prepend=assets.blank_id) != 0
    ids = path[is_new & (path != assets.blank_id)]
    return " ".join(assets.tokenizer.decode(ids.tolist()).split())
