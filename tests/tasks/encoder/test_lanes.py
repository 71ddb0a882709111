"""A narrow labeller's small batches get fewer lanes, which changes nothing that it learns."""

import pytest
from support import EXACT, assert_same_run

from seqloom.parallel.engine import Engine
from seqloom.tasks.encoder.labels import corpus

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("task", ["classify", "tag"])
def test_a_batch_is_divided_only_if_it_has_work_for_the_lanes(task, train, monkeypatch):
    backward, counts = Engine.backward, []

    def counting(engine, objective, micro_batches, key):
        counts.append(len(micro_batches))
        return backward(engine, objective, micro_batches, key)

    monkeypatch.setattr(Engine, "backward", counting)
    changes = EXACT | {"train.threads": 2, "model.dropout": 0}
    whole = train(task, changes)
    assert max(counts) == 1
    monkeypatch.setattr(corpus, "_LEAST_WORK_OF_LANE", 1)
    divided = train(task, changes)
    assert max(counts) == 2
    assert_same_run(divided, whole, 1e-7)
