"""What the checkpoint tool's tests share. Each takes the tool as its first argument."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from model_files import gpt2_shapes, random_tensors, read, taken, write

TOOL = os.path.abspath(sys.argv.pop(1))
INDEX = "model.safetensors.index.json"


def share(units, ranks, rank):
    """Balanced, with the larger shares first."""
    start = rank * (units // ranks) + min(rank, units % ranks)
    return range(start, start + units // ranks + (rank < units % ranks))


def spread(units, size, starts=(0,)):
    return [start + unit * size + i for start in starts for unit in units for i in range(size)]


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class Case(unittest.TestCase):
    def setUp(self):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.model, self.ranks, self.merged = (self.root / name for name in ("model", "ranks", "merged"))
        self.model.mkdir()
        self.tensors = random_tensors(gpt2_shapes())
        write(self.model / "model.safetensors", self.tensors)
        (self.model / "config.json").write_text('{"n_head": 6}\r\n')

    def run_tool(self, *words, **options):
        command = [TOOL, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, **options)

    def succeed(self, *words, **options):
        done = self.run_tool(*words, **options)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def refuse(self, cause, *words, status=1, **options):
        """It names the cause, and leaves everything as it was."""
        before = contents(self.root)
        done = self.run_tool(*words, **options)
        self.assertEqual(done.returncode, status, done.stderr)
        self.assertIn(cause, done.stderr)
        self.assertEqual(contents(self.root), before)

    def refuse_split(self, cause, *more, **options):
        self.refuse(cause, "split", "--ranks", 2, self.model, self.root / "new", *more, **options)

    def refuse_merge(self, cause, **options):
        self.refuse(cause, "merge", self.ranks, self.merged, **options)

    def split(self, ranks, *more):
        shutil.rmtree(self.ranks, ignore_errors=True)
        self.succeed("split", "--ranks", ranks, self.model, self.ranks, *more)
        files = sorted(self.ranks.glob("*.safetensors"))
        self.assertEqual([f.name for f in files], [f"rank-{r:05}-of-{ranks:05}.safetensors" for r in range(ranks)])
        return files

    def round_trip(self, ranks, *more):
        parts = [read(file) for file in self.split(ranks, *more)]
        shutil.rmtree(self.merged, ignore_errors=True)
        self.succeed("merge", self.ranks, self.merged)
        self.assertEqual(contents(self.merged), contents(self.model))
        return parts

    def use_model(self, shapes, dtypes=("F32",), **config):
        self.tensors = random_tensors(shapes, dtypes)
        write(self.model / "model.safetensors", self.tensors)
        (self.model / "config.json").write_text(json.dumps(config))

    def check_parts(self, part, cuts):
        self.assertEqual(part, {n: taken(t, *cuts[n]) if n in cuts else t for n, t in self.tensors.items()})

    def use_index(self, second="b.safetensors"):
        (self.model / "model.safetensors").unlink(missing_ok=True)
        names = list(self.tensors)
        write(self.model / "a.safetensors", {name: self.tensors[name] for name in names[::2]})
        write(self.model / "b.safetensors", {name: self.tensors[name] for name in names[1::2]})
        weight_map = {name: ("a.safetensors", second)[i % 2] for i, name in enumerate(names)}
        (self.model / INDEX).write_text(json.dumps({"weight_map": weight_map, "metadata": {}}, indent=3) + "\n")
