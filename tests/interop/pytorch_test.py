"""The PyTorch example agrees with DTensor, and refuses another element type: pytorch_test.py LIBRARY."""

import subprocess
import sys
import unittest
from pathlib import Path

LIBRARY = sys.argv.pop(1)
EXAMPLE = Path(__file__).parent.parent.parent / "examples/pytorch/compare.py"


class PyTorch(unittest.TestCase):
    def test_the_example(self):
        done = subprocess.run([sys.executable, EXAMPLE, LIBRARY], capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertEqual(done.stdout.count("equal to DTensor's result"), 6, done.stdout)
        for wanted in ("bfloat16", "float32"):
            self.assertIn(f"holds float16, but {wanted} was asked for", done.stdout)


unittest.main()
