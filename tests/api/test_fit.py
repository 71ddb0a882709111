"""Training a model of one's own."""

import json
import random
import runpy
import shutil
import signal
import subprocess
import sys
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import own_models
import pytest
import torch
from own_models import QUICK, Tagger, dying, fit_named, sequences, tagging_loss
from safetensors.torch import load_file, load_model
from support import assert_same_run, events, finish, needs_posix, torchrun, weights
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import seqloom
from seqloom import InputError
from seqloom.tasks.custom import model as assets
from seqloom.tasks.custom.collate import first_length, pad_collate

NOISY = {"dropout": 0.3, "batch_norm": True}
EXACT = {"train.precision": "float64", "train.final": "last"}


class Killed(BaseException):
    pass


def kill():
    raise Killed


@pytest.fixture
def fit(tmp_path):
    def run(model=None, changes=None, *, name="run", loss=tagging_loss, train=None, **options):
        overrides = {k: v for k, v in (QUICK | (changes or {})).items() if v is not None}
        train = sequences() if train is None else train
        options = {"valid": sequences(7, 1), "out": tmp_path / name} | options
        return seqloom.fit(model or Tagger(), loss, train, overrides=overrides, **options)

    return run


def assert_equal(found, wanted):
    assert_close(found, wanted, rtol=0, atol=0)


def test_the_defaults_learn_and_leave_the_weights_in_the_model(tmp_path):
    model = Tagger(0.1, batch_norm=True, width=16)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    run = seqloom.fit(model, tagging_loss, sequences(300), out=tmp_path / "run")
    assert run.valid["correct"] > 0.98
    after = model.state_dict()
    assert model.output.weight is model.lookup.weight
    assert_equal(weights(run), {k: v for k, v in after.items() if k != "output.weight"})
    unchanged = {name.partition(".")[0] for name in after if torch.equal(after[name], before[name])}
    assert unchanged == {"frozen", "unused", "banned", "is_tag"}
    assert not model.training
    page = (run.path / "report.html").read_text()
    assert (page.count("<img"), "correct" in page, "Samples" in page) == (2, True, False)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_updates_are_those_of_a_hand_written_loop(accumulate, fit):
    """The loss counts other tokens than the lengths do, and it is its count that divides."""

    def loss(model, batch):
        return tagging_loss(model, batch) | {"tokens": (batch[0] > 5).sum().item()}

    changes = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "schedule.name": "constant"}
    changes |= {"batch.size": 41, "train.steps": 3, "train.accumulate": accumulate}
    run = fit(ours := Tagger(), EXACT | changes, loss=loss)
    theirs = Tagger().double()
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1)
    for event in events(run, "train"):
        optimizer.zero_grad()
        sums = loss(theirs, pad_collate(sequences()))
        (sums["loss"] / sums["tokens"]).backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        wanted = [sums["loss"] / sums["tokens"], sums["correct"] / sums["tokens"], norm]
        found = [event["loss"], event["correct"], event["grad_norm"]]
        assert found == pytest.approx([x.item() for x in wanted], rel=1e-5)
    assert event["tokens"] == 3 * sums["tokens"]
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-6)


@needs_posix
def test_a_killed_process_goes_on_to_the_same_bits(tmp_path):
    changes = {"checkpoint.every": 4, "train.threads": 2, "train.accumulate": 2}
    calls = json.dumps([[str(tmp_path / "killed"), changes, NOISY, 2 * 9]])
    process = subprocess.run([sys.executable, own_models.__file__, calls], capture_output=True)
    assert process.returncode == -signal.SIGKILL, process.stderr
    resumed = fit_named(tmp_path / "killed", changes, NOISY | {"seed": 5})
    alone = fit_named(tmp_path / "alone", changes, NOISY)
    assert [event["step"] for event in events(tmp_path / "killed", "resume")] == [8]
    assert_same_run(tmp_path / "killed", tmp_path / "alone")
    assert_equal(resumed.state_dict(), alone.state_dict())


