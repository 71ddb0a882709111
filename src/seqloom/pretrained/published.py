"""A model as its makers published it, in a folder or on Hugging Face. None of its code is run."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import safetensors
import torch
from torch import Tensor

from seqloom.data.records import Record
from seqloom.errors import InputError, refuse
from seqloom.files import read_json_object, read_optional_object
from seqloom.parallel.machine import memory_of
from seqloom.pretrained.hub import download
from seqloom.runs.weights import Weights, read_weights

_CARD = "README.md"
_CARD_BYTES = 1 << 16
_LICENCE = re.compile(r"""^license:\s*(?:- )?["']?([\w.+-]{1,80})""", re.MULTILINE)
_WHOLE, _SHARDS = "model.safetensors", "model-*-of-*.safetensors"

BART_NAMES = {
    r"coder\.norm": "coder.layer_norm",
    r"\.(self_)?attention\.": ".self_attn.",
    r"cross_attention": "encoder_attn",
    r"attn\.norm": "attn_layer_norm",
    r"attn\.qkv": "attn.{q,k,v}_proj",
    r"attn\.query": "attn.q_proj",
    r"attn\.key_value": "attn.{k,v}_proj",
    r"attn\.out": "attn.out_proj",
    r"feed_forward\.norm": "final_layer_norm",
    r"feed_forward\.inner": "fc1",
    r"feed_forward\.out": "fc2",
}
"""For `renamed`: the names of our blocks' weights in BART, and in the models that follow it."""


@dataclass(frozen=True)
class Origin(Record):
    """What every model that comes of a published one keeps of it."""

    file_name = "origin.json"

    name: str
    revision: str
    licence: str
    config: dict[str, Any] | None = None
    """The configuration of its module, if that is one of transformers."""

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        return cls.load(folder) if (folder / cls.file_name).is_file() else None

    def write_card(self, folder: Path) -> None:
        """Credit it in an export, in the form of Hugging Face's model cards."""
        known = {"base_model": self.name, "base_revision": self.revision, "license": self.licence}
        fields = "".join(f"{key}: {value!r}\n" for key, value in known.items() if value)
        (folder / _CARD).write_bytes(f"---\n{fields}---\n".encode())


class Published:
    """Only its configuration is fetched at first, so that it can be refused by that."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_local = Path(name).is_dir()
        self.folder = Path(name) if self.is_local else download(name, ["config.json"])
        self.config = read_json_object(self.folder / "config.json")

    @property
    def architecture(self) -> str:
        return str(self.config.get("model_type", "bert"))

    def require_architecture(self, known: Collection[str]) -> None:
        if self.architecture not in known:
            raise InputError(
                f"{self.name} has the architecture {self.architecture[:40]!r}, which is not "
                f"supported; choose a model whose model_type is one of {', '.join(known)}"
            )
        if self.config.get("quantization_config"):
            raise InputError(f"{self.name} is quantised; choose the model that it was made from")

    def require_values(self, values: Mapping[str, Any], file: str = "") -> None:
        """Refuse it if its configuration, or that other file of it, departs from the values."""
        given = read_optional_object(self.folder / file) if file else self.config
        refuse(
            f"{self.name}: {key} is {given[key]!r}, and only {value!r} is supported"
            for key, value in values.items()
            if given.get(key, value) != value
        )

    def require_room(self, parameters: int, bytes_each: int = 8) -> None:
        """By default its weights are held twice in float32, while they are read."""
        needed, available = bytes_each * parameters, memory_of(torch.device("cpu"))
        if needed > available:
            raise InputError(
                f"{self.name} has about {parameters / 1e6:,.0f} million parameters and needs "
                f"{needed / 2**30:,.1f} GiB, but there are {available / 2**30:,.1f} GiB of memory; "
                f"choose a model of under {available / bytes_each / 1e6:,.0f} million"
            )

    def fetch(self, files: Sequence[str]) -> None:
        """Make sure that the folder has its weights, and those of the files that it has."""
        if not self.is_local:
            self.folder = download(self.name, ["config.json", _WHOLE, _SHARDS, *files])
            with suppress(InputError):  # offline, a copy that another program cached may lack it
                download(self.name, [_CARD])
        if not self._weight_files():
            raise InputError(f"{self.name} has no {_WHOLE}; pickled weights are never opened")

    def weights(self, old_names: Mapping[str, str]) -> Weights:
        """Read them, with those parts of their names replaced."""
        weights = {x: y for file in self._weight_files() for x, y in read_weights(file).items()}
        for old, new in old_names.items():
            weights = {name.replace(old, new): x for name, x in weights.items()}
        return weights

    def readers(self) -> dict[str, Callable[[], Tensor]]:
        """For each weight, what reads a copy of it and keeps no more of its file in memory."""

        def read(file: Path, name: str) -> Tensor:
            with safetensors.safe_open(file, "pt") as opened:
                return opened.get_tensor(name).clone()

        files = self._weight_files()
        return {name: partial(read, file, name) for file in files for name in read_weights(file)}

    def origin(self, config: dict[str, Any] | None) -> Origin:
        """A folder is known by its name alone, since its path would tell of this machine."""
        licence = None
        if (card := self.folder / _CARD).is_file():
            with card.open("rb") as file:
                licence = _LICENCE.search(file.read(_CARD_BYTES).decode(errors="replace"))
        name = self.folder.resolve().name
        where = (name, "") if self.is_local else (self.name, name)
        return Origin(*where, licence[1] if licence else "", config)

    def _weight_files(self) -> list[Path]:
        return [*self.folder.glob(_WHOLE)] or sorted(self.folder.glob(_SHARDS))


def renamed(name: str, renames: Mapping[str, str]) -> list[str]:
    """Name the published tensors that, one under the other, make one of our weights.

    `renames` has patterns with their replacements, of which one may list some parts, as `{k,v}`.
    """
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    before, *listed = re.split("[{}]", name)
    return [before + part + listed[1] for part in listed[0].split(",")] if listed else [name]
