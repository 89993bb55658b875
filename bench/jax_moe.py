"""JAX on the `moe/*` workloads; jax_peer.py runs it. Grouping received rows by expert is not charged."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import moe_workloads
import numpy as np
import numpy.typing as npt
import workloads
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from moe_workloads import EXPERTS, RANKS, Workload

ROWS = PartitionSpec("x")


def route(work: Workload, packed: bool, ids: jax.Array) -> list[jax.Array]:
    counts, positions = jnp.bincount(ids, length=EXPERTS), jnp.arange(work.slots)
    order = jnp.sort(ids * work.slots + positions) % work.slots if packed else jnp.argsort(ids, stable=True)
    in_order = positions - (counts.cumsum() - counts)[ids[order]]
    turns = jnp.zeros_like(ids).at[order].set(in_order, unique_indices=True)
    return [counts, order, turns, turns < work.capacity]


def round_trip(work: Workload, room: int, x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    local = EXPERTS // RANKS
    counts, _, turns, _ = route(work, True, ids)
    counts = counts.reshape(RANKS, local)
    at = ids // local * room + (counts.cumsum(1) - counts).ravel()[ids] + turns
    source = jnp.zeros(RANKS * room, jnp.int32).at[at].set(jnp.arange(work.slots) // work.top_k, unique_indices=True)
    rows = lax.bitcast_convert_type(x, jnp.uint16)[source]  # keeps XLA from widening them
    inbox = lax.optimization_barrier(lax.all_to_all(rows.reshape(RANKS, room, -1), "x", 0, 0))
    rows = lax.all_to_all(inbox, "x", 0, 0).reshape(RANKS * room, -1)
    at = at.reshape(work.tokens, work.top_k)
    terms = [lax.bitcast_convert_type(rows[at[:, j]], x.dtype) * weights[:, j, None] for j in range(work.top_k)]
    return sum(terms[1:], terms[0]).astype(x.dtype)


def run(mesh: Mesh, name: str, time_calls: Callable[[workloads.Call, int], float]) -> None:
    def spread(part: Callable[[int], npt.NDArray[Any]]) -> jax.Array:
        whole: jax.Array = jax.device_put(
            np.concatenate([part(rank) for rank in range(RANKS)]), NamedSharding(mesh, ROWS)
        )
        return whole

    def on_each_rank(function: Callable[..., Any], *arguments: jax.Array) -> Callable[[], Any]:
        return partial(
            jax.jit(jax.shard_map(function, mesh=mesh, in_specs=ROWS, out_specs=ROWS, check_vma=False)), *arguments
        )

    work = moe_workloads.parse(name)
    ids = spread(work.ids)
    if work.kind == "route":
        variants = {
            "packed_sort": on_each_rank(partial(route, work, True), ids),
            "argsort": on_each_rank(partial(route, work, False), ids),
        }
        right = all(
            work.is_routed(0, [np.split(np.asarray(whole), RANKS)[0] for whole in call()]) for call in variants.values()
        )
    else:
        # Shapes are static: each destination gets the least room that drops nothing on this input.
        room = max(int(np.bincount(work.ids(rank) // (EXPERTS // RANKS)).max()) for rank in range(RANKS))
        x = spread(lambda rank: work.x(rank).astype(jnp.bfloat16))
        weights = spread(lambda _: np.full((work.tokens, work.top_k), 1 / work.top_k, np.float32))
        variants = {"shard_map": on_each_rank(partial(round_trip, work, room), x, ids, weights)}
        right = np.array_equal(variants["shard_map"](), x)
    if not right:
        raise SystemExit(f"wrong result: {name}, jax")
    workloads.measure("jax", name, variants, time_calls)
