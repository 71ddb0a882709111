"""Real processes on loopback, against one process."""

import os
import shutil
import subprocess

import psutil
import pytest
from corpora import TINY, tiny, write_lines
from support import (
    EXACT,
    TORCHRUN,
    arguments,
    assert_same_run,
    call_on_ranks,
    events,
    finish,
    launch,
    torchrun,
    wait_for,
)

import seqloom
from seqloom import InputError
from seqloom.parallel.placement import divide_layers

# Five rows a batch leave a last batch of one, so that a rank's share is empty.
UNEVEN = EXACT | {"batch.size": 5, "batch.eval_size": 3, "checkpoint.every": 2}


@pytest.mark.parametrize(
    ("ranks", "stages", "tasks"),
    [(2, 1, TINY), (2, 2, TINY), (4, 2, ["word-lm", "transformer"])],
    ids=["2x1", "1x2", "2x2"],
)
@pytest.mark.slow
def test_ranks_and_stages_give_the_model_of_one_process(
    ranks, stages, tasks, data, train, tmp_path
):
    changes = {
        task: UNEVEN | ({"model.cell": "lstm"} if task == "char-lm" and stages > 1 else {})
        for task in tasks
    }
    changes["word-lm"] |= {"train.sampled_words": 5}
    split = {"parallel.stages": stages, "train.accumulate": 2 if stages == 1 else 1}
    is_pretending = ranks == stages  # on devices that refuse a tensor that was left behind
    split |= {"train.device": "cpu:1" if is_pretending else "cpu"}
    calls = [("train", t, str(tmp_path / t), tiny(t, data, changes[t] | split)) for t in tasks]
    said = call_on_ranks(ranks, calls, tmp_path, *["--pretend"] * is_pretending)
    assert said.count(f"training on {split['train.device']}, in float64") == len(tasks)
    for task in tasks:
        alone = train(task, changes[task])
        assert_same_run(tmp_path / task, alone, 1e-7)
        assert events(tmp_path / task, "final")[0] == pytest.approx(events(alone, "final")[0])
        for lost in "model", "checkpoints/step-00000007":  # go on from step 6, on one rank
            shutil.rmtree(tmp_path / task / lost)
        assert_same_run(seqloom.resume(tmp_path / task, {"parallel.stages": 1}), alone, 1e-7)


def test_a_resume_on_three_ranks_gives_the_same_bits(data, tmp_path):
    whole, parted = str(tmp_path / "whole"), str(tmp_path / "parted")
    settings = tiny("word-lm", data, {"schedule.name": "constant", "train.final": "last"})
    calls = [
        ("train", "word-lm", whole, settings),
        ("train", "word-lm", parted, settings | {"train.steps": 3}),
        ("resume", parted, {"train.steps": settings["train.steps"]}),
    ]
    call_on_ranks(3, calls, tmp_path)
    assert_same_run(parted, whole)


@pytest.mark.slow
def test_a_job_restarts_by_itself_when_a_rank_is_killed(data, train, tmp_path):
    changes = UNEVEN | {
        "train.steps": 120,
        "checkpoint.every": 10,
        "schedule.name": "revert",
        "optimizer.name": "sgd",
    }
    run = tmp_path / "run"
    command = "train", "word-lm", *arguments(tiny("word-lm", data, changes)), "--out", run
    process = torchrun(2, "--max-restarts=2", "-m", "seqloom", *command)
    wait_for(lambda: any(run.glob("checkpoints/step-*")), process)
    max(psutil.Process(process.pid).children(), key=lambda child: child.pid).kill()
    finish(process)
    assert events(run, "resume")
    assert events(run, "revert")
    assert_same_run(run, train("word-lm", changes), 1e-6)


DIES_AT_FIRST_START = """
import os, sys, time
import torch.distributed as dist
from seqloom.cli import main

if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == sys.argv[1]:
    store, _, _ = next(dist.rendezvous("env://"))
    keys, deadline = store.num_keys(), time.monotonic() + 5
    while store.num_keys() == keys and time.monotonic() < deadline:
        time.sleep(0.05)  # the other rank is to leave its traces in the store
    sys.exit(1)
main(sys.argv[2:])
"""


@pytest.mark.slow
def test_a_job_restarts_when_a_rank_dies_before_it_joins(data, train, tmp_path):
    script = write_lines(tmp_path / "job.py", [DIES_AT_FIRST_START])
    command = (
        "train",
        "word-lm",
        *arguments(tiny("word-lm", data, UNEVEN)),
        "--out",
        tmp_path / "run",
    )
    finish(torchrun(2, "--max-restarts=2", script, 0, *command))
    assert_same_run(tmp_path / "run", train("word-lm", UNEVEN), 1e-7)


@pytest.fixture
def two_hosts():
    """Two network namespaces with a link between them, and no other."""
    hosts = [f"seqloom{os.getpid()}{side}" for side in "ab"]

    def ip(command, check=True):
        return subprocess.run(["ip", *command.split()], check=check, capture_output=True).returncode

    if not shutil.which("ip") or ip(f"netns add {hosts[0]}", check=False):
        pytest.skip("making network namespaces needs root and iproute2")
    try:
        ip(f"netns add {hosts[1]}")
        ip(f"link add wire netns {hosts[0]} type veth peer name wire netns {hosts[1]}")
        for number, host in enumerate(hosts, 1):
            for command in (
                f"addr add 10.77.0.{number}/30 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                ip(f"-n {host} {command}")
        yield hosts
    finally:
        for host in hosts:
            ip(f"netns delete {host}", check=False)


@pytest.mark.slow
def test_two_nodes_give_the_model_of_one_process(two_hosts, data, train, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "wire")
    job = [
        "-m",
        "seqloom",
        "train",
        "transformer",
        *arguments(tiny("transformer", data, UNEVEN)),
        "--out",
        tmp_path / "run",
    ]
    meeting = ["--nnodes=2", "--master-addr=10.77.0.1", "--master-port=29500"]
    nodes = [
        launch(
            "ip",
            "netns",
            "exec",
            host,
            *TORCHRUN,
            *meeting,
            f"--node-rank={rank}",
            f"--local-addr=10.77.0.{rank + 1}",
            *job,
        )
        for rank, host in enumerate(two_hosts)
    ]
    for node in nodes:
        finish(node)
    assert_same_run(tmp_path / "run", train("transformer", UNEVEN), 1e-7)


def test_layers_are_placed_by_the_published_rule():
    assert divide_layers(range(8), 3, "") == [[0, 1, 2], [3, 4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "char-lm",
            {"parallel.devices": ["cpu"] * 2},
            "cannot be split, because each HM-LSTM layer",
        ),
        ("word-lm", {"parallel.devices": ["cpu"] * 3}, "2 layers cannot fill 3"),
        ("word-lm", {"parallel.stages": 2}, "torchrun --nproc-per-node 2"),
        ("word-lm", {"parallel.devices": "[cpu,cuda:99]"}, "no cuda:99"),
    ],
)
def test_a_split_that_cannot_be_made_says_why(name, changes, message, train):
    with pytest.raises(InputError, match=message):
        train(name, changes)
