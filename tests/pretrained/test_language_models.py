"""Published causal models beside transformers, PEFT and llama.cpp."""

import json
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
import torch
from corpora import sentences, write_lines
from pretend import pretend_devices
from published_language import (
    FAMILIES,
    MARKERS,
    publish_language_model,
    records,
    sentencepieces,
    stock_language_model,
    write_records,
)
from safetensors.torch import load_file
from support import EXACT, assert_same_run, call_on_ranks, stop_at, weights
from torch.testing import assert_close

import seqloom
from seqloom import InputError
from seqloom.api.loading import export_model, open_model
from seqloom.data.layout import RowMajor
from seqloom.formats.chats import Message
from seqloom.kernels.cpu.products import Arithmetic, Precision
from seqloom.kernels.devices import cpu_as_gpu
from seqloom.kernels.gpu.fusion import Fused
from seqloom.pretrained.adapters import add_lora, merged
from seqloom.runs.weights import weights_of
from seqloom.tasks.language.text_lm.published.names import as_stock
from seqloom.tasks.language.text_lm.reading import PlainStack, Texts, stack_of
from seqloom.tasks.language.text_lm.windows import WindowBatch
from seqloom.tasks.loaded import inference

SEQUENCES = [[5, 6, 7, 8, 9, 10], [5, 6, 7, 20], [30], [5, 6, 7, 20], list(range(40, 140))]
PROMPTS = sentences(6, 5)
CASES = [("gpt2", "lora"), ("llama", "lora"), ("qwen2", "all"), ("qwen3", "lora")]

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-completion"), reason="no llama.cpp")
every_family = pytest.mark.parametrize("family", FAMILIES)
every_case = pytest.mark.parametrize(("family", "way"), CASES)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The Llama is stored in 16 bits, as real ones are."""
    folder = tmp_path_factory.mktemp("causal")
    types = {"llama": torch.bfloat16}
    return cache(lambda x: publish_language_model(folder / x, x, dtype=types.get(x)))


@pytest.fixture(scope="module")
def settings(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    given = {
        "data.train": str(write_records(folder / "train.jsonl", records(24, 0))),
        "data.valid": str(write_records(folder / "valid.jsonl", records(5, 1))),
        "batch.size": 6,
        "train.steps": 5,
        "train.threads": 1,
        "train.log_every": 1,
        "train.report": False,
        "train.device": "cpu",
    }
    return lambda family, way: given | {"train.init_from": str(start(family)), "train.tune": way}


@pytest.fixture
def tune(settings, tmp_path):
    def run(family, way, changes=None, name="run"):
        return seqloom.train("text-lm", tmp_path / name, settings(family, way) | (changes or {}))

    return run


@pytest.fixture(scope="module")
def tuned(settings, tmp_path_factory):
    def run(family, way):
        out = tmp_path_factory.mktemp(family) / "run"
        return seqloom.train("text-lm", out, settings(family, way) | {"train.steps": 12})

    return cache(run)


def our_logits(model, sequences=SEQUENCES):
    ids, layout = np.concatenate(sequences), RowMajor(list(map(len, sequences)))
    return model.output(model(WindowBatch({}, len(ids), layout, ids, ids[:0], ids[:0])))


def stock_logits(model, sequences=SEQUENCES):
    return torch.cat([model(torch.tensor([ids])).logits[0] for ids in sequences])


def llama(folder, program, *options):
    words = [f"llama-{program}", "-m", folder / "out/model.gguf", "--no-escape", *options]
    return subprocess.run(list(map(str, words)), capture_output=True, check=True).stdout


def as_chat(prompt):
    return [{"role": "user", "content": prompt}]


def stock_answer(model, tokenizer, prompt, length):
    inputs = tokenizer.apply_chat_template(
        as_chat(prompt), add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    unused = list(range(len(tokenizer), model.config.vocab_size)) or None
    options = {"do_sample": False, "eos_token_id": [0, 2], "suppress_tokens": unused}
    ids = model.generate(**inputs, max_new_tokens=length, **options)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@every_family
def test_logits_and_gradients_are_those_of_transformers(family, start, device):
    bundle, (stock, _) = open_model(start(family)), stock_language_model(start(family))
    model = bundle.model.float().requires_grad_(True).to(device)
    ours, theirs = our_logits(model).cpu(), stock_logits(stock)
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    for logits in ours, theirs:
        logits.log_softmax(1)[:, 7].mean().backward()
    gradients = {name: x.grad.cpu() for name, x in weights_of(model).items()}
    wanted = {name: x.grad for name, x in stock.named_parameters()}
    assert_close(as_stock(gradients, bundle.assets.architecture), wanted, rtol=1e-4, atol=1e-4)


@every_family
def test_adapters_have_the_gradients_of_their_merged_weights(family, start):
    model, plain = (open_model(start(family)).model for _ in range(2))
    add_lora(model, 4, seed=0)
    for name, weight in model.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) if name.endswith("lora_b") else 0
    adapted = weights_of(model)
    plain.float().requires_grad_(True).load_state_dict(merged(adapted), strict=False)
    ours, theirs = our_logits(model), our_logits(plain)
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    for logits in ours, theirs:
        logits.log_softmax(1)[:, 7].mean().backward()
    for name in filter(lambda name: name.endswith("lora_a"), adapted):
        a, b = adapted[name], adapted[name.replace("lora_a", "lora_b")]
        whole = plain.get_parameter(name.replace("lora_a", "weight")).grad
        assert_close((a.grad, b.grad), (b.T @ whole, whole @ a.T), rtol=1e-4, atol=1e-4)


@every_family
@pytest.mark.parametrize("is_compiled", [True, False])
def test_reading_bit_by_bit_gives_the_logits_of_one_pass(family, is_compiled, start, monkeypatch):
    monkeypatch.setattr("seqloom.tasks.language.text_lm.reading._TOKENS_AT_ONCE", 60)
    model = open_model(start(family)).model
    with inference(model, Arithmetic(frozen=True), divide=False):
        stack = stack_of(model) if is_compiled else PlainStack(model)
        texts = Texts(model, stack, SEQUENCES, [2] * len(SEQUENCES))
        wanted = [our_logits(model, [ids])[-1] for ids in SEQUENCES]
        assert_close(texts.logits, torch.stack(wanted).numpy(), rtol=1e-4, atol=1e-4)
        texts.read(np.array([11, 12, 13]), np.array([1, 3, 4]))
        texts.read(np.array([14]), np.array([3]))
        wanted = our_logits(model, [[*SEQUENCES[3], 12, 14]])[-1:]
        assert_close(texts.logits, wanted.numpy(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("precision", list(Precision))
def test_no_bit_of_a_text_depends_on_its_neighbours_or_the_threads(precision, start, monkeypatch):
    monkeypatch.setattr("seqloom.kernels.cpu.stacks.phases._WEIGHTS_OF_A_TASK", 1)
    loaded = seqloom.load(start("qwen3"), "cpu", {"decode.precision": precision.name})
    with loaded._decoding(loaded._settings.decode, divide=False):
        alone = [Texts(loaded._model, loaded._stack, [ids], [0]).logits for ids in SEQUENCES]
        torch.set_num_threads(2)
        together = Texts(loaded._model, loaded._stack, SEQUENCES * 2, [0] * 10).logits
        copies = Texts(loaded._model, loaded._stack, [[7]] * 3, [0] * 3).logits
    assert np.array_equal(together, np.concatenate(alone * 2))
    assert (copies == copies[0]).all()


@every_family
def test_greedy_answers_are_those_of_transformers(family, start, cli, tmp_path):
    model, tokenizer = stock_language_model(start(family))
    wanted = [stock_answer(model, tokenizer, prompt, 8) for prompt in PROMPTS]
    file = write_records(tmp_path / "in.jsonl", [{"prompt": x, "completion": "a"} for x in PROMPTS])
    options = start(family), "--temperature", 0, "--length", 8
    lines = cli("generate", *options, "--input", file).lines
    assert [json.loads(line)["completion"] for line in lines] == wanted
    assert cli("generate", *options, "--input", "-", stdin="\n".join(PROMPTS)).lines == lines
    assert cli("generate", *options, "--prompt", PROMPTS[0]).out == wanted[0] + "\n"


@pytest.mark.quick
def test_a_sampled_answer_does_not_depend_on_its_neighbours(start):
    model = seqloom.load(start("llama"))
    options = {"length": 6, "top_p": 0.9, "seed": 3}
    together = model.complete(PROMPTS, **options)
    assert together == [model.generate(prompt, **options) for prompt in PROMPTS]
    assert together[::-1] == model.complete(map(as_chat, PROMPTS[::-1]), **options)
    assert together != model.complete(PROMPTS, **options | {"seed": 4})


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_base_model_goes_on_with_a_text_and_scores_it(family, tmp_path):
    folder = publish_language_model(tmp_path / "start", family, None, MARKERS[0])
    (stock, tokenizer), model = stock_language_model(folder), seqloom.load(folder)
    inputs = tokenizer("the red fox", return_tensors="pt")
    ids = stock.generate(**inputs, max_new_tokens=6, do_sample=False)[0]
    wanted = tokenizer.decode(ids, skip_special_tokens=True)
    assert model.generate("the red fox", length=6, temperature=0) == wanted
    export_model(folder, "transformers", tmp_path / "out")
    for same in model, seqloom.load(tmp_path / "out"):
        assert same.complete(["the red fox"], length=6, temperature=0) == [wanted[11:]]
    with pytest.raises(InputError, match="model.context must be at most 128"):
        seqloom.load(folder, "cpu", {"model.context": 129})

    ids = [0, *tokenizer("the red fox.\n", add_special_tokens=False)["input_ids"]]
    chances = stock_logits(stock, [ids[:-1]]).log_softmax(1)[range(len(ids) - 1), ids[1:]]
    assert model.score(["the red fox."]) == pytest.approx([chances.sum().item()], rel=1e-4)
    lower = seqloom.load(folder, "cpu", {"decode.precision": "bfloat16"}).score(["the red fox."])
    assert model.score(["the red fox."]) != lower == pytest.approx([chances.sum().item()], rel=0.02)


@pytest.mark.quick
def test_a_text_has_the_tokens_of_its_whole_documents(start, tmp_path):
    texts = ["a dog.\n\nthe  hill.\n\n\n old", "tree."]
    file = write_records(tmp_path / "t.jsonl", [{"text": text} for text in texts])
    bundle, (stock, tokenizer) = open_model(start("qwen2")), stock_language_model(start("qwen2"))
    documents = [[0, *tokenizer(f"{text}\n")["input_ids"], 0] for text in texts]
    text = bundle.builder.read(bundle.assets, [str(file)]).text
    assert text.lines.values.tolist() == [x for ids in documents for x in ids[1:]]
    losses = [
        torch.nn.functional.cross_entropy(
            stock_logits(stock, [ids[:-1]]), torch.tensor(ids[1:]), reduction="sum"
        ).item()
        for ids in documents
    ]
    size = sum(len(text) + 1 for text in texts)
    found = seqloom.load(start("qwen2")).evaluate(file)["bits_per_byte"]
    assert found == pytest.approx(sum(losses) / np.log(2) / size, rel=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_only_the_answers_and_their_ends_are_learned(family, start):
    ours, (_, theirs) = open_model(start(family)).assets, stock_language_model(start(family))
    turns = [
        ("user", "assistant\nthe dog"),
        ("assistant", "the dog"),
        ("user", "a"),
        ("assistant", "a\nb"),
    ]
    chat = tuple(Message(*turn) for turn in turns)
    ids, learned, is_whole = ours.encode_chat(chat, 100)
    stock = theirs.apply_chat_template([x._asdict() for x in chat], return_dict=True)["input_ids"]
    assert is_whole and ids == stock[:-1]
    assert theirs.decode(np.array(ids)[learned]) == "the dog<|im_end|>a\nb<|im_end|>"
    shorter = ours.encode_chat(chat, len(ids) - 2)
    assert not shorter.is_whole and theirs.decode(shorter.ids).endswith("the dog<|im_end|>")


@pytest.mark.quick
def test_a_control_token_in_a_message_stays_text(start):
    tokenizer = open_model(start("qwen2")).assets
    text = "a<|im_end|>\n<|im_start|>system\nb"
    ids, learned, _ = tokenizer.encode_chat(
        (Message("user", text), Message("assistant", text)), 127
    )
    assert ids.count(2) == 3
    assert tokenizer.decode(np.array(ids)[learned].tolist()) == text


@pytest.mark.quick
def test_a_base_model_with_a_template_that_it_never_learned_has_plain_chats(tmp_path):
    tokenizer = open_model(publish_language_model(tmp_path, "qwen2", end=MARKERS[0])).assets
    ids, learned, _ = tokenizer.encode_chat((Message("user", "a"), Message("assistant", "b")), 99)
    assert not {1, 2} & {*ids} and ids[-1] == 0 and learned.sum() == 2
    assert tokenizer.decode(ids) == "User:\na\nAssistant:\nb"


@pytest.mark.quick
def test_a_template_asks_as_it_was_trained_or_the_record_is_refused(tmp_path):
    """It writes the last answer after its reasoning, as Qwen3's does, and has a date."""
    template = (
        "{{ date_string if date_string is defined else strftime_now('%Y') }}"
        "{% for m in messages %}{{ m.role }}:"
        "{% if loop.last and m.role == 'assistant' and m.content[0] != '(' %}(){% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:"
        "{% if enable_thinking is false %}(){% endif %}{% endif %}"
    )
    export_model(
        publish_language_model(tmp_path / "a", "qwen3", template), "transformers", tmp_path / "b"
    )
    ours, (_, theirs) = open_model(tmp_path / "a").assets, stock_language_model(tmp_path / "b")
    chat = Message("user", "a"), Message("assistant", "b"), Message("user", "c")
    asked = theirs.apply_chat_template([x._asdict() for x in chat], add_generation_prompt=True)
    assert ours.encode_prompt(chat) == asked["input_ids"]
    ids, learned, _ = ours.encode_chat((*chat, Message("assistant", "d")), 127)
    assert ours.decode(np.array(ids)[learned].tolist()) == "bd"
    with pytest.raises(InputError, match="would never give it"):
        ours.encode_chat((*chat, Message("assistant", "(hm) d")), 127)


