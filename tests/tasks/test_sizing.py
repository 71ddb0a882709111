"""`model.size`: what is chosen, what is left alone, and what is stored."""

import json
import random
import string
import time

import pytest
import torch
from corpora import sentences, tiny, write_lines
from support import arguments, events

import seqloom
from seqloom import InputError, recipes
from seqloom.api.configuring import NewRun, make_builder, read_recipe, recipe_to_edit
from seqloom.api.training import check
from seqloom.kernels.cpu.products import Precision
from seqloom.settings.toml import read_toml
from seqloom.tasks import sizing
from seqloom.tasks.sizing import CorpusSize

pytestmark = pytest.mark.quick

SIZED = ["bert", "ctc", "text-lm", "transformer", "word-lm"]
TWO_CORES = {"train.threads": 2, "train.device": "cpu", "train.precision": "float32"}


def unsized(task, data, changes=None):
    """The data of a tiny run, and nothing that sizing could choose."""
    given = tiny(task, data, {"train.steps": 2} | (changes or {}))
    return {
        key: value
        for key, value in given.items()
        if key.startswith(("data.", "train.", "decode.")) or key in (changes or {})
    }


def chosen(task, tokens, changes, ranks=1):
    builder = make_builder(read_recipe(task), TWO_CORES | changes)
    return builder.sizes.choose(CorpusSize(tokens // 20, tokens), builder.settings, ranks)


def standard(task):
    return make_builder(read_recipe(task)).sizes.standard


def stored(run):
    return read_toml(run.path / "config.toml")


def test_only_the_recipes_for_ones_own_data_are_sized():
    assert [name for name in recipes.built_in() if NewRun(read_recipe(name), {}).open_keys] == SIZED


@pytest.mark.parametrize("task", SIZED)
def test_a_run_prints_what_check_prints_and_stores_it_as_ordinary_settings(
    task, data, cli, tmp_path
):
    given = arguments(unsized(task, data))
    size = json.loads(cli("check", task, *given, "--json").out)["size"]
    assert size.keys() == standard(task).keys()
    assert size != standard(task) or task == "ctc"  # whose standard size is its smallest
    table = [line.replace(",", "").split() for line in cli("check", task, *given).lines]
    said = cli("train", task, *given, "--out", tmp_path / "run").err
    settings = read_toml(tmp_path / "run/config.toml")
    assert "model.size" not in settings
    for key, value in size.items():
        assert [key, f"{value:g}"] in table
        assert f"{key}={value:g}" in said
        assert settings[key] == value


def test_a_stored_run_keeps_its_size_under_another_budget(data, tmp_path):
    run = seqloom.train("transformer", tmp_path / "run", unsized("transformer", data))
    before = stored(run)
    assert "size" not in check(run.path / "config.toml", {"train.epochs": 1000})
    assert stored(seqloom.resume(run, {"train.steps": 3})) == before | {"train.steps": 3}
    with pytest.raises(InputError, match="model.size cannot change in a resume"):
        seqloom.resume(run, {"train.steps": 4, "model.size": "auto"})


@pytest.mark.parametrize(
    "changes", [{"vocab.size": 77}, {"model.dropout": 0.33}, {"batch.tokens": 99}]
)
def test_what_the_user_sets_wins_and_the_rest_is_sized(changes, data):
    free = check("transformer", unsized("transformer", data))["size"]
    new = NewRun(read_recipe("transformer"), unsized("transformer", data, changes))
    size = new.choose_size()
    assert size.keys() == free.keys() - changes.keys()
    assert size["model.layers"] == free["model.layers"]
    assert new.builder(size).settings.flat().items() >= changes.items()


@pytest.mark.parametrize(
    ("task", "changes", "left_out"),
    [
        ("transformer", {"batch.size": 4}, "batch.tokens"),
        ("word-lm", {"batch.tokens": 70}, "batch.size"),
    ],
)
def test_a_batch_in_the_other_unit_wins_too(task, changes, left_out, data):
    size = check(task, unsized(task, data, changes))["size"]
    assert size.keys() == standard(task).keys() - {left_out}


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("transformer", {"model.layers": 1}),
        ("transformer", {"model.width": 64}),
        ("text-lm", {"model.heads": 2}),
        ("bert", {"model.ffn": 32}),
        ("word-lm", {"model.embedding": 8}),
        ("ctc", {"model.size": " Standard"}),
    ],
)
def test_a_key_of_the_shape_leaves_all_the_rest_at_the_standard(task, changes, data):
    new = NewRun(read_recipe(task), unsized(task, data, changes))
    assert new.choose_size() == {}
    settings = new.builder({}).settings.flat()
    assert "model.size" not in settings
    assert all(settings[key] == changes.get(key, x) for key, x in standard(task).items())


