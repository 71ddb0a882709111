"""SmolLM2 on WikiSQL's questions, beside PEFT, transformers and llama.cpp.

`tune` times LoRA, and `memory` trains a Llama of a billion random weights. `generate` answers with
a tuned run and with its exports, and needs llama.cpp's programs on the path. Build those for the
CPU at hand, since a package for any x86 may have no vector instructions.
"""

import argparse
import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from common.places import data
from encoders import side
from sides.causal import records_in

from seqloom.api.loading import export_model, open_model
from seqloom.formats.chats import as_prompt
from seqloom.kernels.cpu.products import Precision, fastest_precision

START = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECONDS = 20
ROUNDS = 2
PEER_BATCHES = 4, 8
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "tie_word_embeddings": True,
}
"""The shape of Llama 3.2's smallest model, which has 1.24 billion weights."""

run_side = partial(side, sys.executable, module="causal")


def first_lines(name: str, count: int, out: Path) -> Path:
    with data(name).open("rb") as file:
        out.write_bytes(b"".join(islice(file, count)))
    return out


def tune(folder: Path) -> None:
    file, valid = (
        data("wikisql/train.jsonl"),
        first_lines("wikisql/valid.jsonl", 4, folder / "v.jsonl"),
    )
    lower = ["bfloat16"] * (fastest_precision() == Precision.BFLOAT16)
    for _ in range(ROUNDS):
        settings = "train.tune=lora", f"train.minutes={(SECONDS + 5) / 60}", "train.log_every=4"
        ours, _ = run_side("tune_with_seqloom", START, file, valid, folder / "run", *settings)
        print(f"seqloom: {ours:.0f} of the answers' tokens a second", flush=True)
        for levers in lower, [*lower, "compile"]:
            for size in PEER_BATCHES:
                theirs = run_side("tune_with_peer", START, file, SECONDS, size, *levers)
                print(f"PEFT {levers}, batches of {size}: {theirs:.0f}; {ours / theirs:.2f} x")


def memory(folder: Path) -> None:
    import torch
    import transformers as hf

    config = hf.LlamaConfig(**LLAMA_1B)
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "1b")
    hf.AutoTokenizer.from_pretrained(START).save_pretrained(folder / "1b")
    file = first_lines("sotu/valid.txt", 200, folder / "train.txt")
    valid = first_lines("sotu/test.txt", 20, folder / "valid.txt")
    settings = "model.context=512", "train.steps=6", "train.log_every=1"
    rate, peak = run_side(
        "tune_with_seqloom", folder / "1b", file, valid, folder / "run", *settings
    )
    print(f"{rate:.0f} tokens a second, in {peak / 1e9:.2f} GB from loading it to the report")


def generate(folder: Path, run: Path) -> None:
    """Each peer has the best of its levers. Ours are the answers that the others are held to."""
    file, run = data("wikisql/test.jsonl"), run.resolve()
    for runtime in "transformers", "gguf":
        export_model(run, runtime, folder / runtime)
    export_model(run, "gguf", folder / "8", int8=True)
    files = {"float32": folder / "32.gguf", "bfloat16": folder / "gguf/model.gguf"}
    files["int8"] = folder / "8/model.gguf"
    widen = ["llama-quantize", files["bfloat16"], files["float32"], "F32"]
    subprocess.run(widen, check=True, capture_output=True)
    records, tokenizer = records_in(str(file)), open_model(run).assets
    ids = [tokenizer.encode_prompt(as_prompt(record, "")) for record in records]

    print("| Weights | Side | Tokens a second | The file's seconds | Same answers | Right |")
    wanted = None
    for precision, gguf in files.items():
        sides = {"seqloom": [], "llama.cpp": []}
        for slots in 8, 32:
            sides["seqloom"].append(run_side("generate_with_seqloom", run, file, precision))
            sides["llama.cpp"].append(run_side("generate_with_llama_cpp", gguf, file, slots))
        if precision != "int8":
            job = "generate_with_transformers", folder / "transformers", file, precision
            sides["transformers"] = [run_side(*job, lever) for lever in (16, 50, "compile")]
        wanted = wanted or sides["seqloom"][0][1]
        for name, tries in sides.items():
            _, answers, seconds, *_ = min((x for x in tries if x[1:]), key=lambda x: x[2])
            same = sum(x == y for x, y in zip(answers, wanted, strict=True))
            right = sum(x == y["completion"] for x, y in zip(answers, records, strict=True))
            rate = max(x[0] for x in tries)
            print(
                f"| {precision} | {name} | {rate:.1f} | {seconds:.1f} | {same} | {right} |",
                flush=True,
            )
    same = sum(x == y for x, y in zip(sides["llama.cpp"][0][3], ids, strict=True))
    print(f"llama.cpp has the same ids for {same} of the {len(ids)} prompts")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(dest="job", required=True)
    for job in tune, memory, generate:
        own = jobs.add_parser(job.__name__)
        if job is generate:
            own.add_argument("run", type=Path)
    options = vars(parser.parse_args())
    with TemporaryDirectory() as temporary:
        globals()[options.pop("job")](Path(temporary), **options)
