"""Every task on made-up data: as tiny as in the tests, or at a size that is worth a GPU."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice, pairwise, product
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import soundfile
from corpora import RATE, TINY, tiny, write_all, write_kaldi_folder, write_lines
from published_speech import publish_whisper

from seqloom.api.configuring import NewRun, read_recipe
from seqloom.api.starting import FineTuning
from seqloom.data.dataset import Splits
from seqloom.parallel.world import World
from seqloom.pretrained.published import Origin
from seqloom.pretrained.stock import complete_config, library
from seqloom.runs.folder import RunFolder
from seqloom.tasks.builder import Builder, Bundle
from seqloom.training.launch import open_engine
from seqloom.training.task import Task
from seqloom.training.trainer import Trainer

__all__ = ["TASKS", "Setup", "full_size", "tiny", "write_all", "write_full_size"]

TASKS = list(TINY)
BATCHES = 8
"""Both sides go round so many. What either prepares for a new shape is then ready, as it is for
most of a real run."""
_ATTENTION = {"model.width": 512, "model.heads": 8, "model.ffn": 2048, "model.layers": 6}
_PAIRS = {"data.source": "en", "data.target": "xx", "vocab.size": 8000, "batch.tokens": 4096}
_PAIRS |= {"data.protect": "none", "train.guided_alignment": 0, "batch.mixed": False}
_ENCODER = _ATTENTION | {"model.attention_dropout": True, "model.dropout": 0.1}
_WHISPER_BASE = {"d_model": 512, "num_mel_bins": 80, "vocab_size": 51_865}
_WHISPER_BASE |= {"max_source_positions": 1500, "max_target_positions": 448} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}.items()
}
_FULL_SIZE = {
    "word-lm": {"model.layers": 2, "model.width": 650, "model.embedding": 650}
    | {"train.sampled_words": 0},  # the peer scores every word, so ours does too
    "char-lm": {"model.cell": "hmlstm", "model.width": 512, "model.readout": 512}
    | {"batch.size": 64, "batch.window": 100},
    "text-lm": _ATTENTION | {"model.context": 512, "vocab.size": 8000, "batch.tokens": 16384},
    "transformer": _PAIRS | _ENCODER | {"model.positions": "paper"},
    "gnmt": _PAIRS | {"model.width": 512},
    "acoustic": {"model.layers": 3, "model.width": 1024, "model.projection": 512}
    | {"batch.size": 40, "batch.window": 20},
    "ctc": {"model.layers": 12, "model.width": 256, "batch.tokens": 25600},
    "whisper": {"data.language": "en", "batch.tokens": 12_000, "decode.beam": 1},
    "bert": _ENCODER | {"data.max_length": 128, "batch.tokens": 8192},
    "classify": _ENCODER,
    "tag": _ENCODER,
    "embed": _ENCODER,
}
_TUNED_BATCHES = {"ctc": 12_000, "transformer": 4096, "text-lm": 4096}
_LANGUAGES = {"data.source": "en", "data.target": "de", "batch.mixed": False}


def full_size(task: str, data: Path) -> dict[str, Any]:
    """Overrides for the task's own recipe, on what `write_full_size` has written."""
    start = {"train.init_from": str(data / "whisper")} if task == "whisper" else {}
    return _FULL_SIZE[task] | _paths(task, data) | start


def _paths(task: str, data: Path) -> dict[str, str]:
    pattern, _ = TINY[task]
    return {f"data.{split}": str(data / pattern.format(split)) for split in ("train", "valid")}


