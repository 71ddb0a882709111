"""The character models of Chung, Ahn and Bengio (2017): the HM-LSTM, and its plain baseline."""

import torch
from torch import Tensor, nn

from seqloom.errors import InputError
from seqloom.kernels.cpu.dropout import dropout
from seqloom.nn.hmlstm import HMLSTM, initialise_gates
from seqloom.nn.layers import Embedding, Linear, OutputProjection, normal_matrix
from seqloom.nn.recurrent import RecurrentStack
from seqloom.nn.stages import Stage, Stages, State
from seqloom.tasks.language.corpus import TokenBatch
from seqloom.tasks.language.settings import CharacterModelSettings


class GatedReadout(nn.Module):
    """Weighs each layer's output by a gate that sees them all, and embeds the sum."""

    def __init__(self, layers: int, width: int, output_size: int) -> None:
        super().__init__()
        self.gates = Linear(layers * width, layers)
        self.embed = Linear(layers * width, output_size)

    def forward(self, outputs: Tensor) -> Tensor:
        """Map (positions, layers x width) to (positions, output_size)."""
        gates = self.gates(outputs).sigmoid()  # (positions, layers)
        gated = outputs.unflatten(1, (gates.shape[1], -1)) * gates[:, :, None]
        return self.embed(gated.flatten(1)).relu()


class HierarchicalModel(nn.Module):
    """An embedding, a hierarchical multiscale LSTM, and the gated output module."""

    def __init__(self, symbols: int, settings: CharacterModelSettings) -> None:
        super().__init__()
        # The order in which the weights are drawn is part of what a seed means.
        hmlstm = HMLSTM(
            settings.embedding, settings.width, settings.layers, layer_norm=settings.layer_norm
        )
        embedding, readout, output = _outer_layers(symbols, settings)
        self.embedding = embedding
        self.hmlstm = hmlstm
        self.readout = readout
        self.output = output
        self.dropout = settings.dropout

    def forward(self, batch: TokenBatch, state: State | None = None) -> tuple[Tensor, State]:
        """Return what `output` predicts each next character from, and the state."""
        hidden, _, state = self.with_boundaries(batch, state)
        return hidden, state

    def with_boundaries(
        self, batch: TokenBatch, state: State | None = None
    ) -> tuple[Tensor, Tensor, State]:
        """Also return where each layer but the top ended a segment, as (positions, layers - 1)."""
        x = self.embedding(batch.inputs)  # (positions, embedding)
        outputs, boundaries, final = self.hmlstm.run_kernels(x, batch.layout, (state or {}).get(0))
        outputs = dropout(outputs, self.dropout, self.training)  # (positions, layers x width)
        return self.readout(outputs), boundaries.detach(), {0: final}

    def stages(self) -> Stages:
        raise InputError(
            "each HM-LSTM layer reads the one above it at every step; model.cell=lstm can be split"
        )


class BaselineModel(nn.Module):
    """The same with an ordinary stack of LSTMs."""

    def __init__(self, symbols: int, settings: CharacterModelSettings) -> None:
        super().__init__()
        embedding, readout, output = _outer_layers(symbols, settings)
        self.embedding = embedding
        self.layers = RecurrentStack(0, settings.embedding, settings.width)
        for _ in range(settings.layers):
            lstm = self.layers.add_layer(settings.width, dropout=settings.dropout).lstm
            initialise_gates(lstm.incoming, settings.width)
            initialise_gates(lstm.recurrent, settings.width)
        self.readout = readout
        self.output = output

    def forward(self, batch: TokenBatch, state: State | None = None) -> tuple[Tensor, State]:
        """Return what `output` predicts each next character from, and the state."""
        x = self.embedding(batch.inputs)  # (positions, embedding)
        outputs, state = self.layers(x, batch.layout, state)  # each (positions, width)
        return self.readout(torch.cat(outputs, dim=1)), state

    def stages(self) -> Stages:
        def read_out(_: TokenBatch, *outputs: Tensor) -> Tensor:
            return self.readout(torch.cat(outputs, dim=1))

        return Stages(
            first=Stage([self.embedding], lambda batch: self.embedding(batch.inputs)),
            layers=self.layers.stages(keep_outputs=True),
            last=Stage([self.readout, self.output], read_out),
            width=len(self.layers) * self.layers.output_size,
            runs_forward_in_time=True,
        )


def _outer_layers(
    symbols: int, settings: CharacterModelSettings
) -> tuple[Embedding, GatedReadout, OutputProjection]:
    """Make the layers that both models have, before and after their recurrent ones."""
    return (
        Embedding(normal_matrix(symbols, settings.embedding, std=settings.embedding**-0.5)),
        GatedReadout(settings.layers, settings.width, settings.readout),
        OutputProjection(normal_matrix(symbols, settings.readout, std=settings.readout**-0.5)),
    )
