"""Building the language model of raw text."""

from seqloom.data.tokenizers import Tokenizer
from seqloom.tasks.language.builder import LanguageBuilder
from seqloom.tasks.language.sizes import BYTES_PER_PIECE, TEXT_SIZES
from seqloom.tasks.language.text import EncodedText, LineRules
from seqloom.tasks.language.text_lm.loaded import TextLanguageModel
from seqloom.tasks.language.text_lm.model import TextModel
from seqloom.tasks.language.text_lm.settings import TextSettings
from seqloom.tasks.language.text_lm.task import TextTask
from seqloom.tasks.language.text_lm.windows import PackedText
from seqloom.tasks.sizing import Extent


class TextBuilder(LanguageBuilder[TextSettings]):
    settings_class = TextSettings
    loaded_class = TextLanguageModel
    exports = {"transformers": "seqloom.tasks.language.text_lm.to_transformers"}
    headlines = {"bits_per_byte": "bits per byte"}
    tokenizer_kind = "byte pairs"
    sizes = TEXT_SIZES

    def measure_corpus(self) -> Extent:
        return Extent.of_text(self._training_text.bytes_of(self._training_items), BYTES_PER_PIECE)

    def line_rules(self, field: str) -> LineRules:
        return LineRules(self.settings.data.encoding, field, strip=False, skip_blank=False)

    def make_dataset(self, text: EncodedText, seed: int | None) -> PackedText:
        return PackedText(text, self.settings.model.context, self.settings.batch, seed)

    def make_model(self, assets: Tokenizer) -> TextModel:
        return TextModel(len(assets), self.settings.model)

    def make_task(self, model: TextModel, assets: Tokenizer) -> TextTask:
        return TextTask(model)
