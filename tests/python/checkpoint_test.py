"""The command shardwright-checkpoint, between PyTorch's training and checkpoints and Transformers."""

import pickle
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from ranks import assert_same, forked
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from transformers import LlamaConfig, LlamaForCausalLM

torch.set_num_threads(1)
CONFIG = LlamaConfig(hidden_size=16, intermediate_size=22, num_attention_heads=4, num_hidden_layers=2, vocab_size=31)
BATCH = torch.arange(24).view(4, 6)


def llama(seed=0):
    torch.manual_seed(seed)
    return LlamaForCausalLM(CONFIG)


def train(model, batch):
    model(batch, labels=batch).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


class Command(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def run_tool(self, *words, status=0):
        done = subprocess.run(
            ["shardwright-checkpoint", *words], cwd=self.folder, capture_output=True, text=True, check=False
        )
        self.assertEqual(done.returncode, status, done.stderr)
        return done.stdout + done.stderr

    def on_ranks(self, size, body):
        for result in forked(size, lambda rank: body(rank) or "done"):
            if result != "done":
                raise result

    def test_a_step_on_4_ranks_is_merged(self):
        serial = llama()
        serial.save_pretrained(self.folder / "model")
        self.run_tool("split", "--ranks=4", "--fsdp=4", "model", "ranks")

        def step(rank):
            path, model = self.folder / f"ranks/rank-{rank:05}-of-00004.safetensors", fully_shard(llama(seed=1))
            parts = {name: tensor.to_local() for name, tensor in model.state_dict().items()}
            for name, loaded in load_file(path).items():
                parts[name].copy_(loaded)
            train(model, BATCH[rank : rank + 1])
            save_file({name: tensor.to_local().clone() for name, tensor in model.state_dict().items()}, path)

        self.on_ranks(4, step)
        self.assertIn("--changed", self.run_tool("merge", "ranks", "merged", status=1))
        self.run_tool("merge", "--changed", "ranks", "merged")
        train(serial, BATCH)
        torch.testing.assert_close(
            LlamaForCausalLM.from_pretrained(self.folder / "merged").state_dict(), serial.state_dict()
        )

    def wholes(self):
        return llama().state_dict() | {
            "steps": torch.tensor(3),
            "few": torch.tensor([True, False]),
            "half": torch.ones(5, 2).bfloat16(),
        }

    def save_on_4_ranks(self, writer, **more):
        def save(_):
            mesh, state = init_device_mesh("cpu", (2, 2)), self.wholes()
            for name, whole in state.items():
                placements = [Shard(0), Shard(-1) if "mlp" in name else Shard(0) if "few" in name else Replicate()]
                state[name] = distribute_tensor(whole, mesh, placements) if whole.dim() > 0 else whole
            dcp.save(state | more, storage_writer=writer(self.folder / "saved"))

        self.on_ranks(4, save)

    def check_resharded_to_3(self):
        def load(_):
            mesh, wholes = init_device_mesh("cpu", (3,)), self.wholes()
            cut = {
                name: distribute_tensor(whole, mesh, [Shard(0)]) if whole.dim() > 0 else whole
                for name, whole in wholes.items()
            }
            state = {name: torch.zeros_like(tensor) for name, tensor in cut.items()}
            dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(self.folder / "three")))
            assert_same(
                *([getattr(tensor, "_local_tensor", tensor) for tensor in each.values()] for each in (state, cut))
            )

        self.run_tool("reshard", "--ranks=3", "saved", "three")
        self.assertEqual(len(list(self.folder.glob("three/shard-*"))), 3)
        self.on_ranks(3, load)
        self.run_tool("merge", "saved", "merged")
        assert_same(load_file(self.folder / "merged/model.safetensors"), self.wholes())

    def test_safetensors_shards(self):
        self.save_on_4_ranks(lambda path: dcp.HuggingFaceStorageWriter(str(path), save_distributed=True))
        self.check_resharded_to_3()

    def test_a_pickled_checkpoint(self):
        self.save_on_4_ranks(dcp.FileSystemWriter, note="no tensor")
        self.assertRegex(self.run_tool("inspect", "saved"), r"(?s)lm_head.weight +F32 +\[31,16\].*no tensors: 'note'")
        self.check_resharded_to_3()
        self.assertEqual({path.name for path in self.folder.iterdir()}, {"saved", "three", "merged"})

    def test_pickled_tensors_of_any_layout_and_without_checksums(self):
        state = {
            "turned": torch.arange(6.0).view(2, 3).t(),
            "sliced": torch.arange(9)[2:7],
            "conjugate": torch.tensor([1 + 2j]).conj(),
            "empty": torch.empty(0, 2),
            "plain": torch.arange(5).to(torch.float8_e4m3fn),
        }
        self.addCleanup(torch.serialization.set_crc32_options, True)
        torch.serialization.set_crc32_options(False)
        dcp.save(state, checkpoint_id=self.folder / "saved", no_dist=True)
        self.run_tool("merge", "saved", "merged")
        assert_same(load_file(self.folder / "merged/model.safetensors"), state)

    def test_a_checkpoint_with_the_fields_of_a_later_pytorch(self):
        state, properties = {"x": torch.arange(6.0)}, dcp.metadata.TensorProperties
        fields = properties.__getstate__
        with mock.patch.object(properties, "__getstate__", lambda self: (*fields(self), (1,))):
            dcp.save(state, checkpoint_id=self.folder / "saved", no_dist=True)
        self.run_tool("merge", "saved", "merged")
        assert_same(load_file(self.folder / "merged/model.safetensors"), state)

    def test_a_damaged_pickled_tensor_is_named(self):
        dcp.save({"x": torch.full((100,), 65, dtype=torch.uint8)}, checkpoint_id=self.folder / "saved", no_dist=True)
        path = self.folder / "saved/__0_0.distcp"
        path.write_bytes(path.read_bytes().replace(b"A" * 100, b"A" * 99 + b"B"))
        self.assertIn("'__0_0.distcp' is damaged", self.run_tool("merge", "saved", "merged", status=1))

    def test_a_large_pickled_tensor_takes_no_more_memory_than_a_small_one(self):
        def peak_mib(mib):
            dcp.save({"x": torch.zeros(mib, 1 << 18)}, checkpoint_id=self.folder / str(mib), no_dist=True)
            command = ["shardwright-checkpoint", "merge", "--memory=4", str(mib), f"merged {mib}"]
            # A child of this process would begin with this one's peak.
            child = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=2)"
            child += "; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
            return int(subprocess.check_output([sys.executable, "-c", child, *command], cwd=self.folder)) / 1024

        self.assertLess(peak_mib(128), peak_mib(1) + 16)

    def test_a_pickle_runs_no_code(self):
        class Touch:
            def __reduce__(_):
                return open, (str(self.folder / "touched"), "w")

        (self.folder / "saved").mkdir()
        (self.folder / "saved/.metadata").write_bytes(pickle.dumps(Touch()))
        self.assertIn("would run", self.run_tool("merge", "saved", "merged", status=1))
        self.assertEqual([path.name for path in self.folder.iterdir()], ["saved"])
