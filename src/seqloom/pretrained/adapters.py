"""Small weights that learn beside frozen ones. They can be merged into those."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from seqloom.kernels.cpu.linear import adapted_linear
from seqloom.nn.layers import Linear
from seqloom.runs.weights import Weights


class LoRA(nn.Module):
    """A linear layer whose weight is changed by a product of low rank (Hu et al., 2022)."""

    def __init__(self, layer: Linear, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        outputs, inputs = layer.weight.shape
        self.weight, self.bias = layer.weight, layer.bias
        drawn = torch.randn(rank, inputs, generator=generator) / inputs**0.5
        exact = torch.promote_types(self.weight.dtype, torch.float32)
        self.lora_a = nn.Parameter(drawn.to(self.weight.device, exact))
        self.lora_b = nn.Parameter(self.lora_a.new_zeros(outputs, rank))

    def forward(self, x: Tensor, rectify: bool = False) -> Tensor:
        y = adapted_linear(x, self.weight, self.bias, self.lora_a, self.lora_b)
        return y.relu() if rectify else y


def add_lora(body: nn.Module, rank: int, seed: int) -> None:
    """Freeze the module, and give each of its linear layers an adapter."""
    body.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, layer in list(body.named_modules()):
        if isinstance(layer, Linear):
            body.set_submodule(name, LoRA(layer, rank, generator))


def rank_of(weights: Mapping[str, Tensor]) -> int:
    """Return the rank of the adapters among some weights, or 0 if there are none."""
    return next((len(x) for name, x in weights.items() if name.endswith(".lora_a") and x.dim()), 0)


@torch.no_grad()
def merged(weights: Mapping[str, Tensor]) -> Weights:
    """Return the weights of the same model without adapters."""
    plain = {name: x for name, x in weights.items() if not name.endswith((".lora_a", ".lora_b"))}
    for name in weights:
        if (layer := name.removesuffix(".lora_a")) != name:
            change = weights[f"{layer}.lora_b"] @ weights[name]
            plain[f"{layer}.weight"] = change.add_(weights[f"{layer}.weight"])
    return plain
