"""What users with little parallel text do: several targets, samples, and scores to judge by."""

import json

import pytest
import sacrebleu
from corpora import sentences, write_lines
from support import events, opened

import seqloom
from seqloom import InputError

CHINESE = ["我喜欢用 Python 写程序。", "今天天气很好，我们去公园。"]
JAPANESE = ["私は毎日学校へ行きます。", "これは面白い本です。"]
THAI = ["วันนี้อากาศดีมาก", "ฉันชอบกินข้าว"]


@pytest.mark.parametrize(
    ("references", "tokeniser"),
    [
        (CHINESE, "zh"),
        (JAPANESE, "char"),
        (THAI, "char"),
        (["a trip to 東京 by train", "b"], "13a"),
    ],
)
def test_bleu_suits_the_script(references, tokeniser):
    assert seqloom.bleu(references, [references]).score == pytest.approx(100)
    hypotheses = [references[0][2:], references[1]]
    wanted = sacrebleu.corpus_bleu(hypotheses, [references], "none", tokenize=tokeniser)
    found = seqloom.bleu(hypotheses, [references])
    assert (found.score, f"tok:{tokeniser}" in found.signature) == (wanted.score, True)


def test_a_blank_reference_is_a_missing_one():
    hypotheses, references = ["a b c d"], ["a b c d e f g h i j"]
    alone, with_blank = (seqloom.bleu(hypotheses, x) for x in ([references], [references, [" "]]))
    assert (with_blank.score, with_blank.chrf) == (alone.score, alone.chrf)
    assert alone.score == pytest.approx(22.31, abs=0.01)


def test_chrf_can_pick_the_model_and_every_score_has_that_of_copying(train, data):
    run = train("gnmt", {"train.metric": "chrf", "decode.lower_case": True})
    sources, targets = ((data / f"valid.{x}").read_text().splitlines() for x in ("en", "xx"))
    copied = seqloom.bleu(sources, [targets], lower_case=True)
    for event in *events(run, "valid"), run.valid:
        assert (event["copy_bleu"], event["copy_chrf"]) == (copied.score, copied.chrf)
        assert 0 <= event["chrf"] < copied.chrf
    with pytest.raises(InputError, match="train.metric=chrf needs decode.valid_beam"):
        train("gnmt", {"train.metric": "chrf", "decode.valid_beam": 0})


def test_alpha_is_chosen_on_the_validation_data_and_stored_as_a_number(train):
    run = train("transformer", {"train.steps": 40, "train.metric": "chrf", "decode.beam": 4})
    alpha = json.loads((run.path / "model/model.json").read_text())["settings"]["decode.alpha"]
    assert alpha == events(run, "end")[0]["decode.alpha"]
    assert seqloom.load(run).evaluate()["chrf"] == run.valid["chrf"]
    for other in {1.0, max(alpha - 0.5, 0), min(alpha + 0.5, 3)}:
        metrics = seqloom.load(run, overrides={"decode.alpha": other}).evaluate()
        assert metrics["chrf"] <= run.valid["chrf"]


def test_a_sample_depends_on_the_seed_and_its_line_alone(trained, cli):
    run, lines = trained("transformer"), ["a red dog runs"] * 6 + ["", "a 12345 dog"]
    model = seqloom.load(run)
    drawn = model.translate(lines, sample=True, seed=1)
    assert len(set(drawn[:6])) > 3
    assert model.translate(lines, sample=True, seed=1, batch_size=1) == drawn
    assert model.translate(lines, sample=True, seed=2) != drawn
    command = "translate", run.path, "--sample"
    assert cli(*command, "--seed", 1, stdin="\n".join(lines)).lines == drawn
    assert "without a beam" in cli(*command, "--beam", 3, stdin="a\n", status=2).err
    assert "without --sample" in cli(*command[:2], "--seed", 3, stdin="a\n", status=2).err


def test_output_goes_to_a_file_only_when_all_is_translated(trained, cli, tmp_path):
    output = write_lines(tmp_path / "out.txt", ["kept"])
    command = "translate", trained("gnmt").path, "--output", output
    cli(*command, stdin=b"dog\n\xff\n", status=2)
    assert output.read_text() == "kept\n"
    assert not cli(*command, "--json", "--nbest", 2, stdin="dog\n\n").out
    first, blank = map(json.loads, output.read_text().splitlines())
    assert (first["nbest"][0]["text"], len(first["nbest"])) == (first["text"], 2)
    assert blank["text"] == ""


@pytest.fixture
def two_targets(tmp_path):
    lines = sentences(300, 2, longest=3)
    write_lines(tmp_path / "c.en", lines)
    write_lines(tmp_path / "c.de", map(str.upper, lines))
    write_lines(tmp_path / "c.fr", map(str.title, lines))
    return {"data.train": tmp_path / "c", "data.valid": None, "data.target": "de,fr"}


def test_one_model_translates_into_several_languages(two_targets, train, cli, tmp_path):
    longer = {"train.steps": 150, "batch.size": 32, "model.width": 32, "vocab.size": 200}
    run = train("transformer", two_targets | longer | {"decode.valid_beam": 0})
    model = seqloom.load(run)
    assert model.translate(["red dog"], to="de")[0].isupper()
    assert cli("translate", run.path, "--to", "French", stdin="red dog\n").out.istitle()
    assert "into de and fr, so choose one" in cli("translate", run.path, stdin="a\n", status=2).err
    with pytest.raises(InputError, match="into de and fr, not into es"):
        model.translate(["dog"], to="es")

    both = model.evaluate(tmp_path / "c")
    assert both["chrf"] == pytest.approx((both["chrf_de"] + both["chrf_fr"]) / 2)
    french = seqloom.load(run, overrides={"data.target": "fr"})
    assert french.evaluate(tmp_path / "c")["chrf"] == both["chrf_fr"]
    assert french.score([("dog", "Dog")]) > french.score([("dog", "DOG")])


def test_each_corpus_may_have_only_some_of_the_targets(two_targets, train, tmp_path):
    (tmp_path / "c.fr").unlink()
    with pytest.raises(InputError, match="has nothing in fr, which data.target names"):
        train("gnmt", two_targets)
    table = write_lines(tmp_path / "t.csv", ["fr,en", "chien,dog"])
    corpora = {"data.train": [tmp_path / "c", table], "data.valid": table, "train.steps": 1}
    bundle = opened(train("gnmt", two_targets | corpora))[1]
    dataset, _ = bundle.builder.read_training(bundle.assets)
    assert {x: len(places) for x, places in dataset.places_by_language.items()} == {
        "de": 300,
        "fr": 1,
    }
    write_lines(table, ["dog,chien"])
    with pytest.raises(InputError, match="t.csv needs a header that names de or fr"):
        train("gnmt", two_targets | corpora)


def test_fine_tuning_can_add_a_target_language(two_targets, train, trained):
    source = trained("transformer")
    assert seqloom.load(source).translate(["dog"], to="xx")
    with pytest.raises(InputError, match="translates into xx, not into de"):
        seqloom.load(source).translate(["dog"], to="de")
    tuned = train("transformer", two_targets | {"train.init_from": source.path})
    old, new = (opened(run)[1].assets.symbols for run in (source, tuned))
    assert (new[: len(old)], new[-2:]) == (old, ["<to:de>", "<to:fr>"])


def test_a_model_of_words_is_fine_tuned_without_the_recipes_keys_for_subwords(train):
    source = train("transformer", {"vocab.kind": "words", "train.steps": 1})
    tuned = train("transformer", {"train.init_from": source.path, "train.steps": 1})
    assert opened(tuned)[1].assets.symbols == opened(source)[1].assets.symbols
