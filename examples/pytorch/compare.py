"""Reshards PyTorch tensors with Shardwright and with DTensor, and compares the results: compare.py LIBRARY.

LIBRARY is reshard.cpp, built as a shared library.
"""

import ctypes
import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

RANKS = 4
SHAPE = (5, 7)  # no axis divides it
CAPSULE = b"dltensor_versioned"

# Python passes DLPack in capsules. PyTorch takes over the tensor in one that it is given.
pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Call(ctypes.Structure):
    _fields_ = (
        ("rows", ctypes.c_int64),
        ("columns", ctypes.c_int64),
        ("inputs", ctypes.c_void_p * RANKS),
        ("outputs", ctypes.c_void_p * RANKS),
        ("error", ctypes.c_char * 512),
    )


def reshard(name: str, parts: list[torch.Tensor]) -> list[torch.Tensor]:
    """Lends each rank's part to a function of the library, and adopts the parts that it returns."""
    capsules = [part.__dlpack__(max_version=(1, 0)) for part in parts]
    call = Call(*SHAPE, tuple(pointer_of(capsule, CAPSULE) for capsule in capsules))
    function = ctypes.CDLL(os.path.abspath(sys.argv[1]))[name]
    function.restype = ctypes.c_bool
    if not function(ctypes.byref(call)):
        raise ValueError(call.error.decode())
    return [torch.from_dlpack(capsule_of(pointer, CAPSULE, None)) for pointer in call.outputs]


def parts_of(tensor: DTensor) -> list[torch.Tensor]:
    parts: list[Any] = [None] * RANKS
    dist.all_gather_object(parts, tensor.to_local().clone())
    return parts


def compare(name: str, before: DTensor, after: DTensor) -> None:
    parts, expected = parts_of(before), parts_of(after)
    if dist.get_rank() != 0:
        return
    for memory, inputs in {
        "row-major": parts,
        "column-major": [part.t().contiguous().t() for part in parts],
        "sliced": [part.repeat_interleave(2, dim=1)[:, 1::2] for part in parts],
    }.items():
        torch.testing.assert_close(reshard(name, inputs), expected, rtol=0, atol=0)
        print(f"{name}, {memory} {parts[0].dtype}: equal to DTensor's result")
    try:
        reshard(name, [part.half() for part in parts])
    except ValueError as error:
        print(f"{name} refuses another type: {error}")


def run_rank(rank: int, store: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (2, 2))
    torch.manual_seed(rank)

    weights = distribute_tensor(torch.randn(SHAPE, dtype=torch.bfloat16), mesh, [Shard(0), Shard(1)])
    compare("swap_axes", weights, weights.redistribute(mesh, [Shard(1), Shard(0)]))

    term = torch.randn(SHAPE).chunk(2, dim=1)[mesh.get_local_rank(1)].contiguous()
    terms = DTensor.from_local(term, mesh, [Partial(), Shard(1)], shape=weights.shape, stride=weights.stride())
    compare("sum_and_gather", terms, terms.redistribute(mesh, [Shard(0), Replicate()]))

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run_rank, (f"{folder}/store",), RANKS, start_method="fork")
