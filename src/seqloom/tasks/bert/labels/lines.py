"""An example's labels as one line of text."""


def text_line(labels: list[str]) -> str:
    """Write the label of a whole text, with spaces for any line breaks in it."""
    (label,) = labels
    return " ".join(label.splitlines())


def words_line(labels: list[str]) -> str:
    """Write a field for each word. White space inside a label becomes an underscore."""
    return " ".join("_".join(label.split()) for label in labels)