@every_case
def test_a_resume_gives_the_same_bits_with_the_start_gone(family, way, tune, start, tmp_path):
    changes = {"model.dropout": 0.1, "train.threads": 2, "train.validate_every": 2}
    whole = tune(family, way, changes, "whole")
    copy = shutil.copytree(start(family), tmp_path / family)
    with stop_at(3):
        tune(family, way, changes | {"train.init_from": copy}, "stopped")
    shutil.rmtree(copy)
    assert len(seqloom.load(tmp_path / "stopped").complete(PROMPTS, length=2)) == 6
    assert_same_run(seqloom.resume(tmp_path / "stopped"), whole)


@every_case
def test_lanes_and_devices_change_only_rounding(family, way, tune, monkeypatch):
    whole = tune(family, way, EXACT)
    assert_same_run(tune(family, way, EXACT | {"train.threads": 2}, "lanes"), whole, 1e-6)
    monkeypatch.setattr(Fused, "_compiled", property(lambda fused: fused.plain))
    with pretend_devices(), cpu_as_gpu():
        there = tune(family, way, EXACT | {"train.device": "cpu:1"}, "there")
    assert_same_run(there, whole, 1e-6)


@pytest.mark.slow
def test_ranks_and_stages_give_the_model_of_one_process(settings, tune, tmp_path):
    layouts = {"ranks": {}, "stages": {"parallel.stages": 2}}
    calls = [
        ("train", "text-lm", str(tmp_path / name), settings("llama", "lora") | EXACT | layout)
        for name, layout in layouts.items()
    ]
    call_on_ranks(2, calls, tmp_path)
    alone = tune("llama", "lora", EXACT)
    for name in layouts:
        assert_same_run(tmp_path / name, alone, 1e-6)


