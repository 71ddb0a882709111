"""Printing the manual's tables."""


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_headings(*names: str) -> None:
    """All columns but the first are aligned to the right."""
    print()
    print_row(*names)
    print_row("---", *["---:"] * (len(names) - 1))
