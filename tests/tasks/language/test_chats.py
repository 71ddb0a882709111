"""Chats for a model from nothing, and the templates that any model's chats are written by."""

import json

import numpy as np
import pytest
from corpora import tiny
from published_language import records, stock_language_model, write_records

import seqloom
from seqloom import InputError
from seqloom.api.training import check
from seqloom.formats.chats import Message
from seqloom.search.sampling import Sampling
from seqloom.tasks.language.text_lm.template import ChatFormat

pytestmark = pytest.mark.quick

CHAT = (Message("user", "é"),)
SHAPE = {"model.width": 32, "model.heads": 2, "model.context": 40, "vocab.size": 60}


def chats(data, folder, given, changes=None):
    paths = {"data.train": write_records(folder / "train.jsonl", given), "data.valid": None}
    return tiny("text-lm", data, SHAPE | paths | (changes or {}))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    changes = {"train.steps": 150, "batch.size": 24, "train.report": True, "model.dropout": 0}
    return seqloom.train("text-lm", folder / "run", chats(data, folder, records(300, 0), changes))


def test_a_model_from_nothing_learns_to_answer_and_stops(run, cli, tmp_path):
    assert run.valid["exact_match"] > 0.9
    file = write_records(tmp_path / "new.jsonl", new := records(20, 9))
    lines = cli("generate", run.path, "--input", file, "--temperature", 0).lines
    right = [
        json.loads(x)["completion"] == y["completion"] for x, y in zip(lines, new, strict=True)
    ]
    assert seqloom.load(run).evaluate(file)["exact_match"] == np.mean(right) > 0.8
    assert "Reference" in (run.path / "examples.html").read_text()


