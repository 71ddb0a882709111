"""Text that must come through translation: bytes, spans, glossaries and paragraphs."""

import itertools
import json
from operator import attrgetter
from typing import get_args

import numpy as np
import pytest
import torch
from corpora import sentences, write_lines
from hypothesis import given
from hypothesis import strategies as st
from support import opened

import seqloom
from seqloom import InputError
from seqloom.data.tokenizers.subwords import SubwordsOrBytes
from seqloom.formats.text import single_spaced
from seqloom.search.beam import beam_search
from seqloom.search.constraints import FREE, Constraints
from seqloom.tasks.translation.settings import SpanKind
from seqloom.tasks.translation.text.glossary import Glossary
from seqloom.tasks.translation.text.masks import MARK, Masked
from seqloom.tasks.translation.text.paragraphs import Splitter
from seqloom.tasks.translation.text.span_rules import current_span_rules
from seqloom.tasks.translation.text.statistics import CorpusStatistics
from seqloom.tasks.translation.text.tokenizer import SENTINELS, PairTokenizer

pytestmark = pytest.mark.quick

both = pytest.mark.parametrize("name", ["transformer", "gnmt"])
KINDS = get_args(SpanKind)
LATIN = CorpusStatistics(scripts=("Latn",))
RULES = current_span_rules()
FINDER = RULES.finder(KINDS, LATIN)
VOCABULARY = SubwordsOrBytes.learn(sentences(100, 0), 40)
CASES = {
    "Halo %s, Anda punya %d pesan baru dari {name}.": ["%s", "%d", "{name}"],
    'a <a href="/login?a=1&b=>">red dog</a><br/>': ['<a href="/login?a=1&b=>">', "</a>", "<br/>"],
    "the 12345 dogs, 12 of 1,500.5 on 2020-01-02": ["12345", "1,500.5", "2020-01-02"],
    "a dog in 東京 or Нижний Новгород runs": ["東京", "Нижний Новгород"],
    "dog 😀👩‍👩‍👧 fox 🇩🇪 1️⃣": ["😀👩‍👩‍👧", "🇩🇪", "1️⃣"],
    "see (https://a.org/x_(y)?q=1#z), or www.b.de.": ["https://a.org/x_(y)?q=1#z", "www.b.de"],
    "dog bit.ly/1KwhWtq and example.com": ["bit.ly/1KwhWtq", "example.com"],
    "write to a.b+c@mail.example.org.": ["a.b+c@mail.example.org"],
    "a ${HOME} b {{ a|b }} c %(n).2f d %1$s %%": ["${HOME}", "{{ a|b }}", "%(n).2f", "%1$s", "%%"],
    "a {} b {0:>3} c %count% d %1 e $PATH &amp;": [
        "{}",
        "{0:>3}",
        "%count%",
        "%1",
        "$PATH",
        "&amp;",
    ],
    "call :func:`os.open` or ``x = 1``": [":func:`os.open`", "``x = 1``"],
    "a %lld%% b %<PRIu64> c %ls d %.f e %L1": ["%lld", "%%", "%<PRIu64>", "%ls", "%.f", "%L1"],
    "50% off, 100%sure, a < b and c > d, $20, $5.50, e.g. and/or": [],
    "a Ctrl+PageUp b Ctrl+, c --outDir=new": ["Ctrl+PageUp", "Ctrl+,", "--outDir=new"],
    r"in C:\My Apps\a.exe or %APPDATA%\Godot now": [r"C:\My Apps\a.exe", r"%APPDATA%\Godot"],
    "$1 of $2 pages": ["$1", "$2"],
    "a 10%-discount if aged <18 or >65": [],
}


def spans_in(text):
    return [span.text for span in FINDER.mask(text).spans]


@pytest.mark.parametrize(("line", "spans"), CASES.items())
def test_spans_are_found(line, spans):
    assert spans_in(line) == spans


def test_words_that_a_published_model_copies_between_tags_are_translated_alone():
    finder = RULES.finder(KINDS, LATIN, unwritable="\u732b")
    source = "Click **Save**, <b>Open</b> or <code>quit</code>"
    pairs = [(source, "Auf **Save**, <b>Auf</b> oder <code>quit</code>")]
    found = finder.without_copies(pairs, lambda words: [f"{x.upper()}." for x in words])
    assert found == ["Auf **SAVE**, <b>Auf</b> oder <code>quit</code>"]


def test_a_link_ends_where_unspaced_text_goes_on():
    finder = RULES.finder(KINDS, CorpusStatistics(scripts=("Hani", "Latn")))
    masked = finder.mask("见https://a.org/b获取，或https://a.org/wiki/東京。")
    assert [span.text for span in masked.spans] == ["https://a.org/b", "https://a.org/wiki/東京"]


