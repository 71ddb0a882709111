"""How a published translation model is fine-tuned, and how the rows that it gains begin."""

import unicodedata

import torch

from seqloom.pretrained.tuning import HIGHEST_RATE, Shape, tuning_for
from seqloom.runs.weights import Weights
from seqloom.settings.schema import Flat
from seqloom.tasks.translation.published.architecture import Architecture
from seqloom.tasks.translation.settings import TransformerModelSettings
from seqloom.tasks.translation.text.tokenizer import PairTokenizer

_T5_GAIN = 20
"""T5's weights are about so much larger than those of the models that the rule was made for."""
_ROWS_BY_TOKEN = "source_embedding.tokens.weight", "output.weight", "output.bias"
_LIKENESS = 0.7


def shape_of(model: TransformerModelSettings, architecture: Architecture) -> Shape:
    layers = model.layers + architecture.decoder_layers
    return Shape(layers, model.width, model.ffn, architecture.tokens)


def implied_by_published(
    model: TransformerModelSettings, architecture: Architecture, chosen: Flat
) -> Flat:
    implied = tuning_for(shape_of(model, architecture), chosen)
    gain = _T5_GAIN if architecture.family == "t5" and implied["train.tune"] == "all" else 1
    return implied | {
        "optimizer.lr": min(float(f"{implied['optimizer.lr'] * gain:.2g}"), HIGHEST_RATE),
        "schedule.name": "linear",
        "model.dropout": 0,
        "train.guided_alignment": 0,
        "train.subword_dropout": 0,
        "train.epochs": 5,
        "train.validate_epochs": 3,
        "train.final": "last",
    }


@torch.no_grad()
def with_new_rows(weights: Weights, live: Weights, tokenizer: PairTokenizer, known: int) -> Weights:
    """Give each token past those that are `known` a row of its own.

    The rows may be frozen, so they must differ from the start. A letter's is near that of the same
    letter without its accent.
    """
    ids = {symbol: index for index, symbol in enumerate(tokenizer.symbols[:known])}
    bases = [
        ids.get(unicodedata.normalize("NFKD", x)[0]) if len(x) == 1 else None
        for x in tokenizer.symbols[known:]
    ]
    grown = dict(weights)
    for name in _ROWS_BY_TOKEN:
        if bases and name in live and name in weights and len(weights[name]) == known:
            old = weights[name].float()
            mean, spread = old.mean(0), old.std(0)
            generator = torch.Generator().manual_seed(known)
            own = spread * torch.randn(len(bases), *old.shape[1:], generator=generator)
            for row, base in enumerate(bases):
                if base is not None:
                    own[row] = _LIKENESS * (old[base] - mean + own[row])
            grown[name] = torch.cat([old, mean + own])
    return grown