def write_full_size(folder: Path) -> Path:
    """Write the same files as `write_all`, with real text's lengths and Zipf's frequencies."""
    publish_whisper(folder / "whisper", **_WHISPER_BASE)
    chance = np.random.default_rng(0)
    words = chance.permutation(["".join(x) for x in product(ascii_lowercase, repeat=3)])[:10_000]
    frequencies = 1 / np.arange(1, len(words) + 1)
    for split, count in {"train": 20_000, "valid": 100}.items():
        lengths = chance.integers(5, 45, count)
        text = chance.choice(words, lengths.sum(), p=frequencies / frequencies.sum())
        lines = [" ".join(line) for line in np.split(text, lengths.cumsum()[:-1])]
        write_lines(
            folder / f"{split}.txt", [x + " ." + "\n" * (i % 50 == 49) for i, x in enumerate(lines)]
        )
        write_lines(folder / f"{split}.en", lines)
        write_lines(folder / f"{split}.xx", [line[::-1] for line in lines])
        write_lines(folder / f"{split}-labels.tsv", [f"{line}\t{line[0]}" for line in lines])
        tagged = ("".join(f"{x}\t{x[0].upper()}\n" for x in line.split()) for line in lines)
        write_lines(folder / f"{split}.conll", tagged)
        pairs = (f"{x}\t{y}\t{len(x) % 5}" for x, y in pairwise(lines))
        write_lines(folder / f"{split}-pairs.tsv", pairs)

        frames = {f"{split}{i}": 20 * n for i, n in enumerate(lengths[: count // 50].tolist())}
        features = {key: chance.normal(size=(n, 40)) for key, n in frames.items()}
        labels = {key: chance.integers(4000, size=n) for key, n in frames.items()}
        write_kaldi_folder(folder / f"{split}-kaldi", features, labels)
        for key, n in frames.items():
            soundfile.write(folder / f"{key}.wav", chance.normal(0, 0.1, n * RATE // 100), RATE)
        rows = (f"{key}.wav\t{line}" for key, line in zip(frames, lines, strict=False))
        write_lines(folder / f"{split}.tsv", rows)
    return folder


@dataclass(frozen=True)
class Setup:
    """A task with its data read."""

    builder: Builder
    assets: Any
    splits: Splits
    source: Bundle | None = None
    most_batches: int = sys.maxsize

    @classmethod
    def read(cls, recipe: str, overrides: dict[str, Any]) -> Self:
        new = NewRun(read_recipe(recipe), overrides)
        builder = new.builder({})
        assets = new.assets(builder)
        return cls(builder, assets, builder.read_splits(assets), new.take_source())

    @classmethod
    def of(cls, task: str, overrides: dict[str, Any]) -> Self:
        """Both sides of a comparison use AdamW, which any PyTorch user has, for one long epoch."""
        shared = {"optimizer.name": "adamw", "optimizer.lr": 0.0003, "train.threads": 1}
        setup = cls.read(task, overrides | shared | {"train.steps": 10**9})
        return replace(setup, most_batches=BATCHES)

    @classmethod
    def tuning(cls, task: str, data: Path, start: Path, is_small: bool) -> Self:
        """Train all of a published model, which has its own shape and vocabulary."""
        given = {"train.init_from": str(start), "train.tune": "all"} | _paths(task, data)
        given |= _LANGUAGES if task == "transformer" else {}
        return cls.of(task, given | ({} if is_small else {"batch.tokens": _TUNED_BATCHES[task]}))

    def as_published(self, architecture: str, changes: dict[str, Any]) -> Self:
        """Take the stock module of that architecture, at its base size but for those changes."""
        config = complete_config({"model_type": architecture, "pad_token_id": 0} | changes)
        shape = {"width": library().AutoConfig.for_model(**config).hidden_size}
        settings = self.builder.settings
        model = settings.model.model_copy(update=shape)
        builder = self.builder.resized(settings.model_copy(update={"model": model}))
        assets = replace(self.assets, origin=Origin(architecture, "", "", config))
        return replace(self, builder=builder, assets=assets)

    def task(self) -> Task:
        bundle = self.builder.build(self.assets)
        if self.source:
            FineTuning(bundle, self.source)
        elif getattr(self.assets, "config", None):  # a stock module's weights are left unset
            for name, weight in bundle.model.body.named_parameters():
                if weight.dim() > 1:
                    weight.data.normal_(std=0.02)
                else:
                    weight.data.fill_(name.endswith("weight"))
        return bundle.task()

    def batches(self) -> Iterator[tuple[Any, Any]]:
        """Yield the first batches, each with its rows, over and over."""
        plan = list(islice(self.splits.train.plan(), self.most_batches))
        while True:
            yield from ((self.splits.train.collate(rows, 0), rows) for rows in plan)

    @contextmanager
    def updating(self, device: str, precision: str) -> Iterator[Any]:
        """Yield a function that trains on the next of those batches, and returns its tokens."""
        settings = self.builder.settings
        train = settings.train.model_copy(update={"device": device, "precision": precision})
        settings = settings.model_copy(update={"train": train})
        task = self.task()
        frozen = [name for name, x in task.model.named_parameters() if not x.requires_grad]
        with (
            TemporaryDirectory() as folder,
            open_engine(task, World(), train, settings.parallel, frozen) as engine,
        ):
            trainer = Trainer(task, self.splits, engine, settings, RunFolder(folder))
            progress = trainer.state.progress
            batches = min(self.splits.train.plan().count, self.most_batches)

            def update() -> int:
                before = progress.tokens
                progress.batch %= batches
                if not trainer.update():
                    raise ArithmeticError(f"{settings.task} has diverged in {precision}")
                return progress.tokens - before

            yield update
