"""The moves that DTensor gets wrong or refuses come out right. tests/data has the format."""

import json
import math
import unittest
from pathlib import Path

import torch
from ranks import forked
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardwright.torch import redistribute

CASES = [json.loads(line) for line in (Path(__file__).parents[1] / "data/torch_faults.jsonl").read_text().splitlines()]


def placements_of(case, side):
    def placement(axis, text):
        if text.startswith("SS"):
            return _StridedShard(int(text[2:]), split_factor=case[f"{side}_split"][axis])
        return Shard(int(text[1:])) if text[0] == "S" else Partial(text[1:]) if text[0] == "P" else Replicate()

    return [placement(*each) for each in enumerate(case[side])]


def input_of(case, coordinates):
    def chunk(tensor, dim, parts, part):
        size = -(-tensor.shape[dim] // parts)
        return tensor[(slice(None),) * dim + (slice(part * size, (part + 1) * size),)]

    g, k, ops = torch.arange(math.prod(case["shape"])).view(case["shape"]), 0, set()
    for each, parts, part in zip(placements_of(case, "src"), case["mesh"], coordinates, strict=True):
        if each.is_partial():
            k = k * parts + part
            ops.add(each.reduce_op)
        elif not each.is_replicate():
            factor = getattr(each, "split_factor", 1)
            pieces = [chunk(g, each.dim, factor, piece) for piece in range(factor)]
            g = torch.cat([chunk(piece, each.dim, parts, part) for piece in pieces], each.dim)
    if ops == {"product"}:
        return (1 + (g + k) % 3) * torch.where((g + k) % 4 == 3, -1, 1) * (case["scale"] * (g + 1) if k == 0 else 1)
    return case["scale"] * ((8 * (g + 1) + (3 * g + 5 * k) % 8) * (1 - 2 * (g % 2)) if ops else g + 1)


def checksum(tensor):
    return int((tensor.flatten().double() * torch.arange(1, tensor.numel() + 1)).sum())


def run_cases(rank):
    """Returns the ids of those that this rank has checked."""
    checked = []
    for case in CASES:
        mesh = DeviceMesh("cpu", torch.arange(math.prod(case["mesh"])).view(case["mesh"]), _init_backend=False)
        if rank >= mesh.size():
            continue
        own = input_of(case, torch.unravel_index(torch.tensor(rank), case["mesh"])).float()
        whole = torch.empty(case["shape"])
        tensor = DTensor.from_local(own, mesh, placements_of(case, "src"), shape=whole.shape, stride=whole.stride())
        moved = redistribute(tensor, mesh, placements_of(case, "dst"))
        assert list(moved.to_local().shape) == case["shapes"][rank], case["id"]
        # A value may be split into terms in any way.
        assert case["kind"] == "to_partial" or checksum(moved.to_local()) == case["checksums"][rank], case["id"]
        assert checksum(redistribute(moved, mesh, [Replicate()] * mesh.ndim).to_local()) == case["logical"], case["id"]
        checked.append(case["id"])
    return checked


class Faults(unittest.TestCase):
    def test_all_come_out_right(self):
        for rank, checked in enumerate(forked(8, run_cases)):
            if isinstance(checked, BaseException):
                raise checked
            self.assertEqual(checked, [case["id"] for case in CASES if rank < math.prod(case["mesh"])])
