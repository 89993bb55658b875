"""JAX on the `drop/*` workloads; jax_peer.py runs it. Each variant is one device's work."""

from collections.abc import Callable
from functools import partial

import drop_workloads
import jax
import jax.numpy as jnp
import numpy as np
import workloads
from drop_workloads import KEPT, LENGTH, ROWS
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Variant = Callable[..., Array]


def by_sorting(index: Array) -> Array:
    return jnp.sort(index, stable=False)


def by_marking(index: Array) -> Array:
    """Sorts distinct indices."""
    rows = jnp.arange(ROWS)[:, None]
    marks = jnp.zeros((ROWS, LENGTH), jnp.int32).at[rows, index].set(1, unique_indices=True, mode="promise_in_bounds")
    place = jnp.take_along_axis(marks.cumsum(1) - 1, index, 1, mode="promise_in_bounds")
    return jnp.empty_like(index).at[rows, place].set(index, unique_indices=True, mode="promise_in_bounds")


def sample(generator: str, sort: Variant, seed: Array) -> Array:
    noise = jax.random.uniform(jax.random.key(seed[0], impl=generator), (ROWS, LENGTH))
    return sort(lax.top_k(noise, KEPT)[1])


def pick(rows: Array, index: Array) -> Array:
    return rows.at[index].get(unique_indices=True, indices_are_sorted=True, mode="promise_in_bounds")


def put(rows: Array, index: Array, kept: Array) -> Array:
    return rows.at[index].set(kept, unique_indices=True, indices_are_sorted=True, mode="promise_in_bounds")


def rows_then_columns(mask: Array, index: Array) -> Array:
    return jax.vmap(pick, (0, None))(pick(mask, index), index)


def by_pairs(mask: Array, index: Array) -> Array:
    return mask.at[index[:, None], index].get(unique_indices=True, mode="promise_in_bounds")


def by_transposing(mask: Array, index: Array) -> Array:
    return pick(pick(mask, index).T, index).T


def for_all_layers(one: Variant) -> dict[str, Variant]:
    return {
        f"{one.__name__}_vmap": jax.vmap(jax.vmap(one), (None, 0)),
        f"{one.__name__}_loop": lambda mask, index: lax.map(partial(jax.vmap(one), mask), index),
    }


VARIANTS: dict[str, dict[str, Variant]] = {
    "drop/sample": {
        f"{generator}_{sort.__name__}": partial(sample, generator, sort)
        for generator in ("threefry2x32", "rbg")
        for sort in (by_sorting, by_marking)
    },
    "drop/sort": {"sort": by_sorting, "marks": by_marking},
    "drop/gather": {"gather": jax.vmap(pick)},
    "drop/scatter": {"donated": jax.vmap(put)},
    "drop/mask": for_all_layers(rows_then_columns) | for_all_layers(by_pairs) | for_all_layers(by_transposing),
}


def prepare(mesh: Mesh, variant: Variant, inputs: list[Array], in_place: bool) -> Callable[[], Array]:
    spec = PartitionSpec("x")
    mapped = jax.shard_map(variant, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    compiled = jax.jit(mapped, donate_argnums=(0,) if in_place else ())

    def call() -> Array:
        result: Array = compiled(*inputs)
        if in_place:
            inputs[0] = result
        return result

    return call


def run(mesh: Mesh, name: str, time_calls: Callable[[workloads.Call, int], float]) -> None:
    problem = drop_workloads.problem(name)
    arrays = [np.concatenate([array] * mesh.size) for array in problem.inputs] or [np.arange(mesh.size)]
    inputs = [jnp.copy(jax.device_put(array, NamedSharding(mesh, PartitionSpec("x")))) for array in arrays]
    calls: dict[str, workloads.Call] = {}
    for label, variant in VARIANTS[name].items():
        calls[label] = prepare(mesh, variant, inputs, name == "drop/scatter")
        if not all(map(problem.is_right, np.split(np.array(calls[label]()), mesh.size))):
            raise SystemExit(f"wrong result: {name}, jax, {label}")
    workloads.measure("jax", name, calls, time_calls)
