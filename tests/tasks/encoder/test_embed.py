"""Vectors for texts, from any model with BERT's encoder."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from corpora import sentences
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import seqloom
from seqloom import InputError

pytestmark = pytest.mark.quick

LINES = ["The red fox", "", "a dog sleeps near the <unk> tree"]
REFERENCES = {
    "mean": lambda x: x.mean(0),
    "cls": lambda x: x[0],
    "max": lambda x: x.amax(0),
    "lasttoken": lambda x: x[-1],
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: F.normalize(torch.arange(1.0, len(x) + 1), p=1, dim=0) @ x,
}


@pytest.fixture
def hub(trained, cli, tmp_path):
    """An encoder without its heads, as sentence-transformers stores one."""
    folder = tmp_path / "hub"
    cli("export", trained("bert").path, "--to", "transformers", "--out", folder)
    stored = load_file(folder / "model.safetensors")
    encoder = {name[5:]: x for name, x in stored.items() if name.startswith("bert.")}
    save_file(encoder, folder / "model.safetensors", {"format": "pt"})
    return folder


def configure(folder, pooling, more=(), **options):
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | dict(more)
    modules = [{"path": x, "type": f"sentence_transformers.models.{y}"} for x, y in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "sentence_bert_config.json").write_text(json.dumps(options))


@torch.no_grad()
def reference(folder, modes, longest=None, prompt="", skipped=0, dimensions=None):
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    vectors = []
    for line in LINES:
        inputs = tokenizer(prompt + line, return_tensors="pt", truncation=True, max_length=longest)
        output = model(**inputs).last_hidden_state[0]
        joined = torch.cat([REFERENCES[mode](output[skipped:]) for mode in modes])
        vectors.append(F.normalize(joined[:dimensions], dim=0))
    return torch.stack(vectors).numpy()


def test_without_a_configuration_it_is_the_mean_and_missing_heads_do_not_matter(hub, caplog):
    model = seqloom.load(hub)
    np.testing.assert_allclose(model.embed(LINES), reference(hub, ["mean"]), atol=1e-5)
    assert "heads" not in caplog.text


def test_a_model_without_the_head_guesses_nothing_and_its_export_has_none(hub, data, tmp_path, cli):
    cli("export", hub, "--to", "transformers", "--out", tmp_path / "again")
    for folder in hub, tmp_path / "again":
        for command in ["fill-mask"], ["evaluate", "--data", data / "valid.txt"]:
            result = cli(*command, folder, stdin="a [MASK]\n", status=2)
            assert (result.out, "has no head for masked words" in result.err) == ("", True)


def test_a_model_with_only_the_head_for_masks_fills_them(trained, tmp_path, cli):
    cli("export", trained("bert").path, "--to", "transformers", "--out", tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    stored["cls.predictions.decoder.bias"] = stored.pop("cls.predictions.bias")
    kept = {name: x for name, x in stored.items() if "pooler" not in name and "seq_" not in name}
    save_file(kept, tmp_path / "model.safetensors")
    theirs, ours = (cli("fill-mask", x, stdin="a [MASK]") for x in (tmp_path, trained("bert").path))
    assert (theirs.out, theirs.err) == (ours.out, "")


def test_the_limit_may_be_that_of_the_tokenizer(hub):
    configure(hub, {"pooling_mode": "mean"})
    path = hub / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_max_length": 6}))
    wanted = reference(hub, ["mean"], 6)
    np.testing.assert_allclose(seqloom.load(hub).embed(LINES), wanted, atol=1e-5)


def test_a_tokenizer_that_cuts_words_its_own_way_is_refused(hub):
    (hub / "tokenizer.json").unlink()
    (hub / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(InputError, match="cuts its text with BertJapaneseTokenizer"):
        seqloom.load(hub)


@pytest.mark.parametrize(
    ("pooling", "modes"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, ["cls"]),
        ({"pooling_mode": list(REFERENCES)}, list(REFERENCES)),
    ],
)
def test_it_pools_and_cuts_as_sentence_transformers_is_configured(pooling, modes, hub):
    configure(hub, pooling, max_seq_length=6)
    np.testing.assert_allclose(seqloom.load(hub).embed(LINES), reference(hub, modes, 6), atol=1e-5)


@pytest.mark.parametrize("pools_prompt", [True, False])
@pytest.mark.parametrize("default", [None, "query"])
def test_the_default_prompt_applies_and_an_export_keeps_it_all(pools_prompt, default, hub, cli):
    modes = ["cls", "mean"]
    configure(hub, {"pooling_mode": modes, "include_prompt": pools_prompt})
    path = hub / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_max_length": 8}))
    config = {"prompts": {"query": "a a "}, "default_prompt_name": default, "truncate_dim": 24}
    (hub / "config_sentence_transformers.json").write_text(json.dumps(config))
    skipped = 3 if default and not pools_prompt else 0
    wanted = reference(hub, modes, 8, "a a " if default else "", skipped, 24)
    cli("export", hub, "--to", "transformers", "--out", hub.with_name("again"))
    for folder in hub, hub.with_name("again"):
        np.testing.assert_allclose(seqloom.load(folder).embed(LINES), wanted, atol=1e-5)


def test_offline_a_cached_model_pools_as_it_should_or_is_refused(hub, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    entry, commit = tmp_path / "models--someone--model", "a" * 40
    for name in "refs", "snapshots", f".no_exist/{commit}":
        (entry / name).mkdir(parents=True)
    (entry / "refs/main").write_text(commit)
    folder = hub.rename(entry / "snapshots" / commit)  # as transformers alone leaves it

    def check(unknown_file, modes):
        with pytest.raises(InputError, match=f"cached copy of someone/model lacks {unknown_file}"):
            seqloom.load("someone/model").embed(LINES)
        (entry / ".no_exist" / commit / unknown_file).touch()
        found = seqloom.load("someone/model").embed(LINES)
        np.testing.assert_allclose(found, reference(folder, modes), atol=1e-5)

    check("modules.json", ["mean"])
    configure(folder, {"pooling_mode": "cls"})
    check("config_sentence_transformers.json", ["cls"])
    with pytest.raises(InputError, match="no whole copy of it: unset HF_HUB_OFFLINE"):
        seqloom.load("someone/other")


@pytest.mark.parametrize(
    ("kind", "status", "advice"),
    [
        ("RepositoryNotFoundError", 401, "check the spelling or, if it is private, log in"),
        ("RepositoryNotFoundError", 404, "check the spelling"),
        ("GatedRepoError", 401, "accept its terms at huggingface.co/someone/model, and log in"),
        ("GatedRepoError", 403, "it is gated"),
        ("HfHubHTTPError", 403, "with a token that may read it"),
    ],
)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_refusal_of_the_hub_is_told_with_its_remedy(
    kind, status, advice, is_wrapped, cli, monkeypatch
):
    from huggingface_hub import errors

    def download(*_, **__):
        response = SimpleNamespace(status_code=status, headers={}, request=None)
        error = getattr(errors, kind)(f"{status} Client Error", response=response)
        if is_wrapped:
            raise errors.LocalEntryNotFoundError("check the connection") from error
        raise error

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    message = cli("fill-mask", "someone/model", status=2).err
    assert (advice in message, "Client Error" in message) == (True, False)


@pytest.mark.parametrize(
    ("pooling", "more", "message"),
    [
        ({}, {"2_Dense": "Dense"}, "has a Dense module"),
        ({"pooling_mode": "median"}, {}, "does not know the pooling 'median'"),
        ({"pooling_mode": 3}, {}, "config.json is not as sentence-transformers writes it"),
    ],
)
def test_a_pooling_that_cannot_be_followed_is_refused(pooling, more, message, hub):
    configure(hub, pooling, more)
    model = seqloom.load(hub)
    with pytest.raises(InputError, match=message):
        model.embed(LINES)


@pytest.mark.parametrize("name", ["bert", "classify", "tag"])
@pytest.mark.parametrize("count", [0, 2001])
def test_the_command_writes_a_unit_vector_for_each_line(name, count, trained, cli, tmp_path):
    lines = sentences(count, seed=0, longest=3)
    stdin = "".join(f"{line}\n" for line in lines)
    cli("embed", trained(name).path, "--output", tmp_path / "v.npy", stdin=stdin)
    vectors = np.load(tmp_path / "v.npy")
    assert (vectors.shape, vectors.dtype) == ((count, 16), np.float32)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(
        vectors[-3:], seqloom.load(trained(name)).embed(lines[-3:]), atol=1e-5
    )


def test_bad_input_leaves_the_old_file(trained, cli, tmp_path):
    (out := tmp_path / "v.npy").write_bytes(b"old")
    result = cli("embed", trained("bert").path, "--output", out, stdin=b"a\n\xff\n", status=2)
    assert "line 2" in result.err
    assert out.read_bytes() == b"old"


@pytest.mark.hub
def test_minilm_gives_the_vectors_of_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    np.testing.assert_allclose(
        seqloom.load(name).embed(LINES), reference(name, ["mean"]), atol=1e-5
    )
