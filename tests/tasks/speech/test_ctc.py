"""Training a CTC model, and its transcripts, times and subtitles."""

import csv
import html
import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pysubs2
import pytest
import soundfile
import torch
from corpora import RATE, tiny, tones, write_lines
from praatio import textgrid
from support import opened

import seqloom
from seqloom import InputError
from seqloom.formats.audio.transcripts import FORMATS, FORMATS_OF_ALIGNMENTS, Transcript, Word
from seqloom.parallel.lanes import Lanes
from seqloom.tasks.speech.ctc.search import Search
from seqloom.tasks.speech.model import log_posteriors

WORDS = ["abc", "cab", "bac", "cba"]
KINDS = ("speed", "gain", "noise", "bursts", "reverberation", "bandwidth", "silence")
PLAIN = {f"augment.{kind}": 0 for kind in (*KINDS, "bands", "gaps")}
WORD_SECONDS = 0.21


def spoken(words, pause=0.1, rate=RATE):
    silence = np.zeros(round(pause * rate))
    return np.concatenate([part for word in words for part in (tones(word, rate), silence)])


def say(path, words, pause=0.1, rate=RATE):
    soundfile.write(path, spoken(words, pause, rate), rate)
    return path


def is_heard_at(word, start):
    """A symbol may linger in a pause, but never reaches the next word."""
    overlaps = word["start"] < start + WORD_SECONDS and word["end"] > start
    return overlaps and start - 0.3 < word["start"] < word["end"] < start + 0.51


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """A model that has learned four words, from transcripts with capitals and punctuation."""
    folder = tmp_path_factory.mktemp("ctc")
    chance = random.Random(0)
    rows = []
    for number in range(96):
        words = chance.choices(WORDS, k=chance.randint(1, 3))
        path = say(folder / f"{number}.wav", words, chance.uniform(0.05, 0.4))
        soundfile.write(
            path, np.pad(soundfile.read(path)[0], (number % 2 * chance.randrange(1600), 0)), RATE
        )
        rows.append(f"{path.name}\t{', '.join(words).capitalize()}.")
    changes = {"data.train": write_lines(folder / "train.tsv", rows), "data.valid": None}
    changes |= {
        "train.steps": 400,
        "optimizer.lr": 0.02,
        "model.layers": 1,
        "model.width": 32,
        "model.stack": 4,
        "batch.size": 12,
        "features.bins": 16,
    }
    changes |= {
        "model.dropout": 0,
        "train.log_every": 100,
        "decode.window": 2,
        "checkpoint.snapshots": 0,
    }
    return seqloom.train("ctc", folder / "run", tiny("ctc", data, PLAIN | changes))


def test_it_learns_and_hears_any_level_rate_and_channels(run, tmp_path, cli):
    assert (run.valid["wer"], run.valid["cer"]) == (0, 0)
    soundfile.write(tmp_path / "a.wav", spoken(["cab"]) / 300, RATE, "FLOAT")
    soundfile.write(tmp_path / "b.flac", np.stack([spoken(WORDS[2:], rate=44100)] * 2, 1), 44100)
    soundfile.write(tmp_path / "c.wav", np.zeros(3 * RATE), RATE)
    table = write_lines(tmp_path / "list.csv", ["File", "a.wav", "b.flac", "c.wav"])
    for inputs in sorted(tmp_path.glob("?.*")), [tmp_path], [table]:
        assert cli("transcribe", run.path, *inputs).lines == ["cab", "bac cba", ""]
        assert seqloom.load(run).transcribe(inputs) == ["cab", "bac cba", ""]


def test_bad_files_are_all_named_and_the_good_ones_written(run, tmp_path, cli):
    good = say(tmp_path / "good.wav", ["abc"])
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), RATE)
    soundfile.write(tmp_path / "late.wav", np.append(spoken(WORDS * 4), np.nan), RATE, "FLOAT")
    bad = [
        write_lines(tmp_path / "text.wav", ["no audio"]),
        *(tmp_path / f"{x}.wav" for x in ("empty", "late", "gone")),
    ]
    result = cli("transcribe", run.path, bad[0], good, *bad[1:], good, status=2)
    assert result.lines == ["", "abc", "", "", "", "abc"]
    assert all(f"error: {path}: " in result.err for path in bad)
    cli(
        "transcribe",
        run.path,
        *bad,
        good,
        "--format",
        "srt",
        "--output",
        tmp_path / "out",
        status=2,
    )
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["good.srt"]
    with pytest.raises(InputError, match="(?s)text.wav.*gone.wav"):
        seqloom.load(run).transcribe(bad)


