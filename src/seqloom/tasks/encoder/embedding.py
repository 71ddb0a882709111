"""What every loaded model with BERT's encoder can do: turn texts into vectors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from seqloom.data.layout import Ids, Indices, RowMajor
from seqloom.errors import InputError, first_few, log
from seqloom.files import read_json, read_json_object, read_optional_object
from seqloom.kernels.devices import take, to_device
from seqloom.tasks.builder import A, Bundle, M, S
from seqloom.tasks.encoder.model import SequenceBatch, marked, shortened
from seqloom.tasks.loaded import LoadedModel, inference, map_batched, normalise_lines

R = TypeVar("R")

POOLING_FILES = ["modules.json", "sentence_bert_config.json", "*Pooling/config.json"]
"""Where a model of sentence-transformers says how it pools."""

_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")
_OLD_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POSITIONS = 4096  # of a batch, so that what the layers hand on stays in the cache


def _reduced(x: Tensor, layout: RowMajor, how: str) -> Tensor:
    rows = to_device(layout.rows, x.device)[:, None].expand_as(x)
    empty = x.new_empty(len(layout.lengths), x.shape[1])
    return empty.scatter_reduce_(0, rows, x, how, include_self=False)


def _weighted_sum(x: Tensor, layout: RowMajor, weights: object) -> Tensor:
    return _reduced(x * x.new_tensor(weights)[:, None], layout, "sum")


_MODES: dict[str, Callable[[Tensor, RowMajor], Tensor]] = {
    "cls": lambda x, layout: take(x, layout.offsets[:-1]),
    "lasttoken": lambda x, layout: take(x, layout.offsets[1:] - 1),
    "max": lambda x, layout: _reduced(x, layout, "amax"),
    "mean": lambda x, layout: _reduced(x, layout, "mean"),
    "mean_sqrt_len_tokens": lambda x, layout: _weighted_sum(
        x, layout, layout.lengths[layout.rows] ** -0.5
    ),
    "weightedmean": lambda x, layout: _weighted_sum(
        x, layout, 2 * (layout.times + 1) / (layout.lengths * (layout.lengths + 1))[layout.rows]
    ),
}


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    """Their results are joined side by side."""
    max_length: int | None = None
    lower_case: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the configuration of sentence-transformers, if the folder has one."""
        path = folder / "modules.json"
        if not path.is_file():
            return cls()
        try:
            folders = {x["type"].rpartition(".")[2]: Path(x["path"]).name for x in read_json(path)}
            if unknown := folders.keys() - _KNOWN_MODULES:
                raise InputError(f"{path} has a {min(unknown)} module, which `embed` cannot apply")
            path = folder / folders["Pooling"] / "config.json"
            config = read_json_object(path)
            old = [mode for key, mode in _OLD_KEYS.items() if config.get(key)]
            given = config.get("pooling_mode") or old or "mean"
            modes = (given,) if isinstance(given, str) else tuple(given)
            if unknown := set(modes) - _MODES.keys():
                raise InputError(f"{path}: `embed` does not know the pooling {unknown.pop()!r}")
            path = folder / "sentence_bert_config.json"
            options = read_optional_object(path)
            path = folder / "tokenizer_config.json"  # where newer versions keep the limit
            of_tokenizer = read_optional_object(path)
            longest = options.get("max_seq_length") or of_tokenizer.get("model_max_length")
            return cls(modes, longest and max(int(longest), 3), bool(options.get("do_lower_case")))
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not as sentence-transformers writes it") from error

    def __call__(self, x: Tensor, layout: RowMajor) -> Tensor:
        """Map (positions, width) to a vector of length 1 for each sequence."""
        return F.normalize(torch.cat([_MODES[mode](x, layout) for mode in self.modes], dim=1))


class LoadedEncoder(LoadedModel[S, A, M]):
    def embed(self, lines: Iterable[str], *, first_line: int = 1) -> NDArray[np.float32]:
        """Return a vector of length 1 for each line, as (lines, width)."""
        bundle: Bundle = self._bundle
        pooling = self._pooling()
        texts = [[line.lower() if pooling.lower_case else line] for line in normalise_lines(lines)]
        positions = bundle.settings.model.positions
        sequences = self._marked(texts, min(pooling.max_length or positions, positions), first_line)
        vectors = run_encoder(
            bundle, sequences, lambda x, batch: pooling(x, batch.layout).numpy(force=True)
        )
        width = bundle.settings.model.width * len(pooling.modes)
        return np.array(vectors, np.float32).reshape(len(texts), width)

    def _pooling(self) -> Pooling:
        return Pooling()

    def _marked(self, texts: Sequence[list[str]], longest: int, first_line: int) -> list[Ids]:
        """Make a sequence of each text or pair, and say how many had to be shortened."""
        bundle: Bundle = self._bundle
        tokenizer = bundle.assets.tokenizer
        whole = tokenizer.encode_groups(texts)
        cut = [shortened(parts, longest) for parts in whole]
        if lines := [first_line + index for index in range(len(cut)) if cut[index] != whole[index]]:
            log.warning(
                "%s of the texts had more than %d tokens, and lost their ends: line %s",
                f"{len(lines):,}",
                longest,
                first_few(lines),
            )
        return [marked(parts, tokenizer) for parts in cut]


def run_encoder(
    bundle: Bundle, sequences: Sequence[Ids], read: Callable[[Tensor, SequenceBatch], Iterable[R]]
) -> list[R]:
    """Run the encoder on marked sequences. `read` makes each one's result of a batch's output."""

    def run(items: Indices) -> Any:
        batch = SequenceBatch.of([sequences[item] for item in items])
        return read(bundle.model(batch), batch)

    lengths = list(map(len, sequences))
    with inference(bundle.model) as lanes:
        return map_batched(run, lengths, bundle.settings.batch.eval_size, lanes, _POSITIONS)
