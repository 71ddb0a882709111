"""Small weights that learn beside frozen ones. A finished model has them merged into those."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.data.layout import Ids
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.cpu.linear import linear
from seqloom.kernels.devices import to_device
from seqloom.nn.layers import Embedding, Linear
from seqloom.runs.weights import Weights


class LoRA(nn.Module):
    """A linear layer whose weight is changed by a product of low rank (Hu et al., 2022)."""

    def __init__(self, layer: Linear, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        outputs, inputs = layer.weight.shape
        self.weight, self.bias = layer.weight, layer.bias
        drawn = torch.randn(rank, inputs, generator=generator) / inputs**0.5
        self.lora_a = nn.Parameter(drawn.to(self.weight))
        self.lora_b = nn.Parameter(self.weight.new_zeros(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias) + linear(linear(x, self.lora_a), self.lora_b)


class TunedRows(Embedding):
    """Frozen embeddings, of which some rows learn a change, at a multiple of the learning rate.

    A corpus has few of a large vocabulary's tokens, and the others would get no gradient.
    """

    tuned_ids: Tensor
    tuned_rate: Tensor

    def __init__(self, embedding: Embedding, ids: Tensor, rate: float) -> None:
        """The ids are in order."""
        super().__init__(embedding.weight, embedding.dropout)
        self.weight.requires_grad_(False)
        self.register_buffer("tuned_ids", ids.clone())
        self.register_buffer("tuned_rate", self.weight.new_tensor(rate))
        self.tuned_rows = nn.Parameter(self.weight.new_zeros(len(ids), self.weight.shape[1]))

    def forward(self, ids: Ids) -> Tensor:
        tokens = to_device(ids, self.weight.device)
        rows = torch.searchsorted(self.tuned_ids[:-1], tokens.contiguous())
        rates = (self.tuned_ids[rows] == tokens) * self.tuned_rate
        changes = F.embedding(rows, self.tuned_rows) * rates[:, None]
        return dropout(F.embedding(tokens, self.weight) + changes, self.dropout, self.training)


def add_lora(body: nn.Module, rank: int, seed: int) -> None:
    """Freeze the module, and give each of its linear layers an adapter."""
    body.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, layer in list(body.named_modules()):
        if isinstance(layer, Linear):
            body.set_submodule(name, LoRA(layer, rank, generator))


@torch.no_grad()
def merged(weights: Mapping[str, Tensor]) -> Weights:
    """Return the weights of the same model without adapters."""
    plain = {
        name: weight
        for name, weight in weights.items()
        if not name.rpartition(".")[2].startswith(("lora_", "tuned_"))
    }
    for name, own in weights.items():
        layer, _, part = name.rpartition(".")
        if part == "lora_a":
            frozen = plain[f"{layer}.weight"]
            plain[f"{layer}.weight"] = frozen + weights[f"{layer}.lora_b"] @ own
        elif part == "tuned_ids":
            changes = weights[f"{layer}.tuned_rows"] * weights[f"{layer}.tuned_rate"]
            plain[f"{layer}.weight"] = plain[f"{layer}.weight"].index_add(0, own, changes)
    return plain
