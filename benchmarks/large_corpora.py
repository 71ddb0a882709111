"""Time to the first update, and memory, for corpora of 1, 10 and 100 million tokens.

The text is the Penn Treebank's, repeated.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from places import data
from start_up import first_update

if __name__ == "__main__":
    text = data("ptb/ptb.train.txt").read_bytes()
    tokens = len(text.split()) + text.count(b"\n")
    print("| Tokens | First run | Cached |\n| ---: | --- | --- |")
    for wanted in 10**6, 10**7, 10**8:
        with TemporaryDirectory() as temporary:
            copies, folder = round(wanted / tokens), Path(temporary)
            with (folder / "text").open("wb") as file:
                file.writelines([text] * copies)
            files = {"data.train": folder / "text", "data.valid": data("ptb/ptb.valid.txt")}
            settings = files | {"model.size": "standard"}  # so that only the corpus grows
            runs = (first_update("word-lm", settings, folder) for _ in range(2))
            cells = (f"{seconds:.1f} s, {peak:,.0f} MiB" for seconds, peak in runs)
            print(f"| {copies * tokens:,} |", " | ".join(cells), "|", flush=True)
