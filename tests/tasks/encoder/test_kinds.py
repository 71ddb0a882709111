"""Several labels for a text, a number, and probabilities that can be trusted."""

import json

import numpy as np
import pytest
import torch
from corpora import sentences, tiny, write_lines
from published import publish, tuning
from scipy import stats
from sklearn.metrics import f1_score
from support import events

import seqloom
from seqloom import InputError
from seqloom.formats.tables.labels import kind_of_labels, labels_in
from seqloom.tasks.encoder.correlation import correlations
from seqloom.tasks.encoder.labels.calibration import (
    calibration_error,
    fit_temperature,
    fit_thresholds,
)

pytestmark = pytest.mark.quick

TOPICS = ["dog", "fox", "hill"]
TEXTS = sentences(40, 9)
LEARNS = {"train.steps": 200, "train.token_dropout": 0, "train.subword_dropout": 0}
LEARNS |= {
    "batch.size": 16,
    "optimizer.lr": 0.01,
    "train.log_every": 50,
    "train.validate_epochs": 9,
}


def topics_of(text):
    return [x for x in TOPICS if x in text.split()]


def price_of(text):
    return 1000.5 + 100 * ("fox" in text) - 30 * ("dog" in text)


def records(path, texts, label):
    return write_lines(path, [json.dumps({"text": x, "label": label(x)}) for x in texts])


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    def train(label):
        folder = tmp_path_factory.mktemp("kind")
        files = {
            "data.train": records(folder / "train.jsonl", sentences(200, 1), label),
            "data.valid": records(folder / "valid.jsonl", TEXTS, label),
            "train.report": True,
        }
        return seqloom.train("classify", folder / "run", tiny("classify", data, LEARNS | files))

    return {"several": train(topics_of), "number": train(price_of)}


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ("a/b/a,b", "several"),
        ("a/b/c/B; A/a|c", "several"),
        ("1/2/3/1,2,3", "several"),
        ('["a"]/["b"]/[]', "several"),
        ("['a' 'b']/['c']", "several"),
        ("[3]/[1 4]", "several"),
        ("Food, Drink/Travel/Home, Garden", "class"),
        ("[deleted]/[removed]/kept", "class"),
        ("1.0/2.0/3", "class"),
        ("1,0/2,0", "class"),
        ("v1.5/2.5/other", "class"),
        ("1/2.5/-3e-2", "number"),
        ("5/4,75/3,8", "number"),
        ("0.5/1.5/oops", "number"),
    ],
)
def test_the_kind_is_what_a_person_would_see(cells, kind):
    assert kind_of_labels(cells.split("/"), "t") == kind


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("3/4/5/3,5/4,5", "number or two labels"),
        ("[0, 1, 0]/[1, 1, 0]", "flags"),
        ("[0. 1.]/[1. 0.]", "flags"),
    ],
)
def test_a_kind_that_is_in_doubt_is_refused(cells, message):
    with pytest.raises(InputError, match=message):
        kind_of_labels(cells.split("/"), "t")


@pytest.mark.parametrize(
    "cell", ["it's, b c", "it's;b c;", '["it\'s", "b c"]', "[\"it's\", 'b c']", "[\"it's\" 'b c']"]
)
def test_a_list_is_read_however_it_was_written(cell):
    assert labels_in(cell) == ["it's", "b c"]


def test_several_labels_are_learned_and_scored_as_by_scikit_learn(runs, cli):
    run, model = runs["several"], seqloom.load(runs["several"])
    found = model.classify(TEXTS)
    true, given = (
        [[x in own for x in TOPICS] for own in side] for side in (map(topics_of, TEXTS), found)
    )
    for mean in "macro", "micro":
        assert run.valid[f"{mean}_f1"] == pytest.approx(f1_score(true, given, average=mean))
    assert run.valid["micro_f1"] > 0.9
    assert "Each label" in (run.path / "report.html").read_text()
    assert cli("classify", run.path, stdin="the fox near a dog\nred\n").lines == ["dog,fox", ""]
    answer = json.loads(cli("classify", run.path, "--json", stdin="the fox\n").out)
    assert (answer["labels"], sorted(answer["probabilities"])) == (["fox"], TOPICS)
    assert len(events(run, "end")[0]["decode.thresholds"]) == 3
    assert seqloom.load(run, overrides={"decode.thresholds": 0}).classify(["red"]) == [TOPICS]


