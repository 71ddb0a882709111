"""Tables of recordings and their segments, as real programs write them, and folders with tables."""

import csv
import datetime
import json
import random

import numpy as np
import openpyxl
import pytest
import soundfile
from corpora import RATE, write_lines

from seqloom import InputError
from seqloom.formats.audio.corpora import ClipFinder
from seqloom.formats.kaldi.locations import Locator

pytestmark = pytest.mark.quick


def clock(seconds):
    return f"00:{int(seconds // 60):02}:{seconds % 60:06.3f}"


IN_SECONDS = [float, clock, lambda x: clock(x)[3:], lambda x: clock(x).replace(".", ",")]
IN_SECONDS += [lambda x: f"{x}s", lambda x: str(x).replace(".", ",")]
IN_MILLISECONDS = [lambda x: round(1000 * x)]
TIMES = [
    ("start", "end", IN_SECONDS),
    ("Start Time", "Stop Time", IN_SECONDS),
    ("startTime", "endTime", IN_SECONDS),
    ("begin_time", "end_time", IN_SECONDS),
    ("onset", "offset", IN_SECONDS),
    ("from", "to", IN_SECONDS),
    ("tmin", "tmax", IN_SECONDS),
    ("Start (s)", "End (s)", IN_SECONDS),
    ("segment_start_sec", "segment_end_sec", IN_SECONDS),
    ("start_offset", "end_offset", IN_SECONDS),
    ("Begin Time - ss.msec", "End Time - ss.msec", [float]),
    ("Begin Time - hh:mm:ss.ms", "End Time - hh:mm:ss.ms", [clock]),
    ("Begin Time - msec", "End Time - msec", IN_MILLISECONDS),
    ("start_ms", "end_ms", IN_MILLISECONDS),
    ("startMs", "endMs", IN_MILLISECONDS),
    ("start_sample", "end_sample", [lambda x: round(RATE * x)]),
    ("offset", "duration", IN_SECONDS),
    ("start", "dur", IN_SECONDS),
    ("offset_ms", "duration_ms", IN_MILLISECONDS),
]
TEXTS = ["yes", "well, no", 'say "when"', "'ama ba'", "3.5", "你好"]


def record(path, seconds=1):
    soundfile.write(path, np.zeros(round(seconds * RATE)), RATE)
    return path


def listed(path, columns=None, method="corpus"):
    with Locator(False, "utf-8") as locator:
        clips = getattr(ClipFinder(locator, columns), method)(str(path))
        return [
            (x.file.path.name, x.text, round(x.start, 3), x.end and round(x.end, 3)) for x in clips
        ]


def write_table(path, rows, chance):
    header = chance.sample(list(rows[0]), len(rows[0]))
    grid = [header, *([row[name] for name in header] for row in rows)]
    if path.suffix == ".jsonl":
        write_lines(path, map(json.dumps, rows))
    elif path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for cells in grid:
            workbook.active.append(cells)
        workbook.save(path)
    else:
        delimiter = "\t" if path.suffix == ".tsv" else chance.choice(",;")
        with path.open("w", newline="", encoding=chance.choice(["utf-8", "utf-8-sig"])) as file:
            csv.writer(file, delimiter=delimiter).writerows(grid)
    return path


@pytest.mark.parametrize(("first", "second", "spellings"), TIMES)
def test_segments_come_back_however_they_are_written(first, second, spellings, tmp_path):
    chance = random.Random(first + second)
    for name in "a.wav", "b.wav":
        record(tmp_path / name)
    for suffix in ".tsv", ".csv", ".jsonl", ".xlsx":
        spell = chance.choice(spellings)
        recording = chance.choice(["path", "file", "audio_filepath", "File Name"])
        transcript = chance.choice(["text", "Sentence", "transcription"])
        wanted, rows = [], []
        for text in chance.sample(TEXTS, 5):
            start, length = chance.randrange(900) / 8, chance.randrange(1, 80) / 8
            wanted.append((chance.choice(["a.wav", "b.wav"]), text, start, start + length))
            times = {first: start, second: length if "dur" in second else start + length}
            row = {recording: wanted[-1][0], transcript: text, "id": len(rows), "word_count": 2}
            rows.append(row | {name: spell(time) for name, time in times.items()})
        table = write_table(tmp_path / f"table{suffix}", rows, chance)
        assert listed(table) == wanted
        assert listed(table, method="recordings") == [(x, "", a, b) for x, _, a, b in wanted]


def test_a_spreadsheets_own_times_are_read(tmp_path):
    record(tmp_path / "a.wav")
    times = {"start": datetime.time(0, 1, 2, 500_000), "end": datetime.timedelta(seconds=64)}
    rows = [{"path": "a.wav", "text": "a"} | times]
    assert listed(write_table(tmp_path / "a.xlsx", rows, random)) == [("a.wav", "a", 62.5, 64)]


