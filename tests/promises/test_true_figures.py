"""A score is never of what was trained on, and the final model is the one that was asked for."""

import shutil
from pathlib import Path

import pytest
import torch
from corpora import tiny, write_lines
from own_models import QUICK, Tagger, sequences, tagging_loss
from support import events
from torch import nn

import seqloom
from seqloom import InputError
from seqloom.api.configuring import NewRun, make_builder, read_recipe
from seqloom.api.training import check
from seqloom.formats.splits import splits_in
from seqloom.settings.toml import read_toml
from seqloom.tasks.custom.start import seems_trained
from seqloom.training.validation import Validator

NO_VALID = {"data.valid": None}


def folder_of(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return str(root)


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ("train.csv valid.csv test.csv README.md", "train.csv | valid.csv | test.csv"),
        ("Train.TSV Dev.TSV", "Train.TSV | Dev.TSV"),
        ("ptb.train.txt ptb.test.txt", "ptb.train.txt | ptb.test.txt"),
        ("eng.train eng.testa eng.testb", "eng.train | eng.testa | eng.testb"),
        ("trainSet.txt testSet.txt", "trainSet.txt | testSet.txt"),
        ("train.en train.de val.en val.de test2016.en test2016.de", "train.* | val.* | test2016.*"),
        (
            "data/train-0-of-2.pq data/train-1-of-2.pq data/test-0-of-1.pq",
            "data/train-*-of-2.pq | data/test-0-of-1.pq",
        ),
        ("train.tsv dev.tsv validated.tsv other.tsv clips/a.mp3", "train.tsv | dev.tsv"),
        ("train.tsv test.tsv train/a.wav test/b.wav", "train.tsv | test.tsv"),
        ("train/text train/wav.scp dev/text dev/test.txt", "train | dev"),
        (
            "train-clean-100/a train-other-500/a dev-clean/a",
            "train-clean-100 train-other-500 | dev-clean",
        ),
        ("en/train.txt de/train.txt en/test.txt", "*/train.txt | en/test.txt"),
        ("night-train.txt driving-test.txt letters.txt", ""),
        ("train.wav train.txt.bak test.wav", ""),
        ("guide.txt dev/setting-up.txt", ""),
        ("train-1.txt train-2.txt", ""),
    ],
)
def test_a_folders_splits_are_known_by_their_names(names, wanted, tmp_path):
    found = splits_in(folder_of(tmp_path, names)).values()
    said = (" ".join(Path(x).relative_to(tmp_path).as_posix() for x in paths) for paths in found)
    assert " | ".join(said) == wanted


def test_a_test_file_beside_others_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"test\.csv seems not to be for training"):
        check("classify", {"data.train": folder_of(tmp_path, "reviews.csv test.csv")})


def test_a_folder_of_splits_trains_as_if_each_were_named(task, data, tmp_path):
    given, folder = tiny(task, data), shutil.copytree(data, tmp_path / "data")
    own = Path(given["data.train"]).name.removeprefix("train") or ".[ex][nx]"
    kept = {*folder.glob(f"train{own}"), *folder.glob(f"valid{own}")}
    for path in {*folder.glob("train*"), *folder.glob("valid*")} - kept:
        if path.suffix != ".wav":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    found = check(task, given | NO_VALID | {"data.train": folder})
    wanted = check(task, given)
    assert [found[x] for x in ("train", "valid")] == [wanted[x] for x in ("train", "valid")]


def test_validation_data_that_is_named_stays_and_the_folders_is_not_trained_on(tmp_path):
    folder = folder_of(tmp_path, "train.txt valid.txt test.txt")
    new = NewRun(read_recipe("word-lm"), {"data.train": folder, "data.valid": "/mine.txt"})
    data = new.builder({}).settings.data
    names = [Path(x).name for x in (data.train, data.valid, data.test)]
    assert names == ["train.txt", "mine.txt", "test.txt"]


def test_evaluate_names_an_overlap_with_the_training_data(task, data, trained, caplog):
    model, path = seqloom.load(trained(task)), tiny(task, data)["data.train"]
    caplog.clear()
    model.evaluate(path)
    assert "(100%) are also in the training data" in caplog.text


TEXTS = [f"Café number {n}, please!" for n in range(60)]


@pytest.mark.parametrize(
    ("change", "settings", "is_copy"),
    [
        (str.upper, {}, True),
        (str.upper, {"vocab.lower_case": False}, False),
        (lambda x: x.replace("é", "e"), {}, False),
        (lambda x: x.replace("é", "e"), {"vocab.keep_marks": False}, True),
        (lambda x: x.replace(",", " ,"), {"vocab.lower_case": False}, True),
    ],
)
def test_a_copy_is_what_the_model_cannot_tell_apart(change, settings, is_copy, tmp_path):
    def table(name, texts):
        return write_lines(tmp_path / name, [f"{x}\t{'ab'[n % 2]}" for n, x in enumerate(texts)])

    given = {"data.train": table("a.tsv", TEXTS), "data.valid": table("b.tsv", map(change, TEXTS))}
    findings = check("classify", given | settings)["findings"]
    assert ("overlap" in [x["kind"] for x in findings]) == is_copy
    both = {"data.train": table("c.tsv", [*TEXTS, *map(change, TEXTS)])}
    split = make_builder(read_recipe("classify"), both | settings).split
    assert {*(split.training % 60)}.isdisjoint(split.held_out % 60) == is_copy


