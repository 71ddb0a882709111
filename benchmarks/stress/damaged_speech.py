"""A CTC model's word error rate on damaged copies of some recordings, and on one long one."""

import argparse
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from numpy.random import Generator
from numpy.typing import NDArray

import seqloom
from seqloom.formats.audio.corpora import ClipFinder
from seqloom.formats.audio.samples import Reading
from seqloom.formats.kaldi.locations import Locator

RATE = 16_000
Samples = NDArray[np.floating]


def clicked(x: Samples, random: Generator) -> Samples:
    """Five milliseconds of noise at full scale, somewhere."""
    length = RATE // 200
    start = random.integers(len(x) - length)
    return np.concatenate([x[:start], random.uniform(-1, 1, length), x[start + length :]])


def filtered(x: Samples, gain: Callable[[Samples], Samples]) -> Samples:
    return np.fft.irfft(np.fft.rfft(x) * gain(np.fft.rfftfreq(len(x), 1 / RATE)), len(x))


def with_noise(x: Samples, noise: Samples, decibels: float) -> Samples:
    return x + noise * x.std() / noise.std() / 10 ** (decibels / 20)


def pink(length: int, random: Generator) -> Samples:
    return filtered(random.standard_normal(length), lambda hertz: (hertz + 20) ** -0.5)


def in_a_room(x: Samples, random: Generator) -> Samples:
    """The echoes are as loud as the direct sound, and fall by 60 dB in 0.4 s."""
    response = random.standard_normal(RATE * 2 // 5) * np.geomspace(1, 1e-3, RATE * 2 // 5)
    response[0] = np.linalg.norm(response[1:])
    length = len(x) + len(response)
    spectrum = np.fft.rfft(x, length) * np.fft.rfft(response / response[0], length)
    return np.fft.irfft(spectrum, length)


DAMAGES: dict[str, Callable[[Samples, Generator], Samples]] = {
    "As it is": lambda x, _: x,
    "A loud 5 ms click": clicked,
    "White noise at 20 dB": lambda x, r: with_noise(x, r.standard_normal(len(x)), 20),
    "Nothing above 4 kHz": lambda x, _: filtered(x, lambda hertz: 1.0 * (hertz < 4000)),
    "Pink noise at 10 dB": lambda x, r: with_noise(x, pink(len(x), r), 10),
    "A room that rings for 0.4 s": in_a_room,
}


def write_corpus(folder: Path, recordings: list[Samples], texts: list[str]) -> Path:
    folder.mkdir()
    for number, (samples, text) in enumerate(zip(recordings, texts, strict=True)):
        soundfile.write(folder / f"{number}.wav", samples.clip(-1, 1), RATE)
        (folder / f"{number}.txt").write_text(text, encoding="utf-8")
    return folder


def share_inside(words: list, recordings: list[Samples], texts: list[str]) -> float:
    """The share of the joined file's words that lie wholly within their own utterance."""
    edges = np.cumsum([0, *map(len, recordings)]) / RATE
    owners = np.repeat(np.arange(len(texts)), [len(text.split()) for text in texts])
    pairs = zip(words, owners, strict=True)
    return float(
        np.mean([edges[x] <= word.start and word.end <= edges[x + 1] for word, x in pairs])
    )


def time_an_hour(model: str, settings: list[str], joined: Samples, path: Path) -> str:
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        while missing := 3600 * RATE - file.frames:
            file.write(joined[:missing])
    begun = time.perf_counter()
    command = [sys.executable, "-m", "seqloom", "transcribe", model, path, "--format=srt"]
    subprocess.run([*command, *settings], check=True, stdout=subprocess.DEVNULL)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    return f"{time.perf_counter() - begun:.0f} s and {peak:,.0f} MiB"


def main(name: str, data: str, settings: list[str], with_hour: bool, folder: Path) -> None:
    model = seqloom.load(name, overrides=dict(item.split("=", 1) for item in settings))
    with Locator(allow_commands=False, encoding="utf-8") as locator:
        clips = ClipFinder(locator).corpus(data)
        recordings = [np.concatenate([*Reading(clip).blocks(RATE)]) / 32768 for clip in clips]
    texts = [clip.text for clip in clips]

    print("| The recordings | Word error rate |\n| --- | ---: |")
    for label, damage in DAMAGES.items():
        random = np.random.default_rng(0)
        corpus = write_corpus(folder / label, [damage(x, random) for x in recordings], texts)
        print(f"| {label} | {model.evaluate(corpus)['wer']:.1%} |", flush=True)
    joined = np.concatenate(recordings)
    corpus = write_corpus(folder / "joined", [joined], [" ".join(texts)])
    print(f"| Joined into one file | {model.evaluate(corpus)['wer']:.1%} |\n")
    inside = share_inside(model.align(corpus)[0].words, recordings, texts)
    print(f"Of the words that `align` places in it, {inside:.1%} lie inside their own utterance.")
    if with_hour:
        print(f"An hour of it takes {time_an_hour(name, settings, joined, folder / 'hour.wav')}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", help="recordings with transcripts, such as an4/test.tsv")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--hour", action="store_true", help="also time an hour of audio")
    given = parser.parse_args()
    with TemporaryDirectory() as temporary:
        main(given.model, given.data, given.settings, given.hour, Path(temporary))
