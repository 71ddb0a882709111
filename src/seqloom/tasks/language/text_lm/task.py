"""The loss and the metrics of `text-lm`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from seqloom.files import json_line
from seqloom.kernels.cpu.products import LARGE
from seqloom.kernels.devices import take
from seqloom.kernels.loss import Loss
from seqloom.nn.stages import State
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.machine import return_freed_memory
from seqloom.parallel.micro_batches import Sums
from seqloom.search.sampling import Sampling
from seqloom.settings.schema import Flat
from seqloom.tasks.language.settings import TextSettings
from seqloom.tasks.language.text import loss_by_counts, unigram_loss
from seqloom.tasks.language.text_lm.answering import Answerer
from seqloom.tasks.language.text_lm.chats import Chats
from seqloom.tasks.language.text_lm.model import TextModel
from seqloom.tasks.language.text_lm.reading import stack_of
from seqloom.tasks.language.text_lm.windows import PackedText, WindowBatch
from seqloom.tasks.loaded import decoding_arithmetic
from seqloom.training.task import Decoded, Metrics, Task, bits, perplexity

OF_CHATS = ("token_accuracy", "exact_match")
"""The metrics that text lacks."""

_SPARE_TOKENS = 16  # by which an answer may be longer than its reference, before it is cut


class TextTask(Task[TextModel]):
    """Predicts each next token of a text, or of the answers in a chat."""

    higher_is_better = OF_CHATS
    later_wins_ties = True

    def __init__(self, model: TextModel, settings: TextSettings) -> None:
        super().__init__(model)
        self._settings = settings

    @cached_property
    def _is_large(self) -> bool:
        return sum(map(Tensor.numel, self.model.parameters())) > LARGE

    def after_update(self) -> None:
        """Holes in the heap would grow to gigabytes, and mapping memory anew costs little here."""
        if self._is_large:
            return_freed_memory()

    def calibrate(self, valid: PackedText | Chats, lanes: Lanes) -> Flat:
        if isinstance(valid, Chats) or self._settings.decode.lines_apart != "auto":
            return {}
        whole = replace(valid.text, examples=valid.text.corpora.index)
        has_single_lines = 1 < len(whole.first_lines_of_documents()) == len(whole.examples.items)
        return {"decode.lines_apart": True} if has_single_lines else {}

    def loss(self, batch: WindowBatch, state: State) -> tuple[Sums, State]:
        return self.criterion(self.model(batch), batch), {}

    def criterion(self, output: Tensor, batch: WindowBatch) -> Sums:
        loss = self.cross_entropy(output, batch)
        return {"loss": loss.total, "correct": loss.correct.sum()}

    def cross_entropy(self, output: Tensor, batch: WindowBatch) -> Loss:
        scored = output if len(batch.scored) == len(output) else take(output, batch.scored)
        return self.model.output.cross_entropy(scored, batch.targets)

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        metrics = super().metrics(sums) | {
            "perplexity": perplexity(sums["loss"] / sums["tokens"]),
            "bits_per_byte": bits(sums["loss"] / sums["bytes"]),
        }
        if "chats" in sums:
            metrics["token_accuracy"] = sums["correct"] / sums["tokens"]
        return metrics

    def decode(self, dataset: PackedText | Chats, lanes: Lanes, final: bool) -> Decoded:
        is_wanted = final or self._settings.train.metric == "exact_match"
        if not isinstance(dataset, Chats) or not is_wanted:
            return Decoded()
        rows = self.answer(dataset, len(dataset.items), lanes)
        matches = sum(answer.strip() == reference.strip() for _, reference, answer in rows)
        lines = [json_line({"completion": answer}) for *_, answer in rows]
        return Decoded({"exact_match": matches / len(rows)}, lines)

    def answer(self, chats: Chats, count: int, lanes: Lanes) -> list[tuple[str, str, str]]:
        """Give the first chats' prompts and last answers, and the model's likeliest answers."""
        tokenizer = chats.encoded.tokenizer
        prompts, references = (side[:count] for side in chats.last_turns())
        limits = [len(reference) + _SPARE_TOKENS for reference in references]
        with decoding_arithmetic(self.model, self._settings.decode).in_use():
            stack = stack_of(self.model)
            answerer = Answerer(self.model, stack, tokenizer, Sampling(temperature=0))
            answers = answerer.answer_all(prompts, limits, chats.batch.eval_size, lanes)
        return [
            (tokenizer.decode(prompt), tokenizer.decode(reference), tokenizer.decode(answer.ids))
            for prompt, reference, answer in zip(prompts, references, answers, strict=True)
        ]

    def baselines(self, train: PackedText | Chats, valid: PackedText | Chats) -> Metrics:
        if isinstance(train, Chats) and isinstance(valid, Chats):
            return {"unigram_loss": loss_by_counts(train.answer_counts, valid.answer_counts)}
        if isinstance(train, Chats) or isinstance(valid, Chats):
            return {}
        return {"unigram_loss": unigram_loss(train.text, valid.text)}
