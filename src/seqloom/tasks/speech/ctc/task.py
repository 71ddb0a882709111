"""CTC's loss and error rates."""

from torch import Tensor
from torch.nn import functional as F

from seqloom.errors import import_extra
from seqloom.nn.indexing import pad, to_device
from seqloom.parallel.lanes import Lanes
from seqloom.parallel.sums import Sums
from seqloom.settings.recipe import DecodeSettings
from seqloom.tasks.inference import decoding_arithmetic
from seqloom.tasks.speech.ctc.assets import CTCAssets
from seqloom.tasks.speech.ctc.corpus import TranscriptBatch, Transcripts
from seqloom.tasks.speech.ctc.search import transcribe
from seqloom.tasks.speech.model import SpeechModel
from seqloom.training.task import Decoded, Task


class CTCTask(Task[SpeechModel]):
    """Maximises the probability of each transcript, summed over its alignments."""

    def __init__(self, model: SpeechModel, assets: CTCAssets, decoding: DecodeSettings) -> None:
        super().__init__(model)
        self.assets = assets
        self.decoding = decoding
        self.jiwer = import_extra("jiwer", "speech")  # now, and not at the first validation

    def criterion(self, output: Tensor, batch: TranscriptBatch) -> Sums:
        logits = self.model.output(output).to(self.model.output.bias.dtype)
        padded = pad(logits.log_softmax(1), batch.layout)  # (utterances, steps, symbols)
        loss = F.ctc_loss(
            padded.transpose(0, 1),
            to_device(batch.targets, padded.device),
            input_lengths=batch.layout.lengths.tolist(),
            target_lengths=batch.target_lengths.tolist(),
            blank=self.assets.blank_id,
            reduction="sum",
            zero_infinity=True,
        )
        return {"loss": loss}

    def decode(self, dataset: Transcripts, lanes: Lanes, final: bool) -> Decoded:
        corpus = dataset.corpus
        clips = [corpus.clips[item] for item in dataset.items]
        with decoding_arithmetic(self.model, self.decoding).in_use():
            hypotheses = transcribe(
                self.model,
                self.assets,
                (corpus.stored.features[item] for item in dataset.items),
                stack=dataset.stack,
                batch_size=dataset.batch.eval_size,
                lanes=lanes,
            )
        references = [clip.text for clip in clips]
        wer = float(self.jiwer.wer(references, hypotheses))
        cer = float(self.jiwer.cer(references, hypotheses))
        lines = [f"{clip.key} {text}" for clip, text in zip(clips, hypotheses, strict=True)]
        return Decoded({"wer": wer, "cer": cer}, lines)
