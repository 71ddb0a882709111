"""`tag` from spans or tokens to the entities of raw text."""

import json
import random
import tracemalloc

import pytest
from corpora import tiny, write_lines

import seqloom

pytestmark = pytest.mark.quick

LEARNING = {
    "train.steps": 150,
    "model.width": 32,
    "model.dropout": 0,
    "optimizer.lr": 0.01,
    "data.max_length": 32,
}
NAMES = {"Oslo": "LOC", "London": "LOC", "Paris": "LOC", "Berlin": "LOC", "Acme": "ORG"}
NAMES |= {"Zoë Holt": "PER", "Jean-Paul": "PER"}
OTHERS = ["She", "flew", "to", "and", ".", ",", "(", ")", "/", "'s"]


def phrases(count):
    chance = random.Random(0)
    return [chance.choices([*NAMES, *OTHERS], k=chance.randint(3, 9)) for _ in range(count)]


def as_spans(parts):
    text, spans = "", []
    for part in parts:
        text += " " * part[0].isalpha()
        if part in NAMES:
            spans.append([len(text), len(text + part), NAMES[part]])
        text += part
    return [json.dumps({"text": text, "label": spans})]


def as_conll(parts):
    return [
        f"{word} {f'{prefix}-{NAMES[part]}' if part in NAMES else 'O'}"
        for part in parts
        for prefix, word in zip("BI", part.split(), strict=False)
    ] + [""]


@pytest.fixture(scope="module", params=[("a.jsonl", as_spans), ("a.conll", as_conll)])
def tagger(request, data, tmp_path_factory):
    name, write = request.param
    folder = tmp_path_factory.mktemp("entities")
    path = write_lines(folder / name, [line for x in phrases(300) for line in write(x)])
    changes = LEARNING | {"data.train": path, "data.valid": None}
    return seqloom.train("tag", folder / "run", tiny("tag", data, changes))


def found_in(line, tagged):
    for entity in tagged["entities"]:
        assert line[entity["start"] : entity["end"]] == entity["text"]
        assert 0.3 < entity["probability"] <= 1
    return [(x["text"], x["label"]) for x in tagged["entities"]]


def test_the_command_gives_entities_without_their_punctuation(tagger, cli):
    expected = {
        "She flew to Oslo.": ["Oslo"],
        "  to (London), and\tAcme's": ["London", "Acme"],
        "Paris/Berlin and Jean-Paul": ["Paris", "Berlin", "Jean-Paul"],
        "Zoë Holt flew": ["Zoë Holt"],
        "": [],
    }
    stdin = "".join(f"{line}\n" for line in expected)
    answers = map(json.loads, cli("tag", tagger.path, "--json", stdin=stdin).lines)
    plain = cli("tag", tagger.path, stdin=stdin).lines
    for (line, names), answer, labels in zip(expected.items(), answers, plain, strict=True):
        assert found_in(line, answer) == [(name, NAMES[name]) for name in names]
        assert (answer["words"], answer["labels"]) == (line.split(), labels.split())
        assert len(answer["probabilities"]) == len(line.split())


def test_offsets_are_those_of_the_line_as_given(tagger, cli):
    line = "\ufeffand\r\nZoe\u0308  Holt, Oslo"
    (tagged,) = seqloom.load(tagger).tag_with_probabilities([line])
    assert found_in(line, tagged) == [("Zoe\u0308  Holt", "PER"), ("Oslo", "LOC")]
    line = "Zoe\u0308 Holt\ufeff flew to Oslo."
    tagged = json.loads(cli("tag", tagger.path, "--json", stdin=line).out)
    assert found_in(line, tagged) == [("Zoe\u0308 Holt", "PER"), ("Oslo", "LOC")]
    assert tagged["words"][:2] == ["Zo\xeb", "Holt"]


def test_a_list_of_words_is_taken_as_it_is(tagger):
    words = ["to", "Oslo.", "Zoë", "Holt"]
    tagged, empty = seqloom.load(tagger).tag_with_probabilities([iter(words), []])
    assert found_in(" ".join(words), tagged) == [("Oslo.", "LOC"), ("Zoë Holt", "PER")]
    assert tagged["entities"][1]["probability"] == min(tagged["probabilities"][2:])
    assert empty["entities"] == []


@pytest.mark.slow
def test_a_long_line_takes_little_more_memory_than_its_answer(tagger, monkeypatch):
    from seqloom.data.sequences import chunks
    from seqloom.tasks.encoder.labels import tagger as module

    monkeypatch.setattr(module, "chunks", lambda windows: chunks(windows, 64))
    model, line = seqloom.load(tagger), "She flew to Oslo. " * 3000
    model.tag([line[:1000]])
    tracemalloc.start()
    (tagged,) = model.tag_with_probabilities([line])
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found_in(line, tagged) == [("Oslo", "LOC")] * 3000
    assert peak < 3 * kept


def test_punctuation_alone_is_no_entity(train, tmp_path):
    record = json.dumps({"tokens": ["Oslo", "'s", "."], "ner_tags": ["B-a", "B-b", "B-b"]})
    path = write_lines(tmp_path / "a.jsonl", [record])
    run = train("tag", LEARNING | {"data.train": path, "data.valid": path, "train.steps": 20})
    (tagged,) = seqloom.load(run).tag_with_probabilities(["Oslo 's ."])
    assert tagged["labels"] == ["B-a", "B-b", "B-b"]
    assert found_in("Oslo 's .", tagged) == [("Oslo", "a")]


def test_labels_that_are_not_entity_tags_give_no_entities(train, tmp_path):
    record = json.dumps({"tokens": ["a", "fox"], "tags": ["S", "NOUN"]})
    path = write_lines(tmp_path / "pos.jsonl", [record])
    run = train("tag", {"data.train": path, "data.valid": path, "train.steps": 20})
    (tagged,) = seqloom.load(run).tag_with_probabilities(["a fox"])
    assert (tagged["labels"], tagged["entities"]) == (["S", "NOUN"], [])