def test_long_audio_has_each_word_at_its_time_in_every_format(run, tmp_path, cli):
    words = WORDS * 10
    path = say(tmp_path / "long.wav", words, pause=0.29, rate=22050)
    (record,) = map(json.loads, cli("transcribe", run.path, path, "--format", "JSON").lines)
    assert (record["file"], record["text"]) == (str(path), " ".join(words))
    for number, word in enumerate(record["words"]):
        assert is_heard_at(word, number / 2)
        assert 0.5 < word["confidence"] <= 1

    rows = csv.DictReader(
        cli("transcribe", run.path, path, "--format", "tsv").lines, delimiter="\t"
    )
    assert [(x["word"], float(x["end"])) for x in rows] == [
        (x["word"], x["end"]) for x in record["words"]
    ]
    for form in "srt", "vtt":
        cues = pysubs2.SSAFile.from_string(cli("transcribe", run.path, path, "--format", form).out)
        assert " ".join(cue.plaintext for cue in cues).split() == words
        assert cues[0].start == round(1000 * record["words"][0]["start"])


def test_subtitles_of_several_files_need_a_folder_and_get_a_file_each(run, tmp_path, cli):
    paths = [say(tmp_path / "a.wav", ["abc"]), say(tmp_path / "a.flac", ["cab"])]
    refused = cli("transcribe", run.path, *paths, "--format", "vtt", status=2)
    assert (refused.out, "give --output a folder" in refused.err) == ("", True)
    cli("transcribe", run.path, *paths, "--format", "vtt", "--output", tmp_path / "out")
    assert [pysubs2.load(tmp_path / "out" / x)[0].text for x in ("a.vtt", "a-2.vtt")] == WORDS[:2]


def transcript_of(words, gaps):
    starts = np.cumsum(gaps).tolist()
    timed = [Word(word, start, start + 0.1, 1) for word, start in zip(words, starts, strict=True)]
    return Transcript("a.wav", " ".join(words), timed, 0, starts[-1] + 0.2)


@pytest.mark.parametrize("alphabet", [["a", "long", "unreasonably", "so."], list("你好世界")])
def test_cues_are_short_and_in_order_and_lose_nothing(alphabet):
    chance = random.Random(0)
    words = chance.choices(alphabet, k=500)
    gaps = chance.choices([0.125, 0.5, 2], [30, 10, 1], k=500)
    cues = pysubs2.SSAFile.from_string(FORMATS["srt"].write(transcript_of(words, gaps)))
    assert "".join("".join(cue.plaintext.split()) for cue in cues) == "".join(words)
    ends = [0, *(cue.end for cue in cues)]
    for cue, earliest in zip(cues, ends, strict=False):
        lines = cue.plaintext.splitlines()
        assert earliest <= cue.start < cue.end <= cue.start + 7000
        assert len(lines) <= 2
        assert max(map(len, lines)) <= (42 if words[0].isascii() else 21)


def test_words_stay_text_in_every_format(tmp_path):
    words = ["<i>", "-->", '"a"', "&amp;", "{\\an8}"]
    transcript = transcript_of(words, [0.25] * 5)
    *_, vtt_text = FORMATS["vtt"].write(transcript).strip().splitlines()
    assert ("<" not in vtt_text, html.unescape(vtt_text).split()) == (True, words)
    srt = FORMATS["srt"].write(transcript)
    assert (srt.count("-->"), "<i" in srt, "{\\" in srt) == (1, False, False)
    assert [
        x[3] for x in csv.reader(FORMATS["tsv"].write(transcript).splitlines(), delimiter="\t")
    ] == words
    (path := tmp_path / "a.TextGrid").write_text(FORMATS["textgrid"].write(transcript))
    assert [x.label for x in textgrid.openTextgrid(path, False).getTier("words").entries] == words


