"""The recurrent models: on `nn.LSTM` where it has the cell, and otherwise in a loop over time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from seqloom.data.plans import START
from stock import Stock, places


class LSTMModel(Stock):
    """`word-lm`, or `acoustic` without its peepholes."""

    def __init__(self, builder: Any, assets: Any) -> None:
        super().__init__()
        self.settings = builder.settings
        shape = self.settings.model
        self.has_words = words = self.settings.task == "word-lm"
        inputs = shape.embedding or shape.width if words else len(assets.mean)
        classes = len(assets) if words else len(assets.counts)
        projection = 0 if words else shape.projection
        self.embed = nn.Identity()
        if words:
            rate = shape.dropout * shape.embedding_dropout
            self.embed = nn.Sequential(nn.Embedding(classes, inputs), nn.Dropout(rate))
        self.lstm = self.make_layers(
            inputs, shape.width, shape.layers, dropout=shape.dropout, proj_size=projection
        )
        is_tied = words and shape.tied
        outputs = inputs if is_tied else projection or shape.width
        self.output = nn.Sequential(nn.Dropout(shape.dropout), nn.Linear(outputs, classes))
        if is_tied:
            self.output[-1].weight = self.embed[0].weight
        if is_tied and outputs != shape.width:
            self.output.insert(1, nn.Linear(shape.width, outputs, bias=False))
        self.carried = None

    def make_layers(self, *sizes: int, **options: Any) -> nn.Module:
        return nn.LSTM(*sizes, **options)

    def forward(self, batch: Any, rows: Any) -> Tensor:
        x, y = (batch.inputs, batch.targets) if self.has_words else (batch.features, batch.labels)
        goes_on = self.tensor(rows[:, START, None] > 0)
        hidden, state = self.lstm(
            self.embed(self.padded(x, batch.layout, time_first=True)),
            self.carried and tuple(part.detach() * goes_on for part in self.carried),
        )
        self.carried = state if self.settings.batch.window else None
        scored = self.tensor(places(batch.layout, time_first=True)[y >= 0])
        logits = self.output(hidden.flatten(0, 1)[scored])
        loss = F.cross_entropy(logits, self.tensor(y[y >= 0]), reduction="sum")
        return loss / batch.counts[self.settings.train.divisor]


class PeepholeLayers(nn.Module):
    """Projected LSTM layers with peepholes, called as `nn.LSTM` is."""

    def __init__(
        self, inputs: int, width: int, layers: int, dropout: float, proj_size: int
    ) -> None:
        super().__init__()
        sizes = [inputs] + [proj_size] * (layers - 1)
        self.incoming = nn.ModuleList(nn.Linear(size, 4 * width) for size in sizes)
        self.recurrent = nn.ModuleList(nn.Linear(proj_size, 4 * width, False) for _ in sizes)
        self.projections = nn.ModuleList(nn.Linear(width, proj_size, False) for _ in sizes)
        self.peepholes = nn.Parameter(torch.zeros(layers, 3, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
        finals = []
        for layer, (peep_i, peep_f, peep_o) in enumerate(self.peepholes):
            h = state[0][layer] if state else x.new_zeros(x.shape[1], self.recurrent[0].in_features)
            c = state[1][layer] if state else x.new_zeros(x.shape[1], len(peep_i))
            outputs = []
            for gates in self.incoming[layer](self.dropout(x) if layer else x):
                i, f, g, o = (gates + self.recurrent[layer](h)).chunk(4, 1)
                c = f.addcmul(peep_f, c).sigmoid() * c + i.addcmul(peep_i, c).sigmoid() * g.tanh()
                h = self.projections[layer](o.addcmul(peep_o, c).sigmoid() * c.tanh())
                outputs.append(h)
            x = torch.stack(outputs)
            finals.append((h, c))
        return x, tuple(map(torch.stack, zip(*finals, strict=True)))


class PeepholeModel(LSTMModel):
    """`acoustic`."""

    def make_layers(self, *sizes: int, **options: Any) -> nn.Module:
        return PeepholeLayers(*sizes, **options)


class CharacterModel(Stock):
    """`char-lm`, whose output is read from all the layers through gates."""

    def __init__(self, builder: Any, assets: Any) -> None:
        super().__init__()
        shape = builder.settings.model
        self.embed = nn.Embedding(len(assets), shape.embedding)
        sizes = [shape.embedding] + [shape.width] * (shape.layers - 1)
        self.layers = nn.ModuleList(nn.LSTM(size, shape.width) for size in sizes)
        self.dropout = nn.Dropout(shape.dropout)
        self.readout = nn.Linear(shape.layers * shape.width, shape.readout)
        self.gates = nn.Linear(shape.layers * shape.width, shape.layers)
        self.output = nn.Linear(shape.readout, len(assets))
        self.carried = [None] * shape.layers

    def forward(self, batch: Any, _: Any) -> Tensor:
        x, outputs = self.embed(self.padded(batch.inputs, batch.layout, time_first=True)), []
        for height, layer in enumerate(self.layers):
            x, state = layer(x, self.carried[height])
            self.carried[height] = tuple(part.detach() for part in state)
            outputs.append(x := self.dropout(x))
        real = self.tensor(places(batch.layout, time_first=True))
        y = torch.stack(outputs, 2).flatten(0, 1)[real]
        gated = y * self.gates(y.flatten(1)).sigmoid()[:, :, None]
        logits = self.output(self.readout(gated.flatten(1)).relu())
        return F.cross_entropy(logits, self.tensor(batch.targets))


class HierarchicalModel(Stock):
    """The HM-LSTM as seqloom has it, but with the cell in ordinary autograd operations."""

    def __init__(self, builder: Any, assets: Any) -> None:
        super().__init__()
        self.task = builder.build(assets).task()
        self.model = self.task.model
        self.model.hmlstm.run_kernels = self.model.hmlstm.reference
        self.carried = {}

    def forward(self, batch: Any, _: Any) -> Tensor:
        sums, state = self.task.loss(batch, self.carried)
        self.carried = {layer: value.detach() for layer, value in state.items()}
        return sums["loss"] / batch.counts["examples"]

    def after_update(self) -> None:
        self.task.after_update()


class GNMT(Stock):
    """`gnmt`, with the lowest layer of the encoder reading both ways."""

    def __init__(self, builder: Any, assets: Any) -> None:
        super().__init__()
        self.settings = builder.settings
        width, layers = self.settings.model.width, self.settings.model.layers
        self.embed = nn.Embedding(len(assets), width)
        sizes = [width, 2 * width] + [width] * (layers - 2)
        self.encoder = nn.ModuleList(
            nn.LSTM(size, width, bidirectional=height == 0) for height, size in enumerate(sizes)
        )
        self.cell = nn.LSTMCell(2 * width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.decoder = nn.ModuleList(nn.LSTM(2 * width, width) for _ in sizes[1:])
        self.dropout = nn.Dropout(self.settings.model.dropout)
        self.output = nn.Linear(width, len(assets))
        self.output.weight = self.embed.weight

    def forward(self, batch: Any, _: Any) -> Tensor:
        lengths = torch.from_numpy(batch.source_layout.lengths)
        source = self.dropout(self.embed(self.padded(batch.source, batch.source_layout, True)))
        x, states = pack_padded_sequence(source, lengths, enforce_sorted=False), []
        for layer in self.encoder:
            x, state = layer(x)
            x = x._replace(data=self.dropout(x.data))
            states.append(tuple(part[-1:] for part in state))
        values = pad_packed_sequence(x, batch_first=True)[0][:, None]
        keys = self.key(values)
        values = values.to(keys.dtype)
        real = self.tensor(torch.arange(int(lengths.max())) < lengths[:, None])[:, None, None]

        state = tuple(part[0] for part in states[0])
        context, outputs, contexts = torch.zeros_like(state[0]), [], []
        for y in self.dropout(self.embed(self.padded(batch.inputs, batch.target_layout, True))):
            state = self.cell(torch.cat([y, context], 1), state)
            query = state[0][:, None, None]
            context = F.scaled_dot_product_attention(query, keys, values, real).flatten(1)
            outputs.append(state[0])
            contexts.append(context)
        y, context = torch.stack(outputs), torch.stack(contexts)
        for layer, state in zip(self.decoder, states[1:], strict=True):
            y = y + self.dropout(layer(torch.cat([y, context], 2), state)[0])
        real = self.tensor(places(batch.target_layout, time_first=True))
        logits = self.output(y.flatten(0, 1)[real])
        smoothing = self.settings.train.label_smoothing
        return F.cross_entropy(logits, self.tensor(batch.targets), label_smoothing=smoothing)
