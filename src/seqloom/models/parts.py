"""Small pieces that several models use."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.arrays import Ints
from seqloom.nn.indexing import to_device
from seqloom.nn.loss import Loss, linear_cross_entropy


def table(entries: int, width: int, std: float) -> nn.Parameter:
    """An embedding or output matrix. Optimisers know it from a layer's matrix by its name."""
    return nn.Parameter(torch.empty(entries, width).normal_(std=std))


def look_up(table: Tensor, ids: Ints) -> Tensor:
    return F.embedding(to_device(ids, table.device), table)


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """A linear layer with Glorot's weights and no initial bias."""
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Softmax(nn.Module):
    """An output layer. Give it an embedding's table to tie the two."""

    def __init__(self, table: nn.Parameter) -> None:
        super().__init__()
        self.table, self.bias = table, nn.Parameter(torch.zeros(len(table)))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.table, self.bias)

    def loss(self, x: Tensor, targets: Ints, smoothing: float = 0.0) -> Loss:
        return linear_cross_entropy(
            x, self.table, self.bias, to_device(targets, x.device), smoothing
        )
