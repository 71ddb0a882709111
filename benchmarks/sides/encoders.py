"""The jobs of `encoders.py` and `tuning.py`. Each imports its own library, and prints JSON."""

import json
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

WARM_UP_TEXTS = 200
WARM_UP_UPDATES = 5


def read(path: str | Path) -> tuple[list[str], list[str]]:
    """Return the texts and the labels of one of Banking77's tables."""
    rows = [line.split("\t") for line in Path(path).read_text("utf-8").splitlines()[1:]]
    return [text for text, _ in rows], [label for _, label in rows]


def texts_a_second(embed: Callable[[list[str]], Any], table: str, out: str) -> float:
    """Time everything from the strings to the matrix."""
    texts, _ = read(table)
    embed(texts[:WARM_UP_TEXTS])
    started = time.perf_counter()
    vectors = embed(texts)
    seconds = time.perf_counter() - started
    np.save(out, vectors)
    return len(texts) / seconds


def embed_with_seqloom(model: str, table: str, out: str) -> float:
    import seqloom

    return texts_a_second(seqloom.load(model, "cpu").embed, table, out)


def embed_with_peer(model: str, table: str, out: str, *batch_sizes: str) -> float:
    from sentence_transformers import SentenceTransformer

    encode = SentenceTransformer(model, device="cpu").encode
    return max(texts_a_second(partial(encode, batch_size=int(x)), table, out) for x in batch_sizes)


def train_with_peer(name: str, folder: str, minutes: str, lr: str, out: str) -> list[float]:
    """Return the dev and test accuracies after so many minutes of updates.

    The peer gets frozen word embeddings, label smoothing and batches sorted by length. Its linear
    schedule follows the clock, and it spends none of its minutes on validation.
    """
    import torch
    import transformers as hf

    splits = {split: read(Path(folder, f"{split}.tsv")) for split in ("train", "dev", "test")}
    labels = sorted(set(splits["train"][1]))
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    examples = {
        split: [
            {**tokenizer(text), "label": labels.index(label)}
            for text, label in zip(*columns, strict=True)
        ]
        for split, columns in splits.items()
    }
    hf.set_seed(0)
    model = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(labels))
    model.get_input_embeddings().requires_grad_(False)
    groups = [
        {"params": [x for x in model.base_model.parameters() if x.requires_grad]},
        {"params": model.classifier.parameters(), "lr": 0.004},
    ]
    optimizer = torch.optim.AdamW(groups, float(lr), weight_decay=0.01, fused=True)
    started = time.monotonic()

    def spent() -> float:
        return (time.monotonic() - started) / 60 / float(minutes)

    class Budget(hf.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            nonlocal started
            started = time.monotonic()

        def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            control.should_training_stop = spent() >= 1

    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda _: max(min(spent() / 0.06, (1 - spent()) / 0.94), 0)
    )
    arguments = hf.TrainingArguments(
        out,
        num_train_epochs=1000,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=32,
        train_sampling_strategy="group_by_length",
        label_smoothing_factor=0.1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = hf.Trainer(
        model,
        arguments,
        train_dataset=examples["train"],
        processing_class=tokenizer,
        optimizers=(optimizer, schedule),
        callbacks=[Budget()],
    )
    trainer.train()
    results = (trainer.predict(examples[split]) for split in ("dev", "test"))
    return [float((x.predictions.argmax(1) == x.label_ids).mean()) for x in results]


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def tune_with_seqloom(
    name: str, table: str, seconds: str, out: str, tune: str = "auto"
) -> list[float]:
    """Return the tokens a second, and the peak memory of the whole run."""
    import seqloom

    given = {"data.train": table, "data.valid": few_rows(table, out), "train.init_from": name}
    given["train.tune"] = tune
    given |= {"train.minutes": float(seconds) / 60, "train.log_every": WARM_UP_UPDATES}
    run = seqloom.train("classify", Path(out, "run"), given)
    events = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    _, first, *_, last = (event for event in events if event["event"] == "train")
    return [(last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"]), peak_bytes()]


def few_rows(table: str, out: str) -> Path:
    lines = Path(table).read_text("utf-8").splitlines(keepends=True)
    (path := Path(out, "few.tsv")).write_text("".join(lines[::100]), "utf-8")
    return path


def tune_with_peer(name: str, table: str, seconds: str, out: str, *options: str) -> list[float]:
    """Its `levers` are batches as large as ours and sorted by length, frozen word embeddings, the
    fused optimiser and no dropout of attention. A number is another batch, and `lora` is PEFT's on
    weights in bfloat16. It saves its model, as seqloom does."""
    import transformers as hf

    texts, labels = read(table)
    names = sorted(set(labels))
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    rows = zip(tokenizer(texts)["input_ids"], labels, strict=True)
    examples = [{"input_ids": ids, "label": names.index(label)} for ids, label in rows]
    has_levers = "levers" in options
    changes = {"attention_probs_dropout_prob": 0.0} if has_levers else {}
    model = hf.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(names), **changes
    )
    model.get_input_embeddings().requires_grad_(not has_levers)
    layers = model.base_model.encoder.layer
    if "lora" in options:
        import peft

        config = peft.LoraConfig(task_type="SEQ_CLS", r=16, target_modules="all-linear")
        model = peft.get_peft_model(model.bfloat16(), config, autocast_adapter_dtype=False)
    batch = next(filter(str.isdigit, options), 32 if model.config.hidden_size < 512 else 48)
    levers = {
        "per_device_train_batch_size": int(batch),
        "train_sampling_strategy": "group_by_length",
        "optim": "adamw_torch_fused",
        "bf16": "bf16" in options,
    }
    if "compile" in options:  # a layer at a time and for any shape, so that it compiles once
        for layer in layers:
            layer.compile(dynamic=True)
    warm_up = WARM_UP_UPDATES * (4 if "compile" in options else 1)
    ends: list[float] = []
    tokens: list[int] = []

    class Counting(hf.Trainer):
        def training_step(self, model: Any, inputs: Any, *others: Any) -> Any:
            tokens.append(int(inputs["attention_mask"].sum()))
            return super().training_step(model, inputs, *others)

    class Budget(hf.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            ends.append(time.monotonic())
            timed = ends[warm_up - 1 :]
            control.should_training_stop = bool(timed) and timed[-1] - timed[0] > float(seconds)

    arguments = hf.TrainingArguments(
        out, use_cpu=True, disable_tqdm=True, save_strategy="no", **(levers if has_levers else {})
    )
    trainer = Counting(
        model, arguments, train_dataset=examples, processing_class=tokenizer, callbacks=[Budget()]
    )
    trainer.train()
    trainer.save_model()
    return [sum(tokens[warm_up:]) / (ends[-1] - ends[warm_up - 1]), peak_bytes()]


def score_with_seqeval(conll: str, predictions: str) -> float:
    """Return the entity F1 of a file that has a line of tags for each sentence."""
    from seqeval.metrics import f1_score

    rows = map(str.split, Path(conll).read_text("utf-8").split("\n"))
    true = [[row[-1] for row in own] for is_word, own in groupby(rows, bool) if is_word]
    return f1_score(true, list(map(str.split, Path(predictions).read_text("utf-8").splitlines())))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
