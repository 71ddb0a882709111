"""BERT's sequences and masks, and its exchange with transformers."""

import json
import math

import numpy as np
import pytest
import torch
from corpora import sentences, tiny, write_lines
from hypothesis import given
from hypothesis import strategies as st
from support import events, opened
from torch.testing import assert_close

import seqloom
from seqloom import InputError
from seqloom.api.training import check
from seqloom.data.layout import offsets_of
from seqloom.kernels.devices import pad, unpad
from seqloom.nn.attention import attention_weights
from seqloom.tasks.encoder.model import SequenceBatch
from seqloom.tasks.encoder.pretraining.sampling import SINGLE, Masker, draw_sequences
from seqloom.tasks.encoder.settings import MaskSettings
from seqloom.tasks.encoder.wordpiece import MARKERS, WordPieces

pytestmark = pytest.mark.quick

DOCUMENTS = st.lists(st.lists(st.integers(1, 15), min_size=1, max_size=6), min_size=1, max_size=5)


@pytest.fixture
def pieces(tmp_path):
    return write_lines(tmp_path / "vocab.txt", [*MARKERS, "a", "b", "##b", "dog", "."])


def assert_same_logits(ours, theirs, text):
    """On a batch of pairs of unequal length, with both heads."""
    dataset = ours.builder.read(ours.assets, [str(text)])
    plan = dataset.plan()
    batch = dataset.collate(plan.rows(plan.count - 1), 0)
    assert len(set(batch.layout.lengths)) > 1
    ids, segments = (pad(torch.from_numpy(x), batch.layout) for x in (batch.ids, batch.segments))
    with torch.no_grad():
        wanted = theirs.eval()(ids, torch.from_numpy(batch.layout.mask).long(), segments)
        x = ours.model(batch)
        masked_lm, next_sentence = ours.model.masked_lm, ours.model.next_sentence
        assert_close(
            masked_lm.output(masked_lm(x[batch.chosen])),
            unpad(wanted.prediction_logits, batch.layout)[batch.chosen],
            rtol=0,
            atol=1e-4,
        )
        assert_close(
            next_sentence.output(next_sentence(x[batch.layout.offsets[batch.paired]])),
            wanted.seq_relationship_logits[batch.paired],
            rtol=0,
            atol=1e-4,
        )


@given(DOCUMENTS, st.integers(5, 30), st.booleans())
def test_sequences_fit_and_are_labelled_truly(documents, longest, paired):
    cuts = offsets_of([n for d in documents for n in d])
    firsts = offsets_of(list(map(len, documents)))
    rows = draw_sequences(cuts, firsts, longest=longest, short_share=0.3, paired=paired, seed="x")
    home = np.repeat(range(len(documents)), np.diff(cuts[firsts]))
    for a, a_end, b, b_end, label in rows:
        assert 0 < a_end - a + b_end - b <= longest - 2 - (label != SINGLE)
        assert home[a] == home[a_end - 1]
        if label != SINGLE:
            assert b < b_end
            assert home[b] == home[b_end - 1]
            assert (home[a] != home[b]) == label
            assert label or a_end <= b
    assert set(home[rows[:, 0]]) == set(home)
    assert paired or (rows[:, 1] - rows[:, 0]).sum() == cuts[-1]


def test_masks_follow_the_80_10_10_rule_and_spare_the_markers(pieces):
    vocabulary = WordPieces.read(pieces)
    ids = np.array([2, *[5] * 18, 1, 3, *[5] * 18, 3])
    drawn = [
        Masker(vocabulary, MaskSettings(share=0.15))(ids, np.random.default_rng(seed))
        for seed in range(500)
    ]
    chosen, inputs = (np.concatenate(part) for part in zip(*drawn, strict=True))
    assert len(chosen) == 500 * 6
    assert set(ids[chosen]) == {5}
    assert np.bincount(inputs) / len(inputs) == pytest.approx(
        [0, 0, 0, 0, 0.8, 0.12, 0.02, 0.02, 0.02, 0.02], abs=0.02
    )
    assert inputs.min() == 4


def test_whole_words_are_masked_together(pieces):
    vocabulary = WordPieces.read(pieces)
    ids = np.array(vocabulary.encode(["[CLS] abb a ab dog <unk> ab [SEP]"])[0])
    for seed in range(50):
        chosen = Masker(vocabulary, MaskSettings(whole_words=True, share=0.3))(
            ids, np.random.default_rng(seed)
        )[0]
        assert all((place in chosen) == (place - 1 in chosen) for place in np.flatnonzero(ids == 7))
        assert len(chosen) > 0
        assert vocabulary.unknown_id not in ids[chosen]


def test_a_one_word_document_always_has_a_finite_loss(trained, tmp_path):
    _, bundle = opened(trained("bert"))
    dataset = bundle.builder.read(bundle.assets, [str(write_lines(tmp_path / "word", ["a"]))])
    for dataset.seed in range(200):
        batch = dataset.collate(dataset.plan().rows(0), 0)
        assert batch.chosen.tolist() == [1]
        assert math.isfinite(bundle.task().loss(batch, {})[0]["loss"].item())


def test_text_without_punctuation_is_not_wasted(pieces, tmp_path):
    text = write_lines(tmp_path / "line", ["a dog " * 500])
    found = check("bert", {"data.train": text, "data.valid": text, "vocab.file": pieces})
    assert found["train"]["tokens"] > 700