@pytest.mark.parametrize("final", ["best", "running-average", "checkpoint-average"])
def test_the_same_objects_go_on_after_an_early_failure(final, fit):
    """The data draws from each of the global generators, which the caller's draws do not move."""

    class Shuffling(list):
        def __getitem__(self, index):
            words, tags = super().__getitem__(index)
            order = np.roll(torch.randperm(len(words)), random.randrange(9) + np.random.randint(9))
            return words[order], tags[order]

    options = {"changes": {"train.final": final}, "train": Shuffling(sequences()), "valid": None}
    alone = fit(Tagger(**NOISY), name="alone", **options)
    model = Tagger(**NOISY)
    with pytest.raises(Killed):
        fit(model, loss=dying(tagging_loss, 7, kill), **options)
    torch.rand(1), random.random(), np.random.rand()
    assert_same_run(fit(model, **options), alone)
    assert model.banned[-1] == -torch.inf


def test_the_callers_generators_are_left_as_they_were(fit):
    def draws(action):
        model = Tagger(**NOISY)
        random.seed(1)
        np.random.seed(1)
        action(model)
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(fit) == draws(lambda _: None)


def test_a_signal_saves_and_says_how_to_go_on(fit, tmp_path, caplog):
    with pytest.raises(KeyboardInterrupt):
        fit(loss=dying(tagging_loss, 4, lambda: signal.raise_signal(signal.SIGINT)))
    assert "stopped at step 5; go on with: the same call of seqloom.fit" in caplog.text
    assert_same_run(fit(), fit(name="alone"))


@pytest.mark.slow
def test_two_ranks_train_as_one_and_resume_to_the_same_bits(tmp_path):
    """A batch of one example leaves the second rank without any."""
    constant = {"schedule.name": "constant", "train.final": "last"}
    calls = [
        ["exact", EXACT | {"train.accumulate": 2}, {}],
        ["whole", constant, NOISY],
        ["parted", constant | {"train.steps": 5}, NOISY],
        ["parted", constant, NOISY],
    ]
    calls = [[str(tmp_path / name), *rest] for name, *rest in calls]
    finish(torchrun(2, own_models.__file__, json.dumps(calls)))
    fit_named(tmp_path / "alone", EXACT, {})
    assert_same_run(tmp_path / "exact", tmp_path / "alone", 1e-7)
    assert_same_run(tmp_path / "parted", tmp_path / "whole")
    assert_equal(*(torch.load(tmp_path / f"whole/rank-{rank}.pt") for rank in (0, 1)))


def test_a_finished_run_is_returned_or_extended(fit, monkeypatch):
    first = fit(trained := Tagger(), {"schedule.name": "constant"})
    log = (first.path / "metrics.jsonl").read_bytes()
    monkeypatch.setitem(assets.RECIPE, "optimizer.lr", 1.0)  # as a later release might
    again = Tagger(seed=3)
    assert fit(again, {"schedule.name": "constant"}) == first
    assert_equal(again.state_dict(), trained.state_dict())
    assert (first.path / "metrics.jsonl").read_bytes() == log
    longer = fit(again, {"schedule.name": "constant", "train.steps": 14})
    assert [(e["step"], e["lr"]) for e in events(longer, "train")][-3:] == [
        (step, 0.02) for step in (12, 13, 14)
    ]
    shutil.rmtree(longer.path / "checkpoints")
    assert fit(changes={"schedule.name": "constant", "train.steps": 14}) == longer


