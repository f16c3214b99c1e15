"""Retention, in three forms that compute the same thing.

Queries, keys and values are `[batch, heads, positions, width]`. The state, `[batch, heads, key, value]`, is
the decayed sum of all earlier outer products of keys and values. It is kept in fp32 at least, as are decays
and angles: bf16 would round a slow decay to 1.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_XPOS_SCALE = 512


class Decay(NamedTuple):
    """The logarithm of how much of the past survives one position."""

    by_head: Tensor
    by_key: Tensor | None
    """xPos: each coordinate of a key fades at its own rate too."""


def decay_rates(heads: int, key_width: int, classic: bool, device: torch.device) -> Decay:
    if not classic:
        return Decay(torch.log1p(-torch.exp2(-5.0 - torch.arange(heads, device=device).float())), None)
    forgotten = torch.linspace(math.log(1 / 32), math.log(1 / 512), heads, dtype=torch.float32, device=device)
    coordinate = torch.arange(0, key_width, 2, device=device).float().repeat_interleave(2)
    fading = (coordinate + 0.4 * key_width) / (1.4 * key_width)
    return Decay(torch.log1p(-forgotten.exp()), fading.log() / _XPOS_SCALE)


def rotation_angles(start: int, length: int, key_width: int, device: torch.device) -> Tensor:
    """The angle of each pair of coordinates at each position."""
    frequencies = 10000 ** -torch.linspace(0, 1, key_width // 2, dtype=torch.float32, device=device)
    return torch.arange(start, start + length, device=device).float()[:, None] * frequencies


def rotate(vectors: Tensor, angles: Tensor) -> Tensor:
    even, odd = vectors[..., 0::2], vectors[..., 1::2]
    cos, sin = angles.cos(), angles.sin()
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1).flatten(-2).to(vectors.dtype)


def parallel(q: Tensor, k: Tensor, v: Tensor, decay: Decay, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """All positions at once, in time and memory quadratic in their number."""
    length = q.shape[2]
    wide = torch.promote_types(q.dtype, torch.float32)
    age = torch.arange(1, length + 1, device=q.device).float()[:, None]
    rate = decay.by_head[:, None, None]
    full_rate = rate if decay.by_key is None else rate + decay.by_key

    near_q, near_k = q, k
    if decay.by_key is not None:
        # Only differences of position matter, so centring halves the range of these factors.
        fading = torch.exp((age - length / 2) * decay.by_key)
        near_q, near_k = (q * fading).to(q.dtype), (k / fading).to(k.dtype)
    weights = torch.exp(rate * (age - age.T).clamp(min=0)).tril()
    output = ((near_q @ near_k.mT * weights.to(q.dtype)) @ v).to(wide)

    added = ((k * torch.exp(full_rate * (length - age))).to(k.dtype).mT @ v).to(wide)
    if state is None:
        return output, added
    output = output + (q * torch.exp(full_rate * age)).to(wide) @ state
    return output, state * torch.exp(full_rate * length).mT + added


def chunkwise(
    q: Tensor, k: Tensor, v: Tensor, decay: Decay, state: Tensor | None, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """Parallel within each chunk and recurrent between them, so linear in the length."""
    outputs = []
    for chunk_q, chunk_k, chunk_v in zip(*(part.split(chunk_size, dim=2) for part in (q, k, v)), strict=True):
        output, state = parallel(chunk_q, chunk_k, chunk_v, decay, state)
        outputs.append(output)
    assert state is not None
    return torch.cat(outputs, dim=2), state


def recurrent(q: Tensor, k: Tensor, v: Tensor, decay: Decay, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """One position at a time, in constant memory."""
    q, k, v = (part.to(torch.promote_types(part.dtype, torch.float32)) for part in (q, k, v))
    rate = decay.by_head[:, None, None]
    kept = torch.exp(rate if decay.by_key is None else rate + decay.by_key[:, None])
    if state is None:
        state = q.new_zeros(*q.shape[:2], q.shape[3], v.shape[3])
    outputs = []
    for n in range(q.shape[2]):
        state = kept * state + k[:, :, n, :, None] * v[:, :, n, None, :]
        outputs.append(q[:, :, n, None, :] @ state)
    return torch.cat(outputs, dim=2), state
