"""Every published architecture, against stock transformers."""

import json
import sys

import numpy as np
import pytest
import torch
from corpora import sentences
from published import ARCHITECTURES, HEADS, publish, stock, tuning
from safetensors.torch import load_file, save_file
from support import opened
from torch.nn import functional as F
from torch.testing import assert_close

import seqloom
from seqloom import InputError
from seqloom.kernels.cpu.products import Arithmetic
from seqloom.pretrained import published as fetching
from seqloom.pretrained.adapters import LoRA, add_lora, merged
from seqloom.runs.weights import weights_of
from seqloom.tasks.encoder.exchange.to_transformers import hub_names
from seqloom.tasks.encoder.model import SequenceBatch, marked

TEXTS = sentences(5, 3)
PAIRS = list(zip(TEXTS, sentences(5, 4, longest=3), strict=True))
CLOSE = {"rtol": 1e-4, "atol": 1e-4}

every_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def our_output(bundle, task, pairs):
    tokenizer, model = bundle.assets.tokenizer, bundle.model
    batch = SequenceBatch.of([marked(x, tokenizer) for x in tokenizer.encode_groups(pairs)])
    if task == "classify":
        return model.head.logits(model.output_at(batch, batch.layout.offsets[:-1]))
    return model(batch) if task == "embed" else model.head.logits(model(batch))


def their_output(model, tokenizer, task, pairs):
    inputs = tokenizer(*map(list, zip(*pairs, strict=True)), padding=True, return_tensors="pt")
    output = model(**inputs)[0]
    return output if task == "classify" else output[inputs["attention_mask"].bool()]


@every_architecture
@pytest.mark.parametrize("task", HEADS)
@pytest.mark.parametrize("tune", ["all", "lora"])
def test_outputs_and_gradients_are_those_of_transformers(architecture, task, tune, published):
    _, bundle = opened(published(architecture, task))
    theirs, tokenizer = stock(published(architecture, task), task)
    ours, named = bundle.model, dict(theirs.named_parameters())

    def counterparts(name):
        return [named.get(x, named.get(x.partition(".")[2])) for x in hub_names(ours, name)]

    if tune == "lora":
        for part in ours.parts:
            add_lora(ours.get_submodule(part), rank=3, seed=0)
        adapters = {name: x for name, x in ours.named_modules() if isinstance(x, LoRA)}
        for name, layer in adapters.items():
            layer.lora_b.data.normal_(std=0.1)
            parts = counterparts(f"{name}.weight")
            changes = (layer.lora_b @ layer.lora_a).detach().chunk(len(parts))
            for weight, change in zip(parts, changes, strict=True):
                weight.data += change

    with Arithmetic(fixed=[x for x in ours.parameters() if not x.requires_grad]).in_use():
        found = our_output(bundle, task, PAIRS)
        direction = torch.randn_like(found)
        found.backward(direction)
    wanted = their_output(theirs, tokenizer, task, PAIRS)
    wanted.backward(direction)
    assert_close(found, wanted, **CLOSE)

    def their_gradient(name):
        return torch.cat([x.grad for x in counterparts(name)])

    is_head = {name: name.startswith(("masked_lm", "next_sentence")) for name in weights_of(ours)}
    for name, weight in ours.named_parameters():
        if weight.requires_grad and "lora" not in name and not is_head[name]:
            assert_close(weight.grad, their_gradient(name), **CLOSE)
    if tune == "lora":
        assert len(adapters) >= 8
        plain = merged(weights_of(ours))
        for name, layer in adapters.items():
            whole = their_gradient(f"{name}.weight")
            assert layer.weight.grad is None
            assert_close(layer.lora_a.grad, layer.lora_b.T @ whole, **CLOSE)
            assert_close(layer.lora_b.grad, whole @ layer.lora_a.T, **CLOSE)
            assert_close(plain[f"{name}.weight"], torch.cat(counterparts(f"{name}.weight")))


