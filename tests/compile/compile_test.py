"""What only a compiler can show: compile_test.py TEST_CLASS COMPILER..."""

import os
import re
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
INCLUDE = HERE.parent.parent / "include"
LIBRARY = INCLUDE / "shardwright"
API = HERE.parent / "api"
STRICT = ["-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers"]
COMPILER = sys.argv[2:]
del sys.argv[2:]


def compile_with(*arguments):
    command = [*COMPILER, "-std=c++20", "-pthread", f"-I{INCLUDE}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def check_syntax(argument_lists):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda arguments: compile_with("-fsyntax-only", *arguments), argument_lists))


def headers_that_fail_alone(headers, *flags):
    results = check_syntax([*flags, "-include", header, "-xc++", "/dev/null"] for header in headers)
    return {header: done.stderr for header, done in zip(headers, results, strict=True) if done.returncode != 0}


def host_headers(mpi=False):
    headers = sorted(path.relative_to(INCLUDE) for path in LIBRARY.rglob("*.hpp"))
    return [header for header in headers if bool({"mpi", "mpi.hpp"} & set(header.parts)) == mpi]


def compile_after_min_and_max(headers, *flags):
    """Some system headers define these macros. The standard library cannot follow them, so it comes first."""
    lines = [
        "#include <bits/stdc++.h>",
        "#define min(a, b) ((b) < (a) ? (b) : (a))",
        "#define max(a, b) ((a) < (b) ? (b) : (a))",
        *(f"#include <{header}>" for header in headers),
        'static_assert(min(1, 2) == 1 && max(1, 2) == 2, "the macros are still the caller\'s");',
    ]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "after_macros.cpp"
        source.write_text("\n".join(lines) + "\n")
        return compile_with("-fsyntax-only", *flags, source)


def pkg_config(*arguments):
    return subprocess.run(["pkg-config", *arguments], capture_output=True, text=True, check=True).stdout.split()


class MustFail(unittest.TestCase):
    def test_each_misuse_gives_its_own_error(self):
        source = HERE / "must_fail.cpp"
        self.assertEqual(compile_with("-fsyntax-only", source).stderr, "")
        cases = re.findall(r"CASE == (\d+) +// (.*)", source.read_text())
        self.assertGreater(len(cases), 10)
        results = check_syntax([f"-DCASE={number}", source] for number, _ in cases)
        for (_, words), done in zip(cases, results, strict=True):
            with self.subTest(words):
                errors = re.findall(r"error: (.*)", done.stderr)
                self.assertEqual(len(errors), 1, errors)
                self.assertIn(words, errors[0])


class Api(unittest.TestCase):
    def test_every_documented_name_is_there(self):
        sources = [path for path in sorted(API.glob("*.cpp")) if path.stem != "mpi"]
        self.assertGreater(len(sources), 4)
        for source, done in zip(sources, check_syntax([*STRICT, source] for source in sources), strict=True):
            self.assertEqual(done.returncode, 0, f"{source.name}:\n{done.stderr}")


class Headers(unittest.TestCase):
    def test_each_header_builds_alone(self):
        self.assertGreater(len(host_headers()), 50)
        self.assertEqual(headers_that_fail_alone(host_headers(), "-Wall", "-Wextra", "-Werror"), {})

    def test_they_follow_min_and_max_macros(self):
        done = compile_after_min_and_max(host_headers())
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_two_files_link_and_need_no_exceptions(self):
        with tempfile.TemporaryDirectory() as folder:
            second = Path(folder) / "second.cpp"
            second.write_text("".join(f"#include <{header}>\n" for header in host_headers()))
            done = compile_with("-fno-exceptions", "-fno-rtti", HERE / "copy_only.cpp", second, "-o", f"{folder}/both")
            self.assertEqual(done.returncode, 0, done.stderr)
            self.assertEqual(subprocess.run([f"{folder}/both"], check=False).returncode, 0)

    def test_a_program_that_only_copies_has_no_reduction_code(self):
        def reductions(*flags):
            with tempfile.TemporaryDirectory() as folder:
                self.assertEqual(
                    compile_with("-O0", "-c", *flags, HERE / "copy_only.cpp", "-o", f"{folder}/o").stderr, ""
                )
                symbols = subprocess.run(["nm", "-C", f"{folder}/o"], capture_output=True, text=True, check=True).stdout
            return re.findall(r"reduce_(?:rows|tiles|plane)<|host::Reduced<|detail::(?:reduce_pair|divide)<", symbols)

        self.assertEqual(reductions(), [])
        self.assertNotEqual(reductions("-DREDUCE"), [])


class MpiHeaders(unittest.TestCase):
    """SHARDWRIGHT_MPI_PACKAGE names an MPI to pkg-config."""

    def setUp(self):
        self.package = os.environ["SHARDWRIGHT_MPI_PACKAGE"]
        self.flags = [flag.replace("-I", "-isystem", 1) for flag in pkg_config("--cflags-only-I", self.package)]

    def test_every_documented_name_is_there(self):
        done = compile_with("-fsyntax-only", *STRICT, *self.flags, API / "mpi.cpp")
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_all_host_headers_follow_min_and_max_macros(self):
        done = compile_after_min_and_max(host_headers() + host_headers(mpi=True), *self.flags, "-include", "mpi.h")
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_each_header_builds_alone(self):
        self.assertIn(Path("shardwright/backend/mpi/channel.hpp"), host_headers(mpi=True))
        self.assertEqual(headers_that_fail_alone(host_headers(mpi=True), *self.flags), {})

    def test_two_files_link_and_need_no_exceptions(self):
        with tempfile.TemporaryDirectory() as folder:
            second = Path(folder) / "second.cpp"
            second.write_text("#include <shardwright/mpi.hpp>\n")
            sources = [HERE.parent.parent / "examples/mpi_program.cpp", second, *pkg_config("--libs", self.package)]
            done = compile_with("-fno-exceptions", "-fno-rtti", *self.flags, *sources, "-o", f"{folder}/both")
            self.assertEqual(done.returncode, 0, done.stderr)
            library = self.package.replace("ompi-c", "openmpi")
            command = [HERE.parent.parent / "tools/mpirun", library, "one", "3", f"{folder}/both"]
            self.assertEqual(subprocess.run(command, timeout=60, check=False).returncode, 0)


# What each layer may include besides itself.
LOWEST = ["core/", "layout/"]
BELOW = {
    "core": [],
    "layout": ["core/"],
    "plan": LOWEST,
    "kernels": ["core/"],
    "comm": [*LOWEST, "kernels/host/vector.hpp"],
    "exec": ["core/", "comm/"],
    "backend": ["core/", "kernels/", "comm/", "exec/"],
    "ops": [*LOWEST, "plan/", "comm/"],
    "moe": [*LOWEST, "plan/", "comm/", "ops/", "kernels/"],
    "token_drop": [*LOWEST, "comm/", "ops/", "kernels/"],
}


class Layers(unittest.TestCase):
    def test_includes_point_downward(self):
        headers = [path for path in LIBRARY.rglob("*.*") if path.parent != LIBRARY]
        self.assertGreater(len(headers), 30)
        for path in headers:
            layer = path.relative_to(LIBRARY).parts[0]
            for included in re.findall(r'#\s*include\s+(?:"|<(?=shardwright))(.*)[">]', path.read_text()):
                allowed = tuple(f"shardwright/{prefix}" for prefix in [f"{layer}/", *BELOW[layer]])
                self.assertTrue(included.startswith(allowed), f"{path} includes {included}")

    def test_only_the_mpi_back_end_knows_mpi(self):
        for header in host_headers():
            code = re.sub(r"//.*", "", (INCLUDE / header).read_text())
            self.assertIsNone(re.search(r"\bmpi\b|MPI", code), header)

    def test_no_hash_depends_on_the_standard_library(self):
        for path in LIBRARY.rglob("*.*"):
            self.assertNotIn("std::hash<", path.read_text(), path)

    def test_there_is_no_run_time_dispatch(self):
        for path in LIBRARY.rglob("*.*"):
            code = re.sub(r"//.*", "", path.read_text())
            self.assertIsNone(re.search(r"\bvirtual\b|std::(function|variant|any)\b", code), path)


unittest.main()
