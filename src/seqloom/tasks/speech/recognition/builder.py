"""What building a model involves for every task that learns from transcribed recordings."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from seqloom.data.corpora import ExampleIndex
from seqloom.data.holding_out import HoldingOut, Split, hold_out_speakers
from seqloom.data.layout import Indices
from seqloom.errors import InputError, first_few, log, quoted
from seqloom.formats.audio.samples import FAULTS_IN_WORDS, Fault
from seqloom.runs.outcome import Baseline
from seqloom.tasks.builder import Assets, Builder, M
from seqloom.tasks.speech.recognition.augmentation import Augment
from seqloom.tasks.speech.recognition.corpus import (
    EncodedCorpus,
    TranscribedCorpus,
    Transcripts,
    read_transcribed,
)
from seqloom.tasks.speech.recognition.filterbanks import FRAMES_A_SECOND
from seqloom.tasks.speech.recognition.front_ends import FrontEnd
from seqloom.tasks.speech.recognition.loaded import Listener, Recognizer
from seqloom.tasks.speech.recognition.normalisation import Normalisation
from seqloom.tasks.speech.recognition.settings import RecognitionSettings

_UNTRANSCRIBED = "without a transcript"


class RecognitionAssets(Assets, Protocol):
    @property
    def normalisation(self) -> Normalisation | None:
        """A published model has none, and takes for each corpus the rules that suit it."""


S = TypeVar("S", bound=RecognitionSettings)
A = TypeVar("A", bound=RecognitionAssets)


class RecognitionBuilder(Builder[S, A, M], Generic[S, A, M]):
    loaded_class = Recognizer
    headlines = {"wer": "word error rate"}
    baselines = (Baseline("wer", "word error rate", "silence_wer", "saying nothing", False),)
    enough_data = 30_000, "frames"
    holding_out = HoldingOut("utterances", most=1000)
    is_on_hub = True

    too_short: ClassVar[str] = "too short for their transcripts"
    cut_up: ClassVar[str] = (
        "list a long recording's sentences in a table with the columns path, start, end and text, "
        "whose times `seqloom align` can find with another model"
    )

    _training_corpus: TranscribedCorpus | None = None

    @abstractmethod
    def front_end(self, assets: A | None) -> FrontEnd:
        """Make that of a model with those assets, or of a new one."""

    @abstractmethod
    def encode(self, assets: A, corpus: TranscribedCorpus) -> EncodedCorpus: ...

    @abstractmethod
    def augmenter(self, assets: A, corpus: TranscribedCorpus) -> Augment: ...

    @abstractmethod
    def dataset(
        self, assets: A, encoded: EncodedCorpus, items: Indices, augment: Augment | None = None
    ) -> Transcripts: ...

    @abstractmethod
    def listener(self, model: M, assets: A) -> Listener: ...

    @property
    def training_examples(self) -> ExampleIndex:
        return self.training_corpus().index

    @property
    def training_items(self) -> Indices:
        return self.training_corpus().transcribed(super().training_items)

    def choose_held_out(self, examples: ExampleIndex) -> Split:
        items = self.training_corpus().transcribed(examples.items)
        split = self.choose_among(examples.select(items))
        return Split(items[split.training], items[split.held_out])

    def choose_among(self, examples: ExampleIndex) -> Split:
        """Hold some out, whether they have transcripts or not."""
        speakers = self.training_corpus().speakers_of(examples.items)
        if any(speakers):
            return hold_out_speakers(examples, speakers, self.holding_out)
        return super().choose_held_out(examples)

    def read(self, assets: A, paths: Sequence[str]) -> Transcripts:
        data = self.settings.data
        corpus = read_transcribed(paths, data, self.front_end(assets), assets.normalisation)
        encoded = self.encode(assets, corpus)
        self._name_faults(encoded, is_for_training=False)
        return self.dataset(assets, encoded, corpus.transcribed(corpus.index.items))

    def read_training(self, assets: A) -> tuple[Transcripts, Transcripts | None]:
        corpus = self.training_corpus(assets)
        encoded = self.encode(assets, corpus)
        self._name_faults(encoded, is_for_training=True)
        items = np.intersect1d(np.flatnonzero(~encoded.is_unfit), self.training_items)
        if not len(items):
            causes = " or ".join(x for x, has in self._faults(encoded).items() if has.any())
            raise InputError(
                f"{corpus.name}: no utterance is left to train on, as they are {causes}"
            )
        valid = None
        if self.split:
            valid = self.dataset(assets, encoded, corpus.transcribed(self.split.held_out))
        return self.dataset(assets, encoded, items, self.augmenter(assets, corpus)), valid

    def training_corpus(self, assets: A | None = None) -> TranscribedCorpus:
        """Read it for those assets or for new ones, and once, since its tables may run commands."""
        if self._training_corpus is None:
            corpus = read_transcribed(
                self.training_paths,
                self.settings.data,
                self.front_end(assets),
                assets.normalisation if assets else None,
                is_for_training=True,
            )
            self._refuse_if_all_too_long(corpus)
            self._training_corpus = corpus
        return self._training_corpus

    def _refuse_if_all_too_long(self, corpus: TranscribedCorpus) -> None:
        """This comes before holding out, which would ask for more of them."""
        shortest = corpus.stored.features.lengths[corpus.is_transcribed].min() / FRAMES_A_SECOND
        if shortest > (most := self.settings.data.max_seconds):
            raise InputError(
                f"{corpus.name}: no utterance is left to train on, as even the shortest, of "
                f"{shortest:,.0f} s, is longer than data.max_seconds={most:g}; {self.cut_up}"
            )

    def _name_faults(self, encoded: EncodedCorpus, is_for_training: bool) -> None:
        corpus = encoded.corpus
        if corpus.dropped:
            commonest = quoted([mark for mark, _ in corpus.dropped.most_common()])
            log.info("%s: data.normalise drops %s from the transcripts", corpus.name, commonest)
        for words, has_it in self._faults(encoded).items():
            if names := [corpus.clips[item].name for item in np.flatnonzero(has_it)]:
                if encoded.is_unfit[has_it].all() if is_for_training else words == _UNTRANSCRIBED:
                    fate = "are left out"
                elif is_for_training:
                    fate = "are used all the same"
                elif (encoded.is_too_short | encoded.is_too_long)[has_it].all():
                    fate = "count in the error rates but not in the loss"
                else:
                    fate = "count like the others"
                if is_for_training and has_it is encoded.is_too_long:
                    fate += f". To use them, {self.cut_up}"
                problem = f"{len(names)} utterances are {words} ({first_few(names)})"
                log.warning("%s: %s; they %s", corpus.name, problem, fate)

    def _faults(self, encoded: EncodedCorpus) -> dict[str, NDArray[np.bool_]]:
        corpus = encoded.corpus
        return {
            **{words: corpus.has(fault) for fault, words in FAULTS_IN_WORDS.items()},
            self.too_short: encoded.is_too_short & ~corpus.has(Fault.EMPTY),
            _UNTRANSCRIBED: ~corpus.is_transcribed,
            f"longer than data.max_seconds={self.settings.data.max_seconds:g}": encoded.is_too_long,
        }
