"""Recipes, overrides and the command line."""

import subprocess
import sys

import pytest
from corpora import tiny, write_lines
from hypothesis import given
from hypothesis import strategies as st
from support import SEQLOOM, arguments, events, needs_linux

import seqloom
from seqloom import InputError, recipes
from seqloom.api.configuring import make_builder, read_recipe
from seqloom.api.training import check
from seqloom.settings.toml import as_toml


def settings(recipe, *overrides):
    given = dict(item.split("=", 1) for item in overrides)
    return make_builder(read_recipe(recipe), given).settings


@pytest.mark.parametrize("name", recipes.built_in())
def test_a_printed_recipe_and_its_resolved_form_are_recipes(name, cli, tmp_path):
    assert name in cli("recipes").out
    printed = write_lines(tmp_path / "printed.toml", [cli("recipes", name).out])
    resolved = write_lines(tmp_path / "resolved.toml", [as_toml(settings(name))])
    assert settings(printed) == settings(resolved) == settings(name)


@pytest.mark.parametrize(
    "name",
    [
        "ptb-deep-lstm",
        "ptb-zaremba-large",
        "ptb-hmlstm",
        "ami-lstmp",
        "iwslt-gnmt",
        "wmt-transformer-base",
        "bert-base",
    ],
)
@pytest.mark.slow
def test_published_set_ups_train_at_full_size(name, data, tmp_path):
    task = read_recipe(name)["task"]
    overrides = {
        key: value for key, value in tiny(task, data).items() if key.startswith(("data.", "train."))
    }
    overrides |= {
        "train.steps": 2,
        "batch.size": 2,
        "train.final": "last",
        "checkpoint.snapshots": 0,
    }
    overrides |= {"features.width": 5} if task == "acoustic" else {}
    overrides |= {"decode.max_length": 2} if "data.source" in overrides else {}
    first, second = events(seqloom.train(name, tmp_path / "run", overrides), "train")
    assert first["grad_norm"] > 0
    assert second["loss"] > 0
    for stored in tmp_path.rglob("*.safetensors"):
        stored.unlink()


def test_bert_base_has_its_published_size(data, tmp_path):
    vocabulary = write_lines(
        tmp_path / "vocab.txt", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "dog", *range(30516)]
    )
    assert (
        check(
            "bert-base",
            {
                "data.train": data / "train.txt",
                "data.valid": data / "train.txt",
                "vocab.file": vocabulary,
            },
        )["model"]["parameters"]
        == 110_106_428
    )


