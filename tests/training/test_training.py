"""Optimisers, schedules, budgets and averaging, against their definitions."""

import math
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from support import EXACT, events, weights
from torch import nn
from torch.testing import assert_close

import seqloom
from seqloom.data.dataset import Batch
from seqloom.kernels.newton_schulz import orthogonalise
from seqloom.nn.layers import initialise
from seqloom.parallel.engine import Engine, Resources
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.micro_batches import MicroBatch
from seqloom.runs.weights import assign, weights_of
from seqloom.settings.trainer import ScheduleSettings, TrainerSettings
from seqloom.training import optimizers
from seqloom.training.averaging import mean_of
from seqloom.training.schedules import SCHEDULES, Verdict
from seqloom.training.step import TrainStep
from seqloom.training.task import Task
from seqloom.training.trainer import Trainer

pytestmark = pytest.mark.quick

EPOCHS = {"train.steps": None, "schedule.name": "constant"}


class GivenGradients(Task):
    """Its loss has the gradients that it is given, times its `share` of the divisor."""

    def loss(self, batch, state):
        products = zip(self.model.parameters(), self.gradients, strict=True)
        return {"loss": sum((w * g).sum() for w, g in products) * self.share}, {}


def descend(optimizer, train=None, steps=3, window_tokens=0, tokens=2):
    """A matrix and a vector before and after some updates, with the gradients that they had."""
    torch.manual_seed(0)
    task = GivenGradients(nn.Linear(5, 3).double())
    task.share = (window_tokens or tokens) / 2
    settings = TrainerSettings(
        task="", train={"steps": 1, "clip_norm": 0} | (train or {}), optimizer=optimizer
    )
    before = [weight.detach().clone() for weight in task.model.parameters()]
    gradients = [[torch.randn_like(weight) for weight in before] for _ in range(steps)]
    with Lanes(True, 2) as lanes:
        train_step = TrainStep(task, Engine(task.model, task.loss, Resources(lanes)), settings)
        for step, task.gradients in enumerate(gradients):
            halves = [MicroBatch([half], Batch({"tokens": tokens / 2}, 0), {}) for half in (0, 1)]
            result = train_step(halves, step, settings.optimizer.lr, window_tokens)
    return SimpleNamespace(
        before=before,
        gradients=gradients,
        after=[w.detach() for w in task.model.parameters()],
        norm=result.grad_norm,
    )


@pytest.mark.parametrize("name", ["SGD", "SpeechSGD", "Adam", "AdamW", "BertAdam", "Muon"])
def test_an_optimiser_serves_an_ordinary_loop(name):
    """With a scheduler, and with its state passed through a `state_dict` halfway."""

    def fit(interrupted):
        weight = nn.Parameter(torch.ones(3, 4))
        optimizer = getattr(optimizers, name)([weight], lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(4):
            if interrupted and step == 2:
                state = optimizer.state_dict()
                optimizer = getattr(optimizers, name)([weight], lr=1.0)
                optimizer.load_state_dict(state)
                scheduler.optimizer = optimizer
            optimizer.zero_grad()
            (weight * torch.arange(4)).square().sum().backward()
            optimizer.step()
            scheduler.step()
        return weight

    assert torch.equal(fit(interrupted=True), fit(interrupted=False))
    assert fit(interrupted=False)[:, 1].max() < 1


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.8}),
        ("adam", torch.optim.Adam, {}),
        ("adamw", torch.optim.AdamW, {"betas": (0.8, 0.9)}),
    ],
)
def test_common_rules_match_pytorchs(name, kind, options):
    run = descend({"name": name, "lr": 0.1, "weight_decay": 0.3} | options)
    matrix, vector = run.before
    theirs = kind(
        [{"params": [matrix], "weight_decay": 0.3}, {"params": [vector], "weight_decay": 0}],
        lr=0.1,
        **options,
    )
    for matrix.grad, vector.grad in run.gradients:
        theirs.step()
    assert_close(run.after, [matrix, vector])


def test_speech_sgd_follows_its_definition_on_summed_gradients():
    run = descend(
        {"name": "speech-sgd", "lr": 2, "weight_decay": 0.5},
        {"clip_value": 400, "divisor": "window"},
        window_tokens=800,
        tokens=200,
    )
    momentum = 0.9**0.25
    for index, weight in enumerate(run.before):
        velocity = 0
        for step in run.gradients:
            summed = (800 * step[index]).clamp(-400, 400) + 0.5 * weight * (weight.dim() == 2)
            velocity = momentum * velocity - 2 / 800 * (1 - momentum) * summed
            weight += velocity
    assert_close(run.after, run.before)


