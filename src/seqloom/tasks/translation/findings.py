"""What is worth a warning about parallel text: sides that have slipped, and targets that copy."""

from collections.abc import Iterator

import numpy as np

from seqloom.data.findings import Finding
from seqloom.tasks.translation.lexicon import Floats
from seqloom.tasks.translation.parallel_text import EncodedPairs

_SLIPS = (1, -1, 2, -2, 3, -3)
_FEWEST_PAIRS = 20
_DOUBT = 0.2
"""What each pair must add to the evidence of a slip, so that chance runs of it die away."""
_SAMPLE_PAIRS = 5000
_COPIED_SHARE = 0.1


def find_slip(encoded: EncodedPairs) -> Iterator[Finding]:
    """Report a stretch of pairs whose targets' lengths go with those of other lines' sources."""
    if len(encoded.source) < _FEWEST_PAIRS:
        return
    source, target = np.log(encoded.lengths.T.astype(np.float32) + 1)
    target -= np.median(target - source)

    def misfit(slip: int) -> Floats:
        return np.abs(np.roll(target, -slip) - source)

    in_place = misfit(0)
    strength, start, end, slip = max((*_best_stretch(in_place - misfit(x)), x) for x in _SLIPS)
    if strength < (np.log(len(source)) + 5) / (2 * _DOUBT):  # chance reaches about this
        return
    # In a corpus that is sorted by length, the neighbours on both sides fit well.
    gain, other_way = ((in_place - misfit(x))[start:end].sum() for x in (slip, -slip))
    if gain > 2 * other_way:
        lines = f"{abs(slip)} line{'s' * (abs(slip) > 1)} {'later' if slip > 0 else 'earlier'}"
        yield Finding(
            kind="misaligned",
            message=f"from about {encoded.text.index.name(start)}, and for about {end - start:,} "
            f"pairs, each source's translation seems to stand {lines}, to judge by their lengths. "
            "Look there for a line that one side lacks, or has broken in two",
        )


def _best_stretch(gain: Floats) -> tuple[float, int, int]:
    """Find the run of pairs with the most evidence of a gain. Return that, its start and end."""
    # In a sound corpus most gains are far below 0, which must not make the others seem small.
    scale = np.sqrt(np.mean(np.square(gain[gain > 0]))) if (gain > 0).any() else 1
    evidence = np.append(0, np.cumsum((gain / scale).clip(-2, 2) - _DOUBT, dtype=np.float64))
    end = int(np.argmax(evidence - np.minimum.accumulate(evidence)))
    start = int(np.argmin(evidence[: end + 1]))
    return evidence[end] - evidence[start], start, end


def find_copies(encoded: EncodedPairs) -> Iterator[Finding]:
    """Report a corpus in which many of the targets, to judge by a sample, are their sources."""
    worded = np.flatnonzero(encoded.target.lengths > 1)
    sample = worded[:: len(worded) // _SAMPLE_PAIRS + 1].tolist()
    prefix = int(bool(encoded.tokenizer.language_ids))
    copies = [
        x for x in sample if encoded.source[x][prefix:].tolist() == encoded.target[x].tolist()
    ]
    if len(copies) > _COPIED_SHARE * len(sample):
        yield Finding(
            kind="untranslated",
            message=f"in {len(copies) / len(sample):.0%} of the pairs of {encoded.text.name} the "
            f"target is a copy of the source, as in {encoded.text.index.name(copies[0])}. The "
            "model will learn to copy. Remove those that were never translated",
        )
