"""The optimisers of a run: which weights each one takes, and their state by name."""

from collections import defaultdict
from collections.abc import Collection
from itertools import chain

from torch import Tensor, nn

from seqloom.errors import InputError, first_few
from seqloom.nn.layers import Embedding, OutputProjection
from seqloom.parallel.engine import Engine
from seqloom.runs.weights import Weights
from seqloom.settings.trainer import OptimizerSettings
from seqloom.training.optimizers import (
    SGD,
    Adam,
    AdamW,
    BertAdam,
    Muon,
    Optimizer,
    Rates,
    SpeechSGD,
)

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag, Embedding, OutputProjection)
"""The layers that have a row for each token or class. Muon leaves their matrices to AdamW."""

_RULES: dict[str, type[Optimizer]] = {
    "sgd": SGD,
    "speech-sgd": SpeechSGD,
    "adam": Adam,
    "adamw": AdamW,
    "bert-adam": BertAdam,
    "muon": AdamW,  # for the weights that are not Muon's
}


class LaneOptimizer:
    """Gives each lane optimisers of its own for a share of the weights, and steps them at once."""

    def __init__(self, engine: Engine, settings: OptimizerSettings) -> None:
        self._lanes = engine.lanes
        self._names = {weight: name for name, weight in engine.parameters.items()}
        for_muon = _hidden_matrices(engine.model) if settings.name == "muon" else set()
        self.shares = _share_out(engine.parameters, for_muon, engine.lanes.count)
        """Each lane's weights."""
        self.optimizers = [_optimizers_for(share, for_muon, settings) for share in self.shares]
        """Each lane's optimisers."""
        self.updates = 0
        """The steps begun since the state was last empty."""

    def step(self, rates: Rates) -> None:
        """Apply the weights' gradients."""

        def step_lane(optimizers: list[Optimizer]) -> None:
            for optimizer in optimizers:
                optimizer.step(rates)

        self.updates += 1
        self._lanes.map(step_lane, self.optimizers)

    def reset(self) -> None:
        for optimizer in chain(*self.optimizers):
            optimizer.state.clear()
        self.updates = 0

    def state_by_name(self) -> Weights:
        """Return the state under keys `weight/kind`, which do not depend on lanes or stages."""
        return {
            f"{self._names[weight]}/{kind}": tensor
            for optimizer in chain(*self.optimizers)
            for weight, state in optimizer.state.items()
            for kind, tensor in state.items()
        }

    def restore(self, stored: Weights, updates: int, origin: object) -> None:
        """Take the state of this rank's weights. None of it may be missing."""
        self.reset()
        self.updates = updates
        missing = []
        for optimizer in chain(*self.optimizers):
            # A resume may turn momentum on, and SGD without it has stored nothing.
            if not updates or (isinstance(optimizer, SGD) and not stored):
                continue
            for weight in optimizer.weights:
                optimizer.state[weight] = optimizer.initial_state(weight)
                for kind, tensor in optimizer.state[weight].items():
                    key = f"{self._names[weight]}/{kind}"
                    if key in stored and stored[key].shape == tensor.shape:
                        tensor.copy_(stored[key])
                    else:
                        missing.append(key)
        if missing:
            raise InputError(
                f"{origin} lacks the optimiser's state of some weights ({first_few(missing)}); "
                "delete it to go on from the checkpoint before"
            )


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Find the weights that are Muon's: the matrices that no embedding has."""
    embeddings = {
        weight
        for module in model.modules()
        if isinstance(module, _EMBEDDINGS)
        for weight in module.parameters()
    }
    matrices: set[Tensor] = {weight for weight in model.parameters() if weight.dim() == 2}
    return matrices - embeddings


def _share_out(parameters: Weights, for_muon: Collection[Tensor], lanes: int) -> list[Weights]:
    """Divide the parameters among the lanes, by the work that their updates take."""

    def work(name: str) -> int:
        weight = parameters[name]
        passes = 1 + min(weight.shape) // 4 if weight in for_muon else 1
        return weight.numel() * passes

    shares: list[Weights] = [{} for _ in range(lanes)]
    loads = [0] * lanes
    for name in sorted(parameters, key=work, reverse=True):
        lane = loads.index(min(loads))
        shares[lane][name] = parameters[name]
        loads[lane] += work(name)
    return shares


def _optimizers_for(
    share: Weights, for_muon: Collection[Tensor], settings: OptimizerSettings
) -> list[Optimizer]:
    """Group the weights by their rule, and by whether they are matrices."""
    groups = defaultdict(list)
    for weight in share.values():
        rule = Muon if weight in for_muon else _RULES[settings.name]
        groups[rule, weight.dim() > 1].append(weight)
    return [rule(weights, settings) for (rule, _), weights in groups.items()]
