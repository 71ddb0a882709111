"""The rule of `model.size=auto`: from a corpus and a budget to the size of a run.

Nothing here is timed, so the same command on the same kind of machine always gets the same size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from seqloom.data.layout import Ints
from seqloom.kernels.cpu.products import Precision, fastest_precision
from seqloom.parallel.machine import usable_threads
from seqloom.settings.recipe import RecipeSettings
from seqloom.settings.schema import Flat
from seqloom.training.launch import training_devices

SIZE = "model.size"

_SHAPE = ("model.layers", "model.width", "model.heads", "model.ffn", "model.embedding")

# Nominal speeds, in cores of a CPU without bfloat16.
_BFLOAT16_CORE = 1.6
_ACCELERATOR = 50


@dataclass(frozen=True)
class CorpusSize:
    """How much training data there is, as far as is known before there is a vocabulary."""

    examples: int
    tokens: float

    @classmethod
    def of_text(cls, sizes: Ints, bytes_per_token: float) -> "CorpusSize":
        """Estimate it from the bytes of each example. Blank ones do not count."""
        return cls(max(int((sizes > 0).sum()), 1), max(int(sizes.sum()) / bytes_per_token, 1))


@dataclass(frozen=True)
class ModelSize:
    """One size of a ladder, and what a run needs for it. Tokens are those of `CorpusSize`."""

    changes: Flat
    """What differs from the standard size."""
    corpus: float = 0
    """The least tokens in the corpus."""
    work: float = 0
    """The least tokens that the standard size would train on within the budget."""
    cost: float = 1
    """About how many times as long as the standard size it takes over a token, if longer."""


@dataclass(frozen=True)
class Sizes:
    """All that one task chooses from."""

    standard: Flat
    """Every setting that is chosen, as it is in a run that is not sized."""
    ladder: Sequence[ModelSize]
    """From the smallest, which needs nothing, to the largest."""
    dropouts: Mapping[float, float]
    """Each rate, under the passes over the corpus from which it applies."""
    rate: float
    """The tokens that one core trains the standard size on in a minute."""
    small_corpora: Mapping[float, Flat] = field(default_factory=dict)
    """Further changes, each under the tokens of corpus below which it applies."""

    def choose(self, corpus: CorpusSize, settings: RecipeSettings, ranks: int) -> Flat:
        """Take the largest size for which there is both the data and the budget."""
        work = self._work(corpus, settings, ranks)
        *_, size = (x for x in self.ladder if corpus.tokens >= x.corpus and work >= x.work)
        passes = work / corpus.tokens / (size.cost if settings.train.minutes else 1)
        dropout = self.dropouts[max(x for x in self.dropouts if x <= passes)]
        chosen = self.standard | size.changes | {"model.dropout": dropout}
        if limits := [x for x in self.small_corpora if corpus.tokens < x]:
            chosen |= self.small_corpora[min(limits)]
        return chosen

    def _work(self, corpus: CorpusSize, settings: RecipeSettings, ranks: int) -> float:
        """Estimate the tokens that the standard size would train on within the budget."""
        unit, budget = settings.train.budget
        if unit == "minutes":
            return budget * self.rate * _nominal_cores(settings) * ranks
        if unit == "epochs":
            return budget * corpus.tokens
        batch = settings.batch
        length = getattr(batch, "window", 0) or corpus.tokens / corpus.examples
        return budget * min(batch.tokens or length * (batch.size or 1), corpus.tokens)


def keys_that_fix_the_shape(settings: Flat) -> list[str]:
    """List the keys among some settings that turn sizing off."""
    fixed = [key for key in _SHAPE if key in settings]
    return [*fixed, "train.init_from"] if settings.get("train.init_from") else fixed


def _nominal_cores(settings: RecipeSettings) -> float:
    """Say how many plain CPU cores one rank's device counts as."""
    train = settings.train
    if training_devices(train, settings.parallel)[0].type != "cpu":
        return _ACCELERATOR
    has_bfloat16 = train.precision == "auto" and fastest_precision() == Precision.BFLOAT16
    return (train.threads or usable_threads()) * (_BFLOAT16_CORE if has_bfloat16 else 1)


def transformer_shape(layers: int, width: int) -> Flat:
    """Give a Transformer heads of 32 units, and feed-forward blocks four times its width."""
    return {
        "model.layers": layers,
        "model.width": width,
        "model.heads": width // 32,
        "model.ffn": 4 * width,
    }
