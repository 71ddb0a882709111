"""Training a word model against a sample of its vocabulary."""

import numpy as np
import pytest
import torch
from support import EXACT, assert_same_run, events, opened, stop_at
from torch.nn import functional as F
from torch.testing import assert_close

import seqloom
from seqloom.nn.sampled_softmax import Strata, sampled_cross_entropy
from seqloom.settings.toml import read_toml

pytestmark = pytest.mark.quick

SAMPLED = {"train.sampled_words": 5}


@pytest.mark.parametrize(("classes", "count"), [(2, 1), (14, 5), (9, 8), (30_000, 2048)])
def test_strata_cover_the_classes_and_the_commonest_are_the_smallest(classes, count):
    strata = Strata(classes, count)
    assert len(strata.of_class) == classes
    assert strata.sizes[0] == strata.sizes.min() > 0
    drawn = strata.draw(np.random.default_rng(0))
    assert strata.of_class[drawn].tolist() == list(range(count))


def test_the_loss_is_the_cross_entropy_among_the_drawn_classes_and_the_target(device):
    torch.manual_seed(0)
    shapes = (40, 7), (40, 7), (40,)
    x, weight, bias = inputs = [torch.randn(x, device=device, requires_grad=True) for x in shapes]
    strata, targets = Strata(40, 12), np.arange(40)
    drawn = strata.draw(np.random.default_rng(0))
    found = sampled_cross_entropy(x, weight, bias, targets, strata, drawn).total

    sizes = torch.from_numpy(strata.sizes[strata.of_class]).to(x)
    is_left_out = torch.from_numpy(~np.isin(targets, drawn) & ~np.eye(40, dtype=bool)).to(device)
    logits = (x @ weight.T + bias + sizes.log()).masked_fill(is_left_out, -torch.inf)
    wanted = F.cross_entropy(logits, torch.arange(40, device=device), reduction="sum")
    assert_close(*((loss, *torch.autograd.grad(loss, inputs)) for loss in (found, wanted)))


def test_the_true_frequencies_are_learned_and_the_full_loss_is_estimated():
    random = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, 201)
    frequencies /= frequencies.sum()
    bias = torch.tensor(np.log(frequencies), dtype=torch.float32, requires_grad=True)
    strata, x, weight = Strata(200, 50), torch.zeros(500, 1), torch.zeros(200, 1)
    estimates = []
    for _ in range(200):
        targets = random.choice(200, 500, p=frequencies)
        loss = sampled_cross_entropy(x, weight, bias, targets, strata, strata.draw(random))
        (loss.total / 500 / 200).backward()
        estimates.append(float(loss.full) / 500)
    entropy = -frequencies @ np.log(frequencies)
    assert np.mean(estimates) == pytest.approx(entropy, abs=0.03)
    assert abs(bias.grad[100:].sum()) < 0.05 * frequencies[100:].sum()


def test_the_sample_is_the_same_however_the_batch_is_split_and_after_a_resume(train, tmp_path):
    whole = train("word-lm", EXACT | SAMPLED)
    for split in {"train.threads": 2, "train.accumulate": 2}, {"parallel.devices": ["cpu", "cpu"]}:
        assert_same_run(train("word-lm", EXACT | SAMPLED | split), whole, 1e-9)
    with stop_at(3):
        train("word-lm", EXACT | SAMPLED, tmp_path / "stopped")
    assert_same_run(seqloom.resume(tmp_path / "stopped"), whole)


def test_only_training_is_sampled_and_only_from_a_larger_vocabulary(train):
    full, sampled, ample = (train("word-lm", {"train.sampled_words": x}) for x in (0, 5, 100))
    assert_same_run(ample, full)
    assert events(sampled, "train")[0]["grad_norm"] != events(full, "train")[0]["grad_norm"]
    unsampled, _ = opened(sampled.path, {"train.sampled_words": 0})
    assert unsampled.evaluate()["loss"] == pytest.approx(sampled.valid["loss"])


def test_the_recipe_does_not_sample_where_the_vocabulary_is_out_of_order(train, trained, data):
    def sampled_words(changes):
        return read_toml(train("word-lm", changes).path / "config.toml")["train.sampled_words"]

    tuned = {"train.init_from": trained("word-lm").path}
    weighted = {"data.train": [data / "train.txt", data / "train.en"], "data.weights": [1, 3]}
    assert sampled_words({}) > sampled_words(tuned) == sampled_words(weighted) == 0
    assert sampled_words(tuned | SAMPLED) == 5
