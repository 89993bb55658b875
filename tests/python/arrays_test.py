"""The package without PyTorch."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import unittest
import uuid
from pathlib import Path

import numpy
from numpy.testing import assert_array_equal

import shardwright as sw

WHOLE = numpy.arange(70, dtype=numpy.float32).reshape(10, 7)
ROWS, COLUMNS = sw.Layout([2], "Shard(0)"), sw.Layout([2], "Shard(1)")


def part_of(whole, layout, rank):
    return whole[numpy.ix_(*layout.local_indices(whole.shape, rank))] if rank in layout.ranks else None


class OnlyDlpack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Moves(unittest.TestCase):
    def test_what_ranks_hold(self):
        layout = sw.Layout([2], "Shard<0, BlockCyclic<2>>", [3, 1])
        self.assertEqual(layout.local_indices([7], 1), ([2, 3, 6],))
        self.assertEqual([layout.local_shape([7], rank) for rank in (0, 1, 3)], [(0,), (3,), (4,)])
        self.assertEqual(pickle.loads(pickle.dumps(layout)), layout)

    def test_between_any_layouts(self):
        layouts = [
            sw.Layout([2, 2], ["S0", "S1"]),
            sw.Layout([2, 2], "R, Shard<0, BlockCyclic<3>>"),
            sw.Layout([3], "S1", [3, 0, 1]),
            sw.Layout([1], "R", [2]),
        ]

        def body(group):
            for dtype in (numpy.float64, numpy.uint16, numpy.bool_, numpy.complex64):  # more plans than are kept
                whole = WHOLE.astype(dtype)
                for source in layouts:
                    for target in layouts:
                        own = part_of(whole, source, group.rank)
                        moved = sw.redistribute(group, own, whole.shape, source, target, dtype=dtype)
                        assert_array_equal(moved, part_of(whole, target, group.rank), strict=True)
            return group.rank, group.size

        self.assertEqual(sw.launch(4, body), [(rank, 4) for rank in range(4)])

    def test_every_reduction(self):
        ops = {"sum": numpy.add, "max": numpy.maximum, "min": numpy.minimum, "product": numpy.multiply}
        types = ("float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64")

        def body(group):
            for dtype in types:
                terms = [(WHOLE % 5).astype(dtype), (WHOLE % 3).astype(dtype)]
                for name, op in ops.items():
                    moved = sw.redistribute(group, terms[group.rank], WHOLE.shape, sw.Layout([2], f"P({name})"), ROWS)
                    assert_array_equal(moved, part_of(op(*terms), ROWS, group.rank), strict=True)

        sw.launch(2, body)

    def test_a_prepared_list_with_any_strides(self):
        def body(group):
            moves = [sw.Move(WHOLE.shape, "float32", ROWS, COLUMNS, numpy.float16), sw.Move((), int, *[only_first] * 2)]
            reshard, expected = sw.Reshard(group, moves), part_of(WHOLE, COLUMNS, group.rank)
            out, scalar = numpy.zeros(expected.shape[::-1], numpy.float16).T, numpy.array(0)
            for step in (1, 2):
                own = numpy.flip(numpy.flip(step * part_of(WHOLE, ROWS, group.rank)).copy())
                scalars = (numpy.array(step), scalar) if group.rank == 0 else (None, None)
                reshard([OnlyDlpack(own), scalars[0]], [OnlyDlpack(out), scalars[1]])
                assert_array_equal(out, step * expected)
            return int(scalar)

        only_first = sw.Layout([1], "R")
        self.assertEqual(sw.launch(2, body), [2, 0])

    def test_explain(self):
        text = sw.explain((8, 8), ROWS, sw.Layout([2], "S1", [1, 2]))
        self.assertIn("rank 0 sends 32 and receives 0 elements\n  round 0\n    input[0:4, 0:4] -> rank 1\n", text)
        self.assertIn("rank 1 sends 16 and receives 16 elements", text)

    def test_the_headers_come_along(self):
        self.assertTrue((Path(sw.get_include()) / "shardwright/shardwright.hpp").is_file())

    def test_ranks_meet_through_the_environment(self):
        program = "import shardwright, sys; g = shardwright.connect(); print(g.rank, g.size, 'torch' in sys.modules)"
        job = os.environ | {"WORLD_SIZE": "2", "SHARDWRIGHT_JOB": uuid.uuid4().hex}
        command = [sys.executable, "-c", program]
        ranks = [subprocess.Popen(command, env=job | {"RANK": rank}, stdout=subprocess.PIPE) for rank in "01"]
        self.assertEqual([rank.communicate()[0] for rank in ranks], [b"0 2 False\n", b"1 2 False\n"])


class Errors(unittest.TestCase):
    def test_bad_arguments(self):
        line, frozen = sw.Layout([1], "R"), numpy.zeros(3)
        frozen.flags.writeable = False
        with sw.connect("alone") as group:

            def move(array, **more):
                return sw.redistribute(group, array, (3,), line, line, **more)

            refusals = {
                "not a placement": lambda: sw.Layout([2], "X"),
                r"has shape \(4\)": lambda: move(numpy.zeros(4)),
                "is a list that cannot be read": lambda: move([1, 2, 3]),
                "byte order": lambda: move(numpy.zeros(3, ">f4")),
                "output 0 is read-only": lambda: move(numpy.zeros(3), out=frozen),
                "is a view of float64, but the list says int8": lambda: move(numpy.zeros(3, "i1"), out=numpy.zeros(3)),
                "must give the dtype": lambda: move(None),
                "real is not an element type": lambda: move(None, dtype="real"),
                "has rank 1, but the group has 1": lambda: sw.redistribute(group, frozen, (6,), ROWS, ROWS),
                "is a Layout, and not a str": lambda: sw.explain((3,), line, "S0"),
                "must be above 0": lambda: sw.connect("alone", timeout=0),
                "no rank 2 among 2": lambda: sw.connect("alone", 2, 2),
            }
            for words, call in refusals.items():
                with self.subTest(words), self.assertRaisesRegex(ValueError, words):
                    call()
            assert_array_equal(move(frozen), frozen)
        self.assertRaisesRegex(sw.UsageError, "has been closed", group.barrier)

    def test_a_refused_call_never_meets_a_later_one(self):
        def body(group):
            own = part_of(WHOLE, ROWS, group.rank)
            sw.redistribute(group, own, WHOLE.shape, ROWS, COLUMNS)
            if group.rank == 0:
                self.assertRaises(sw.UsageError, sw.redistribute, group, "text", WHOLE.shape, ROWS, COLUMNS)
            sw.redistribute(group, own, WHOLE.shape, ROWS, COLUMNS)

        self.assertRaisesRegex(sw.MismatchError, "a call ahead", sw.launch, 2, body)

    def test_launch_raises_the_first_cause(self):
        with self.assertRaises(ZeroDivisionError) as caught:
            sw.launch(3, lambda group: (threading.Timer(600, print).start(), 1 / (group.rank - 2), group.barrier()))
        self.assertIn("raised on rank 2", caught.exception.__notes__[0])
        with self.assertRaisesRegex(sw.PeerError, "rank 1 was killed"):
            sw.launch(2, lambda group: signal.raise_signal(signal.SIGKILL) if group.rank == 1 else time.sleep(600))

    def test_other_threads_run_during_a_call_and_ctrl_c_ends_it(self):
        def body(group):
            reshard = sw.Reshard(group, [sw.Move((0, 0), "int8", ROWS, COLUMNS)])
            if group.rank == 1:
                return time.sleep(1)
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            self.assertRaises(KeyboardInterrupt, reshard, [None], [None])
            self.assertRaisesRegex(sw.PeerError, "rank 0 was interrupted", group.barrier)

        sw.launch(2, body)

    def test_ctrl_c_ends_the_wait_to_meet(self):
        for rank in (0, 1):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            with self.assertRaises(KeyboardInterrupt) as caught:
                sw.connect(uuid.uuid4().hex, rank, 2, timeout=3600)
            self.assertIsNone(caught.exception.__context__)

    def test_a_forked_child_neither_uses_nor_ends_the_group(self):
        def body(group):
            group.barrier()
            if (child := os.fork()) == 0:
                try:
                    group.barrier()
                except sw.UsageError:
                    group.close()
                    os._exit(7)
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            group.barrier()
            return status

        self.assertEqual(sw.launch(2, body), [7, 7])
