"""JAX on XLA's host devices, which are threads: `python jax_peer.py RANKS WORKLOAD...`."""

import sys
import time

import jax
import jax_drop
import jax_moe
import numpy as np
import workloads
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def time_calls(call: workloads.Call, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        jax.block_until_ready(call())
    return (time.perf_counter() - start) / count


def sharding(mesh: Mesh, layout: list[str], dims: tuple[str, ...] = ("S0", "S1")) -> NamedSharding:
    placed = list(zip(mesh.axis_names, layout, strict=True))
    cuts = (tuple(axis for axis, placement in placed if placement == dim) or None for dim in dims)
    return NamedSharding(mesh, PartitionSpec(*cuts))


def reductions(mesh: Mesh, work: workloads.Workload, x: jax.Array) -> dict[str, workloads.Call]:
    """A leading dimension of `x` holds the terms."""
    target = sharding(mesh, work.target)

    def by_hand(terms: jax.Array) -> jax.Array:
        if work.target[0] == "R":
            total: jax.Array = lax.psum(terms[0], "x")
            return total
        total = lax.psum_scatter(terms[0], "x", scatter_dimension=int(work.target[0][1]), tiled=True)
        if mesh.size > 2:
            total = lax.all_gather(total, "y", tiled=True)
        return total

    specs = sharding(mesh, work.source, ("P", "S0", "S1")).spec
    automatic = jax.jit(lambda terms: terms.sum(0), out_shardings=target)
    manual = jax.jit(jax.shard_map(by_hand, mesh=mesh, in_specs=specs, out_specs=target.spec, check_vma=False))
    return {"jit": lambda: automatic(x), "shard_map": lambda: manual(x)}


def copies(mesh: Mesh, work: workloads.Workload, x: jax.Array) -> dict[str, workloads.Call]:
    if work.transposed:
        turn = jax.jit(lambda t: t.T, out_shardings=sharding(mesh, work.target, ("S1", "S0")))
        return {"jit": lambda: turn(x)}
    target = sharding(mesh, work.target)
    move = jax.jit(lambda t: t, out_shardings=target)
    shards = [shard.data for shard in x.addressable_shards]

    def put() -> object:
        # An array caches its host copy; a new handle on the same buffers keeps device_put honest.
        return jax.device_put(jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards), target)

    return {"jit": lambda: move(x), "device_put": put}


def redistribute(mesh: Mesh, work: workloads.Workload) -> None:
    # JAX rejects uneven shards, so odd extents arrive already padded, and the padding is not charged.
    whole = workloads.values(tuple(n + n % 2 for n in work.shape))
    if "P" in work.source:
        terms = jax.device_put(np.stack([whole, 2 * whole]), sharding(mesh, work.source, ("P", "S0", "S1")))
        variants, expected = reductions(mesh, work, terms), 3 * whole
    else:
        variants = copies(mesh, work, jax.device_put(whole, sharding(mesh, work.source)))
        expected = whole.T if work.transposed else whole
    for name, call in variants.items():
        if not np.array_equal(np.asarray(call()), expected):
            raise SystemExit(f"wrong result: {work.name}, jax, {name}")
    workloads.measure("jax", work.name, variants, time_calls)


def main(ranks: int, names: list[str]) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", ranks)
    axes = ("x",) if ranks == 2 else ("x", "y")
    mesh = Mesh(np.array(jax.devices()).reshape((2,) * len(axes)), axes)
    for name in names:
        if name.startswith("moe/"):
            jax_moe.run(mesh, name, time_calls)
        elif name.startswith("drop/"):
            jax_drop.run(mesh, name, time_calls)
        else:
            redistribute(mesh, workloads.parse(name))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
