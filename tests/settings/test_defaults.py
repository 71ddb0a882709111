"""A value's sources, and that the defaults are the right ones."""

import pytest
from corpora import tiny, write_lines
from support import events

import seqloom
from seqloom import InputError
from seqloom.api.configuring import NewRun, make_builder, read_recipe
from seqloom.settings.resolve import resolve
from seqloom.tasks.language.settings import WordSettings

pytestmark = pytest.mark.quick

SPELLED_OUT = """
task = "ctc"
model = {size = "auto", encoder = "convolutions", stack = 3}
optimizer = {name = "muon", lr = 0.012}
train = {epochs = 60, final = "last", log_every = 50}
"""


def flat(recipe, overrides=None):
    return make_builder(read_recipe(recipe), overrides).settings.flat()


def test_a_short_recipe_gets_all_that_the_built_in_one_does(task, tmp_path):
    mine = write_lines(tmp_path / "mine.toml", [f'task = "{task}"', "[train]", "steps = 40"])
    assert flat(mine) == flat(task, {"train.steps": 40})
    assert NewRun(read_recipe(mine), {}).open_keys == NewRun(read_recipe(task), {}).open_keys


@pytest.mark.parametrize(
    ("task", "wanted"),
    [
        ("transformer", {"vocab.bytes": True, "decode.split": True}),
        ("gnmt", {"vocab.bytes": True, "decode.split": True}),
        ("ctc", {"features.level": "sustained", "decode.window": 6, "data.max_seconds": 60}),
        ("bert", {"vocab.keep_marks": True}),
        ("char-lm", {"model.cell": "lstm"}),
    ],
)
def test_the_defaults_protect(task, wanted):
    found = make_builder({"task": task}).settings.flat()
    assert found.items() >= wanted.items()
    assert "placeholders" in found.get("data.protect", ["placeholders"])


@pytest.mark.parametrize(
    "overrides", [{}, {"model.encoder": "LSTM", "train.metric": "wer"}, {"train.patience": 2}]
)
def test_a_recipe_that_spells_out_the_defaults_gives_the_same_run(overrides, tmp_path):
    mine = write_lines(tmp_path / "mine.toml", [SPELLED_OUT])
    assert flat(mine, overrides) == flat("ctc", overrides)
    assert flat(mine, overrides)["train.final"] == ("best" if overrides else "last")


def test_each_source_wins_over_those_before_it():
    keys = "train.seed", "train.patience", "train.threads", "train.log_every"
    implied, recipe, given = (dict.fromkeys(keys[rank:], rank) for rank in (1, 2, 3))
    found = resolve(WordSettings, {"task": "word-lm"} | recipe, given, implied).flat()
    assert [found[key] for key in keys] == [0, 1, 2, 3]


def test_a_default_that_cannot_act_has_no_effect():
    found = make_builder({"task": "transformer"}, {"vocab.kind": "words"}).settings
    assert (found.data.protect, found.vocab.bytes, found.train.subword_dropout) == ([], False, 0)


def test_segment_names_the_cell_that_it_needs(train):
    with pytest.raises(InputError, match="model.cell=hmlstm"):
        seqloom.load(train("char-lm", {"model.cell": None})).segment(["red fox"])


def test_the_hmlstm_starts_with_a_sane_gradient(data, tmp_path):
    given = {"data.train": tiny("char-lm", data)["data.train"], "model.cell": "hmlstm"}
    given |= {"batch.size": 4, "train.steps": 1, "train.report": False}
    run = seqloom.train("char-lm", tmp_path / "run", given)
    assert events(run, "train")[0]["grad_norm"] < 10
