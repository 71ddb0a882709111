"""An encoder with a layer that labels."""

from typing import Any

import torch
from torch import Tensor, nn

from seqloom.data.layout import Indices
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.devices import take
from seqloom.nn.layers import Linear, OutputProjection
from seqloom.pretrained.stock import library, make_stock
from seqloom.tasks.encoder.labels.examples import Outputs
from seqloom.tasks.encoder.labels.settings import LabelModelSettings
from seqloom.tasks.encoder.model import BertEncoder, SequenceBatch
from seqloom.tasks.encoder.pooling import reduced
from seqloom.tasks.encoder.stock import StockEncoder


class Head(nn.Module):
    """For a whole text, it reads `[CLS]`. For a word, it reads the first piece.

    A subclass's `forward` maps the encoder's output at those places to what `output` reads.
    """

    def __init__(self, outputs: Outputs, settings: LabelModelSettings, pools: bool) -> None:
        super().__init__()
        self.pools = pools
        self.rate = settings.head_rate
        self.scale = outputs.scale
        offsets = outputs.offsets or [0.0] * len(outputs.labels)
        self.offsets = nn.Buffer(torch.tensor(offsets, dtype=torch.float64), persistent=False)

    def add_output(self, width: int) -> None:
        self.output = OutputProjection(nn.Parameter(torch.empty(len(self.offsets), width)))
        self.reset()

    @torch.no_grad()
    def reset(self) -> None:
        """Start with no opinion, so that the first gradients cannot spoil a trained encoder."""
        for name, weight in self.named_parameters():
            weight.zero_()
            if name.endswith("weight") and not name.startswith("output."):
                (weight if weight.dim() == 1 else weight.diagonal()).fill_(1)

    def logits(self, x: Tensor) -> Tensor:
        """Map the encoder's output at some places to (places, labels), or to the number."""
        return self.offsets.add(self.output(self(x)), alpha=self.scale)

    def plain_output(self, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of a linear layer that gives the logits by itself."""
        bias = self.output.get_parameter("bias") * self.scale + self.offsets
        return self.output.weight * (self.rate * self.scale / temperature), bias / temperature

    @torch.no_grad()
    def take_over(self, other: "Head", rows: list[int], their_rows: list[int]) -> None:
        """Take another's hidden layers, and give some of the logits as it does."""
        for name, weight in self.named_parameters():
            if not name.startswith("output."):
                weight.copy_(other.get_parameter(name))
        factor = other.rate * other.scale / (self.rate * self.scale)
        self.output.weight[rows] = other.output.weight[their_rows].to(self.offsets) * factor
        bias = other.plain_output()[1][their_rows].to(self.offsets) - self.offsets[rows]
        self.output.get_parameter("bias")[rows] = bias / self.scale


class BertHead(Head):
    def __init__(self, outputs: Outputs, settings: LabelModelSettings, pools: bool) -> None:
        super().__init__(outputs, settings, pools)
        self.pooler = Linear(settings.width, settings.width) if pools else None
        self.dropout = settings.dropout
        self.add_output(settings.width)

    def forward(self, x: Tensor) -> Tensor:
        if self.pooler is not None:
            x = self.pooler(x).tanh()
        return dropout(x, self.dropout, self.training) * self.rate


class StockHead(Head):
    """What is left of a stock module without its body and its last linear layer."""

    def __init__(
        self, whole: Any, outputs: Outputs, settings: LabelModelSettings, pools: bool
    ) -> None:
        super().__init__(outputs, settings, pools)
        whole.set_submodule(whole.base_model_prefix, _NoBody())
        linears = [name for name, x in whole.named_modules() if isinstance(x, Linear)]
        self.stock_output = linears[-1]
        whole.set_submodule(self.stock_output, nn.Identity())
        self.stock = whole
        self.add_output(settings.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.stock(inputs_embeds=x[:, None]).logits.flatten(1) * self.rate


class _NoBody(nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return library().modeling_outputs.BaseModelOutput(inputs_embeds)


class BertLabeller(BertEncoder):
    def __init__(
        self, tokens: int, outputs: Outputs, settings: LabelModelSettings, pools: bool
    ) -> None:
        super().__init__(tokens, settings)
        self.draw_weights(settings.local_start)
        self.head = BertHead(outputs, settings, pools)


class StockLabeller(StockEncoder):
    def __init__(
        self,
        config: dict[str, Any],
        tokens: int,
        outputs: Outputs,
        settings: LabelModelSettings,
        pools: bool,
    ) -> None:
        kind = f"AutoModelFor{'Sequence' if pools else 'Token'}Classification"
        whole = make_stock(
            kind, config, settings.dropout, settings.attention_dropout_rate, vocab_size=tokens
        )
        super().__init__(whole, config)
        self.head = StockHead(whole, outputs, settings, pools)
        self._takes_mean = pools and config.get("classifier_pooling") == "mean"

    def output_at(self, batch: SequenceBatch, places: Indices) -> Tensor:
        if not self._takes_mean:
            return super().output_at(batch, places)
        return take(reduced(self(batch), batch.layout, "mean"), batch.layout.rows[places])


Labeller = BertLabeller | StockLabeller
