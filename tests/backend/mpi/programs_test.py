"""Programs under mpirun, judged by what they print: programs_test.py TEST_CLASS LIBRARY HOSTS PROGRAM."""

import json
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).parents[3]
LIBRARY, HOSTS, PROGRAM = sys.argv[2:]
del sys.argv[2:]
SKIPPED = 77


def run(ranks, *arguments, wrapper=()):
    command = [ROOT / "tools/mpirun", LIBRARY, HOSTS, str(ranks), *wrapper, PROGRAM, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500, check=False)
    if done.returncode == SKIPPED:
        print(done.stderr, flush=True)
        os._exit(SKIPPED)
    return done


class Conformance(unittest.TestCase):
    def test_a_sample_of_the_data_passes_and_a_wrong_line_fails(self):
        """One line in 6, and another one in each of the six runs and for each seed; tools/conformance runs them all."""
        mode = 2 if HOSTS == "two" else os.environ["SHARDWRIGHT_TEST_MEMORY"] == "off"
        files = [ROOT / f"tests/data/{name}.jsonl" for name in ("redistribute", "torch_faults", "moe", "ltd")]
        lines = [line for file in files for line in file.read_text().splitlines()]
        seed = int(os.environ.get("SHARDWRIGHT_TEST_SEED", "0"))
        print(f"SHARDWRIGHT_TEST_SEED={seed}")
        lines = lines[(3 * (LIBRARY == "mpich") + mode + seed) % 6 :: 6]
        move = next(line for line in map(json.loads, lines) if len(line["checksums"]) > 1)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "sample.jsonl"
            path.write_text("\n".join([json.dumps({**move, "logical": move["logical"] + 1}), *lines]))
            done = run(8, path)
        self.assertIn(f"\n{len(lines)} passed, 1 failed, 0 skipped\n", done.stdout, done.stderr)
        self.assertIn("sample.jsonl:1: ", done.stdout)
        self.assertNotEqual(done.returncode, 0)


class Death(unittest.TestCase):
    def test_the_others_are_told(self):
        # A launcher ends the job as soon as it sees a process die, so a shell hides that for a while.
        done = run(4, "--test-suite=death", "--minimal", wrapper=["sh", "-c", '"$0" "$@" || sleep 3'])
        told = re.findall(r"told: (.*)", done.stdout)
        self.assertEqual(len(told), 3, done.stdout + done.stderr)
        for message in told:
            self.assertIn("waits for rank 1", message)


class Demo(unittest.TestCase):
    def test_each_byte_is_loaded_once(self):
        header = json.dumps({"c_attn": {"dtype": "F32", "shape": [5, 21], "data_offsets": [0, 420]}}).encode()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.safetensors"
            path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(i % 251 for i in range(420)))
            done = run(4, "--mesh", "2x2", path)
            wrong_mesh = run(2, "--mesh", "3", path)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn("Every byte of 1 tensors is right on all 4 ranks", done.stdout)
        self.assertIn("Loaded: 420 bytes", done.stdout)
        self.assertNotEqual(wrong_mesh.returncode, 0)
        self.assertIn("needs 3 ranks", wrong_mesh.stderr)


unittest.main()
