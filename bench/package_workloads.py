"""What package_bench.py times. A workload makes its step in the current world, and a step returns its results."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from shardwright.torch import Fused, Sync

Step = Callable[[], list[torch.Tensor]]
Workload = Callable[[], Step]

LLAMA = {
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_attention_heads": 8,
    "num_hidden_layers": 8,
    "vocab_size": 4096,
}
FUSED = {"q_proj": ("q_proj", "k_proj", "v_proj"), "gate_proj": ("gate_proj", "up_proj")}


def collective(name: str, size: int) -> Step:
    count = size // 4
    part = count // dist.get_world_size()
    given = (torch.arange(part if name == "all-gather" else count) % 7 + dist.get_rank()).float()
    if name == "all-reduce":  # repeats reach infinity, which is added as fast as any number
        return lambda: dist.all_reduce(given) or [given]
    result = torch.empty(count if name == "all-gather" else part)
    call = dist.all_gather_single if name == "all-gather" else dist.reduce_scatter_single
    return lambda: call(result, given) or [result]


@functools.cache
def llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**LLAMA, eos_token_id=None))


def decoding() -> Step:
    """Of 16 tokens, under Transformers' tensor parallelism."""
    from transformers.distributed import DistributedConfig

    with tempfile.TemporaryDirectory() as own:
        llama().save_pretrained(own)  # which only rank 0 does
        folder = [own]
        dist.broadcast_object_list(folder)
        config = DistributedConfig(tp_size=dist.get_world_size())
        model = type(llama()).from_pretrained(folder[0], distributed_config=config)
        dist.barrier()
    return lambda: [model.generate(torch.arange(1, 9)[None], max_new_tokens=16, do_sample=False)]


def syncing() -> Step:
    """From FSDP in float32 on the first two ranks, to tensor parallelism in bfloat16 on the last two."""
    ranks = list(range(dist.get_world_size()))
    trainer, engine = DeviceMesh("cpu", ranks[:2]), DeviceMesh("cpu", ranks[-2:])
    wholes = llama().state_dict()
    source = {name: distribute_tensor(whole, trainer, [Shard(0)], src_data_rank=None) for name, whole in wholes.items()}
    parts_of = {
        name: [name.replace(kind, part) for part in FUSED.get(kind, [kind])]
        for name in wholes
        if (kind := name.split(".")[-2]) not in ("k_proj", "v_proj", "up_proj")
    }
    cuts = {name: None if "norm" in name else int("o_proj" in name or "down_proj" in name) for name in parts_of}
    target = {}
    for name, parts in parts_of.items():
        zeros = torch.cat([wholes[part] for part in parts]).bfloat16().zero_()
        placement = Replicate() if cuts[name] is None else Shard(cuts[name])
        target[name] = distribute_tensor(zeros, engine, [placement], src_data_rank=None)
    results = {name: tensor.to_local() for name, tensor in target.items()}
    trains, position = trainer.get_coordinate() is not None, engine.get_coordinate()

    def by_broadcast() -> None:
        """It converts before it gathers, which halves its bytes."""
        for name, parts in parts_of.items():
            row = 0
            for part in parts:
                whole = source[part].bfloat16().full_tensor() if trains else results[name].new_empty(wholes[part].shape)
                dist.broadcast(whole, 0)
                if position is not None:
                    own = whole if cuts[name] is None else whole.chunk(2, cuts[name])[position[0]]
                    results[name][row : row + len(own)].copy_(own)
                    row += len(own)

    fuse = {name: Fused(parts, cut_each=True) for name, parts in parts_of.items() if len(parts) > 1}
    sync: Callable[[], object] = by_broadcast if dist.get_backend() == "gloo" else Sync(source, target, fuse=fuse)
    return lambda: (sync(), list(results.values()))[1]