@given(
    st.text(st.characters(codec="utf-8")) | st.sampled_from(["<unk> </s> <0x41> <span:1> a▁b ▁"])
)
def test_any_text_is_encoded_without_loss(text):
    (ids,) = VOCABULARY.encode([text])
    assert VOCABULARY.decode(ids) == single_spaced(text)
    assert not {VOCABULARY.unknown_id, VOCABULARY.end_id}.intersection(ids)


@given(st.lists(st.sampled_from([*CASES, " ", "▁", "x", "\0", "é"])).map("".join))
def test_a_copy_of_the_tokens_gives_back_the_line(line):
    tokenizer = PairTokenizer(VOCABULARY.with_controls(SENTINELS), RULES, LATIN, KINDS)
    passages = Splitter(LATIN, "en", len(tokenizer.sentinel_ids), True).split(FINDER.mask(line))
    assert Masked.joined(passages) == FINDER.mask(line)
    for passage, ids in zip(passages, tokenizer.encode_sources(passages, None), strict=True):
        assert tokenizer.decode(ids, passage) == Masked(single_spaced(passage.text), passage.spans)


def test_bytes_and_sentinels_come_on_top_of_the_size(train):
    plain = {"vocab.size": 40, "train.steps": 1}
    without = opened(train("gnmt", plain | {"vocab.bytes": False, "data.protect": "none"}))[1]
    assert (len(without.assets), len(opened(train("gnmt", plain))[1].assets)) == (40, 40 + 256 + 16)


def test_a_script_with_more_characters_than_the_size_is_learned():
    lines = ["".join(map(chr, range(0x4E00 + start, 0x4E20 + start))) for start in range(300)]
    vocabulary = SubwordsOrBytes.learn(lines, 100)
    assert [vocabulary.decode(ids) for ids in vocabulary.encode(lines)] == lines


@both
@pytest.mark.parametrize("options", [{"beam": 1}, {"beam": 4}, {"sample": True}])
def test_spans_come_out_once_from_a_barely_trained_model(name, options, trained):
    lines = [*CASES, " ".join(f"a <b{n}>%s</b{n}>" for n in range(30))]
    translations = seqloom.load(trained(name)).translate(lines, **options)
    for line, found in zip(lines, translations, strict=True):
        wanted = spans_in(line)
        assert [found.count(span) for span in wanted] == [line.count(span) for span in wanted]
        for is_ordered in attrgetter("is_tag"), attrgetter("is_unnumbered"):
            before, after = (filter(is_ordered, FINDER.mask(text).spans) for text in (line, found))
            assert [(x.text, x.kind) for x in before] == [(x.text, x.kind) for x in after]


@pytest.mark.parametrize(
    ("line", "predecessors"),
    [
        ("<b>a</b> %s {x} %d", [FREE, 0, FREE, FREE, 2]),
        ('<a href="%s">a</a> %d', [FREE, 0, 1]),
        ("a `%s` b https://a.org/%s c %d", [FREE, 0, 1]),
    ],
)
def test_unnumbered_placeholders_keep_their_order_wherever_they_are(line, predecessors):
    assert FINDER.mask(line).predecessors() == predecessors


@pytest.mark.parametrize("favourite", ["</s>", "<span:1>", "<span:9>", "<0x25>", "<0x0A>", "<unk>"])
def test_spans_come_out_whatever_the_model_insists_on(favourite, trained):
    model, bundle = opened(trained("transformer"), {"decode.max_length": 2})
    bundle.model.output.bias.data[bundle.assets.symbols.index(favourite)] = 50
    (found,) = model.translate(["a %s dog <b>runs</b> 12345"])
    assert sorted(spans_in(found)) == sorted(["%s", "<b>", "</b>", "12345"])
    assert found.count("%") == 1


def test_a_line_of_nothing_but_spans_stays_as_it_is(trained):
    lines = ["12345", "東京", "😀", "%s: <b>{name}</b>", "42", "3.14", "..."]
    assert seqloom.load(trained("transformer")).translate(lines) == lines


@pytest.mark.parametrize(
    "statistics", [CorpusStatistics(), CorpusStatistics(scripts=("Latn",), rewritten=(".",))]
)
def test_numbers_go_to_a_model_whose_corpus_translates_them(statistics):
    assert RULES.finder(KINDS, statistics).needs_translating(Masked("3.14"))


def test_passages_are_no_longer_than_the_pairs_that_were_trained_on(train, tmp_path):
    lines = [*sentences(20, 0), *["The dog runs. " * 40] * 5]
    path = write_lines(tmp_path / "pairs.tsv", (f"{line}\t{line}" for line in lines))
    changes = {"data.train": path, "data.max_length": 30, "train.steps": 1}
    statistics = opened(train("transformer", changes))[1].assets.statistics
    assert (statistics.sentences, statistics.characters < 100) == (1, True)