def test_a_source_with_another_target_is_a_copy(tmp_path):
    first, second = ([f"{text}\t{word} {n}" for n, text in enumerate(TEXTS)] for word in "xy")
    given = {"data.train": write_lines(tmp_path / "both.tsv", first + second)}
    split = make_builder(read_recipe("transformer"), given).split
    assert {*(split.training % 60)}.isdisjoint(split.held_out % 60)
    given["data.train"] = write_lines(tmp_path / "a.tsv", first)
    given["data.valid"] = write_lines(tmp_path / "b.tsv", second)
    assert "overlap" in [x["kind"] for x in check("transformer", given)["findings"]]


@pytest.mark.parametrize("given", [{"train.metric": "loss"}, {"train.patience": 2}])
def test_a_metric_or_patience_keeps_the_best_weights_in_every_task(task, given):
    for recipe, overrides in (read_recipe(task), given), (read_recipe(task) | given, {}):
        assert make_builder(recipe, overrides).settings.train.final == "best"


@pytest.mark.parametrize(("bleus", "kept"), [([1, 9, 3], 1), ([0, 0, 0], 2)])
def test_translation_keeps_its_best_bleu_or_without_any_the_last_weights(
    bleus, kept, train, monkeypatch
):
    evaluate, scores = Validator.evaluate, iter(bleus)

    def scored(*arguments, final):
        return evaluate(*arguments, final=final) | ({} if final else {"bleu": next(scores)})

    monkeypatch.setattr(Validator, "evaluate", scored)
    run = train("transformer", {"train.steps": 3, "train.validate_every": 1})
    assert run.valid["loss"] == events(run, "valid")[kept]["loss"]


def test_without_translations_the_loss_is_watched():
    settings = make_builder(read_recipe("gnmt"), {"decode.valid_beam": "0"}).settings
    assert settings.train.metric == "loss"


@pytest.mark.parametrize("name", ["quality", "score", "neg_log_likelihood", "error_free"])
def test_fit_asks_for_a_direction_that_it_cannot_know(name, tmp_path):
    def loss(model, batch):
        sums = tagging_loss(model, batch)
        return sums | {name: sums["loss"].detach()}

    with pytest.raises(InputError, match=r"set train\.metric_goal to min or max"):
        overrides = QUICK | {"train.metric": name}
        seqloom.fit(Tagger(), loss, sequences(), out=tmp_path / "run", overrides=overrides)


def regression(model, batch):
    x, y = batch
    return {"loss": (model(x) - y).square().sum(), "tokens": len(x)}


def network():
    return nn.Sequential(
        nn.Linear(16, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 8)
    )


def test_fit_does_not_wreck_a_model_that_is_trained_already(tmp_path):
    model, x = network(), torch.randn(400, 16)
    examples = list(zip(x, (x[:, :8] * 2).sin(), strict=True))
    rates = []
    for name, given in ("new", {}), ("again", {}), ("adam", {"optimizer.name": "adamw"}):
        overrides = given | {"train.report": False, "train.epochs": 20 if name == "new" else 1}
        run = seqloom.fit(model, regression, examples, out=tmp_path / name, overrides=overrides)
        rates.append(read_toml(run.path / "config.toml")["optimizer.lr"])
    assert rates == [0.02, 0.001, 0.001]


@pytest.mark.parametrize(
    "init", [None, nn.init.orthogonal_, nn.init.xavier_normal_, nn.init.zeros_]
)
def test_new_weights_do_not_seem_trained(init):
    models = network(), nn.LSTM(8, 8, 2), nn.Conv2d(3, 16, 3), nn.TransformerEncoderLayer(64, 2)
    for model in *models, nn.Embedding(5000, 8), nn.Linear(2, 2):
        for weight in model.parameters():
            if init and weight.dim() > 1:
                init(weight)
        assert not seems_trained(model, lambda: 1.0)


def test_a_trained_body_under_a_new_head_seems_trained():
    model = network()
    for layer in model[0], model[2]:  # long training leaves a few strong directions
        layer.weight.data += 0.1 * torch.randn(48, 1) * torch.randn(layer.in_features)
    assert seems_trained(model, lambda: 1.0)


def test_a_recipe_that_starts_from_a_model_has_no_sampled_softmax(trained):
    recipe = {"task": "word-lm", "train.init_from": str(trained("word-lm").path)}
    assert NewRun(recipe, {}).builder({}).settings.train.sampled_words == 0


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "x = {{ {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", ' "=" ', "'#'"])
def test_a_key_of_thousands_of_parts_is_refused_unread(form, part, tmp_path):
    path = write_lines(
        tmp_path / "deep.toml", ["task = 'tag'", form.format(".".join([part] * 20_000))]
    )
    with pytest.raises(InputError, match="line 2: a key has over 50 parts"):
        read_toml(Path(path))
