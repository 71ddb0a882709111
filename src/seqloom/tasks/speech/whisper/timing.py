"""The times of Whisper's words, from where its decoder attends as it reads them once more."""

import codecs
from collections.abc import Iterator, Sequence

import numpy as np

from seqloom.data.layout import Floats, Ids, RowMajor
from seqloom.formats.audio.transcripts import Word
from seqloom.formats.audio.words import WORD
from seqloom.kernels.devices import take
from seqloom.nn.transformer import CachedDecoder
from seqloom.search.ctc import align
from seqloom.tasks.speech.recognition.filterbanks import FRAMES_A_SECOND
from seqloom.tasks.speech.recognition.timing import Written, timed_words
from seqloom.tasks.speech.whisper.model import Whisper
from seqloom.tasks.speech.whisper.settings import STEP_FRAMES

_ATTENTION_IN_PAUSES = 0.01
_LEAD_STEPS = 5
"""A token begins about so long before its attention does, by the words of a CTC model."""
_STOPS = ".,:;!?\u2026\"'"


def reread(
    model: Whisper,
    decoder: CachedDecoder,
    prefixes: Ids,
    texts: Sequence[list[int]],
    heads: Sequence[tuple[int, int]],
) -> Iterator[tuple[Floats, Floats]]:
    """Yield, for each of the decoder's sounds, the attention with which each token of its text is
    predicted, as (tokens, steps), and the tokens' log-probabilities."""
    length = prefixes.shape[1]
    inputs = np.array(
        [x for pair in zip(prefixes, texts, strict=True) for x in (*pair[0], *pair[1])]
    )
    layout = RowMajor([length + len(ids) for ids in texts])
    states, attention = model.alignment(decoder, inputs, layout, heads)
    places = np.flatnonzero(layout.times >= length)
    losses = model.output.cross_entropy(take(states, places - 1), inputs[places]).per_row
    by_text = losses.cpu().split([*map(len, texts)])
    for own, loss in zip(attention.cpu().numpy(), by_text, strict=True):
        yield own[length - 1 :][: len(loss)], -loss.numpy()


def words_of(
    pieces: Sequence[bytes], attention: Floats, scores: Floats, first_frame: int
) -> list[Word]:
    """Give each piece of text its steps, in order, as if the attention were CTC's posteriors."""
    if not pieces:
        return []
    with_pauses = np.pad(attention, ((0, 1), (0, 0)), constant_values=_ATTENTION_IN_PAUSES)
    firsts, ends = align(np.log(with_pauses.T + 1e-9), range(len(pieces)), blank=len(pieces))
    firsts = np.maximum(firsts - _LEAD_STEPS, [0, *ends[:-1]])
    spellings = [*map(codecs.getincrementaldecoder("utf-8")("ignore").decode, pieces)]
    places = (  # a stop is predicted from the pause after its word
        (x[0], x.start(), x.start() + len(x[0].rstrip(_STOPS) or x[0]))
        for x in WORD.finditer("".join(spellings))
    )
    written = Written(spellings, firsts, ends, scores)
    return timed_words(
        written, places, first_frame / FRAMES_A_SECOND, STEP_FRAMES / FRAMES_A_SECOND
    )
