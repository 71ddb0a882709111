"""BERT with its two pre-training heads, their losses, and its metrics."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.kernels.devices import take
from seqloom.nn.layers import Linear, OutputProjection, normal_matrix
from seqloom.nn.stages import State
from seqloom.nn.transformer_blocks import BlockShape
from seqloom.parallel.micro_batches import Sums
from seqloom.tasks.encoder.model import STD, BertEncoder
from seqloom.tasks.encoder.pretraining.corpus import MaskedBatch
from seqloom.tasks.encoder.settings import BertModelSettings
from seqloom.training.task import Metrics, Task

_RATIOS = {
    "mask_only_loss": ("mask_only_loss", "masked"),
    "unigram_loss": ("unigram_loss", "masked"),
    "next_sentence_loss": ("next_sentence_loss", "telling_pairs"),
    "next_sentence_accuracy": ("next_sentence_correct", "telling_pairs"),
    "unknown_share": ("unknown", "tokens"),
}
"""The metrics that are reported where their count is not 0, each with its sum and that count."""


class Bert(BertEncoder):
    def __init__(self, tokens: int, settings: BertModelSettings, next_sentence: bool) -> None:
        super().__init__(tokens, settings)
        self.masked_lm = MaskedLMHead(self.embeddings.words.weight, self.shape)
        self.next_sentence = NextSentenceHead(self.shape)
        self.next_sentence.requires_grad_(next_sentence)  # an export needs it even if untrained
        self.draw_weights(settings.local_start)


class MaskedLMHead(nn.Module):
    """Predicts tokens, with the word embeddings as its output layer."""

    def __init__(self, words: nn.Parameter, shape: BlockShape) -> None:
        super().__init__()
        self.transform = Linear(shape.width, shape.width)
        self.norm = shape.norm()
        self.output = OutputProjection(words)

    def forward(self, x: Tensor) -> Tensor:
        """Map the encoder's output at some positions to what `output` predicts them from."""
        return self.norm(F.gelu(self.transform(x)))


class NextSentenceHead(nn.Module):
    """Tells whether a sequence's second part follows its first."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.pooler = Linear(shape.width, shape.width)
        self.output = OutputProjection(normal_matrix(2, shape.width, STD))

    def forward(self, x: Tensor) -> Tensor:
        """Map the encoder's output at each `[CLS]` to what `output` classifies."""
        return self.pooler(x).tanh()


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
