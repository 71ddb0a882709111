"""What every task promises, whatever it learns."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from corpora import tiny
from safetensors.torch import load_file
from support import EXACT, arguments, assert_same_run, events, opened, rewrite_checkpoint, weights
from torch.testing import assert_close

import seqloom
from seqloom import InputError
from seqloom.training.trainer import Trainer

OWN_METRICS = {
    "word-lm": {"perplexity", "unknown_share"},
    "char-lm": {"bits_per_character", "bits_per_byte", "boundary_rate_1"},
    "text-lm": {"perplexity", "bits_per_byte"},
    "transformer": {"bleu", "bleu_signature", "chrf"},
    "gnmt": {"bleu", "bleu_signature", "chrf"},
    "acoustic": {"frame_accuracy"},
    "ctc": {"wer", "cer"},
    "whisper": {"wer", "cer"},
    "bert": {"masked_accuracy", "next_sentence_accuracy", "mask_only_loss", "unigram_loss"},
    "classify": {"accuracy", "macro_f1", "majority_accuracy"},
    "tag": {"accuracy", "f1", "majority_accuracy"},
    "embed": {"spearman", "pearson"},
}


class Killed(BaseException):
    pass


def kill_before(step, monkeypatch):
    update = Trainer.update

    def doomed(self):
        if self.state.progress.step + 1 == step:
            monkeypatch.setattr(Trainer, "update", update)
            raise Killed
        return update(self)

    monkeypatch.setattr(Trainer, "update", doomed)


@pytest.mark.parametrize("final", ["best", "running-average"])
def test_a_resume_gives_the_same_bits(task, final, train, tmp_path, monkeypatch):
    changes = {
        "model.dropout": 0.2,
        "train.threads": 2,
        "checkpoint.every": 3,
        "train.validate_every": 2,
    }
    changes |= {"train.patience": 9, "train.final": final}
    whole = train(task, changes)
    kill_before(6, monkeypatch)
    with pytest.raises(Killed):
        train(task, changes, tmp_path / "killed")
    resumed = seqloom.resume(tmp_path / "killed")
    assert [event["step"] for event in events(resumed, "resume")] == [3]
    assert_same_run(resumed, whole)
    ours, theirs = (
        json.loads(Path(run, "checkpoints/step-00000007/state.json").read_text())
        for run in (resumed, whole)
    )
    assert ours["checksums"] == theirs["checksums"]
    assert [ours["progress"][key] for key in ("best_score", "bad_validations")] == [
        theirs["progress"][key] for key in ("best_score", "bad_validations")
    ]


def test_splitting_a_batch_changes_only_rounding(task, train):
    whole = train(task, EXACT)
    assert_same_run(train(task, EXACT | {"train.accumulate": 4}), whole, 1e-7)
    assert_same_run(train(task, EXACT | {"train.threads": 2}), whole, 1e-7)


def test_the_compiled_path_trains_like_the_plain_one(task, train):
    changes = EXACT | {"optimizer.name": "sgd", "optimizer.lr": 0.1, "train.steps": 3}
    assert_close(
        weights(train(task, changes | {"train.precision": "float32"})),
        weights(train(task, changes)),
        check_dtype=False,
        rtol=1e-3,
        atol=1e-4,
    )


def test_the_evaluation_batch_does_not_matter(task, trained):
    model = seqloom.load(trained(task))
    alone = model.evaluate(batch_size=1)
    assert OWN_METRICS[task] | {"loss", "tokens"} <= alone.keys()
    for size in 2, 5, 100:
        for name, value in model.evaluate(batch_size=size).items():
            assert value == alone[name] or value == pytest.approx(alone[name], rel=1e-5)


def test_a_moved_model_folder_works_with_the_data_gone(task, data, tmp_path, cli):
    own = shutil.copytree(data, tmp_path / "data")
    run = seqloom.train(task, tmp_path / "run", tiny(task, own, {"train.steps": 2}))
    moved = Path(run, "model").rename(tmp_path / "moved")
    shutil.rmtree(run)
    shutil.rmtree(own)
    found = json.loads(
        cli("evaluate", moved, "--data", tiny(task, data)["data.valid"], "--json").out
    )
    assert found == pytest.approx(run.valid)
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in moved.iterdir())


@pytest.mark.parametrize(
    "batching",
    [
        {"batch.buckets": 3, "batch.scheme": "exp"},
        {"batch.buckets": [4, 8], "batch.tokens": 60, "batch.size": None},
    ],
)
def test_an_epoch_on_buckets_trains_on_every_token_once(task, batching, data, train):
    changes = {"batch.window": None, "train.steps": None, "train.epochs": 1} | batching
    if task in ("classify", "tag", "transformer"):
        changes["train.subword_dropout"] = 0  # it makes more tokens
    run = train(task, changes)
    described = json.loads(Path(run, "assets/data.json").read_text())["train"]
    assert events(run, "train")[-1]["tokens"] == described["tokens"]
    if task != "text-lm":  # its examples are lines, and its buckets hold windows
        assert sum(described["bucket_counts"]) == described["examples"]


def test_a_recipe_needs_only_training_data(task, data, tmp_path, cli):
    given = {
        key: value
        for key, value in tiny(task, data).items()
        if key in ("data.train", "data.source", "data.target", "train.init_from")
    }
    assert "padding share" in cli("check", task, *arguments(given)).out
    result = cli("train", task, *arguments(given), "train.steps=2", "--out", tmp_path / "run")
    assert "held out" in result.err
    page = "".join(path.read_text() for path in tmp_path.glob("run/*.html"))
    assert page.count("<img") == (
        2 if task.endswith(("-lm", "classify", "tag", "embed", "whisper")) else 3
    )
    assert "None could be made" not in page


def test_the_config_is_a_recipe_for_the_same_run(task, trained, tmp_path):
    assert_same_run(
        seqloom.train(trained(task).path / "config.toml", tmp_path / "again"), trained(task)
    )


def test_learning_the_assets_again_gives_the_same(task, trained, train, tmp_path, monkeypatch):
    earlier = trained(task)
    monkeypatch.setenv("SEQLOOM_CACHE", str(tmp_path / "cache"))
    assert_same_run(train(task), earlier)


def test_fine_tuning_starts_from_the_model_and_keeps_its_assets(task, trained, data, tmp_path):
    source, own = trained(task), tiny(task, data)
    overrides = {
        key: value
        for key, value in own.items()
        if not key.startswith(("model.", "vocab.", "features."))
    }
    overrides |= {
        "data.train": own["data.valid"],
        "train.init_from": source.path,
        "optimizer.lr": 1e-12,
    }
    tuned = seqloom.train(task, tmp_path / "tuned", overrides)
    assert_close(weights(tuned), weights(source))
    assert tuned.valid["loss"] == pytest.approx(source.valid["loss"], rel=1e-5)
    with pytest.raises(InputError, match="model.width is 16"):
        seqloom.train(task, tmp_path / "wider", overrides | {"model.width": 32})


def test_a_resume_refuses_changed_data(task, data, tmp_path):
    own = shutil.copytree(data, tmp_path / "data")
    run = seqloom.train(task, tmp_path / "run", tiny(task, own, {"train.steps": 1}))
    name = {
        "acoustic": "train-kaldi/feats.scp",
        "ctc": "train.tsv",
        "whisper": "train.tsv",
        "classify": "train-labels.tsv",
        "tag": "train.conll",
        "embed": "train-pairs.tsv",
        "gnmt": "train.xx",
        "transformer": "train.en",
    }.get(task, "train.txt")
    (own / name).write_text(
        "".join(sorted((own / name).read_text().splitlines(True), reverse=True))
    )
    with pytest.raises(InputError, match=f"{name} is not what this run started with"):
        seqloom.resume(run, {"train.steps": 2})


def test_a_resume_checks_the_loss_on_a_fixed_batch(task, trained, tmp_path):
    run = shutil.copytree(trained(task), tmp_path / "run")
    rewrite_checkpoint(
        run, lambda record, _: record["probe"].update(loss=1.02 * record["probe"]["loss"])
    )
    with pytest.raises(InputError, match="fixed validation batch.*may have changed"):
        seqloom.resume(run, {"train.steps": 9})


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_sixteen_bits_stay_close_to_float32(task, precision, trained, train):
    run = train(task, {"train.precision": precision, "train.steps": 2})
    assert events(run, "train")[0]["loss"] == pytest.approx(
        events(trained(task), "train")[0]["loss"], rel=0.05
    )
    assert all(w.dtype == torch.float32 and w.isfinite().all() for w in weights(run).values())


def test_averaging_takes_the_mean_and_keeps_ties(task, train, tmp_path, cli):
    run = train(task, {"checkpoint.every": 1, "train.steps": 4})
    cli("average", run.path, "--last", 2, "--out", tmp_path / "mean")
    third, fourth = (
        load_file(run.path / f"checkpoints/step-0000000{n}/model.safetensors") for n in (3, 4)
    )
    model = opened(tmp_path / "mean")[1].model
    frozen = {name: x.data for name, x in model.named_parameters() if not x.requires_grad}
    assert_close(
        load_file(tmp_path / "mean/model.safetensors"),
        {k: (third[k] + fourth[k]) / 2 for k in third} | frozen,
    )
    stored_buffers = [x for name, x in model.named_buffers() if name in model.state_dict()]
    assert len([*model.parameters(), *stored_buffers]) == len(third) + len(frozen)
    assert (
        "has weights from"
        in cli("average", run.path, "--last", 9, "--out", tmp_path / "no", status=2).err
    )