@every_architecture
@torch.no_grad()
def test_a_published_model_answers_as_it_is(architecture, published):
    model, tokenizer = stock(folder := published(architecture, "classify"), "classify")
    for texts in PAIRS, [(x,) for x in TEXTS]:
        wanted = their_output(model, tokenizer, "classify", texts).softmax(1)
        found = seqloom.load(folder).classify_with_probabilities(["\t".join(x) for x in texts])
        assert [x["probabilities"]["long"] for x in found] == pytest.approx(wanted[:, 1], abs=1e-5)

    model, tokenizer = stock(folder := published(architecture, "embed"), "embed")
    means = [model(**tokenizer(x, return_tensors="pt"))[0][0].mean(0) for x in TEXTS]
    assert_close(torch.tensor(seqloom.load(folder).embed(TEXTS)), F.normalize(torch.stack(means)))


@every_architecture
@pytest.mark.parametrize("task", HEADS)
def test_an_export_gives_our_answers_in_its_runtime(
    architecture, task, published, data, tmp_path, cli
):
    from sentence_transformers import SentenceTransformer
    from transformers import pipeline

    changes = {"train.tune": "lora", "train.steps": 4}
    run = seqloom.train(
        task, tmp_path / "run", tuning(task, data, published(architecture), changes)
    )
    cli("export", run.path, "--to", "transformers", "--out", out := tmp_path / "out")
    model = seqloom.load(run)
    if task == "embed":
        theirs = SentenceTransformer(str(out), device="cpu").encode(TEXTS)
        np.testing.assert_allclose(theirs, model.embed(TEXTS), atol=1e-5)
    elif task == "classify":
        theirs = pipeline("text-classification", str(out), device="cpu")(TEXTS)
        for ours, answer in zip(model.classify_with_probabilities(TEXTS), theirs, strict=True):
            assert ours["probabilities"][ours["label"]] == pytest.approx(answer["score"], abs=1e-5)
            assert ours["label"] == answer["label"]
    else:
        tagger, tokenizer = stock(out, task)
        inputs = tokenizer(TEXTS[0], return_tensors="pt")
        words = [inputs.word_ids().index(x) for x in range(len(TEXTS[0].split()))]
        theirs = tagger(**inputs).logits[0, words].softmax(1).amax(1).tolist()
        (ours,) = model.tag_with_probabilities(TEXTS[:1])
        assert ours["probabilities"] == pytest.approx(theirs, abs=1e-5)
    assert f"base_model: '{published(architecture).name}'" in (out / "README.md").read_text()
    again, wanted = (getattr(x, task)(TEXTS) for x in (seqloom.load(out), model))
    assert again == (pytest.approx(wanted, abs=1e-5) if task == "embed" else wanted)


@pytest.mark.parametrize(
    ("architecture", "task"), list(zip(ARCHITECTURES, 2 * list(HEADS), strict=True))
)
@pytest.mark.slow
def test_onnx_runtime_gives_our_outputs(architecture, task, published, tmp_path, cli):
    import onnxruntime
    from transformers import AutoTokenizer

    cli("export", published(architecture, task), "--to", "onnx", "--out", out := tmp_path / "out")
    session = onnxruntime.InferenceSession(out / "model.onnx")
    for pairs in PAIRS, PAIRS[:1]:
        texts = map(list, zip(*pairs, strict=True))
        inputs = AutoTokenizer.from_pretrained(out)(*texts, padding=True, return_tensors="np")
        (theirs,) = session.run(None, dict(inputs))
        theirs = theirs if task == "classify" else theirs[inputs["attention_mask"] > 0]
        if task == "tag":  # it reads each word as one after a space
            pairs = [(f" {first}", f" {second}") for first, second in pairs]
        ours = our_output(opened(published(architecture, task))[1], task, pairs)
        assert_close(torch.tensor(theirs), ours.detach(), **CLOSE)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_a_lower_precision_gives_nearly_the_same_vectors(architecture, precision, published):
    exact, lower = (
        seqloom.load(published(architecture), overrides=x).embed(TEXTS)
        for x in ({}, {"decode.precision": precision})
    )
    assert (exact * lower).sum(1).min() > 0.99
    assert abs(exact - lower).max() > 1e-5


