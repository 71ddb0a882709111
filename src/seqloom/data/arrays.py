"""Names for the kinds of integer array. The type is the same; the name says what is in one."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
"""Integers of none of the kinds below, such as counts."""

Ids = Ints
"""Tokens or classes."""

Indices = Ints
"""Places in another array, or the numbers of some examples."""

Lengths = Ints
"""The length of each sequence. With several lengths for each, as for pairs, a row each."""

Offsets = Ints
"""Where each of several consecutive runs starts, followed by where the last one ends."""

Rows = Ints
"""A planned batch: a row for each example, with the columns that `data.plans` names."""