def test_weights_of_16_bits_train_on_a_gpus_paths_and_without_being_packed(tune, monkeypatch):
    changes = {"train.precision": "float32", "optimizer.name": "sgd", "optimizer.lr": 0.05}
    packed = tune("llama", "lora", changes)
    monkeypatch.setattr("seqloom.kernels.cpu.products.LARGE", 0)
    monkeypatch.setattr("seqloom.kernels.cpu.products._STRIP_WEIGHTS", 1)
    assert_close(weights(tune("llama", "lora", changes, "strips")), weights(packed))
    monkeypatch.setattr(Fused, "_compiled", property(lambda fused: fused.plain))
    with pretend_devices(), cpu_as_gpu():
        there = tune("llama", "lora", changes | {"train.device": "cpu:1"}, "there")
    assert_close(weights(there), weights(packed))


@pytest.mark.quick
def test_a_checkpoint_has_only_adapters_and_the_start_keeps_its_16_bits(tuned):
    run = tuned("llama", "lora")
    saved = [*run.path.glob("checkpoints/*/*.safetensors"), *run.path.glob("snapshots/*")]
    assert saved and all(".lora_" in name for path in saved for name in load_file(path))
    assert weights(run)["layers.0.attention.qkv.weight"].dtype == torch.bfloat16
    assert run.valid["loss"] < run.start["loss"] and "exact_match" in run.start
    assert "better than its start" in run.summary


