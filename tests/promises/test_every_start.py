"""What a run promises that starts from a published model, of whatever architecture."""

import shutil
from itertools import cycle
from pathlib import Path

import pytest
import torch
from corpora import sentences, tiny, write_lines
from pretend import pretend_devices
from published import ARCHITECTURES, HEADS, publish, tuning
from safetensors.torch import load_file
from support import EXACT, assert_same_run, call_on_ranks, events, flip_a_bit, stop_at, weights
from torch.testing import assert_close

import seqloom
from seqloom import InputError
from seqloom.api.configuring import NewRun
from seqloom.kernels.devices import cpu_as_gpu
from seqloom.kernels.gpu.fusion import Fused
from seqloom.pretrained.tuning import Shape, tuning_for

TEXTS = sentences(5, 3)
WAYS = {"all": {"train.tune": "all"}, "lora": {"train.tune": "lora"}}
CASES = [
    (architecture, task, way)
    for (architecture, way), task in zip(
        ((x, way) for x in ARCHITECTURES for way in WAYS), cycle(HEADS), strict=False
    )
]

every_case = pytest.mark.parametrize(("architecture", "task", "way"), CASES)


@pytest.fixture
def tune(data, published, tmp_path):
    def run(architecture, task, changes=None, name="run", start=None):
        overrides = tuning(task, data, start or published(architecture), changes)
        return seqloom.train(task, tmp_path / name, overrides)

    return run


@every_case
def test_a_resume_gives_the_same_bits_with_the_start_gone(
    architecture, task, way, tune, published, tmp_path
):
    changes = WAYS[way] | {"model.dropout": 0.2, "train.threads": 2, "train.validate_every": 2}
    start = shutil.copytree(published(architecture), tmp_path / published(architecture).name)
    whole = tune(architecture, task, changes, "whole")
    for name in "stopped", "unsaved":
        with stop_at(3):
            tune(architecture, task, changes, name, start)
    shutil.rmtree(start)
    shutil.rmtree(tmp_path / "unsaved/checkpoints")
    assert seqloom.load(tmp_path / "stopped").embed(TEXTS).shape == (5, 32)
    for name in "stopped", "unsaved":
        resumed = seqloom.resume(tmp_path / name)
        assert_same_run(resumed, whole)
        assert resumed.start == whole.start


@every_case
def test_splitting_a_batch_changes_only_rounding(architecture, task, way, tune):
    whole = tune(architecture, task, WAYS[way] | EXACT)
    for key, value in {"train.accumulate": 3, "train.threads": 2}.items():
        assert_same_run(
            tune(architecture, task, WAYS[way] | EXACT | {key: value}, key), whole, 1e-6
        )


@pytest.mark.slow
def test_ranks_give_the_model_of_one_process(data, published, tune, tmp_path):
    calls = [
        (
            "train",
            task,
            str(tmp_path / x / way),
            tuning(task, data, published(x), WAYS[way] | EXACT),
        )
        for x, task, way in CASES
    ]
    call_on_ranks(2, calls, tmp_path)
    for architecture, task, way in CASES:
        alone = tune(architecture, task, WAYS[way] | EXACT, f"{architecture}-{way}")
        assert_same_run(tmp_path / architecture / way, alone, 1e-6)


@every_case
def test_another_device_gives_the_same_run(architecture, task, way, tune, monkeypatch):
    monkeypatch.setattr(Fused, "_compiled", property(lambda fused: fused.plain))
    changes = WAYS[way] | EXACT | {"train.steps": 2}
    with pretend_devices(), cpu_as_gpu():
        there = tune(architecture, task, changes | {"train.device": "cpu:1"}, "there")
    assert_same_run(there, tune(architecture, task, changes), 1e-6)


@pytest.mark.gpu
@every_case
def test_a_gpu_tunes_like_the_cpu(architecture, task, way, tune):
    changes = WAYS[way] | {"model.dropout": 0}
    there = tune(architecture, task, changes | {"train.device": "cuda"}, "there")
    assert there.valid["loss"] == pytest.approx(
        tune(architecture, task, changes).valid["loss"], 0.1
    )