def test_each_epoch_draws_anew(trained):
    _, bundle = opened(trained("bert"))
    dataset, _ = bundle.builder.read_training(bundle.assets)
    first, second, again = (
        dataset.collate(dataset.plan(epoch).rows(0), epoch).ids.tolist() for epoch in (1, 2, 1)
    )
    assert first == again != second


def test_shards_an_existing_vocabulary_and_no_next_sentence(pieces, train, data, tmp_path):
    (tmp_path / "shards/inner").mkdir(parents=True)
    write_lines(tmp_path / "shards/a.txt", ["a dog. b.", "", "ab dog."])
    write_lines(tmp_path / "shards/inner/b.jsonl", [json.dumps({"text": "dog <unk> b. a."})] * 3)
    changes = {"vocab.file": pieces, "vocab.size": None, "data.next_sentence": False}
    for path, expected in (
        ("shards", ("blank-lines, jsonl", 5)),
        ("shards/*.txt", ("blank-lines", 2)),
    ):
        settings = tiny("bert", data, changes | {"data.train": tmp_path / path})
        found = check("bert", settings)["train"]
        assert (found["layout"], found["documents"]) == expected
    run = train("bert", changes | {"data.train": tmp_path / "shards"})
    assert "next_sentence_accuracy" not in run.valid
    assert opened(run)[1].assets.tokenizer.symbols == pieces.read_text().split()


def test_bert_learns_to_use_context(train, tmp_path, cli):
    text = write_lines(
        tmp_path / "text",
        [
            "\n".join([f"{word} {word} {word} {word} ."] * 4 + [""])
            for word in sentences(80, 0, longest=1)
        ],
    )
    run = train(
        "bert",
        {
            "data.train": text,
            "data.valid": text,
            "train.steps": 200,
            "batch.size": 16,
            "model.width": 32,
            "model.layers": 1,
            "optimizer.lr": 0.01,
            "train.log_every": 100,
        },
    )
    assert run.valid["mask_only_loss"] < run.valid["unigram_loss"] - 1
    assert "next_sentence_loss" in events(run, "train")[0]
    first, blank, two = cli(
        "fill-mask", run.path, "--top", 2, stdin="dog dog [MASK] dog .\n\n[MASK] a [MASK]"
    ).lines
    assert (first.split()[0], blank, [len(part.split()) for part in two.split("\t")]) == (
        "dog",
        "",
        [4, 4],
    )


def test_an_export_loads_in_transformers_and_comes_back(trained, data, tmp_path, cli):
    from transformers import AutoModelForPreTraining, AutoTokenizer

    ours, bundle = opened(trained("bert"))
    out = tmp_path / "export"
    cli("export", trained("bert").path, "--to", "transformers", "--out", out)
    theirs, loading = AutoModelForPreTraining.from_pretrained(out, output_loading_info=True)
    assert not any(loading.values())
    assert_same_logits(bundle, theirs, data / "valid.txt")
    line = "The Dóg [MASK] sleeps, héré."
    assert AutoTokenizer.from_pretrained(out)(line).input_ids == [
        2,
        *bundle.assets.tokenizer.encode([line])[0],
        3,
    ]
    assert seqloom.load(out).fill_mask([line]) == ours.fill_mask([line])
    given = {
        key: value
        for key, value in tiny("bert", data).items()
        if key.startswith(("data.", "train."))
    }
    tuned = seqloom.train(
        "bert", tmp_path / "tuned", given | {"train.init_from": out, "optimizer.lr": 1e-12}
    )
    assert tuned.valid["loss"] == pytest.approx(trained("bert").valid["loss"], rel=1e-5)

    (out / "model.safetensors").rename(out / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled weights are never opened"):
        seqloom.load(out)


@pytest.mark.hub
def test_googles_bert_gives_the_logits_of_transformers(data, cli):
    from transformers import BertForPreTraining

    name = "google-bert/bert-base-uncased"
    assert_same_logits(
        opened(name)[1], BertForPreTraining.from_pretrained(name), data / "train.txt"
    )
    assert cli("fill-mask", name, stdin="The capital of France is [MASK].").out.startswith("paris ")


def test_a_single_document_has_no_next_sentence_figure(trained, tmp_path):
    lines = [f"{line} ." for line in sentences(12, seed=3)]
    model = seqloom.load(trained("bert"))
    one = model.evaluate(write_lines(tmp_path / "one.txt", [" ".join(lines)]))
    assert not one.keys() & {"next_sentence_accuracy", "next_sentence_loss"}
    assert "next_sentence_accuracy" in model.evaluate()


def test_bert_starts_with_the_frequencies_and_looking_at_neighbours(train):
    changes = {"train.steps": 1, "optimizer.lr": 1e-12, "model.width": 128, "model.heads": 4}
    run = train("bert", changes | {"data.valid": None})
    assert run.valid["mask_only_loss"] == pytest.approx(run.valid["unigram_loss"], abs=0.2)
    model = opened(run)[1].model.eval()
    batch = SequenceBatch.of([np.column_stack([np.arange(5, 25), np.zeros(20, int)])])
    q, k, _ = model.encoder[0].attention.qkv(model.embeddings(batch)).chunk(3, dim=1)
    attention = attention_weights(q, k, batch.layout, batch.layout, heads=4)[0, :, 10]
    assert attention.argmax(1).tolist() == [11, 9, 12, 8]
