"""What nvcc makes of the library: machine_code_test.py NVCC..."""

import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).parents[3]
NVCC = sys.argv[1:]
del sys.argv[1:]

# Kernels whose accesses are single elements or indices.
NARROW = re.compile(
    r"Complex|(check_indices|sample_tokens|sort_tiles|merge_tiles|gather_mask)_kernel"
    r"|_(rows|tokens)_kernel.*Li1EE"
    r"|reduce_kernelINS0_12ArithmeticOfIfL.*(Half|BFloat16)"  # the conversions of float
)


def nvcc(*arguments):
    command = [*NVCC, "-std=c++20", f"-I{ROOT}/include", "-Werror", "all-warnings", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr


class MachineCode(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = cls.enterClassContext(tempfile.TemporaryDirectory())
        source = Path(__file__).with_name("every_kernel.cu")
        cls.reports = {
            arch: nvcc("-cubin", f"-arch={arch}", "-Xptxas", "-v", source, "-o", f"{cls.folder}/{arch}.cubin")
            for arch in ("sm_80", "sm_90", "sm_100")
        }

    def test_nothing_spills_or_uses_local_memory(self):
        for arch, report in self.reports.items():
            usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
            self.assertGreater(len(usage), 20, arch)
            self.assertEqual(set(usage), {("0", "0", "0")}, report)

    def test_loads_and_stores_are_128_bits_wide(self):
        if not (shutil.which("cuobjdump") and shutil.which("nvdisasm")):
            self.skipTest("cuobjdump and nvdisasm are not installed")
        for arch in self.reports:
            dump = subprocess.run(
                ["cuobjdump", "-sass", f"{self.folder}/{arch}.cubin"], capture_output=True, text=True, check=True
            )
            kernels = [code for code in dump.stdout.split("Function :")[1:] if not NARROW.search(code.splitlines()[0])]
            self.assertEqual(sum("_tokens_kernel" in code for code in kernels), 2)
            self.assertEqual(sum("_rows_kernel" in code for code in kernels), 6)
            self.assertEqual(sum("copy_kernel" in code for code in kernels), 2)
            for code in kernels:
                with self.subTest(arch=arch, kernel=code.split()[0]):
                    self.assertTrue(re.search(r"LDG\.E\.128", code) and re.search(r"STG\.E\.128", code))
                    self.assertNotRegex(code, r" (LD|ST)\.E", "a generic access")

    def test_the_first_program_compiles_and_runs(self):
        nvcc("-x", "cu", ROOT / "examples/first_program.cpp", "-o", f"{self.folder}/first")
        self.assertEqual(subprocess.run([f"{self.folder}/first"], check=False).returncode, 0)

    def test_each_header_builds_alone(self):
        for header in (ROOT / "include").rglob("*.cuh"):
            with self.subTest(header.name):
                nvcc("-ptx", "-x", "cu", "-include", header, "/dev/null", "-o", f"{self.folder}/alone.ptx")


result = unittest.main(exit=False, verbosity=2).result
sys.exit(1 if not result.wasSuccessful() else 77 if result.skipped else 0)
