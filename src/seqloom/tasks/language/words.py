"""The word-level LSTM language model."""

from collections.abc import Iterator

from seqloom.data.text import read_lines
from seqloom.data.vocabulary import END
from seqloom.models.language import WordModel
from seqloom.tasks.language.task import LanguageSettings, LanguageTask
from seqloom.tasks.settings import ModelSettings, OptionalWidth


class WordShape(ModelSettings):
    embedding: OptionalWidth = 0
    """The width of the word vectors; 0 is `model.width`."""
    tied: bool = False
    """Use the word vectors as the output layer too, through a projection if the widths differ."""
    embedding_dropout: bool = True
    """Drop out the word vectors, as well as each layer's output."""


class WordSettings(LanguageSettings):
    model: WordShape = WordShape()


class WordTask(LanguageTask[WordSettings]):
    settings_class = WordSettings
    unit = "words"

    def lines(self, path: str) -> Iterator[str]:
        return filter(str.strip, read_lines(path, self.settings.data.encoding))

    def make_model(self) -> WordModel:
        shape = self.settings.model
        return WordModel(
            len(self.vocabulary),
            layers=shape.layers,
            width=shape.width,
            embedding=shape.embedding or shape.width,
            tied=shape.tied,
            dropout=shape.dropout,
            embedding_dropout=shape.embedding_dropout,
        )

    def continued(self, prompt: str, tokens: list[int]) -> str:
        words = ("\n" if token == END else self.vocabulary.symbols[token] for token in tokens)
        return "\n".join(line.strip() for line in " ".join([prompt, *words]).split("\n"))
