"""Every random choice in a run is keyed by what it is for, never drawn from a running generator."""

import xxhash


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that depends on the key alone, such as `(seed, "dropout", step, k)`."""
    return xxhash.xxh3_64_intdigest("\x1f".join(map(str, key)).encode()) >> 1
