"""What `score` and `generate` do for every language model."""

import json
import math
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from corpora import write_lines
from torch.testing import assert_close

import seqloom
from seqloom.kernels.cpu.products import Arithmetic
from seqloom.search.sampling import Sampling
from seqloom.tasks.language.corpus import batch_reading
from seqloom.tasks.language.settings import WordModelSettings
from seqloom.tasks.language.word_model import WordModel, WordReader

pytestmark = pytest.mark.quick

MODELS = ["word-lm", "char-lm", "text-lm"]


@pytest.mark.parametrize(
    ("name", "tokens", "unknown"), [("word-lm", 4, 1), ("char-lm", 10, 1), ("text-lm", None, 0)]
)
def test_score_json_counts_tokens_and_unknowns(name, tokens, unknown, trained, cli):
    line = "the fox é"
    (plain,) = cli("score", trained(name).path, stdin=line).lines
    (score,) = map(json.loads, cli("score", trained(name).path, "--json", stdin=line).lines)
    assert score["log_probability"] == pytest.approx(float(plain), abs=1e-6)
    assert score["unknown"] == unknown
    assert score["tokens"] == tokens or tokens is None
    bits = None if name == "word-lm" else pytest.approx(-float(plain) / math.log(2) / 11)
    assert score.get("bits_per_byte") == bits


def test_score_json_counts_a_translation_by_its_target(trained, cli):
    lines = "the fox\tA\na\tA\na\tA CAT SAT\n"
    scores = map(json.loads, cli("score", trained("transformer").path, "--json", stdin=lines).lines)
    first, second, third = scores
    assert first.keys() == {"log_probability", "tokens", "unknown"}
    assert first["tokens"] == second["tokens"] < third["tokens"]


def test_a_word_model_warns_once_when_much_is_unknown(trained, cli, tmp_path):
    run = trained("word-lm").path
    assert not cli("score", run, stdin="the fox runs\n").err
    keys = write_lines(tmp_path / "keys.txt", ["xqz1 vbn9 zzkq"] * 4001)
    assert cli("score", run, "--input", keys).err.count("75% of the tokens are unknown") == 1
    assert "75% of the tokens are unknown" in cli("evaluate", run, "--data", keys).err


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("prompt", ["", "  the  cat ", "cafe\u0301 汉\r\n\n\tzzz"])
def test_the_prompt_comes_back_unchanged_and_the_text_in_parts(name, prompt, trained):
    model = seqloom.load(trained(name))
    parts = []
    text = model.generate(prompt, length=20, on_text=parts.append)
    assert text.startswith(prompt)
    assert "".join(parts) == text == model.generate(prompt, length=20)
    assert len(parts) > 5
    assert model.generate(prompt, length=0) == prompt


@pytest.mark.parametrize("name", MODELS)
def test_text_appears_before_the_rest_is_drawn(name, trained):
    def stop(part):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        seqloom.load(trained(name)).generate(length=10**7, on_text=stop)


@pytest.mark.parametrize(("top_p", "kept"), [(0, 1), (0.45, 1), (0.55, 2), (0.85, 3), (1, 4)])
def test_top_p_keeps_the_fewest_tokens_that_reach_it(top_p, kept):
    chances = torch.tensor([0.5, 0.3, 0.15, 0.05])
    tokens = Sampling(top_p=top_p).tokens(lambda *_: (chances.log().numpy(), None), [0], None)
    counts = Counter(islice(tokens, 1000))
    assert counts.keys() == set(range(kept))
    assert counts[0] / 1000 == pytest.approx(0.5 / float(chances[:kept].sum()), abs=0.05)


def test_the_command_takes_top_p(trained, cli):
    run = trained("text-lm").path
    assert cli("generate", run, "--top-p", 0).out == cli("generate", run, "--temperature", 0).out
    assert "top-p must be from 0 to 1" in cli("generate", run, "--top-p", 90, status=2).err


@pytest.mark.parametrize("choices", [{"embedding": 24}, {"tied": False, "layers": 3}])
@torch.no_grad()
def test_a_word_reader_goes_on_as_its_model_does(choices):
    model = WordModel(50, WordModelSettings(**{"width": 40, "tied": True} | choices)).eval()
    words, tokenizer = [3, 49, 0, 7, 7], SimpleNamespace(end_id=0, unknown_id=1)
    wanted = model.output(model(batch_reading(words, tokenizer))[0])
    with Arithmetic(frozen=True).in_use():
        reader, (_, state) = WordReader(model), model(batch_reading(words[:2], tokenizer))
        found = [reader.read(word, state).tolist() for word in words[2:]]
    assert_close(torch.tensor(found), wanted[2:])


@pytest.mark.parametrize("temperature", [1e-300, 1, 1000])
def test_a_token_without_a_chance_is_never_drawn(temperature):
    logits = np.array([-np.inf, -50, 50, -np.inf], np.float32)
    for share in 0.0, 1 - 2**-53:
        generator = SimpleNamespace(random=lambda share=share: share)
        assert Sampling(temperature).draw(logits, generator) in (1, 2)
