"""Runs the distributed tests that ship in PyTorch's wheel: shipped.py RANKS [unittest's options].

They choose by the back end's name, so they are told that it is gloo, and get ours wherever they ask for that. Most need
a GPU, and skip themselves.
"""

import inspect
import multiprocessing
import os
import sys
import unittest

import torch.distributed as dist

import shardwright.torch  # noqa: F401

os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": sys.argv[1]}

from torch.testing._internal.distributed import distributed_test


def with_ours(make_group):
    def make(*arguments, **named):
        bound = inspect.signature(make_group).bind(*arguments, **named)
        if bound.arguments.get("backend") == "gloo":
            bound.arguments["backend"] = "shardwright"
        return make_group(*bound.args, **bound.kwargs)

    return make


dist.init_process_group, dist.new_group = with_ours(dist.init_process_group), with_ours(dist.new_group)
# They look for gloo's events in the profiler, which span a call's whole life and have its shapes.
distributed_test.PROFILING_SUPPORTED_BACKENDS.clear()
distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.clear()


class Shipped(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)  # which saves importing PyTorch each time


# These ask for gloo's name, or for the words of its errors.
for name in ("get_backend", *(f"monitored_barrier_gloo{end}" for end in ("", "_rank_0_timeout", "_subgroup"))):
    setattr(Shipped, f"test_{name}", unittest.skip("it needs gloo itself")(getattr(Shipped, f"test_{name}")))

if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *sys.argv[2:]])
