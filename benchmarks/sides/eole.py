"""Eole's trainer, as `eole train` sets it up, on our batches."""

import json
import logging
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

import torch
from eole.bin.run.train import train
from eole.config.run import TrainConfig
from eole.inputters.text_utils import Numericalizer, tensorify
from eole.trainer import Trainer

from sides import brief, eole_files, prepared, take_turns
from sides.bfloat16 import lowered

SETTINGS, CORPUS, TRAIN = prepared("settings"), prepared("batches"), Trainer.train


def configuration() -> TrainConfig:
    shape, rate = (SETTINGS["model.layers"], SETTINGS["model.width"]), SETTINGS["model.dropout"]
    if SETTINGS["task"] == "gnmt":
        model = eole_files.attention_lstm(*shape)
    else:
        blocks = SETTINGS["model.heads"], SETTINGS["model.ffn"]
        model = eole_files.transformer(*shape, *blocks, rotary=False)
    training = {
        "optim": SETTINGS["optimizer.name"],
        "learning_rate": SETTINGS["optimizer.lr"],
        "max_grad_norm": SETTINGS["train.clip_norm"],
        "dropout": [rate],
        "attention_dropout": [rate],
    }
    if getattr(brief(), "bfloat16", None) == "autocast":  # it enters autocast itself
        training["compute_dtype"] = "bf16"
    folder = Path(mkdtemp(dir=brief().folder))  # Eole's other ways start at the same time
    for side in "source", "target":
        (folder / f"train.{side}").touch()
    path = eole_files.write_config(folder, CORPUS["symbols"], model, training)
    return TrainConfig(**json.loads(path.read_text()))


def as_tensors(examples: list[dict], vocabularies: dict) -> dict:
    def row(example: dict) -> dict:
        source, target = ([CORPUS["symbols"][i] for i in ids[:-1]] for ids in example.values())
        origin = {"cid": "", "cid_line_number": 0, "sco": 1}
        texts = {"src": {"src": source}, "tgt": {"tgt": target}}
        return Numericalizer(vocabularies)(texts | origin)

    return tensorify(vocabularies, [(row(example), 0) for example in examples], torch.device("cpu"))


def train_in_turns(trainer: Trainer, *_: object, **__: object) -> None:
    vocabularies, trainer.model_saver = trainer.scoring_preparator.vocabs, None
    remaining = iter([as_tensors(examples, vocabularies) for examples in CORPUS["batches"]])
    take_turns(lambda: TRAIN(trainer, [(next(remaining), 0)], 0).n_tokens)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    lowered()
    with patch.object(Trainer, "train", train_in_turns):
        train(configuration())
