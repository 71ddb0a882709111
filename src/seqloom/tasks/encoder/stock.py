"""The other published encoders, as stock modules of transformers with BERT's interface."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from seqloom.data.layout import Indices
from seqloom.errors import InputError
from seqloom.kernels.devices import take
from seqloom.nn.layers import Embedding
from seqloom.nn.stages import Stages
from seqloom.pretrained.stock import make_stock, run_stock
from seqloom.tasks.encoder.model import BertEncoder, SequenceBatch
from seqloom.tasks.encoder.settings import BertModelSettings


class Architecture(NamedTuple):
    name: str
    """What the names of its classes begin with."""
    counts_from_padding: bool = False
    """Whether its first position comes after the id of its padding."""


ARCHITECTURES = {
    "distilbert": Architecture("DistilBert"),
    "roberta": Architecture("Roberta", True),
    "xlm-roberta": Architecture("XLMRoberta", True),
    "mpnet": Architecture("MPNet", True),
    "modernbert": Architecture("ModernBert"),
}


def first_position(config: dict[str, Any]) -> int:
    is_shifted = ARCHITECTURES[config["model_type"]].counts_from_padding
    return (config.get("pad_token_id") or 0) + 1 if is_shifted else 0


class StockEncoder(nn.Module):
    parts = ("body",)

    def __init__(self, whole: Any, config: dict[str, Any]) -> None:
        """`whole` is the stock module, which may have a head."""
        super().__init__()
        self.body = whole.base_model
        self.body.pooler = None
        self.prefix = whole.base_model_prefix
        """What the library puts before the names of the body's weights, in a model with a head."""
        self._first_position = first_position(config)
        embedding = Embedding(self.body.get_input_embeddings().weight)
        self.body.set_input_embeddings(embedding)
        self.words = next(name for name, x in self.named_modules() if x is embedding)

    def forward(self, batch: SequenceBatch) -> Tensor:
        """Return the last layer's output, as (positions, width)."""
        vectors = self.get_submodule(self.words)(batch.ids)
        return run_stock(self.body, vectors, batch.layout, self._first_position)

    def output_at(self, batch: SequenceBatch, places: Indices) -> Tensor:
        return take(self(batch), places)

    def stages(self) -> Stages:
        raise InputError("it is a module of transformers; give each rank the whole of it")


Encoder = BertEncoder | StockEncoder


def make_encoder(
    config: dict[str, Any] | None, tokens: int, settings: BertModelSettings
) -> Encoder:
    """Make one without a head: the stock module of that configuration, or else our BERT."""
    if config:
        return StockEncoder(
            make_stock(
                "AutoModel",
                config,
                settings.dropout,
                settings.attention_dropout_rate,
                vocab_size=tokens,
            ),
            config,
        )
    model = BertEncoder(tokens, settings)
    model.draw_weights(settings.local_start)
    return model