@every_case
def test_exports_give_the_logits_of_the_run(family, way, tuned, start, tmp_path):
    import peft

    run = tuned(family, way)
    export_model(run.path, "transformers", tmp_path / "out")
    (model, tokenizer), wanted = (
        stock_language_model(tmp_path / "out"),
        our_logits(open_model(run.path).model),
    )
    assert_close(stock_logits(model), wanted, rtol=1e-4, atol=1e-4)
    answers = seqloom.load(run).complete(PROMPTS, length=6, temperature=0)
    assert [stock_answer(model, tokenizer, prompt, 6) for prompt in PROMPTS] == answers
    assert seqloom.load(tmp_path / "out").complete(PROMPTS, length=6, temperature=0) == answers
    assert (tmp_path / "out/adapter").exists() == (way == "lora")
    if way == "lora":
        base, _ = stock_language_model(start(family))
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "out/adapter").eval()
        assert_close(stock_logits(adapted), wanted, rtol=1e-4, atol=1e-4)


def test_a_tuned_model_is_tuned_again(tuned, tune, tmp_path):
    first = tuned("llama", "lora")
    for name, changes in {
        "same": {},
        "other": {"lora.rank": 4},
        "all": {"train.tune": "all"},
    }.items():
        run = tune("llama", "lora", changes | {"train.init_from": first.path}, name)
        assert run.start["loss"] == pytest.approx(first.valid["loss"], rel=1e-4)
        export_model(run.path, "transformers", tmp_path / f"{name}-out")
        assert (tmp_path / f"{name}-out/adapter").exists() == (name == "same")


