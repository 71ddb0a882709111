"""wav2vec 2.0 (Baevski et al., 2020), as a stock module of transformers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.errors import InputError
from seqloom.kernels.devices import to_device
from seqloom.nn.layers import OutputProjection, normal_matrix
from seqloom.nn.stages import Stages, State
from seqloom.pretrained.stock import blaming, make_stock
from seqloom.pretrained.tuning import Shape
from seqloom.tasks.speech.features import FeatureBatch

OUTPUT_RATE = 16
"""The output layer reads its input times this, and so learns a new alphabet that much faster."""


class Wav2Vec2(nn.Module):
    """Its convolutions stay as they are, and take an utterance at a time. Its layers run packed."""

    def __init__(self, config: dict[str, Any], classes: int, dropout: float) -> None:
        super().__init__()
        self.body = make_stock("AutoModel", config, dropout).requires_grad_(False)
        self.body.freeze_feature_encoder()  # or it would ask for the gradient of the samples
        self.body.encoder.layers.requires_grad_(True)
        width = self.body.config.hidden_size
        self.output = OutputProjection(normal_matrix(classes, width, width**-0.5 / OUTPUT_RATE))
        with blaming("the model's configuration"):
            self._overhang = _overhang_of(config)

    def forward(self, batch: FeatureBatch, state: State | None = None) -> tuple[Tensor, State]:
        """Return what `output` classifies each step from, a row a position. There is no state."""
        encoder, layout = self.body.encoder, batch.by_utterance
        samples = to_device(batch.features_by_utterance, self.output.weight.device)
        utterances = samples.to(self.output.weight.dtype).split(layout.lengths.tolist())
        x = torch.cat([self._embed(steps.flatten()) for steps in utterances], dim=1)
        ends_in_norm = self.body.config.do_stable_layer_norm
        x = encoder.dropout(x if ends_in_norm else encoder.layer_norm(x))
        for layer in encoder.layers:
            x = layer(x, layout=layout)
        x = encoder.layer_norm(x) if ends_in_norm else x
        return batch.by_time(x[0]) * OUTPUT_RATE, {}

    def stages(self) -> Stages:
        raise InputError("it is a module of transformers; give each rank the whole of it")

    def _embed(self, samples: Tensor) -> Tensor:
        """Return (1, steps, width)."""
        heard = self.body.feature_extractor(F.pad(samples, (0, self._overhang))[None])
        x, _ = self.body.feature_projection(heard.mT)
        return x + self.body.encoder.pos_conv_embed(x)


def _overhang_of(config: dict[str, Any]) -> int:
    """Count the samples that a step reads beyond its own."""
    reach = stride = 1
    for kernel, own_stride in zip(config["conv_kernel"], config["conv_stride"], strict=True):
        reach += (kernel - 1) * stride
        stride *= own_stride
    return reach - stride


def shape_of(config: dict[str, Any]) -> Shape:
    keys = "num_hidden_layers", "hidden_size", "intermediate_size"
    layers, width, ffn = (int(config[key]) for key in keys)
    return Shape(layers, width, ffn, tokens=0)
