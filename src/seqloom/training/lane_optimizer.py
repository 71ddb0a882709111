"""The optimisers of a run: which weights each one takes, and their state by name."""

from collections.abc import Collection, Iterator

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
    Group,
    Muon,
    Optimizer,
    SpeechSGD,
)

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag, Embedding, OutputProjection)
"""The layers that have a row for each token or class. Muon leaves their matrices to AdamW."""

_SGDS = {"sgd": SGD, "speech-sgd": SpeechSGD}
_ADAMS = {"adam": Adam, "adamw": AdamW, "bert-adam": BertAdam, "muon": AdamW}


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

    def step(self, lr: float, weight_decay: float, fill: float) -> None:
        """Apply the weights' gradients. `fill` is for `SpeechSGD`."""
        for _, group in self._groups():
            group["lr"] = lr
            group["weight_decay"] = weight_decay if group["decays"] else 0.0
            group["fill"] = fill

        def step_lane(optimizers: list[Optimizer]) -> None:
            for optimizer in optimizers:
                optimizer.step()

        self.updates += 1
        self._lanes.map(step_lane, self.optimizers)

    def reset(self) -> None:
        for optimizer, _ in self._groups():
            optimizer.state.clear()
        self.updates = 0

    def state_by_name(self) -> Weights:
        """Return the state under keys `weight/kind`, which do not depend on lanes or stages."""
        return {
            f"{self._names[weight]}/{kind}": tensor
            for optimizer, group in self._groups()
            for weight in group["params"]
            for kind, tensor in optimizer.state[weight].items()
        }

    def restore(self, stored: Weights, updates: int, origin: object) -> None:
        """Take the state of this rank's weights. None of it may be missing."""
        self.reset()
        self.updates = updates
        missing = []
        for optimizer, group in self._groups():
            # A resume may turn momentum on, and SGD without it has stored nothing.
            if not updates or (isinstance(optimizer, SGD) and not stored):
                continue
            for weight in group["params"]:
                optimizer.state[weight] = optimizer.initial_state(group, weight)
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

    def _groups(self) -> Iterator[tuple[Optimizer, Group]]:
        for optimizers in self.optimizers:
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    yield optimizer, group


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
    optimizers: list[Optimizer] = []
    if groups := _by_decay([weight for weight in share.values() if weight in for_muon]):
        optimizers.append(Muon(groups, settings.lr, settings.momentum))
    if groups := _by_decay([weight for weight in share.values() if weight not in for_muon]):
        if settings.name in _SGDS:
            optimizers.append(_SGDS[settings.name](groups, settings.lr, settings.momentum))
        else:
            kind = _ADAMS[settings.name]
            optimizers.append(kind(groups, settings.lr, settings.betas, settings.eps))
    return optimizers


def _by_decay(weights: list[Tensor]) -> list[Group]:
    """Group the weights. Matrices decay, and biases and gains do not."""
    groups = [
        {"params": [weight for weight in weights if weight.dim() > 1], "decays": True},
        {"params": [weight for weight in weights if weight.dim() <= 1], "decays": False},
    ]
    return [group for group in groups if group["params"]]