def with_first_word(word):
    examples = sequences()
    examples[20][0][0] = word
    return examples


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": Tagger(width=9)}, r"model is not what.*lookup.weight was of shape \(12, 8\)"),
        ({"model": Tagger(batch_norm=True)}, "norm.weight was absent"),
        ({"model": Tagger(0.5)}, "dropout.p was 0.0 and is now 0.5"),
        ({"model": Tagger().requires_grad_()}, "frozen.weight was frozen"),
        ({"train": with_first_word(0)}, "train is not what this run started with"),
        ({"train": sequences()[::-1]}, "train is not what this run started with"),
        ({"valid": sequences(7, 2)}, "valid is not what this run started with"),
        ({"lengths": lambda _: 1}, "train is not what this run started with"),
        ({"loss": lambda *both: tagging_loss(*both) | {"tokens": 1}}, "its loss.*may have changed"),
        ({"changes": {"batch.size": 4}}, "batch.size cannot change"),
        ({"changes": {"optimizer.lr": 0.5}}, "is finished, so optimizer.lr can no longer change"),
    ],
)
def test_another_model_data_set_or_setting_in_the_same_folder_is_refused(change, message, fit):
    run = fit()
    stored = {path: path.read_bytes() for path in run.path.rglob("*.*")}
    options = {"model": Tagger(seed=1)} | change
    before = {name: tensor.clone() for name, tensor in options["model"].state_dict().items()}
    with pytest.raises(InputError, match=message):
        fit(**options)
    assert_equal(options["model"].state_dict(), before)
    assert {path: path.read_bytes() for path in run.path.rglob("*.*")} == stored


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda sums: sums["loss"], "must return a dict.*not a Tensor"),
        (lambda sums: {"loss": sums["loss"], "count": 1}, "no `tokens`, only loss, count"),
        (lambda sums: {}, "no `loss` and no `tokens`"),
        (lambda sums: sums | {"loss": sums["loss"].item()}, "`loss` must be a tensor, not a float"),
        (lambda sums: sums | {"loss": sums["loss"].detach()}, "does not depend on any weight"),
        (lambda sums: sums | {"loss": sums["loss"].repeat(2)}, r"one number.*shape \(2,\)"),
        (lambda sums: sums | {"note": "text"}, "`note` must be one number"),
        (lambda sums: sums | {"step": 1}, "cannot return the key 'step'"),
    ],
)
def test_a_faulty_loss_is_named_and_leaves_the_folder_usable(change, message, fit):
    with pytest.raises(InputError, match=message):
        fit(loss=lambda *both: change(tagging_loss(*both)))
    assert fit(Tagger(width=4), {"train.steps": 1}).valid["tokens"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "bert"}, "must be a torch.nn.Module, not a str"),
        ({"model": Tagger().requires_grad_(False)}, "no weight to train"),
        ({"model": nn.LazyLinear(2)}, r"no shape yet \(weight, bias\)"),
        ({"train": []}, "train has no examples"),
        ({"train": sequences(1), "valid": None}, "too few different examples to hold some out"),
        ({"train": torch.utils.data.DataLoader(sequences())}, "for a DataLoader, give its dataset"),
        ({"train": [{"a": 1}, {"b": 2}]}, "different keys"),
        ({"lengths": lambda example: example[0].shape}, r"whole number, and for train\[0\]"),
        ({"changes": {"model.width": 3}}, "model.width is not a setting of fit"),
        ({"changes": {"train.metric": "corect"}}, "did you mean correct"),
        ({"changes": {"train.init_from": "nowhere"}}, "nowhere is not a run folder"),
    ],
)
def test_faulty_arguments_are_named(options, message, fit):
    with pytest.raises(InputError, match=message):
        fit(**options)


def test_a_mean_gets_a_warning_and_a_sum_does_not(fit, caplog):
    def mean(model, batch):
        sums = tagging_loss(model, batch)
        return sums | {"loss": sums["loss"] / sums["tokens"]}

    caplog.set_level("WARNING", "seqloom")
    fit(Tagger(**NOISY), {"train.steps": 1})
    assert not caplog.text
    fit(changes={"train.steps": 1}, loss=mean, name="mean")
    assert [record.getMessage()[:25] for record in caplog.records] == ["`loss` seems to be a mean"]


def test_a_generator_of_the_data_sets_own_gets_a_warning(fit, caplog):
    class Drawing(list):
        chance = random.Random(0)

        def __getitem__(self, _):
            return super().__getitem__(self.chance.randrange(len(self)))

    fit(changes={"train.steps": 1}, train=Drawing(sequences()))
    assert "train gives another example each time" in caplog.text


