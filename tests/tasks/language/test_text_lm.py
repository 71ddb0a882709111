"""The language model of raw text: its tokenizer, windows, scores, samples and export."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from corpora import sentences, write_lines
from hypothesis import given
from hypothesis import strategies as st
from support import events, opened
from torch.nn import functional as F
from torch.testing import assert_close

import seqloom
from seqloom import InputError
from seqloom.data.layout import offsets_of
from seqloom.data.tokenizers import BytePairs
from seqloom.kernels.cpu.products import Arithmetic
from seqloom.tasks.language.text_lm.reading import CachedReader, stack_of
from seqloom.tasks.language.text_lm.windows import Windows
from seqloom.tasks.loaded import inference

pytestmark = pytest.mark.quick

AWKWARD = [
    "  two  spaces, a\ttab and a trailing space ",
    "",
    "<unk> <eos> <|endoftext|> Ċ Ġ ▁",
    "कुल ดี かぎ 汉字 👩‍👩‍👧 ﬁ ² \x1b[0m \x85 \u2028",
]
PAIRS = BytePairs.learn(sentences(50, seed=0), 60)
LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """A model that has learned enough for its attention and positions to count."""
    overrides = {
        "data.train": data / "train.txt",
        "data.valid": data / "valid.txt",
        "vocab.size": 20,
        "model.layers": 2,
        "model.width": 32,
        "model.heads": 2,
        "model.ffn": 48,
        "model.context": 12,
        "batch.tokens": 100,
        "train.steps": 40,
        "train.final": "last",
        "train.threads": 1,
        "train.device": "cpu",
        "train.report": False,
    }
    return seqloom.train("text-lm", tmp_path_factory.mktemp("text-lm") / "run", overrides)


@torch.no_grad()
def logits_after(model, tokens):
    """One plain pass over the tokens."""
    whole = Windows(*np.array([[0], [1], [1], [len(tokens) + 1]]))
    batch = whole.batch(np.array([0]), np.array([*tokens, 0]), tokens[0])
    return model.output(model.eval()(batch))


@given(st.text(st.characters(codec="utf-8")))
def test_any_text_comes_back_from_its_ids(text):
    assert PAIRS.decode(PAIRS.encode([text])[0]) == text


def test_the_bytes_come_on_top_of_the_size_and_marks_stay_with_their_letters():
    assert len(BytePairs.learn(sentences(50, seed=0), 10)) == 266
    assert len(BytePairs.learn(["किताब किताब"] * 5, 100).encode(["किताब"])[0]) == 1


def test_the_data_decodes_to_the_text_as_it_was_read(run, tmp_path):
    lines = [*AWKWARD, "word " * 30_000]
    bundle = opened(run)[1]
    dataset = bundle.builder.read(bundle.assets, [str(write_lines(tmp_path / "raw.txt", lines))])
    assert bundle.assets.decode(dataset.text.lines.values) == "".join(f"{x}\n" for x in lines)


@given(LENGTHS, st.integers(2, 9), st.booleans())
def test_windows_predict_each_token_once_and_stay_in_their_document(lengths, context, training):
    documents = offsets_of(lengths)
    if training:
        windows = Windows.adjoining(documents, context, np.random.default_rng(0))
    else:
        windows = Windows.overlapping(documents, context, 0)
    ids = np.arange(documents[-1])
    assert windows.batch(np.arange(len(windows.starts)), ids, 0).targets.tolist() == ids.tolist()
    assert 1 <= windows.lengths.min() <= windows.lengths.max() <= context
    own_starts = documents[windows.documents]
    assert (own_starts <= windows.starts).all()
    assert (windows.ends <= documents[windows.documents + 1]).all()
    if not training:
        has_half = windows.firsts - windows.starts >= context // 2
        assert (has_half | (windows.starts == own_starts)).all()


def test_each_epoch_cuts_the_text_elsewhere(run):
    bundle = opened(run)[1]
    train, _ = bundle.builder.read_training(bundle.assets)
    assert len({int(train.lengths(epoch)[0, 0]) for epoch in range(6)}) > 2


def test_files_and_json_records_are_documents_that_do_not_see_each_other(run, tmp_path):
    texts = ["the fox\n\nsat on", "a dog", "the mat\nran"]
    (tmp_path / "folder").mkdir()
    files = [write_lines(tmp_path / f"folder/{n}.txt", [text]) for n, text in enumerate(texts)]
    records = write_lines(tmp_path / "all.jsonl", (json.dumps({"text": text}) for text in texts))
    model = seqloom.load(run)

    def nats(path):
        metrics = model.evaluate(path)
        return metrics["loss"] * metrics["tokens"]

    apart = sum(map(nats, files))
    assert nats(tmp_path / "folder") == pytest.approx(apart, rel=1e-5)
    assert nats(records) == pytest.approx(apart, rel=1e-5)
    assert nats(write_lines(tmp_path / "one.txt", texts)) != pytest.approx(apart, rel=1e-4)


@pytest.mark.parametrize("name", ["text-lm", "char-lm"])
def test_bits_per_byte_is_over_the_bytes_of_the_file(name, trained, tmp_path):
    path = write_lines(tmp_path / "raw.txt", AWKWARD)
    metrics = seqloom.load(trained(name)).evaluate(path)
    bits = metrics["loss"] * metrics["tokens"] / math.log(2)
    assert metrics["bits_per_byte"] == pytest.approx(bits / path.stat().st_size)


def test_a_score_is_that_of_a_plain_pass_over_each_window(run):
    bundle = opened(run)[1]
    line = " ".join(sentences(5, seed=7))
    ids = [0, *bundle.assets.encode([line])[0], 0]
    assert len(ids) > 30
    expected = 0.0
    for place in range(1, len(ids)):
        start = max((place - 7) // 6 * 6, 0)
        logits = logits_after(bundle.model, ids[start:place])[-1]
        expected += float(F.log_softmax(logits, 0)[ids[place]])
    assert seqloom.load(run).score([line]) == pytest.approx([expected], rel=1e-5)


def test_a_score_does_not_depend_on_the_neighbours(run):
    model = seqloom.load(run)
    lines = [*AWKWARD, *sentences(9, seed=4, longest=30)]
    alone = [model.score([line])[0] for line in lines]
    assert model.score(lines) == pytest.approx(alone, rel=1e-5)
    assert model.score([]) == []


def test_a_long_line_is_scored_whole(run, caplog):
    (score,) = seqloom.load(run).score_with_counts(["\x01" * 20_500])
    assert score["tokens"] == 20_501
    assert not caplog.text


def test_cached_keys_and_values_give_the_logits_of_a_plain_pass(run):
    model = opened(run)[1].model.eval()
    tokens = np.random.default_rng(0).integers(276, size=40).tolist()
    with inference(model, Arithmetic(frozen=True)):
        reader = CachedReader(model, stack_of(model))
        assert_close(reader.read(tokens[:5]), logits_after(model, tokens[:5])[-1].numpy())
        for end in range(6, 41):
            logits = reader.read(tokens[end - 1 : end])
            assert 6 <= len(reader.tokens) <= 12
            plain = logits_after(model, tokens[end - len(reader.tokens) : end])[-1]
            assert_close(logits, plain.numpy(), rtol=1e-4, atol=1e-4)


def test_even_wild_samples_are_text_without_control_characters(run):
    text = seqloom.load(run).generate(length=1500, temperature=1000)
    assert len(text.encode()) > 500
    assert not any(ord(x) < 32 or x == "\x7f" for x in set(text) - {"\n", "\t"})


def test_a_space_that_ends_the_prompt_begins_the_next_piece(run):
    bundle = opened(run)[1]
    logits = logits_after(bundle.model, [0, *bundle.assets.encode(["the fox"])[0]])[-1]
    ranked = (bundle.assets.decode([index]) for index in logits.argsort(descending=True))
    best = next(piece for piece in ranked if piece.startswith(" "))
    assert seqloom.load(run).generate("the fox ", length=1, temperature=0) == f"the fox{best}"


def test_a_prompt_that_is_not_utf_8_is_refused_before_anything_is_printed(run, cli):
    result = cli("generate", run.path, "--prompt", "caf\udce9", status=2)
    assert "is not UTF-8 text" in result.err
    assert not result.out


def test_a_tokenizer_file_that_cannot_be_read_is_named(run, tmp_path):
    folder = shutil.copytree(run.path / "model", tmp_path / "model")
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="tokenizer.json"):
        BytePairs.load(folder)


def test_transformers_loads_the_export_and_gives_our_ids_and_logits(run, cli, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    cli("export", run.path, "--to", "transformers", "--out", tmp_path / "hf")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    theirs, loading = AutoModelForCausalLM.from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    assert not any(loading.values())
    bundle = opened(run)[1]
    for text in [*AWKWARD, "the fox runs\n\non a mat\n"]:
        ours = [x for ids in bundle.assets.encode(text.split("\n")) for x in (0, *ids)]
        assert tokenizer(text).input_ids == ours
        assert tokenizer.decode(ours[1:]) == text
        with torch.no_grad():
            logits = theirs(torch.tensor([ours[:12]])).logits[0]
        assert_close(logits, logits_after(bundle.model, ours[:12]), rtol=1e-4, atol=1e-4)
    padded = tokenizer(["\ufeffre\u0301d fox\r\na\rb", "a"], padding=True).input_ids
    first, second = bundle.assets.encode(["réd fox", "a\rb"])
    assert padded[0] == [0, *first, 0, *second]
    assert (padded[1][-1], len(tokenizer)) == (0, len(bundle.assets))


@pytest.mark.parametrize("text", ["the red fox", "the red fox\nruns"])
def test_a_model_of_one_line_records_samples_each_line_afresh(text, train, tmp_path):
    records = write_lines(tmp_path / "a.jsonl", [json.dumps({"text": text})] * 40)
    changes = {"data.train": records, "data.valid": records, "model.context": 20}
    run = train("text-lm", changes | {"train.steps": 60, "optimizer.lr": 0.02})
    assert ("decode.lines_apart" in events(run, "end")[0]) == ("\n" not in text)
    if "\n" not in text:
        assert seqloom.load(run).generate(length=60, temperature=0).split("\n")[:4] == [text] * 4