@pytest.mark.parametrize(
    ("lines", "wanted"),
    [
        (["path,text,duration", "a.wav,x,0.9", "b.wav,y,2"], [(0, None), (0, None)]),
        (["path,text,start", "a.wav,x,0.5", "a.wav,y,0"], [(0.5, None), (0, 0.5)]),
        (["path,text,start,end", "a.wav,x,,", "b.wav,y,0.5,-1"], [(0, None), (0.5, None)]),
        (["path,text,start,end", "a.wav,x,0.2,1.2", "b.wav,y,70,72"], [(0, None), (0, None)]),
        (["path,text,start,end", "a.wav,x,0.2,0.9", "b.wav,y,1,2"], [(0.2, 0.9), (1, 2)]),
    ],
    ids=["durations alone", "starts alone", "open ends", "cut already", "not cut"],
)
def test_times_that_are_missing_or_of_another_recording(lines, wanted, tmp_path):
    record(tmp_path / "a.wav", 1)
    record(tmp_path / "b.wav", 2)
    assert [row[2:] for row in listed(write_lines(tmp_path / "a.csv", lines))] == wanted


@pytest.mark.parametrize("method", ["corpus", "recordings"])
@pytest.mark.parametrize(
    ("header", "times", "message"),
    [
        ("start,end", "2,1", "line 2: its end, 1, is not after its start, 2"),
        ("start,end", "soon,1", "line 2: start is 'soon'; write a time"),
        ("start,end", "nan,1", "line 2: start is 'nan'"),
        ("start_frame,end_frame", "10,20", "start_frame is '10'"),
    ],
)
def test_times_that_cannot_be_read_are_refused(header, times, message, method, tmp_path):
    record(tmp_path / "a.wav")
    table = write_lines(tmp_path / "a.csv", [f"path,text,{header}", f"a.wav,x,{times}"])
    with pytest.raises(InputError, match=message):
        listed(table, method=method)


@pytest.mark.parametrize("header", [[], ["path,von,bis,text"]])
def test_times_under_unknown_names_are_asked_for(header, tmp_path):
    record(tmp_path / "a.wav")
    table = write_lines(tmp_path / "a.csv", [*header, "a.wav,0,0.5,x", "a.wav,0.5,1,y"])
    for method in "corpus", "recordings":
        with pytest.raises(InputError, match="several rows.*data.columns=1,4,2,3"):
            listed(table, None if header else [1, 4], method)
    for columns in [[1, 4, 2, 3], *([["path", "text", "von", "bis"]] if header else [])]:
        assert listed(table, columns) == [("a.wav", "x", 0, 0.5), ("a.wav", "y", 0.5, 1)]
        assert [x[2:] for x in listed(table, columns, "recordings")] == [(0, 0.5), (0.5, 1)]


@pytest.mark.parametrize("transcripts", ["a.txt", "a.wav.txt", "metadata.csv", "clips.tsv"])
@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("speakers.csv", ["id,gender,age", "1,f,30"]),
        ("speakers.csv", ["speaker,dialect", "ann,north"]),
        ("notes.tsv", ["recorded in May"]),
        ("info.jsonl", ['{"licence": "CC0"}']),
    ],
)
def test_a_folders_other_tables_are_passed_over(transcripts, name, lines, tmp_path, caplog):
    record(tmp_path / "a.wav")
    forms = {"metadata.csv": ["file_name,text", "a.wav,x"], "clips.tsv": ["a.wav\tx"]}
    write_lines(tmp_path / transcripts, forms.get(transcripts, ["x"]))
    write_lines(tmp_path / name, lines)
    with caplog.at_level("INFO", "seqloom"):
        assert listed(tmp_path) == [("a.wav", "x", 0, None)]
    assert f"lists no transcripts of recordings ({name})" in caplog.text


@pytest.mark.parametrize("transcripts", ["a.txt", "metadata.csv"])
@pytest.mark.parametrize("header", [[], ["file,speaker"], ["filename,duration"]])
def test_speakers_by_recording_are_not_transcripts(transcripts, header, tmp_path):
    record(tmp_path / "a.wav")
    write_lines(tmp_path / transcripts, ["x"] if "txt" in transcripts else ["path,text", "a.wav,x"])
    write_lines(tmp_path / "speakers.csv", [*header, "a.wav,ann"])
    assert listed(tmp_path) == [("a.wav", "x", 0, None)]


def test_a_faulty_table_of_clips_is_not_passed_over(tmp_path):
    record(tmp_path / "a.wav")
    write_lines(tmp_path / "one.csv", ["path,text", "a.wav,x"])
    write_lines(tmp_path / "two.csv", ["path,words,more", "b.wav,y,z"])
    with pytest.raises(InputError, match="two.csv.*data.columns"):
        listed(tmp_path)
    (tmp_path / "two.csv").write_bytes("path,text\nb.wav,ça".encode("cp1252"))
    with pytest.raises(InputError, match="two.csv.*data.encoding"):
        listed(tmp_path)