@pytest.mark.parametrize(
    ("metric", "goal", "best"),
    [("correct", "auto", max), ("word_errors", "auto", min), ("correct", "min", min)],
)
def test_any_key_can_pick_the_best_model(metric, goal, best, fit):
    def loss(model, batch):
        sums = tagging_loss(model, batch)
        return sums | {"word_errors": sums["tokens"] - sums["correct"]}

    changes = {"train.metric": metric, "train.metric_goal": goal, "train.validate_every": 2}
    run = fit(changes=changes | {"optimizer.lr": 0.05}, loss=loss)
    scores = [event[metric] for event in events(run, "valid")]
    assert min(scores) < max(scores)
    assert run.valid[metric] == best(scores)


@pytest.mark.parametrize("batching", [{"batch.tokens": 12}, {"batch.size": 5, "batch.buckets": 3}])
@pytest.mark.parametrize("batch_norm", [False, True])
def test_an_epoch_has_each_example_once_in_batches_as_asked(batching, batch_norm, fit):
    batches = []

    def loss(model, batch):
        if model.training:
            batches.append(batch[2].tolist())
        return tagging_loss(model, batch[:2])

    numbered = [(*example, number) for number, example in enumerate(sequences())]
    changes = {"train.steps": None, "train.epochs": 1, "batch.size": None} | batching
    fit(Tagger(batch_norm=batch_norm), changes, loss=loss, train=numbered, valid=numbered[:3])
    assert sorted(number for batch in batches for number in batch) == list(range(41))
    if batch_norm:
        assert min(map(len, batches)) == 2
    elif "batch.tokens" in batching:
        assert max(sum(len(numbered[n][0]) for n in batch) for batch in batches) == 12
    else:
        assert max(map(len, batches)) == 5


def test_a_budget_of_minutes_ends_the_run(fit):
    run = fit(changes={"train.steps": None, "train.minutes": 0.003})
    assert events(run, "end")[0]["minutes"] >= 0.003


def test_muon_leaves_embeddings_to_adamw_whatever_their_name(fit):
    model = Tagger()
    model.lookup.sparse = True
    model.output.weight = nn.Parameter(model.output.weight.clone())
    model.embedding_table = model.unused
    state = load_file(fit(model).path / "checkpoints/step-00000012/optimizer.safetensors")
    matrices = {name for name, weight in model.named_parameters() if weight.dim() == 2}
    assert {name for name in matrices if f"{name}/exp_avg_sq" in state} == {"lookup.weight"}
    assert state["gru.weight_hh_l0/exp_avg"].any()


def test_a_buffer_that_is_replaced_and_not_overwritten_is_kept(fit):
    def loss(model, batch):
        if model.training:
            model.seen = model.seen + len(batch[0])
        return tagging_loss(model, batch)

    (model := Tagger()).register_buffer("seen", torch.tensor(0))
    assert weights(fit(model, {"train.final": "last"}, loss=loss))["seen"] == 2 * 41


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_sixteen_bits_stay_close_to_float32(precision, fit):
    def loss(model, batch):
        real = batch[0] > 0
        summed = F.cross_entropy(model(batch[0])[real], batch[1][real], reduction="sum")
        return {"loss": summed, "tokens": real.sum()}

    def run(precision):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 3))
        return fit(model, {"train.precision": precision}, loss=loss, name=precision)

    assert run(precision).valid["loss"] == pytest.approx(run("float32").valid["loss"], rel=0.02)


def test_fine_tuning_starts_from_another_runs_weights(fit):
    source = fit()
    changes = {"train.init_from": source.path, "optimizer.lr": 1e-12}
    assert_close(weights(fit(Tagger(seed=1), changes, name="tuned")), weights(source))


def test_a_transformers_model_trains_and_its_weights_load_by_name(fit):
    from transformers import GPT2Config, GPT2LMHeadModel

    def loss(model, batch):
        logits = model(**batch).logits[:, :-1]
        real = batch["attention_mask"][:, 1:].bool()
        summed = F.cross_entropy(logits[real], batch["input_ids"][:, 1:][real], reduction="sum")
        return {"loss": summed, "tokens": real.sum()}

    config = GPT2Config(vocab_size=12, n_positions=9, n_embd=16, n_layer=1, n_head=2)
    counting = [list(range(first, first + n)) for first in range(1, 6) for n in range(2, 8)]
    examples = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in counting]
    torch.manual_seed(0)
    model = GPT2LMHeadModel(config)
    run = fit(model, {"train.steps": 60}, loss=loss, train=examples, valid=None)
    assert run.valid["loss"] < 0.5
    load_model(loaded := GPT2LMHeadModel(config), run.path / "model/model.safetensors")
    assert_equal(loaded.state_dict(), model.state_dict())


