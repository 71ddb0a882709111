"""T5, Marian, M2M-100 and NLLB: as they are, tuned, and exported."""

import runpy
import shutil
from functools import cache

import pytest
from corpora import sentences, write_lines
from pretend import pretend_devices
from published_translation import KINDS, LANGUAGES, publish_translator, stock_scores
from support import EXACT, assert_same_run, opened, stop_at

import seqloom
from seqloom import InputError
from seqloom.kernels.devices import cpu_as_gpu
from seqloom.kernels.gpu.fusion import Fused

LINES = sentences(6, 7)
PAIRS = [(line, line[::-1]) for line in [*LINES, " ".join(LINES)]]
SPANS = ["%s", "{name}", "<b>", "</b>", "https://a.org/b", "4.7.2", "--no-window", "\u732b"]
SHORT = {"decode.max_length": 24}

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("translators")
    return cache(lambda kind: publish_translator(folder / kind, kind))


@pytest.fixture
def tune(start, tmp_path):
    lines = sentences(40, 1)
    write_lines(tmp_path / "c.en", lines)
    write_lines(tmp_path / "c.de", [f"{{{line.upper()} \u0150<" for line in lines])

    def run(kind, changes=None, name="run", folder=None):
        given = dict.fromkeys(["data.train", "data.valid"], tmp_path / "c") | LANGUAGES | SHORT
        given |= {"train.init_from": folder or start(kind), "train.steps": 6, "batch.size": 8}
        given |= {"train.metric": "loss", "optimizer.lr": 0.003, "checkpoint.every": 2}
        return seqloom.train("transformer", tmp_path / name, given | (changes or {}))

    return run


@every_kind
def test_scores_are_those_of_transformers(kind, start):
    model, bundle = opened(start(kind), LANGUAGES)
    gained = len(bundle.assets) - bundle.assets.heritage.architecture.tokens
    assert gained == 16  # these have no initials to spare, so their sentinels are new rows
    bundle.model.output.weight.data = bundle.model.output.weight.data[:-gained]
    if bundle.model.output.bias is not None:
        bundle.model.output.bias.data = bundle.model.output.bias.data[:-gained]
    assert model.score(PAIRS) == pytest.approx(stock_scores(start(kind), kind, PAIRS), rel=1e-4)


@every_kind
def test_the_search_scores_what_it_writes_as_the_whole_model_does(kind, start):
    from seqloom.tasks.loaded import inference
    from seqloom.tasks.translation.corpus.pairs import batch_of_pairs
    from seqloom.tasks.translation.search import Search

    _, bundle = opened(start(kind), LANGUAGES | SHORT | {"decode.alpha": 0})
    model, tokenizer = bundle.model, bundle.assets
    with inference(model) as lanes:
        search = Search(model, tokenizer, bundle.settings.decode, "en", 8, lanes)
        passages = search.passages(dict(enumerate(map(tokenizer.finder.mask, LINES))), "de")
        for passage, (best, *_) in zip(passages, search.hypotheses(passages), strict=True):
            batch = batch_of_pairs(model.layout, [passage.ids], [best.ids], tokenizer)
            losses = model.output.cross_entropy(model(batch), batch.targets).per_row
            if len(best.ids) == search.settings.limit_for(len(passage.ids)):
                losses = losses[:-1]  # it was cut off, and so has no end
            assert -losses[tokenizer.moves_language :].sum() == pytest.approx(best.score, rel=1e-3)


@every_kind
def test_spans_survive_and_the_export_translates_as_we_do(kind, start, tmp_path, cli):
    settings = [f"{key}={value}" for key, value in (LANGUAGES | SHORT).items()]
    cli("export", start(kind), *settings, "--to", "ctranslate2", "--out", tmp_path / "out")
    script = runpy.run_path(str(tmp_path / "out/translate.py"))["Translator"]()
    model = seqloom.load(start(kind), overrides=LANGUAGES | SHORT)
    assert script.translate(LINES) == model.translate(LINES, beam=1)
    line = "the fox {} runs {} {}red{} over {} a {} hill {} dog {}".format(*SPANS)
    for (found,) in script.translate([line]), model.translate([line]):
        assert [found.count(span) for span in SPANS] == [1] * len(SPANS)
        assert found.index("<b>") < found.index("</b>")


@pytest.mark.parametrize(("kind", "way"), list(zip(KINDS, ["all", "lora"] * 3, strict=False)))
def test_a_resume_gives_the_same_bits_with_the_start_gone(kind, way, tune, start, tmp_path):
    changes = {"train.tune": way, "model.dropout": 0.1}
    copy = shutil.copytree(start(kind), tmp_path / kind)
    whole = tune(kind, changes, "whole")
    with stop_at(3):
        tune(kind, changes, "stopped", copy)
    shutil.rmtree(copy)
    assert_same_run(seqloom.resume(tmp_path / "stopped"), whole)
    assert whole.valid["loss"] < whole.start["loss"]


@pytest.mark.parametrize("kind", ["t5", "marian", "nllb"])
def test_another_device_gives_the_same_run(kind, tune, monkeypatch):
    changes = EXACT | {"train.steps": 2}
    monkeypatch.setattr(Fused, "_compiled", property(lambda fused: fused.plain))
    with pretend_devices(), cpu_as_gpu():
        there = tune(kind, changes | {"train.device": "cpu:1"}, "there")
    assert_same_run(there, tune(kind, changes), 1e-6)


@every_kind
def test_a_tuned_model_can_write_every_target(kind, tune):
    _, bundle = opened(tune(kind))
    target = "{RED FOX \u0150<"
    _, (ids,) = bundle.assets.encode_pairs([("red fox", target)], "de")
    assert bundle.assets.vocabulary.decode(ids) == target


def test_languages_that_a_model_lacks_are_refused(start):
    with pytest.raises(InputError, match="not into fr"):
        seqloom.load(start("marian")).translate(LINES, to="fr")
    with pytest.raises(InputError, match="choose one, with --to"):
        seqloom.load(start("nllb")).translate(LINES)
    with pytest.raises(InputError, match="has no code for tlh"):
        seqloom.load(start("m2m100"), overrides={"data.source": "en"}).translate(LINES, to="tlh")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_real_t5_writes_what_transformers_does(name):
    import transformers as hf

    lines = ["A dog runs through the snow.", "The meeting was put off until next week."]
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(
        [f"translate English to German: {x}" for x in lines], padding=True, return_tensors="pt"
    )
    ids = hf.AutoModelForSeq2SeqLM.from_pretrained(name).generate(
        **batch, num_beams=1, max_new_tokens=60
    )
    wanted = tokenizer.batch_decode(ids, skip_special_tokens=True)
    assert seqloom.load(name).translate(lines, to="de", beam=1) == wanted