def test_align_times_the_words_as_written_within_their_recording(run, tmp_path, cli):
    say(tmp_path / "call.wav", WORDS * 4, pause=0.29)
    write_lines(tmp_path / "wav.scp", ["call call.wav"])
    write_lines(tmp_path / "segments", ["u1 call 0 2", "u2 call 2 -1", "u3 call 0 0.05"])
    texts = ["u1 Abc, CAB \u2014 bxc cba!", f"u2 {' '.join(WORDS * 3)}", "u3 abc abc"]
    write_lines(tmp_path / "text", texts)
    result = cli("align", run.path, "--data", tmp_path, status=2)
    assert "utterance u3: it is too short for its transcript" in result.err
    words = [word for line in result.lines for word in json.loads(line)["words"]]
    assert [word["word"] for word in words] == ["Abc,", "CAB", "bxc", "cba!", *WORDS * 3]
    for number, word in enumerate(words):
        assert is_heard_at(word, number / 2)
    assert words[2]["confidence"] < 0.5 < words[3]["confidence"]

    ctm = cli("align", run.path, "--data", tmp_path, "--format", "ctm", status=2).lines
    assert [(x[0], float(x[2]), x[4]) for x in map(str.split, ctm)] == [
        ("call", x["start"], x["word"]) for x in words
    ]
    cli(
        "align",
        run.path,
        "--data",
        tmp_path,
        "--format",
        "textgrid",
        "--output",
        tmp_path / "out",
        status=2,
    )
    tier = textgrid.openTextgrid(tmp_path / "out/u2.TextGrid", False).getTier("words")
    assert [tuple(x) for x in tier.entries] == [
        (x["start"], x["end"], x["word"]) for x in words[4:]
    ]


def test_subwords_are_timed_too(train, data):
    model = seqloom.load(train("ctc", {"vocab.kind": "subwords", "vocab.size": 12}))
    for transcript in model.align(data / "train.tsv"):
        (word,) = transcript.words
        assert (word.word, 0 <= word.start < word.end <= transcript.end) == (transcript.text, True)


def test_an_utterance_past_the_limit_counts_in_the_error_rates_only(run, tmp_path):
    say(tmp_path / "long.wav", WORDS * 3, pause=0.29)
    say(tmp_path / "short.wav", WORDS[:2])
    rows = ["short.wav\tABC cab", f"long.wav\t{' '.join(WORDS * 3)} a b"]
    model = seqloom.load(run, overrides={"data.max_seconds": 3})
    short, both = (model.evaluate(write_lines(tmp_path / "a.tsv", rows[:n])) for n in (1, 2))
    assert (short["wer"], both["wer"]) == (0, 2 / 16)
    assert (both["loss"], both["tokens"]) == (
        pytest.approx(short["loss"], abs=1e-6),
        short["tokens"],
    )


def test_the_language_model_is_stored_or_given_or_left_out(run, tmp_path, cli):
    stored = json.loads((run.path / "model/model.json").read_bytes())["settings"]
    assert all(
        isinstance(stored[f"decode.{key}"], int | float) for key in ("lm_weight", "word_bonus")
    )
    folder = shutil.copytree(run.path / "model", tmp_path / "model")
    soundfile.write(path := tmp_path / "a.wav", spoken(["cab"]) + spoken(["cba"]), RATE)

    def heard(*options):
        return cli("transcribe", folder, path, "decode.lm_weight=3", *options).lines

    for word in "cab", "cba":
        assert heard("--lm", write_lines(tmp_path / "a.txt", [f"{word.upper()}!"] * 50)) == [word]
    assert heard("--lm", folder / "language-model.arpa") == heard()
    assert heard("--lm", "none") == heard("decode.lm_weight=0", "decode.word_bonus=0")
    refused = cli("transcribe", folder, path, "--lm", tmp_path / "a.txt", "--beam", 1, status=2)
    assert "decode.lm needs decode.beam above 1" in refused.err


