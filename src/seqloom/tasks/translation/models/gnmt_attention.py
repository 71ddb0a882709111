"""The first layer of GNMT's decoder, which attends to the source."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.data.layout import Indices, RowMajor, TimeMajor
from seqloom.kernels.cpu.attending_lstm import AttendingRecurrence
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.linear import linear
from seqloom.kernels.devices import Tensors, on_gpu, pad, take, to_device
from seqloom.kernels.gpu.graphs import may_replay, rounded
from seqloom.kernels.gpu.scan import Link, ProductOf, scan
from seqloom.nn.attention import attend, attention_weights
from seqloom.nn.layers import Linear
from seqloom.nn.lstm import LSTMLayer, advance
from seqloom.nn.stages import Hidden
from seqloom.tasks.translation.corpus.pairs import PairBatch
from seqloom.tasks.translation.models.base import alignment_loss


@dataclass(frozen=True)
class Memory:
    """The encoder's outputs, a sentence after another, as (source positions, width)."""

    keys: Tensor
    values: Tensor
    layout: RowMajor


class AttentionLayer(nn.Module):
    """The decoder's first layer. It reads its last context with each token, so it cannot run ahead
    of the attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = LSTMLayer(2 * width, width)
        self.query = Linear(width, width, bias=False)

    def forward(self, batch: PairBatch, y: Tensor, encoded: Tensor, state: Tensor) -> Hidden:
        """Return its outputs and their contexts, as (target positions, width), and any loss."""
        targets = batch.target_layout
        memory = self.memory_of(encoded, batch.source_layout, targets.order)
        run = self.run_fused if on_gpu(y) else self.run_steps
        if compiles(y) and not torch.is_autocast_enabled("cpu"):
            run = self.run_compiled
        outputs, contexts = run(y, take(state, targets.order), memory, targets)
        if batch.alignment is None:
            return outputs, contexts
        weights = self.weights(batch, outputs, encoded).to(y.dtype)
        return outputs, contexts, alignment_loss(weights, batch.alignment)

    def run_steps(
        self, y: Tensor, state: Tensor, memory: Memory, targets: TimeMajor
    ) -> tuple[Tensor, Tensor]:
        """Go through the targets. `state` and `memory` have the longest one's sentence first."""
        context = memory.values.new_zeros(len(state), memory.values.shape[1])
        outputs = []
        contexts = []
        for tokens in y.split(targets.sizes.tolist()):
            rows = len(tokens)  # the sentences that have not ended
            output, context, state = self.step(
                tokens, context[:rows], state[:rows], memory, np.arange(rows)
            )
            outputs.append(output)
            contexts.append(context)
        return torch.cat(outputs), torch.cat(contexts)

    def run_compiled(
        self, y: Tensor, state: Tensor, memory: Memory, targets: TimeMajor
    ) -> tuple[Tensor, Tensor]:
        """Do the same in one compiled loop, with the product of the tokens taken before it."""
        lstm = self.lstm
        of_token, of_context = lstm.incoming.chunk(2, dim=1)
        contexts, outputs = AttendingRecurrence.apply(
            linear(y, of_token, lstm.bias),
            state,
            torch.cat([of_context, lstm.recurrent], dim=1),
            memory.keys / lstm.hidden_size**0.5,
            memory.values,
            memory.layout,
            targets,
        ).chunk(2, dim=1)
        return outputs, contexts

    def run_fused(
        self, y: Tensor, state: Tensor, memory: Memory, targets: TimeMajor
    ) -> tuple[Tensor, Tensor]:
        """Do the same in fused steps, with the product of the tokens taken before them."""
        lstm = self.lstm
        dtype = lstm.bias.dtype
        of_token, of_context = lstm.incoming.chunk(2, dim=1)
        gates = linear(y, of_token, lstm.bias).to(dtype)
        links = Link(of_context, 0), Link(lstm.recurrent, 1)
        output, cell = state.to(dtype).chunk(2, dim=1)
        lengths = memory.layout.lengths
        longest = rounded(memory.layout.longest, 4) if may_replay() else memory.layout.longest
        keys = pad(memory.keys.to(dtype) / lstm.hidden_size**0.5, memory.layout, longest)
        values = pad(memory.values.to(dtype), memory.layout, longest)
        padding = to_device(np.arange(longest)[:, None] >= lengths[:, None, None], y.device)
        with torch.autocast(y.device.type, enabled=False):
            initial = torch.zeros_like(output), output, cell
            contexts, outputs, _ = scan(
                _fused_step,
                targets,
                gates,
                initial,
                links,
                constants=(padding,),
                shared=(keys, values),
            )
        return outputs[len(state) :], contexts[len(state) :]

    def weights(self, batch: PairBatch, outputs: Tensor, encoded: Tensor) -> Tensor:
        """Return the attention of its outputs, as (pairs, target places, source places)."""
        layout = RowMajor(batch.target_layout.lengths)
        queries = take(outputs, batch.target_layout.positions(layout.rows, layout.times))
        memory = self.memory_of(encoded, batch.source_layout, np.arange(len(layout.lengths)))
        return attention_weights(queries, memory.keys, layout, memory.layout)[:, 0]

    def memory_of(self, encoded: Tensor, sources: TimeMajor, order: Indices) -> Memory:
        """Lay out the sentences in that order. As (W q)·m = q·(m W), W is applied only once."""
        layout = RowMajor(sources.lengths[order])
        values = take(encoded, sources.positions(order[layout.rows], layout.times))
        return Memory(linear(values, self.query.weight.T), values, layout)

    def step(
        self, y: Tensor, context: Tensor, state: Tensor, memory: Memory, owners: Indices
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Advance each row by a token, attending to the sentence that owns it."""
        output, state = self.lstm.step(torch.cat([y, context], dim=1), state)
        queries = RowMajor(np.bincount(owners, minlength=len(memory.layout.lengths)))
        context = attend([output, memory.keys, memory.values], queries, memory.layout)
        return output, context, state


def _fused_step(
    state: Tensors,
    product_of: ProductOf,
    gates: Tensor,
    padding: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensors:
    """The memory is padded to (sentences, source places, width), and `padding` marks where."""
    context, output, cell = state
    output, cell = advance(gates + product_of(0, context) + product_of(1, output), cell)
    weights = (
        (keys * output[:, None]).sum(2, keepdim=True).masked_fill(padding, -torch.inf).softmax(1)
    )
    return (values * weights).sum(1), output, cell
