"""Two ranks train under FSDP2 and two serve under tensor parallelism: torchrun --nproc-per-node 4 train_and_serve.py"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

import shardwright.torch

dist.init_process_group("shardwright")
trainers, servers = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])
trains = dist.get_rank() < 2

torch.manual_seed(0)
model = torch.nn.Linear(8, 6, dtype=torch.float32 if trains else torch.bfloat16)
if trains:
    fully_shard(model, mesh=trainers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
else:
    parallelize_module(model, servers, RowwiseParallel())

state = model.state_dict()
sync = shardwright.torch.Sync(state if trains else None, None if trains else state)
for _ in range(3):
    if trains:
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
    sync()

whole = shardwright.torch.redistribute(state["weight"], placements=[Replicate()]).to_local().bfloat16()
trained = whole.clone()
dist.broadcast(trained, 0)
assert torch.equal(whole, trained), "every rank has the trained weights"
dist.destroy_process_group()
