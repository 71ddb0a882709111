"""BERT's guesses for a token in the middle of a few sentences, for the report."""

from itertools import pairwise

import numpy as np

from seqloom.tasks.bert.corpus import MaskedText
from seqloom.tasks.bert.loaded import guess_masked
from seqloom.tasks.builder import Bundle
from seqloom.tasks.showcase import Picture, Showcase

_SAMPLES = 6
_SENTENCES_TRIED = 200
_SHOWN_TOKENS = 40


def show_guesses(bundle: Bundle, dataset: MaskedText) -> Showcase:
    tokenizer = dataset.tokenizer
    text = dataset.text
    longest = min(_SHOWN_TOKENS, bundle.settings.model.positions - 2)
    offsets = text.sentences[text.documents[0] : text.documents[-1] + 1]
    originals: list[str] = []
    inputs: list[list[int]] = []
    for start, end in pairwise(offsets[:_SENTENCES_TRIED]):
        ids = text.ids[start:end][:longest].tolist()
        middle = len(ids) // 2
        if len(inputs) < _SAMPLES and ids[middle] not in tokenizer.special_ids:
            originals.append(tokenizer.symbols[ids[middle]])
            inputs.append([*ids[:middle], tokenizer.mask_id, *ids[middle + 1 :]])

    guesses = [masks[0] for masks in guess_masked(bundle, inputs, top=5)]
    samples = []
    for ids, original, candidates in zip(inputs, originals, guesses, strict=True):
        listed = "  ".join(f"{token} {probability:.2f}" for token, probability in candidates)
        samples.append((tokenizer.decode(ids), original, listed))
    picture = Picture(
        "The five best guesses for each hidden token",
        values=np.array([[probability for _, probability in row] for row in guesses]),
        columns=list("12345"),
        rows=originals,
        cells=[[token for token, _ in row] for row in guesses],
    )
    return Showcase(("Input", "Hidden", "Guesses"), samples, picture if inputs else None)
