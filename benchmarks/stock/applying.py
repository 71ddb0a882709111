"""The peers of `commands.py`. Each runs an export of the same model, from the items to the answers.

A peer is made from a run and an empty folder, and has a function for each way to set its levers.
"""

import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ctranslate2
import kaldi_native_io
import numpy as np
import onnxruntime
import torch
import transformers
from common.jobs import Encoding
from sentencepiece import SentencePieceProcessor
from sides.ctranslate2 import translate
from sides.onnx_runtime import Encoder
from tokenizers import Tokenizer

from seqloom.api.loading import export_model
from seqloom.data.plans import similar_lengths
from seqloom.data.tokenizers import KINDS
from seqloom.parallel.machine import usable_threads
from seqloom.search.sampling import Sampling
from seqloom.tasks.speech.ctc.onnx_script import Recognizer

Ways = list[Callable[[list[Any]], Any]]

THREADS = usable_threads()
WORKERS = sorted({1, THREADS})
"""One with all the threads, or one for each."""

os.environ["CT2_PACKED_GEMM"] = "1"
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _exported(run: Path, runtime: str, folder: Path) -> Path:
    export_model(run, runtime, folder / runtime)
    return folder / runtime


def _spread(workers: int) -> dict[str, int]:
    return {"inter_threads": workers, "intra_threads": THREADS // workers}


def _session(exported: Path, workers: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS // workers
    return onnxruntime.InferenceSession(exported / "model.onnx", options)


@cache
def _mapper(workers: int) -> Callable[..., Iterator[Any]]:
    return ThreadPoolExecutor(workers).map if workers > 1 else map


def _zero_state(session: Any, rows: int) -> Any:
    layers, _, size = session.get_inputs()[1].shape
    return np.zeros((layers, rows, size), np.float32)


def _streaming(exported: Path, answer: Callable[..., Any]) -> Ways:
    """Run a recurrent graph on padded batches of sequences of like length."""

    def run(session: Any, workers: int, positions: int, sequences: list[Any]) -> list[Any]:
        def one_batch(items: Any) -> Any:
            first = sequences[items[0]]
            grid = np.zeros((len(items), *first.shape), first.dtype)
            for row, item in zip(grid, items, strict=True):
                row[: len(sequences[item])] = sequences[item]
            inputs = {session.get_inputs()[0].name: grid, "state": _zero_state(session, len(items))}
            found = zip(session.run(None, inputs)[0], items, strict=True)
            return [answer(rows, sequences[item]) for rows, item in found]

        batches = similar_lengths(list(map(len, sequences)), len(sequences), positions)
        return list(_mapper(workers)(one_batch, batches))

    return [partial(run, _session(exported, x), x, size) for x in WORKERS for size in (256, 2048)]


def _translators(run: Path, folder: Path) -> tuple[Any, list[Any]]:
    exported = _exported(run, "ctranslate2", folder)
    pieces = SentencePieceProcessor(str(exported / "sentencepiece.model"))
    return pieces, [ctranslate2.Translator(str(exported), **_spread(x)) for x in WORKERS]


def translating(run: Path, folder: Path) -> Ways:
    pieces, translators = _translators(run, folder)
    return [partial(translate, x, pieces) for x in translators]


def scoring_pairs(run: Path, folder: Path) -> Ways:
    pieces, translators = _translators(run, folder)

    def score(translator: Any, size: int, lines: list[str]) -> list[float]:
        sides = zip(*(line.split("\t") for line in lines), strict=True)
        encoded = (pieces.encode(list(side), out_type=str) for side in sides)
        return [sum(x.log_probs) for x in translator.score_batch(*encoded, max_batch_size=size)]

    return [partial(score, x, size) for x in translators for size in (16, 64)]


def scoring_words(run: Path, folder: Path) -> Ways:
    """The graph has no neural cache."""
    words = KINDS["words"].load(exported := _exported(run, "onnx", folder))

    def total(rows: Any, inputs: Any) -> float:
        return rows[np.arange(len(inputs)), np.roll(inputs, -1)].sum()

    def score(way: Callable[..., Any], lines: list[str]) -> Any:
        return way([np.array([words.end_id, *ids]) for ids in words.encode(lines)])

    return [partial(score, way) for way in _streaming(exported, total)]


def generating_words(run: Path, folder: Path) -> Ways:
    """It draws by seqloom's own function."""
    words = KINDS["words"].load(exported := _exported(run, "onnx", folder))

    def generate(session: Any, items: list[Any]) -> str:
        (ids,), state = words.encode(["the"]), _zero_state(session, 1)
        tokens, generator, sampling = [words.end_id, *ids], np.random.default_rng(0), Sampling()
        for _ in items:
            found, state = session.run(None, {"tokens": np.array([tokens]), "state": state})
            ids += (tokens := [sampling.draw(found[0, -1], generator)])
        return words.decode(ids)

    return [partial(generate, _session(exported, x)) for x in WORKERS]


def _generators(run: Path, folder: Path) -> tuple[Any, int, list[Any]]:
    exported, converted = _exported(run, "transformers", folder), str(folder / "converted")
    # The converter needs attention to have biases, which start at zero.
    model = transformers.AutoModelForCausalLM.from_pretrained(exported, attention_bias=True)
    model.save_pretrained(exported)
    ctranslate2.converters.TransformersConverter(str(exported)).convert(converted)
    config = json.loads(Path(converted, "config.json").read_text())
    Path(converted, "config.json").write_text(json.dumps(config | {"unk_token": "<unk>"}))
    context = model.config.max_position_embeddings
    generators = [ctranslate2.Generator(converted, **_spread(x)) for x in WORKERS]
    return Tokenizer.from_file(str(exported / "tokenizer.json")), context, generators


def scoring_text(run: Path, folder: Path, is_one_text: bool = False) -> Ways:
    """Of one text, it moves a window by half its length, as seqloom does."""
    tokenizer, context, generators = _generators(run, folder)

    def score(generator: Any, size: int, lines: list[str]) -> list[float]:
        texts = [x.tokens for x in tokenizer.encode_batch([f"{line}\n" for line in lines])]
        if is_one_text:
            whole, half = [token for own in texts for token in own[1:]], context // 2
            texts = [whole[x : x + context] for x in range(0, max(len(whole) - half, 1), half)]
        found = generator.score_batch(texts, max_batch_size=size, batch_type="tokens")
        return [sum(x.log_probs) for x in found]

    return [partial(score, x, size) for x in generators for size in (512, 2048)]


def generating_text(run: Path, folder: Path) -> Ways:
    """When its context is full it goes on from the last half, as seqloom does."""
    tokenizer, context, generators = _generators(run, folder)

    def generate(generator: Any, items: list[Any]) -> str:
        tokens = tokenizer.encode("the").tokens
        end = len(tokens) + len(items)
        while len(tokens) < end:
            prompt = tokens[-context // 2 :]
            length = min(context - len(prompt), end - len(tokens))
            options = {"sampling_topk": 0, "include_prompt_in_result": False, "end_token": []}
            (found,) = generator.generate_batch([prompt], max_length=length, **options)
            tokens += found.sequences[0]
        return tokenizer.decoder.decode(tokens)

    return [partial(generate, x) for x in generators]


def scoring_frames(run: Path, folder: Path) -> Ways:
    """Its items are the places of matrices in Kaldi's archives."""

    def score(way: Callable[..., Any], places: list[str]) -> Any:
        return way([kaldi_native_io.FloatMatrix.read(place).numpy() for place in places])

    ways = _streaming(_exported(run, "onnx", folder), lambda rows, frames: rows[: len(frames)])
    return [partial(score, way) for way in ways]


def transcribing(run: Path, folder: Path) -> Ways:
    """This is the script that the export has, which searches greedily."""
    exported = _exported(run, "onnx", folder)

    def transcribe(recognizer: Recognizer, workers: int, clips: list[Any]) -> list[str]:
        return list(_mapper(workers)(recognizer.transcribe, [file for file, _ in clips]))

    ways: Ways = []
    for workers in WORKERS:
        recognizer = Recognizer(exported)
        recognizer.model = _session(exported, workers)
        ways.append(partial(transcribe, recognizer, workers))
    return ways


def filling_masks(run: Path, folder: Path) -> Ways:
    """It takes logits only at the masks, in batches of like length."""
    exported = _exported(run, "transformers", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    model = transformers.AutoModelForMaskedLM.from_pretrained(exported)

    @torch.inference_mode()
    def fill(size: int, lines: list[str]) -> list[Any]:
        guesses = []
        for items in similar_lengths(list(map(len, lines)), size):
            inputs = tokenizer([lines[x] for x in items], padding=True, return_tensors="pt")
            at_masks = model.bert(**inputs)[0][inputs["input_ids"] == tokenizer.mask_token_id]
            best = model.cls(at_masks).softmax(1).topk(5).indices
            guesses += map(tokenizer.convert_ids_to_tokens, best.tolist())
        return guesses

    return [partial(fill, size) for size in (64, 256)]


def encoding(verb: str, run: Path, folder: Path) -> Ways:
    """These are the ways of `speed.py`'s peer, in float32."""
    job = Encoding(verb, "short", "float32")
    job.prepare(folder, rounds=0)
    told = (side.options | {"folder": folder} for side in job.peers[0].ways.values())
    return [Encoder(SimpleNamespace(threads=THREADS, **options)) for options in told]