def test_its_export_answers_alike(run, cli, tmp_path):
    cli("export", run.path, "--to", "transformers", "--out", tmp_path / "out")
    model, tokenizer = stock_language_model(tmp_path / "out")
    chat = [{"role": "user", "content": "fox runs"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    assert (
        tokenizer.decode(ids) == seqloom.load(run).generate("fox runs", temperature=0) + "<|end|>"
    )
    said = cli("export", run.path, "--to", "gguf", "--out", tmp_path / "gguf", status=2)
    assert "trained from nothing" in said.err


def test_what_does_not_fit_is_left_out_and_named(data, tmp_path, caplog):
    turns = [{"role": x, "content": "a dog"} for x in ["user", "assistant"] * 9]
    long = [{"prompt": "a dog " * 40, "completion": "a"}, {"messages": turns}]
    given = chats(data, tmp_path, [*records(30, 0), *long])
    seqloom.train("text-lm", tmp_path / "run", given)
    assert "left out records that end past model.context=40 tokens: 1 (line 31)" in caplog.text
    assert "answers of chats that end past model.context=40 tokens: 1 (line 32)" in caplog.text
    with pytest.raises(InputError, match="every answer ends past model.context=3"):
        seqloom.train("text-lm", tmp_path / "none", given | {"model.context": 3})


def test_an_answer_that_the_model_cannot_reach_is_not_dropped_from_a_score(run, tmp_path):
    file = write_records(tmp_path / "t.jsonl", [{"prompt": "? " * 9000, "completion": "a"}])
    with pytest.raises(InputError, match="line 1: an answer does not end within the 8,192"):
        seqloom.load(run).evaluate(file)


def test_a_faulty_record_is_named_before_any_is_answered(run, cli, tmp_path):
    file = write_records(tmp_path / "t.jsonl", [{"prompt": "a"}, {"promt": "b"}])
    said = cli("generate", run.path, "--input", file, status=2)
    assert not said.out and "t.jsonl, line 2" in said.err
    said = cli("generate", run.path, "--input", "-", stdin="a\n" + "? " * 9000, status=2)
    assert not said.out and "standard input, line 2" in said.err


def test_text_and_chats_are_not_mixed(data, tmp_path):
    given = chats(data, tmp_path, [x | {"text": "a"} for x in records(30, 0)])
    assert "answer_tokens" in check("text-lm", given)["train"]
    as_text = check("text-lm", given | {"data.chats": False})
    assert "documents" in as_text["train"]
    given["data.train"] = [given["data.train"], data / "train.txt"]
    with pytest.raises(InputError, match="give files of one kind"):
        seqloom.train("text-lm", tmp_path / "run", given)


def test_a_model_of_text_is_tuned_on_chats(trained, data, tmp_path):
    given = chats(data, tmp_path, records(30, 0), {"train.init_from": trained("text-lm").path})
    given = {key: x for key, x in given.items() if not key.startswith(("model.", "vocab."))}
    with pytest.raises(InputError, match="has chats, and this model learns only text"):
        seqloom.load(trained("text-lm")).evaluate(given["data.train"])
    with pytest.raises(InputError, match="no token that ends an answer"):
        seqloom.train("text-lm", tmp_path / "lora", given | {"train.tune": "lora"})
    run = seqloom.train("text-lm", tmp_path / "all", given | {"train.steps": 150})
    assert run.valid["loss"] < run.start["loss"]
    assert len(seqloom.load(run).generate("a dog", temperature=0)) < 20


def test_a_model_of_chats_is_tuned_with_lora(run, data, tmp_path):
    given = chats(data, tmp_path, records(60, 4), {"train.init_from": run.path})
    given = {key: x for key, x in given.items() if not key.startswith(("model.", "vocab."))}
    tuned = seqloom.train("text-lm", tmp_path / "lora", given | {"train.tune": "lora"})
    assert seqloom.load(tuned).evaluate(given["data.train"])["exact_match"] > 0.5


@pytest.mark.parametrize("task", ["word-lm", "text-lm"])
def test_a_model_of_text_completes_prompts_but_no_chat(task, trained):
    model = seqloom.load(trained(task))
    whole = model.generate("a dog", length=4, seed=2)
    assert model.complete([{"prompt": "a dog"}], length=4, seed=2) == [whole[5:]]
    with pytest.raises(InputError, match="record 1 is a chat"):
        model.complete([{"prompt": "a", "system": "b"}])


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ lipsum.__globals__['os'].getcwd() }}",
        "{% include '/etc/passwd' %}",
        "{{ messages.append(1) }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set s = 'abcdefghij' %}" + "{% for a in s %}" * 12 + "{% endfor %}" * 12,
        "{% set s = 'ab' %}" + "{% set s = s ~ s %}" * 50,
        "{% set s = 'ab' %}" + "{% set s %}{{ s }}{{ s }}{% endset %}" * 50,
        "{% macro f(n) %}{% if n %}{{ f(n-1) }}{{ f(n-1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ ('a' * 100000) * 100000 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(10000000000) }}",
        "{% if %}",
    ],
)
def test_a_template_can_neither_reach_the_machine_nor_run_on(template):
    with pytest.raises(InputError, match="chat template fails"):
        ChatFormat(template, "", "").render(CHAT, asks=True)


def test_a_template_has_what_transformers_gives_it():
    template = (
        "{% set n = namespace(x=0) %}{% for m in messages * 3 %}\n  {% set n.x = n.x + 1 %}"
        "{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
        "{% filter upper %}{{ bos_token }}{% endfilter %}{% set a | trim %} {{ n.x }} {% endset %}"
        "{{ a }}{% if not add_generation_prompt %}{{ raise_exception('No') }}{% endif %}"
    )
    chat = ChatFormat(template, "<s>", "")
    assert chat.render(CHAT, asks=True) == '{"role": "user", "content": "é"}<S>1'
    with pytest.raises(InputError, match="fails: No"):
        chat.render(CHAT, asks=False)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.1, 0.5, 0.3, 0.1]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1 / 36, 25 / 36, 9 / 36, 1 / 36]),
        ({"top_k": 2}, [0, 5 / 8, 3 / 8, 0]),
        ({"top_p": 0.6}, [0, 5 / 8, 3 / 8, 0]),
        ({"top_p": 0}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_by_their_probabilities(options, shares):
    logits, generator = np.log([0.1, 0.5, 0.3, 0.1]), np.random.default_rng(0)
    drawn = [Sampling(**options).draw(logits, generator) for _ in range(3000)]
    assert np.bincount(drawn, minlength=4) / 3000 == pytest.approx(shares, abs=0.025)