def test_overrides_replace_what_they_rival():
    found = settings(
        "ptb-deep-lstm",
        "train.minutes=2",
        "batch.tokens=99",
        "batch.window=5",
        "optimizer.name=Muon",
        "schedule.name=constant",
    )
    assert (found.train.budget, found.batch.size, found.batch.buckets) == (("minutes", 2), None, 0)
    assert (found.optimizer.lr, found.optimizer.momentum) == (0.008, 0.95)  # as `word-lm` has
    assert "schedule.margin" not in found.flat()
    assert settings("ami-lstmp", "batch.buckets=100,200").train.divisor == "tokens"
    assert settings("iwslt-gnmt", "batch.buckets=[[5,6],[9,9]]").batch.buckets == [(5, 6), (9, 9)]
    assert settings("transformer", "data.source=no", "data.target=0").data.target == "0"


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        (
            "word-lm",
            ["model.widht=3"],
            "model.widht is not a setting of word-lm; did you mean model.width?",
        ),
        ("word-lm", ["model.heads=3"], "model.heads is not a setting"),
        ("word-lm", ["model.dropout=1.5"], "model.dropout=1.5: input should be less than 1"),
        ("word-lm", ["optimizer.lr=nan"], "optimizer.lr=nan"),
        ("word-lm", ["train.epochs=0"], "train.epochs=0"),
        ("word-lm", ["train.steps=3", "train.epochs=2"], "exactly one of train.steps"),
        ("word-lm", ["batch.size=3", "batch.tokens=2"], "exactly one of batch.size"),
        (
            "word-lm",
            ["schedule.margin=1"],
            "schedule.margin has no effect unless schedule.name is plateau",
        ),
        ("word-lm", ["batch.ratio=1"], "batch.ratio has no effect unless batch.buckets is set"),
        ("word-lm", ["data.encoding=klingon"], "unknown encoding"),
        ("word-lm", ["vocab.size=2000000"], "less than or equal to 1000000"),
        ("word-lm", [], "data.train is not set"),
        ("char-lm", ["model.cell=lstm", "model.slope=2"], "model.slope has no effect"),
        ("transformer", ["model.heads=3"], "must be a multiple of model.heads=3"),
        ("transformr", [], "did you mean transformer?"),
    ],
)
def test_faulty_settings_are_named(recipe, overrides, message, cli):
    assert message in cli("check", recipe, *overrides, status=2).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('task = "word-lm"\n[train\n', "line 2"),
        ("[train]\nsteps = 1", "names no task"),
        ('task = "word-lm"\nbatch.size = 1\ntrain.steps = 1\nschedule.margin = 1', "no effect"),
        ('task = "word-lm"\nmodel.width.more = 1', "model.width"),
        ("task = " + "[" * 5000 + "]" * 5000, "not valid TOML"),
    ],
    ids=range(5),
)
def test_faulty_recipe_files_are_named(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        settings(write_lines(tmp_path / "recipe.toml", [text]), "data.train=text")


@given(
    st.sampled_from(sorted(settings("gnmt").flat())), st.text('0123456789[],.-e"tru ', max_size=8)
)
def test_any_override_is_taken_or_refused(key, value):
    try:
        assert settings("gnmt", f"{key}={value}").task == "gnmt"
    except InputError as error:
        assert key.rpartition(".")[2] in str(error)


def test_help_does_not_import_pytorch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "seqloom", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "fill-mask" in result.stdout
    assert " torch" not in result.stderr
    assert " numpy" not in result.stderr


def test_a_verb_for_another_task_is_refused(trained, cli):
    assert (
        "word-lm model, which `translate` is not for"
        in cli("translate", trained("word-lm").path, status=2).err
    )
    assert "not a run folder" in cli("score", trained("word-lm").path / "nothing", status=2).err


WITHOUT_EXTRAS = """
import sys
extras = "onnx ctranslate2 huggingface_hub pyarrow tensorboard transformers jiwer soundfile soxr"
sys.modules |= dict.fromkeys([*extras.split(), "kaldi_native_io", "kaldi_native_fbank"])
import seqloom.api.training, seqloom.report
from seqloom.tasks import TASKS, find_builder
[find_builder(task) for task in TASKS]
"""


def test_no_task_needs_an_extra_to_be_imported():
    done = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_missing_extra_gives_the_install_command(trained, cli, monkeypatch, data):
    run = trained("ctc").path
    monkeypatch.setitem(sys.modules, "soundfile", None)
    assert (
        'pip install ".[speech]"' in cli("transcribe", run, next(data.glob("*.wav")), status=2).err
    )


@pytest.mark.parametrize("fault", ["model", "line"])
@needs_linux
@pytest.mark.slow
def test_what_is_too_large_is_refused_under_a_cap_on_memory(fault, data, tmp_path):
    import resource

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CPU, (120, 120))

    changes = (
        {"model.width": 200_000}
        if fault == "model"
        else {"data.train": write_lines(tmp_path / "line", ["word " * 10**7])}
    )
    words = [
        "train",
        "word-lm",
        *arguments(tiny("word-lm", data, changes)),
        "--out",
        tmp_path / "run",
    ]
    result = subprocess.run([*SEQLOOM, *words], capture_output=True, text=True, preexec_fn=cap)
    assert result.returncode == 2
    assert (
        "parameters and needs 7," if fault == "model" else "line 1: longer than 10,000,000"
    ) in result.stderr


def test_a_number_too_long_to_convert_is_refused(tmp_path):
    (recipe := tmp_path / "long.toml").write_text(f'task = "word-lm"\nmodel.width = {"1" * 5000}\n')
    with pytest.raises(InputError, match="long.toml"):
        seqloom.train(recipe, tmp_path / "run")
