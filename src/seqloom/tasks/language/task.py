"""The loss and the metrics of the word and character models."""

from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from seqloom.data.layout import Rows
from seqloom.errors import log
from seqloom.nn.sampled_softmax import Strata, sampled_cross_entropy
from seqloom.nn.stages import State
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.micro_batches import Sums
from seqloom.parallel.world import sum_dicts
from seqloom.settings.schema import Flat
from seqloom.tasks.language.character_models import HierarchicalModel
from seqloom.tasks.language.corpus import TokenBatch, TokenStream
from seqloom.tasks.language.neural_cache import fit_cache, voters_in, with_cache
from seqloom.tasks.language.settings import CharacterModelSettings, WordDecodeSettings
from seqloom.tasks.language.text import unigram_loss
from seqloom.tasks.language.word_model import WordModel
from seqloom.training.task import Decoded, Metrics, Task, bits, perplexity

_SAMPLING = 2**31  # keeps the sample's random numbers apart from those of any rank's dropout
_READ_TO_FIT = 80_000
_POSITIONS_TO_FIT = 3000
"""The cache is fitted at about so many positions, among so many tokens of validation data."""


class LanguageTask(Task[Any]):
    """Predicts each next token."""

    def criterion(self, output: Tensor, batch: TokenBatch) -> Sums:
        return {"loss": self.model.output.cross_entropy(output, batch.targets).total}

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        return super().metrics(sums) | {
            "perplexity": perplexity(sums["loss"] / sums["tokens"]),
            "unknown_share": sums["unknown"] / sums["tokens"],
        }

    def baselines(self, train: TokenStream, valid: TokenStream) -> Metrics:
        return {"unigram_loss": unigram_loss(train.text, valid.text)}


class WordTask(LanguageTask):
    """Also fits a neural cache, and scores with it."""

    model: WordModel

    def __init__(self, model: WordModel, decoding: WordDecodeSettings) -> None:
        super().__init__(model)
        self.decoding = decoding
        self.decodes_loss = bool(decoding.fitted_cache)

    def decode(self, dataset: TokenStream, lanes: Lanes, final: bool) -> Decoded:
        if not (cache := self.decoding.fitted_cache):
            return Decoded()

        def run(rows: Rows) -> dict[str, float]:
            batch, outputs, losses = self._read(dataset, rows)
            both = with_cache(batch, outputs, losses, cache), losses
            loss, alone = (float(x.cpu().double().sum()) for x in both)
            return {**batch.counts, "loss": loss, "alone": alone}

        sums = sum_dicts(lanes.map(run, list(dataset.whole_examples())))
        alone = perplexity(sums["alone"] / sums["tokens"])
        return Decoded(self.metrics(sums) | {"perplexity_without_cache": alone})

    def calibrate(self, valid: TokenStream, lanes: Lanes) -> Flat:
        if self.decoding.cache is not True:
            return {}
        plan = valid.whole_examples(_READ_TO_FIT)
        stride = max(min(len(valid.ids), _READ_TO_FIT) // _POSITIONS_TO_FIT, 1)
        found = lanes.map(lambda rows: [*voters_in(*self._read(valid, rows), stride)], list(plan))
        cache = fit_cache(list(chain.from_iterable(found)))
        self.decoding = self.decoding.model_copy(update={"cache": cache})
        return {"decode.cache": cache}

    def _read(self, dataset: TokenStream, rows: Rows) -> tuple[TokenBatch, Tensor, Tensor]:
        batch = dataset.collate(rows, 0)
        outputs, _ = self.model(batch)
        return batch, outputs, self.model.output.cross_entropy(outputs, batch.targets).per_row


class SampledTask(WordTask):
    """Trains against a sample of the words, which is drawn anew for each update."""

    objective = {"sampled_loss": "tokens"}

    def __init__(self, model: WordModel, decoding: WordDecodeSettings, words: int) -> None:
        super().__init__(model, decoding)
        self._words = words

    @cached_property
    def strata(self) -> Strata:
        return Strata(len(self.model.output.weight), self._words)

    def begin_update(self, key: tuple[int, ...]) -> None:
        self.drawn = self.strata.draw(np.random.default_rng([*key, _SAMPLING]))

    def criterion(self, output: Tensor, batch: TokenBatch) -> Sums:
        layer: Any = self.model.output
        if not layer.training:
            total = layer.cross_entropy(output, batch.targets).total
            return {"sampled_loss": total, "loss": total}
        loss = sampled_cross_entropy(
            output, layer.weight, layer.bias, batch.targets, self.strata, self.drawn
        )
        return {"sampled_loss": loss.total, "loss": loss.full}


class CharacterTask(LanguageTask):
    """Also gives the loss in bits a character and a byte."""

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        return super().metrics(sums) | {
            "bits_per_character": bits(sums["loss"] / sums["tokens"]),
            "bits_per_byte": bits(sums["loss"] / sums["bytes"]),
        }


class HierarchicalTask(CharacterTask):
    """Also anneals the HM-LSTM's slope, bounds its boundary weights and counts its boundaries."""

    model: HierarchicalModel

    def __init__(self, model: HierarchicalModel, settings: CharacterModelSettings) -> None:
        super().__init__(model)
        self.settings = settings
        self.bounded_layers = range(1, settings.layers)

    def loss(self, batch: TokenBatch, state: State) -> tuple[Sums, State]:
        output, boundaries, state = self.model.with_boundaries(batch, state)
        sums = self.criterion(output, batch)
        for layer, count in zip(self.bounded_layers, boundaries.sum(0), strict=True):
            sums[f"boundaries_{layer}"] = count
        return sums, state

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        metrics = super().metrics(sums)
        for layer in self.bounded_layers:
            metrics[f"boundary_rate_{layer}"] = sums[f"boundaries_{layer}"] / sums["tokens"]
        return metrics

    def begin_epoch(self, epoch: int) -> dict[str, float]:
        annealed = min(epoch / self.settings.slope_epochs, 1)
        self.model.hmlstm.slope = 1 + (self.settings.slope - 1) * annealed
        return {"slope": self.model.hmlstm.slope}

    def after_update(self) -> None:
        if self.settings.boundary_norm:
            self.model.hmlstm.cap_boundary_weights(self.settings.boundary_norm)

    def after_validation(self, metrics: Metrics) -> None:
        for layer in self.bounded_layers:
            rate = float(metrics[f"boundary_rate_{layer}"])
            if not 0.001 < rate < 0.999:
                when = "always" if rate > 0.5 else "never"
                log.warning(
                    "layer %d %s fires on the validation data, so it finds no segments", layer, when
                )
