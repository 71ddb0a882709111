"""Tiny made-up corpora, and a tiny set-up of each task on them."""

import random
import struct
from pathlib import Path

import numpy as np
import soundfile
from published_speech import publish_whisper

WORDS = ["red", "fox", "runs", "over", "the", "hill", "a", "dog", "sleeps", "near", "old", "tree"]
RATE = 8000

_SMALL = {"model.layers": 2, "model.width": 16, "batch.size": 6}
_PAIRS = {"data.source": "en", "data.target": "xx", "vocab.size": 60, "decode.beam": 2}
_ENCODER = {"model.heads": 1, "model.ffn": 24, "model.positions": 24, "vocab.size": 80}
_TAGS = {"fox": "B-ANIMAL", "dog": "B-ANIMAL", "hill": "B-PLACE", "tree": "I-PLACE"}
TINY = {
    "word-lm": ("{}.txt", {"model.embedding": 8, "batch.window": 7}),
    "char-lm": (
        "{}.txt",
        {"model.cell": "hmlstm", "model.embedding": 8, "model.readout": 12, "batch.window": 30},
    ),
    "text-lm": (
        "{}.txt",
        {"model.heads": 1, "model.ffn": 24, "model.context": 10, "vocab.size": 20},
    ),
    "transformer": (
        "{}",
        _PAIRS | {"model.heads": 1, "model.ffn": 24, "model.attention_dropout": True},
    ),
    "gnmt": ("{}", _PAIRS | {"decode.alpha": 1}),
    "acoustic": ("{}-kaldi", {"model.projection": 8, "model.delay": 2, "batch.window": 6}),
    "ctc": ("{}.tsv", {"features.bins": 8}),
    "whisper": ("{}.tsv", {"decode.beam": 2}),
    "bert": (
        "{}.txt",
        {
            "model.heads": 1,
            "model.ffn": 24,
            "model.positions": 24,
            "data.max_length": 20,
            "vocab.size": 80,
        },
    ),
    "classify": ("{}-labels.tsv", _ENCODER),
    "tag": ("{}.conll", _ENCODER | {"data.max_length": 10}),
    "embed": ("{}-pairs.tsv", _ENCODER),
}

# Between them, these have the weights, optimisers and schedules that the recipes leave out.
VARIANTS = {
    "word-lm-untied": (
        "word-lm",
        {
            "model.tied": False,
            "model.init": "uniform",
            "optimizer.name": "sgd",
            "optimizer.momentum": 0.5,
            "optimizer.weight_decay": 0.01,
            "schedule.name": "revert",
        },
    ),
    "char-lm-normed": (
        "char-lm",
        {"model.layers": 3, "model.layer_norm": True, "model.boundary_norm": 0.5},
    ),
    "char-lm-baseline": (
        "char-lm",
        {"model.cell": "lstm", "optimizer.name": "adam", "train.weight_penalty": 0.001},
    ),
    "transformer-post-norm": (
        "transformer",
        {
            "model.tied": False,
            "model.norm": "post",
            "model.input_norm": True,
            "model.positions": "gluon",
            "train.final": "checkpoint-average",
            "checkpoint.snapshots": 3,
        },
    ),
    "gnmt-deep": (
        "gnmt",
        {
            "model.layers": 3,
            "model.tied": False,
            "model.residual": True,
            "model.embedding_dropout": True,
            "model.init": "xavier",
            "optimizer.name": "adamw",
            "train.final": "running-average",
        },
    ),
    "acoustic-speech-sgd": (
        "acoustic",
        {"optimizer.name": "speech-sgd", "train.divisor": "window", "train.clip_value": 5},
    ),
    "bert-one-head": ("bert", {"data.next_sentence": False, "optimizer.name": "bert-adam"}),
}


def tiny(task, data, changes=None):
    """Overrides for a quick run of the task's own recipe. A change to None removes a key."""
    pattern, own = TINY[task]
    paths = {
        f"data.{split}": str(Path(data, pattern.format(split))) for split in ("train", "valid")
    }
    quick = {"train.steps": 7, "train.threads": 1, "train.log_every": 1, "train.report": False}
    quick["train.device"] = None if "parallel.devices" in (changes or {}) else "cpu"
    if task == "whisper":
        paths["train.init_from"] = str(Path(data, "whisper"))
    merged = _SMALL | own | paths | quick | (changes or {})
    return {key: value for key, value in merged.items() if value is not None}


