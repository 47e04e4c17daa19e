"""Cached sequences of one or more sources, and how often an epoch draws each."""

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from data.cache import TARGET, Entry
from data.errors import DataError

MAX_REPEATED_EXAMPLES = 100_000_000


def shuffled(count: int, *key: int | str) -> np.ndarray:
    """A permutation fixed by `key`. NumPy promises never to change `RandomState`'s results."""
    seed = np.frombuffer(hashlib.sha256("/".join(map(str, key)).encode()).digest(), "<u4")
    return np.random.RandomState(seed).permutation(count)


@dataclass(frozen=True)
class Part:
    """Some of one source's sequences."""

    entry: Entry
    chosen: np.ndarray
    weight: float | None = None


class Examples:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._part_of = np.repeat(np.arange(len(parts), dtype=np.int32), [len(part.chosen) for part in parts])
        self._ends = np.concatenate([np.cumsum(part.entry.lengths)[part.chosen] for part in parts])
        self.lengths = np.concatenate([part.entry.lengths[part.chosen] for part in parts])
        self.tokens = int(self.lengths.sum())
        self.target_tokens = sum(int(part.entry.target_counts[part.chosen].sum()) for part in parts)
        self.longest = int(self.lengths.max(initial=0))
        self.sizes = [len(part.chosen) for part in parts]
        self.draws = _draws(self.sizes, [part.weight for part in parts])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """An example's ids, and which of them are trained."""
        end = self._ends[index]
        stored = self._parts[self._part_of[index]].entry.tokens[end - self.lengths[index] : end]
        return (stored & ~TARGET).view(np.int32), stored >= TARGET

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return map(self.__getitem__, range(len(self)))

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part, draws in zip(self._parts, self.draws, strict=True):
            digest.update(f"{part.entry.digest} {draws}".encode() + part.chosen.astype("<i8").tobytes())
        return digest.hexdigest()

    def epoch(self, seed: int) -> np.ndarray:
        """The examples of an epoch: in file order, with weighted sources repeated and evenly interleaved."""
        if all(part.weight is None for part in self._parts):
            return np.arange(len(self))
        indices, times = [], []
        firsts = itertools.accumulate(self.sizes, initial=0)
        for first, size, draws in zip(firsts, self.sizes, self.draws, strict=False):
            passes, rest = divmod(draws, size)
            extra = np.sort(shuffled(size, seed, "repeat", first)[:rest])
            indices.append(first + np.concatenate([np.tile(np.arange(size), passes), extra]))
            times.append((np.arange(draws) + 0.5) / draws)
        return np.concatenate(indices)[np.argsort(np.concatenate(times), kind="stable")]


def _draws(sizes: list[int], weights: list[float | None]) -> list[int]:
    """How many examples each source gives to an epoch, which ends when all have been seen once."""
    if all(weight is None for weight in weights):
        return sizes
    shares = [1 if weight is None else weight for weight in weights]
    scale = max(size / share for size, share in zip(sizes, shares, strict=True))
    if scale * sum(shares) - sum(sizes) > MAX_REPEATED_EXAMPLES:
        raise DataError(
            f"With these weights an epoch repeats more than {MAX_REPEATED_EXAMPLES:,} examples. "
            "Bring the weights in data.train closer to the sources' sizes."
        )
    return [round(scale * share) for share in shares]
