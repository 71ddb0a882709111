"""The modules of transformers for the published models that write text, opened from their start."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stock import Stock, places


class Published(Stock):
    auto_class: str

    def __init__(self, builder: Any, assets: Any) -> None:
        import transformers  # slow to import

        super().__init__()
        self.settings = builder.settings
        kind = getattr(transformers, self.auto_class)
        config = transformers.AutoConfig.from_pretrained(self.settings.train.init_from)
        rate = self.settings.model.dropout
        rates = {key: rate for key in config.to_dict() if key.endswith(("dropout", "_pdrop"))}
        rates |= {"dropout_rate": rate} if hasattr(config, "dropout_rate") else {}
        config.update(rates)
        self.model = kind.from_pretrained(self.settings.train.init_from, config=config)
        self.adapt(assets)

    def adapt(self, assets: Any) -> None:
        """Give it the symbols that ours has, and freeze what ours does."""
        if len(assets) > self.model.config.vocab_size:
            self.model.resize_token_embeddings(len(assets), mean_resizing=False)
        for words in self.model.get_input_embeddings(), self.model.get_output_embeddings():
            words.requires_grad_(not self.settings.train.freeze_words)


class Causal(Published):
    auto_class = "AutoModelForCausalLM"

    def forward(self, batch: Any, _: Any) -> Tensor:
        logits = self.model(self.padded(batch.inputs, batch.layout), use_cache=False).logits
        scored = self.tensor(places(batch.layout)[batch.scored])
        return F.cross_entropy(logits.flatten(0, 1)[scored], self.tensor(batch.targets))


class Translator(Published):
    auto_class = "AutoModelForSeq2SeqLM"

    def forward(self, batch: Any, _: Any) -> Tensor:
        sources, targets = batch.source_layout, batch.target_layout
        logits = self.model(
            self.padded(batch.source, sources),
            self.tensor(sources.mask).long(),
            decoder_input_ids=self.padded(batch.inputs, targets),
            use_cache=False,
        ).logits.flatten(0, 1)[self.tensor(places(targets))]
        smoothing = self.settings.train.label_smoothing
        return F.cross_entropy(logits, self.tensor(batch.targets), label_smoothing=smoothing)


class Wav2Vec2(Published):
    auto_class = "AutoModelForCTC"

    def adapt(self, assets: Any) -> None:
        self.blank = assets.blank_id
        self.model.config.update({"apply_spec_augment": False, "layerdrop": 0})
        self.model.freeze_feature_encoder()
        self.model.requires_grad_(False).wav2vec2.encoder.layers.requires_grad_(True)
        self.model.lm_head = torch.nn.Linear(self.model.config.hidden_size, len(assets.tokenizer))

    def forward(self, batch: Any, _: Any) -> Tensor:
        steps = self.padded(batch.features, batch.layout)  # (utterances, steps, samples of each)
        logits = self.model(F.pad(steps.flatten(1), (0, steps.shape[2] - 1))).logits
        return F.ctc_loss(
            logits.float().log_softmax(2).transpose(0, 1),
            self.tensor(batch.targets),
            batch.steps.tolist(),
            batch.target_lengths.tolist(),
            self.blank,
            zero_infinity=True,
        )
