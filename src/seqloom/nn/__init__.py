"""The fast building blocks. `LSTM` and `HMLSTM` are public, for use in any PyTorch model."""

from seqloom.nn.hmlstm import HMLSTM
from seqloom.nn.lstm import LSTM

__all__ = ["HMLSTM", "LSTM"]
