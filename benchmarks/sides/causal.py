"""The sides of `tuned_language.py`. Each imports its own library, and prints JSON."""

import json
import os
import random
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

STORY = "Write a long story about a cat."
STORY_TOKENS = 128
ANSWER_TOKENS = 96
WARM_UP_UPDATES = 4
CORES = len(os.sched_getaffinity(0))


def records_in(file: str) -> list[dict[str, str]]:
    return list(map(json.loads, Path(file).read_text("utf-8").splitlines()))


def chat_of(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def tune_with_seqloom(name: str, file: str, valid: str, out: str, *settings: str) -> list[float]:
    """Return the answers' tokens a second, and the peak memory of the whole run."""
    import seqloom

    given = {"data.train": file, "data.valid": valid, "train.init_from": name}
    given |= dict(setting.split("=") for setting in settings)
    run = seqloom.train("text-lm", out, given, overwrite=True)
    events = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    first, *_, last = (x for x in events if x["event"] == "train" and x["step"] >= WARM_UP_UPDATES)
    peak = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]
    rate = (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])
    return [rate, int(peak) * 1024]


def tune_with_peer(name: str, file: str, seconds: str, size: str, *levers: str) -> float:
    """Return the answers' tokens a second, in a bare loop over PEFT's model.

    Its ids are made beforehand. It has batches sorted by length over the whole corpus, logits for
    the answers alone, the fused optimiser, and no dropout.
    """
    import peft
    import torch
    import transformers as hf
    from torch.nn.utils.rnn import pad_sequence

    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    dtype = torch.bfloat16 if "bfloat16" in levers else torch.float32
    base = hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_cache=False)
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=False).train()
    for layer in base.model.layers if "compile" in levers else ():
        layer.compile(dynamic=True)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4, fused=True)

    examples = []
    for record in records_in(file):
        chat = [*chat_of(record["prompt"]), {"role": "assistant", "content": record["completion"]}]
        ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])
        asked = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        examples.append((ids[:-1], ids.where(torch.arange(len(ids)) >= len(asked), -1)[1:]))
    examples.sort(key=lambda example: len(example[0]))
    batches = [examples[first : first + int(size)] for first in range(0, len(examples), int(size))]
    random.Random(0).shuffle(batches)

    positions = 0
    for number, batch in enumerate(batches):
        if number == WARM_UP_UPDATES:
            started, positions = time.perf_counter(), 0
        inputs = pad_sequence([x for x, _ in batch], batch_first=True)  # padding comes last, unseen
        targets = pad_sequence([y for _, y in batch], batch_first=True, padding_value=-1)
        logits = base.lm_head(base.model(inputs).last_hidden_state[targets >= 0])
        torch.nn.functional.cross_entropy(logits.float(), targets[targets >= 0]).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        positions += sum(len(x) for x, _ in batch)
        if number >= WARM_UP_UPDATES and time.perf_counter() - started > float(seconds):
            break
    share = sum(int((y >= 0).sum()) for _, y in examples) / sum(len(x) for x, _ in examples)
    return share * positions / (time.perf_counter() - started)


def generate_with_seqloom(run: str, file: str, precision: str) -> list[Any]:
    """Return the tokens a second of one long answer, the file's answers, and their seconds."""
    import seqloom

    model = seqloom.load(run, "cpu", {"decode.precision": precision})
    model._assets.stop_ids, stops = set(), model._assets.stop_ids
    rate = _best_rate(lambda: model.generate(STORY, length=STORY_TOKENS, temperature=0))
    model._assets.stop_ids = stops
    records = records_in(file)
    return [rate, *_timed(lambda: model.complete(records, length=ANSWER_TOKENS, temperature=0))]


def generate_with_transformers(folder: str, file: str, precision: str, *levers: str) -> list[Any]:
    """The file goes in batches sorted by length. `compile` is for the one prompt."""
    import torch
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, precision))

    def generate(prompts: list[str], **options: Any) -> list[str]:
        inputs = tokenizer.apply_chat_template(
            list(map(chat_of, prompts)),
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        ids = model.generate(**inputs, do_sample=False, **options)
        return tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], True)

    def answer_all(size: int) -> list[str]:
        prompts = [record["prompt"] for record in records_in(file)]
        ordered, answers = sorted(prompts, key=len), {}
        for first in range(0, len(prompts), size):
            some = ordered[first : first + size]
            answers.update(zip(some, generate(some, max_new_tokens=ANSWER_TOKENS), strict=True))
        return [answers[prompt] for prompt in prompts]

    options: dict[str, Any] = dict.fromkeys(["min_new_tokens", "max_new_tokens"], STORY_TOKENS)
    if "compile" in levers:
        options |= {"cache_implementation": "static", "compile_config": hf.CompileConfig(mode=None)}
        options["compile_config"]._compile_all_devices = True
    rate = _best_rate(lambda: generate([STORY], **options))
    return [rate] if "compile" in levers else [rate, *_timed(lambda: answer_all(int(levers[0])))]


def generate_with_llama_cpp(model: str, file: str, slots: str) -> list[Any]:
    """Its server takes the file's prompts at once, in that many slots that reuse what they read."""
    with _server(model, "--parallel", "1") as ask:
        story = ask("apply-template", {"messages": chat_of(STORY)})
        story |= {"n_predict": STORY_TOKENS, "temperature": 0, "top_k": 1, "ignore_eos": True}
        rate = _best_rate(lambda: ask("completion", story | {"cache_prompt": False}))
    with _server(model, "--parallel", slots, "--ctx-size", str(512 * int(slots))) as ask:
        chats = ({"messages": chat_of(record["prompt"])} for record in records_in(file))
        prompts = [ask("apply-template", chat)["prompt"] for chat in chats]
        ids = [ask("tokenize", {"content": x, "add_special": True})["tokens"] for x in prompts]
        options = {"prompt": prompts, "n_predict": ANSWER_TOKENS, "temperature": 0, "top_k": 1}
        answers, seconds = _timed(lambda: [x["content"] for x in ask("completion", options)])
    return [rate, answers, seconds, ids]


@contextmanager
def _server(model: str, *options: str) -> Iterator[Callable[[str, Any], Any]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(path: str, body: Any) -> Any:
        request = Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode())
        with build_opener(ProxyHandler({})).open(request) as response:
            return json.load(response)

    command = ["llama-server", "-m", model, "--port", str(port), "--threads", str(CORES), *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask("tokenize", {"content": "a"})
                    break
                time.sleep(0.2)
            yield ask
        finally:
            server.terminate()


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def _best_rate(write_story: Callable[[], Any]) -> float:
    """The first of three tries warms up. Each has to read the prompt too."""
    return STORY_TOKENS / min(_timed(write_story)[1] for _ in range(3))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
