"""BLEU and chrF, by sacreBLEU."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import regex
from sacrebleu.metrics import BLEU, CHRF

from seqloom.errors import InputError
from seqloom.formats.text import UNSPACED
from seqloom.tasks.translation.corpus.pairs import Pairs
from seqloom.tasks.translation.settings import BeamSettings
from seqloom.training.task import Metrics

_TOKENISERS = {name: name for name in ("13a", "intl", "zh", "char")}
_TOKENISERS |= {"tweaked": "none", "plain": "none"}
_SPACED_WORD = regex.compile(rf"[^\P{{L}}{UNSPACED}]+")
_UNSPACED = regex.compile(f"[{UNSPACED}]")
_HAN = regex.compile(r"\p{Han}")
_HAN_SHARE = 0.9  # of the unspaced characters, in Chinese. In Japanese most are kana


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
    _texts: tuple[list[str], list[list[Any]], bool] = field(repr=False)

    @cached_property
    def chrf(self) -> float:
        hypotheses, references, lower_case = self._texts
        return CHRF(lowercase=lower_case).corpus_score(hypotheses, references).score


def bleu(
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    mode: str = "auto",
    lower_case: bool = False,
) -> Bleu:
    """Take corpus BLEU, unsmoothed. `references[r][i]` is reference set r's sentence i.

    `13a`, `intl`, `zh` and `char` tokenise raw text, and `auto` chooses by the references' script.
    `plain` takes text as already tokenised, and `tweaked` also joins `@@` pieces and splits
    hyphenated compounds, as older WMT English-German papers did.

    A blank reference is a missing one.
    """
    if mode not in (modes := ["auto", *_TOKENISERS]):
        raise InputError(f"the BLEU mode must be one of {', '.join(modes)}, not {mode!r}")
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
    mode = _mode_for(references) if mode == "auto" else mode
    prepare = _tweaked if mode == "tweaked" else str
    present = _without_blanks(references)
    prepared_references: Any = [[line and prepare(line) for line in lines] for lines in present]
    metric = BLEU(lower_case, force=True, tokenize=_TOKENISERS[mode], smooth_method="none")
    result = metric.corpus_score(list(map(prepare, hypotheses)), prepared_references)
    signature = str(metric.get_signature()) + ("|mode:tweaked" if mode == "tweaked" else "")
    texts = list(hypotheses), present, lower_case
    return Bleu(
        result.score, result.precisions, result.bp, result.sys_len, result.ref_len, signature, texts
    )


def _mode_for(references: Sequence[Sequence[str]]) -> str:
    """Weigh words against unspaced characters, since technical Chinese has many Latin letters."""
    text = "\n".join(line for lines in references for line in lines)
    unspaced = len(_UNSPACED.findall(text))
    if not unspaced or unspaced <= len(_SPACED_WORD.findall(text)):
        return "13a"
    return "zh" if len(_HAN.findall(text)) >= _HAN_SHARE * unspaced else "char"


def _without_blanks(references: Sequence[Sequence[str]]) -> list[list[str | None]]:
    """Mark blank references as missing. A sentence that has no other keeps one."""
    present = [[line if line.strip() else None for line in lines] for lines in references]
    for item, own in enumerate(zip(*present, strict=True)):
        if not any(own):
            present[0][item] = ""
    return present


def _tweaked(line: str) -> str:
    """Join pieces and split compounds as GluonNLP did, so that scores compare.

    A word left open at the end is lost, and of two hyphens one character apart only the first
    splits.
    """
    words = (" ".join(line.split()) + " ").replace("@@ ", "").split(" ")[:-1]
    return re.sub(r"(\S)-(\S)", r"\1 ##AT##-##AT## \2", " ".join(words))


class Scorer:
    """Scores translations of a data set, beside what a copy of its sources would score."""

    def __init__(self, dataset: Pairs, settings: BeamSettings) -> None:
        as_output = dataset.encoded.tokenizer.vocabulary.as_reference
        self._places = dataset.places_by_language
        self._references = [list(map(as_output, lines)) for lines in dataset.references]
        self._settings = settings
        self._of_copying = self._by_language(list(map(as_output, dataset.source_lines)))

    def metrics(self, translations: Sequence[str], with_chrf: bool) -> Metrics:
        """With several target languages, a score is the mean of theirs, which follow it."""
        results = self._by_language(translations)
        metrics: Metrics = {}
        attributes = {"bleu": "score", "chrf": "chrf"} if with_chrf else {"bleu": "score"}
        for name, attribute in attributes.items():
            for key, own in (name, results), (f"copy_{name}", self._of_copying):
                scores = {language: getattr(x, attribute) for language, x in own.items()}
                metrics[key] = fmean(scores.values())
                if len(scores) > 1:
                    metrics |= {f"{key}_{language}": score for language, score in scores.items()}
        signatures = dict.fromkeys(result.signature for result in results.values())
        return metrics | {"bleu_signature": ", ".join(signatures)}

    def _by_language(self, lines: Sequence[str]) -> dict[str | None, Bleu]:
        return {
            language: bleu(
                [lines[place] for place in places],
                [[references[place] for place in places] for references in self._references],
                self._settings.bleu,
                self._settings.lower_case,
            )
            for language, places in self._places.items()
        }
