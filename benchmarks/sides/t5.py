"""The sides of `tuned_translation.py`. Each imports its own library, and prints JSON."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

PREFIX = "translate English to German: "
WARM_UP_UPDATES = 3


def tune_with_peer(
    name: str, pairs: str, seconds: str, out: str, size: str, *options: str
) -> float:
    """Return the pairs a second, from the pace of its first updates over batches of all lengths.

    Its ids are made beforehand. It has batches sorted by length, frozen word embeddings, the fused
    optimiser, and no dropout.
    """
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name, dropout_rate=0.0)
    model.get_input_embeddings().requires_grad_(False)
    examples = [
        dict(tokenizer(PREFIX + x, text_target=y)) for x, y in json.loads(Path(pairs).read_text())
    ]
    pad = hf.DataCollatorForSeq2Seq(tokenizer, model)

    def tokens(own: list[Any]) -> int:
        return sum(len(x["input_ids"]) + len(x["labels"]) for x in own)

    # Sorted over the whole corpus, and then shuffled, the batches have the least padding.
    examples.sort(key=lambda x: tokens([x]))
    batches = [examples[start : start + int(size)] for start in range(0, len(examples), int(size))]
    counts, ends = [], []

    def collate(own: list[Any]) -> Any:
        counts.append(tokens(own[0]))
        return pad(own[0])

    class Budget(hf.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            ends.append(time.monotonic())
            timed = ends[WARM_UP_UPDATES - 1 :]
            control.should_training_stop = bool(timed) and timed[-1] - timed[0] > float(seconds)

    arguments = hf.Seq2SeqTrainingArguments(
        out,
        per_device_train_batch_size=1,
        optim="adamw_torch_fused",
        bf16="bf16" in options,
        use_cpu=True,
        disable_tqdm=True,
        save_strategy="no",
        remove_unused_columns=False,
    )
    hf.Seq2SeqTrainer(model, arguments, collate, batches, callbacks=[Budget()]).train()
    share = sum(counts[WARM_UP_UPDATES : len(ends)]) / tokens(examples)
    return share * len(examples) / (ends[-1] - ends[WARM_UP_UPDATES - 1])


def translate_with_seqloom(name: str, source: str, precision: str, beam: str) -> list[Any]:
    import seqloom

    model = seqloom.load(name, "cpu", {"decode.precision": precision, "data.target": "de"})
    return _timed(lambda lines: model.translate(lines, beam=int(beam)), source)


def convert_for_peer(name: str, out: str) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(name).convert(out)


def translate_with_peer(
    name: str, source: str, precision: str, beam: str, folder: str, *levers: str
) -> list[Any]:
    """It has a worker for each core and packed weights."""
    os.environ |= {"CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"} | (
        {"CT2_USE_MKL": "1"} if levers else {}
    )
    import ctranslate2
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(name)
    cores = len(os.sched_getaffinity(0))
    model = ctranslate2.Translator(
        folder, compute_type=precision, inter_threads=cores, intra_threads=1
    )

    def translate(lines: list[str]) -> list[str]:
        sources = [x.tokens for x in tokenizer.encode_batch([PREFIX + line for line in lines])]
        limit = 2 * max(map(len, sources)) + 10
        found = model.translate_batch(
            sources, beam_size=int(beam), max_batch_size=32, max_decoding_length=limit
        )
        return tokenizer.decode_batch(
            [list(map(tokenizer.token_to_id, x.hypotheses[0])) for x in found]
        )

    return _timed(translate, source)


def _timed(translate: Any, source: str) -> list[Any]:
    lines = Path(source).read_text("utf-8").splitlines()
    translate(lines[:64])
    started = time.perf_counter()
    return [translate(lines), len(lines) / (time.perf_counter() - started)]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
