"""Conversions that must not compile, and the error handler: misuse_test.py NO_EXCEPTIONS_EXAMPLE COMPILER..."""

import re
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

INCLUDE = Path(__file__).parent.parent.parent / "include"
EXAMPLE, *COMPILER = sys.argv[1:]
del sys.argv[1:]

PRELUDE = """
#include <shardwright/dlpack.hpp>
namespace sw = shardwright;
template <class T, std::size_t Rank, class Reference = T&, bool Strided = true>
struct Span {
  using element_type = T;
  using data_handle_type = T*;
  using reference = Reference;
  static constexpr std::size_t rank() { return Rank; }
  static constexpr bool is_always_strided() { return Strided; }
  T* data_handle() const;
  int extent(std::size_t) const;
};
struct Nibble { char bits; };
template <> inline constexpr DLDataType sw::dlpack_type<Nibble> = {17, 4, 1};
"""
MISUSES = {
    "sw::make_view(Span<float, 2, float>{})": "accessor does not give plain references",
    "sw::make_view(Span<float, 2, float&, false>{})": "layout has no strides",
    "sw::to_mdspan<Span<float, 3>>(sw::View<float, 2>{})": "rank must be the view's",
    "sw::to_mdspan<Span<int, 2>>(sw::View<float, 2>{})": "element type must be the view's",
    "sw::to_mdspan<Span<float, 2>>(sw::View<const float, 2>{})": "and const if that is",
    "sw::from_dlpack<long double, 1>(DLTensor{})": "DLPack has no name for this element type",
    "sw::from_dlpack<Nibble, 1>(DLTensor{})": "bits times its lanes",
    "sw::to_dlpack<DLManagedTensor>(sw::View<const float, 1>{})": "cannot be marked read-only",
}

WATCHER = """
#include <cstdio>
#define SHARDWRIGHT_ON_ERROR(error) watch(error)
template <class E> void watch(const E& error);
#include <shardwright/core/shape.hpp>
template <class E> void watch(const E& error) {
  std::fprintf(stderr, "saw %s\\n", std::is_same_v<E, shardwright::ShapeError> ? error.what() : "another type");
}
int main() {
#if defined(__cpp_exceptions)
  try { shardwright::Shape{-1}; } catch (const shardwright::ShapeError&) { return 5; }
#else
  shardwright::Shape{-1};
#endif
}
"""


def run(*command, source=None):
    return subprocess.run(command, input=source, capture_output=True, text=True, check=False)


def compile_source(source, *flags):
    return run(*COMPILER, "-std=c++20", f"-I{INCLUDE}", *flags, "-xc++", "-", source=source)


class Conversions(unittest.TestCase):
    def test_each_misuse_gives_its_own_error_and_no_other(self):
        source = PRELUDE + "void misuse() {" + "".join(f"{line};\n" for line in MISUSES) + "}"
        errors = re.findall(r"error: (.*)", compile_source(source, "-fsyntax-only").stderr.replace("\\'", "'"))
        self.assertEqual(len(errors), len(MISUSES), errors)
        for words in MISUSES.values():
            self.assertTrue(any(words in error for error in errors), f"{words} is not among {errors}")

    def test_an_older_standard_is_named_first(self):
        done = compile_source("#include <shardwright/shardwright.hpp>", "-std=c++17", "-fsyntax-only", "-Wfatal-errors")
        self.assertIn("Shardwright needs C++20", re.search(r"error: (.*)", done.stderr)[1])


class Handler(unittest.TestCase):
    def watch(self, flag):
        with tempfile.TemporaryDirectory() as folder:
            self.assertEqual(compile_source(WATCHER, flag, "-o", f"{folder}/watcher").stderr, "")
            done = run(f"{folder}/watcher")
        self.assertTrue(done.stderr.startswith("saw shape (-1) has a negative extent.\n"), done.stderr)
        return done

    def test_one_that_ends_the_program_has_the_last_word(self):
        done = run(EXAMPLE, "0")
        self.assertEqual((done.returncode, done.stderr), (3, "fatal: mesh (0): every axis needs at least one rank.\n"))

    def test_after_one_that_returns_the_error_is_thrown(self):
        self.assertEqual(self.watch("-fexceptions").returncode, 5)

    def test_without_exceptions_the_program_then_aborts(self):
        done = self.watch("-fno-exceptions")
        self.assertEqual(done.returncode, -signal.SIGABRT)
        self.assertIn("shardwright: shape (-1)", done.stderr)


unittest.main()
