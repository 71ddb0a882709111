"""Whisper and wav2vec 2.0 as their makers published them."""

import numpy as np
import pytest
import soundfile

import seqloom

pytestmark = pytest.mark.hub

WHISPER, WAV2VEC = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"


@pytest.fixture
def clips(real):
    rows = (real / "accented/valid.tsv").read_text().splitlines()[1::20]
    return [real / "accented" / row.split("\t")[0] for row in rows]


@pytest.mark.parametrize("name", [WHISPER, WAV2VEC])
def test_as_it_is_it_writes_what_transformers_does(name, clips):
    import transformers

    options = {"generate_kwargs": {"language": "en", "num_beams": 1}} if name == WHISPER else {}
    theirs = transformers.pipeline("automatic-speech-recognition", name, **options)
    overrides = {"decode.beam": 1} | ({"data.language": "en"} if options else {})
    ours = seqloom.load(name, overrides=overrides).transcribe(clips)
    wanted = [theirs(soundfile.read(x, dtype="float32")[0])["text"].strip() for x in clips]
    assert ours == (wanted if options else [text.lower() for text in wanted])


@pytest.mark.parametrize("name", [WHISPER, WAV2VEC])
def test_silence_noise_and_a_ring_tone_give_no_words(name, real, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.05, 40 * 16_000)
    for file, sound in {"silence": 0 * noise, "hiss": noise / 100, "noise": noise}.items():
        soundfile.write(tmp_path / f"{file}.wav", sound, 16_000)
    files = [tmp_path, *real.parent.glob("inputs/speech/ring.flac")]
    assert set(seqloom.load(name).transcribe(files)) == {""}
