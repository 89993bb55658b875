"""The checkpoint demo on good and bad files: demo_test.py DEMO."""

import json
import re
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

DEMO = sys.argv.pop(1)


def entry(shape, start, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def packed(header, data_bytes):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(i * 7 % 251 for i in range(data_bytes))


def run(content, *options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        path.write_bytes(content)
        return subprocess.run([DEMO, *options, path], capture_output=True, text=True, timeout=60, check=False)


GOOD = {
    "__metadata__": {"format": "pt"},
    "h.0.c_attn.weight": entry([5, 21], 0, 210, "BF16"),
    "h.0.c_attn.bias": entry([21], 210, 294),
    "h.0.c_fc.weight": entry([7, 3], 294, 315, "U8"),
    "empty": entry([0, 4], 315, 315),
    "wide and empty": entry([4, 0], 315, 315),
    "scalar": entry([], 315, 323, "I64"),
    "conv": entry([3, 2, 2, 2], 323, 419),
}


class Demo(unittest.TestCase):
    def check_right(self, done):
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn("Every byte", done.stdout)
        moved, bound = re.search(r"ranks: (\d+) bytes.*bound: (\d+)", done.stdout).groups()
        self.assertEqual(moved, bound)
        return int(moved)

    def test_odd_tensors_on_several_meshes(self):
        for mesh in ("1", "3", "2x2", "2x5"):
            with self.subTest(mesh):
                self.check_right(run(packed(GOOD, 419), "--mesh", mesh))

    def test_the_bytes_moved_are_counted(self):
        self.assertEqual(self.check_right(run(packed({"c_fc": entry([4, 4], 0, 64)}, 64))), 32)

    def test_generated_weights(self):
        self.check_right(subprocess.run([DEMO, "--mesh=3"], capture_output=True, text=True, check=False))

    def test_bad_files_name_their_fault(self):
        one = json.dumps(entry([1], 0, 4))
        cases = {
            "only 3 bytes": b"abc",
            "past the limit": struct.pack("<Q", 2**63) + b"{}",
            "claims 500 bytes, but only 2": struct.pack("<Q", 500) + b"{}",
            'cut off: tensor "conv"': packed(GOOD, 400),
            "5 bytes after": packed(GOOD, 424),
            "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
            "zip archive": b"PK\3\4" + bytes(40),
            "not valid JSON": packed(b'{"a": ', 0),
            "not a JSON object": packed([1], 0),
            "nests": packed(b"[" * 1_000_000, 0),
            "twice": packed(f'{{"a": {one}, "a": {one}}}'.encode(), 4),
            "no tensors": packed({}, 0),
            'no "dtype"': packed({"a": 3}, 0),
            '"F5" is unknown': packed({"a": entry([1], 0, 4, "F5")}, 4),
            '"shape" is not a list': packed({"a": entry([-1], 0, 4)}, 4),
            "too large": packed({"a": entry([2**40, 2**40], 0, 4)}, 4),
            "need 8 bytes": packed({"a": entry([2], 0, 4)}, 4),
            "a start and an end": packed({"a": entry([1], 4, 0)}, 4),
            "overlaps": packed({"a": entry([2], 0, 8), "b": entry([2], 4, 12)}, 12),
            "gap": packed({"a": entry([1], 4, 8)}, 8),
        }
        for cause, content in cases.items():
            with self.subTest(cause):
                done = run(content)
                self.assertEqual(done.returncode, 1)
                self.assertIn(cause, done.stderr)

    def test_bad_meshes(self):
        for mesh, cause in {"0": "DPxTP", "2x": "DPxTP", "2x2x2": "DPxTP", "2000": "at most 1024"}.items():
            with self.subTest(mesh):
                done = run(packed(GOOD, 419), "--mesh", mesh)
                self.assertNotEqual(done.returncode, 0)
                self.assertIn(cause, done.stderr)


unittest.main()
