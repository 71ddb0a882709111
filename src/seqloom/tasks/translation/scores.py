"""The scores of a data set's translations, language by language."""

from collections.abc import Sequence
from statistics import fmean

from seqloom.tasks.translation.bleu import Bleu, bleu
from seqloom.tasks.translation.corpus import Pairs
from seqloom.tasks.translation.settings import BeamSettings
from seqloom.training.task import Metrics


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
        for name in ("bleu", "chrf") if with_chrf else ("bleu",):
            for key, own in (name, results), (f"copy_{name}", self._of_copying):
                scores = {
                    x: result.score if name == "bleu" else result.chrf for x, result in own.items()
                }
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
