"""Opening a stored model: its verbs, the settings that may change, and when a hub is asked."""

import json
import shutil
import sys
from importlib.metadata import version

import huggingface_hub
import pytest
import torch
from corpora import tiny, write_lines
from support import assert_same_run

import seqloom
from seqloom import InputError
from seqloom.api.training import check
from seqloom.data.sequences import with_progress
from seqloom.runs.weights import to_bytes

pytestmark = pytest.mark.quick

VERBS = {
    "word-lm": {"score", "score_with_counts", "generate", "complete"},
    "text-lm": {"score", "score_with_counts", "generate", "complete"},
    "char-lm": {"score", "score_with_counts", "generate", "complete", "segment"},
    "transformer": {"translate", "translate_file", "nbest", "score", "score_with_counts"},
    "gnmt": {"translate", "translate_file", "nbest", "score", "score_with_counts"},
    "acoustic": {"forward", "log_likelihoods"},
    "ctc": {"transcribe", "transcribe_with_times", "align"},
    "whisper": {"transcribe", "transcribe_with_times", "align"},
    "bert": {"fill_mask", "embed"},
    "classify": {"classify", "classify_with_probabilities", "embed"},
    "tag": {"tag", "tag_with_probabilities", "embed"},
    "embed": {"embed"},
}


def test_a_loaded_model_has_only_its_verbs(task, trained):
    names = {name for name in dir(seqloom.load(trained(task))) if not name.startswith("_")}
    assert names == VERBS[task] | {"evaluate"}


def test_an_override_that_would_compute_another_function_is_refused(train):
    run = train("transformer", {"model.heads": 2, "train.steps": 1})
    for key, value in {"model.heads": 1, "model.norm": "post"}.items():
        with pytest.raises(InputError, match=f"{key} is .* in this model"):
            seqloom.load(run, overrides={key: value})
    assert seqloom.load(run, overrides={"model.heads": 2}).score(["a\tA"])[0] < 0


@pytest.mark.parametrize(
    ("key", "value"), [("optimizer.lr", 0.5), ("train.threads", 1), ("train.precision", "bfloat16")]
)
def test_a_setting_that_only_training_reads_is_named(key, value, trained, caplog):
    seqloom.load(trained("word-lm"), overrides={key: value})
    assert key in caplog.text
    assert "no effect outside training" in caplog.text


def test_a_setting_of_inference_acts_without_a_warning(trained, caplog):
    run = trained("transformer")
    caplog.clear()
    scores = [
        seqloom.load(run, overrides={"decode.alpha": alpha}).nbest(["red fox"], 1)[0][0].score
        for alpha in (0, 1)
    ]
    assert scores[0] != scores[1]
    assert not caplog.text


def test_keys_may_be_in_any_letter_case(train, trained):
    source = trained("word-lm").path
    assert_same_run(
        *(train("word-lm", {key: source}) for key in ("Train.init_from", "train.init_from"))
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("word-lm", ["evaluate"]),
        ("word-lm", ["score"]),
        ("word-lm", ["generate"]),
        ("word-lm", ["export", "--to", "onnx", "--out", "out"]),
        ("word-lm", ["average", "--last", "1", "--out", "out"]),
        ("word-lm", ["report", "--out", "page.html"]),
        ("char-lm", ["segment"]),
        ("transformer", ["translate"]),
        ("bert", ["fill-mask"]),
        ("acoustic", ["forward", "--features", "ark:in", "--output", "ark:out"]),
        ("ctc", ["transcribe", "speech.wav"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else value,
)
def test_every_command_that_opens_a_model_takes_settings(
    name, words, trained, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "speech.wav", [])
    message = cli(words[0], trained(name).path, *words[1:], "model.width=32", status=2).err
    assert "model.width is 16 in this model" in message


def test_the_version_is_printed(cli):
    assert cli("--version").out == f"seqloom {version('seqloom')}\n"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on which every name has an unknown architecture. It lists what it was asked for."""
    asked = []

    def download(name, allow_patterns, **_):
        asked.extend(allow_patterns)
        return write_lines(tmp_path / "config.json", [json.dumps({"model_type": "mamba"})]).parent

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    return asked


def test_a_command_that_cannot_use_a_published_model_never_asks_the_hub(hub, cli):
    assert "runs/de is not a run folder" in cli("segment", "runs/de", status=2).err
    assert not hub


def test_nor_does_fine_tuning_another_task(hub, data):
    with pytest.raises(InputError, match="runs/de is not a run folder"):
        check("gnmt", tiny("gnmt", data, {"train.init_from": "runs/de"}))
    assert not hub


def test_a_models_configuration_is_checked_before_its_weights_are_fetched(hub, cli):
    assert "mamba" in cli("fill-mask", "someone/model", status=2).err
    assert hub == ["config.json"]


def test_a_files_name_is_not_markup_in_a_progress_bar(capsys, monkeypatch):
    clock = iter(range(0, 10**6, 5))
    monkeypatch.setattr("time.monotonic", lambda: next(clock))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert list(with_progress(range(3), "corpus[en]:dog:\x1b[2J.txt", every=1)) == [0, 1, 2]
    assert r"corpus[en]:dog:\x1b[2J.txt" in capsys.readouterr().err


def test_control_characters_in_a_message_are_spelled_out(cli):
    message = cli("check", "word-lm", "data.train=\x1b[2J[red]", status=2).err
    assert r"\x1b[2J[red]" in message


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("classify", "labels.json", b'{"labels": 3, "majority": "a", "has_pairs": false}'),
        ("bert", "unigram.safetensors", to_bytes({"surprisals": torch.ones(2)})),
        ("ctc", "normalisation.json", b'{"before": 1}'),
    ],
    ids=["classify", "bert", "ctc"],
)
def test_an_asset_of_the_wrong_form_is_named(name, file, content, trained, tmp_path):
    model = shutil.copytree(trained(name).path / "model", tmp_path / "model")
    (model / "checksums.json").unlink()
    (model / file).write_bytes(content)
    with pytest.raises(seqloom.InputError, match=file):
        seqloom.load(model)
