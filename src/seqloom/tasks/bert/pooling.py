"""From the encoder's output for each token to one vector for the text."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import RowMajor
from seqloom.errors import InputError
from seqloom.files import read_json, read_json_object, read_optional_object
from seqloom.nn.indexing import take, to_device

FILES = ["modules.json", "sentence_bert_config.json", "*Pooling/config.json"]
"""Where a model of sentence-transformers says how it pools."""

_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")
_OLD_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def _reduced(x: Tensor, layout: RowMajor, how: str) -> Tensor:
    rows = to_device(layout.rows, x.device)[:, None].expand_as(x)
    empty = x.new_empty(len(layout.lengths), x.shape[1])
    return empty.scatter_reduce_(0, rows, x, how, include_self=False)


def _weighted_sum(x: Tensor, layout: RowMajor, weights: object) -> Tensor:
    return _reduced(x * x.new_tensor(weights)[:, None], layout, "sum")


_MODES: dict[str, Callable[[Tensor, RowMajor], Tensor]] = {
    "cls": lambda x, layout: take(x, layout.offsets[:-1]),
    "lasttoken": lambda x, layout: take(x, layout.offsets[1:] - 1),
    "max": lambda x, layout: _reduced(x, layout, "amax"),
    "mean": lambda x, layout: _reduced(x, layout, "mean"),
    "mean_sqrt_len_tokens": lambda x, layout: _weighted_sum(
        x, layout, layout.lengths[layout.rows] ** -0.5
    ),
    "weightedmean": lambda x, layout: _weighted_sum(
        x, layout, 2 * (layout.times + 1) / (layout.lengths * (layout.lengths + 1))[layout.rows]
    ),
}


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    """Their results are joined side by side."""
    max_length: int | None = None
    lower_case: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the configuration of sentence-transformers, if the folder has one."""
        path = folder / "modules.json"
        if not path.is_file():
            return cls()
        try:
            folders = {x["type"].rpartition(".")[2]: Path(x["path"]).name for x in read_json(path)}
            if unknown := folders.keys() - _KNOWN_MODULES:
                raise InputError(f"{path} has a {min(unknown)} module, which `embed` cannot apply")
            path = folder / folders["Pooling"] / "config.json"
            config = read_json_object(path)
            old = [mode for key, mode in _OLD_KEYS.items() if config.get(key)]
            given = config.get("pooling_mode") or old or "mean"
            modes = (given,) if isinstance(given, str) else tuple(given)
            if unknown := set(modes) - _MODES.keys():
                raise InputError(f"{path}: `embed` does not know the pooling {unknown.pop()!r}")
            path = folder / "sentence_bert_config.json"
            options = read_optional_object(path)
            path = folder / "tokenizer_config.json"  # where newer versions keep the limit
            of_tokenizer = read_optional_object(path)
            longest = options.get("max_seq_length") or of_tokenizer.get("model_max_length")
            return cls(modes, longest and max(int(longest), 3), bool(options.get("do_lower_case")))
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not as sentence-transformers writes it") from error

    def __call__(self, x: Tensor, layout: RowMajor) -> Tensor:
        """Map (positions, width) to a vector of length 1 for each sequence."""
        return F.normalize(torch.cat([_MODES[mode](x, layout) for mode in self.modes], dim=1))
