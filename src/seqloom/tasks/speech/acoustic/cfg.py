"""The `.cfg` files of MXNet's speech example, read as recipes."""

import configparser
import re
from pathlib import Path

import torch

from seqloom.data.text import read_lines
from seqloom.errors import InputError, log, refuse, suggestion
from seqloom.settings import Flat
from seqloom.tasks.resolve import read_recipe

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


def read_cfg(path: Path) -> Flat:
    """Keys that the file lacks have the example's defaults, which are those of `ami-lstmp`."""
    given, known = _parse(path), [*_RENAMED, *_NOT_HONOURED, *_CONVERTED]
    refuse(
        f"{path}: {key} is not a key of this format{suggestion(key, known)}"
        for key in given
        if key not in known
    )
    if not given:
        raise InputError(f"{path} holds no settings")
    recipe = read_recipe("ami-lstmp") | {
        _RENAMED[key]: value for key, value in given.items() if key in _RENAMED
    }
    unused = dict(_NOT_HONOURED)

    def choice(key: str, default: str, choices: tuple[str, ...]) -> str:
        if (value := given.get(key, default).lower()) not in choices:
            raise InputError(
                f"{path}: {key} = {given[key]} is not supported; use {' or '.join(choices)}"
            )
        return value

    for theirs, ours in ("data.train", "data.train"), ("data.dev", "data.valid"):
        if theirs in given:
            here, beside = Path(given[theirs]), path.parent / given[theirs]
            recipe[ours] = str(beside if beside.exists() and not here.exists() else here)
    if "data.ydim" in given:
        if not re.fullmatch(r"\d{1,9}", given["data.ydim"]) or int(given["data.ydim"]) < 2:
            raise InputError(
                f"{path}: data.ydim must be the number of pdfs plus 1, not {given['data.ydim']}"
            )
        recipe["model.classes"] = int(given["data.ydim"]) - 1

    if choice("train.method", "truncated-bptt", ("truncated-bptt", "bucketing")) == "bucketing":
        del recipe["batch.window"]
        buckets = re.findall(r"[A-Za-z0-9]+", given.get("train.buckets", _DEFAULT_BUCKETS))
        recipe |= {"batch.buckets": buckets, "train.divisor": "tokens"}
        unused["train.truncate_len"] = "the method is bucketing"
    else:
        unused["train.buckets"] = "the method is truncated-bptt"

    optimizer = choice("train.optimizer", "speechsgd", tuple(_OPTIMIZERS))
    recipe["optimizer.name"] = _OPTIMIZERS[optimizer]
    if recipe["optimizer.name"] == "adam":
        del recipe["optimizer.momentum"]
        unused["train.momentum"] = "Adam takes none"

    context = re.fullmatch(r"(cpu|gpu)(\d{1,3})", given.get("train.context", "").lower())
    if context and context[1] == "cpu":
        recipe["train.device"] = "cpu"
    elif context and int(context[2]) < torch.cuda.device_count():
        recipe["train.device"] = f"cuda:{context[2]}"
    else:
        unused["train.context"] = (
            "it is not one device of this machine; "
            "train.device picks one, and torchrun uses several"
        )

    for key in (key for key in given if key in unused):
        log.warning("%s: %s is not used: %s", path, key, unused[key])
    return recipe


def _parse(path: Path) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        parser.read_file((line.strip() for line in read_lines(path, compose=False)), str(path))
    except configparser.Error as error:
        raise InputError(f"{path} is not a valid .cfg file: {error}") from error
    pairs = (
        (f"{name.strip().lower()}.{key}", value)
        for name in parser.sections()
        for key, value in parser[name].items()
    )
    return {key: value.strip("\"'") for key, value in pairs if value}
