"""From a text's last layer to its vector, as a configuration of sentence-transformers says."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import Floats, Ints, RowMajor
from seqloom.data.records import Record
from seqloom.errors import InputError, quoted
from seqloom.files import read_json, read_json_object, read_optional_object, write_json
from seqloom.kernels.devices import take, to_device
from seqloom.settings.schema import Count
from seqloom.tasks.encoder.wordpiece import WordPieces

MODULES = "modules.json"
OPTIONAL_FILES = ["sentence_bert_config.json", "config_sentence_transformers.json"]
POOLING_FILES = [MODULES, *OPTIONAL_FILES, "*Pooling/config.json"]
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


def reduced(x: Tensor, layout: RowMajor, how: str) -> Tensor:
    rows = to_device(layout.rows, x.device)[:, None].expand_as(x)
    empty = x.new_empty(len(layout.lengths), x.shape[1])
    return empty.scatter_reduce_(0, rows, x, how, include_self=False)


def _mean(x: Tensor, layout: RowMajor, weights: Floats) -> Tensor:
    totals = np.bincount(layout.rows, weights)[layout.rows]
    return reduced(x * x.new_tensor(weights / totals)[:, None], layout, "sum")


# Each is given the positions that count, and the place that each of those has in its text.
_MODES: dict[str, Callable[[Tensor, RowMajor, Floats], Tensor]] = {
    "cls": lambda x, layout, _: take(x, layout.offsets[:-1]),
    "lasttoken": lambda x, layout, _: take(x, layout.offsets[1:] - 1),
    "max": lambda x, layout, _: reduced(x, layout, "amax"),
    "mean": lambda x, layout, _: reduced(x, layout, "mean"),
    "mean_sqrt_len_tokens": lambda x, layout, _: (
        reduced(x, layout, "sum") * x.new_tensor(layout.lengths**-0.5)[:, None]
    ),
    "weightedmean": _mean,
}

Mode = Literal["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]


@dataclass(frozen=True)
class Pooling(Record):
    file_name = "pooling.json"

    modes: Annotated[tuple[Mode, ...], Field(min_length=1)] = ("mean",)
    """Their results are joined side by side."""
    max_length: Annotated[int, Field(ge=3)] | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    """What may go before a text, by name."""
    default_prompt: str | None = None
    pools_prompt: bool = True
    dimensions: Count | None = None
    """How many of a vector's first numbers are kept."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the configuration of sentence-transformers, if the folder has one."""
        path = folder / MODULES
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
            modes: Any = (given,) if isinstance(given, str) else tuple(given)
            if unknown := set(modes) - _MODES.keys():
                raise InputError(f"{path}: `embed` does not know the pooling {unknown.pop()!r}")
            path = folder / "sentence_bert_config.json"
            options = read_optional_object(path)
            longest = options.get("max_seq_length") or _limit_of_tokenizer(folder)
            longest = longest and max(int(longest), 3)
            path = folder / "config_sentence_transformers.json"
            of_model = read_optional_object(path)
            name, dimensions = of_model.get("default_prompt_name"), of_model.get("truncate_dim")
            prompts = {key: str(x or "") for key, x in (of_model.get("prompts") or {}).items()}
            if name and name not in prompts:
                raise KeyError(name)
            return cls(
                modes,
                longest,
                bool(options.get("do_lower_case")),
                prompts,
                name or None,
                bool(config.get("include_prompt", True)),
                max(int(dimensions), 1) if dimensions else None,
            )
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not as sentence-transformers writes it") from error

    def write(self, folder: Path, width: int, positions: int) -> None:
        """Write the configuration with which sentence-transformers gives the same vectors."""
        paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        modules = [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(paths.items())
        ]
        write_json(folder / MODULES, modules)
        (folder / paths["Pooling"]).mkdir()
        config: dict[str, Any] = {key: mode in self.modes for key, mode in _OLD_KEYS.items()}
        if [mode for mode in _OLD_KEYS.values() if mode in self.modes] != list(self.modes):
            config = {"pooling_mode": self.modes}  # older versions know only one order
        config |= {"word_embedding_dimension": width, "include_prompt": self.pools_prompt}
        write_json(folder / paths["Pooling"] / "config.json", config)
        options = {"max_seq_length": self.longest(positions), "do_lower_case": self.lower_case}
        of_model = {"prompts": self.prompts, "default_prompt_name": self.default_prompt}
        write_json(folder / OPTIONAL_FILES[0], options)
        write_json(folder / OPTIONAL_FILES[1], of_model | {"truncate_dim": self.dimensions})

    def longest(self, positions: int) -> int:
        return min(self.max_length or positions, positions)

    def prompt_named(self, name: str | None) -> str:
        if name and name not in self.prompts:
            known = f"only {quoted(list(self.prompts))}" if self.prompts else "none"
            raise InputError(f"decode.prompt={name}: of named prompts, this model has {known}")
        return self.prompts.get(name or self.default_prompt or "", "")

    def prompted(self, prompt: str, text: str) -> str:
        return (prompt + text).lower() if self.lower_case else prompt + text

    def skipped(self, prompt: str, tokenizer: WordPieces) -> int:
        """Count the first tokens of a sequence that are not pooled, with the start marker."""
        if self.pools_prompt or not prompt:
            return 0
        return 1 + len(tokenizer.encode_groups([[self.prompted(prompt, "")]])[0][0])

    def __call__(self, x: Tensor, layout: RowMajor, skipped: int | Ints) -> Tensor:
        """Map (positions, width) to a vector of length 1 for each sequence, after some tokens."""
        places = layout.times + 1.0
        if np.any(skipped):
            lengths = np.maximum(layout.lengths - skipped, 1)
            kept = np.flatnonzero(places > (layout.lengths - lengths)[layout.rows])
            x, layout, places = take(x, kept), RowMajor(lengths), places[kept]
        joined = torch.cat([_MODES[mode](x, layout, places) for mode in self.modes], dim=1)
        return F.normalize(joined[:, : self.dimensions])


def copy_pooling(source: Path, folder: Path) -> int | None:
    """Copy any configuration, and return the limit that it takes from the tokenizer's."""
    if not (source / MODULES).is_file():
        return None
    for file in (file for pattern in POOLING_FILES for file in source.glob(pattern)):
        copy = folder / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    return _limit_of_tokenizer(source)


def _limit_of_tokenizer(folder: Path) -> int | None:
    """Newer versions of sentence-transformers keep their limit there."""
    longest = read_optional_object(folder / "tokenizer_config.json").get("model_max_length")
    return int(longest) if isinstance(longest, int | float) and longest < 1e9 else None