def test_joined_labels_give_the_run_that_lists_do(data, tmp_path):
    texts = [x for x in sentences(60, 1) if topics_of(x)]
    rows = [f'{x};"{", ".join(topics_of(x))}"' for x in texts]
    files = (
        records(tmp_path / "a.jsonl", texts, topics_of),
        write_lines(tmp_path / "b.csv", ["Text;Labels", *rows]),
    )
    one, other = (
        seqloom.train(
            "classify", f"{x}-run", tiny("classify", data, {"data.train": x, "data.valid": None})
        )
        for x in files
    )
    assert one.valid == other.valid


def test_a_number_is_learned_in_its_own_units(runs, cli):
    run = runs["number"]
    true, found = np.array([*map(price_of, TEXTS)]), seqloom.load(run).classify(TEXTS)
    assert run.valid["rmse"] == pytest.approx(np.sqrt(np.mean((true - found) ** 2)), rel=1e-3)
    assert run.valid["rmse"] < 0.3 * true.std()
    assert "better than the mean" in run.summary
    assert float(cli("classify", run.path, stdin=TEXTS[0]).out) == pytest.approx(found[0], rel=1e-5)
    assert json.loads(cli("classify", run.path, "--json", stdin=TEXTS[0]).out).keys() == {"value"}


def test_a_cell_that_is_no_number_is_named(data, tmp_path):
    table = write_lines(
        tmp_path / "t.csv", ["text,score", "a,0.5", "b,NaN", "c,1.5", "d,2 stars", "e,3"]
    )
    with pytest.raises(InputError, match="t.csv, line 5: '2 stars' is not a number"):
        seqloom.train("classify", tmp_path / "run", tiny("classify", data, {"data.train": table}))


@pytest.mark.parametrize("kind", ["several", "number"])
def test_an_export_answers_alike_and_a_start_is_taken_over(kind, runs, data, tmp_path, cli):
    from transformers import pipeline

    run = runs[kind]
    cli("export", run.path, "--to", "transformers", "--out", out := tmp_path / "out")
    theirs = pipeline("text-classification", str(out), top_k=None, device="cpu")(TEXTS)
    for ours, scores in zip(
        seqloom.load(run).classify_with_probabilities(TEXTS), theirs, strict=True
    ):
        wanted = {x["label"]: x["score"] for x in scores}
        assert ours.get("probabilities", ours) == pytest.approx(wanted, rel=1e-3)
    wanted = seqloom.load(run).classify(TEXTS)
    assert seqloom.load(out).classify(TEXTS) == (
        pytest.approx(wanted) if kind == "number" else wanted
    )

    valid = run.path.parent / "valid.jsonl"
    given = {"data.train": valid, "data.valid": valid, "model.head_rate": 7, "data.max_length": 24}
    tuned = seqloom.train("classify", tmp_path / "run", tuning("classify", data, run.path, given))
    metric = "rmse" if kind == "number" else "micro_f1"
    assert tuned.start[metric] == pytest.approx(run.valid[metric], rel=1e-3)


def test_a_published_model_with_one_output_gives_a_number(tmp_path):
    (answer,) = seqloom.load(publish(tmp_path, "bert", "classify", ["score"])).classify(["a\tdog"])
    assert isinstance(answer, float)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"train.metric": "rmse"}, "choose accuracy or"), ({"decode.thresholds": 0.3}, "no effect")],
)
def test_a_setting_of_another_kind_is_refused(changes, message, train):
    with pytest.raises(InputError, match=message):
        train("classify", changes)


def test_correlations_are_those_of_scipy():
    x, y = np.random.default_rng(0).integers(5, size=(2, 50)).astype(float)
    wanted = {"spearman": stats.spearmanr(x, y)[0], "pearson": stats.pearsonr(x, y)[0]}
    assert correlations(x, y) == pytest.approx(wanted)
    assert correlations(x, 0 * y) == {"spearman": 0, "pearson": 0}


