"""Two calls that PyTorch does not pass on to our groups. For other groups they do what they did."""

import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from ._process_group import ProcessGroup

their_monitored_barrier = dist.monitored_barrier
operators = torch.library.Library("_c10d_functional", "IMPL")


@functools.wraps(their_monitored_barrier)
def monitored_barrier(group: Any = None, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
    """PyTorch's refuses every back end whose name is not gloo."""
    used = dist.group.WORLD if group is None else group
    if isinstance(used, ProcessGroup):
        used.monitored_barrier(timeout, wait_all_ranks)
    else:
        their_monitored_barrier(group, timeout, wait_all_ranks)


def all_gather_into_tensor_out(own: torch.Tensor, size: int, name: Any, *, out: torch.Tensor) -> Any:
    """torch.compile chooses this operator, whose kernel passes by the methods of a group that is written in Python."""
    group = distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name
    if not isinstance(group, ProcessGroup):
        operator = torch.ops._c10d_functional.all_gather_into_tensor_out.default
        return operator._op_dk(torch.DispatchKey.CompositeExplicitAutograd, own, size, name, out=out)
    torch._C._distributed_c10d._register_work(out, group.all_gather_single(out, own))
    return out


def override() -> None:
    dist.monitored_barrier = distributed_c10d.monitored_barrier = monitored_barrier
    if torch.__version__ < "2.14":
        operators.impl("all_gather_into_tensor_out", all_gather_into_tensor_out, "CPU")
