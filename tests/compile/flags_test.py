"""What depends on a compiler and its flags: flags_test.py TEST_CLASS COMPILER..."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
SAME_BITS = HERE / "same_bits.cpp"
COMPILER = sys.argv[2:]
del sys.argv[2:]


def compile_with(compiler, *arguments):
    command = [*compiler, "-std=c++20", "-pthread", f"-I{HERE.parent.parent / 'include'}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


class Digests(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))

    def build(self, name, *arguments, compiler=COMPILER):
        built = compile_with(compiler, *arguments, "-o", self.folder / name)
        self.assertEqual(built.returncode, 0, built.stderr)
        return self.folder / name

    def output_of(self, *command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def plain(self):
        """An unoptimised object file, and its digests at 16 bytes."""
        plain = self.build("plain.o", "-O0", "-c", SAME_BITS)
        expected = self.output_of(self.build("plain", plain), "16")
        self.assertGreater(len(expected.splitlines()), 25)
        return plain, expected


class SameBits(Digests):
    def check_every_width(self, program, expected):
        for width in ("16", "32", "64"):
            done = subprocess.run([program, width], capture_output=True, text=True, check=False)
            if done.returncode == 77:
                print(f"skipped: this processor has no vectors of {width} bytes")
            else:
                self.assertEqual((done.returncode, done.stdout), (0, expected), f"{program} {width}")

    def test_no_width_or_flag_changes_a_result(self):
        plain, expected = self.plain()
        self.check_every_width(self.folder / "plain", expected)
        for flags in (["-O2"], ["-O2", "-ffast-math"], ["-O0", "-ffast-math", "-fno-finite-math-only"]):
            self.check_every_width(self.build("flagged", *flags, SAME_BITS), expected)
        # The linker keeps the first copy of each inline function, so one file's calls reach the other's code.
        native = self.build("native.o", "-O1", "-march=native", "-Dmain=unused", "-c", SAME_BITS)
        self.check_every_width(self.build("mixed", native, plain), expected)

    def test_a_macro_pins_the_width(self):
        if platform.machine() != "x86_64":
            self.skipTest("only x86-64 has several widths")
        for pin, widths in (None, {"avx2", "avx512"}), (32, {"avx2"}), (16, set()):
            flags = [f"-DSHARDWRIGHT_VECTOR_BYTES={pin}"] if pin else []
            symbols = self.output_of("nm", "-C", self.build("o", "-c", "-DREDUCE", *flags, HERE / "copy_only.cpp"))
            self.assertEqual(set(re.findall(r"host::(avx\d+)::Lines::", symbols)), widths)


class Neon(Digests):
    def test_arm_has_real_vectors_and_the_same_bits(self):
        cross = ["aarch64-linux-gnu-g++"]
        if not (shutil.which(cross[0]) and shutil.which("qemu-aarch64")):
            self.skipTest("aarch64-linux-gnu-g++ and qemu-aarch64 are not installed")
        program = self.build("arm", "-O2", "-static", SAME_BITS, compiler=cross)
        self.assertEqual(self.output_of("qemu-aarch64", program), self.plain()[1])

        functions = self.output_of("aarch64-linux-gnu-objdump", "-dC", program).split("\n\n")
        loops = [code for code in functions if "Lines::write<" in code.partition("\n")[0]]
        self.assertGreater(len(loops), 20)
        for code in loops:
            name = code.partition("\n")[0]
            self.assertRegex(code, r"\t(str|stp|stur)\tq", name)
            if "Copied" not in name and "Op)5" not in name:  # complex products go one at a time
                self.assertRegex(code, r"\tf\w+\tv\d+\.(4s|2d)", name)

        kernels = HERE.parent / "suite/kernels_test.cpp"
        harness = ['-DSHARDWRIGHT_HARNESS="support/harness_threads.hpp"', f"-I{HERE.parent}", "-idirafter/usr/include"]
        suite = self.build(
            "suite", "-O1", "-static", *harness, kernels, HERE.parent / "support/main.cpp", compiler=cross
        )
        subprocess.run(["qemu-aarch64", suite], env={**os.environ, "SHARDWRIGHT_TEST_THINNING": "10"}, check=True)


class ClangForArm(unittest.TestCase):
    def test_it_gives_no_warning(self):
        if not (shutil.which("clang++-19") and shutil.which("aarch64-linux-gnu-g++")):
            self.skipTest("clang++-19 and aarch64-linux-gnu-g++ are not installed")
        checked = compile_with(["clang++-19", "--target=aarch64-linux-gnu"], "-fsyntax-only", "-Werror", SAME_BITS)
        self.assertEqual(checked.returncode, 0, checked.stderr)


class Lifetimes(unittest.TestCase):
    def test_clang_warns_of_each_view_that_outlives_its_tensor_and_of_no_other(self):
        clang = shutil.which("clang++-19") or shutil.which("clang++")
        if clang is None:
            self.skipTest("only clang has this warning, and it is not installed")
        source = HERE / "dangling.cpp"
        marked = [number for number, line in enumerate(source.read_text().splitlines(), 1) if "// dangles" in line]
        done = compile_with([clang], "-fsyntax-only", source)
        self.assertEqual(done.returncode, 0, done.stderr)
        warned = [int(line.split(":")[1]) for line in done.stderr.splitlines() if ": warning: " in line]
        self.assertGreater(len(marked), 3)
        self.assertEqual(warned, marked, done.stderr)


result = unittest.main(exit=False, verbosity=2).result
if not result.wasSuccessful():
    sys.exit(1)
if len(result.skipped) == result.testsRun:
    sys.exit(77)  # Meson's code for a skipped test
