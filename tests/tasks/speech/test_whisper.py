"""Whisper: against transformers, its examples, its search, and its exports."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from corpora import RATE, tiny, tones, voiced, write_lines
from published_speech import STEPS, publish_whisper
from support import opened
from torch.testing import assert_close

import seqloom
from seqloom import InputError
from seqloom.api.configuring import NewRun, read_recipe
from seqloom.api.training import check
from seqloom.pretrained.adapters import add_lora
from seqloom.search.loops import cut_loop, periods_of
from seqloom.tasks.speech.recognition.front_ends import RawSamples, WhisperFilterbanks
from seqloom.tasks.speech.whisper import exchange
from seqloom.tasks.speech.whisper.search import WhisperListener
from seqloom.training.validation import ToBeat

WINDOW = 2 * STEPS
PLAIN = [
    "speed",
    "gain",
    "noise",
    "bursts",
    "reverberation",
    "bandwidth",
    "silence",
    "bands",
    "gaps",
]
LEARNING = {"train.steps": 200, "batch.size": 8, "augment.windows": 1, "augment.joined": 0}
LEARNING |= {"optimizer.lr": 0.01}
LEARNING |= {f"augment.{key}": 0 for key in PLAIN}


def frames_of(samples, front_end):
    blocks = np.array_split(np.float32(samples * 32768), 7)
    return np.concatenate([*front_end.frames(blocks)])


def training_set(data, changes=None):
    new = NewRun(read_recipe("whisper"), tiny("whisper", data, changes))
    builder = new.builder({})
    assets = new.assets(builder)
    return builder, assets, builder.read_splits(assets).train


def stock(folder):
    import transformers

    return transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()


@pytest.fixture(scope="module")
def fluent(data, tmp_path_factory):
    """A model that has learned the tones, with capitals, a stop, and letters of IPA."""
    folder = shutil.copytree(data, tmp_path_factory.mktemp("fluent") / "data")
    rows = [line.split("\t") for line in (data / "train.tsv").read_text().splitlines()]
    spelled = (f"{path}\t[click] {text.capitalize().replace('c', 'ʃ:')}." for path, text in rows)
    table = write_lines(folder / "spelled.tsv", spelled)
    changes = LEARNING | {"data.train": table, "data.valid": table, "data.language": "Wolof"}
    return seqloom.train("whisper", folder / "run", tiny("whisper", folder, changes))


@pytest.mark.quick
@pytest.mark.parametrize("bins", [80, 128])
def test_the_features_are_whispers(bins):
    import transformers

    samples = voiced(1.234, 16_000)
    theirs = transformers.WhisperFeatureExtractor(bins)(samples, sampling_rate=16_000)
    front_end = WhisperFilterbanks(bins)
    ours = front_end.prepared(frames_of(samples, front_end))
    assert len(ours) == 124
    np.testing.assert_allclose(ours, theirs.input_features[0].T[:124], atol=1e-4)
    assert [len(frames_of(np.ones(n), front_end)) for n in (0, 1, 2, 160, 161)] == [1, 1, 1, 1, 2]


@pytest.mark.parametrize("has_lora", [False, True])
def test_outputs_and_gradients_are_those_of_transformers(has_lora, data, tmp_path):
    """It is given only windows, since transformers takes nothing else."""
    start = publish_whisper(tmp_path / "start", decoder_layers=3, d_model=32)
    changes = {"train.init_from": start, "model.width": None, "augment.windows": 1}
    _, _, dataset = training_set(data, changes)
    dataset._spans = lambda _: np.full(len(dataset.items), WINDOW)
    batch = dataset.collate(dataset.plan().rows(0), 0)
    bundle, theirs = opened(start)[1], stock(start)
    if has_lora:
        add_lora(bundle.model, 2, seed=0)
    loss = bundle.task().loss(batch, {})[0]["loss"]
    sounds = torch.tensor(batch.sounds.frames).split(WINDOW)
    texts = torch.tensor(batch.inputs).split(batch.layout.lengths.tolist())
    logits = [
        theirs(x.T[None], decoder_input_ids=y[None]).logits[0]
        for x, y in zip(sounds, texts, strict=True)
    ]
    targets = torch.tensor(batch.targets)
    wanted = torch.nn.functional.cross_entropy(
        torch.cat(logits)[batch.scored], targets, reduction="sum"
    )
    assert_close(loss, wanted, rtol=1e-5, atol=1e-4)
    (loss / len(targets)).backward(), (wanted / len(targets)).backward()
    if has_lora:
        ours, layer = (
            bundle.model.decoder.layers[0].feed_forward.inner,
            theirs.model.decoder.layers[0].fc1,
        )
        assert_close(ours.lora_b.grad, layer.weight.grad @ ours.lora_a.T, rtol=1e-4, atol=1e-4)
        return
    for weight in bundle.model.parameters():
        weight.data = weight.grad if weight.requires_grad else 0 * weight
    (tmp_path / "gradients").mkdir()
    exchange.write(bundle, tmp_path / "gradients")
    for name, ours in stock(tmp_path / "gradients").named_parameters():
        if "encoder.embed_positions" not in name:
            assert_close(ours, theirs.get_parameter(name).grad, rtol=1e-4, atol=1e-4)


@pytest.mark.quick
def test_an_utterance_does_not_depend_on_its_batch(data):
    builder, assets, dataset = training_set(data)
    model, rows = builder.build(assets).model, dataset.plan().rows(0)
    alone = [model(dataset.collate(rows[[row]], 0))[0] for row in range(len(rows))]
    assert_close(model(dataset.collate(rows, 0))[0], torch.cat(alone))


@pytest.mark.quick
def test_it_learns_spelling_case_and_stops_in_a_language_that_it_lacks(fluent, data):
    model = seqloom.load(fluent)
    assert model.transcribe([data / "a.wav", data / "bc.wav"]) == ["A.", "Bʃ:."]
    assert fluent.valid["wer"] < 0.2 < fluent.start["wer"]
    assert model.evaluate(data / "train.tsv")["cer"] > 0.1  # it has c, where the model writes ʃ:
    (transcript,) = model.transcribe_with_times([data / "bc.wav"])
    (word,) = transcript.words
    assert word.word == "Bʃ:." and 0 <= word.start < word.end <= 0.14 and 0.5 < word.confidence <= 1
    with pytest.raises(InputError, match="align needs a CTC model"):
        model.align(data / "train.tsv")


@pytest.mark.quick
@pytest.mark.parametrize("given", ["de", "German", "de-AT", "deu", None])
def test_training_and_search_have_one_prefix_which_is_stored(given, data, train, monkeypatch):
    monkeypatch.setattr(WhisperListener, "detect_language", lambda *_: "de")
    changes = {"data.language": given, "augment.windows": 0, "augment.joined": 0, "train.steps": 1}
    _, assets, dataset = training_set(data, changes)
    markers = "startoftranscript", "de", "transcribe", "notimestamps"
    prefix = [assets.tokenizer.markers[f"<|{x}|>"] for x in markers]
    assert dataset.collate(dataset.plan().rows(0), 0).inputs[:4].tolist() == prefix

    run = train("whisper", changes)
    model, bundle = opened(run.path / "model")
    assert bundle.settings.data.language == (given or "de")
    read = []
    bundle.model.embedding.register_forward_pre_hook(lambda _, x: read.append(int(x[0][0])))
    model.transcribe([data / "abc.wav"])
    assert read[:4] == prefix


@pytest.mark.quick
def test_a_model_of_english_has_no_language_in_its_prefix(data, tmp_path):
    start = publish_whisper(tmp_path / "english", is_multilingual=False)
    _, assets, dataset = training_set(
        data, {"train.init_from": start, "augment.windows": 0, "augment.joined": 0}
    )
    tokenizer = assets.tokenizer
    first = dataset.collate(dataset.plan().rows(0), 0).inputs[:2]
    assert first.tolist() == [tokenizer.start, tokenizer.no_times]
    assert len(seqloom.load(start).transcribe([data / "a.wav"])) == 1


@pytest.mark.quick
def test_windows_have_times_as_whisper_writes_them(data):
    _, assets, dataset = training_set(data, {"augment.windows": 1})
    tokenizer = assets.tokenizer
    seen = set()
    for epoch in range(30):
        for place in np.flatnonzero(dataset._spans(epoch) == WINDOW):
            frames, inputs, targets = dataset._example(place, epoch)
            assert len(frames) == WINDOW and len(targets) == len(inputs) <= 48
            text = inputs[inputs.index(tokenizer.transcribe) + 1 :]
            times = [x for x in text if x > tokenizer.no_times]
            assert times == sorted(times) and max(times, default=0) <= tokenizer.time(STEPS)
            assert (text[0] == tokenizer.no_times) == (not times) and targets[-1] == tokenizer.end
            seen |= {min(len(times), 3), "prompt" if inputs[0] == tokenizer.previous else "none"}
    assert seen == {0, 2, 3, "prompt", "none"}


@pytest.mark.quick
def test_what_does_not_fit_is_left_out_and_counted(data, tmp_path, caplog):
    folder = shutil.copytree(data, tmp_path / "data")
    soundfile.write(folder / "long.wav", tones("abc" * 11), RATE)
    rows = ["long.wav\tabc", "a.wav\t" + "x" * 9, "b.wav\tb"]
    table = write_lines(folder / "t.tsv", [*(data / "train.tsv").read_text().splitlines(), *rows])
    described = check("whisper", tiny("whisper", folder, {"data.train": table}))["train"]
    assert (described["too_long"], described["too_short"], described["examples"]) == (1, 1, 27)
    assert "longer than data.max_seconds=2 (long)" in caplog.text
    with pytest.raises(InputError, match="data.max_seconds must be at most 2"):
        check("whisper", tiny("whisper", folder, {"data.max_seconds": 3}))


def test_a_model_with_only_the_parts_of_its_tokenizer_opens(data, tmp_path):
    start = shutil.copytree(data / "whisper", tmp_path / "start")
    described = json.loads((start / "tokenizer.json").read_text("utf-8"))
    added = {x["content"]: x["id"] for x in described["added_tokens"]}
    for name, content in {"vocab": described["model"]["vocab"], "added_tokens": added}.items():
        (start / f"{name}.json").write_text(json.dumps(content))
    (start / "tokenizer.json").unlink()
    write_lines(start / "merges.txt", ["#version: 0.2"])
    assert opened(start)[1].assets.tokenizer.markers == added


@pytest.mark.quick
def test_text_that_spells_a_marker_stays_text(data):
    tokenizer = opened(data / "whisper")[1].assets.tokenizer
    (ids,) = tokenizer.encode(["<|endoftext|><|0.00|> ŋ猫"])
    assert max(ids) < tokenizer.end and tokenizer.text.decode(ids) == " <|endoftext|><|0.00|> ŋ猫"


@pytest.mark.quick
@pytest.mark.parametrize("front_end", [WhisperFilterbanks(80), RawSamples()], ids=str)
def test_silence_noise_and_tones_are_wordless_and_speech_is_not(front_end):
    time = np.arange(96_000) / 16_000
    noise = np.random.default_rng(0).normal(0, 0.05, len(time))
    ring = (np.sin(2 * np.pi * 440 * time) + np.sin(2 * np.pi * 480 * time)) / 5 * (time % 3 < 1)
    for sound in 0 * time, noise, noise.cumsum() / 100, noise * (time < 2), ring, ring + noise / 50:
        assert front_end.is_wordless(frames_of(sound, front_end))
    for sound in voiced(6, 16_000), voiced(6, 16_000) * (time < 1) + noise / 10, noise[:8000]:
        assert not front_end.is_wordless(frames_of(sound, front_end))


@pytest.mark.quick
def test_a_long_recording_has_words_only_where_it_has_speech(data, tmp_path, cli):
    sound = np.concatenate([np.zeros(6 * RATE), voiced(5, RATE), np.zeros(6 * RATE)])
    soundfile.write(tmp_path / "long.wav", sound, RATE)
    said = json.loads(
        cli("transcribe", data / "whisper", tmp_path / "long.wav", "--format", "json").out
    )
    times = [time for word in said["words"] for time in (word["start"], word["end"])]
    assert times and times == sorted(times) and times[0] >= 4 and times[-1] <= 13


@pytest.mark.quick
def test_loops_are_found_and_cut_to_one_turn():
    sentence = [*range(10, 19)]
    assert cut_loop([1, 2, *[7] * 24]) == [1, 2, 7]
    assert cut_loop([1, *sentence * 4, 10]) == [1, *sentence]
    assert cut_loop(sentence * 3) == sentence * 3
    assert periods_of(np.array([[3, 4] * 8, [0, 4, *[3, 4] * 7]])).tolist() == [2, 0]


@pytest.mark.parametrize("beam", [1, 5])
def test_a_model_that_loops_is_stopped(beam, data, tmp_path):
    model, bundle = opened(data / "whisper", {"decode.beam": beam})
    ((letter,),) = bundle.assets.tokenizer.text.encode(["x"])
    bundle.model.output.bias = torch.nn.Parameter(
        torch.eye(len(bundle.model.output.weight))[letter] * 50
    )
    soundfile.write(tmp_path / "a.wav", voiced(1.5, RATE), RATE)
    assert model.transcribe([tmp_path / "a.wav"]) == ["x"]


@pytest.mark.quick
def test_only_a_tuned_model_hears_an_utterance_without_padding(fluent, data, tmp_path):
    soundfile.write(tmp_path / "long.wav", voiced(2.5), RATE)

    def steps_heard(source, file):
        model, bundle = opened(source)
        heard = set()
        bundle.model.front.register_forward_pre_hook(lambda _, x: heard.update(x[0].layout.lengths))
        model.transcribe([file])
        return heard

    assert steps_heard(fluent, data / "abc.wav") == {11}
    assert steps_heard(fluent, tmp_path / "long.wav") == {STEPS}
    assert steps_heard(data / "whisper", data / "abc.wav") == {STEPS}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("wer", "words", "loss", "kept"),
    [
        (0.04, 400, 9, "trained"),
        (0.07, 400, 0.5, "trained"),
        (0.07, 400, 2, "start"),
        (0.07, 4000, 0.5, "start"),
        (0.2, 400, 0.5, "start"),
    ],
)
def test_the_loss_decides_between_error_rates_within_chance(wer, words, loss, kept, data):
    start = ToBeat({"wer": 0.05, "words": words, "loss": 1}, "wer", higher_is_better=False)
    task = opened(data / "whisper")[1].task()
    assert start.judge({"wer": wer, "words": words, "loss": loss}, task)["kept"] == kept


def test_the_exports_give_its_answers(fluent, data, tmp_path, cli):
    import ctranslate2
    import transformers

    for runtime in "transformers", "ctranslate2":
        cli("export", fluent.path, "--to", runtime, "--out", tmp_path / runtime)
    sounds = [np.pad(tones(text, 16_000), (0, 320)) for text in ("a", "bc", "abc")]
    files = [tmp_path / f"{number}.wav" for number in range(3)]
    for file, sound in zip(files, sounds, strict=True):
        soundfile.write(file, sound, 16_000, "FLOAT")
    ours = seqloom.load(tmp_path / "transformers", overrides={"decode.beam": 1}).transcribe(files)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "transformers")
    features = processor(sounds, sampling_rate=16_000, return_tensors="pt").input_features
    ids = stock(tmp_path / "transformers").generate(features, num_beams=1)
    theirs = processor.batch_decode(ids, skip_special_tokens=True)

    assets = opened(fluent)[1].assets
    prefix = [*assets.tokenizer.prefix(assets.generation.language), assets.tokenizer.no_times]
    found = ctranslate2.models.Whisper(str(tmp_path / "ctranslate2")).generate(
        ctranslate2.StorageView.from_array(features.contiguous().numpy()),
        [prefix] * 3,
        beam_size=1,
        max_length=40,
    )
    theirs += [assets.tokenizer.text.decode(x.sequences_ids[0]) for x in found]
    # We write no more than a token a step.
    assert all(ours) and all(map(str.startswith, map(str.strip, theirs), 2 * ours))
    assert (tmp_path / "ctranslate2/tokenizer.json").is_file()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"activation_function": "relu"}, "only 'gelu' is supported"),
        ("config.json", {"encoder_attention_heads": 2}, "encoder_attention_heads is 2"),
        ("config.json", {"d_model": "wide"}, "model.width=wide"),
        ("config.json", {"num_mel_bins": 9}, "not of the shape"),
        ("config.json", {"vocab_size": 20}, "does not fit the model"),
        ("generation_config.json", {"alignment_heads": [1]}, "alignment_heads"),
        ("tokenizer.json", {"added_tokens": []}, "not a tokenizer of Whisper"),
    ],
)
def test_a_faulty_start_is_refused(file, changes, message, data, tmp_path):
    path = shutil.copytree(data / "whisper", tmp_path / "start") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        seqloom.load(path.parent)


@pytest.mark.quick
def test_what_it_cannot_do_is_refused(data, train):
    with pytest.raises(InputError, match="whisper needs a start"):
        train("whisper", {"train.init_from": ""})
    with pytest.raises(InputError, match="is a whisper model, but the recipe is for ctc"):
        train("ctc", {"train.init_from": data / "whisper"})
    with pytest.raises(InputError, match="data.language=wo: Whisper lacks it"):
        seqloom.load(data / "whisper", overrides={"data.language": "wo"}).transcribe(
            [data / "a.wav"]
        )