@pytest.mark.parametrize("wrong_by", [0.4, 3])
def test_a_temperature_makes_confidence_equal_accuracy(wrong_by):
    true_logits = 2 * torch.randn(20_000, 4)
    flags = torch.eye(4)[true_logits.softmax(1).multinomial(1)[:, 0]]
    logits = true_logits * wrong_by

    def error(temperature):
        best = (logits / temperature).softmax(1).max(1)
        return calibration_error(best.values, best.indices == flags.argmax(1))

    temperature = fit_temperature(logits, flags, lambda x: x.softmax(1))
    assert temperature == pytest.approx(wrong_by, rel=0.05)
    assert error(temperature) < 0.02 < 0.1 < error(1)


def test_a_few_right_answers_do_not_make_a_model_certain():
    flags = torch.eye(2)[[0, 1, 0]]
    temperature = fit_temperature(flags, flags, lambda x: x.softmax(1))
    assert (flags / temperature).softmax(1).max() == pytest.approx(0.875, abs=0.01)


def test_thresholds_are_near_the_best_for_true_probabilities():
    chances = torch.rand(20_000, 2) ** torch.tensor([1.0, 8.0])
    flags = torch.rand_like(chances) < chances
    for column, threshold in enumerate(fit_thresholds(chances, flags)):
        scores = [
            f1_score(flags[:, column], chances[:, column] > x)
            for x in (threshold, *np.arange(0.1, 1, 0.1))
        ]
        assert scores[0] > max(scores) - 0.003


def test_a_model_answers_with_the_temperature_that_its_run_chose(trained):
    run = trained("classify")
    temperature = events(run, "end")[0]["decode.temperature"]
    raw, calibrated = (
        seqloom.load(run, overrides=x).classify_with_probabilities(["a dog"])[0]["probabilities"]
        for x in ({"decode.temperature": 1}, {})
    )
    odds = [np.log(x["long"] / x["short"]) for x in (raw, calibrated)]
    assert odds[1] == pytest.approx(odds[0] / temperature, rel=1e-2)
    assert temperature != 1


@pytest.mark.parametrize(
    ("kind", "labels"), [("several", ["fox", "dog"]), ("number", ["1000", "1100"])]
)
def test_a_few_corrections_keep_the_starts_kind_and_labels(kind, labels, runs, data, tmp_path):
    table = write_lines(tmp_path / "t.tsv", [f"{x}\t{labels[n % 2]}" for n, x in enumerate(TEXTS)])
    given = tuning("classify", data, runs[kind].path, {"data.train": table, "data.valid": table})
    run = seqloom.train("classify", tmp_path / "run", given)
    (answer,) = seqloom.load(run).classify_with_probabilities(["a fox"])
    assert sorted(answer.get("probabilities", answer)) == (
        TOPICS if kind == "several" else ["value"]
    )
    assert run.start


@pytest.mark.parametrize(
    ("cells", "message"), [("950 1,200 12,500", "line 3.*thousands"), ("0.5 -1 2", "no label")]
)
def test_a_number_that_may_mean_something_else_is_refused(cells, message, train, tmp_path):
    table = write_lines(
        tmp_path / "t.tsv", ["text\tscore", *(f"a {x}\t{x}" for x in cells.split())]
    )
    with pytest.raises(InputError, match=message):
        train("classify", {"data.train": table, "data.valid": table})


def test_an_average_keeps_the_thresholds_of_its_run(runs, tmp_path, cli):
    cli("average", runs["several"].path, "--last", 1, "--out", tmp_path / "last")
    ours, wanted = (seqloom.load(x) for x in (tmp_path / "last", runs["several"]))
    assert ours.classify_with_probabilities(TEXTS) == wanted.classify_with_probabilities(TEXTS)


def test_a_head_of_several_numbers_leaves_the_encoder_of_use(tmp_path, caplog):
    model = seqloom.load(publish(tmp_path, "bert", "classify", problem_type="regression"))
    assert model.embed(["a dog"]).shape == (1, 32)
    assert "without its head" in caplog.text


def test_an_unquoted_list_may_have_one_label():
    assert [labels_in(x) for x in ("[sports]", "[sports, news]")] == [
        ["sports"],
        ["sports", "news"],
    ]