@every_case
def test_a_moved_model_gives_the_runs_figures_and_has_no_path(
    architecture, task, way, tune, data, published, tmp_path
):
    run = tune(architecture, task, WAYS[way] | {"train.report": True})
    moved = Path(run, "model").rename(tmp_path / "moved")
    found = seqloom.load(moved).evaluate(tuning(task, data, "")["data.valid"])
    assert found == pytest.approx(run.valid, abs=1e-4)
    for path in *moved.iterdir(), run.path / "report.html":
        assert str(published(architecture).parent).encode() not in path.read_bytes()


@pytest.mark.quick
def test_frozen_weights_are_stored_once(tune, tmp_path, cli):
    run = tune("roberta", "classify", WAYS["lora"] | {"checkpoint.every": 3})
    saved = [*run.path.glob("checkpoints/*/[mb]*.safetensors"), *run.path.glob("snapshots/*")]
    names = {name for path in saved for name in load_file(path)}
    assert all("lora_" in x or x.startswith("head.") for x in names)
    assert not any("lora_" in x for x in weights(run))
    cli("average", run.path, "--last", 1, "--out", tmp_path / "last")
    assert_close(load_file(tmp_path / "last/model.safetensors"), weights(run))
    flip_a_bit(run.path / "start.safetensors")
    with pytest.raises(InputError, match="start.safetensors is damaged"):
        seqloom.resume(run, {"train.steps": 9})


@pytest.mark.parametrize(("architecture", "way"), [("bert", "lora"), ("xlm-roberta", "all")])
def test_many_frozen_weights_have_16_bits_unless_the_precision_is_set(
    architecture, way, tune, monkeypatch, tmp_path
):
    monkeypatch.setattr("seqloom.pretrained.tuning._MANY_WEIGHTS", 100)
    exact = tune(architecture, "tag", WAYS[way] | {"train.precision": "float32"}, "exact")
    changes = WAYS[way] | {"train.precision": "auto"}
    whole = tune(architecture, "tag", changes, "whole")
    wide, narrow = (load_file(run.path / "start.safetensors") for run in (exact, whole))
    assert {x.dtype for x in wide.values()} == {torch.float32}
    halved = [name for name, x in narrow.items() if x.dtype == torch.float16]
    assert len(halved) == (1 if way == "all" else 3 + 4 * 2)  # embeddings, and two layers' products
    assert all(torch.equal(narrow[name], wide[name].half()) for name in halved)
    assert whole.valid["loss"] == pytest.approx(exact.valid["loss"], rel=0.01)
    assert seqloom.load(whole).evaluate() == pytest.approx(whole.valid, abs=1e-4)
    with stop_at(3):
        tune(architecture, "tag", changes, "stopped")
    assert_same_run(seqloom.resume(tmp_path / "stopped"), whole)


def test_a_run_that_does_not_beat_its_start_ends_as_that(task, train, trained, data, tmp_path):
    is_near_chance = task in ("acoustic", "classify", "whisper")  # after the usual few updates
    seen = {"data.valid": tiny(task, data)["data.train"]} if is_near_chance else {}
    learning = {"train.steps": 80, "optimizer.lr": 0.02}
    start = train(task, seen | learning) if is_near_chance else trained(task)
    changes = seen | {"optimizer.name": "sgd", "optimizer.lr": 30, "train.final": "last"}
    given = tuning(
        task,
        data,
        start.path,
        changes | {"data.max_length": 20 if task == "bert" else None, "train.steps": 3},
    )
    run = seqloom.train(
        task, tmp_path / "run", {k: v for k, v in given.items() if "features" not in k}
    )
    assert [x["step"] for x in events(run, "start")] == [0]
    assert run.start["loss"] == pytest.approx(start.valid["loss"], rel=1e-5)
    assert "worse-than-start" in [x["kind"] for x in run.findings]
    assert run.valid == pytest.approx(run.start)
    assert_close(weights(run), weights(start))


@pytest.mark.quick
def test_a_start_with_its_own_head_is_scored_and_beaten(tune, published, data):
    start = published("distilbert", "classify")
    run = tune("", "classify", {"train.steps": 60}, start=start)
    own = seqloom.load(start).evaluate(data / "valid-labels.tsv")
    assert run.start["loss"] == pytest.approx(own["loss"], rel=1e-5)
    assert run.valid["accuracy"] > run.start["accuracy"]
    assert "better than its start" in run.summary
    assert tune("distilbert", "classify", name="headless").start is None

    spoiled = tune("", "classify", {"optimizer.lr": 1, "train.steps": 3}, "spoiled", run.path)
    assert spoiled.findings[0]["kind"] == "worse-than-start"
    assert "optimizer.lr=0.25" in spoiled.summary
    assert_close(weights(spoiled), weights(run))