@pytest.mark.parametrize(
    ("line", "is_sized"), [("width = 64", False), ("dropout = 0.33", True)], ids=["shape", "other"]
)
def test_a_copy_of_the_recipe_is_edited_like_any_other(line, is_sized, data, tmp_path):
    text = recipe_to_edit("transformer").replace("[model]", f"[model]\n{line}")
    recipe = read_recipe(write_lines(tmp_path / "mine.toml", [text]))
    new = NewRun(recipe, unsized("transformer", data))
    size = new.choose_size()
    assert bool(size) == is_sized
    name, value = line.split(" = ")
    assert getattr(new.builder(size).settings.model, name) == float(value)


def test_a_copy_that_has_a_vocabulary_file_is_given_no_size_for_one(tmp_path):
    text = recipe_to_edit("bert").replace("# keep_marks = true", 'file = "vocab.txt"')
    new = NewRun(read_recipe(write_lines(tmp_path / "mine.toml", [text])), {})
    assert set(new.open_keys) == standard("bert").keys() - {"vocab.size"}


def test_asking_for_it_replaces_the_size_of_a_stored_recipe(trained):
    config = trained("transformer").path / "config.toml"
    size = check(config, {"model.size": "auto"})["size"]
    assert size["model.width"] != read_toml(config)["model.width"]


def test_asking_for_it_beside_a_shape_is_said_to_do_nothing(data, cli):
    given = arguments(unsized("word-lm", data, {"model.width": 8}))
    assert "chooses nothing" not in cli("check", "word-lm", *given).err
    assert "model.width is set" in cli("check", "word-lm", *given, "model.size=auto").err


def test_fine_tuning_has_the_shape_of_its_model_and_the_standard_for_the_rest(
    trained, data, tmp_path
):
    source = trained("transformer")
    given = unsized("transformer", data, {"train.init_from": source.path})
    settings = stored(seqloom.train("transformer", tmp_path / "run", given))
    assert settings["model.width"] == stored(source)["model.width"]
    assert settings["batch.tokens"] == standard("transformer")["batch.tokens"]
    assert "model.size" not in settings


def test_asking_for_it_when_fine_tuning_is_said_to_do_nothing(trained, data, cli):
    changes = {"train.init_from": trained("word-lm").path, "model.size": "auto"}
    said = cli("check", "word-lm", *arguments(unsized("word-lm", data, changes))).err
    assert "train.init_from is set, so model.size=auto chooses nothing" in said


def test_the_lstm_of_ctc_is_never_sized(data):
    given = unsized("ctc", data, {"model.encoder": "lstm"})
    assert "size" not in check("ctc", given)
    with pytest.raises(InputError, match="model.size has no effect unless model.encoder is conv"):
        check("ctc", given | {"model.size": "auto"})


@pytest.mark.parametrize("changes", [{"vocab.kind": "words"}, {"vocab.bytes": False}])
def test_a_vocabulary_without_bytes_is_not_made_smaller(changes, data):
    usual = standard("transformer")["vocab.size"]
    assert check("transformer", unsized("transformer", data))["size"]["vocab.size"] < usual
    size = check("transformer", unsized("transformer", data, changes))["size"]
    assert size["vocab.size"] == usual


def test_a_small_vocabulary_does_not_leave_out_the_longer_pairs(tmp_path):
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=7)) for _ in range(400)]
    for language in "en", "de":
        lines = [" ".join(chance.choices(words, k=100)) for _ in range(60)]
        write_lines(tmp_path / f"long.{language}", lines)
    given = {"data.train": tmp_path / "long", "data.source": "en", "data.target": "de"}
    sized, usual = (check("transformer", given | {"model.size": x}) for x in ("auto", "standard"))
    assert sized["train"]["longest"] > standard("transformer")["data.max_length"]
    assert sized["train"]["examples"] == usual["train"]["examples"]


def test_blank_rows_do_not_count_towards_the_size(tmp_path):
    def size_with(blanks):
        for language in "en", "de":
            write_lines(tmp_path / f"{blanks}.{language}", [*sentences(200, 0), *[""] * blanks])
        given = {"data.train": tmp_path / str(blanks), "data.source": "en", "data.target": "de"}
        return NewRun(read_recipe("transformer"), given).choose_size()

    assert size_with(6000) == size_with(0)


