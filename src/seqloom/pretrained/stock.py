"""A stock module of transformers, with our linear layers, dropout and attention inside it.

It keeps its own code and the names of its weights, so it is its own reference.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from seqloom.data.layout import RowMajor
from seqloom.errors import InputError, import_extra
from seqloom.kernels.cpu.dropout import dropout
from seqloom.kernels.cpu.linear import linear
from seqloom.kernels.devices import pad, to_device, unpad
from seqloom.nn.attention import attend
from seqloom.nn.layers import Linear

_PACKED = "seqloom"
_PADDED = ("mpnet",)
"""The architectures whose attention cannot be replaced."""


def library() -> Any:
    return import_extra("transformers", "pretrained")


@contextmanager
def blaming(origin: object) -> Iterator[None]:
    """Put down to a stranger's files whatever the library raises over them."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"transformers cannot use {origin}: {reason}") from error


def complete_config(given: dict[str, Any]) -> dict[str, Any]:
    """Give each key of the architecture its value, and drop the rest, which may name code."""
    make = library().AutoConfig.for_model
    own = make(given["model_type"]).to_dict().keys() - library().PreTrainedConfig().to_dict().keys()
    config = json.loads(make(**_without_choice_of_code(given)).to_json_string(use_diff=False))
    return {key: config[key] for key in ["model_type", *sorted(own)] if key in config}


def make_stock(
    auto_class: str,
    config: dict[str, Any],
    dropout: float,
    attention_dropout: float = 0.0,
    **changes: Any,
) -> Any:
    """Make the module that such a class as `AutoModel` would. Its weights are left unset."""
    transformers = library()
    transformers.AttentionInterface.register(_PACKED, _attend_packed)
    rates = {
        key: attention_dropout if "attention" in key else dropout
        for key in config
        if "dropout" in key
    }
    attention = "eager" if config.get("model_type") in _PADDED else _PACKED
    without_drawing = import_extra("transformers.initialization", "pretrained").no_init_weights
    with blaming("the model's configuration"), without_drawing():
        module = getattr(transformers, auto_class).from_config(
            transformers.AutoConfig.for_model(**_without_choice_of_code(config) | rates | changes),
            attn_implementation=attention,
            trust_remote_code=False,
        )
    for layer in module.modules():
        layer.__class__ = _OURS.get(type(layer), type(layer))
    return module


def stock_tokenizer(folder: Path, name: str) -> Any:
    """Return the `tokenizers.Tokenizer` that the library makes of a model's files."""
    with blaming(f"the tokenizer of {name}"):
        load = library().AutoTokenizer.from_pretrained
        return load(folder, trust_remote_code=False, local_files_only=True).backend_tokenizer


def runs_packed(config: dict[str, Any]) -> bool:
    return config["model_type"] not in _PADDED


def run_stock(body: Any, x: Tensor, layout: RowMajor, first_position: int) -> Tensor:
    """Map the tokens' vectors, as (positions, width), to the last layer's."""
    if body.config.model_type in _PADDED:
        mask = to_device(layout.mask, x.device)
        return unpad(body(inputs_embeds=pad(x, layout), attention_mask=mask)[0], layout)
    positions = to_device(layout.times + first_position, x.device)
    return body(inputs_embeds=x[None], position_ids=positions[None], layout=layout)[0][0]


def _attend_packed(
    _module: nn.Module,
    *inputs: Tensor,
    layout: RowMajor,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_others: Any,
) -> tuple[Tensor, None]:
    """The library takes the batch for one long sequence: (1, heads, positions, head size)."""
    _, heads, _, size = inputs[0].shape
    q, k, v = (x.squeeze(0).transpose(0, 1).flatten(1) for x in inputs[:3])
    if scaling != size**-0.5:
        q = q * (scaling * size**0.5)
    mixed = attend([q, k, v], layout, layout, heads, rate=dropout, window=sliding_window or 0)
    return mixed.view(1, -1, heads, size), None


class _Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)


class _Convolution(nn.Conv1d):
    def forward(self, x: Tensor) -> Tensor:
        """A plain one is a linear layer over patches. Its result has a step's channels together."""
        if (self.groups, self.padding, self.dilation) != (1, (0,), (1,)):
            return super().forward(x)
        patches = x.mT.unfold(1, self.kernel_size[0], self.stride[0]).flatten(2)
        return linear(patches, self.weight.flatten(1), self.bias).mT


_OURS: dict[type, type] = {nn.Linear: Linear, nn.Dropout: _Dropout, nn.Conv1d: _Convolution}


def _without_choice_of_code(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in config.items()
        if not (key.startswith("_") or key.endswith("_implementation") or key == "auto_map")
    }