def test_the_weight_moves_to_where_the_validation_data_has_fewest_errors(train, monkeypatch):
    def text(search, pieces):
        weight, _ = search.settings.weight_and_bonus
        return "x " * round(1 + 8 * abs(weight - 1.25))

    monkeypatch.setattr(Search, "text", text)
    assert opened(train("ctc", {"train.steps": 1}))[1].settings.decode.lm_weight == 1.25


def test_each_chinese_character_counts_as_a_word(run, tmp_path, monkeypatch):
    monkeypatch.setattr(Search, "text", lambda *_: "你好世间")
    table = write_lines(tmp_path / "a.tsv", [f"{say(tmp_path / 'a.wav', WORDS)}\t你好世界"])
    assert seqloom.load(run).evaluate(table)["wer"] == 1 / 4


def test_an_arpa_file_is_read_in_the_encoding_of_the_data(train, tmp_path):
    lines = ["\\data\\", "ngram 1=3", "\\1-grams:", "-1\t<s>", "-1\t</s>", "-1\tça", "\\end\\"]
    (path := tmp_path / "a.arpa").write_bytes("\n".join(lines).encode("cp1252"))
    run = train("ctc", {"decode.lm": path, "data.encoding": "cp1252", "train.steps": 1})
    assert opened(run)[1].assets.language_model.ngrams.vocabulary == {"ça"}


def test_ctm_keeps_the_sides_of_a_call_apart(run, tmp_path, cli):
    soundfile.write(tmp_path / "call.wav", np.stack([spoken(["abc"]), spoken(["cab"])], 1), RATE)
    write_lines(tmp_path / "wav.scp", ["call call.wav"])
    write_lines(tmp_path / "segments", ["u1 call 0 -1 0", "u2 call 0 -1 1"])
    write_lines(tmp_path / "text", ["u1 abc", "u2 cab"])
    rows = map(str.split, cli("align", run.path, "--data", tmp_path, "--format", "ctm").lines)
    assert [(row[1], row[4]) for row in rows] == [("1", "abc"), ("2", "cab")]


def test_a_model_keeps_the_language_model_that_it_was_trained_with(train, tmp_path):
    text = write_lines(tmp_path / "a.txt", ["bbb aaa"])
    with_text, without = (train("ctc", {"decode.lm": x, "train.steps": 1}) for x in (text, "None"))
    text.unlink()
    assert opened(with_text)[1].assets.language_model.ngrams.vocabulary == {"aaa", "bbb"}
    assert opened(without)[1].assets.language_model is None


@pytest.mark.parametrize("kind", [*KINDS, "bands", "gaps"])
def test_each_augmentation_follows_the_epoch_and_acts_only_in_training(kind, train, data):
    amount = {"speed": 0.2, "gain": 5}.get(kind, 1)
    changes = {f"augment.{kind}": amount, "train.steps": 1}
    changes |= {"augment.gap_share": 0.3} if kind == "gaps" else {}
    _, bundle = opened(train("ctc", PLAIN | changes))
    training = bundle.builder.read_training(bundle.assets)[0]
    rows = np.concatenate(list(training.plan()))
    first, again, second = (training.collate(rows, epoch).features for epoch in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, second)
    assert np.isfinite(first).all()
    evaluation = bundle.builder.read(bundle.assets, [str(data / "train.tsv")])
    plain = (evaluation.collate(rows, epoch).features for epoch in (0, 1))
    assert np.array_equal(*plain)


@pytest.mark.parametrize(
    ("changes", "width", "final"),
    [
        ({}, 80, "last"),
        ({"model.encoder": "lstm"}, 128, "last"),
        ({"train.metric": "wer"}, 80, "best"),
    ],
)
def test_the_recipe_suits_itself_to_the_overrides(changes, width, final, train):
    settings = opened(train("ctc", changes | {"model.width": None, "train.steps": 1}))[1].settings
    assert (settings.model.width, settings.train.final) == (width, final)


def test_a_key_of_the_lstm_is_refused_beside_the_other_encoder(train):
    with pytest.raises(InputError, match="peepholes has no effect unless model.encoder is lstm"):
        train("ctc", {"model.peepholes": True})


