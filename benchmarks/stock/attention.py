"""The Transformers: `nn.Transformer`, a GPT in nanoGPT's style, and the BERTs of transformers."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqloom.kernels.devices import pad
from seqloom.nn.positions import sinusoids
from seqloom.tasks.encoder.exchange.to_transformers import SHAPE
from seqloom.tasks.speech.whisper.exchange import config_of
from stock import Stock, places

_IGNORED = -100

warnings.filterwarnings("ignore", "enable_nested_tensor")  # it is only for inference


class Transformer(Stock):
    """`transformer`."""

    def __init__(self, builder: Any, assets: Any) -> None:
        super().__init__()
        self.settings = builder.settings
        shape = self.settings.model
        self.embed = nn.Embedding(len(assets), shape.width)
        nn.init.normal_(self.embed.weight, std=shape.width**-0.5)
        times = np.arange(self.settings.data.max_length + 1)
        self.positions = nn.Buffer(torch.from_numpy(sinusoids(times, shape.width)))
        self.dropout = nn.Dropout(shape.dropout)
        sizes = shape.width, shape.heads, shape.layers, shape.layers, shape.ffn
        self.layers = nn.Transformer(*sizes, shape.dropout, batch_first=True, norm_first=True)
        for layer in *self.layers.encoder.layers, *self.layers.decoder.layers:
            layer.dropout = nn.Identity()  # ours has none inside the feed-forward block
        for module in self.layers.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = shape.attention_dropout_rate
        self.output = nn.Linear(shape.width, len(assets))
        self.output.weight = self.embed.weight

    def embedded(self, ids: Any, layout: Any) -> Tensor:
        x = self.embed(self.padded(ids, layout)) * self.embed.embedding_dim**0.5
        return self.dropout(x + self.positions[: layout.longest])

    def forward(self, batch: Any, _: Any) -> Tensor:
        sources, targets = batch.source_layout, batch.target_layout
        padding = self.tensor(~sources.mask)
        y = self.layers(
            self.embedded(batch.source, sources),
            self.embedded(batch.inputs, targets),
            tgt_mask=self.layers.generate_square_subsequent_mask(targets.longest, padding.device),
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
            tgt_is_causal=True,
        )
        logits = self.output(y.flatten(0, 1)[self.tensor(places(targets))])
        smoothing = self.settings.train.label_smoothing
        return F.cross_entropy(logits, self.tensor(batch.targets), label_smoothing=smoothing)


class GPTBlock(nn.Module):
    def __init__(self, width: int, heads: int, ffn: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(
            nn.LayerNorm(width, bias=False), nn.Linear(width, 3 * width, bias=False)
        )
        self.mix = nn.Linear(width, width, bias=False)
        self.inner = nn.Sequential(
            nn.LayerNorm(width, bias=False), nn.Linear(width, ffn, bias=False), nn.GELU()
        )
        self.outer = nn.Linear(ffn, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.mix(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.outer(self.inner(x)))


class GPT(nn.Module):
    """GPT-2 without biases: learned positions, GELU, a tied output layer and its initialisation."""

    def __init__(self, tokens: int, shape: Any) -> None:
        super().__init__()
        self.embed = nn.Embedding(tokens, shape.width)
        self.positions = nn.Embedding(shape.context, shape.width)
        self.dropout = nn.Dropout(shape.dropout)
        sizes = shape.width, shape.heads, shape.ffn, shape.dropout
        self.blocks = nn.Sequential(*(GPTBlock(*sizes) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width, bias=False)
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                ends_branch = name.endswith(("mix.weight", "outer.weight"))
                nn.init.normal_(weight, std=0.02 / (2 * shape.layers) ** (0.5 * ends_branch))

    def forward(self, ids: Tensor, real: Any = slice(None)) -> Tensor:
        """Map (windows, time) ids to the logits at the `real` places of the flattened grid."""
        x = self.dropout(self.embed(ids) + self.positions.weight[: ids.shape[1]])
        return F.linear(self.norm(self.blocks(x)).flatten(0, 1)[real], self.embed.weight)


class TextModel(Stock):
    """`text-lm`."""

    def __init__(self, builder: Any, assets: Any) -> None:
        super().__init__()
        self.gpt = GPT(len(assets), builder.settings.model)

    def forward(self, batch: Any, _: Any) -> Tensor:
        real = self.tensor(places(batch.layout))
        logits = self.gpt(self.padded(batch.inputs, batch.layout), real)
        return F.cross_entropy(logits, self.tensor(batch.targets))


class Bert(Stock):
    """`bert`, `classify`, `tag` or `embed`."""

    def __init__(self, builder: Any, assets: Any) -> None:
        import transformers  # slow to import

        super().__init__()
        settings = builder.settings.flat()
        self.task = builder.settings.task
        config = transformers.BertConfig(
            vocab_size=len(assets.tokenizer),
            attention_probs_dropout_prob=builder.settings.model.attention_dropout_rate,
            **{theirs: settings[ours] for ours, theirs in SHAPE.items()},
        )
        if assets.config:
            sizes = {"vocab_size": len(assets.tokenizer)}
            config = transformers.AutoConfig.for_model(**assets.config | sizes)
        if self.task in ("classify", "tag"):
            config.num_labels = len(assets.labels)
        self.bert = {
            "bert": transformers.BertForPreTraining,
            "classify": transformers.AutoModelForSequenceClassification.from_config,
            "tag": transformers.BertForTokenClassification,
            "embed": partial(transformers.BertModel, add_pooling_layer=False),
        }[self.task](config)

    def forward(self, batch: Any, rows: Any) -> Tensor:
        inputs = {
            "input_ids": self.padded(batch.ids, batch.layout),
            "attention_mask": self.tensor(batch.layout.mask).long(),
        }
        if self.bert.config.model_type == "bert":
            inputs["token_type_ids"] = self.padded(batch.segments, batch.layout)
        if self.task == "embed":  # a sum has the mean's direction
            sums = (self.bert(**inputs)[0] * inputs["attention_mask"][..., None]).sum(1)
            cosines = F.cosine_similarity(*sums.chunk(2))
            return F.mse_loss(cosines, self.tensor(batch.scores).float())
        if self.task == "classify":
            return self.bert(**inputs, labels=self.tensor(batch.targets)).loss
        labels = np.zeros(len(batch.ids), np.int64)
        labels[batch.chosen if self.task == "bert" else batch.places] = batch.targets - _IGNORED
        if self.task == "bert":
            order = np.full(len(rows), _IGNORED)
            order[batch.paired] = batch.labels
            inputs["next_sentence_label"] = self.tensor(order)
        return self.bert(**inputs, labels=self.padded(labels, batch.layout) + _IGNORED).loss


class Whisper(Stock):
    """The module of transformers, which takes every recording padded to its whole window."""

    def __init__(self, builder: Any, assets: Any) -> None:
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(**config_of(builder.settings, assets))
        self.model = transformers.WhisperForConditionalGeneration(config)
        self.model.get_input_embeddings().requires_grad_(not builder.settings.train.freeze_words)
        self.steps = builder.settings.model.positions

    def forward(self, batch: Any, _: Any) -> Tensor:
        frames, sources = torch.as_tensor(batch.sounds.frames), batch.sounds.layout
        sounds = pad(frames.unflatten(0, (len(sources.rows), -1)), sources, self.steps)
        inputs = self.padded(batch.inputs, batch.layout)
        logits = self.model(self.tensor(sounds).flatten(1, 2).mT, decoder_input_ids=inputs).logits
        scored = self.tensor(places(batch.layout)[batch.scored])
        return F.cross_entropy(logits.flatten(0, 1)[scored], self.tensor(batch.targets))
