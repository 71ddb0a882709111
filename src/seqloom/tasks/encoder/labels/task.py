"""BERT's encoder with a layer that labels, and its loss and metrics."""

from collections.abc import Mapping
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.data.layout import Ids, Indices, Rows
from seqloom.data.plans import ITEM
from seqloom.formats.text import text_line, words_line
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.devices import take
from seqloom.nn.layers import Linear, OutputProjection
from seqloom.nn.stages import State
from seqloom.nn.transformer_blocks import through_layers
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.micro_batches import Sums
from seqloom.tasks.encoder.labels.corpus import LabelBatch, LabelledText
from seqloom.tasks.encoder.labels.scores import by_entity_type, by_label, total
from seqloom.tasks.encoder.labels.settings import LabelModelSettings, LabelTrainSettings
from seqloom.tasks.encoder.model import BertEncoder, SequenceBatch
from seqloom.training.task import Decoded, Metrics, Task


class Labeller(BertEncoder):
    def __init__(self, tokens: int, labels: int, settings: LabelModelSettings, pools: bool) -> None:
        super().__init__(tokens, settings)
        self.draw_weights(settings.local_start)
        self.head = LabelHead(labels, settings, pools)

    def output_at(self, batch: SequenceBatch, places: Indices) -> Tensor:
        """Return those rows of what `forward` gives. The last block works on no others."""
        layers: list[Any] = list(self.encoder)
        before = [*layers[:-1], layers[-1].attention]
        x = through_layers(before, self.embeddings(batch), batch.layout)
        return layers[-1].feed_forward(take(x, places))


class LabelHead(nn.Module):
    """For a whole text, it reads `[CLS]` through a pooler. For a word, it reads the first piece."""

    def __init__(self, labels: int, settings: LabelModelSettings, pools: bool) -> None:
        super().__init__()
        self.pooler = Linear(settings.width, settings.width) if pools else None
        self.output = OutputProjection(nn.Parameter(torch.empty(labels, settings.width)))
        self.rate = settings.head_rate
        self.dropout = settings.dropout
        self.reset()

    @torch.no_grad()
    def reset(self) -> None:
        """Start with no opinion, so that the first gradients cannot spoil a trained encoder."""
        self.output.weight.zero_()
        if self.pooler is not None:
            self.pooler.weight.zero_().fill_diagonal_(1)

    def forward(self, x: Tensor) -> Tensor:
        """Map the encoder's output at some places to what `output` classifies."""
        if self.pooler is not None:
            x = self.pooler(x).tanh()
        return dropout(x, self.dropout, self.training) * self.rate


class LabelTask(Task[Labeller]):
    """A label that the model does not know counts as an error, and has no part in the loss."""

    objective = {"objective": "known_labels"}
    higher_is_better = ("accuracy", "macro_f1", "f1")

    def __init__(self, model: Labeller, settings: LabelTrainSettings, has_entities: bool) -> None:
        super().__init__(model)
        self.smoothing = settings.label_smoothing
        self.watches_macro_f1 = settings.metric == "macro_f1"
        self.has_entities = has_entities

    def loss(self, batch: LabelBatch, state: State) -> tuple[Sums, State]:
        return self._sums(self.model.output_at(batch, batch.places), batch), {}

    def criterion(self, output: Tensor, batch: LabelBatch) -> Sums:
        return self._sums(take(output, batch.places), batch)

    def _sums(self, at_places: Tensor, batch: LabelBatch) -> Sums:
        head = self.model.head
        loss = head.output.cross_entropy(head(at_places), batch.targets, self.smoothing)
        return {"objective": loss.total, "loss": loss.per_row.sum(), "right": loss.correct.sum()}

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        return {
            "loss": sums["loss"] / max(sums["known_labels"], 1),
            "tokens": int(sums["tokens"]),
            "accuracy": sums["right"] / sums["labels"],
            "majority_accuracy": sums["majority"] / sums["labels"],
            "unknown_share": sums["unknown"] / sums["tokens"],
        }

    def decode(self, dataset: LabelledText, lanes: Lanes, final: bool) -> Decoded:
        if not (final or self.has_entities or self.watches_macro_f1):  # it takes a second pass
            return Decoded()
        true = dataset.true_labels()
        predicted = self.predict(dataset, lanes)
        metrics: Metrics = {"macro_f1": fmean(x.f1 for x in by_label(true, predicted).values())}
        if self.has_entities:
            tally = total(by_entity_type(true, predicted).values())
            metrics |= {"f1": tally.f1, "precision": tally.precision, "recall": tally.recall}
        line_of = words_line if self.model.head.pooler is None else text_line
        return Decoded(metrics, [line_of(labels) for labels in predicted])

    def baselines(self, train: LabelledText, valid: LabelledText) -> Metrics:
        return {"silence_f1": 0.0} if self.has_entities else {}

    def predict(self, dataset: LabelledText, lanes: Lanes) -> list[list[str]]:
        """Return the likeliest labels of each example."""
        head = self.model.head

        def run(rows: Rows) -> tuple[Indices, Ids]:
            batch = dataset.collate(rows, 0)
            logits = head.output(head(self.model.output_at(batch, batch.labelled)))
            return rows[batch.layout.rows[batch.labelled], ITEM], logits.argmax(1).numpy(force=True)

        items, best = map(np.concatenate, zip(*lanes.map(run, list(dataset.plan())), strict=True))
        labels = (dataset.assets.labels[x] for x in best[np.argsort(items, kind="stable")])
        counts = dataset.text.labels.lengths[dataset.examples.items]
        return [list(islice(labels, count)) for count in counts.tolist()]