def test_what_is_heard_does_not_depend_on_the_rest_of_the_batch(run):
    model = opened(run)[1].model.eval()
    chance = np.random.default_rng(0)
    utterances = [chance.standard_normal((steps, 64), np.float32) for steps in (30, 1, 9, 2)]
    with torch.no_grad(), Lanes(divide=False, threads=1) as lanes:
        together, alone = (log_posteriors(model, utterances, size, lanes) for size in (4, 1))
    np.testing.assert_allclose(np.concatenate(together), np.concatenate(alone), atol=1e-4)


def aligned(run, folder, said, text):
    say(folder / "a.wav", said, pause=0.29)
    (transcript,) = seqloom.load(run).align(write_lines(folder / "a.tsv", [f"a.wav\t{text}"]))
    return transcript


def test_align_keeps_out_of_speech_and_events_that_are_not_transcribed(run, tmp_path):
    said = ["cab", "cab", "cba", "abc", "cab", "bac", "cab", "cab"]
    words = aligned(run, tmp_path, said, "cba [a door slams] abc bac").words
    assert [word.word for word in words] == ["cba", "abc", "bac"]
    for word, place in zip(words, (2, 3, 5), strict=True):
        assert (word.aligned, is_heard_at(vars(word), place / 2)) == (True, True)


def test_align_marks_what_it_cannot_spell_or_hear(run, tmp_path, caplog):
    transcript = aligned(run, tmp_path, WORDS, "abc 558 bac cba")
    assert [word.aligned for word in transcript.words] == [True, False, True, True]
    assert "1 of its 4 words could not be aligned, and are marked so ('558')" in caplog.text
    words = json.loads(FORMATS["json"].write(transcript))["words"]
    assert all(is_heard_at(word, place / 2) for place, word in enumerate(words))
    assert (words[1]["aligned"], words[1]["confidence"]) == (False, 0)
    (path := tmp_path / "a.TextGrid").write_text(
        FORMATS_OF_ALIGNMENTS["textgrid"].write(transcript)
    )
    tiers = textgrid.openTextgrid(path, False).tiers
    assert {tier.name: [x.label for x in tier.entries] for tier in tiers} == {
        "words": ["abc", "bac", "cba"],
        "unaligned": ["558"],
    }
    wrong = aligned(run, tmp_path, ["abc"] * 4, "bbbb aaaa abc ccccc")
    assert not any(word.aligned for word in wrong.words)


def test_a_table_of_segments_is_transcribed_a_segment_at_a_time(run, tmp_path, cli):
    say(tmp_path / "a.wav", WORDS, pause=0.29)
    table = write_lines(tmp_path / "a.tsv", ["file\tstart\tend", "a.wav\t1\t2", "a.wav\t0\t0.5"])
    assert cli("transcribe", run.path, table).lines == ["bac cba", "abc"]


def test_a_spreadsheet_finds_no_formula():
    transcript = replace(transcript_of(["=1+1", "@a", "-a", "+a", "-4"], [1] * 5), file="=a.wav")
    rows = list(csv.reader(FORMATS["tsv"].write(transcript).splitlines(), delimiter="\t"))
    assert [row[3] for row in rows] == ["'=1+1", "'@a", "'-a", "'+a", "-4"]
    assert rows[0][0] == "'=a.wav"


@pytest.mark.parametrize("form", ["json", "ctm", "textgrid", "tsv"])
def test_a_terminal_gets_no_commands(form, run, tmp_path, cli):
    name = "a\x9b2J\x7f.wav"
    path = say(tmp_path / name, ["abc"])
    table = write_lines(tmp_path / "a.tsv", [f"{name}\tabc\x1b]0;x\x07\x9b"])
    arguments = (
        ("transcribe", run.path, path) if form == "tsv" else ("align", run.path, "--data", table)
    )
    result = cli(*arguments, "--format", form)
    assert "abc" in result.out
    assert not set(result.out + result.err) & set("\x07\x1b\x7f\x9b")
    if form == "json":
        assert json.loads(result.out)["text"] == "abc\x1b]0;x\x07\x9b"