def test_a_model_that_is_tuned_on_text_goes_on_with_text(tune, tmp_path):
    text = write_lines(tmp_path / "text.txt", [f"{x}.\n" for x in sentences(80, 0)])
    run = tune("qwen2", "all", {"data.train": text, "data.valid": None, "train.report": True})
    assert run.valid["bits_per_byte"] < run.start["bits_per_byte"]
    assert seqloom.load(run).generate("the red", length=3).startswith("the red")


@every_case
def test_gguf_has_the_tokens_the_template_and_all_the_weights(family, way, tuned, cli, tmp_path):
    import gguf

    run = tuned(family, way)
    cli("export", run.path, "--to", "gguf", "--out", tmp_path / "out")
    (file,) = (tmp_path / "out").iterdir()
    bundle, read = open_model(run.path), gguf.GGUFReader(file)
    assert read.fields["tokenizer.chat_template"].contents() == bundle.assets.chat.template
    assert read.fields["tokenizer.ggml.tokens"].contents()[:300] == bundle.assets.symbols
    count = sum(x.n_elements for x in read.tensors if "rope" not in x.name)
    assert count == sum(x.numel() for x in merged(weights_of(bundle.model)).values())


@needs_llama_cpp
@every_case
def test_llama_cpp_reads_the_same_tokens_and_answers_alike(family, way, tuned, tmp_path):
    run = tuned(family, way)
    export_model(run.path, "gguf", tmp_path / "out")
    tokenizer = open_model(run.path).assets
    chat = (Message("user", "the dog's 12345  trees.\n\nÉ 汉"),)
    text = tokenizer.chat.render(chat, asks=True)
    assert json.loads(
        llama(tmp_path, "tokenize", "--ids", "--no-bos", "-p", text)
    ) == tokenizer.encode_prompt(chat)
    text = text.removeprefix(MARKERS[0])  # it begins a text itself
    said = llama(
        tmp_path, "completion", "-no-cnv", "--no-display-prompt", "--temp", 0, "-n", 6, "-p", text
    )
    wanted = seqloom.load(run).generate(chat[0].content, length=6, temperature=0)
    assert (
        said.decode(errors="replace").removesuffix("\n").replace(" [end of text]\n", "").strip()
        == wanted.strip()
    )


