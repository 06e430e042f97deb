"""The random generators that a whole process shares. Each can be read, put back and seeded.

torch is never imported here, so that a worker needs it only if its env does.
"""

import ctypes
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.utils import seeding

from rl_lightning.envs import trees

# Stands in for the generators that Gymnasium would seed from the system's entropy: above all, those of spaces.
UNSEEDED = np.random.default_rng()
_make_generator = seeding.np_random
# Evaluation seeds the policy's noise with an episode's seed, so the env's torch must get another.
_TORCH_SALT = 0x9E3779B9
# A Mersenne Twister's 624 words, and its place among them.
_TWISTER_BYTES = 625 * 4


class Generator(NamedTuple):
    """Two states are equal unless the generator was used in between. `read` may use up a spare draw."""

    read: Callable[[], Any]
    write: Callable[[Any], None]
    seed: Callable[[int], Any]


def _read_numpy() -> Any:
    """`get_state` copies word by word, which takes longer than a quick env's step."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    address = bits.ctypes.state_address
    words, spare = ctypes.string_at(address, _TWISTER_BYTES), np.random.standard_normal()
    # Normals are made in pairs. If that one needed no new words, it was waiting. Otherwise its twin now is.
    if ctypes.string_at(address, _TWISTER_BYTES) == words:
        return words, spare
    np.random.standard_normal()
    ctypes.memmove(address, words, _TWISTER_BYTES)
    return words, None


def _write_numpy(state: Any) -> None:
    if isinstance(state, dict):
        np.random.set_state(state)
    elif state[1] is None:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        ctypes.memmove(bits.ctypes.state_address, state[0], _TWISTER_BYTES)
    else:
        *key, place = memoryview(state[0]).cast("I")
        np.random.set_state(("MT19937", key, place, 1, state[1]))  # type: ignore[arg-type]


def _torch_generators() -> list[Any]:
    torch = sys.modules.get("torch")
    return [torch.default_generator, *torch.cuda.default_generators] if torch else []


class _TorchState(list[Any]):
    def __ne__(self, other: Any) -> bool:
        return not all(ours.equal(theirs) for ours, theirs in zip(self, other, strict=False))


def _write_torch(state: _TorchState) -> None:
    for generator, own in zip(_torch_generators(), state, strict=False):
        generator.set_state(own)


def _write_unseeded(state: Any) -> None:
    UNSEEDED.bit_generator.state = state


def _seed_unseeded(seed: Any) -> None:
    state = {"state": int.from_bytes(blake2b(str(seed).encode(), digest_size=16).digest()), "inc": 1}
    _write_unseeded({"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0})


GENERATORS = {
    "random": Generator(random.getstate, random.setstate, random.seed),
    "numpy": Generator(_read_numpy, _write_numpy, lambda seed: np.random.seed(seed % 2**32)),
    "torch": Generator(
        lambda: _TorchState(each.get_state() for each in _torch_generators()),
        _write_torch,
        lambda seed: [each.manual_seed(seed ^ _TORCH_SALT) for each in _torch_generators()],
    ),
    "spaces": Generator(lambda: UNSEEDED.bit_generator.state, _write_unseeded, _seed_unseeded),
}

if hasattr(os, "register_at_fork"):
    # The processes of an `AsyncVectorEnv` would otherwise all draw the same.
    os.register_at_fork(after_in_child=lambda: _seed_unseeded(os.urandom(16)))


def _without_entropy(seed: int | None = None) -> tuple[np.random.Generator, int]:
    return (UNSEEDED, -1) if seed is None else _make_generator(seed)


@contextmanager
def no_entropy() -> Iterator[None]:
    """A space makes its generator when it is first sampled, which may be the very line that makes the space."""
    outer, seeding.np_random = seeding.np_random, _without_entropy
    try:
        yield
    finally:
        seeding.np_random = outer


def take_over_spaces(items: Iterable[Any]) -> None:
    """A space that a class or module holds may have been sampled before the run. Entropy is larger than any seed."""
    for _, space in (leaf for item in items if isinstance(item, Space) for leaf in trees.leaves(item)):
        bits = getattr(vars(space).get("_np_random"), "bit_generator", None)
        if isinstance(entropy := getattr(getattr(bits, "seed_seq", None), "entropy", None), int) and entropy >> 64:
            space._np_random = UNSEEDED
