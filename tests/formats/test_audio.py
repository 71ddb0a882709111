"""Recordings in any form, and corpora in any layout."""

import csv
import io
import json
import re
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from corpora import RATE, tiny, tones, write_lines
from support import opened

import seqloom
from seqloom import InputError
from seqloom.api.training import check
from seqloom.data.corpora import ExampleIndex
from seqloom.data.holding_out import HoldingOut, hold_out_speakers
from seqloom.formats.audio.corpora import ClipFinder
from seqloom.formats.audio.samples import Clip, Fault, Reading
from seqloom.formats.audio.words import WORD, joined, joined_pieces
from seqloom.formats.kaldi.locations import InputFile, Locator
from seqloom.tasks.speech.recognition.filterbanks import filterbanks, levelled
from seqloom.tasks.speech.recognition.pieces import cut_at_pauses

pytestmark = pytest.mark.quick

TEXTS = ["abc", "cab", "bca"]
LONG = "abc" * 12

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")


def read(path, rate=RATE, **details):
    reading = Reading(Clip("", InputFile(path.name, path), **details))
    return np.concatenate([np.zeros(0), *reading.blocks(rate)]) / 32768, reading


def wav_bytes(samples, rate=RATE):
    soundfile.write(file := io.BytesIO(), samples, rate, format="WAV")
    return file.getvalue()


def record(path, text, rate=RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, tones(text, rate), rate)
    return path


def features_of(samples, bins=20):
    return np.concatenate([*filterbanks([np.float32(samples * 32768)], RATE, bins)])


def assert_sounds_like(found, wanted):
    """It is as long, and has the same pitch at most times."""
    assert abs(len(found) - len(wanted)) < 0.1 * RATE
    pitches = [features_of(x[: min(len(found), len(wanted))]).argmax(1) for x in (found, wanted)]
    assert np.equal(*pitches).mean() > 0.8


def clips_in(path, **options):
    with Locator(False, "utf-8") as locator:
        return ClipFinder(locator).corpus(str(path), **options)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_24", 44100, 2),
        ("a.wav", "ULAW", 8000, 1),
        ("a.wav", "GSM610", 8000, 1),
        ("a.WAV", "IMA_ADPCM", 32000, 1),
        ("a.flac", None, 96000, 6),
        ("a.mp3", None, 48000, 1),
        ("a.ogg", "VORBIS", 48000, 2),
        ("a.ogg", "OPUS", 48000, 1),
    ],
)
def test_any_codec_rate_and_channels(name, subtype, rate, channels, tmp_path):
    path = tmp_path / name
    soundfile.write(path, np.stack([tones(LONG, rate) / 4] * channels, 1), rate, subtype)
    samples, reading = read(path)
    assert (reading.rate, reading.faults) == (rate, Fault(0))
    assert_sounds_like(samples[:RATE], tones(LONG)[:RATE])
    assert_sounds_like(read(path, start=0.28, end=0.63)[0], tones("bcabc"))
    with soundfile.SoundFile(path) as file:  # read in blocks, it is what it is at once
        at_once = file.read(file.frames, always_2d=True).mean(1)
    np.testing.assert_allclose(read(path, rate)[0], at_once, atol=1e-6)


@needs_ffmpeg
@pytest.mark.parametrize("name", ["-a: b.m4a", "a.webm"])
def test_other_containers_go_through_ffmpeg(name, tmp_path, monkeypatch):
    original = record(tmp_path / "a.wav", LONG, 48000)
    subprocess.run(["ffmpeg", "-v", "error", "-i", original, tmp_path / name], check=True)
    assert_sounds_like(read(tmp_path / name)[0], tones(LONG))
    assert_sounds_like(read(tmp_path / name, start=1.12, end=1.47)[0], tones("bcabc"))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="need the ffmpeg program; install it"):
        read(tmp_path / name)


@needs_ffmpeg
def test_a_playlist_is_not_followed(tmp_path):
    record(tmp_path / "a.wav", "abc")
    with pytest.raises(InputError, match="list.m4a: cannot read it as audio"):
        read(write_lines(tmp_path / "list.m4a", ["ffconcat version 1.0", "file a.wav"]))