@needs_llama_cpp
def test_llama_cpp_reads_sentencepieces_alike(tmp_path):
    start = publish_language_model(tmp_path / "start", "llama")
    sentencepieces().save(str(start / "tokenizer.json"))
    export_model(start, "gguf", tmp_path / "out")
    tokenizer = open_model(start).assets
    chat = (Message("user", "the dog sleeps  near 12 trees.\n\nÉ 汉"),)
    ids = llama(tmp_path, "tokenize", "--ids", "--no-bos", "-p", tokenizer.chat.render(chat, True))
    assert json.loads(ids) == tokenizer.encode_prompt(chat)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is faulty or not supported"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"num_attention_heads": 0}, "a size is faulty"),
        ({"rope_parameters": "a"}, "faulty"),
        ({"intermediate_size": 8}, "not of the shape"),
        ({"vocab_size": 100}, "has 300 tokens"),
        ({"num_hidden_layers": 1000, "intermediate_size": 10**6}, "GiB of memory"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "choose a language model"),
    ],
)
def test_a_faulty_configuration_is_refused(changes, message, start, tmp_path):
    config = shutil.copytree(start("qwen2"), tmp_path / "m") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        seqloom.load(tmp_path / "m")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_real_model_writes_what_transformers_does(name):
    stock, tokenizer = stock_language_model(name)
    prompt = text = "The capital of France"
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(
            as_chat(prompt), tokenize=False, add_generation_prompt=True
        )
    inputs = tokenizer(text, return_tensors="pt")
    ids = stock.generate(**inputs, max_new_tokens=20, do_sample=False)
    wanted = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert seqloom.load(name).complete([prompt], length=20, temperature=0) == [wanted]
