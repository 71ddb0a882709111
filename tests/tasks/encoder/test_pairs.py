"""Learning vectors from pairs."""

import json

import numpy as np
import pytest
from corpora import WORDS, write_lines
from published import publish, tuning
from scipy import stats
from support import EXACT, assert_same_run

import seqloom
from seqloom import InputError
from seqloom.formats.tables.texts import read_pairs_of_texts

pytestmark = pytest.mark.quick

MATCHES = list(zip(WORDS, WORDS[1:] + WORDS[:1], strict=True))[::2]


@pytest.fixture
def matches(tmp_path):
    """Each word has a match that looks nothing like it, and every pair is there twice."""
    rows = [f"{query},{answer}" for query, answer in 2 * MATCHES]
    table = write_lines(tmp_path / "matches.csv", ["question,answer", *rows])
    return {"data.train": table, "data.valid": table}


@pytest.mark.parametrize(
    ("lines", "cells"),
    [
        (["id,Query,Passage", "1,a,b"], ["a", "b"]),
        (["a fox\tthe dog"], ["a fox", "the dog"]),
        (["a fox\tthe dog\t4.5"], ["a fox", "the dog", "4.5"]),
        (["score;sentence1;sentence2", "2,5;a;b", "NaN;c;d", "1;;d"], ["a", "b", "2,5"]),
        (['{"anchor": "a", "positive": "b"}'], ["a", "b"]),
        (['{"question1": "a", "question2": "b", "label": 0}'], ["a", "b", "0"]),
    ],
)
def test_a_table_has_matches_or_scores(lines, cells, tmp_path):
    table = write_lines(tmp_path / "table.txt", lines)
    assert [row.cells for row in read_pairs_of_texts(str(table), "utf-8", None)] == [cells]


def test_labels_that_are_no_scores_are_refused(tmp_path):
    table = write_lines(tmp_path / "t.csv", ["premise,hypothesis,label", "a,b,contradiction"])
    with pytest.raises(InputError, match="line 2: the score 'contradiction' is not a number"):
        list(read_pairs_of_texts(str(table), "utf-8", None))


def test_spearman_is_that_of_the_cosines_that_a_user_gets(trained, data):
    rows = [line.split("\t") for line in (data / "valid-pairs.tsv").read_text().splitlines()]
    first, second, scores = zip(*rows, strict=True)
    model = seqloom.load(trained("embed"))
    cosines = (model.embed(first) * model.embed(second)).sum(1)
    wanted = stats.spearmanr(cosines, list(map(float, scores)))[0]
    assert trained("embed").valid["spearman"] == pytest.approx(wanted)


def test_matches_are_learned_and_a_copy_is_no_wrong_answer(matches, train):
    run = train("embed", matches | {"train.steps": 80, "batch.size": 12, "optimizer.lr": 0.01})
    assert run.valid["loss"] < np.log(2) / 2
    model = seqloom.load(run)
    queries, answers = (model.embed(side) for side in zip(*MATCHES, strict=True))
    assert (queries @ answers.T).argmax(1).tolist() == list(range(len(MATCHES)))
    assert run.valid["recall_at_1"] == 1


def test_matches_give_the_same_model_however_a_run_is_divided(matches, train):
    divided = train("embed", matches | EXACT | {"train.threads": 2, "train.accumulate": 2})
    assert_same_run(divided, train("embed", matches | EXACT), 1e-7)


def test_a_start_keeps_its_pooling_and_its_prompts(matches, data, tmp_path, cli):
    from sentence_transformers import SentenceTransformer

    start = publish(tmp_path / "start", "mpnet")
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": x, "type": f"sentence_transformers.models.{y}"} for x, y in kinds.items()]
    (start / "1_Pooling").mkdir()
    for name, config in {
        "modules.json": modules,
        "1_Pooling/config.json": {"pooling_mode": ["max", "mean"], "include_prompt": False},
        "config_sentence_transformers.json": {"prompts": {"query": "the red ", "document": "a "}},
    }.items():
        (start / name).write_text(json.dumps(config))
    run = seqloom.train("embed", tmp_path / "run", tuning("embed", data, start, matches))
    cli("export", run.path, "--to", "transformers", "--out", tmp_path / "out")
    theirs = SentenceTransformer(str(tmp_path / "out"), device="cpu")
    vectors = []
    for prompt, texts in zip(["query", "document"], zip(*MATCHES, strict=True), strict=True):
        vectors.append(seqloom.load(run, overrides={"decode.prompt": prompt}).embed(texts))
        np.testing.assert_allclose(vectors[-1], theirs.encode(texts, prompt_name=prompt), atol=1e-5)
    logged = np.loadtxt(run.path / "outputs/valid.txt")[: len(MATCHES)]
    np.testing.assert_allclose(logged, (vectors[0] * vectors[1]).sum(1), atol=1e-5)
    with pytest.raises(InputError, match="only 'query', 'document'"):
        seqloom.load(run, overrides={"decode.prompt": "title"}).embed(["a"])


def test_pairs_with_a_column_that_may_be_a_score_are_not_taken_for_matches(tmp_path):
    rows = ["id,qid1,question1,question2,is_duplicate", "1,7,a,b,0", "2,8,c,d,1"]
    with pytest.raises(InputError, match="data.columns=question1,question2,is_duplicate"):
        list(read_pairs_of_texts(str(write_lines(tmp_path / "t.csv", rows)), "utf-8", None))