@pytest.mark.parametrize(
    ("source", "written", "wanted"),
    [
        ("a 12345", f"b {MARK}6", "b 12345 6"),
        ("a 12345", f"12345 b {MARK}.", "b 12345."),
        ("a http://a.org/b", f"({MARK}), c", "(http://a.org/b), c"),
        ("a http://a.org/b", f"{MARK}c", "http://a.org/b c"),
        ("a %s", f"%{MARK} %d {{x}} <i> {{", "%s"),
        ("a percent", "b %", "b %"),
        ("50 percent", "%50 indirim, 50%-a, %s", "%50 indirim, 50%-a,"),
        ("<br> 50 percent", f"{MARK} 50%", "<br> 50%"),
    ],
)
def test_what_the_model_writes_cannot_spoil_a_span(source, written, wanted):
    masked = FINDER.mask(source)
    assert FINDER.restore(Masked(written, masked.spans), masked) == wanted


@pytest.mark.parametrize("seed", range(5))
def test_constrained_search_finds_just_the_allowed_hypotheses(seed):
    word, end, sentinels = 0, 1, [2, 3, 4, 5]
    random = torch.Generator().manual_seed(seed)

    def step(tokens, parents, owners):
        return torch.randn(len(tokens), 6, generator=random)

    constraints = Constraints(end, np.array([4]), sentinels, sentinels, [[FREE, FREE, 0]])
    (found,) = beam_search(step, torch.clone, constraints, 100)
    every = {*itertools.permutations([2, 3, 4]), *itertools.permutations([word, 2, 3, 4])}
    assert {tuple(x.ids) for x in found} == {ids for ids in every if ids.index(2) < ids.index(4)}


def test_a_number_that_the_corpus_rewrites_is_left_to_the_model():
    pairs = [("costs 1,500.5 in 2020 at 10:30", "kostet 1.500,5 im Jahr 2020 um 10:30")]
    finder = RULES.finder(KINDS, CorpusStatistics.learn(pairs, "en"))
    found = finder.mask("2,400 and 17.25 in 1999 at 11:45").spans
    assert [span.text for span in found] == ["1999", "11:45"]


def test_training_masks_only_the_spans_that_both_sides_have():
    source, target, order = FINDER.mask_pair("%s a {x} b 1234 {y}", "{y} c 12345 %s", 16)
    assert (source.text, target.text) == (f"{MARK} a {{x}} b 1234 {MARK}", f"{MARK} c 12345 {MARK}")
    assert order == [1, 0]


def test_protection_can_be_narrowed_and_turned_off(trained, train):
    line = ["12345 %s"]
    for kinds, spans in ("numbers", ["12345"]), ("none", []):
        bundle = opened(trained("gnmt"), {"data.protect": kinds})[1]
        assert [span.text for span in bundle.assets.finder.mask(line[0]).spans] == spans
    with pytest.raises(InputError, match="urls is not a kind of span"):
        seqloom.load(trained("gnmt"), overrides={"data.protect": "urls"})
    run = train("gnmt", {"data.protect": "none", "train.steps": 1})
    with pytest.raises(InputError, match="data.protect needs a model that was trained with"):
        seqloom.load(run, overrides={"data.protect": "links"})
    with pytest.raises(InputError, match="a glossary needs a model that was trained with"):
        seqloom.load(run).translate(line, glossary={"a": "b"})
    tuned = train("gnmt", {"train.init_from": run.path, "train.steps": 1})
    assert "12345" in seqloom.load(tuned).translate(["a 12345 dog"])[0]


def test_terms_match_whole_words_and_the_longest_wins():
    terms = {"dog": "Hund", "red dog": "Fuchs", "IT": "EDV", "C++": "C++", "東京": "Tokio"}
    glossary = Glossary.open(terms | {"ISO 9001": "Norm", "org": "x"}, "en", "de", "utf-8")
    line = "Dog, dogs, red  dog, it, IT, C++ 見東京都 ISO 9001 http://a.org/dog"
    found = [span.text for span in FINDER.mask(line, glossary.find).spans]
    assert found == ["Hund", "Fuchs", "EDV", "C++", "見東京都", "Norm", "http://a.org/dog"]
    finder = RULES.finder(KINDS, CorpusStatistics(scripts=("Hani",)))
    assert [span.text for span in finder.mask("見東京都", glossary.find).spans] == ["Tokio"]


