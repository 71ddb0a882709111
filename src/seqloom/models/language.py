"""Language models: the parts common to words and characters, and the stacked LSTM for words."""

from dataclasses import dataclass

from torch import Tensor, nn

from seqloom.data.arrays import Ints
from seqloom.models.parts import Softmax, linear, look_up, table
from seqloom.models.recurrent import RecurrentBatch, RecurrentLayer
from seqloom.models.stack import Flow, Stack, Sums
from seqloom.nn.dropout import dropout


@dataclass(frozen=True)
class TokenBatch(RecurrentBatch):
    inputs: Ints
    targets: Ints


class TokenEntry(nn.Module):
    def __init__(self, table: nn.Parameter, dropout: float) -> None:
        super().__init__()
        self.table, self.dropout = table, dropout

    def forward(self, batch: TokenBatch) -> Flow:
        return (dropout(look_up(self.table, batch.inputs), self.dropout, self.training),)


class TokenHead(nn.Module):
    """Predicts the next token from what `readout` makes of the flow."""

    def __init__(self, readout: nn.Module, table: nn.Parameter) -> None:
        super().__init__()
        self.readout, self.softmax = readout, Softmax(table)

    def forward(self, batch: TokenBatch, flow: Flow) -> Sums:
        return {"loss": self.softmax.loss(self.readout(flow[0]), batch.targets).total}


class LanguageModel(Stack):
    entry: TokenEntry
    head: TokenHead
    runs_forward_in_time = True

    def losses(self, batch: TokenBatch) -> Tensor:
        """The loss at each position."""
        flow, _ = self.features(batch)
        return self.head.softmax.loss(self.head.readout(flow[0]), batch.targets).each


class WordModel(LanguageModel):
    def __init__(
        self,
        words: int,
        *,
        layers: int,
        width: int,
        embedding: int,
        tied: bool,
        dropout: float,
        embedding_dropout: bool,
    ) -> None:
        inputs = table(words, embedding, std=0.05)
        narrow = (
            linear(width, embedding, bias=False) if tied and embedding != width else nn.Identity()
        )
        super().__init__(
            TokenEntry(inputs, dropout if embedding_dropout else 0.0),
            [
                RecurrentLayer(width if index else embedding, width, dropout)
                for index in range(layers)
            ],
            TokenHead(narrow, inputs if tied else table(words, width, std=0.05)),
            flow_width=width,
        )