@pytest.mark.quick
def test_a_model_keeps_the_name_and_the_licence_of_its_start(tune, tmp_path, cli):
    start = publish(tmp_path / "tiny-bert", "bert")
    (start / "README.md").write_text("---\nlanguage: en\nlicense: cc-by-nc-4.0\n---\n")
    second = tune("", "tag", name="second", start=tune("", "classify", start=start).path)
    cli("export", second.path, "--to", "transformers", "--out", tmp_path / "out")
    card = "---\nbase_model: 'tiny-bert'\nlicense: 'cc-by-nc-4.0'\n---\n"
    assert (tmp_path / "out/README.md").read_text() == card


@pytest.mark.quick
def test_a_large_encoder_is_tuned_with_lora_until_the_data_outweighs_it(
    data, published, monkeypatch, tmp_path
):
    monkeypatch.setattr("seqloom.pretrained.tuning._LARGE_BODY", 0)
    rows = (data / "train-labels.tsv").read_text().splitlines()
    for copies, way in (1, "lora"), (100, "all"):
        table = write_lines(tmp_path / f"{way}.tsv", rows * copies)
        given = tuning("classify", data, published("roberta"), {"data.train": table})
        assert NewRun({"task": "classify"}, given).builder({}).settings.train.tune == way


@pytest.mark.quick
def test_a_model_that_would_not_fit_is_tuned_with_lora(tune, monkeypatch):
    large = Shape(layers=24, width=1024, ffn=4096, tokens=250_000)
    for memory, way in (8 << 30, "lora"), (32 << 30, "all"):
        monkeypatch.setattr("seqloom.pretrained.tuning.memory_of", lambda _, size=memory: size)
        assert tuning_for(large, {})["train.tune"] == way
    monkeypatch.setattr("seqloom.pretrained.tuning.memory_of", lambda _: 380_000)
    assert (
        'tune = "lora"'
        in (tune("roberta", "tag", {"train.tune": "auto"}).path / "config.toml").read_text()
    )
    with pytest.raises(InputError, match="GiB of memory; set train.tune=lora"):
        tune("roberta", "tag", {"train.tune": "all"}, "all")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        ("tag", {"parallel.devices": ["cpu", "cpu"]}, "cannot be split"),
        ("tag", {"lora.rank": 4}, "no effect unless train.tune is lora"),
        ("tag", {"model.layers": 1}, "model.layers is 2"),
        ("bert", {}, "pre-training is only for BERT"),
    ],
)
def test_what_a_start_does_not_allow_is_refused(task, changes, message, tune):
    with pytest.raises(InputError, match=message):
        tune("roberta", task, changes)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "minutes", "start"),
    [
        ("where is the card that I ordered", 5, "sentence-transformers/all-MiniLM-L6-v2"),
        ("panganane enak lan regane murah", 5, "FacebookAI/xlm-roberta-base"),
        ("panganane enak lan regane murah", 1, "multilingual-MiniLM-L12-v2"),
    ],
)
def test_too_little_data_names_a_start(text, minutes, start, tmp_path, cli):
    table = write_lines(tmp_path / "t.tsv", [f"{text} {n}\t{n % 2}" for n in range(30)])
    said = cli("check", "classify", f"data.train={table}", f"train.minutes={minutes}")
    assert start in said.out + said.err


@pytest.mark.quick
def test_a_start_is_not_the_measure_on_a_file_that_it_has_learned(data, train, tmp_path):
    table = Path(shutil.copy(data / "train-labels.tsv", tmp_path))
    given = {"data.train": table, "data.valid": None}
    first = train("classify", given)
    table.write_text(table.read_text() + (data / "valid-labels.tsv").read_text())
    second = seqloom.train(
        "classify", tmp_path / "second", tuning("classify", data, first.path, given)
    )
    assert second.start is None
    assert "overlap" in [x["kind"] for x in second.findings]


@pytest.mark.quick
def test_the_config_of_a_run_with_lora_serves_for_one_without(tune, tmp_path):
    config = tune("roberta", "tag", WAYS["lora"]).path / "config.toml"
    run = seqloom.train(config, tmp_path / "again", {"train.tune": "all"})
    assert "lora" not in (run.path / "config.toml").read_text().replace(str(tmp_path), "")
