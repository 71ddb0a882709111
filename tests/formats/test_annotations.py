"""ELAN's files, TextGrids and subtitles as corpora, and as what `transcribe` writes."""

import shutil
from pathlib import Path

import numpy as np
import pympi
import pysubs2
import pytest
import soundfile
from corpora import RATE, tiny, tones, write_lines
from hypothesis import given
from hypothesis import strategies as st
from praatio import textgrid

from seqloom import InputError
from seqloom.formats.annotations.elan import read_elan
from seqloom.formats.annotations.tiers import Coverage, Cue
from seqloom.formats.audio.corpora import ClipFinder
from seqloom.formats.audio.transcripts import FORMATS, Transcript, Word
from seqloom.formats.kaldi.locations import Locator

pytestmark = pytest.mark.quick

SAID = [(0.5, 1.25, "'ama ʔa'a"), (2.0, 3.5, 'má˥ "ka" & <b'), (6.0, 7.0, "12")]
REPLIES = [(4.0, 5.0, "ŋa"), (8.0, 9.0, "ta:ta")]
TRANSLATED = [(start, end, "in English") for start, end, _ in SAID]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("corpus/texts").mkdir(parents=True)
    soundfile.write("corpus/texts/story.wav", np.zeros(10 * RATE), RATE)
    monkeypatch.chdir("corpus/texts")


def clips_of(path, tiers=None, is_for_training=True):
    with Locator(False, "utf-8") as locator:
        return ClipFinder(locator, None, tiers).corpus(str(path), is_for_training)


def read(path, tiers=None, is_for_training=True):
    return [(x.start, x.end, x.text) for x in clips_of(path, tiers, is_for_training)]


def save_elan(path, tiers, children=(), **medium):
    file = pympi.Eaf()
    file.add_linked_file(
        medium.pop("url", "file:///C:/gone/story.wav"), mimetype="audio/x-wav", **medium
    )
    file.add_linguistic_type("child", "Symbolic_Association", timealignable=False)
    for name, cues in tiers.items():
        file.add_tier(name)
        for start, end, text in cues:
            file.add_annotation(name, round(1000 * start), round(1000 * end), text)
    for name, parent, cues in children:
        file.add_tier(name, "child", parent)
        for start, _, text in cues:
            file.add_ref_annotation(name, parent, round(1000 * start) + 1, text)
    file.to_file(str(path))
    return path


def save_textgrid(path, tiers, form="long_textgrid", encoding="utf-8"):
    grid = textgrid.Textgrid(0, 10)
    for name, cues in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, cues, 0, 10))
    grid.addTier(textgrid.PointTier("peaks", [(1.0, "H*")], 0, 10))
    grid.save(path, form, includeBlankSpaces=True)
    Path(path).write_text(Path(path).read_text("utf-8"), encoding, newline="\r\n")
    return path


def save_subtitles(path):
    file = pysubs2.SSAFile()
    file.events = [pysubs2.SSAEvent(round(1000 * a), round(1000 * b), text) for a, b, text in SAID]
    file.save(path)
    return path


def save_export(path, *styles, lead="tx@A\t\t", end=""):
    def times(start, stop):
        return "\t".join(style(x) for x in (start, stop, stop - start) for style in styles)

    return write_lines(Path(path), [f"{lead}{times(a, b)}\t{text}{end}" for a, b, text in SAID])


def clock(seconds):
    return f"00:00:{seconds:06.3f}"


def milliseconds(seconds):
    return str(round(1000 * seconds))


