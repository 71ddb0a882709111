"""The peers of `recognition.py`. Each imports its own library, and prints JSON."""

import csv
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

BATCH = 8
WARM_UP_UPDATES = 2
MOST_UTTERANCES = 400


def tune_with_peer(name: str, table: str, seconds: str, out: str, *options: str) -> float:
    """Return the seconds that an epoch takes at the pace of its first updates.

    Its features are made beforehand. It has frozen word embeddings, the fused optimiser, PyTorch's
    fused attention, and neither augmentation nor checkpointing of activations.
    """
    import soundfile
    import torch
    import transformers as hf

    rows = list(csv.DictReader(Path(table).read_text("utf-8").splitlines(), delimiter="\t"))
    processor = hf.WhisperProcessor.from_pretrained(name, language="nl", task="transcribe")
    model = hf.WhisperForConditionalGeneration.from_pretrained(name, attn_implementation="sdpa")
    model.get_input_embeddings().requires_grad_(False)
    examples = []
    for row in rows[:MOST_UTTERANCES]:
        samples, rate = soundfile.read(Path(table).parent / row["path"])
        features = processor(samples, sampling_rate=rate, return_tensors="pt").input_features[0]
        labels = torch.tensor(processor.tokenizer(row["text"]).input_ids[1:])
        examples.append({"input_features": features, "labels": labels})

    def collate(batch: list[dict[str, Any]]) -> dict[str, Any]:
        labels = torch.nn.utils.rnn.pad_sequence([x["labels"] for x in batch], True, -100)
        return {
            "input_features": torch.stack([x["input_features"] for x in batch]),
            "labels": labels,
        }

    ends: list[float] = []

    class Budget(hf.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            ends.append(time.monotonic())
            timed = ends[WARM_UP_UPDATES - 1 :]
            control.should_training_stop = bool(timed) and timed[-1] - timed[0] > float(seconds)

    arguments = hf.Seq2SeqTrainingArguments(
        out,
        per_device_train_batch_size=BATCH,
        optim="adamw_torch_fused",
        bf16="bf16" in options,
        use_cpu=True,
        disable_tqdm=True,
        save_strategy="no",
    )
    hf.Seq2SeqTrainer(model, arguments, collate, examples, callbacks=[Budget()]).train()
    updates = len(ends) - WARM_UP_UPDATES
    return (ends[-1] - ends[WARM_UP_UPDATES - 1]) / updates * len(rows) / BATCH


def transcribe_with_peer(model: str, language: str, way: str, *files: str) -> list[Any]:
    """Return the texts and the seconds.

    Its `levers` are a worker for each core, the language, no times, and no second tries. `batched`
    has those too, and cuts a long recording at its pauses.
    """
    from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

    cores = len(os.sched_getaffinity(0))
    workers = cores if "levers" in way else 1
    whisper = WhisperModel(
        model, compute_type="int8", cpu_threads=cores // workers, num_workers=workers
    )
    runner = BatchedInferencePipeline(whisper) if "batched" in way else whisper
    options: dict[str, Any] = {"beam_size": 1} if "greedy" in way else {}
    if way != "defaults":
        options |= {"language": language, "without_timestamps": True, "temperature": 0}

    def transcribe(sound: Any) -> str:
        return " ".join(segment.text for segment in runner.transcribe(sound, **options)[0])

    transcribe(decode_audio(files[0])[:48_000])
    started = time.perf_counter()
    with ThreadPoolExecutor(workers) as pool:
        return [list(pool.map(transcribe, files)), time.perf_counter() - started]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
