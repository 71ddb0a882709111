"""CTC from wav2vec 2.0."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from corpora import tones, voiced, write_lines
from pretend import pretend_devices
from published import tuning
from published_speech import LETTERS, publish_wav2vec
from safetensors.torch import load_file, save_file
from support import EXACT, assert_same_run, opened, stop_at
from torch.testing import assert_close

import seqloom
from seqloom import InputError
from seqloom.kernels.devices import cpu_as_gpu
from seqloom.kernels.gpu.fusion import Fused
from seqloom.pretrained.adapters import add_lora
from seqloom.tasks.speech.features import FeatureBatch, pack_by_time

LARGE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
LEARNING = {"train.steps": 120, "augment.speed": 0, "model.dropout": 0}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return publish_wav2vec(tmp_path_factory.mktemp("published") / "wav2vec")


@pytest.fixture
def tune(data, start, tmp_path):
    def run(changes=None, name="run", start=start):
        given = tuning("ctc", data, start, {"data.max_length": None} | (changes or {}))
        given.pop("features.bins")
        return seqloom.train("ctc", tmp_path / name, given)

    return run


def stock(folder):
    import transformers

    return transformers.Wav2Vec2ForCTC.from_pretrained(folder).eval()


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("changes", [{}, LARGE], ids=["base", "large"])
def test_outputs_and_gradients_are_those_of_transformers(changes, has_lora, tmp_path):
    folder = publish_wav2vec(tmp_path, **changes)
    bundle, theirs = opened(folder)[1], stock(folder)
    if has_lora:
        add_lora(bundle.model.body.encoder.layers, 2, seed=0)
    utterances = [
        np.random.default_rng(n).standard_normal((n, 320), np.float32) for n in (5, 1, 12)
    ]
    layout, features = pack_by_time(utterances)
    hidden, _ = bundle.model(FeatureBatch({}, len(features), layout, features))
    ours = bundle.model.output(hidden)[np.argsort(layout.rows, kind="stable")]
    samples = (torch.tensor(np.pad(x.ravel(), (0, 80)))[None] for x in utterances)
    rows = [LETTERS.index(x) for x in ("<unk>", "<pad>", "B", "A", "C", "'", "|")]
    wanted = torch.cat([theirs(x).logits[0] for x in samples])[:, rows]
    assert bundle.assets.tokenizer.symbols[2:] == [*"bac' "]
    assert_close(ours, wanted, rtol=1e-4, atol=1e-4)
    for logits in ours, wanted:
        logits.square().mean().backward()
    for name, weight in bundle.model.body.named_parameters():
        if weight.requires_grad and not name.endswith("lora_a"):
            gradient = theirs.wav2vec2.get_parameter(name.replace("lora_b", "weight")).grad
            if has_lora:
                gradient = gradient @ bundle.model.body.get_parameter(name[:-1] + "a").T
            assert_close(weight.grad, gradient, rtol=1e-4, atol=1e-4)


@pytest.mark.quick
def test_it_transcribes_evaluates_and_aligns_as_it_is(start, data, tmp_path, cli):
    soundfile.write(tmp_path / "long.wav", voiced(30, 8000), 8000)
    soundfile.write(tmp_path / "noise.wav", np.random.default_rng(0).normal(0, 0.1, 40_000), 8000)
    speech, noise = cli("transcribe", start, tmp_path / "long.wav", tmp_path / "noise.wav").lines
    assert speech and speech == speech.lower() and not noise
    assert "wer" in cli("evaluate", start, "--data", data / "valid.tsv").out
    table = write_lines(tmp_path / "t.tsv", ["long.wav\tAb, CAB!"])
    words = json.loads(cli("align", start, "--data", table).out)["words"]
    assert [word["word"] for word in words] == ["Ab,", "CAB!"]


@pytest.mark.quick
def test_an_old_checkpoint_opens(start, tmp_path):
    old = shutil.copytree(start, tmp_path / "old")
    weights = load_file(start / "model.safetensors")
    for new, name in ("original0", "weight_g"), ("original1", "weight_v"):
        weights = {x.replace(f"parametrizations.weight.{new}", name): weights[x] for x in weights}
    save_file(weights, old / "model.safetensors")
    assert_close(opened(old)[1].model.state_dict(), opened(start)[1].model.state_dict())


def test_it_learns_a_new_alphabet_and_its_export_writes_that(tune, data, tmp_path, cli):
    import transformers

    folder = shutil.copytree(data, tmp_path / "data")
    rows = (line.split("\t") for line in (data / "train.tsv").read_text().splitlines())
    spelled = (
        f"{path}\t{text.upper().translate(str.maketrans('BC', 'ЖŊ'))}" for path, text in rows
    )
    table = write_lines(folder / "t.tsv", spelled)
    run = tune(LEARNING | {"data.train": table, "data.valid": table})
    assert run.valid["cer"] < 0.1 < run.start["cer"]
    assert opened(run)[1].assets.tokenizer.symbols[7:] in (["ж", "ŋ"], ["ŋ", "ж"])
    cli("export", run.path, "--to", "transformers", "--out", tmp_path / "out")

    transcribe = transformers.pipeline("automatic-speech-recognition", str(tmp_path / "out"))
    assert transcribe(tones("acb", 16_000))["text"] == "aŋж"
    assert seqloom.load(tmp_path / "out").transcribe([data / "acb.wav"]) == ["aŋж"]
    assert (
        "--to transformers"
        in cli("export", run.path, "--to", "onnx", "--out", tmp_path / "no", status=2).err
    )


@pytest.mark.quick
def test_a_model_without_a_head_is_only_a_start(tune, data, tmp_path):
    start = publish_wav2vec(tmp_path / "headless", has_head=False)
    with pytest.raises(InputError, match="no alphabet yet"):
        seqloom.load(start).transcribe([data / "a.wav"])
    assert tune(start=start).start is None


@pytest.mark.quick
def test_writing_nothing_is_a_finding(tune, start, tmp_path):
    mute = shutil.copytree(start, tmp_path / "mute")
    weights = load_file(mute / "model.safetensors")
    weights["lm_head.bias"][0] = 100
    save_file(weights, mute / "model.safetensors")
    assert "no better than saying nothing" in tune(start=mute).summary


@pytest.mark.parametrize("way", ["all", "lora"])
def test_a_resume_gives_the_same_bits_with_the_start_gone(way, tune, start, tmp_path):
    changes = {"train.tune": way, "model.dropout": 0.2, "train.threads": 2}
    own = shutil.copytree(start, tmp_path / start.name)
    with stop_at(3):
        tune(changes, "stopped", own)
    shutil.rmtree(own)
    assert_same_run(seqloom.resume(tmp_path / "stopped"), tune(changes))


def test_lanes_and_another_device_give_the_same_run(tune, monkeypatch):
    whole = tune(EXACT)
    assert_same_run(tune(EXACT | {"train.threads": 2}, "lanes"), whole, 1e-6)
    monkeypatch.setattr(Fused, "_compiled", property(lambda fused: fused.plain))
    with pretend_devices(), cpu_as_gpu():
        there = tune(EXACT | {"train.device": "cpu:1"}, "there")
    assert_same_run(there, whole, 1e-6)


@pytest.mark.quick
def test_what_does_not_act_on_it_is_refused(tune, train):
    with pytest.raises(InputError, match="augment.noise has no effect unless"):
        tune({"augment.noise": 0.1})
    with pytest.raises(
        InputError, match="train.tune has no effect unless model.encoder is wav2vec2"
    ):
        train("ctc", {"train.tune": "lora"})
    with pytest.raises(InputError, match="needs a start"):
        train("ctc", {"model.encoder": "wav2vec2", "features.bins": None})
