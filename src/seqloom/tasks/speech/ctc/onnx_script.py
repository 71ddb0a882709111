"""Transcribes with the ONNX model in this folder, as `seqloom transcribe --beam 1` does.

    python transcribe.py one.wav two.flac

It leaves out the language model, and hears each recording whole, so cut long ones first.
"""

import json
import sys
from pathlib import Path
from typing import Any

import kaldi_native_fbank
import numpy as np
import onnxruntime
import soundfile
import soxr
from numpy.lib.stride_tricks import sliding_window_view


class Recognizer:
    def __init__(self, folder: Path = Path(__file__).parent) -> None:
        self.model = onnxruntime.InferenceSession(folder / "model.onnx")
        self.rules = json.loads((folder / "transcribe.json").read_bytes())

    def transcribe(self, path: str) -> str:
        """Take the best symbol at each step, and drop the repeats and the blanks."""
        filterbanks = self.filterbanks(path)
        if not np.ptp(filterbanks):  # digital silence has no level to be measured from
            return ""
        best = self.run_model(filterbanks).argmax(1)
        blank = self.rules["blank"]
        symbols = best[(np.diff(best, prepend=blank) != 0) & (best != blank)]
        return " ".join("".join(self.rules["symbols"][symbol] for symbol in symbols).split())

    def log_posteriors(self, path: str) -> Any:
        """Return (steps, symbols)."""
        return self.run_model(self.filterbanks(path))

    def run_model(self, filterbanks: Any) -> Any:
        frames = self.levelled(filterbanks)
        stack = self.rules["stack"]
        filled = np.pad(frames, ((0, -len(frames) % stack), (0, 0)), "edge")
        steps = filled.reshape(1, -1, stack * self.rules["bins"]).astype(np.float32)
        return self.model.run(None, {"features": steps})[0][0]

    def filterbanks(self, path: str) -> Any:
        """Return (frames, bins), of samples on the scale of 16-bit integers."""
        with Path(path).open("rb") as file:
            channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
            if file.tell() + 4096 < 0.9 * Path(path).stat().st_size:  # more than tags is left
                raise ValueError(f"{path} has more sound than its header says; convert it to WAV")
        rate = self.rules["sample_rate"]
        samples = channels.mean(1) * 32768
        if own_rate != rate:
            samples = soxr.resample(samples, own_rate, rate)
        options = kaldi_native_fbank.FbankOptions()
        options.frame_opts.samp_freq = rate
        options.frame_opts.dither = 0
        options.mel_opts.num_bins = self.rules["bins"]
        bank = kaldi_native_fbank.OnlineFbank(options)
        shortfall = max(-(-rate // 40) - len(samples), 0)  # of a frame, which is 25 ms
        bank.accept_waveform(rate, np.pad(samples, (0, shortfall)).tolist())
        return np.array([*map(bank.get_frame, range(bank.num_frames_ready))], np.float64)

    def levelled(self, frames: Any) -> Any:
        """Measure the filterbanks from the recording's level, so that its gain does not matter."""
        rules = self.rules
        if rules["level"] == "peak":
            return frames - frames.mean(1).max()
        power = np.log(np.exp(frames).sum(1))
        windows = sliding_window_view(power, min(rules["sustained_frames"], len(power)))
        level = np.sort(windows)[:, windows.shape[1] // 2].max()
        return np.logaddexp(np.minimum(frames - level, rules["ceiling"]), rules["floor"])


if __name__ == "__main__":
    for text in map(Recognizer().transcribe, sys.argv[1:]):
        sys.stdout.buffer.write(f"{text}\n".encode())
