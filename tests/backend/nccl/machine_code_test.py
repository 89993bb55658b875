"""What nvcc makes of the library: machine_code_test.py NVCC..."""

import functools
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

# Kernels whose accesses are single elements, indices, flags or addresses.
NARROW = re.compile(
    r"Complex|(check_indices|sample_tokens|sort_tiles|merge_tiles|mask_elements|phases|handshake)_kernel"
    r"|(announce|listen|directory|convert_each|scale_blocks)_kernel|weigh_rows_kernel.*Li1EE|token_columns_kernelI[il][^v]"
)
MOVERS = re.compile(r"(copy|transpose|copy_rows|mask_vectors)_kernel|token_columns_kernelI[il]v")
LOAD = re.compile(r"LDG\S*?(?:\.[US]?(8|16|64|128))?(?:\.CONSTANT)? R(\d+),(.*)")


def nvcc(*arguments):
    command = [*NVCC, "-std=c++20", f"-I{ROOT}/include", "-Werror", "all-warnings", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr


@functools.cache
def disassemble(cubin):
    return subprocess.run(["cuobjdump", "-sass", cubin], capture_output=True, text=True, check=True).stdout


def most_bytes_in_flight(code):
    """The most that a thread loads before it uses any, on a way through the code that takes no branch."""
    awaited, pending, most = set(), 0, 0
    for guard, instruction in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?(.*?) ?;", code):
        load = LOAD.fullmatch(instruction)
        read = load[3] if load else instruction if instruction.startswith("ST") else instruction.partition(",")[2]
        leaves = not guard and re.match(r"BRA 0x|BRX|EXIT|BAR", instruction)
        if leaves or awaited & {int(number) for number in re.findall(r"\bR(\d+)", read)}:
            awaited, pending = set(), 0
        if load:
            size = int(load[1] or 32) // 8
            awaited |= set(range(int(load[2]), int(load[2]) + max(size // 4, 1)))
            pending += size
            most = max(most, pending)
    return most


def resident_threads(usage):
    """In blocks of 256, on a multiprocessor with 64 Ki registers and, as on sm_80, 164 KiB of shared memory."""
    registers = int(re.search(r"Used (\d+) registers", usage)[1])
    shared = sum(map(int, re.findall(r"(\d+) bytes smem", usage)))
    return 256 * min(8, 65536 // (256 * ((registers + 7) // 8 * 8)), (164 << 10) // (shared + 1024))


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

    def kernels(self):
        """The architecture, name and machine code of each."""
        if not (shutil.which("cuobjdump") and shutil.which("nvdisasm")):
            self.skipTest("cuobjdump and nvdisasm are not installed")
        return [
            (arch, code.split()[0], code)
            for arch in self.reports
            for code in disassemble(f"{self.folder}/{arch}.cubin").split("Function :")[1:]
        ]

    def test_loads_and_stores_are_128_bits_wide(self):
        wide = [kernel for kernel in self.kernels() if not NARROW.search(kernel[1])]
        for kind in (
            "copy",
            "transpose",
            "reduce",
            "convert",
            "copy_rows",
            "sum_rows",
            "weigh_rows",
            "add_tokens",
            "mask_vectors",
        ):
            self.assertTrue(any(f"{kind}_kernel" in name for _, name, _ in wide), kind)
        for arch, name, code in wide:
            with self.subTest(arch=arch, kernel=name):
                self.assertTrue("mask" in name or "LDG.E.128" in code)
                self.assertIn("STG.E.128", code)
                self.assertIsNone(re.search(r" (LD|ST)\.E", code), "a generic access")

    def test_kernels_that_move_keep_32_kib_in_flight(self):
        movers = [kernel for kernel in self.kernels() if MOVERS.search(kernel[1])]
        self.assertEqual(len(movers), 16 * len(self.reports))
        for arch, name, code in movers:
            usage = self.reports[arch].split(f"Function properties for {name}")[1].split("Compiling")[0]
            with self.subTest(arch=arch, kernel=name):
                self.assertGreaterEqual(resident_threads(usage) * most_bytes_in_flight(code), 32 << 10)

    def test_narrow_floats_convert_in_hardware_two_at_a_time(self):
        pairs = {"4Half": r"F2FP(\.F16\.F32)?\.PACK_AB", "8BFloat16": r"F2FP\.BF16(\.F32)?\.PACK_AB"}
        pairs["__nv_fp8_e4m3"] = r"F2FP\.SATFINITE\.E4M3\.F32\.PACK_AB"
        for element, instruction in pairs.items():
            users = [kernel for kernel in self.kernels() if re.search(f"{element}|convert_kernel", kernel[1])]
            users = [kernel for kernel in users if not NARROW.search(kernel[1])]
            self.assertGreater(len(users), 3, element)
            for arch, name, code in users:
                if arch != "sm_80" or "fp8" not in element:  # it has no such hardware
                    with self.subTest(arch=arch, kernel=name):
                        self.assertTrue(re.search(rf"{instruction}\S* R\d+, R\d+(\.reuse)?, R\d+", code))

    def test_the_first_program_compiles_and_runs(self):
        nvcc("-x", "cu", ROOT / "examples/first_program.cpp", "-o", f"{self.folder}/first")
        self.assertEqual(subprocess.run([f"{self.folder}/first"], check=False).returncode, 0)

    def test_each_header_builds_alone(self):
        for header in (ROOT / "include").rglob("*.cuh"):
            with self.subTest(header.name):
                nvcc("-ptx", "-x", "cu", "-include", header, "/dev/null", "-o", f"{self.folder}/alone.ptx")


result = unittest.main(exit=False, verbosity=2).result
sys.exit(1 if not result.wasSuccessful() else 77 if result.skipped else 0)
