"""Each job as a PyTorch user would write it, with the same shape, dropout and optimiser.

Batches are padded to their longest member only, and the LSTMs' output layer skips the padding.
"""

from collections.abc import Callable
from typing import Any

import torch
from jobs import JOBS
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.plans import START
from seqloom.nn.indexing import pad
from sides import brief, take_turns
from sides.device import lowered, wait

Update = Callable[[Any, Any], int]


def descending(model: nn.Module, settings: Any) -> Callable[[Tensor], None]:
    weights, chosen = list(model.parameters()), settings.optimizer
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[
        chosen.name
    ]
    optimizer = kind(weights, lr=chosen.lr, weight_decay=chosen.weight_decay, fused=True)

    def descend(loss: Tensor) -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=False):
            loss.backward()
        if settings.train.clip_norm:
            nn.utils.clip_grad_norm_(weights, settings.train.clip_norm)
        optimizer.step()

    return descend


def stock_lstm(builder: Any, assets: Any, device: str) -> Update:
    settings = builder.settings
    shape = settings.model
    words = settings.task == "word-lm"
    inputs = shape.embedding or shape.width if words else len(assets.mean)
    classes = len(assets) if words else len(assets.counts)
    projection = 0 if words else shape.projection
    embed = nn.Identity()
    if words:
        embed = nn.Sequential(
            nn.Embedding(classes, inputs), nn.Dropout(shape.dropout * shape.embedding_dropout)
        )
    lstm = nn.LSTM(inputs, shape.width, shape.layers, dropout=shape.dropout, proj_size=projection)
    output = nn.Sequential(nn.Dropout(shape.dropout), nn.Linear(projection or shape.width, classes))
    descend, carried = descending(nn.ModuleList([embed, lstm, output]).to(device), settings), None

    def update(batch: Any, rows: Any) -> int:
        nonlocal carried
        x, y = (batch.inputs, batch.targets) if words else (batch.features, batch.labels)
        x, y = (
            pad(torch.from_numpy(a), batch.layout).transpose(0, 1).contiguous().to(device)
            for a in (x, y + 1)
        )
        goes_on = torch.from_numpy(rows[:, START, None] > 0).to(device)
        hidden, state = lstm(
            embed(x), carried and tuple(part.detach() * goes_on for part in carried)
        )
        carried, real = state if settings.batch.window else None, y > 0
        loss = F.cross_entropy(output(hidden[real]), y[real] - 1, reduction="sum")
        descend(loss / batch.counts[settings.train.divisor])
        return batch.counts["tokens"]

    return update


def autograd_hmlstm(builder: Any, assets: Any, device: str) -> Update:
    task = builder.build(assets).task()
    model = task.model.to(device)
    model.hmlstm.run_kernels = model.hmlstm.reference
    descend = descending(model, builder.settings)
    carried = {}

    def update(batch: Any, _: Any) -> int:
        sums, state = task.loss(batch, carried)
        carried.update({layer: value.detach() for layer, value in state.items()})
        descend(sums["loss"] / batch.counts["examples"])
        task.after_update()
        return batch.counts["tokens"]

    return update


def transformers_bert(builder: Any, assets: Any, device: str) -> Update:
    from transformers import BertConfig, BertForPreTraining

    from seqloom.tasks.bert.hub_format import SHAPE

    settings = builder.settings.flat()
    config = BertConfig(
        vocab_size=len(assets.tokenizer),
        **{theirs: settings[ours] for ours, theirs in SHAPE.items()},
    )
    model = BertForPreTraining(config).to(device).train()
    descend = descending(model, builder.settings)

    def update(batch: Any, rows: Any) -> int:
        labels = torch.zeros(len(batch.ids), dtype=torch.int64)
        order = torch.full((len(rows),), -100)
        labels[batch.chosen] = torch.from_numpy(batch.targets) + 100
        order[batch.paired] = torch.from_numpy(batch.labels)
        inputs = {
            "input_ids": pad(torch.from_numpy(batch.ids), batch.layout),
            "token_type_ids": pad(torch.from_numpy(batch.segments), batch.layout),
            "attention_mask": torch.from_numpy(batch.layout.mask).long(),
            "labels": pad(labels, batch.layout) - 100,
            "next_sentence_label": order,
        }
        descend(model(**{name: x.to(device) for name, x in inputs.items()}).loss)
        return batch.counts["tokens"]

    return update


MODELS = {"lstm": stock_lstm, "hmlstm": autograd_hmlstm, "bert": transformers_bert}

if __name__ == "__main__":
    told = brief()
    builder, assets, splits = JOBS[told.job].build(told.device)
    update = MODELS[told.model](builder, assets, told.device)
    batches = ((splits.train.collate(rows, 0), rows) for rows in splits.train.plan())
    arithmetic = lowered()

    def step() -> int:
        with arithmetic:
            return update(*next(batches))

    take_turns(step, wait)