def test_other_commands_say_to_call_fit_again_and_the_report_works(fit, trained, cli, tmp_path):
    run = fit().path
    for words in (
        ["resume", run],
        ["evaluate", run],
        ["evaluate", run / "model"],
        ["export", run, "--to", "onnx", "--out", tmp_path / "out"],
        ["train", run / "config.toml", "--out", tmp_path / "out"],
    ):
        assert "call seqloom.fit again" in cli(*words, status=2).err
    shutil.rmtree(run / "model")
    with pytest.raises(InputError, match="call seqloom.fit again"):
        seqloom.load(run)
    cli("report", run, shutil.copytree(trained("word-lm"), run.with_name("other")))
    assert "perplexity" in (run / "report.html").read_text()
    with pytest.raises(InputError, match="already holds a run of word-lm"):
        fit(out=trained("word-lm").path)


def test_the_default_collate_stacks_and_pads_inside_containers():
    Pair = namedtuple("Pair", "ids label")
    examples = [
        {"text": "a", "pair": Pair([1, 2], 0), "more": [np.ones((1, 2)), 0.5], "words": ["a"]},
        {"text": "b", "pair": Pair([], 1), "more": [np.ones((2, 1)), 2], "words": ["b", "c"]},
    ]
    batch = pad_collate(examples)
    assert (batch["text"], batch["words"]) == (["a", "b"], [["a"], ["b", "c"]])
    assert_equal(batch["pair"].ids, torch.tensor([[1, 2], [0, 0]]))
    assert_equal(batch["pair"].label, torch.tensor([0, 1]))
    assert batch["more"][0].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert_equal(batch["more"][1], torch.tensor([0.5, 2]))
    assert first_length(examples[0]) == 2
    assert first_length((torch.tensor(1), "text", torch.zeros(5, 2))) == 5


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    program = Path(__file__).parents[2] / "examples" / "restore_spaces.py"
    monkeypatch.setattr(sys, "argv", ["", tmp_path / "run", "train.epochs=1", "train.report=false"])
    runpy.run_path(str(program), run_name="__main__")
    assert events(tmp_path / "run", "final")[0]["accuracy"] > 0.9
    assert " the " in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize(
    ("metric", "goal", "best"),
    [("rmse", "auto", min), ("gloss_accuracy", "auto", max), ("spread", "min", min)],
)
def test_a_metrics_goal_follows_whole_words_or_the_setting(metric, goal, best, fit):
    def loss(model, batch):
        sums = tagging_loss(model, batch)
        return sums | {metric: sums["loss"].detach()}

    changes = {"train.metric": metric, "train.metric_goal": goal, "train.validate_every": 2}
    run = fit(changes=changes, loss=loss)
    assert run.valid[metric] == best(event[metric] for event in events(run, "valid"))


def test_examples_of_the_users_own_class_are_compared_or_warned_of(fit, caplog):
    def call(examples, name):
        return fit(
            name=name,
            train=examples,
            valid=None,
            collate=lambda some: pad_collate([(x.words, x.tags) for x in some]),
            lengths=lambda example: len(example.words),
        )

    examples = [SimpleNamespace(words=words, tags=tags) for words, tags in sequences()]
    call(examples, "plain")
    assert "go unnoticed" not in caplog.text
    examples[3].tags = examples[3].tags + 1
    with pytest.raises(InputError, match="train is not what this run started with"):
        call(examples, "plain")
    examples[3].tags, examples[3].itself = examples[3].tags - 1, examples[3]
    call(examples, "circular")
    assert "go unnoticed" in caplog.text
