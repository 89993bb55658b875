"""How tools/gpu-check runs a suite that fails, hangs or runs out of time: gpu_check_test.py SUITE."""

import contextlib
import io
import json
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[2] / "tools/gpu_check"))
import running
from results import Results

SUITE = sys.argv.pop(1)


class Running(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.printed = self.enterContext(contextlib.redirect_stdout(io.StringIO()))

    def runner(self, sources="same"):
        results = Results(self.folder, {"sources": sources})
        results.begin_part("part")
        return running.Runner(1, results)

    def outcomes(self):
        return json.loads((self.folder / "results.json").read_text())["runs"]

    def test_the_tests_after_a_bad_one_run_in_new_processes(self):
        with mock.patch.object(running, "SILENT_SECONDS", 3):
            self.runner().run_tests("suite", running.Program([SUITE], processes=2))
        expected = {"spoils its process on rank 1": "failed", "crashes": "failed", "hangs": "failed"}
        expected |= {"skips": "skipped", "the other 3 tests": "passed"}
        self.assertEqual(self.outcomes(), {f"part: suite, {name}": outcome for name, outcome in expected.items()})
        log = (self.folder / "part.log").read_text()
        self.assertIn("rank 0 runs with NCCL_DEBUG=WARN", log)
        self.assertIn("rank 1 runs with NCCL_DEBUG=WARN", log)

    def test_a_filter_that_matches_nothing_fails(self):
        self.runner().run_tests("suite", running.Program([SUITE, "-tc=absent"]))
        self.assertEqual(self.outcomes(), {"part: suite": "failed"})

    def test_a_later_command_goes_on_where_time_ran_out(self):
        good, hanging = running.Program([SUITE, "-tc=*passes"]), running.Program([SUITE, "-tc=hangs"])
        runner = self.runner()
        runner.run_tests("good", good, each_alone=True)
        runner.deadline = running.Deadline(0.5)
        self.assertRaises(running.OutOfTime, runner.run, "hanging", hanging)
        self.runner().run_tests("good", hanging)
        self.assertIn("passed earlier: good", self.printed.getvalue())
        self.assertFalse(self.runner("changed").results.has_passed("good"))


unittest.main()