@pytest.mark.parametrize("size", [0, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_streamed_header_is_no_fault(size, tmp_path):
    whole, stated = wav_bytes(tones("abc")), struct.pack("<I", size)
    (path := tmp_path / "a.wav").write_bytes(whole[:4] + stated + whole[8:40] + stated + whole[44:])
    samples, reading = read(path)
    np.testing.assert_allclose(samples, tones("abc"), atol=1e-4)
    assert not reading.faults


FAULTY = {
    "empty": (wav_bytes(np.zeros(0)), Fault.EMPTY),
    "silent": (wav_bytes(np.stack([tones("abc"), -tones("abc")], 1)), Fault.SILENT),
    "clipped": (wav_bytes((tones("abc") * 9).clip(-1, 1)), Fault.CLIPPED),
    "cut_off": (wav_bytes(tones("abcabc"))[:3400], Fault.CUT_OFF),
}


def test_check_counts_and_names_each_fault_even_from_the_cache(tmp_path, caplog):
    for name, (content, fault) in FAULTY.items():
        (tmp_path / f"{name}.wav").write_bytes(content)
        assert read(tmp_path / f"{name}.wav")[1].faults == fault
    record(tmp_path / "long.wav", LONG)
    record(tmp_path / "wide.wav", "abc", 16000)
    rows = [f"{name}.wav\tabc\t{name[0]}" for name in (*FAULTY, "long", "wide")]
    table = write_lines(tmp_path / "a.tsv", ["path\ttext\tspeaker", *rows])
    for _ in range(2):
        caplog.clear()
        found = check("ctc", {"data.train": table, "data.valid": table, "data.max_seconds": 2})
        assert [found["train"][name] for name in (*FAULTY, "too_long")] == [1] * 5
        assert (found["train"]["examples"], found["train"]["speakers"]) == (3, 2)
        assert found["valid"]["sample_rates"] == {"8000": 5, "16000": 1}
        for words in (
            "(empty); they are left out",
            "(cut_off); they are used",
            "=2 (long); they count",
        ):
            assert words in caplog.text


def write_layout(layout, folder):
    """Write the three texts, the first two by one speaker if the layout can say so."""
    speakers = "xxy"
    rows = list(zip(range(3), TEXTS, speakers, strict=True))
    folder.mkdir()
    if layout == "common voice":
        lines = [
            f"{who}\t{record(folder / f'clips/{i}.mp3', x).name}\t{x}\t2" for i, x, who in rows
        ]
        for name in "train", "validated", "test":
            write_lines(folder / f"{name}.tsv", ["client_id\tpath\tsentence\tup_votes", *lines])
        write_lines(folder / "clip_durations.tsv", ["clip\tduration[ms]", "0.mp3\t210"])
    elif layout == "ljspeech":
        lines = [f'{record(folder / f"wavs/LJ-{i}.wav", x).stem}|"{i}, or|{x}' for i, x, _ in rows]
        write_lines(folder / "metadata.csv", lines)
    elif layout == "librispeech":
        for i, text, who in rows:
            path = record(folder / who / str(i) / f"{who}-{i}-0.flac", text)
            write_lines(path.with_name(f"{who}-{i}.trans.txt"), [f"{path.stem} {text}"])
    elif layout == "nemo":
        record(folder / "all.wav", "".join(TEXTS))
        common = {"audio_filepath": "all.wav", "duration": 0.21}
        lines = [
            json.dumps(common | {"offset": 0.21 * i, "text": x, "speaker": who})
            for i, x, who in rows
        ]
        write_lines(folder / "train_manifest.json", lines)
    elif layout == "audio folder":
        lines = [f"data/{record(folder / f'data/{i}.wav', x).name},{x}" for i, x, _ in rows]
        write_lines(folder / "metadata.csv", ["file_name,transcription", *lines])
    elif layout == "pairs":
        for i, text, _ in rows:
            write_lines(record(folder / f"{i}.wav", text).with_suffix(".txt"), [text])
    else:
        archive, places = b"", []
        for i, text, _ in rows:
            archive += b"u%d " % i
            places.append(f"u{i} wav.ark:{len(archive)}")
            archive += wav_bytes(tones(text))
        (folder / "wav.ark").write_bytes(archive)
        write_lines(folder / "wav.scp", places)
        write_lines(folder / "text", [f"u{i} {text}" for i, text, _ in rows])
        write_lines(folder / "utt2spk", [f"u{i} {who}" for i, _, who in rows])
    return folder


@pytest.mark.parametrize(
    ("layout", "speakers"),
    [
        *((layout, "xxy") for layout in ("common voice", "librispeech", "nemo", "kaldi archive")),
        *((layout, "") for layout in ("ljspeech", "audio folder", "pairs")),
    ],
)
def test_each_layout_is_read_as_it_is(layout, speakers, tmp_path):
    clips = clips_in(write_layout(layout, tmp_path / "corpus"), is_for_training=True)
    assert [clip.text for clip in clips] == TEXTS
    assert "".join(clip.speaker for clip in clips) == speakers
    for clip in clips:
        assert_sounds_like(np.concatenate([*Reading(clip).blocks(RATE)]), tones(clip.text))


@pytest.mark.parametrize(
    ("title", "dialect"),
    [
        ("", {"delimiter": ","}),
        ("", {"delimiter": ";"}),
        ("", {"delimiter": "\t"}),
        ("", {"delimiter": "|", "quoting": csv.QUOTE_ALL}),
        ("My recordings||\n\n", {"delimiter": "|"}),
    ],
)
def test_ljspeech_is_read_after_a_spreadsheet_has_saved_it(title, dialect, tmp_path):
    folder = write_layout("ljspeech", tmp_path / "corpus")
    with (tmp_path / "corpus/metadata.csv").open("w", newline="") as file:
        file.write(title)
        csv.writer(file, **dialect).writerows([f"LJ-{i}", "1, 2", x] for i, x in enumerate(TEXTS))
    assert [clip.text for clip in clips_in(folder)] == TEXTS


@pytest.mark.parametrize("row", ["LJ-{i}|{text}|{rare}", "LJ-{i}|{text}|0"])
def test_a_third_column_is_the_transcript_only_where_it_spells_one_out(row, tmp_path):
    folder = write_layout("ljspeech", tmp_path / "corpus")
    rows = (row.format(i=i, text=x, rare=x * (i == 2)) for i, x in enumerate(TEXTS))
    write_lines(tmp_path / "corpus/metadata.csv", rows)
    assert [clip.text for clip in clips_in(folder)] == TEXTS


def test_a_table_with_a_header_is_not_taken_for_ljspeech(tmp_path):
    folder = write_layout("ljspeech", tmp_path / "corpus")
    rows = [f"LJ-{i},{text},a speaker" for i, text in enumerate(TEXTS)]
    write_lines(tmp_path / "corpus/metadata.csv", ["id,text,speaker", *rows])
    with pytest.raises(InputError, match="data.columns"):
        clips_in(folder)


def test_a_tables_own_files_come_before_those_of_the_working_folder(tmp_path, monkeypatch):
    for name in "train", "test":
        (tmp_path / name).mkdir()
        record(tmp_path / name / "0.wav", "abc")
    write_lines(tmp_path / "test/metadata.csv", ["file_name,text", "0.wav,abc"])
    monkeypatch.chdir(tmp_path / "train")
    (clip,) = clips_in("../test")
    assert clip.file.path.samefile(tmp_path / "test/0.wav")


@pytest.mark.parametrize("pattern", ["*/clip*", "part*"])
def test_a_pattern_finds_recordings_beside_their_texts(pattern, tmp_path):
    for number, text in enumerate(TEXTS):
        (folder := tmp_path / f"part{number}").mkdir()
        record(folder / "clip.wav", text)
        write_lines(folder / "clip.txt", [text])
    assert [clip.text for clip in clips_in(tmp_path / pattern)] == TEXTS


@pytest.mark.parametrize(
    ("name", "lines", "start"),
    [
        ("a.jsonl", ['{"audio_filepath": "a.wav", "offset": 0.1, "duration": 0.1}'], 0.1),
        ("a.csv", ["path,speaker", "a.wav,one"], 0),
        ("a.csv", ["id,path", "7,a.wav"], 0),
        ("a.tsv", ["a.wav\tabc"], 0),
        ("a.txt", ["a.wav"], 0),
    ],
)
def test_a_table_to_transcribe_needs_no_transcripts(name, lines, start, tmp_path):
    path = record(tmp_path / "a.wav", "abc")
    with Locator(False, "utf-8") as locator:
        (clip,) = ClipFinder(locator).recordings(str(write_lines(tmp_path / name, lines)))
    assert (clip.file.path, clip.start) == (path, start)


def test_a_folder_that_does_not_settle_its_clips_is_refused(tmp_path):
    with pytest.raises(InputError, match="has train.tsv and test.tsv; name one of them"):
        clips_in(write_layout("common voice", tmp_path / "corpus"))
    with pytest.raises(InputError, match="has no recording with a transcript"):
        clips_in(tmp_path / "corpus/clips")


def test_segments_with_channels_and_ones_that_are_too_short(tmp_path, caplog):
    soundfile.write(tmp_path / "long.wav", np.stack([tones("abcabc"), tones("cccbbb")], 1), RATE)
    write_lines(tmp_path / "wav.scp", ["rec long.wav"])
    write_lines(tmp_path / "segments", ["u1 rec 0 0.21 0", "u2 rec 0.21 -1 1", "u3 rec 0.0 0.05"])
    write_lines(tmp_path / "text", ["u3 aab", "u1 abc", "u2 bbb"])
    for clip in clips_in(tmp_path)[:2]:
        assert_sounds_like(np.concatenate([*Reading(clip).blocks(RATE)]), tones(clip.text))
    found = check("ctc", {"data.train": tmp_path, "data.valid": tmp_path})
    assert [found["train"]["examples"], found["train"]["tokens"]] == [2, 38]
    assert "1 utterances are too short for their transcripts (u3)" in caplog.text

    write_lines(tmp_path / "segments", ["u1 rec 0 0.21 2", "u2 rec 0.2 9", "u3 rec 5 -1"])
    with pytest.raises(InputError, match=r"(?s)no channel 2.*0.42 s of audio.*5 s to its end"):
        check("ctc", {"data.train": tmp_path})


def test_a_command_with_random_output_runs_once_and_its_run_resumes(data, tmp_path):
    (script := tmp_path / "dither.py").write_text(
        "import os, sys\n"
        "open(os.environ['COUNTER'], 'a').write('x')\n"
        "sys.stdout.buffer.write(open(sys.argv[1], 'rb').read()[:-1] + os.urandom(1))\n"
    )
    (folder := tmp_path / "kaldi").mkdir()
    command = f"{sys.executable} -S {script} {{}} |"
    recordings = [record(folder / f"{text}.wav", text) for text in TEXTS]
    write_lines(folder / "wav.scp", [f"{x.stem} {command.format(x)}" for x in recordings])
    write_lines(folder / "text", [f"{text} {text}" for text in TEXTS])
    allowed = {"data.allow_commands": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COUNTER", str(counter := tmp_path / "counter"))
        given = tiny("ctc", data, allowed | {"data.train": folder, "train.steps": 1})
        check("ctc", given)
        run = seqloom.train("ctc", tmp_path / "run", given)
        seqloom.resume(run, allowed | {"train.steps": 2})
        assert counter.read_text() == "xxx"
        with pytest.raises(InputError, match="is a command"):
            seqloom.resume(run, {"train.steps": 3})
        record(recordings[0], "cba")
        with pytest.raises(InputError, match="is not what this run started with"):
            seqloom.resume(run, allowed | {"train.steps": 3})


def test_segments_that_are_read_in_lanes_run_their_command_once(trained, tmp_path, caplog):
    soundfile.write(silence := tmp_path / "silence.wav", np.zeros(60 * RATE), RATE)
    (script := tmp_path / "slow.py").write_text(
        "import sys, time\n"
        "open(sys.argv[2], 'a').write('x')\n"
        "time.sleep(0.2)\n"
        "sys.stdout.buffer.write(open(sys.argv[1], 'rb').read())\n"
    )
    (folder := tmp_path / "kaldi").mkdir()
    command = f"{sys.executable} -S {script} {silence} {tmp_path / 'counter'} |"
    ends = {f"u{number:02}": 1 if number % 9 else 50 for number in range(20)}
    write_lines(folder / "wav.scp", [f"rec {command}"])
    write_lines(folder / "segments", [f"{key} rec 0 {end}" for key, end in ends.items()])
    write_lines(folder / "text", [f"{key} a" for key in ends])
    found = seqloom.load(trained("ctc"), "cpu", {"data.allow_commands": True}).align(folder)
    assert (tmp_path / "counter").read_text() == "x"
    assert [(x.utterance, x.end) for x in found] == list(ends.items())
    assert re.findall(r"utterance (\w+) is silent", caplog.text) == list(ends)


@pytest.mark.parametrize(("speakers", "held_out"), [(8, 5), (4, 10), (2, 2)])
def test_validation_holds_out_speakers_unless_there_are_too_few(
    speakers, held_out, train, tmp_path
):
    rows = ["path,text,Speaker ID"]
    for number in range(40):
        soundfile.write(tmp_path / f"{number}.wav", tones("abc") / (number + 1), RATE)
        rows.append(f"{number}.wav,abc,{number % speakers}")
    changes = {"data.train": write_lines(tmp_path / "a.csv", rows), "data.valid": None}
    _, bundle = opened(train("ctc", changes | {"train.steps": 1}))
    training, valid = bundle.builder.read_training(bundle.assets)
    assert (len(training.items), len(valid.items)) == (40 - held_out, held_out)
    assert set(training.items % speakers).isdisjoint(valid.items % speakers) == (speakers > 2)


def test_a_speaker_with_next_to_nothing_is_not_all_that_is_held_out():
    speakers = ["a"] * 300 + ["b"] * 200 + ["c"] * 3
    items = np.arange(len(speakers))
    examples = ExampleIndex.of(items + 100, [len(items)], str)
    assert len(hold_out_speakers(examples, speakers, HoldingOut("utterances", 1000)).held_out) == 25


def test_unspaced_text_stays_unspaced():
    assert joined(WORD.findall("コーヒーを")) == "コーヒーを"
    assert joined_pieces(["你好", "", "世界 再见", "a", "b"]) == "你好世界 再见 a b"


def test_the_models_rate_is_the_commonest_but_no_higher_than_speech_needs(train, tmp_path):
    for rates, wanted in ((8000, 11025, 11025), 11025), ((48000, 48000, 8000), 16000):
        paths = [
            record(tmp_path / f"{x}.wav", x, rate) for x, rate in zip(TEXTS, rates, strict=True)
        ]
        table = write_lines(tmp_path / "a.tsv", [f"{path}\t{path.stem}" for path in paths])
        _, bundle = opened(train("ctc", {"data.train": table, "train.steps": 1}))
        assert bundle.assets.statistics.sample_rate == wanted


def test_more_bins_than_the_rate_has_room_for_are_refused(train):
    with pytest.raises(InputError, match="features.bins=128 is too many at 8,000 Hz"):
        train("ctc", {"features.bins": 128})


def test_the_rate_stays_high_for_bins_that_need_it(train, tmp_path):
    rows = [f"{record(tmp_path / f'{text}.wav', text, 48000)}\t{text}" for text in TEXTS]
    changes = {"data.train": write_lines(tmp_path / "a.tsv", rows), "features.bins": 128}
    _, bundle = opened(train("ctc", changes | {"train.steps": 1}))
    assert bundle.assets.statistics.sample_rate == 48000


def test_a_command_is_known_by_the_files_that_its_variables_name(tmp_path, monkeypatch):
    monkeypatch.setenv("CORPUS", str(tmp_path))
    digests = set()
    for text in TEXTS:
        record(tmp_path / "a.wav", text)
        with Locator(True, "utf-8") as locator:
            locator.find("cat $CORPUS/a.wav |", None, "a test", defer=True)
            digests.update(locator.sources().values())
    assert len(digests) == len(TEXTS)


def test_the_level_ignores_gain_and_clicks():
    quiet = np.pad(tones("abcabc") / 100, (0, 2000))
    clicked = quiet.copy()
    clicked[-600:-560] = np.random.default_rng(0).uniform(-1, 1, 40)
    wanted = levelled(features_of(quiet), "sustained")[:30]
    for samples in quiet * 100, clicked:
        np.testing.assert_allclose(
            levelled(features_of(samples), "sustained")[:30], wanted, atol=0.05
        )


def test_long_audio_is_cut_in_its_pauses_whatever_its_blocks():
    features = features_of(np.tile(np.concatenate([tones("abc" * 5), np.zeros(3000)]), 9))
    cut = [list(cut_at_pauses(np.array_split(features, n), 300, 4)) for n in (1, 17)]
    assert [*map(len, cut[0])] == [*map(len, cut[1])]
    np.testing.assert_array_equal(np.concatenate(cut[1]), features)
    for piece in cut[1][:-1]:
        assert len(piece) <= 300
        assert len(piece) % 4 == 0
        assert piece[-8:].max() < -15
