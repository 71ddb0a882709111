"""seqloom's trainer, an update at a time."""

from common.jobs import JOBS

from sides import brief, take_turns

if __name__ == "__main__":
    with JOBS[brief().job].setup().updating("cpu", "auto") as update:
        take_turns(update)
