"""Known sound, written as real programs write it, comes back whole and at its time."""

import io
import random
import shutil
import subprocess
import wave

import numpy as np
import pytest
import soundfile

from seqloom.formats.audio.samples import Clip, Fault, Reading
from seqloom.formats.kaldi.locations import InputFile

pytestmark = pytest.mark.quick

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")

RATE = 8000
NOTE = 0.5  # seconds
PITCHES = range(400, 2000, 200)

BY_FFMPEG = [
    "wav pcm_s24le",
    "wav adpcm_ms",
    "wav libmp3lame -q:a 2",
    "wav pcm_s16le -rf64 always",
    "w64 pcm_f32le",
    "aiff pcm_s16be",
    "au pcm_mulaw",
    "caf adpcm_ima_qt",
    "flac flac",
    "ogg libvorbis",
    "ogg libopus",
    "ogg flac",
    "mp3 libmp3lame -q:a 2",
    "mp3 libmp3lame -write_xing 0 -id3v2_version 0 -write_id3v1 1 -metadata title=a",
    "mp2 mp2",
    "adts aac",
    "mp4 aac -movflags frag_keyframe+empty_moov",
    "webm libopus",
    "asf wmav2",
]
BY_SOUNDFILE = ["WAV", "FLAC", "MP3", "OGG", "AIFF", "NIST"]


def melody(pitches, rate, channels=1):
    """The first note is plain and the others are not, so that a variable bit rate varies."""
    time = np.arange(round(NOTE * rate)) / rate
    notes = np.stack([0.4 * np.sin(2 * np.pi * pitch * time) for pitch in pitches])
    notes[:1] += np.random.default_rng(0).normal(0, 0.05, len(time))
    return np.stack([notes.ravel()] * channels, 1)


def by_soundfile(form, samples, rate):
    soundfile.write(file := io.BytesIO(), samples, rate, format=form)
    return file.getvalue()


def by_ffmpeg(way, samples, rate, file=None):
    """Without a file it writes to a pipe, and so cannot go back to the header."""
    form, codec, *options = way.split()
    command = ["ffmpeg", "-v", "error", "-y", "-i", "-", "-c:a", codec, *options, "-f", form]
    source = by_soundfile("WAV", samples, rate)
    done = subprocess.run([*command, file or "-"], input=source, capture_output=True, check=True)
    return file.read_bytes() if file else done.stdout


def heard(path, **stretch):
    """Return the pitch in the middle of each note, or 0 for silence, and the faults."""
    reading = Reading(Clip("", InputFile(path.name, path), **stretch))
    samples = np.concatenate([*reading.blocks(RATE)])
    middles = ((np.arange(round(reading.seconds / NOTE)) + 0.5) * NOTE * RATE).astype(int)
    spectra = (np.abs(np.fft.rfft(samples[x : x + RATE // 20], RATE // 20)) for x in middles)
    return [20 * int(x.argmax()) if x.max() > 1 else 0 for x in spectra], reading.faults


def assert_whole(path, pitches, chance):
    assert heard(path) == (pitches, Fault(0))
    first = chance.randrange(1, len(pitches) - 1)
    stretch = {"start": first * NOTE, "end": (first + 2) * NOTE}
    assert heard(path, **stretch)[0] == pitches[first : first + 2]


@needs_ffmpeg
@pytest.mark.parametrize("way", BY_FFMPEG)
@pytest.mark.slow
def test_what_ffmpeg_pipes_or_saves_is_whole_alone_and_joined(way, tmp_path):
    chance = random.Random(way)
    content, pitches = b"", []
    for number, file in enumerate(chance.sample([None, tmp_path / "saved"], 2)):
        own, rate = chance.sample(PITCHES, 4), chance.choice([24000, 48000])
        piece = by_ffmpeg(way, melody(own, rate, chance.choice([1, 2])), rate, file)
        content, pitches = content + piece, pitches + own
        if not file:
            (piped := tmp_path / f"piped{number}").write_bytes(piece)
            assert_whole(piped, own, chance)
    (joined := tmp_path / "joined").write_bytes(content)
    assert_whole(joined, pitches, chance)


@pytest.mark.parametrize("form", BY_SOUNDFILE)
def test_joined_files_are_whole_without_ffmpeg(form, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    chance = random.Random(form)
    pieces = [(chance.sample(PITCHES, 3), chance.choice([8000, 22050, 44100])) for _ in range(3)]
    content = b"".join(by_soundfile(form, melody(own, rate), rate) for own, rate in pieces)
    (path := tmp_path / "a").write_bytes(content)
    assert_whole(path, [pitch for own, _ in pieces for pitch in own], chance)


def test_an_mp3_without_a_length_is_whole_from_the_middle_of_a_stream(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    content = by_soundfile("MP3", melody(PITCHES, 44100), 44100)
    (path := tmp_path / "a.mp3").write_bytes(content[100:])
    assert_whole(path, list(PITCHES), random.Random(0))


def test_a_wav_header_that_counts_only_the_first_write_loses_nothing(tmp_path):
    samples = (melody(PITCHES, RATE) * 32768).astype("<i2").tobytes()
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(samples[:1024])
    (path := tmp_path / "a.wav").write_bytes(file.getvalue() + samples[1024:])
    assert heard(path) == (list(PITCHES), Fault(0))


@pytest.mark.parametrize("tag", [b"LIST\0\x20\0\0", b"ID3\x03\0\0\0\0\x40\0"])
def test_a_tag_after_a_wav_file_is_not_sound(tag, tmp_path):
    content = by_soundfile("WAV", melody(PITCHES, RATE), RATE)
    (path := tmp_path / "a.wav").write_bytes(content + tag + bytes(8192))
    assert heard(path) == (list(PITCHES), Fault(0))


@needs_ffmpeg
@pytest.mark.parametrize("way", ["mp3 libmp3lame", "mp4 aac -movflags faststart", "webm libopus"])
def test_a_file_that_is_cut_off_is_called_so(way, tmp_path):
    content = by_ffmpeg(way, melody(PITCHES, 48000), 48000, path := tmp_path / "a")
    path.write_bytes(content[: len(content) * 3 // 4])
    assert heard(path)[1] == Fault.CUT_OFF


@needs_ffmpeg
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_sound_that_starts_late_in_a_video_has_the_players_times(name, tmp_path):
    soundfile.write(sound := tmp_path / "a.wav", melody([400, 600, 800], 48000), 48000)
    video = ["-f", "lavfi", "-i", "color=s=32x32:d=4", "-itsoffset", "2", "-i", sound]
    options = ["-c:v", "mpeg4", "-c:a", "aac", path := tmp_path / name]
    subprocess.run(["ffmpeg", "-v", "error", *video, *options], check=True)
    assert heard(path) == ([0, 0, 0, 0, 400, 600, 800], Fault(0))
    assert heard(path, start=1.5)[0] == [0, 400, 600, 800]
    assert heard(path, start=2.5)[0] == [600, 800]


@needs_ffmpeg
def test_a_gap_in_a_track_is_silence(tmp_path):
    way = "webm libopus -af aselect='not(between(t,0.5,1.4))'"
    by_ffmpeg(way, melody([400, 600, 800, 1000], 48000), 48000, path := tmp_path / "a.webm")
    assert heard(path)[0] == [400, 0, 0, 1000]
    assert heard(path, start=1)[0] == [0, 1000]
