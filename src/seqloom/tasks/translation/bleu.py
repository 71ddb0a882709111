"""BLEU and chrF, by sacreBLEU."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from sacrebleu.metrics import BLEU, CHRF

from seqloom.errors import InputError

_TOKENISERS = {"13a": "13a", "intl": "intl", "tweaked": "none", "plain": "none"}


@dataclass(frozen=True)
class Bleu:
    """A corpus's BLEU with its parts. chrF is worked out only if it is asked for."""

    score: float
    """From 0 to 100, like `precisions` and `chrf`."""
    precisions: list[float]
    brevity_penalty: float
    hypothesis_length: int
    reference_length: int
    signature: str
    _texts: tuple[list[str], list[list[str]], bool] = field(repr=False)

    @cached_property
    def chrf(self) -> float:
        hypotheses, references, lower_case = self._texts
        return CHRF(lowercase=lower_case).corpus_score(hypotheses, references).score


def bleu(
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    mode: str = "13a",
    lower_case: bool = False,
) -> Bleu:
    """Take corpus BLEU, unsmoothed. `references[r][i]` is reference set r's sentence i.

    `13a` and `intl` tokenise raw text. `plain` takes text as already tokenised, and `tweaked` also
    joins `@@` pieces and splits hyphenated compounds, as older WMT English-German papers did.
    """
    if mode not in _TOKENISERS:
        raise InputError(f"the BLEU mode must be one of {', '.join(_TOKENISERS)}, not {mode!r}")
    if not references or any(isinstance(lines, str) for lines in (hypotheses, *references)):
        raise InputError(
            "give a list of hypotheses, and a list with one or more lists of references"
        )
    for index, lines in enumerate(references):
        if len(lines) != len(hypotheses) or not lines:
            raise InputError(
                f"there are {len(hypotheses)} hypotheses, "
                f"and {len(lines)} references in set {index}"
            )
    prepare = _tweaked if mode == "tweaked" else str
    prepared_references = [list(map(prepare, lines)) for lines in references]
    metric = BLEU(lower_case, force=True, tokenize=_TOKENISERS[mode], smooth_method="none")
    result = metric.corpus_score(list(map(prepare, hypotheses)), prepared_references)
    signature = str(metric.get_signature()) + ("|mode:tweaked" if mode == "tweaked" else "")
    texts = list(hypotheses), [list(lines) for lines in references], lower_case
    return Bleu(
        result.score, result.precisions, result.bp, result.sys_len, result.ref_len, signature, texts
    )


def _tweaked(line: str) -> str:
    """Join pieces and split compounds as GluonNLP did, so that scores compare.

    A word left open at the end is lost, and of two hyphens one character apart only the first
    splits.
    """
    words = (" ".join(line.split()) + " ").replace("@@ ", "").split(" ")[:-1]
    return re.sub(r"(\S)-(\S)", r"\1 ##AT##-##AT## \2", " ".join(words))
