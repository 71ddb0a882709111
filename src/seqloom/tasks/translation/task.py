"""The loss, the metrics and the validation decoding of both translation models."""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

from torch import Tensor

from seqloom.formats.text import single_spaced
from seqloom.nn.stages import Hidden, State
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.micro_batches import Sums
from seqloom.settings.schema import Flat
from seqloom.tasks.loaded import decoding_arithmetic
from seqloom.tasks.translation.corpus.pairs import PairBatch, Pairs
from seqloom.tasks.translation.models.base import EncoderDecoder
from seqloom.tasks.translation.search import Search
from seqloom.tasks.translation.settings import BeamSettings, TranslationSettings
from seqloom.tasks.translation.text.rehearsal import Example, by_language
from seqloom.tasks.translation.text.tokenizer import PairTokenizer
from seqloom.training.task import Decoded, Metrics, Task, perplexity

if TYPE_CHECKING:
    from seqloom.tasks.translation.bleu import Scorer

_ALPHA_STEP = 0.5
_HIGHEST_ALPHA = 3.0
_CALIBRATION_TOKENS = 15_000


class TranslationTask(Task[EncoderDecoder]):
    """Minimises the smoothed cross-entropy of the targets, and reports the plain one and BLEU."""

    objective = {"objective": "tokens"}
    higher_is_better = ("bleu", "chrf", "corrected")
    later_wins_ties = True  # while BLEU stays at 0 or at 100, the model still learns

    def __init__(
        self, model: EncoderDecoder, tokenizer: PairTokenizer, settings: TranslationSettings
    ) -> None:
        super().__init__(model)
        self.tokenizer = tokenizer
        self.smoothing = settings.train.label_smoothing
        self.guidance = settings.train.guided_alignment
        self.decoding = settings.decode
        self._source_language = settings.data.source
        self._main_score = "chrf" if settings.train.metric == "chrf" else "bleu"
        self._scorers: dict[Pairs, Scorer] = {}

    def loss(self, batch: PairBatch, state: State) -> tuple[Sums, State]:
        return self.criterion(self.model(batch), batch), {}

    def criterion(self, output: Tensor | Hidden, batch: PairBatch) -> Sums:
        y, *of_attention = (output,) if isinstance(output, Tensor) else output
        loss = self.model.output.cross_entropy(y, batch.targets, self.smoothing)
        sums = {"objective": loss.total, "smoothed_loss": loss.total, "loss": loss.per_row.sum()}
        if of_attention:
            sums["alignment_loss"] = of_attention[0].sum()
            sums["objective"] = loss.total + self.guidance * sums["alignment_loss"]
        return sums

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        tokens = sums["tokens"]
        metrics = super().metrics(sums)
        metrics["perplexity"] = perplexity(sums["loss"] / tokens)
        if self.smoothing:
            metrics["smoothed_loss"] = sums["smoothed_loss"] / tokens
        if "alignment_loss" in sums:
            metrics["alignment_loss"] = sums["alignment_loss"] / tokens
        metrics["unknown_share"] = sums["unknown"] / (tokens + sums["sources"])
        return metrics

    def decode(self, dataset: Pairs, lanes: Lanes, final: bool) -> Decoded:
        beam = self.decoding.beam if final else self.decoding.valid_beam
        if not beam:
            return Decoded()
        settings = self.decoding.model_copy(update={"beam": beam})
        decoded = self._decode(dataset, lanes, settings, final)
        if rehearsal := self.tokenizer.rehearsal:
            search = self._search(dataset, lanes, settings)
            decoded.metrics["corrected"] = _share_reproduced(rehearsal.corrections, search)
        return decoded

    def calibrate(self, valid: Pairs, lanes: Lanes) -> Flat:
        """Climb from an alpha of 1 for as long as the validation score rises."""
        if self.decoding.alpha != "auto":
            return {}
        sample = valid.thinned_to(_CALIBRATION_TOKENS)

        @cache
        def score_of(alpha: float) -> float:
            settings = self.decoding.model_copy(update={"alpha": alpha})
            metrics = self._decode(sample, lanes, settings, final=False).metrics
            return float(metrics[self._main_score])

        alpha = self.decoding.alpha_or_default
        for step in (_ALPHA_STEP, -_ALPHA_STEP) if self.decoding.beam > 1 else ():
            while 0 <= alpha + step <= _HIGHEST_ALPHA and score_of(alpha + step) > score_of(alpha):
                alpha += step
        self.decoding = self.decoding.model_copy(update={"alpha": alpha})
        return {"decode.alpha": alpha}

    def _decode(self, dataset: Pairs, lanes: Lanes, settings: BeamSettings, final: bool) -> Decoded:
        from seqloom.tasks.translation.bleu import Scorer  # sacreBLEU is slow to import

        search = self._search(dataset, lanes, settings)
        translations = [""] * len(dataset.source_lines)
        with decoding_arithmetic(self.model, settings).in_use():
            for language, places in dataset.places_by_language.items():
                ranked = search.translate([dataset.source_lines[x] for x in places], language)
                for place, (best,) in zip(places, ranked, strict=True):
                    translations[place] = best.text
        if dataset not in self._scorers:
            self._scorers[dataset] = Scorer(dataset, settings)
        with_chrf = final or self._main_score == "chrf"
        return Decoded(self._scorers[dataset].metrics(translations, with_chrf), translations)

    def _search(self, dataset: Pairs, lanes: Lanes, settings: BeamSettings) -> Search:
        size = dataset.batch.eval_size
        return Search(self.model, self.tokenizer, settings, self._source_language, size, lanes)


def _share_reproduced(corrections: list[Example], search: Search) -> float:
    count = 0
    with decoding_arithmetic(search.model, search.settings).in_use():
        for language, pairs in by_language(corrections).items():
            ranked = search.translate([source for source, _ in pairs], language)
            for (best,), (_, target) in zip(ranked, pairs, strict=True):
                count += single_spaced(best.text) == single_spaced(target)
    return count / len(corrections)
