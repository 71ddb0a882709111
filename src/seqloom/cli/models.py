"""Commands that use a model."""

from typing import Annotated

from typer import Option

from seqloom.cli.common import (
    BatchSize,
    Device,
    Encoding,
    Input,
    Model,
    Overrides,
    answer_lines,
    parsed,
    print_figures,
    print_json,
    verb,
)


def evaluate(
    model: Model,
    overrides: Overrides = None,
    data: Annotated[str | None, Option(help="What to score, in the form of data.test.")] = None,
    batch_size: BatchSize = None,
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    encoding: Annotated[str | None, Option(help="The data's encoding, if not the run's.")] = None,
    device: Device = "auto",
) -> None:
    """Print the task's metrics."""
    settings = {"data.encoding": encoding} | parsed(overrides)
    (print_json if json else print_figures)(verb(model, "evaluate", device, settings)(data, batch_size))


def score(model: Model, path: Input = None, batch_size: BatchSize = None, encoding: Encoding = "utf-8", device: Device = "auto") -> None:
    """Print each line's log-probability. For translation a line is source, tab, target."""
    run = verb(model, "score", device, {"batch.eval_size": batch_size})
    answer_lines(path, encoding, lambda lines, first: (f"{s:.6f}" for s in run(lines, first_line=first)))


def generate(
    model: Model,
    prompt: Annotated[str, Option(help="The text to go on from.")] = "",
    length: Annotated[int | None, Option(help="Tokens to draw: 100 words or 400 characters.")] = None,
    temperature: Annotated[float, Option(help="Lower is safer; 0 takes the likeliest.")] = 1.0,
    top_k: Annotated[int, Option(help="Above 0, draw among only this many.")] = 0,
    seed: Annotated[int, Option(help="The same seed gives the same text.")] = 0,
    device: Device = "auto",
) -> None:
    """Sample text from a language model."""
    run = verb(model, "generate", device)
    print(run(prompt, length=length, temperature=temperature, top_k=top_k, seed=seed))


COMMANDS = (evaluate, score, generate)
