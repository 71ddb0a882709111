"""The recogniser of `ctc`, in PyTorch's own convolutions."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from stock import Stock

_CHANNELS = 32
_TAPS = 15


class Layer(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.gated = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU())
        self.filters = nn.Conv1d(width, width, _TAPS, padding="same", groups=width, bias=False)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width), nn.Dropout(dropout)
        )
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        x = x + self.mix(self.filters((self.gated(x) * real).mT).mT)
        return x + self.feed_forward(x)


class Recogniser(Stock):
    def __init__(self, builder: Any, assets: Any) -> None:
        super().__init__()
        shape, self.bins = builder.settings.model, builder.settings.features.bins
        self.blank = assets.blank_id
        self.front = nn.Sequential(
            nn.Conv2d(shape.stack, _CHANNELS, (3, 5), stride=(1, 2), padding=(1, 2)),
            nn.ReLU(),
            nn.Conv2d(_CHANNELS, _CHANNELS, (1, 4), stride=(1, 2), padding=(0, 1)),
            nn.ReLU(),
        )
        self.projection = nn.Sequential(
            nn.Linear(self.bins // 4 * _CHANNELS, shape.width), nn.Dropout(shape.dropout)
        )
        self.layers = nn.ModuleList(Layer(shape.width, shape.dropout) for _ in range(shape.layers))
        self.output = nn.Sequential(
            nn.LayerNorm(shape.width), nn.Linear(shape.width, len(assets.tokenizer))
        )

    def forward(self, batch: Any, _: Any) -> Tensor:
        x = self.padded(batch.features, batch.layout).unflatten(2, (-1, self.bins))
        x = self.projection(self.front(x.transpose(1, 2)).transpose(1, 2).flatten(2))
        real = self.tensor(batch.by_utterance.mask)[:, :, None]
        for layer in self.layers:
            x = layer(x, real)
        return F.ctc_loss(
            self.output(x).float().log_softmax(2).transpose(0, 1),
            self.tensor(batch.targets),
            batch.steps.tolist(),
            batch.target_lengths.tolist(),
            self.blank,
            zero_infinity=True,
        )
