"""Exports, loaded in the real runtimes."""

import runpy
import subprocess
import sys

import ctranslate2
import numpy as np
import onnxruntime
import pytest
import sentencepiece
import soundfile
from corpora import RATE, sentences, tones, utterances, write_lines
from support import opened

import seqloom
from seqloom.formats.audio.samples import Clip, Reading
from seqloom.formats.kaldi.locations import InputFile
from seqloom.tasks.speech.ctc.search import log_posteriors_of_pieces
from seqloom.tasks.speech.recognition.filterbanks import filterbanks


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"model.positions": "paper"},
        {
            "model.norm": "post",
            "model.input_norm": True,
            "model.positions": "gluon",
            "model.tied": False,
        },
    ],
)
def test_ctranslate2_gives_our_greedy_translations(shape, train, tmp_path, cli):
    run = train(
        "transformer",
        shape
        | {
            "model.heads": 2,
            "train.steps": 60,
            "decode.max_ratio": 0,
            "decode.max_length": 20,
            "decode.alpha": 0,
        },
    )
    lines, model = sentences(12, 5), seqloom.load(run)
    ours = [found[0] for found in model.nbest(lines, 1, beam=1)]
    for out, flags in ("float", []), ("int8", ["--int8"]):
        cli("export", run.path, "--to", "ctranslate2", "--out", tmp_path / out, *flags)
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "float/sentencepiece.model"))
    full, small = (
        ctranslate2.Translator(str(tmp_path / out), intra_threads=1) for out in ("float", "int8")
    )
    sources = pieces.encode(lines, out_type=str)
    script = runpy.run_path(str(tmp_path / "float/translate.py"))
    assert script["Translator"]().translate(lines) == [t.text for t in ours]
    pairs = list(zip(lines, map(str.upper, lines), strict=True))
    targets = pieces.encode([target for _, target in pairs], out_type=str)
    exact, rounded = (
        [sum(r.log_probs) for r in t.score_batch(sources, targets)] for t in (full, small)
    )
    assert exact == pytest.approx(model.score(pairs), rel=1e-4)
    assert small.compute_type.startswith("int8")
    assert np.corrcoef(exact, rounded)[0, 1] > 0.98


@pytest.mark.parametrize(
    "changes", [{"data.target": "xx,yy"}, {"vocab.kind": "words"}, {"vocab.kind": "marked"}]
)
def test_the_exported_script_prepares_and_caps_lines_as_we_do(changes, train, tmp_path, cli):
    lines = [line.replace("e", "é") for line in sentences(40, 1)]
    for side, change in ("en", str), ("xx", str.upper), ("yy", str.title):
        write_lines(tmp_path / f"c.{side}", map(change, lines))
    files = {"data.train": tmp_path / "c", "data.valid": tmp_path / "c"}
    run = train("transformer", files | changes | {"decode.split": False})
    cli("export", run.path, "--to", "ctranslate2", "--out", tmp_path / "out")
    text = "the\u00a0dog\n\nre\u0301d\tfox  runs\r\n\ufeffa dog ß slééps néar an old tréé\n"
    language = ["yy"] if "data.target" in changes else []
    command = [sys.executable, tmp_path / "out/translate.py", *language]
    theirs = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    options = ["--to", *language] if language else []
    assert theirs.decode() == cli("translate", run.path, "--beam", 1, *options, stdin=text).out


def streamed(folder, name, values):
    """The outputs for 7 steps, fed as 3 and then 4."""
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    layers, _, width = session.get_inputs()[1].shape
    first, state = session.run(
        None, {name: values[None, :3], "state": np.zeros((layers, 1, width), np.float32)}
    )
    second, _ = session.run(None, {name: values[None, 3:], "state": state})
    return np.concatenate([first[0], second[0]])


def test_onnx_streams_the_acoustic_model(trained, data, tmp_path, cli):
    cli("export", trained("acoustic").path, "--to", "onnx", "--out", tmp_path / "out")
    key, frames = next(item for item in utterances(7, 1)[0].items() if len(item[1]) >= 7)
    wanted = dict(seqloom.load(trained("acoustic")).log_likelihoods(str(data / "valid-kaldi")))[key]
    np.testing.assert_allclose(
        streamed(tmp_path / "out", "features", frames[:7].astype(np.float32))[2:],
        wanted[:5],
        atol=1e-5,
    )


def test_onnx_streams_the_word_model(trained, tmp_path, cli):
    cli("export", trained("word-lm").path, "--to", "onnx", "--out", tmp_path / "out")
    model, bundle = opened(trained("word-lm"), {"decode.cache": False})
    line = "the red fox runs over hill"
    (ids,) = bundle.assets.encode([line])
    found = streamed(tmp_path / "out", "tokens", np.array([bundle.assets.end_id, *ids]))
    assert found[range(7), [*ids, bundle.assets.end_id]].sum() == pytest.approx(
        model.score([line])[0], rel=1e-5
    )
    assert (
        "not an empty folder"
        in cli(
            "export", trained("word-lm").path, "--to", "onnx", "--out", tmp_path / "out", status=2
        ).err
    )


def test_what_a_runtime_cannot_run_is_refused(trained, tmp_path, cli):
    result = cli(
        "export", trained("gnmt").path, "--to", "ctranslate2", "--out", tmp_path / "out", status=2
    )
    assert (
        "is a gnmt model; the ctranslate2 export is for transformer and whisper models"
        in result.err
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"model.encoder": "convolutions", "model.width": 64, "features.bins": 10},
        {
            "model.encoder": "convolutions",
            "model.width": 7,
            "vocab.kind": "subwords",
            "vocab.size": 12,
        },
        {
            "model.encoder": "lstm",
            "model.projection": 8,
            "model.peepholes": True,
            "features.level": "peak",
        },
        {"model.encoder": "lstm", "model.bidirectional": False},
    ],
)
def test_onnx_and_its_script_hear_what_the_ctc_model_does(changes, train, tmp_path, cli):
    run = train("ctc", changes | {"decode.beam": 1})
    cli("export", run.path, "--to", "onnx", "--out", tmp_path / "out")
    theirs = runpy.run_path(str(tmp_path / "out/transcribe.py"))["Recognizer"]()
    model, bundle = opened(run)
    noise = np.random.default_rng(0).normal(scale=0.01, size=(len(tones("abcab", 22050)), 2))
    recordings = {
        "a.flac": (noise + tones("abcab", 22050)[:, None], 22050),
        "b.wav": (noise[:9], RATE),
    }
    for name, (samples, rate) in recordings.items():
        soundfile.write(path := tmp_path / name, samples, rate)
        blocks = Reading(Clip("", InputFile(name, path))).blocks(RATE)
        frames = filterbanks(blocks, RATE, bundle.settings.features.bins)
        with model._decoding(bundle.settings.decode) as lanes:
            for _, (ours,) in log_posteriors_of_pieces(
                bundle.model, bundle.assets, bundle.settings, [(0, frames)], lanes
            ):
                np.testing.assert_allclose(theirs.log_posteriors(path), ours, atol=2e-3)
        assert [theirs.transcribe(path)] == model.transcribe([path])
    soundfile.write(path := tmp_path / "joined.mp3", np.tile(noise, (20, 1)), 22050)
    assert theirs.filterbanks(path).size
    path.write_bytes(2 * path.read_bytes())
    with pytest.raises(ValueError, match="has more sound than its header says"):
        theirs.filterbanks(path)
