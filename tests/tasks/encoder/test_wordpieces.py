"""BERT's vocabulary in any script, here and in transformers."""

import json
import random

import pytest
import tokenizers
from corpora import sentences, tiny, write_lines
from support import opened

import seqloom
from seqloom.tasks.encoder.wordpiece import MARKERS, WordPieces, make_backend
from seqloom.tasks.loaded import normalise_lines

pytestmark = pytest.mark.quick

ALIKE = ["कुल", "कल", "ดี", "ดู", "かぎ", "かき", "schön", "schon", "má", "mà"]
THAI = "".join(random.Random(0).choices(["ดี", "ดู", "ป่า", "ปา"], k=200))


def learned(train, tmp_path, lines, changes):
    path = write_lines(tmp_path / "text.txt", [*sentences(9, seed=0), *lines])
    return train("bert", {"data.train": path, "train.steps": 1} | changes)


def assert_alike_in_transformers(folder, tokenizer, lines):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(folder)
    for line, ids in zip(lines, tokenizer.encode(lines), strict=True):
        assert theirs(line).input_ids == [tokenizer.start_id, *ids, tokenizer.end_id]


def test_words_of_every_script_stay_apart_and_known(train, tmp_path, cli):
    run = learned(train, tmp_path, [" ".join(ALIKE), THAI], {"vocab.size": 200})
    tokenizer = opened(run)[1].assets.tokenizer
    assert len(set(map(tuple, tokenizer.encode(ALIKE)))) == len(ALIKE)
    plain, with_emoji = tokenizer.encode([THAI, "ดี🙂ดู"])
    assert tokenizer.unknown_id not in plain
    assert with_emoji.count(tokenizer.unknown_id) == 1 < len(with_emoji)

    cli("export", run.path, "--to", "transformers", "--out", tmp_path / "hub")
    lines = [*ALIKE, THAI, "ดี🙂ดู SCHÖN [MASK]"]
    assert_alike_in_transformers(tmp_path / "hub", tokenizer, lines)
    assert opened(tmp_path / "hub")[1].assets.tokenizer.encode(lines) == tokenizer.encode(lines)


def test_a_recipe_without_the_setting_strips_accents_as_it_did(train, tmp_path):
    run = learned(train, tmp_path, ["schön"], {"vocab.keep_marks": False})
    with_marks, without = opened(run)[1].assets.tokenizer.encode(["schön", "schon"])
    assert with_marks == without


@pytest.mark.parametrize(("size", "has_all"), [(500, True), (300, False)])
def test_every_character_that_fits_is_in(size, has_all, train, tmp_path, caplog):
    hanzi = "".join(chr(0x4E00 + n) for n in range(400))
    tokenizer = opened(learned(train, tmp_path, [hanzi], {"vocab.size": size}))[1].assets.tokenizer
    assert len(tokenizer) <= size
    assert (tokenizer.unknown_id not in tokenizer.encode([hanzi])[0]) == has_all
    caplog.clear()
    learned(train, tmp_path, [hanzi], {"vocab.size": size})  # now it comes from the cache
    assert ("raise it" not in caplog.text) == has_all


def test_a_case_that_a_given_vocabulary_does_not_have_is_named(tmp_path, caplog):
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    WordPieces.read(write_lines(tmp_path / "vocab.txt", MARKERS), lower_case=False)
    assert "vocab.lower_case=false, but the tokenizer_config.json beside" in caplog.text


def test_a_given_tokenizer_that_keeps_accents_is_exported_so(train, tmp_path, cli):
    backend = make_backend([*MARKERS, "schön", "schon", "fox"], strip_accents=False)
    backend.save(str(tmp_path / "given.json"))
    run = learned(train, tmp_path, [], {"vocab.file": tmp_path / "given.json", "vocab.size": None})
    cli("export", run.path, "--to", "transformers", "--out", tmp_path / "hub")
    tokenizer = opened(run)[1].assets.tokenizer
    assert tokenizer.encode(["Schön schon"]) == [[5, 6]]
    assert_alike_in_transformers(tmp_path / "hub", tokenizer, ["Schön schon"])

    (tmp_path / "hub/tokenizer.json").unlink()  # which leaves vocab.txt and its options
    path = tmp_path / "hub/tokenizer_config.json"
    path.write_text(path.read_text().replace("PreTrainedTokenizerFast", "BertTokenizer"))
    assert opened(tmp_path / "hub")[1].assets.tokenizer.encode(["Schön schon"]) == [[5, 6]]
    assert_alike_in_transformers(tmp_path / "hub", tokenizer, ["Schön schon"])


@pytest.mark.parametrize("lower_case", [False, True])
@pytest.mark.parametrize("listed_in", ["tokenizer.json", "added_tokens.json", "the options"])
def test_an_export_reads_text_and_pads_as_we_do(lower_case, listed_in, train, tmp_path, cli):
    from transformers import AutoModel, AutoTokenizer

    pieces = [*MARKERS[1:], "schön", "schon", "한", "fox", "co", "##vid"]
    given = write_lines(tmp_path / "vocab.txt", pieces)
    if listed_in == "tokenizer.json":
        backend = make_backend(pieces, lowercase=lower_case)
        backend.add_tokens(["covid"])
        backend.add_special_tokens(["<e1>"])
        backend.save(str(given := tmp_path / listed_in))
    elif listed_in == "added_tokens.json":
        (tmp_path / listed_in).write_text('{"<e1>": 11, "covid": 10}')
    else:
        added = {10: {"content": "covid"}, 11: {"content": "<e1>", "special": True}}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    changes = {"vocab.file": given, "vocab.size": None, "vocab.lower_case": lower_case}
    first = learned(train, tmp_path, [], changes)
    shape = [key for key in tiny("bert", tmp_path) if key.startswith(("model.", "vocab."))]
    grown = train("bert", dict.fromkeys(shape) | {"train.init_from": first.path})
    lines = ["scho\u0308n \ufeff<e1>covid\r", "\u1112\u1161\u11ab fox", ""]
    for run in first, grown:
        tokenizer = opened(run)[1].assets.tokenizer
        ours = tokenizer.encode(normalise_lines(lines))
        assert ours[0] == [4 + lower_case, 11, 10]
        cli("export", run.path, "--to", "transformers", "--out", out := run.path / "hub")
        theirs = AutoTokenizer.from_pretrained(out)
        assert [ids[1:-1] for ids in theirs(lines).input_ids] == ours
        assert len(theirs) == len(tokenizer)
        padded = theirs(lines, padding=True, return_tensors="pt")
        assert AutoModel.from_pretrained(out)(**padded).last_hidden_state.shape[:2] == (3, 5)


def test_a_bert_with_the_markers_of_sentencepiece_opens(trained, tmp_path, cli):
    cli("export", trained("bert").path, "--to", "transformers", "--out", tmp_path / "hub")
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁red", "▁fox", "<mask>"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in pieces], 3))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.save(str(tmp_path / "hub/tokenizer.json"))
    (tmp_path / "hub/tokenizer_config.json").write_text(json.dumps({}))
    assert seqloom.load(tmp_path / "hub").embed(["red fox"]).shape == (1, 16)
    cli("export", tmp_path / "hub", "--to", "transformers", "--out", tmp_path / "again")
    tokenizer = opened(tmp_path / "hub")[1].assets.tokenizer
    assert (tokenizer.start_id, tokenizer.encode(["red fox"])) == (0, [[4, 5]])
    assert_alike_in_transformers(tmp_path / "again", tokenizer, ["red fox"])