def sentences(count, seed, longest=8):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(1, longest))) for _ in range(count)]


def write_lines(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def write_archive(path, records):
    """A binary Kaldi archive of float matrices or integer vectors, with its index beside it."""
    data, index = b"", []
    for key, values in records.items():
        values = np.asarray(values)
        data += key.encode() + b" "
        index.append(f"{key} {path.name}:{len(data)}")
        if values.ndim == 2:
            data += b"\0BFM " + struct.pack("<bibi", 4, len(values), 4, values.shape[1])
            data += values.astype("<f4").tobytes()
        else:
            data += b"\0B" + b"".join(struct.pack("<bi", 4, n) for n in [len(values), *values])
    path.write_bytes(data)
    write_lines(path.with_suffix(".scp"), index)
    return path


def write_kaldi_folder(folder, features, labels):
    folder.mkdir(exist_ok=True)
    write_archive(folder / "feats.ark", features)
    write_archive(folder / "pdf.ark", labels)
    return folder


def utterances(count, seed):
    """Four classes, each of which raises a feature of its own."""
    chance = np.random.default_rng(seed)
    labels = {
        f"u{i:02}": chance.integers(4, size=6).repeat(3)[: chance.integers(3, 18)]
        for i in range(count)
    }
    return {
        key: 2 * np.eye(5)[own] + chance.normal(3, 0.3, (len(own), 5))
        for key, own in labels.items()
    }, labels


def tones(text, rate=RATE):
    """A pitch for each letter."""
    time = np.arange(rate * 7 // 100) / rate
    return np.concatenate(
        [0.3 * np.sin(2 * np.pi * 900 * (1 + "abc".index(c)) * time) for c in text]
    )


def voiced(seconds, rate=RATE):
    """Vowels of a fifth of a second each: a buzz with two resonances that move."""
    chance = np.random.default_rng(0)
    time = np.arange(rate // 5) / rate
    harmonics = 120 * np.arange(1, 30)[:, None]
    vowels = []
    for _ in range(int(5 * seconds) + 1):
        peaks = chance.uniform([300, 1000], [900, 3000])
        gains = np.exp(-np.square((harmonics - peaks) / 200)).sum(1, keepdims=True)
        vowels.append(0.05 * (gains * np.sin(2 * np.pi * harmonics * time)).sum(0))
    return np.concatenate(vowels)[: int(seconds * rate)]


def write_labels(folder, split, lines):
    rows = (f"{line}\t{'long' if line.count(' ') > 3 else 'short'}" for line in lines)
    write_lines(folder / f"{split}-labels.tsv", rows)
    tagged = ("".join(f"{x}\t{_TAGS.get(x, 'O')}\n" for x in line.split()) for line in lines)
    write_lines(folder / f"{split}.conll", tagged)
    pairs = zip(lines, lines[1:] + lines[:1], strict=True)
    scored = (f"{x}\t{y}\t{len({*x.split()} & {*y.split()})}" for x, y in pairs)
    write_lines(folder / f"{split}-pairs.tsv", scored)


def write_all(folder):
    publish_whisper(folder / "whisper")
    for seed, (split, count) in enumerate({"train": 26, "valid": 7}.items()):
        lines = sentences(count, seed)
        write_lines(
            folder / f"{split}.txt",
            [f"{line} ." + "\n" * (i % 4 == 3) for i, line in enumerate(lines)],
        )
        write_labels(folder, split, lines)
        write_lines(folder / f"{split}.en", lines)
        write_lines(folder / f"{split}.xx", [line.upper() for line in lines])
        write_kaldi_folder(folder / f"{split}-kaldi", *utterances(count, seed))
        chance = random.Random(seed)
        texts = ["".join(chance.sample("abc", chance.randint(1, 3))) for _ in range(count)]
        for text in texts:
            soundfile.write(folder / f"{text}.wav", tones(text), RATE)
        write_lines(folder / f"{split}.tsv", [f"{text}.wav\t{text}" for text in texts])
    return folder
