"""One rank's data in the `drop/*` workloads, and their right results. drop_bench.cpp has the same sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import workloads

LAYERS, BATCH, LENGTH, KEPT, CHANNELS, MASK_BATCH = 24, 16, 2048, 512, 1024, 2
ROWS = LAYERS * BATCH

Array: TypeAlias = npt.NDArray[Any]


@dataclass(frozen=True)
class Problem:
    inputs: tuple[Array, ...]
    is_right: Callable[[Array], bool]


def is_sample(result: Array) -> bool:
    rows = result.reshape(ROWS, KEPT)
    return bool((np.diff(rows) > 0).all() and rows.min() >= 0 and rows.max() < LENGTH)


def expecting(expected: Array, *inputs: Array) -> Problem:
    return Problem(inputs, lambda result: bool(np.array_equal(result.reshape(expected.shape), expected)))


def problem(name: str) -> Problem:
    if name == "drop/sample":
        return Problem((), is_sample)
    shuffled = np.random.default_rng(0).random((ROWS, LENGTH)).argsort(1)[:, :KEPT].astype(np.int32)
    ordered = np.sort(shuffled)
    if name == "drop/sort":
        return expecting(ordered, shuffled)
    if name == "drop/mask":
        mask = workloads.values((MASK_BATCH, LENGTH, LENGTH))
        index = ordered.reshape(LAYERS, BATCH, KEPT)[:, :MASK_BATCH].copy()
        return expecting(mask[np.arange(MASK_BATCH)[:, None, None], index[..., None], index[:, :, None]], mask, index)
    tokens, index = workloads.values((BATCH, LENGTH, CHANNELS)), ordered[:BATCH]
    places = (np.arange(BATCH)[:, None], index)
    if name == "drop/gather":
        return expecting(tokens[places], tokens, index)
    kept, scattered = -workloads.values((BATCH, KEPT, CHANNELS)), tokens.copy()
    scattered[places] = kept
    return expecting(scattered, tokens, index, kept)
