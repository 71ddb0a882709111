"""Whisper beside its peers. faster-whisper runs in an environment of its own.

`epoch` tunes whisper-tiny on the Dutch corpus, beside the recipe of transformers. `joined` scores a
run on a test set, in its parts and joined into one file. `peer` does that in faster-whisper too,
and times both.
"""

import argparse
import csv
import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import jiwer
import numpy as np
import soundfile
from common.places import data, python_for
from encoders import side

import seqloom
from seqloom.api.loading import export_model
from seqloom.kernels.cpu.products import Precision, fastest_precision
from seqloom.tasks.speech.recognition.orthography import normalisation_for

START = "openai/whisper-tiny"
RATE = 16_000
PEER_SECONDS = 20
PEER_WAYS = {
    "parts": ["defaults", "levers", "levers, greedy"],
    "joined": ["defaults", "batched", "batched, greedy"],
}


def epoch(folder: Path) -> None:
    """Ours is the mean of two epochs. The peer pads, so all its updates take the same time."""
    table = data("dutch/train.tsv")
    given = {"data.train": table, "data.valid": data("dutch/valid.tsv"), "train.init_from": START}
    run = seqloom.train("whisper", folder / "run", given | {"train.epochs": 2})
    events = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    ours = [event for event in events if event["event"] == "train"][-1]["seconds"] / 2
    print(f"seqloom: {ours:.1f} s an epoch", flush=True)
    has_bfloat16 = fastest_precision() == Precision.BFLOAT16
    for levers in [[], ["bf16"]][: 1 + has_bfloat16]:
        job = "tune_with_peer", START, table, PEER_SECONDS, folder, *levers
        theirs = side(sys.executable, *job, module="whisper")
        print(f"Seq2SeqTrainer {levers}: {theirs:.1f} s, which is {theirs / ours:.1f} x as long")


def recordings(table: Path, folder: Path) -> dict[str, tuple[list[Path], list[str]]]:
    """Return the files and their transcripts, as they are and joined with no pause added."""
    rows = list(csv.DictReader(table.read_text("utf-8").splitlines(), delimiter="\t"))
    files, texts = [table.parent / row["path"] for row in rows], [row["text"] for row in rows]
    soundfile.write(
        folder / "joined.wav", np.concatenate([soundfile.read(x)[0] for x in files]), RATE
    )
    return {"parts": (files, texts), "joined": ([folder / "joined.wav"], [" ".join(texts)])}


def show(name: str, references: list[str], texts: list[str], seconds: float) -> None:
    normalised = normalisation_for(references)
    rate = jiwer.wer([*map(normalised, references)], [*map(normalised, texts)])
    print(f"| {name} | {100 * rate:.1f} | {seconds:.1f} |", flush=True)


def transcribing(run: Path, table: Path, folder: Path, with_peer: bool) -> None:
    """Each time is from the files to the texts, with the model loaded and used once."""
    sets = recordings(table, folder)
    print("| Recordings and side | Word errors, % | Seconds |\n| --- | ---: | ---: |")
    for precision in ("float32", "int8") if with_peer else ("float32",):
        model = seqloom.load(run, "cpu", {"decode.precision": precision})
        model.transcribe(sets["parts"][0][:2])
        for name, (files, references) in sets.items():
            started = time.perf_counter()
            texts = model.transcribe(files)
            show(f"{name}: seqloom, {precision}", references, texts, time.perf_counter() - started)
    if with_peer:
        export_model(run, "ctranslate2", folder / "export", int8=True)
        language = json.loads(Path(run, "model/generation.json").read_text())["language"]
        for name, (files, references) in sets.items():
            for way in PEER_WAYS[name]:
                job = "transcribe_with_peer", folder / "export", language, way, *files
                found = side(python_for("faster-whisper"), *job, module="whisper")
                show(f"{name}: faster-whisper, {way}", references, *found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(dest="job", required=True)
    jobs.add_parser("epoch")
    for own in map(jobs.add_parser, ["joined", "peer"]):
        own.add_argument("run", type=Path)
        own.add_argument(
            "table", type=lambda name: Path(name).absolute(), help="of 16 kHz mono files"
        )
    options = parser.parse_args()
    with TemporaryDirectory() as temporary:
        if options.job == "epoch":
            epoch(Path(temporary))
        else:
            transcribing(options.run, options.table, Path(temporary), options.job == "peer")
