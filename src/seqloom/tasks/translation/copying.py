"""Initial weights with which a Transformer copies its source.

Copying takes two layers that are useless without each other, so it is slow to be learned. One lets
each source position know the token before it. The other attends to the position whose predecessor
is the token just written, and fetches that position's own token.
"""

import torch
from torch import Tensor

from seqloom.nn.transformer_blocks import CrossAttention, SelfAttention

_TURNING_PAIRS = 3  # the fastest of a head's pairs of columns, which tell neighbours apart
_NORM_BIAS = 0.5
_PREDECESSOR_SCORE = 20.0
_MATCH_GAIN = 1.3
_FETCH_GAIN = 2.0  # above 1, so that the fetched token outweighs the one just written


@torch.no_grad()
def start_copying(in_encoder: SelfAttention, in_decoder: CrossAttention) -> None:
    """Set the weights of the two. The norms must come before them, and positions be rotary."""
    if in_encoder.out.weight.is_meta:  # only its shape is wanted
        return
    # This orthogonal matrix tells a predecessor from the token itself. It shuffles the columns and
    # flips some signs, which unlike a factorisation gives the same bits on any machine.
    width = in_encoder.shape.width
    turn = torch.eye(width)[torch.randperm(width)] * (2 * torch.randint(2, (width,)) - 1)
    _add_predecessor(in_encoder, turn)
    _fetch_successor(in_decoder, turn)


def _add_predecessor(attention: SelfAttention, turn: Tensor) -> None:
    """Make every head look one position back, whatever the tokens are.

    A normalised vector sums to 0, so its mean is the norm's bias. That constant gives the queries
    and the keys, and the rotation by position does the rest.
    """
    width = attention.shape.width
    heads = attention.shape.heads
    head_size = width // heads
    pairs = min(_TURNING_PAIRS, head_size // 2)
    angles = 10000 ** (-2 * torch.arange(pairs) / head_size)  # those of one position
    length = (_PREDECESSOR_SCORE * head_size**0.5 / pairs) ** 0.5
    query = torch.zeros(heads, head_size // 2, 2)
    key = torch.zeros(heads, head_size // 2, 2)
    query[:, :pairs] = length * torch.stack([angles.cos(), -angles.sin()], dim=1)
    key[:, :pairs, 0] = length

    mean = torch.full((width,), 1 / width)
    attention.norm.get_parameter("bias").fill_(_NORM_BIAS)
    queries, keys, values = attention.qkv.weight.chunk(3)
    queries.copy_(query.flatten().outer(mean / _NORM_BIAS))
    keys.copy_(key.flatten().outer(mean / _NORM_BIAS))
    values.copy_(torch.eye(width) - mean)
    attention.out.weight.copy_(turn)


def _fetch_successor(attention: CrossAttention, turn: Tensor) -> None:
    identity = torch.eye(attention.shape.width)
    keys, values = attention.key_value.weight.chunk(2)
    attention.query.weight.copy_(_MATCH_GAIN * identity)
    keys.copy_(_MATCH_GAIN * turn.T)
    values.copy_(identity)
    attention.out.weight.copy_(_FETCH_GAIN * identity)
