"""Small layers that several models use, and the ways in which weights start."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.layout import Ids
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.linear import linear
from seqloom.kernels.cpu.norm import rms_norm
from seqloom.kernels.devices import to_device
from seqloom.kernels.gpu.norm import fused_norm, suits_fused_norm
from seqloom.kernels.loss import Loss, linear_cross_entropy
from seqloom.settings.recipe import Initialiser


def normal_matrix(rows: int, columns: int, std: float) -> nn.Parameter:
    """Draw the weight of an `Embedding` or an `OutputProjection`. Give it to both to tie them."""
    return nn.Parameter(torch.empty(rows, columns).normal_(std=std))


class Linear(nn.Linear):
    """A linear layer that starts with Glorot's weights and a bias of zero."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        nn.init.xavier_uniform_(self.weight)
        if bias:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, rectify: bool = False) -> Tensor:
        return linear(x, self.weight, self.bias, rectify)


class LayerNorm(nn.LayerNorm):
    """PyTorch's, but for large batches on a GPU."""

    def forward(self, x: Tensor) -> Tensor:
        if suits_fused_norm(x):
            return fused_norm(x, self.weight, self.bias, self.eps)
        return super().forward(x)


class RMSNorm(nn.Module):
    """Divides each row by its root mean square (Zhang and Sennrich, 2019)."""

    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.epsilon)


class Embedding(nn.Module):
    """Looks up a vector for each id, and applies dropout to it."""

    def __init__(self, weight: nn.Parameter, dropout: float = 0.0) -> None:
        super().__init__()
        self.weight = weight  # (vocabulary, width)
        self.dropout = dropout

    def forward(self, ids: Ids) -> Tensor:
        """Map (positions,) to (positions, width)."""
        vectors = F.embedding(to_device(ids, self.weight.device), self.weight)
        vectors = vectors.float() if vectors.itemsize == 2 else vectors  # frozen ones may be so
        return dropout(vectors, self.dropout, self.training)


class OutputProjection(nn.Module):
    """The linear layer from hidden states to the logits of the classes."""

    def __init__(self, weight: nn.Parameter, bias: bool = True) -> None:
        super().__init__()
        self.weight = weight  # (classes, width)
        self.bias = nn.Parameter(torch.zeros(len(weight))) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        """Map (positions, width) to (positions, classes)."""
        return linear(x, self.weight, self.bias)

    def cross_entropy(self, x: Tensor, targets: Ids, smoothing: float = 0.0) -> Loss:
        """Score the logits against the targets, without ever holding all of them."""
        exact = torch.promote_types(self.weight.dtype, torch.float32)
        weight = self.weight if compiles(x) else self.weight.to(exact)
        bias = weight.new_zeros(len(weight), dtype=exact) if self.bias is None else self.bias
        return linear_cross_entropy(x, weight, bias, to_device(targets, x.device), smoothing)


@torch.no_grad()
def initialise(model: nn.Module, method: Initialiser, scale: float) -> None:
    """Draw every weight matrix anew. Biases, gains and peepholes keep their start."""
    for weight in model.parameters():
        if weight.dim() < 2 or method == "default":
            continue
        if method == "normal":
            weight.normal_(std=scale)
        else:
            bound = scale if method == "uniform" else (2 * scale / sum(weight.shape)) ** 0.5
            weight.uniform_(-bound, bound)
