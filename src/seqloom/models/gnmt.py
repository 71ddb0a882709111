"""GNMT: an LSTM encoder and decoder, with attention from the decoder's first layer.

In the encoder the flow is (target, source, the final state of each layer so far). In the decoder
it is (target, context, the initial state of each layer to come).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.data.arrays import Ints
from seqloom.data.layout import RowMajor, TimeMajor
from seqloom.models.parts import linear, look_up, table
from seqloom.models.recurrent import RecurrentLayer
from seqloom.models.stack import Flow
from seqloom.models.translation import Decoder, PairBatch, TargetHead, TranslationModel
from seqloom.nn.attention import attend, attention_weights
from seqloom.nn.dropout import dropout
from seqloom.nn.indexing import take
from seqloom.nn.lstm import LSTMLayer


class Entry(nn.Module):
    def __init__(self, source: nn.Parameter, target: nn.Parameter, dropout: float) -> None:
        super().__init__()
        self.source_table, self.target_table, self.dropout = source, target, dropout

    def forward(self, batch: PairBatch) -> Flow:
        vectors = look_up(self.target_table, batch.inputs), look_up(self.source_table, batch.source)
        return tuple(dropout(x, self.dropout, self.training) for x in vectors)


class EncoderLayer(nn.Module):
    def __init__(self, recurrent: RecurrentLayer, residual: bool) -> None:
        super().__init__()
        self.recurrent, self.residual = recurrent, residual

    def forward(self, batch: PairBatch, flow: Flow, _: None) -> tuple[Flow, None]:
        y, x, *finals = flow
        output, final = self.recurrent.run(x, batch.source_layout)
        return (y, x + output if self.residual else output, *finals, final), None


@dataclass(frozen=True)
class Memory:
    keys: Tensor
    values: Tensor
    layout: RowMajor


class AttendingLayer(nn.Module):
    """Reads its last context with each token, so it cannot run ahead of the attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm, self.query = LSTMLayer(2 * width, width), linear(width, width, bias=False)

    def remember(self, x: Tensor, sources: TimeMajor, order: Ints) -> Memory:
        """The encoder's outputs, sentence by sentence. (W q)·m = q·(m W), so W is applied once."""
        layout = RowMajor(sources.lengths[order])
        values = take(x, sources.positions(order[layout.rows], layout.times))
        return Memory(values @ self.query.weight, values, layout)

    def step(
        self, y: Tensor, context: Tensor, state: Tensor, memory: Memory, owners: Ints
    ) -> tuple[Tensor, Tensor, Tensor]:
        output, state = self.lstm.step(torch.cat([y, context], dim=1), state)
        queries = RowMajor(np.bincount(owners, minlength=len(memory.layout.lengths)))
        return output, attend(output, memory.keys, memory.values, queries, memory.layout), state

    def forward(self, batch: PairBatch, flow: Flow, _: None) -> tuple[Flow, None]:
        (y, x, state, *states), layout = flow, batch.layout
        memory = self.remember(x, batch.source_layout, layout.order)
        state = take(state, layout.order)
        outputs, contexts = [], [x.new_zeros(len(state), x.shape[1])]
        for tokens in y.split(layout.sizes.tolist()):
            rows = len(tokens)
            output, context, state = self.step(
                tokens, contexts[-1][:rows], state[:rows], memory, np.arange(rows)
            )
            outputs.append(output)
            contexts.append(context)
        return (torch.cat(outputs), torch.cat(contexts[1:]), *states), None


class DecoderLayer(nn.Module):
    def __init__(self, recurrent: RecurrentLayer, residual: bool) -> None:
        super().__init__()
        self.recurrent, self.residual = recurrent, residual

    def step(self, y: Tensor, context: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, state = self.recurrent.lstm.step(torch.cat([y, context], dim=1), state)
        return y + output if self.residual else output, state

    def forward(self, batch: PairBatch, flow: Flow, _: None) -> tuple[Flow, None]:
        y, context, state, *states = flow
        output = self.recurrent.run(torch.cat([y, context], dim=1), batch.layout, state)[0]
        return (y + output if self.residual else output, context, *states), None


class GNMT(TranslationModel):
    layout = TimeMajor
    entry: Entry

    def __init__(
        self,
        tokens: int,
        *,
        layers: int,
        bidirectional: int,
        width: int,
        dropout: float,
        embedding_dropout: bool,
        residual: bool,
        tied: bool,
        smoothing: float,
    ) -> None:
        first = table(tokens, width, std=0.3)
        second, third = (first if tied else table(tokens, width, std=0.3) for _ in range(2))
        encoder, inputs = [], width
        for index in range(layers):
            recurrent = RecurrentLayer(inputs, width, dropout, bidirectional=index < bidirectional)
            encoder.append(EncoderLayer(recurrent, residual and index > bidirectional))
            inputs = recurrent.outputs
        upper = (
            DecoderLayer(RecurrentLayer(2 * width, width, dropout), residual)
            for _ in range(layers - 1)
        )
        super().__init__(
            Entry(first, second, dropout if embedding_dropout else 0.0),
            [*encoder, AttendingLayer(width), *upper],
            TargetHead(nn.Identity(), third, smoothing),
            flow_width=2 * width * (layers + 1),
        )
        for module in self.modules():
            if isinstance(module, LSTMLayer):
                module.bias.data[width : 2 * width] = 1  # the forget gate starts open

    def decoder(self, batch: PairBatch) -> Decoder:
        _, x, *states = self.encode(batch)
        first, *upper = list[Any](self.layers)[self.depth :]
        memory = first.remember(x, batch.source_layout, np.arange(len(states[0])))
        context = x.new_zeros(len(states[0]), x.shape[1])

        def step(tokens: Ints, parents: Ints, owners: Ints) -> Tensor:
            nonlocal context
            y = look_up(self.entry.target_table, tokens)
            y, context, states[0] = first.step(
                y, take(context, parents), take(states[0], parents), memory, owners
            )
            for index, layer in enumerate(upper, 1):
                y, states[index] = layer.step(y, context, take(states[index], parents))
            return self.head.logits(y)

        return step

    def alignment(self, batch: PairBatch) -> Tensor:
        first: Any = self.layers[self.depth]
        flow = self.encode(batch)
        memory = first.remember(flow[1], batch.source_layout, np.arange(1))
        (outputs, *_), _ = first(batch, flow, None)
        queries = RowMajor([len(outputs)])
        return attention_weights(outputs, memory.keys, queries, memory.layout)[0, 0]
