"""Beginning a run from a trained model, and going on with such a run."""

from seqloom.parallel.machine import return_freed_memory
from seqloom.runs.folder import RunFolder
from seqloom.runs.start import Start
from seqloom.runs.weights import read_weights, weights_of
from seqloom.tasks.builder import Bundle
from seqloom.training.task import Metrics, Task
from seqloom.training.trainer import Trainer
from seqloom.training.validation import ToBeat


class FineTuning:
    """Gives a new model the weights of its start: of the source at first, and later of the run."""

    def __init__(self, bundle: Bundle, start: Bundle | Start) -> None:
        builder = bundle.builder
        self._bundle = bundle
        self._figures: Metrics = {}
        self._can_do_task = False
        if isinstance(start, Start):
            builder.add_adapters(bundle.model)
            builder.restore(bundle.model, start.weights, "the run's start")
            self._figures = start.figures
        else:
            builder.inherit(bundle, start)
            builder.add_adapters(bundle.model)
            self._can_do_task = builder.can_do_task(start, bundle.assets)
        # An engine may move the weights, or let go of those of other ranks.
        self._weights = {name: x.detach() for name, x in weights_of(bundle.model).items()}
        self.frozen = {name for name, x in bundle.model.named_parameters() if not x.requires_grad}

    def score(self, trainer: Trainer) -> None:
        if self._can_do_task:
            self._figures = trainer.score_start()

    def save(self, run: RunFolder) -> None:
        if not run.start.is_file():
            Start(self._weights, self._figures).save(run)

    def leave_frozen_on_disk(self, run: RunFolder) -> None:
        """Map them from the run's file, so that rows which are never read take no memory."""
        self._weights.clear()
        stored = read_weights(run.start)
        for name in self.frozen:
            weight = self._bundle.model.get_parameter(name)
            if weight.is_cpu and (weight.shape, weight.dtype) == (
                stored[name].shape,
                stored[name].dtype,
            ):
                weight.data = stored[name]
        return_freed_memory()

    def to_beat(self, task: Task) -> ToBeat | None:
        """Judge by `train.metric` or, if that is the loss, by the figure that the task is for."""
        if not self._figures:
            return None
        baselines = self._bundle.builder.baselines
        usual = next((x for x in baselines if x.metric in self._figures), None)
        metric = self._bundle.settings.train.metric
        if metric == "loss" and usual:
            return ToBeat(self._figures, usual.metric, usual.higher_is_better)
        return ToBeat(self._figures, metric, metric in task.higher_is_better)
