"""PyTorch's DTensor over gloo: `python torch_peer.py RANKS WORKLOAD...`."""

import os
import sys
import tempfile
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch_drop
import torch_moe
import workloads
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

PLACEMENTS = {"S0": Shard(0), "S1": Shard(1), "R": Replicate(), "P": Partial()}


def time_calls(call: workloads.Call, count: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    slowest = torch.tensor([(time.perf_counter() - start) / count], dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest.item())


def local_part(whole: torch.Tensor, layout: list[str], coordinate: Sequence[int]) -> torch.Tensor:
    for placement, position in zip(layout, coordinate, strict=True):
        if placement[0] == "S":
            whole = whole.chunk(2, int(placement[1]))[position]
        elif placement == "P":
            whole = whole * (position + 1)
    return whole.contiguous()


def redistribute(mesh: DeviceMesh, work: workloads.Workload) -> None:
    whole = torch.from_numpy(workloads.values(work.shape))
    coordinate = mesh.get_coordinate() or []
    x = DTensor.from_local(
        local_part(whole, work.source, coordinate),
        mesh,
        [PLACEMENTS[name] for name in work.source],
        shape=whole.shape,
        stride=whole.stride(),
    )
    target = [PLACEMENTS[name] for name in work.target]
    expected = local_part(whole, work.target, coordinate) * (3 if "P" in work.source else 1)

    def move() -> torch.Tensor:
        y = x.redistribute(mesh, target).to_local()
        done: torch.Tensor = y.wait() if hasattr(y, "wait") else y
        return done

    variants: dict[str, workloads.Call] = {"dtensor": move}
    if work.transposed:
        expected = expected.t().contiguous()
        out = torch.empty_like(expected)
        variants = {"contiguous": lambda: move().t().contiguous(), "copy_": lambda: out.copy_(move().t())}
    for name, call in variants.items():
        result = call()
        if not (isinstance(result, torch.Tensor) and torch.equal(result, expected)):
            raise SystemExit(f"wrong result: {work.name}, torch, {name}")
    workloads.measure("torch", work.name, variants, time_calls, reports=dist.get_rank() == 0)


def worker(rank: int, ranks: int, store: str, names: list[str]) -> None:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) >= ranks:
        os.sched_setaffinity(0, {cores[rank]})
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (2,) if ranks == 2 else (2, 2))
    for name in names:
        if name.startswith("moe/"):
            torch_moe.run(name, time_calls, rank)
        elif name.startswith("drop/"):
            torch_drop.run(name, time_calls, rank)
        else:
            redistribute(mesh, workloads.parse(name))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        world = int(sys.argv[1])
        arguments = (world, f"{folder}/store", sys.argv[2:])
        torch.multiprocessing.start_processes(worker, arguments, world, start_method="fork")
