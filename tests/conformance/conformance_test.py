"""The conformance runner passes the data, and fails a wrong line of each kind: conformance_test.py RUNNER."""

import json
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

RUNNER = sys.argv.pop(1)
DATA = Path(__file__).parent.parent / "data"


def run(*paths):
    done = subprocess.run([RUNNER, *paths], capture_output=True, text=True, check=False)
    return done.returncode, done.stdout


def first(name, wanted):
    lines = map(json.loads, (DATA / name).read_text().splitlines())
    return next(line for line in lines if wanted(line))


class Conformance(unittest.TestCase):
    def test_the_data_passes(self):
        for name in ("redistribute", "torch_faults", "plans", "costs", "moe", "ltd"):
            with self.subTest(name):
                path = DATA / f"{name}.jsonl"
                lines = path.read_text().splitlines()
                status, output = run(path)
                self.assertEqual(output.splitlines()[-1], f"{len(lines)} passed, 0 failed, 0 skipped", output)
                self.assertEqual(status, 0)

    def test_a_case_for_too_many_ranks_counts_as_skipped(self):
        move = first("redistribute.jsonl", lambda line: len(line["mesh"]) == 1)
        route = first("moe.jsonl", lambda line: line["kind"] == "route")
        large = [{**move, "mesh": [5000]}, {**route, "world": 5000}]
        for lines, passed, expected in (([*large, move], 1, 0), (large, 0, 77)):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "large.jsonl"
                path.write_text("\n".join(map(json.dumps, lines)))
                status, output = run(path)
            self.assertEqual(output.splitlines()[-1], f"{passed} passed, 0 failed, 2 skipped", output)
            self.assertIn("large.jsonl:2: it needs 5000 ranks", output)
            self.assertEqual(status, expected)

    def test_wrong_lines_fail(self):
        move = first("redistribute.jsonl", lambda line: len(line["checksums"]) > 1 and line["logical"])
        plan = first("plans.jsonl", lambda line: line["recv_bound"] and not line["partial"])
        cost = first("costs.jsonl", lambda line: line.get("cost_2_7"))
        tokens = first("moe.jsonl", lambda line: line["kind"] == "drop_gather" and line["world"] > 1)
        route = first("moe.jsonl", lambda line: line["kind"] == "route")
        limit = first("moe.jsonl", lambda line: line["kind"] == "limit")
        moves = first("ltd.jsonl", lambda line: line["kind"] == "gather_scatter" and 1 < line["keep"] < line["length"])
        masks = first("ltd.jsonl", lambda line: line["kind"] == "masks" and line["keep"] > 1)
        sort = first("ltd.jsonl", lambda line: line["kind"] == "sort" and line["sorted"] != line["unsorted"])
        schedule = first("ltd.jsonl", lambda line: line["kind"] == "schedule" and line["keep"] != line["keep_2022"])
        results = (
            "gathered",
            "scattered",
            "gather_grad",
            "scatter_grad_full",
            "scatter_grad_part",
            "layer",
            "layer_grad",
        )
        wrong = [
            *({**moves, field: [*moves[field][:-1], moves[field][-1] + 1]} for field in results),
            *({**masks, field: masks[field][::-1]} for field in ("gpt", "bert")),
            {**sort, "sorted": sort["unsorted"]},
            {**schedule, "keep": schedule["keep_2022"]},
            {**schedule, "layer_tokens": schedule["layer_tokens"] + 1},
            *({**route, field: route[field][::-1]} for field in ("pos", "gathered", "y", "grad_x", "grad_weight")),
            {**limit, "out": [value + 1 for value in limit["out"]]},
            {**move, "logical": move["logical"] + 1},
            {**move, "checksums": [value + 1 for value in move["checksums"]]},
            {**move, "src": ["S7"] * len(move["src"])},
            {**plan, "recv_bound": plan["recv_bound"] - 1},
            {**cost, "cost_2_7": cost["cost_2_7"] * (1 + 1e-9)},
            {**tokens, "parts": tokens["parts"][::-1]},
            {"kind": "unheard of"},
        ]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "wrong.jsonl"
            path.write_text("\r\n".join([*map(json.dumps, wrong), "{cut off", "", json.dumps(move)]))
            status, output = run(path, Path(folder) / "absent.jsonl")
        self.assertEqual(output.splitlines()[-1], f"1 passed, {len(wrong) + 2} failed, 0 skipped", output)
        self.assertEqual(status, 1)


unittest.main()