@both
def test_a_glossary_gives_each_term_its_translation(name, trained, tmp_path, cli):
    table = write_lines(tmp_path / "terms.csv", ["xx;English", "Köter;dog", "Reineke & Co;red fox"])
    command = "translate", trained(name).path, "--glossary", table
    (found,) = cli(*command, stdin="a red fox runs near the Dog and a dog\n").lines
    assert (found.count("Köter"), found.count("Reineke & Co")) == (2, 1)
    write_lines(table, ["dog,Hund", "dog,Köter", "fox,"])
    error = cli(*command, stdin="dog\n", status=2).err
    assert "line 2: 'dog' is already translated as 'Hund'" in error
    assert "line 3: a term needs both its sides" in error


def test_training_shows_sentinels_for_words_and_their_translations(train):
    bundle = opened(train("transformer", {"vocab.size": 200, "train.steps": 1}))[1]
    tokenizer = bundle.assets
    dataset, _ = bundle.builder.read_training(tokenizer)
    masked = 0
    for epoch in range(20):
        for row in np.concatenate(list(dataset.plan(epoch))):
            batch = dataset.collate(row[None], epoch)
            words = [
                "".join(tokenizer.symbols[x] for x in ids if x != tokenizer.end_id)
                .lower()
                .split("▁")
                for ids in (batch.source, batch.targets)
            ]
            assert sorted(words[0]) == sorted(words[1])
            masked += "<span:1>" in words[0]
    assert 0 < masked < 0.15 * 20 * len(dataset.items)


def test_subword_dropout_changes_the_pieces_but_not_the_text(train):
    changes = {"train.subword_dropout": 0.3, "train.subword_delay": 2, "data.protect": "none"}
    bundle = opened(train("transformer", changes | {"train.steps": 1}))[1]
    dataset, _ = bundle.builder.read_training(bundle.assets)
    rows = np.concatenate(list(dataset.plan()))
    batches = [dataset.collate(rows, epoch) for epoch in (2, 3, 4, 5)]
    counts = [len(batch.targets) for batch in batches]
    assert dataset.lengths(0)[:, 1].sum() == counts[0] < counts[1] < min(counts[2:])
    assert batches[2].targets.tolist() != batches[3].targets.tolist()
    assert len({bundle.assets.vocabulary.decode(batch.targets) for batch in batches}) == 1
    alone = [dataset.collate(row[None], 5).targets for row in rows]
    assert np.concatenate(alone).tolist() == batches[3].targets.tolist()


@both
def test_a_paragraph_is_translated_a_sentence_at_a_time(name, trained, cli):
    model = seqloom.load(trained(name))
    parts = ["A dog runs.", "The fox sleeps!", "Dr. Hill sleeps.", "An old tree?"]
    alone = model.nbest(parts, 1)
    (found,) = cli("translate", trained(name).path, "--json", stdin=" ".join(parts)).lines
    assert json.loads(found) == {
        "text": single_spaced(" ".join(best.text for (best,) in alone)),
        "score": pytest.approx(sum(best.score for (best,) in alone), abs=1e-4),
    }


def test_the_nbest_list_of_a_paragraph_has_the_best_sums(trained):
    model = seqloom.load(trained("transformer"))
    first, second, together = model.nbest(["A dog.", "The fox.", "A dog. The fox."], 3)
    sums = sorted((x.score + y.score for x in first for y in second), reverse=True)
    assert [each.score for each in together] == pytest.approx(sums[:3], abs=1e-4)


@pytest.mark.parametrize(
    ("statistics", "line", "wanted"),
    [
        (CorpusStatistics(sentences=2), "One. Two. Three.", ["One. Two. ", "Three."]),
        (
            CorpusStatistics(sentences=9, characters=12),
            "One. Two. Three.",
            ["One. Two. ", "Three."],
        ),
        (
            CorpusStatistics(),
            "<p>One.</p><p>See a.org/b.C</p>",
            [f"{MARK}One.{MARK}", f"{MARK}See {MARK * 2}"],
        ),
        (CorpusStatistics(sentences=9), "{n} cat|{n} cats", [f"{MARK} cat", MARK, f"{MARK} cats"]),
        (CorpusStatistics(), "你好。再见！", ["你好。", "再见！"]),
        (
            CorpusStatistics(characters=1),
            "ab " * 25 + "c, " + "de " * 20,
            ["ab " * 25 + "c, ", "de " * 20],
        ),
        (CorpusStatistics(characters=1), "x" * 150, ["x" * 100, "x" * 50]),
    ],
)
def test_lines_are_cut_to_what_the_corpus_has(statistics, line, wanted):
    masked = RULES.finder(KINDS, statistics).mask(line)
    assert [x.text for x in Splitter(statistics, "en", 16, True).split(masked)] == wanted
