"""What depends on a compiler and its flags: flags_test.py TEST_CLASS COMPILER..."""

import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
COMPILER = sys.argv[2:]
del sys.argv[2:]


def compile_with(compiler, *arguments):
    command = [*compiler, "-std=c++20", "-pthread", f"-I{HERE.parent.parent / 'include'}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


class FastMath(unittest.TestCase):
    def digests(self, *flags):
        with tempfile.TemporaryDirectory() as folder:
            built = compile_with(COMPILER, *flags, HERE / "fast_math.cpp", "-o", f"{folder}/program")
            self.assertEqual(built.returncode, 0, built.stderr)
            return subprocess.run([f"{folder}/program"], capture_output=True, text=True, check=True).stdout.splitlines()

    def test_it_changes_no_result(self):
        expected = self.digests("-O0")
        self.assertGreater(len(expected), 25)
        self.assertEqual(self.digests("-O2", "-ffast-math"), expected)
        self.assertEqual(self.digests("-O0", "-ffast-math", "-fno-finite-math-only"), expected)


class Lifetimes(unittest.TestCase):
    def test_clang_warns_of_each_view_that_outlives_its_tensor_and_of_no_other(self):
        clang = shutil.which("clang++-19") or shutil.which("clang++")
        if clang is None:
            print("skipped: only clang has this warning, and it is not installed")
            sys.exit(77)
        source = HERE / "dangling.cpp"
        marked = [number for number, line in enumerate(source.read_text().splitlines(), 1) if "// dangles" in line]
        done = compile_with([clang], "-fsyntax-only", source)
        self.assertEqual(done.returncode, 0, done.stderr)
        warned = [int(line.split(":")[1]) for line in done.stderr.splitlines() if ": warning: " in line]
        self.assertGreater(len(marked), 3)
        self.assertEqual(warned, marked, done.stderr)


unittest.main()
