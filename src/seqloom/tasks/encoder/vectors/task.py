"""The losses and the metrics of vectors, for pairs with a score and for pairs that match."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.corpora import Keys
from seqloom.data.layout import Floats, Rows
from seqloom.data.plans import ITEM
from seqloom.kernels.devices import to_device
from seqloom.nn.stages import State
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.micro_batches import Sums
from seqloom.tasks.encoder.correlation import correlations
from seqloom.tasks.encoder.pooling import Pooling
from seqloom.tasks.encoder.stock import Encoder
from seqloom.tasks.encoder.vectors.corpus import PairBatch, Pairs
from seqloom.training.task import Decoded, Metrics, Task

_SHARPNESS = 20
"""What cosines are multiplied by, as logits."""
_GROUP = 32
"""The pairs that are each other's wrong answers in the loss of an evaluation."""
_QUERIES_AT_ONCE = 256


class EmbedTask(Task[Encoder]):
    """A pair's cosine is held to its score. Without scores, each first text must pick its match
    from the second texts of its batch (Henderson et al., 2017)."""

    objective = {"loss": "examples"}
    higher_is_better = ("spearman", "recall_at_1")
    decodes_loss = True

    def __init__(self, model: Encoder, pooling: Pooling) -> None:
        super().__init__(model)
        self.pooling = pooling

    def loss(self, batch: PairBatch, state: State) -> tuple[Sums, State]:
        return self.criterion(self.model(batch), batch), {}

    def criterion(self, output: Tensor, batch: PairBatch) -> Sums:
        return {"loss": _summed_loss(self._vectors(output, batch), batch.scores, batch.keys)}

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        return {"loss": sums["loss"] / sums["examples"], "tokens": int(sums["tokens"])}

    def decode(self, dataset: Pairs, lanes: Lanes, final: bool) -> Decoded:
        vectors = self.vectors_of(dataset, lanes)
        count = vectors.shape[1]
        cosines = (vectors[0] * vectors[1]).sum(1).double().numpy()
        if dataset.scores is not None:
            loss = float(_summed_loss(vectors, dataset.scores, dataset.keys))
            figures = correlations(dataset.scores, cosines)
        else:
            stride = -(-count // _GROUP)  # neighbours in a file are often alike
            groups = (slice(first, None, stride) for first in range(stride))
            loss = sum(float(_summed_loss(vectors[:, x], None, dataset.keys[:, x])) for x in groups)
            figures = {"recall_at_1": _recall(vectors, dataset.keys)}
        sums = {"loss": loss, "examples": count, "tokens": dataset.lengths(0).sum()}
        return Decoded(self.metrics(sums) | figures, [f"{x:.6f}" for x in cosines])

    def baselines(self, train: Pairs, valid: Pairs) -> Metrics:
        if valid.scores is not None:
            return {"chance_spearman": 0.0}
        return {"chance_recall": 1 / len(np.unique(valid.keys[1]))}

    def vectors_of(self, dataset: Pairs, lanes: Lanes) -> Tensor:
        """Return those of all the texts, as (2, pairs, width)."""

        def run(rows: Rows) -> Tensor:
            batch = dataset.collate(rows, 0)
            return self._vectors(self.model(batch), batch).cpu()

        plan = list(dataset.plan())
        order = np.argsort(np.concatenate(plan)[:, ITEM])
        return torch.cat(lanes.map(run, plan), dim=1)[:, order]

    def _vectors(self, output: Tensor, batch: PairBatch) -> Tensor:
        return self.pooling(output, batch.layout, batch.skipped).unflatten(0, (2, -1))


def _summed_loss(vectors: Tensor, scores: Floats | None, keys: Keys) -> Tensor:
    first, second = vectors
    if scores is not None:
        cosines = (first * second).sum(1)
        return (cosines - to_device(scores, first.device).to(cosines)).square().sum()
    # A text that some pair gives as a match is no wrong answer.
    same_first, same_second = (x[:, None] == x for x in keys)
    matches = same_first.astype(np.float32) @ same_second > np.eye(len(first)) * len(first)
    logits = (_SHARPNESS * first @ second.T).masked_fill(
        to_device(matches, first.device), -torch.inf
    )
    return -F.log_softmax(logits, 1).diagonal().sum()


def _recall(vectors: Tensor, keys: Keys) -> float:
    """Find the share of first texts whose nearest among all the second ones is a match."""
    first, second = vectors
    nearest = torch.cat([(x @ second.T).argmax(1) for x in first.split(_QUERIES_AT_ONCE)])
    matches = set(zip(*keys.tolist(), strict=True))
    found = zip(keys[0].tolist(), keys[1, nearest.numpy()].tolist(), strict=True)
    return sum(pair in matches for pair in found) / len(first)