def test_a_validation_set_as_large_as_the_corpus_is_translated_less_often(data):
    given = unsized("transformer", data)
    held_out = check("transformer", given | {"data.valid": None})
    as_large = check("transformer", given | {"data.valid": given["data.train"]})
    assert held_out["size"]["train.validate_epochs"] == 1
    assert as_large["size"]["train.validate_epochs"] == 5


def test_validation_follows_so_many_epochs_and_the_last(train):
    run = train("word-lm", {"train.steps": None, "train.epochs": 5, "train.validate_epochs": 2})
    assert [event["epoch"] for event in events(run, "valid")] == [2, 4, 5]


@pytest.mark.parametrize("task", SIZED)
def test_more_data_and_more_time_give_more_weights_and_every_size_can_be_built(task, data):
    assets = make_builder(read_recipe(task), unsized(task, data)).learn_assets()
    sizes = [chosen(task, 2**power, {"train.epochs": 20}) for power in range(10, 36)]
    distinct = {json.dumps(size): size for size in sizes}.values()
    counts = [make_builder(read_recipe(task), size).count_parameters(assets) for size in distinct]
    assert counts == sorted(counts)
    assert len(set(counts)) >= 4


@pytest.mark.parametrize("task", SIZED)
def test_neither_much_data_nor_much_time_alone_makes_it_larger(task):
    for tokens, minutes in (10**10, 1), (10_000, 10_000):
        size = chosen(task, tokens, {"train.minutes": minutes})
        assert size["model.width"] <= standard(task)["model.width"]


@pytest.mark.parametrize("task", ["transformer", "text-lm", "word-lm"])
def test_more_passes_get_more_dropout(task):
    few, many = (chosen(task, 300_000, {"train.epochs": x})["model.dropout"] for x in (1, 100))
    assert few < many


def test_a_budget_in_updates_counts_the_batch_that_the_user_sets():
    given = {"train.steps": 10_000}
    small, large = (chosen("transformer", 10**9, given | {"batch.size": x}) for x in (4, 4000))
    assert small["model.width"] < large["model.width"]


@pytest.mark.parametrize("budget", ["train.steps", "train.epochs", "train.minutes"])
def test_the_device_counts_under_minutes_alone_and_nothing_is_timed(budget, monkeypatch):
    given = {budget: 10}
    monkeypatch.setattr(sizing, "fastest_precision", lambda: Precision.BFLOAT16)
    with monkeypatch.context() as clocks:
        for name in "time", "perf_counter", "monotonic":
            clocks.delattr(time, name)
        usual = chosen("text-lm", 10**8, given)
    faster = [
        chosen("text-lm", 10**8, given | {"train.threads": 64}),
        chosen("text-lm", 10**8, given | {"train.threads": 4, "train.precision": "auto"}),
        chosen("text-lm", 10**8, given, ranks=32),
    ]
    monkeypatch.setattr(sizing, "training_devices", lambda *_: [torch.device("cuda")])
    faster.append(chosen("text-lm", 10**8, given))
    assert [size != usual for size in faster] == [budget == "train.minutes"] * len(faster)


def test_a_job_that_torchrun_restarts_keeps_the_size_that_it_began_with(
    data, tmp_path, monkeypatch
):
    given = unsized("word-lm", data)
    seqloom.train("word-lm", tmp_path / "run", given)
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    monkeypatch.setattr(sizing.Sizes, "choose", lambda sizes, *_: sizes.standard)
    with pytest.raises(InputError, match="is finished"):
        seqloom.train("word-lm", tmp_path / "run", given)
    with pytest.raises(InputError, match="already holds a run"):
        seqloom.train("word-lm", tmp_path / "run", given | {"model.dropout": 0.45})


@pytest.mark.parametrize(
    ("task", "tokens", "minutes"),
    [
        ("transformer", 240_000, 10),
        ("transformer", 490_000, 10),
        ("text-lm", 2_450_000, 10),
        ("word-lm", 920_000, 10),
        ("ctc", 240_000, 10),
        ("bert", 275_000, 2),
    ],
)
@pytest.mark.parametrize("precision", [Precision.FLOAT32, Precision.BFLOAT16])
def test_the_runs_that_the_standard_was_tuned_on_get_it(
    task, tokens, minutes, precision, monkeypatch
):
    monkeypatch.setattr(sizing, "fastest_precision", lambda: precision)
    given = {"train.minutes": minutes, "train.precision": "auto"}
    assert chosen(task, tokens, given) == standard(task)
