"""What the tests of shardwright.torch share. Every rank runs the same test cases, in the same order."""

import contextlib
import itertools
import multiprocessing
import os
import tempfile
import traceback
import unittest
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

import shardwright.torch  # noqa: F401

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
worlds = itertools.count()


@cache
def store():
    return next(dist.rendezvous("env://"))[0]


@contextlib.contextmanager
def world(backend="shardwright"):
    own = dist.PrefixStore(f"world {next(worlds)}", store())
    dist.init_process_group(backend, store=own, rank=RANK, world_size=SIZE, timeout=timedelta(seconds=120))
    try:
        yield
        dist.barrier()
    finally:
        dist.destroy_process_group()


class InWorld(unittest.TestCase):
    backend = "shardwright"

    @classmethod
    def setUpClass(cls):
        cls.enterClassContext(world(cls.backend))

    def run(self, result):
        """After a failure the ranks are out of step, and would only wait for one another."""
        super().run(result)
        if not result.wasSuccessful():
            result.printErrors()
            os._exit(1)


def numbers(*shape, dtype=torch.float32, seed=None):
    """Small integers, whose sums are exact in any order. By default each rank has its own."""
    generator = torch.Generator().manual_seed(RANK if seed is None else seed)
    low, high = (0, 2) if dtype == torch.bool else (0, 4) if dtype == torch.uint8 else (-3, 4)
    return torch.randint(low, high, shape, generator=generator).to(dtype)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def forked(size, body, timeout=60):
    """Runs `body(rank)` in a world of child processes. Returns what each returned or raised, or None if it died."""

    def run(rank, path, pipe):
        torch.set_num_threads(1)
        try:
            own = dist.FileStore(path, size)
            dist.init_process_group(
                "shardwright", store=own, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
            )
            pipe.send(body(rank))
        except BaseException as error:
            error.add_note(traceback.format_exc())
            pipe.send(error)
        dist.destroy_process_group()

    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pipes = []
        for rank in range(size):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=run, args=(rank, f"{folder}/store", theirs))
            process.start()
            theirs.close()
            stack.callback(process.kill)
            stack.callback(process.join, 10)
            pipes.append(ours)
        results = [None] * size
        for rank, pipe in enumerate(pipes):
            assert pipe.poll(300), f"rank {rank} hangs"
            with contextlib.suppress(EOFError):
                results[rank] = pipe.recv()
        return results
