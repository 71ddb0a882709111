"""`classify` and `tag`: their data, metrics, starts, commands and exports."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import tokenizers
import torch
from corpora import WORDS, sentences, tiny, write_lines
from hypothesis import given
from hypothesis import strategies as st
from support import opened, weights
from torch.testing import assert_close

import seqloom
from seqloom import InputError
from seqloom.api.training import check
from seqloom.settings.toml import read_toml
from seqloom.tasks.encoder.labels import scores
from seqloom.tasks.encoder.labels.words import encode_words, windows_of
from seqloom.tasks.encoder.model import ID, shortened
from seqloom.tasks.encoder.wordpiece import MARKERS, WordPieces, make_backend

pytestmark = pytest.mark.quick

PIECES = WordPieces(make_backend([*MARKERS, "a", "b"]), "test")
LEARNING = {"train.steps": 80, "model.width": 32, "model.dropout": 0, "optimizer.lr": 0.01}
ODD_LABELS = ["<b>yes</b>", "no, «never»", "0", "0.5"]


def table(path, rows, header="text\tlabel"):
    return write_lines(path, [header, *("\t".join(row) for row in rows)])


def findings(task, data, changes):
    found = check(task, tiny(task, data, changes))["findings"]
    return {finding["kind"]: finding["message"] for finding in found}


@pytest.fixture(scope="module")
def pairs(data, tmp_path_factory):
    """A classifier whose label is settled by the first word of the second text."""
    folder = tmp_path_factory.mktemp("pairs")
    chance = random.Random(0)
    kinds = [chance.randrange(4) for _ in range(120)]
    rows = [(x, WORDS[n], ODD_LABELS[n]) for x, n in zip(sentences(120, 1, 4), kinds, strict=True)]
    path = table(folder / "pairs.tsv", rows, "Premise\tHypothesis\tLabel")
    changes = LEARNING | {"data.train": path, "data.valid": None, "train.report": True}
    changes |= {
        "model.head_rate": 2,
        "batch.size": 12,
        "train.token_dropout": 0,
        "train.subword_dropout": 0,
    }
    return seqloom.train("classify", folder / "run", tiny("classify", data, changes))


@pytest.fixture(scope="module")
def tagger(data, tmp_path_factory):
    changes = LEARNING | {"train.report": True, "data.max_length": 24}
    return seqloom.train("tag", tmp_path_factory.mktemp("tag") / "run", tiny("tag", data, changes))


def test_a_classifier_of_pairs_learns_and_answers_with_any_labels(pairs, cli):
    assert pairs.valid["accuracy"] == 1 > pairs.valid["majority_accuracy"]
    lines = "".join(f"old tree\t{word}\n" for word in WORDS[:4])
    assert cli("classify", pairs.path, stdin=lines).lines == ODD_LABELS
    first = json.loads(cli("classify", pairs.path, "--json", stdin=lines).lines[0])
    assert first["label"] == next(iter(first["probabilities"])) == ODD_LABELS[0]
    assert sum(first["probabilities"].values()) == pytest.approx(1)
    assert seqloom.load(pairs).classify([("old tree", WORDS[1])]) == ODD_LABELS[1:2]
    assert "line 2: expected" in cli("classify", pairs.path, stdin="a\tb\nb\tc\td", status=2).err


def test_to_a_model_of_single_texts_a_tab_is_white_space(trained):
    model = seqloom.load(trained("classify"))
    with_tab, with_space = model.classify_with_probabilities(["red\tfox", "red fox"])
    assert with_tab["probabilities"] == pytest.approx(with_space["probabilities"])
    with pytest.raises(InputError, match="line 1: expected one text"):
        model.classify([("red", "fox")])


def test_the_report_has_each_label_as_text_and_the_baseline(pairs, tagger):
    page = (pairs.path / "report.html").read_text()
    assert "&lt;b&gt;yes&lt;/b&gt;" in page
    assert "<b>yes" not in page
    assert "Each label" in page
    assert "majority accuracy" in page
    assert "Each type of entity" in (tagger.path / "report.html").read_text()


def test_the_report_lists_confusions(train):
    page = (train("classify", {"train.report": True}).path / "report.html").read_text()
    assert "The commonest confusions" in page


def test_held_out_examples_are_stratified(train, tmp_path):
    sizes = {"a": 281, "b": 100, "rare": 19, "alone": 1}
    rows = [(f"{label} {n}", label) for label, size in sizes.items() for n in range(size)]
    changes = {"data.train": table(tmp_path / "t.tsv", rows), "data.valid": None, "train.steps": 1}
    held_out = opened(train("classify", changes))[1].read_validation()
    counts = Counter(label for (label,) in held_out.true_labels())
    assert counts == {"a": 14, "b": 5, "rare": 1}


def test_a_label_that_training_lacks_is_named_and_counts_as_an_error(data, pairs, tmp_path, caplog):
    valid = table(tmp_path / "v.tsv", [("red", "short"), ("hill", "Short"), ("fox", "new")])
    message = findings("classify", data, {"data.valid": valid})["unseen-labels"]
    assert "('new'), 1 times" in message
    assert "v.tsv, line 4" in message
    rows = [("a", WORDS[0], ODD_LABELS[0]), ("a", WORDS[1], "new")]
    metrics = seqloom.load(pairs).evaluate(
        table(tmp_path / "p.tsv", rows, "text\ttext_pair\tlabel")
    )
    assert metrics["accuracy"] == 0.5
    assert metrics["macro_f1"] == pytest.approx(1 / 3)
    assert "the evaluation data has labels that training lacks ('new')" in caplog.text


def test_evaluation_on_another_kind_of_table_is_refused(pairs, tmp_path):
    model = seqloom.load(pairs)
    with pytest.raises(InputError, match="none of the model's labels .* but 'new'"):
        model.evaluate(table(tmp_path / "t.tsv", [("a", "b", "new")], "text\ttext_b\tlabel"))
    with pytest.raises(InputError, match="as single texts, but the model is trained on pairs"):
        model.evaluate(table(tmp_path / "t.tsv", [("a", ODD_LABELS[0])]))


def test_a_label_that_is_no_tag_among_tags_is_named(data, tmp_path):
    path = write_lines(tmp_path / "t.conll", ["fox\tB-ANIMAL", *["a\tO"] * 20, "", "the\t0"])
    message = findings("tag", data, {"data.train": path})["stray-labels"]
    assert "apart from '0'. The first is in" in message
    assert "t.conll, line 23" in message
    assert "stray-labels" not in findings("tag", data, {})


def test_tag_prints_one_field_for_a_label_with_a_space(train, tmp_path, cli):
    path = write_lines(tmp_path / "t.conll", ["fox\twild animal", "dog\ttame animal"])
    run = train("tag", {"data.train": path, "data.valid": path, "train.steps": 1})
    for line in (
        cli("tag", run.path, stdin="fox dog").out,
        (run.path / "outputs/valid.txt").read_text(),
    ):
        assert [label[-7:] for label in line.split()] == ["_animal"] * 2


def test_a_text_with_two_labels_is_named(data, tmp_path):
    rows = [("red fox", "short"), ("hill", "long"), ("red  fox", "long"), ("hill", "long")]
    found = findings("classify", data, {"data.train": table(tmp_path / "t.tsv", rows)})
    assert "1 of the texts" in found["conflicting-labels"]
    assert f"'short' in {tmp_path}/t.tsv, line 2, and 'long' in" in found["conflicting-labels"]


def test_a_row_without_a_text_is_named(data, tmp_path):
    path = table(tmp_path / "t.tsv", [("red", "short"), ("", "long"), ("hill", "long")])
    assert "t.tsv, line 3" in findings("classify", data, {"data.train": path})["empty-texts"]


def test_swapped_columns_and_a_strange_header_are_found(data, tmp_path):
    rows = [(f"text {n}", "ab"[n % 2]) for n in range(20)]
    swapped = write_lines(tmp_path / "s.tsv", (f"{label}\t{text}" for text, label in rows))
    assert "data.columns=2,1" in findings("classify", data, {"data.train": swapped})["columns"]
    strange = table(tmp_path / "h.tsv", rows, "Meinung\tUrteil")
    assert "'Urteil'" in findings("classify", data, {"data.train": strange})["columns"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("a", "x"), ("b", "x")], "only one label"),
        ([(f"t{n}", f"l{n}") for n in range(10_001)], "more than 10,000 different labels"),
    ],
)
def test_labels_that_cannot_be_learned_are_refused(rows, message, data, tmp_path):
    with pytest.raises(InputError, match=message):
        findings("classify", data, {"data.train": table(tmp_path / "t.tsv", rows)})


def test_shortened_texts_are_counted(data, trained, cli, tmp_path, caplog):
    long = "red " * 50
    path = table(tmp_path / "t.tsv", [(long, "a"), ("fox", "b"), (f"{long}hill", "b")])
    assert (
        check("classify", tiny("classify", data, {"data.train": path}))["train"]["shortened"] == 2
    )
    assert "2 of the texts had more than 24 tokens" in caplog.text
    result = cli("classify", trained("classify").path, stdin=f"fox\n{long}\n\n")
    assert len(result.lines) == 3
    assert "1 of the texts had more than 24 tokens, and lost their ends: line 2" in result.err


@given(st.integers(1, 12), st.integers(1, 12), st.integers(5, 16))
def test_a_pair_is_shortened_as_the_library_does_it(first, second, longest):
    backend = tokenizers.Tokenizer.from_str(PIECES.backend.to_str())
    backend.enable_truncation(longest)
    theirs = Counter(backend.encode("a " * first, "b " * second).tokens)
    ours = shortened([[5] * first, [6] * second], longest, PIECES)
    assert list(map(len, ours)) == [theirs["a"], theirs["b"]]


@given(st.lists(st.integers(0, 9), max_size=30), st.integers(5, 14))
def test_windows_fit_and_label_each_word_once_at_its_first_piece(lengths, longest):
    (encoded,) = encode_words([[("b" + " a" * 9)[: 2 * length] for length in lengths]], PIECES)
    windows = list(windows_of(*encoded, PIECES, longest))
    assert all(len(sequence) <= longest for sequence, _ in windows)
    labelled = [token for sequence, places in windows for token in sequence[places, ID]]
    assert labelled == [6 if length else PIECES.unknown_id for length in lengths]


@pytest.mark.parametrize(
    ("word", "skipped"),
    [
        *((word, 1) for word in ["(b)", '"b', "«b»", "„b", "¿b", "'b'", "[b]", "「b」", "(@b"]),
        *((word, 2) for word in ['("b")', "**b**", "--b"]),
        *((word, 0) for word in ["b),", "(", "((", "@b", "#b", "'s", "'ll", "-b", ":b", "[UNK]"]),
    ],
)
def test_a_word_is_labelled_after_what_opens_it(word, skipped):
    ((ids, places),) = encode_words([["a", word]], PIECES)
    assert ids.tolist() == PIECES.encode([f"a {word}"])[0]
    assert places.tolist() == [0, 1 + skipped]


def test_an_entity_survives_brackets_and_quotes(tagger, cli):
    lines = cli("tag", tagger.path, stdin='the (fox)\nthe "fox\n').lines
    assert lines == ["O B-ANIMAL"] * 2


def test_a_word_without_a_label_is_context_and_is_not_scored(train, tmp_path):
    rows = [("a", "DET"), ("big", "_"), ("fox", "NOUN")]
    lines = [f"{n}\t{word}\t_\t{label}" + "\t_" * 6 for n, (word, label) in enumerate(rows, 1)]
    path = write_lines(tmp_path / "a.conllu", lines)
    changes = LEARNING | {"data.train": path, "data.valid": path, "train.steps": 20}
    run = train("tag", changes | {"train.report": True})
    assert opened(run)[1].assets.labels == ["DET", "NOUN"]
    assert run.valid["accuracy"] == 1
    assert seqloom.load(run).tag(["a big fox"])[0][::2] == ["DET", "NOUN"]


def test_a_pair_and_a_single_text_are_not_taken_for_each_other(pairs, trained, cli):
    for model, texts in (pairs, ["a\tb", "c"]), (pairs, [("a",)]), (trained("classify"), ["a\tb"]):
        with pytest.raises(InputError, match=r"line \d: expected (a pair|one text)"):
            seqloom.load(model).classify(texts)
    assert len(cli("classify", pairs.path, stdin="a\tb\n\nc\t\n").lines) == 3


@pytest.mark.parametrize(
    "texts", [[{"text": "a"}], [{"text": "a", "text_pair": "b"}], {"text": ["a"]}, [None], [b"a"]]
)
def test_what_is_not_text_is_refused(texts, pairs, tagger, trained):
    single, double, words = map(seqloom.load, (trained("classify"), pairs, tagger))
    for verb in single.classify, double.classify, words.tag:
        with pytest.raises(InputError, match="expected a (string|list)"):
            verb(texts)


def test_a_table_of_pairs_gets_a_label_for_each_row(pairs, trained, tmp_path, cli):
    rows = [(WORDS[n], "old tree", "?") for n in range(4)]
    path = table(tmp_path / "t.tsv", rows, "hypothesis\tpremise\tlabel")
    assert cli("classify", pairs.path, "--input", path).lines == ODD_LABELS
    refusal = cli("classify", trained("classify").path, "--input", path, status=2).err
    assert "data.columns=premise; for the other, set data.columns=hypothesis" in refusal


def test_tag_labels_every_word_of_a_long_line(tagger, cli):
    words = " ".join(sentences(60, seed=9)).split()
    lines = f"{' '.join(words)}\n\n the \u200b  fox\n"
    long, blank, odd = cli("tag", tagger.path, stdin=lines).lines
    assert (len(long.split()), blank, len(odd.split())) == (len(words), "", 3)
    assert {x for word, x in zip(words, long.split(), strict=True) if word == "the"} == {"O"}
    answer = json.loads(cli("tag", tagger.path, "--json", stdin="the fox").out)
    assert answer["words"] == ["the", "fox"]
    assert answer["labels"] == ["O", "B-ANIMAL"] == seqloom.load(tagger).tag([["the", "fox"]])[0]
    assert all(0.5 < probability <= 1 for probability in answer["probabilities"])


def test_a_line_of_thousands_of_windows_is_tagged_whole(tagger):
    model = seqloom.load(tagger)
    first, long, last = model.tag(["the fox", "the fox " * 10_000, "the fox"])
    assert first == last == ["O", "B-ANIMAL"]
    assert long == first * 10_000


def test_evaluation_labels_a_long_sentence_as_the_command_does(tagger, tmp_path):
    words = " ".join(sentences(20, seed=9)).split()
    model = seqloom.load(tagger)
    (labels,) = model.tag([words])
    path = write_lines(tmp_path / "long.conll", map(" ".join, zip(words, labels, strict=True)))
    metrics = model.evaluate(path)
    assert metrics["accuracy"] == metrics["f1"] == metrics["macro_f1"] == 1


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-a I-a O B-b", [(0, 1, "a"), (3, 3, "b")]),
        ("I-a I-a B-a I-b", [(0, 1, "a"), (2, 2, "a"), (3, 3, "b")]),
        ("B-a E-a I-a S-a E-a", [(0, 1, "a"), (2, 2, "a"), (3, 3, "a"), (4, 4, "a")]),
        ("B-creative-work L-creative-work U-x", [(0, 1, "creative-work"), (2, 2, "x")]),
    ],
)
def test_entities_are_found_as_by_conlls_scorer(tags, expected):
    assert scores.entities(tags.split()) == expected


def test_an_entity_counts_only_with_its_type_and_both_ends():
    true = [["B-a", "I-a", "O"], ["B-b"], ["B-a"]]
    predicted = [["B-a", "O", "B-b"], ["B-b"], ["I-b"]]
    tally = scores.total(scores.by_entity_type(true, predicted).values())
    assert (tally.precision, tally.recall, tally.f1) == (1 / 4, 1 / 3, 2 / 7)


def test_f1_is_only_for_bio_tags(train, tmp_path):
    path = write_lines(tmp_path / "pos.conll", ["a\tDET", "fox\tNOUN", "", "runs\tVERB"])
    changes = {"data.train": path, "data.valid": path, "train.steps": 1}
    assert "f1" not in train("tag", changes).valid
    with pytest.raises(InputError, match="train.metric=f1 is for entities"):
        train("tag", changes | {"train.metric": "f1"})


@pytest.mark.parametrize("name", ["classify", "tag"])
def test_a_start_from_bert_takes_its_shape_and_weights_and_a_gentler_rate(
    name, trained, data, tmp_path, cli, caplog
):
    cli("export", trained("bert").path, "--to", "transformers", "--out", tmp_path / "hub")
    given = {key: x for key, x in tiny(name, data).items() if key.startswith(("data.", "train."))}
    ours, theirs = (
        seqloom.train(
            name, tmp_path / x.stem / "run", given | {"train.init_from": x, "train.steps": 1}
        )
        for x in (trained("bert").path, tmp_path / "hub")
    )
    settings = read_toml(ours.path / "config.toml")
    assert (settings["model.width"], settings["optimizer.name"]) == (16, "adamw")
    for key, weight in weights(trained("bert")).items():
        for run in (ours, theirs) if key.startswith(("encoder", "embeddings")) else ():
            assert_close(weights(run)[key][: len(weight)], weight, rtol=0, atol=0.01)


def test_the_rate_falls_with_the_size_unless_the_recipe_gives_one(train, data, tmp_path):
    shape = {"model.width": 256, "model.layers": 2, "train.steps": 1}
    given = {key: x for key, x in tiny("classify", data).items() if key.startswith("data.")}
    given |= {"train.init_from": train("bert", shape).path, "train.steps": 1, "train.report": False}
    run = seqloom.train("classify", tmp_path / "auto", given)
    assert read_toml(run.path / "config.toml")["optimizer.lr"] < 0.001
    recipe = write_lines(
        tmp_path / "own.toml", ['task = "classify"', "batch.size = 4", 'optimizer.name = "sgd"']
    )
    run = seqloom.train(recipe, tmp_path / "own", given)
    assert read_toml(run.path / "config.toml")["optimizer.lr"] == 1


def test_frozen_words_stay_as_they_are(train):
    first, later = (
        weights(train("classify", {"train.freeze_words": True, "train.steps": n})) for n in (1, 4)
    )
    assert torch.equal(first["embeddings.words.weight"], later["embeddings.words.weight"])
    assert not torch.equal(first["head.output.weight"], later["head.output.weight"])


def test_new_characters_can_be_told_apart_though_the_words_are_frozen(trained, train, tmp_path):
    path = table(tmp_path / "t.tsv", [("😀", "glad"), ("😡", "angry")])
    changes = {"data.train": path, "data.valid": path, "train.init_from": trained("bert").path}
    changes |= {"train.freeze_words": True, "train.steps": 30, "model.dropout": 0}
    assert seqloom.load(train("classify", changes)).classify(["😀", "😡"]) == ["glad", "angry"]


@pytest.mark.hub
def test_a_sentence_transformer_starts_frozen_and_learns_in_a_few_updates(tmp_path):
    rows = [("I love it 😀", "glad"), ("what a joy", "glad"), ("I hate it 😡", "angry")]
    path = table(tmp_path / "t.tsv", [*rows, ("how annoying", "angry")])
    given = {"data.train": path, "data.valid": path, "train.steps": 10, "train.report": False}
    given["train.init_from"] = "sentence-transformers/all-MiniLM-L6-v2"
    run = seqloom.train("classify", tmp_path / "run", given)
    assert read_toml(run.path / "config.toml")["train.freeze_words"]
    assert seqloom.load(run).classify(["a delight", "so irritating"]) == ["glad", "angry"]


def test_fine_tuning_on_other_labels_keeps_the_shared_ones(trained, train, tmp_path):
    path = table(tmp_path / "t.tsv", [("red", "short"), ("fox", "a new one")])
    changes = {"data.train": path, "data.valid": path, "train.init_from": trained("classify").path}
    tuned = train("classify", changes | {"train.steps": 1, "optimizer.lr": 1e-12})
    new, short = weights(tuned)["head.output.weight"]
    assert_close(short, weights(trained("classify"))["head.output.weight"][1])
    assert new.abs().max() < 1e-9


def test_training_varies_the_pieces_but_not_the_labels(train):
    changes = {"train.subword_dropout": 0.5, "train.token_dropout": 0.3, "train.steps": 1}
    bundle = opened(train("tag", changes))[1]
    dataset, _ = bundle.builder.read_training(bundle.assets)
    rows = dataset.plan().rows(0)
    plain = bundle.builder.read(bundle.assets, bundle.builder.training_paths).collate(rows, 0)
    first, second = (dataset.collate(rows, epoch) for epoch in (0, 1))
    assert np.array_equal(first.targets, plain.targets)
    assert len(first.ids) > len(plain.ids)
    assert first.layout.longest <= bundle.settings.longest
    assert bundle.assets.tokenizer.mask_id in first.ids
    assert not np.array_equal(first.ids, second.ids)


def test_the_classifying_pipeline_of_transformers_gives_our_answers(pairs, cli, tmp_path):
    from transformers import pipeline

    cli("export", pairs.path, "--to", "transformers", "--out", tmp_path / "hub")
    theirs = pipeline("text-classification", str(tmp_path / "hub"), top_k=None, truncation=True)
    texts = [("Öld <unk> tree", "red"), ("old " * 40, "fox " * 20), ("a dog", "the")]
    answers = theirs([{"text": first, "text_pair": second} for first, second in texts])
    for ours, answer in zip(
        seqloom.load(pairs).classify_with_probabilities(texts), answers, strict=True
    ):
        expected = {entry["label"]: entry["score"] for entry in answer}
        assert ours["probabilities"] == pytest.approx(expected, abs=1e-5)


def test_the_tagging_pipeline_of_transformers_gives_our_answers(tagger, cli, tmp_path):
    from transformers import pipeline

    cli("export", tagger.path, "--to", "transformers", "--out", tmp_path / "hub")
    line = "the foxes sleeps near a dog"
    pieces = pipeline("token-classification", str(tmp_path / "hub"), ignore_labels=[])(line)
    firsts = [piece for piece in pieces if f" {line}"[piece["start"]] == " "]
    (ours,) = seqloom.load(tagger).tag_with_probabilities([line])
    assert ours["labels"] == [piece["entity"] for piece in firsts]
    assert ours["probabilities"] == pytest.approx([piece["score"] for piece in firsts], abs=1e-5)
