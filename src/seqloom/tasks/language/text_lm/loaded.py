"""A trained `text-lm`."""

from collections.abc import Iterator, Sequence

import numpy as np
import regex
import torch
from torch import Tensor

from seqloom.data.layout import Indices, offsets_of
from seqloom.data.tokenizers import BytePairs
from seqloom.tasks.language.loaded import Draw, LanguageModel
from seqloom.tasks.language.settings import TextSettings
from seqloom.tasks.language.text_lm.model import CachedReader, TextModel, TextTask
from seqloom.tasks.language.text_lm.windows import Windows
from seqloom.tasks.loaded import inference, map_batched

_CONTROL = regex.compile(rb"[\x00-\x08\x0b-\x1f\x7f]")


class TextLanguageModel(LanguageModel):
    """A language model of raw text. It takes any character, and lines of any length."""

    _settings: TextSettings
    _assets: BytePairs
    _model: TextModel
    _default_length = 200
    _counts_bytes = True
    _longest_line = None

    def _log_probabilities(self, encoded: list[list[int]]) -> list[float]:
        end = self._assets.end_id
        ids = np.fromiter((token for line in encoded for token in (*line, end)), np.int32)
        lines = offsets_of([len(line) + 1 for line in encoded])
        windows = Windows.overlapping(lines, self._model.context)
        task = TextTask(self._model)

        def run(items: Indices) -> list[float]:
            batch = windows.batch(items, ids)
            losses = task.cross_entropy(self._model(batch), batch).per_row
            return np.bincount(batch.layout.rows[batch.scored], losses.cpu().numpy()).tolist()

        with inference(self._model) as lanes:
            losses = map_batched(run, windows.lengths, self._settings.batch.eval_size, lanes)
        return (-np.bincount(windows.documents, losses)).tolist()

    def _continue(self, prompt: str, draw: Draw) -> Iterator[str]:
        """A space belongs to the piece after it. So one that ends the prompt is not read, but
        must begin the first piece that is drawn."""
        pieces = self._assets.pieces
        space = " " if prompt.endswith(" ") else ""
        is_control = torch.tensor([bool(_CONTROL.search(piece)) for piece in pieces])
        cannot_begin = torch.tensor([not piece.startswith(space.encode()) for piece in pieces])
        reader, end = CachedReader(self._model), self._assets.end_id

        def step(tokens: Sequence[int], banned: Tensor) -> tuple[Tensor, Tensor]:
            if self._settings.decode.lines_apart is True and end in tokens:
                reader.tokens.clear()
                tokens = tokens[len(tokens) - 1 - tokens[::-1].index(end) :]
            return reader.read(tokens).cpu().masked_fill(banned, -torch.inf), is_control

        context = self._context(prompt.removesuffix(space))
        parts = self._assets.spell(draw(step, context, is_control | cannot_begin))
        return (part if index else part.removeprefix(space) for index, part in enumerate(parts))
