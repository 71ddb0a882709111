"""The loss and the metrics of `text-lm`."""

from collections.abc import Mapping

from torch import Tensor

from seqloom.nn.indexing import take
from seqloom.nn.loss import Loss
from seqloom.nn.stages import State
from seqloom.parallel.sums import Sums
from seqloom.tasks.language.text import unigram_loss
from seqloom.tasks.language.text_lm.model import TextModel
from seqloom.tasks.language.text_lm.windows import PackedText, WindowBatch
from seqloom.tasks.metrics import bits, perplexity
from seqloom.training.task import Metrics, Task


class TextTask(Task[TextModel]):
    """Predicts each next token."""

    def loss(self, batch: WindowBatch, state: State) -> tuple[Sums, State]:
        return self.criterion(self.model(batch), batch), {}

    def criterion(self, output: Tensor, batch: WindowBatch) -> Sums:
        return {"loss": self.cross_entropy(output, batch).total}

    def cross_entropy(self, output: Tensor, batch: WindowBatch) -> Loss:
        scored = output if len(batch.scored) == len(output) else take(output, batch.scored)
        return self.model.output.cross_entropy(scored, batch.targets)

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        return super().metrics(sums) | {
            "perplexity": perplexity(sums["loss"] / sums["tokens"]),
            "bits_per_byte": bits(sums["loss"] / sums["bytes"]),
        }

    def baselines(self, train: PackedText, valid: PackedText) -> Metrics:
        return {"unigram_loss": unigram_loss(train.text, valid.text)}
