"""The loss, the metrics and the validation decoding of both translation models."""

from collections.abc import Mapping

from torch import Tensor

from seqloom.data.tokenizers import Tokenizer
from seqloom.nn.stages import State
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.sums import Sums
from seqloom.tasks.inference import decoding_arithmetic, truncate
from seqloom.tasks.metrics import perplexity
from seqloom.tasks.translation.corpus import PairBatch, Pairs
from seqloom.tasks.translation.model import EncoderDecoder
from seqloom.tasks.translation.search import search
from seqloom.tasks.translation.settings import SOURCE_LIMIT, TranslationSettings
from seqloom.training.task import Decoded, Metrics, Task


class TranslationTask(Task[EncoderDecoder]):
    """Minimises the smoothed cross-entropy of the targets, and reports the plain one and BLEU."""

    objective = {"smoothed_loss": "tokens"}
    higher_is_better = ("bleu",)

    def __init__(
        self, model: EncoderDecoder, tokenizer: Tokenizer, settings: TranslationSettings
    ) -> None:
        super().__init__(model)
        self.tokenizer = tokenizer
        self.smoothing = settings.train.label_smoothing
        self.decoding = settings.decode

    def loss(self, batch: PairBatch, state: State) -> tuple[Sums, State]:
        return self.criterion(self.model(batch), batch), {}

    def criterion(self, output: Tensor, batch: PairBatch) -> Sums:
        loss = self.model.output.cross_entropy(output, batch.targets, self.smoothing)
        return {"smoothed_loss": loss.total, "loss": loss.per_row.sum()}

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        tokens = sums["tokens"]
        metrics = super().metrics(sums)
        metrics["perplexity"] = perplexity(sums["loss"] / tokens)
        if self.smoothing:
            metrics["smoothed_loss"] = sums["smoothed_loss"] / tokens
        metrics["unknown_share"] = sums["unknown"] / (tokens + sums["sources"])
        return metrics

    def decode(self, dataset: Pairs, lanes: Lanes, final: bool) -> Decoded:
        from seqloom.tasks.translation.bleu import bleu  # sacreBLEU is slow to import

        beam = self.decoding.beam if final else self.decoding.valid_beam
        if not beam:
            return Decoded()
        sources = truncate(dataset.source_ids(), SOURCE_LIMIT, 1, dataset.encoded.text.name)
        with decoding_arithmetic(self.model, self.decoding).in_use():
            ranked = search(
                self.model,
                self.tokenizer,
                sources,
                self.decoding,
                beam=beam,
                batch_size=dataset.batch.eval_size,
                lanes=lanes,
            )
        translations = [self.tokenizer.decode(hypotheses[0].ids) for hypotheses in ranked]
        references = [list(map(self.tokenizer.as_reference, lines)) for lines in dataset.references]
        result = bleu(translations, references, self.decoding.bleu, self.decoding.lower_case)
        metrics: Metrics = {"bleu": result.score}
        if final:
            metrics["chrf"] = result.chrf
        metrics["bleu_signature"] = result.signature
        return Decoded(metrics, translations)
