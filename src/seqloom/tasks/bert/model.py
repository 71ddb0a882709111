"""BERT with its two pre-training heads."""

from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.nn.layers import OutputProjection, normal_matrix
from seqloom.nn.linear import Linear
from seqloom.nn.transformer_blocks import BlockShape
from seqloom.tasks.bert.encoder import STD, BertEncoder
from seqloom.tasks.bert.settings import BertModelSettings


class Bert(BertEncoder):
    def __init__(self, tokens: int, settings: BertModelSettings, next_sentence: bool) -> None:
        super().__init__(tokens, settings)
        self.masked_lm = MaskedLMHead(self.embeddings.words.weight, self.shape)
        self.next_sentence = NextSentenceHead(self.shape)
        self.next_sentence.requires_grad_(next_sentence)  # an export needs it even if untrained
        self.draw_weights(settings.local_start)


class MaskedLMHead(nn.Module):
    """Predicts tokens, with the word embeddings as its output layer."""

    def __init__(self, words: nn.Parameter, shape: BlockShape) -> None:
        super().__init__()
        self.transform = Linear(shape.width, shape.width)
        self.norm = shape.norm()
        self.output = OutputProjection(words)

    def forward(self, x: Tensor) -> Tensor:
        """Map the encoder's output at some positions to what `output` predicts them from."""
        return self.norm(F.gelu(self.transform(x)))


class NextSentenceHead(nn.Module):
    """Tells whether a sequence's second part follows its first."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.pooler = Linear(shape.width, shape.width)
        self.output = OutputProjection(normal_matrix(2, shape.width, STD))

    def forward(self, x: Tensor) -> Tensor:
        """Map the encoder's output at each `[CLS]` to what `output` classifies."""
        return self.pooler(x).tanh()
