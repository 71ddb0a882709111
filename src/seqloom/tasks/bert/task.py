"""BERT's two pre-training losses, and its metrics."""

from collections.abc import Mapping

from torch import Tensor

from seqloom.nn.indexing import take
from seqloom.nn.stages import State
from seqloom.parallel.sums import Sums
from seqloom.tasks.bert.corpus import MaskedBatch
from seqloom.tasks.bert.model import Bert
from seqloom.training.task import Metrics, Task

_RATIOS = {
    "mask_only_loss": ("mask_only_loss", "masked"),
    "unigram_loss": ("unigram_loss", "masked"),
    "next_sentence_loss": ("next_sentence_loss", "telling_pairs"),
    "next_sentence_accuracy": ("next_sentence_correct", "telling_pairs"),
    "unknown_share": ("unknown", "tokens"),
}
"""The metrics that are reported where their count is not 0, each with its sum and that count."""


class PretrainingTask(Task[Bert]):
    """Predicts the chosen tokens, and whether each second part follows its first."""

    objective = {"loss": "chosen", "next_sentence_loss": "pairs"}
    higher_is_better = ("masked_accuracy",)

    def loss(self, batch: MaskedBatch, state: State) -> tuple[Sums, State]:
        return self.criterion(self.model(batch), batch), {}

    def criterion(self, output: Tensor, batch: MaskedBatch) -> Sums:
        masked_lm = self.model.masked_lm
        next_sentence = self.model.next_sentence
        at_chosen = masked_lm(take(output, batch.chosen))
        tokens = masked_lm.output.cross_entropy(at_chosen, batch.targets)
        pooled = next_sentence(take(output, batch.layout.offsets[batch.paired]))
        pairs = next_sentence.output.cross_entropy(pooled, batch.labels)
        return {
            "loss": tokens.total,
            "correct": tokens.correct.sum(),
            "mask_only_loss": take(tokens.per_row, batch.masked).sum(),
            "next_sentence_loss": pairs.total,
            "next_sentence_correct": pairs.correct.sum(),
        }

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        chosen = max(sums["chosen"], 1)
        metrics: Metrics = {
            "loss": sums["loss"] / chosen,
            "tokens": int(sums["tokens"]),
            "masked_accuracy": sums["correct"] / chosen,
        }
        for name, (total, count) in _RATIOS.items():
            if total in sums and sums[count]:
                metrics[name] = sums[total] / sums[count]
        return metrics
