"""PyTorch's own parallel code gives the same results in our world as in gloo's. Run it under torchrun."""

import tempfile
import unittest

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from ranks import RANK, SIZE, assert_same, numbers, world
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

WIDTH = 24


def layers(count=3):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(count)))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def trained(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(batch).float().square().mean().backward()
        optimizer.step()
    return [whole(parameter) for parameter in model.parameters()]


class Clients(unittest.TestCase):
    def same(self, client, sums_of=SIZE):
        """Two terms have one sum, whatever their order."""
        results = []
        for backend in ("shardwright", "gloo"):
            with world(backend):
                results.append(client())
        (assert_same if sums_of <= 2 else torch.testing.assert_close)(*results)

    def test_ddp(self):
        def client():
            model = DistributedDataParallel(layers(), bucket_cap_mb=0.002, find_unused_parameters=True)
            return trained(model, numbers(5, WIDTH))

        self.same(client)

    def test_ddp_with_sparse_gradients(self):
        def client():
            torch.manual_seed(0)
            return trained(DistributedDataParallel(nn.Embedding(9, 4, sparse=True)), numbers(6).long() + 3)

        self.same(client)

    def fsdp(self, mesh_shape, **options):
        mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=("replicate", "shard")[-len(mesh_shape) :])
        model = layers()
        for module in (*model, model):
            fully_shard(module, mesh=mesh, **options)
        return trained(model, numbers(5, WIDTH))

    def test_fsdp2(self):
        self.same(lambda: self.fsdp((SIZE,)))

    def test_fsdp2_with_replicas_in_bfloat16(self):
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        self.same(lambda: self.fsdp((SIZE // 2, 2), mp_policy=policy), sums_of=2)

    def test_dtensor(self):
        def client():
            mesh = init_device_mesh("cpu", (SIZE // 2, 2))
            tensor = distribute_tensor(numbers(7, 5), mesh, [Shard(0), Shard(1)])
            terms = DTensor.from_local(numbers(7, 5), mesh, [Partial(), Partial()])
            targets = ([Shard(1), Shard(0)], [Replicate(), Shard(0)], [Replicate(), Replicate()])
            moved = [each.redistribute(mesh, target).to_local() + 0 for each in (tensor, terms) for target in targets]
            return moved, (tensor @ tensor.t()).full_tensor() + 0

        self.same(client, sums_of=0)

    def test_tensor_parallel_under_fsdp2(self):
        def client():
            mesh = init_device_mesh("cpu", (SIZE // 2, 2), mesh_dim_names=("dp", "tp"))
            model = parallelize_module(layers(2), mesh["tp"], {"0.0": ColwiseParallel(), "1.0": RowwiseParallel()})
            return trained(fully_shard(model, mesh=mesh["dp"]), numbers(5, WIDTH, seed=RANK // 2))

        self.same(client, sums_of=2)

    def test_pipelining(self):
        def client():
            own, losses = layers(SIZE)[RANK], []
            schedule = Schedule1F1B(PipelineStage(own, RANK, SIZE, torch.device("cpu")), 4, nn.functional.mse_loss)
            inputs = [numbers(8, WIDTH)] if RANK == 0 else []
            schedule.step(*inputs, **({"target": numbers(8, WIDTH), "losses": losses} if RANK == SIZE - 1 else {}))
            return losses, [parameter.grad for parameter in own.parameters()]

        self.same(client, sums_of=0)

    def test_checkpoints(self):
        with world(), tempfile.TemporaryDirectory() as own:
            folder = [own]
            dist.broadcast_object_list(folder)
            mesh = init_device_mesh("cpu", (SIZE,))
            saved = {"weight": distribute_tensor(numbers(9, 6, seed=1), mesh, [Shard(0)])}
            loaded = {"weight": distribute_tensor(torch.zeros(9, 6), mesh, [Shard(1)])}
            checkpoint.async_save(saved, checkpoint_id=folder[0]).result()
            checkpoint.load(loaded, checkpoint_id=folder[0])
            assert_same(loaded["weight"].full_tensor() + 0, numbers(9, 6, seed=1))

    def test_transformers(self):
        from transformers import LlamaConfig, LlamaForCausalLM
        from transformers.distributed import DistributedConfig

        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 64}
        torch.manual_seed(0)
        serial, prompt = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)), torch.tensor([[3, 14, 15, 9]])

        def client():
            model = LlamaForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=SIZE))
            weight = model.model.layers[0].mlp.up_proj.weight
            self.assertEqual(getattr(weight, "_local_tensor", weight).shape, (64 // SIZE, 32))
            logits = model(prompt).logits.detach() + 0
            torch.testing.assert_close(logits, serial(prompt).logits)
            return logits, model.generate(prompt, max_new_tokens=8, do_sample=False)

        with tempfile.TemporaryDirectory() as folder:
            serial.save_pretrained(folder)
            self.same(client)