def test_berts_adam_has_no_bias_correction():
    run = descend({"name": "bert-adam", "lr": 0.1, "eps": 1e-6, "weight_decay": 0.01}, steps=1)
    for weight, g, after in zip(run.before, run.gradients[0], run.after, strict=True):
        decay = 0.01 * weight * (weight.dim() == 2)
        assert_close(after, weight - 0.1 * (0.1 * g / ((0.001 * g * g).sqrt() + 1e-6) + decay))


def test_muon_takes_an_orthogonal_step():
    run = descend({"name": "muon", "lr": 0.1}, steps=1)
    left, _, right = torch.linalg.svd(run.gradients[0][0], full_matrices=False)
    sizes = left.T @ (run.before[0] - run.after[0]) @ right.T / (0.1 * 0.2 * 5**0.5)
    assert_close(sizes, sizes.diag().diag())
    assert ((sizes.diag() - 1).abs() < 0.35).all()
    assert_close(
        run.before[1] - run.after[1], 0.1 * run.gradients[0][1].sign(), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("rank", [1, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_orthogonalising_on_the_gram_matrix_equals_the_plain_iteration(rank, dtype):
    torch.manual_seed(0)
    wide = torch.randn(2, 64, rank) @ torch.randn(2, rank, 200) + 1e-3 * torch.randn(2, 64, 200)
    x = (wide / wide.norm(dim=(1, 2), keepdim=True)).double()
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    wide = wide.to(dtype)
    assert (torch.stack(orthogonalise(wide)) - x).norm() < 1e-3 * x.norm()
    assert (torch.stack(orthogonalise(wide.mT.contiguous())) - x.mT).norm() < 1e-3 * x.norm()


def test_the_norm_is_clipped_with_the_penalty_included():
    run = descend({"name": "sgd"}, {"clip_norm": 0.5, "weight_penalty": 3}, steps=1)
    whole = [run.gradients[0][0] + 6 * run.before[0], run.gradients[0][1]]
    norm = torch.cat([g.flatten() for g in whole]).norm()
    assert_close(run.norm, norm)
    assert_close(run.after, [w - g * 0.5 / norm for w, g in zip(run.before, whole, strict=True)])


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (
            {"name": "warmup-decay", "warmup": 0.25, "decay": 0.5},
            [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25],
        ),
        ({"name": "linear", "warmup": 0.25}, [0.5, 1, 5 / 8, 4 / 8, 3 / 8, 2 / 8, 1 / 8, 0]),
        (
            {"name": "inverse-sqrt", "warmup_steps": 2},
            [0.5, *((2 / s) ** 0.5 for s in range(2, 9))],
        ),
    ],
)
def test_rates_over_a_budget_of_steps(schedule, rates, train):
    run = train(
        "word-lm",
        {f"schedule.{k}": v for k, v in schedule.items()}
        | {"train.steps": 8, "optimizer.lr": 0.01},
    )
    assert [event["lr"] for event in events(run, "train")] == pytest.approx(
        [0.01 * rate for rate in rates]
    )


@pytest.mark.parametrize(
    ("rule", "first_halved"), [({"schedule.from_epoch": 4}, 5), ({"schedule.from_share": 2 / 3}, 9)]
)
def test_decay_by_epoch(rule, first_halved, train):
    run = train(
        "word-lm",
        EPOCHS
        | {
            "train.epochs": 12,
            "schedule.name": "epoch-decay",
            "optimizer.lr": 0.01,
            "batch.size": 30,
        }
        | rule,
    )
    rates = {event["epoch"]: event["lr"] for event in events(run, "train")}
    assert rates == {epoch: 0.01 / 2 ** max(epoch - first_halved + 1, 0) for epoch in range(1, 13)}


def judged(scores, **settings):
    schedule = SCHEDULES[settings["name"]](ScheduleSettings(**settings), 1.0)
    return [(schedule.judge(score), schedule.rate(1, 0, 0)) for score in scores]


def test_plateaus_against_the_previous_and_the_best():
    assert [
        rate
        for _, rate in judged([100, 99.5, 120, 110], name="plateau", compare="previous", margin=1)
    ] == [1, 0.5, 0.25, 0.25]
    assert [rate for _, rate in judged([0, 0, 5, 3, -1], name="plateau")] == [
        1,
        0.5,
        0.25,
        0.125,
        0.125,
    ]


def test_reverts_are_bounded_and_reject_nan():
    keep, revert, stop = Verdict
    assert judged([2, 3, math.nan, 1, 4], name="revert", attempts=2) == [
        (keep, 1),
        (revert, 0.5),
        (revert, 0.25),
        (keep, 0.25),
        (stop, 0.25),
    ]
    assert judged([2, 3, 4, math.nan], name="revert", lowest_lr=0.5) == [
        (keep, 1),
        (revert, 0.5),
        (keep, 0.5),
        (revert, 0.25),
    ]


def test_a_rejected_epoch_is_undone_and_not_counted(train, monkeypatch):
    changes = EPOCHS | {
        "schedule.name": "revert",
        "train.epochs": 2,
        "checkpoint.every": 1,
        "checkpoint.keep": 99,
    }
    validate = Trainer._validate
    monkeypatch.setattr(
        Trainer, "_validate", lambda self: validate(self) + 100 * (self.state.progress.epoch == 1)
    )
    run = train("acoustic", changes)
    first, second, _ = (run.path / f"checkpoints/step-{e['step']:08}" for e in events(run, "valid"))
    assert_close(
        load_file(second / "model.safetensors"),
        load_file(first / "model.safetensors"),
        rtol=0,
        atol=0,
    )
    assert not (second / "optimizer.safetensors").exists()
    assert events(run, "train")[-1]["lr"] == events(run, "train")[0]["lr"] / 2

    final = weights(run)
    for later in [path for path in first.parent.iterdir() if path.name > first.name]:
        later.rename(run.path / later.name)
    assert_close(weights(seqloom.resume(run)), final, rtol=0, atol=0)


def test_patience_stops_early_and_the_best_model_is_kept(train):
    run = train(
        "word-lm",
        EPOCHS
        | {"train.epochs": 200, "train.patience": 2, "optimizer.lr": 0.05, "model.dropout": 0},
    )
    losses = [event["loss"] for event in events(run, "valid")]
    assert losses.index(min(losses)) == len(losses) - 3
    assert math.log(run.valid["perplexity_without_cache"]) == pytest.approx(min(losses))
    with pytest.raises(seqloom.InputError, match="raise train.patience"):
        seqloom.resume(run)


def test_the_test_set_is_scored_once(train, data):
    run = train("word-lm", {"data.test": data / "valid.txt"})
    assert [event["event"] for event in events(run)][-3:] == ["final", "test", "end"]
    assert len(events(run, "test")) == 1
    assert run.test == run.valid


def test_a_budget_of_minutes_ends_the_run(train):
    run = train("word-lm", {"train.steps": None, "train.minutes": 0.005})
    assert events(run, "end")[0]["minutes"] >= 0.005


@pytest.mark.parametrize(
    ("final", "epochs", "chosen"),
    [
        ({"train.final": "running-average", "train.average_epochs": 1}, 3, range(11, 16)),
        ({"train.final": "running-average"}, 2, range(1, 11)),
        ({"train.final": "checkpoint-average", "checkpoint.snapshots": 2}, 3, [10, 15]),
        ({"train.final": "checkpoint-average", "checkpoint.snapshots": 5}, 2, [5, 10]),
    ],
)
def test_averages_cover_the_right_updates(final, epochs, chosen, train):
    run = train(
        "gnmt",
        EPOCHS
        | EXACT
        | final
        | {"train.epochs": epochs, "checkpoint.every": 1, "checkpoint.keep": 99},
    )
    sets = [
        load_file(run.path / f"checkpoints/step-{step:08}/model.safetensors") for step in chosen
    ]
    assert_close(weights(run), {name: sum(s[name] for s in sets) / len(sets) for name in sets[0]})


def test_averaged_ties_hold_and_integers_are_untouched():
    def tied(value):
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        model[1].weight = nn.init.constant_(model[0].weight, value)
        model.register_buffer("count", torch.tensor(7))
        return model

    assign(weights_of(model := tied(0)), mean_of(weights_of(tied(value)) for value in (1.0, 3.0)))
    assert model[0].weight is model[1].weight
    assert (model[0].weight == 2).all()
    assert_close(model.count, torch.tensor(7))


def test_the_divisor_scales_the_gradient(train):
    by = {
        d: events(train("word-lm", EXACT | {"train.steps": 1, "train.divisor": d}), "train")[0]
        for d in ("tokens", "examples")
    }
    assert by["examples"]["grad_norm"] == pytest.approx(7 * by["tokens"]["grad_norm"])
    assert by["examples"]["loss"] == by["tokens"]["loss"]


@pytest.mark.parametrize(
    ("method", "std"),
    [("uniform", 0.3 / 3**0.5), ("normal", 0.3), ("xavier", (0.6 / 500 / 3) ** 0.5)],
)
def test_initialisers(method, std):
    initialise(model := seqloom.nn.LSTM(100, 100, peepholes=True), method, 0.3)
    assert model.layers[0].incoming.std().item() == pytest.approx(std, rel=0.03)
    assert not model.layers[0].bias.any()
    assert not model.layers[0].peepholes.any()


def test_tensorboard_gets_the_curves(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train("word-lm", {"train.tensorboard": True})
    found = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("train/loss")
    assert [point.value for point in found] == pytest.approx(
        [event["loss"] for event in events(run, "train")]
    )
