"""Both model programs beside PyTorch and Transformers: models_test.py CHECKPOINT_TOOL GPT2 [MPIRUN LIBRARY].

They share a file because importing Transformers takes longer than most of the tests.
"""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

TOOL, GPT2, *MPIRUN = sys.argv[1:]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardwright"
WEIGHTS, CONFIG = CACHE / "distilgpt2.safetensors", CACHE / "distilgpt2.config.json"

try:
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import GPT2Config, GPT2LMHeadModel, logging
except ModuleNotFoundError as error:
    print(f"skipped: this needs {error.name}, which tools/bench installs")
    sys.exit(77)

torch.set_num_threads(1)
logging.disable_progress_bar()


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, check=False)


def small_model(folder, **options):
    """3 heads, its own output matrix, no zero biases, and several files with an index."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 101, "n_positions": 40, "n_embd": 24, "n_head": 3, "n_layer": 2, "n_inner": 50}
    model = GPT2LMHeadModel(GPT2Config(**sizes, tie_word_embeddings=False, bos_token_id=0, eos_token_id=0, **options))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.3 if parameter.dim() == 2 else 0.05)
    model.save_pretrained(folder, max_shard_size="20KB")
    return model.eval()


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def succeed(self, *command):
        done = run(*command)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout


class Loader(Case):
    def test_pytorch_reads_rank_files(self):
        dtypes = [torch.bool, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.int16, torch.complex64]
        others = {str(dtype): torch.arange(3.0).to(dtype) for dtype in dtypes} | {"scalar": torch.tensor(7)}
        qkv, words = torch.randn(6, 18).half(), torch.arange(21, dtype=torch.uint8).view(7, 3)
        save_file({**others, "attn.c_attn.weight": qkv, "wte.weight": words}, self.folder / "model.safetensors")
        self.succeed(TOOL, "split", "--ranks=4", "--heads=3", self.folder, self.folder / "ranks")
        for rank in range(4):
            part = load_file(self.folder / f"ranks/rank-{rank:05}-of-00004.safetensors")
            own = {"attn.c_attn.weight": qkv.view(6, 3, 3, 2)[:, :, rank : rank + 1].flatten(1)}
            torch.testing.assert_close(part, others | own | {"wte.weight": words.chunk(4)[rank]}, rtol=0, atol=0)

    def test_transformers_reads_a_merged_model(self):
        model = small_model(self.folder / "model")
        self.succeed(TOOL, "split", "--ranks=2", self.folder / "model", self.folder / "ranks")
        self.succeed(TOOL, "merge", self.folder / "ranks", self.folder / "merged")
        self.assertTrue((self.folder / "merged/model.safetensors.index.json").exists())
        merged = GPT2LMHeadModel.from_pretrained(self.folder / "merged")
        torch.testing.assert_close(merged.state_dict(), model.state_dict(), rtol=0, atol=0)


class Generation(Case):
    def compare(self, model, path, prompt, cases):
        """Each case is the ranks for the first 16 tokens, and for the last 16."""
        ids = torch.tensor([prompt])
        options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=32, **options)
        tokens, logits = output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).amax(1)
        self.assertGreater(len(set(tokens)), 4, "a prompt that leads to a short loop would hide faults")
        for (first, later), mpi in itertools.product(cases, (False, True)):
            with self.subTest(first=first, later=later, mpi=mpi):
                if mpi and not MPIRUN:
                    self.skipTest("this needs an MPI")
                launch = [*MPIRUN, "one", max(first, later), GPT2, "--mpi"] if mpi else [GPT2]
                reshard = ["--reshard-to", later] if later != first else []
                lines = self.succeed(*launch, "--model", path, "--ranks", first, *reshard, *prompt).splitlines()
                rows = [line.split() for line in lines]
                self.assertEqual([int(row[0]) for row in rows], tokens)
                self.assertEqual([int(row[2]) for row in rows], [first] * 16 + [later] * 16)
                torch.testing.assert_close(torch.tensor([float(row[1]) for row in rows]), logits, rtol=0, atol=2e-3)

    def test_distilgpt2(self):
        if not (WEIGHTS.exists() and CONFIG.exists()):
            self.skipTest("this needs distilgpt2, which tools/gpt2 fetches")
        path = self.folder / "model.safetensors"
        path.symlink_to(WEIGHTS)
        shutil.copy(CONFIG, self.folder / "config.json")
        cases = [(1, 1), (2, 2), (3, 3), (5, 5), (4, 3)]
        self.compare(GPT2LMHeadModel.from_pretrained(self.folder), path, [3347, 4721, 262, 3420, 290], cases)

    def test_ranks_that_join_and_ranks_without_heads(self):
        self.compare(small_model(self.folder), self.folder, [100, 0, 57], [(2, 5), (4, 1)])

    def test_the_benchmark_runs(self):
        small_model(self.folder)
        self.assertRegex(self.succeed(GPT2, "--model", self.folder, "--bench", 1), r"Speed-up: \d")

    def test_bad_requests_name_their_fault(self):
        small_model(self.folder)
        small_model(self.folder / "relu", activation_function="relu")
        small_model(self.folder / "half").half().save_pretrained(self.folder / "half")
        cases = {
            "from 0 to 100": [101],
            "one token id or more": [],
            "need 41 positions": ["--tokens=41", 1],
            "from 1 to 31": ["--reshard-to=3", "--reshard-after=32", 1],
            "gelu_new": ["--model", self.folder / "relu", 1],
            "of F32": ["--model", self.folder / "half/model.safetensors", 1],
        }
        for cause, words in cases.items():
            with self.subTest(cause):
                done = run(GPT2, "--model", self.folder, *words)
                self.assertIn(done.returncode, (1, 2))
                self.assertIn(cause, done.stderr)


result = unittest.main(argv=sys.argv[:1], exit=False, verbosity=2).result
sys.exit(1 if not result.wasSuccessful() else 77 if result.skipped else 0)
