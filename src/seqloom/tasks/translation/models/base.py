"""What the two translation models have in common."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor, nn

from seqloom.data.layout import Floats, Layout
from seqloom.kernels.devices import to_device
from seqloom.nn.layers import OutputProjection, normal_matrix
from seqloom.search.beam import DecoderStep
from seqloom.tasks.translation.corpus.pairs import PairBatch

_LEAST_ATTENTION = 1e-9


class EncoderDecoder(nn.Module, ABC):
    """A model whose `forward(batch)` gives what `output` predicts each target token from.

    If the batch has an alignment, the `alignment_loss` of the guided attention comes with it.
    """

    layout: ClassVar[type[Layout]]
    """How its batches are laid out."""
    output: OutputProjection

    @abstractmethod
    def start_decoding(self, batch: PairBatch) -> DecoderStep:
        """Encode the batch's sources, and return the decoder that search steps through."""

    @abstractmethod
    def alignment(self, batch: PairBatch) -> Tensor:
        """For a batch of one pair, return the attention as (target positions, source positions)."""


def alignment_loss(weights: Tensor, alignment: Floats) -> Tensor:
    """Return, as (1, 1), the cross-entropy of an attention with an alignment (Garg et al., 2019).

    Both are (pairs, target places, source places).
    """
    losses = -to_device(alignment, weights.device) * (weights + _LEAST_ATTENTION).log()
    return losses.sum().view(1, 1)


def embedding_matrices(
    tokens: int, width: int, std: float, tied: bool
) -> tuple[nn.Parameter, nn.Parameter, nn.Parameter]:
    """Draw the weights of the source's embedding, the target's, and the output layer."""
    source = normal_matrix(tokens, width, std)
    if tied:
        return source, source, source
    return source, normal_matrix(tokens, width, std), normal_matrix(tokens, width, std)
