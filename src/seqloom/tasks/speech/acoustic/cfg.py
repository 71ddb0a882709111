"""The `.cfg` files of MXNet's speech example, read as recipes."""

import configparser
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from seqloom.errors import InputError, log, refuse, suggestion
from seqloom.recipes import find_recipe
from seqloom.settings.schema import Flat
from seqloom.settings.toml import read_toml, recipe_lines

_RENAMED = {
    "data.format": "data.format",
    "data.xdim": "features.width",
    "arch.num_hidden": "model.width",
    "arch.num_hidden_proj": "model.projection",
    "arch.num_lstm_layer": "model.layers",
    "train.batch_size": "batch.size",
    "train.truncate_len": "batch.window",
    "train.num_epoch": "train.epochs",
    "train.show_every": "train.log_every",
    "train.learning_rate": "optimizer.lr",
    "train.momentum": "optimizer.momentum",
    "train.weight_decay": "optimizer.weight_decay",
    "train.clip_gradient": "train.clip_value",
    "train.decay_factor": "schedule.divide_by",
    "train.decay_lower_bound": "schedule.lowest_lr",
    "train.initializer": "model.init",
    "train.init_scale": "model.init_scale",
}
_NOT_HONOURED = {
    "data.kaldi_root": "Kaldi's programs are not needed",
    "data.test": "give unlabelled features to `seqloom forward --features`",
    "data.label_mean": "the priors are counted in training and stored with the model",
    "data.out_file": "give it to `seqloom forward --output`",
    "train.prefix": "the run folder is named by --out",
}
_CONVERTED = (
    "data.train",
    "data.dev",
    "data.ydim",
    "train.method",
    "train.buckets",
    "train.context",
    "train.optimizer",
)
_DEFAULT_BUCKETS = "100 200 300 400 500 600 700 800"
_OPTIMIZERS = {"speechsgd": "speech-sgd", "sgd": "sgd", "adam": "adam"}
_MOST_LINES = 100
_MOST_CHARACTERS = 10_000


def read_cfg(path: Path) -> Flat:
    """Read the file. Keys that it lacks have the example's defaults, which are `ami-lstmp`'s."""
    given = _parse(path)
    known = [*_RENAMED, *_NOT_HONOURED, *_CONVERTED]
    refuse(
        f"{path}: {key} is not a key of this format{suggestion(key, known)}"
        for key in given
        if key not in known
    )
    if not given:
        raise InputError(f"{path} holds no settings")
    conversion = _Conversion(path, given)
    conversion.convert_data()
    conversion.convert_method()
    conversion.convert_optimizer()
    conversion.convert_context()
    for key in given:
        if key in conversion.unused:
            log.warning("%s: %s is not used: %s", path, key, conversion.unused[key])
    return conversion.recipe


class _Conversion:
    """A recipe in the making, and the reason why each key that it does not use is left out."""

    def __init__(self, path: Path, given: dict[str, str]) -> None:
        self.path = path
        self.given = given
        renamed = {_RENAMED[key]: value for key, value in given.items() if key in _RENAMED}
        self.recipe = read_toml(find_recipe("ami-lstmp")) | renamed
        self.unused = dict(_NOT_HONOURED)

    def convert_data(self) -> None:
        for cfg_key, key in ("data.train", "data.train"), ("data.dev", "data.valid"):
            if cfg_key in self.given:
                location = Path(self.given[cfg_key])
                beside = self.path.parent / location
                # Unlike `Path.exists`, this does not raise for a name that is too long.
                if not os.access(location, os.F_OK) and os.access(beside, os.F_OK):
                    location = beside
                self.recipe[key] = str(location)
        if (ydim := self.given.get("data.ydim")) is not None:
            if not re.fullmatch(r"\d{1,9}", ydim) or int(ydim) < 2:
                raise InputError(
                    f"{self.path}: data.ydim must be the number of pdfs plus 1, not {ydim}"
                )
            self.recipe["model.classes"] = int(ydim) - 1

    def convert_method(self) -> None:
        if self._choice("train.method", ("truncated-bptt", "bucketing")) == "truncated-bptt":
            self.unused["train.buckets"] = "the method is truncated-bptt"
            return
        del self.recipe["batch.window"]
        buckets = re.findall(r"[A-Za-z0-9]+", self.given.get("train.buckets", _DEFAULT_BUCKETS))
        self.recipe |= {"batch.buckets": buckets, "train.divisor": "tokens"}
        self.unused["train.truncate_len"] = "the method is bucketing"

    def convert_optimizer(self) -> None:
        name = _OPTIMIZERS[self._choice("train.optimizer", tuple(_OPTIMIZERS))]
        self.recipe["optimizer.name"] = name
        if name == "adam":
            del self.recipe["optimizer.momentum"]
            self.unused["train.momentum"] = "Adam takes none"

    def convert_context(self) -> None:
        context = re.fullmatch(r"(cpu|gpu)(\d{1,3})", self.given.get("train.context", "").lower())
        if context and context[1] == "cpu":
            self.recipe["train.device"] = "cpu"
        elif context and int(context[2]) < torch.cuda.device_count():
            self.recipe["train.device"] = f"cuda:{context[2]}"
        else:
            self.unused["train.context"] = (
                "it is not one device of this machine; "
                "train.device picks one, and torchrun uses several"
            )

    def _choice(self, key: str, choices: tuple[str, ...]) -> str:
        """Return the key's value, which must be one of the choices and by default is the first."""
        value = self.given.get(key, choices[0])
        if value.lower() not in choices:
            raise InputError(
                f"{self.path}: {key} = {value} is not supported; use {' or '.join(choices)}"
            )
        return value.lower()


def _parse(path: Path) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        parser.read_file(_lines(path), str(path))
    except configparser.Error as error:
        raise InputError(f"{path} is not a valid .cfg file: {error}") from error
    given = {}
    for section in parser.sections():
        for key, value in parser[section].items():
            if value:
                given[f"{section.strip().lower()}.{key}"] = value.strip("\"'")
    return given


def _lines(path: Path) -> Iterator[str]:
    """Yield the lines, within limits, as configparser's time grows with the square of its input."""
    lines = characters = 0
    for number, line in enumerate(map(str.strip, recipe_lines(path)), 1):
        if not line or line.startswith(("#", ";")):
            yield ""
            continue
        lines += 1
        characters += len(line)
        if lines > _MOST_LINES or characters > _MOST_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: a .cfg file may have {_MOST_LINES} lines and "
                f"{_MOST_CHARACTERS:,} characters, not counting lines that are blank or comments"
            )
        yield line