def test_weights_in_shards_and_in_sixteen_bits_are_read(tmp_path):
    folder = publish(tmp_path, "roberta")
    wanted = seqloom.load(folder).embed(TEXTS)
    stored = [*load_file(folder / "model.safetensors").items()]
    for number in 1, 2:
        half = {name: x.half() for name, x in stored[number - 1 :: 2]}
        save_file(half, folder / f"model-0000{number}-of-00002.safetensors")
    del stored
    (folder / "model.safetensors").unlink()
    np.testing.assert_allclose(seqloom.load(folder).embed(TEXTS), wanted, atol=0.01)


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    """Serve a model's configuration, with changes, and note every file that is asked for."""

    def serve(**changes):
        config = json.loads((published("roberta") / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return asked

    asked = []
    monkeypatch.setattr(fetching, "download", lambda _, files: asked.extend(files) or tmp_path)
    return serve


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "deberta-v2"}, "'deberta-v2', which is not supported; choose .* roberta"),
        ({"model_type": ["bert"]}, "is not supported"),
        (
            {"hidden_size": 2**16, "num_hidden_layers": 900},
            r"needs [\d,.]+ GiB.* under [\d,]+ million",
        ),
        ({"quantization_config": {"bits": 4}}, "is quantised"),
        ({"is_decoder": True}, "is_decoder is True"),
        ({"num_attention_heads": "many"}, "heads"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_fetched(changes, message, hub):
    asked = hub(**changes)
    with pytest.raises(InputError, match=message):
        seqloom.load("someone/model")
    assert asked == ["config.json"]


def test_only_bert_does_without_transformers(hub, published, monkeypatch):
    asked, bert = hub(), published("bert", "classify")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r'pip install ".\[pretrained\]"'):
        seqloom.load("someone/model")
    assert asked == ["config.json"]
    assert len(seqloom.load(bert).classify(TEXTS)) == len(TEXTS)


def test_no_code_of_a_model_is_run(tmp_path):
    folder = publish(tmp_path / "model", "roberta")
    wanted = seqloom.load(folder).embed(TEXTS)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoModel": "own.A", "AutoConfig": "own.B", "AutoTokenizer": ["own.C", "own.C"]}
    for name in "config.json", "tokenizer_config.json":
        config = json.loads((folder / name).read_text()) | {"auto_map": classes}
        (folder / name).write_text(json.dumps(config | {"attn_implementation": "no_such_kernel"}))
    assert_close(seqloom.load(folder).embed(TEXTS), wanted)
    assert not (tmp_path / "ran").exists()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled weights are never opened"):
        seqloom.load(folder)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ],
)
def test_a_real_classifier_answers_as_in_transformers(name):
    from transformers import pipeline

    texts = ["A warm, funny and wise film.", "Dull (and far too long)!"]
    options = {"function_to_apply": "none"} if "cross" in name else {}
    wanted = [x["score"] for x in pipeline("text-classification", name, **options)(texts)]
    found = seqloom.load(name).classify_with_probabilities(texts)
    scores = [x["value"] if options else x["probabilities"][x["label"]] for x in found]
    assert scores == pytest.approx(wanted, abs=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-mpnet-base-v2", "FacebookAI/roberta-base"]
)
def test_real_vectors_are_those_of_sentence_transformers(name):
    from sentence_transformers import SentenceTransformer

    texts = ["Zoë's café, naïvely.", "many words " * 300]
    wanted = SentenceTransformer(name, device="cpu").encode(texts, normalize_embeddings=True)
    np.testing.assert_allclose(seqloom.load(name).embed(texts), wanted, atol=1e-4)
