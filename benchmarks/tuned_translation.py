"""t5-small on Godot's catalogue, and what a localiser needs of any model of it.

`tune` and `translate` run beside the Trainer of transformers and CTranslate2. `spans` counts the
test set's spans that a run keeps, in seqloom and in its export. `corrections` tunes a run on 200
pairs that it gets wrong.
"""

import argparse
import json
import runpy
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from common.places import data
from encoders import side

import seqloom
from seqloom.api.loading import export_model, open_model
from seqloom.formats.catalogues import read_pairs
from seqloom.kernels.cpu.products import Precision, fastest_precision

START = "google-t5/t5-small"
PEER_SECONDS = 25
PEER_BATCHES = 32, 64
SENTENCES = 400
CORRECTIONS = 200


def pairs_of(split: str) -> list[tuple[str, str]]:
    found = read_pairs(str(data(f"godot/{split}.po")), None, None)
    return [(" ".join(x.text.split()), " ".join(y.text.split())) for _, x, y in found]


def tune(folder: Path) -> None:
    pairs = pairs_of("train")
    given = {"data.train": data("godot/train.po"), "data.valid": data("godot/valid.po")}
    given |= {"train.init_from": START, "train.epochs": 1, "decode.valid_beam": 0, "decode.beam": 1}
    run = seqloom.train("transformer", folder / "run", given)
    events = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    ours = len(pairs) / [event for event in events if event["event"] == "train"][-1]["seconds"]
    print(f"seqloom: {ours:.1f} pairs a second", flush=True)
    (folder / "pairs.json").write_text(json.dumps(pairs))
    levers = ["bf16"] * (fastest_precision() == Precision.BFLOAT16)
    for size in PEER_BATCHES:
        job = "tune_with_peer", START, folder / "pairs.json", PEER_SECONDS, folder, size, *levers
        theirs = side(sys.executable, *job, module="t5")
        print(f"Trainer, batches of {size}: {theirs:.1f}; seqloom is {ours / theirs:.2f} x as fast")


def translate(folder: Path) -> None:
    """The peer has its own conversion, and the better of its two libraries for products."""
    sources, references = (
        data(f"multi30k/test_2016_flickr.{x}").read_text("utf-8").splitlines()[:SENTENCES]
        for x in ("en", "de")
    )
    (folder / "source").write_text("\n".join(sources), "utf-8")
    side(sys.executable, "convert_for_peer", START, folder / "peer", module="t5")
    print("| Precision | Beam | seqloom | BLEU | CTranslate2 | BLEU | Ratio |")
    for precision, beam in ("float32", 5), ("float32", 1), ("int8", 5), ("int8", 1):
        common = START, folder / "source", precision, beam
        ours = side(sys.executable, "translate_with_seqloom", *common, module="t5")
        jobs = (("translate_with_peer", *common, folder / "peer", *x) for x in ([], ["MKL"]))
        theirs = max((side(sys.executable, *job, module="t5") for job in jobs), key=lambda x: x[1])
        cells = (
            f"{rate:.1f} | {seqloom.bleu(x, [references]).score:.1f}" for x, rate in (ours, theirs)
        )
        print(
            f"| {precision} | {beam} | {' | '.join(cells)} | {ours[1] / theirs[1]:.2f} |",
            flush=True,
        )


def spans(folder: Path, run: Path) -> None:
    sources = [source for source, _ in pairs_of("test")]
    finder = open_model(run).assets.finder
    wanted = [Counter(span.text for span in finder.mask(line).spans) for line in sources]
    export_model(run, "ctranslate2", folder / "export")
    script = runpy.run_path(str(folder / "export/translate.py"))["Translator"]()
    for name, model in ("seqloom", seqloom.load(run)), ("CTranslate2", script):
        found = zip(wanted, model.translate(sources), strict=True)
        kept = sum(min(text.count(x), count) for own, text in found for x, count in own.items())
        print(f"{name}: {kept} of {sum(own.total() for own in wanted)} spans")


def corrections(folder: Path, run: Path) -> None:
    """They are the first pairs of the test set that the run gets wrong."""
    pairs = dict(pairs_of("test"))
    found = zip(pairs.items(), seqloom.load(run).translate(pairs), strict=True)
    wrong = dict([pair for pair, text in found if text != pair[1]][:CORRECTIONS])
    rows = (json.dumps({"source": x, "target": y}) for x, y in wrong.items())
    (folder / "corrections.jsonl").write_text("\n".join(rows))
    given = {"data.train": folder / "corrections.jsonl", "train.init_from": run}
    models = seqloom.load(run), seqloom.load(seqloom.train("transformer", folder / "run", given))
    right = sum(x == y for x, y in zip(models[1].translate(wrong), wrong.values(), strict=True))
    before, after = (model.evaluate(data("godot/valid.po"))["bleu"] for model in models)
    print(
        f"{right} of {len(wrong)} are reproduced; BLEU on valid.po from {before:.1f} to {after:.1f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(dest="job", required=True)
    for job in tune, translate, spans, corrections:
        own = jobs.add_parser(job.__name__)
        if job in (spans, corrections):
            own.add_argument("run", type=Path)
    options = vars(parser.parse_args())
    with TemporaryDirectory() as temporary:
        globals()[options.pop("job")](Path(temporary), **options)