WRITERS = {
    "eaf": lambda: save_elan("story.eaf", {"tx": SAID}),
    "long": lambda: save_textgrid("story.TextGrid", {"Anna": SAID}),
    "short": lambda: save_textgrid("story.textgrid", {"Anna": SAID}, "short_textgrid", "utf-16"),
    "srt": lambda: save_subtitles("story.nl.srt"),
    "vtt": lambda: save_subtitles("story.vtt"),
    "export": lambda: save_export("story.txt", clock),
    "export of all": lambda: save_export(
        "story.txt", clock, "{:.2f}".format, milliseconds, end="\tstory.eaf"
    ),
    "export in ms": lambda: save_export("story.txt", milliseconds, lead="tx\t"),
    "export by tier": lambda: write_lines(
        Path("story.txt"),
        [
            "Begin Time - ss.msec\tEnd Time - ss.msec\ttx\tft\tFile",
            *(f"{a}\t{b}\t{x}\tno\tstory.eaf" for a, b, x in SAID),
        ],
    ),
    "audacity": lambda: write_lines(Path("story.txt"), [f"{a:f}\t{b:f}\t{x}" for a, b, x in SAID]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_is_read_singly_by_its_folder_and_by_a_pattern(name, caplog):
    path = WRITERS[name]()
    write_lines(Path("speakers.csv"), ["name,age", "Anna,40"])
    for place in path, "..", "story.*":
        assert read(place) == SAID
    assert "skipped" not in caplog.text


def test_the_samples_of_one_interview_agree(real):
    for name in "interview.eaf", "interview.TextGrid", "interview.srt", "interview.flac":
        shutil.copy(real.parent / "inputs/speech" / name, ".")
    shutil.copy(real.parent / "inputs/speech/elan-export.txt", "interview.txt")
    wanted = read("interview.eaf")
    assert len(wanted) == 12 and read(".") == wanted
    for name in "interview.TextGrid", "interview.srt", "interview.txt":
        for found, own in zip(read(name), wanted, strict=True):
            assert found == pytest.approx(own, abs=0.002)


def test_the_transcripts_of_toolbox_hang_from_a_tier_of_numbers():
    numbers = {
        "ref@A": [(a, b, "001") for a, b, _ in SAID],
        "ref@B": [(a, b, "2") for a, b, _ in REPLIES],
    }
    children = [("ft@A", "ref@A", TRANSLATED), ("tx@A", "ref@A", SAID), ("tx@B", "ref@B", REPLIES)]
    save_elan("story.eaf", numbers, children)
    assert read("story.eaf") == sorted(SAID + REPLIES)
    assert [x.speaker for x in clips_of("story.eaf")] == [*"AABAB"]
    assert read("story.eaf", ["TX@b"]) == REPLIES and read("story.eaf", ["ft"]) == TRANSLATED
    with pytest.raises(InputError, match="has no tier gloss; name those"):
        read("story.eaf", ["gloss"])


@pytest.mark.parametrize(
    ("transcript", "other"),
    [
        ("tx@A", "ge@A"),
        ("Transcription", "Free Translation"),
        ("A_phrase-txt-wo", "A_phrase-gls-en"),
        ("A_phrase-txt-en", "A_word-txt-en"),
        ("Anna", "Anna-English"),
        ("Anna", "AnnaTranslation"),
        ("Sprecher 1", "Übersetzung"),
        ("sentence", "phones"),
        ("texto", "traducción libre"),
        ("utterances", "words"),
    ],
)
def test_translations_and_glosses_are_never_the_transcript(transcript, other):
    assert read(save_elan("story.eaf", {other: TRANSLATED, transcript: SAID})) == SAID
    with pytest.raises(InputError, match="no recording with a transcript|not clear which tiers"):
        read(save_textgrid("story.TextGrid", {other: TRANSLATED, transcript: []}))


@pytest.mark.parametrize(
    "names",
    [
        ("Anna", "Anna2"),
        ("tx", "orthography"),
        ("text", "text-fr"),
        ("Wolof", "Tok Pisin"),
        ("Anna", "Anna-text-en"),
    ],
)
def test_two_tiers_for_the_same_times_are_refused_with_both(names):
    path = save_textgrid("story.TextGrid", dict(zip(names, (SAID, TRANSLATED), strict=True)))
    with pytest.raises(InputError, match="(?s)data.tier=(?=.*ama).*in English"):
        read(path)
    assert read(path, [1]) == read(path, [names[0]]) == SAID


@pytest.mark.parametrize(
    "others", [{"Transcription": []}, {"text": [(9.0, 9.5, "stray")]}, {"Wolof": []}]
)
def test_a_telling_name_does_not_hide_the_tiers_that_are_filled(others):
    with pytest.raises(InputError, match="(?s)not clear which.*Anna"):
        read(save_elan("story.eaf", {"Anna": SAID} | others))


def test_annotations_without_times_are_left_out_and_a_division_is_joined(caplog):
    slots = [0, None, 2000, None, None, 4000, 6000]
    order = "".join(
        f'<TIME_SLOT TIME_SLOT_ID="{n}" TIME_VALUE="{"" if x is None else x}"/>'
        for n, x in enumerate(slots)
    )
    tier = "".join(
        f'<ALIGNABLE_ANNOTATION ANNOTATION_ID="a{n}" TIME_SLOT_REF1="{n}" '
        f'TIME_SLOT_REF2="{n + 1}">w{n}</ALIGNABLE_ANNOTATION>'
        for n in (0, 1, 3, 5)
    )
    Path("story.eaf").write_text(
        f'<ANNOTATION_DOCUMENT>{order}<TIER TIER_ID="tx">{tier}</TIER></ANNOTATION_DOCUMENT>'
    )
    assert read("story.eaf") == [(0, 2, "w0 w1"), (4, 6, "w5")]
    assert "left out 1 utterances that have no times" in caplog.text


def test_rolling_captions_give_each_line_once():
    Path("story.vtt").write_text(
        "WEBVTT\nKind: captions\n\n00:01.000 --> 00:02.000\n"
        "a<00:00:01.200><c> b</c><00:00:01.500><c> c</c>\n\n"
        "00:02.000 --> 00:02.010\na b c\n\n00:02.010 --> 00:03.000\na b c\nd\n"
    )
    assert read("story.vtt") == [(1, 2, "a b c"), (2.01, 3, "d")]


def test_a_dependent_tier_without_a_telling_name_is_not_read():
    path = save_elan(
        "story.eaf", {"Anna": [(a, b, "") for a, b, _ in SAID]}, [("x", "Anna", TRANSLATED)]
    )
    with pytest.raises(InputError, match="no recording with a transcript"):
        read(path)


def test_overlaps_are_left_out_of_training_and_counted(caplog):
    interruptions = [(1.2, 1.9, "mm"), (2.5, 3.4, "no"), *REPLIES]
    path = save_textgrid("story.TextGrid", {"Anna": SAID, "Ben": interruptions})
    assert [x[2] for x in read(path)] == [SAID[0][2], "mm", "ŋa", "12", "ta:ta"]
    assert "left out 2 utterances that overlap" in caplog.text
    assert read(path, is_for_training=False) == sorted(SAID + interruptions)
    assert {x.speaker for x in clips_of(path)} == {"Anna", "Ben"}


@pytest.mark.parametrize(
    "place", ["story.flac", "audio/story.wav", "../media/story.mp3", "notes.wav"]
)
def test_a_recording_that_has_moved_is_found(place):
    Path("story.wav").unlink()
    Path(place).parent.mkdir(exist_ok=True)
    with pytest.raises(InputError, match="notes.eaf: its recording is not found.*story.wav"):
        read(save_elan("notes.eaf", {"tx": SAID}, time_origin=250))
    soundfile.write(place, np.zeros(10 * RATE), RATE)
    clips = clips_of("notes.eaf")
    assert clips[0].file.path.samefile(place) and clips[0].start == 0.75


def test_what_is_in_doubt_about_recordings_is_refused():
    save_subtitles("story.nl.srt"), save_subtitles("story.en.srt")
    with pytest.raises(InputError, match="are of one recording; name the one"):
        read(".")
    for folder in "a", "b":
        Path(folder).mkdir()
        shutil.copy("story.wav", folder)
    Path("story.wav").unlink()
    with pytest.raises(InputError, match="its recording may be any of"):
        read("story.nl.srt")


def test_a_sentence_beside_its_recording_comes_before_an_aligners_grid():
    Path("aligned").mkdir()
    save_textgrid("aligned/story.TextGrid", {"words": SAID})
    write_lines(Path("story.lab"), ["one sentence"])
    assert read(".") == [(0, None, "one sentence")]


def test_subtitles_lose_their_markup_notes_and_names():
    Path("story.vtt").write_text(
        "WEBVTT - a title\n\nNOTE by hand\n\nfirst\n00:00.500 --> 00:01.250 align:start\n"
        "<v.loud Anna B>- <i>Ja</i>,<00:00:01.000> <c.red>nee</c>\nBEN: &lt;3 &amp; -4\n\n"
        "NOTE not said\n\nsecond one\n00:02.000 --> 00:03.500\n{\\an8}Twee\n"
    )
    assert read("story.vtt") == [(0.5, 1.25, "Ja, nee <3 & -4"), (2.0, 3.5, "Twee")]
    assert clips_of("story.vtt")[0].speaker == "Anna B"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("story.eaf", "<ANNOTATION_DOCUMENT>\n<TIER>", "line 2: not valid XML"),
        ("story.eaf", "<html/>", "not a file of ELAN"),
        (
            "story.eaf",
            '<ANNOTATION_DOCUMENT>\n<TIME_SLOT TIME_VALUE="x"/></ANNOTATION_DOCUMENT>',
            "line 2: TIME_VALUE",
        ),
        (
            "story.eaf",
            "<ANNOTATION_DOCUMENT><TIER>\n<ALIGNABLE_ANNOTATION/></TIER></ANNOTATION_DOCUMENT>",
            "line 2: it names",
        ),
        (
            "story.eaf",
            '<!DOCTYPE a [<!ENTITY b "c">]><ANNOTATION_DOCUMENT>&b;</ANNOTATION_DOCUMENT>',
            "is an entity",
        ),
        ("story.TextGrid", 'File type = "ooTextFile"\n', "not a whole TextGrid"),
        (
            "story.srt",
            "1\n00:00:01,000 --> 00:00:02,000\na\n\n2\n00:03 --> 00:04\nb\n",
            "line 6: expected times",
        ),
        ("story.vtt", "WEBVTT\n\n:00:06.000 --> 00:00:07.000\na\n", "line 3: expected times"),
        ("story.txt", "1.0\t2.0\ta\n1.0\t2.0\tone\n", "with its tiers' names"),
        ("story.txt", "tx\t1.0\t2.0\ta\ntx\t3.0\tb\n", "line 2: expected a begin time"),
    ],
)
def test_a_faulty_file_is_named(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name)


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9))),
    st.integers(0, 40),
    st.integers(0, 9),
)
def test_coverage_counts_each_second_once(spans, start, length):
    covered = {x for first, size in spans for x in range(first, first + size)}
    coverage = Coverage([Cue(first, first + size, "") for first, size in spans])
    assert coverage.seconds == len(covered)
    assert coverage.seconds_in(Cue(start, start + length, "")) == len(
        covered & {*range(start, start + length)}
    )


def test_what_is_written_opens_in_their_libraries_and_as_a_corpus():
    texts = ['"Ja"', "<b>&amp;", "nee.", "\x1b[2J\uffff", "好", "的"]
    words = [Word(x, n + 0.25 + n // 3, n + 1 + n // 3, 1) for n, x in enumerate(texts)]
    transcript = Transcript("story.wav", "", words, 0, 10)
    Path("story.TextGrid").write_text(FORMATS["textgrid"].write(transcript), "utf-8")
    Path("story.eaf").write_text(FORMATS["eaf"].write(transcript), "utf-8")
    grid, elan = textgrid.openTextgrid("story.TextGrid", False), pympi.Eaf("story.eaf")
    assert [*grid.tierNames] == [*elan.get_tier_names()] == ["utterances", "words"]
    assert [x.label for x in grid.getTier("words").entries] == texts
    first = '"Ja" <b>&amp; nee.'
    assert elan.get_annotation_data_for_tier("utterances") == [
        (250, 3000, first),
        (4250, 7000, "\\x1b[2J\ufffd 好的"),
    ]
    assert read("story.eaf")[0] == read("story.TextGrid")[0] == (0.25, 3, first)


def test_an_utterance_that_is_too_long_ends_at_its_longest_pause():
    starts = [n + 0.5 * (n >= 12) for n in range(25)]
    transcript = Transcript("story.wav", "", [Word("a", x, x + 1, 1) for x in starts], 0, 30)
    Path("story.eaf").write_text(FORMATS["eaf"].write(transcript), "utf-8")
    found = pympi.Eaf("story.eaf").get_annotation_data_for_tier("utterances")
    assert [cue[:2] for cue in found] == [(0, 12_000), (12_500, 25_500)]


def test_a_run_goes_from_elan_to_elan(data, cli):
    texts = ["a", "bc", "cab", "b", "ca", "abc"] * 4
    slots = [np.pad(tones(text), (0, RATE))[:RATE] * (1 - n / 99) for n, text in enumerate(texts)]
    soundfile.write("story.wav", np.concatenate(slots), RATE)
    save_elan("story.eaf", {"tx": [(n, n + 0.3, text) for n, text in enumerate(texts)]})
    given = tiny("whisper", data, {"data.train": "story.eaf", "data.valid": None})
    cli("train", "whisper", *(f"{key}={x}" for key, x in given.items()), "--out", "run")
    cli("transcribe", "run", data / "abc.wav", "--format", "eaf", "--output", "out")
    tiers, (medium,) = read_elan("out/abc.eaf")
    assert [tier.name for tier in tiers] == ["utterances", "words"]
    assert Path(medium.places[-1]).name == "abc.wav"
