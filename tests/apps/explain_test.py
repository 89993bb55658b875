"""tools/explain, from its input to its picture: explain_test.py ENGINE."""

import itertools
import json
import math
import re
import shlex
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parent.parent.parent
ENGINE = sys.argv.pop(1)
SVG = "{http://www.w3.org/2000/svg}"
sys.path.insert(0, str(ROOT / "tools/explainer"))

import main  # noqa: E402
import plans  # noqa: E402
from engine import Refusal  # noqa: E402

SWAP = {"mesh": "2x2", "shape": "4x6", "from": "S0,S1", "to": "S1,S0", "dtype": "float32", "devices-per-host": "8"}


def run_with(*arguments, folder=None):
    command = [sys.executable, ROOT / "tools/explainer/main.py", Path(ENGINE).resolve(), *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", cwd=folder, check=False)


def run(changes, *more, folder=None):
    return run_with(*(f"--{name}={text}" for name, text in (SWAP | changes).items()), *more, folder=folder)


def explain(changes):
    return plans.explain(ENGINE, main.read_request(ENGINE, SWAP | changes), with_pairs=False, with_copies=False)


def draw(changes):
    with tempfile.TemporaryDirectory() as folder:
        done = run(changes, "--svg=plan.svg", folder=folder)
        assert done.returncode == 0, done.stderr
        return ElementTree.parse(f"{folder}/plan.svg").getroot()


class Input(unittest.TestCase):
    def test_spellings_of_one_request(self):
        spellings = {
            "mesh": ["2X2", " 2 x 2 ", "2\u00d72", "2*2", "2,2", "2 2", "(2, 2)", "[2,2,]", "sw::Mesh<2, 2>",
                     "dp=2,tp=2", "x=2, y=2", "x = 2 y = 2"],
            "shape": ["torch.Size([4, 6])", "Shape{4, 6}", "4\u00a0\u00d7\u00a06", "4x6\r\n", "\ufeff4x6"],
            "from": ["Shard(0), Shard(1)", "shard<0>,shard<1>", "S(0)S(1)", "S0S1", "s0 s1", " [ S 0 ; S 1 ] ",
                     "S[0],S[1]", "(Shard(dim=0), Shard(dim=1))", "['S0', 'S1']", "\u201cS0\u201d,S1,",
                     "S-2,SHARD(\u22121)", "sw::Sharding<sw::Shard<0>, sw::Shard<1, Chunks>>{}",
                     "{Shard<0>{}, Shard<1>{}}", "S0,S1,CutOrder<0,1>"],
            "dtype": ["FP32", "f32", "float", "torch.float32"],
        }  # fmt: skip
        for option, texts in spellings.items():
            for text in texts:
                with self.subTest(text):
                    self.assertEqual(main.read_request(ENGINE, SWAP | {option: text}), main.read_request(ENGINE, SWAP))

    def test_other_placements_reach_the_library_and_its_own_text_is_read_back(self):
        for text, meaning in {
            "RS0": "[Replicate, Shard<0>]",
            "Replicate(), Partial()": "[Replicate, Partial]",
            "P(sum)Pavg": "[Partial, PartialOf<Avg>]",
            "Partial(reduce_op='max'),r": "[PartialOf<Max>, Replicate]",
            "_StridedShard(dim=0, sf=2), _S(1, 3)": "[Shard<0, Strided<2>>, Shard<1, Strided<3>>]",
            "_StridedShard(sf=2, dim=1), _S(0, split_factor=3)": "[Shard<1, Strided<2>>, Shard<0, Strided<3>>]",
            "S0,S0,cut_order(1,0)": "[Shard<0>, Shard<0>, CutOrder<1, 0>]",
            "S(0, sizes(1,3)), S(1, block_cyclic(2))": "[Shard<0, Sizes<1, 3>>, Shard<1, BlockCyclic<2>>]",
            "S(0, Weights(1,2)), S(1, Units 2)": "[Shard<0, Weights<1, 2>>, Shard<1, Units<2>>]",
            "R, S(1, Segments(Segment(4), Segment(2, Repeated(2))))":
                "[Replicate, Shard<1, Segments<Segment<4, Chunks>, Segment<2, Repeated<2>>>>]",
        }.items():  # fmt: skip
            with self.subTest(text):
                both = explain({"from": text, "to": meaning})
                self.assertEqual((both.source.text, both.target.text), (meaning, meaning))

    def test_anything_else_is_refused_with_its_cause(self):
        faults = {
            "mesh": {"": "empty", "[]": "empty", "2x": "missing", "2x0": "at least one rank", "2x-2": "'-2' is not",
                     "2.5x2": "'2.5' is not", "1x" * 8 + "1": "9 extents", "1024x1024": "1048576 ranks",
                     "(2,2": "'(2' is not"},
            "shape": {"4,096": "thousands", "4,096x4,096": "'096x4' is not", "4k": "'4k' is not",
                      "10\u00b3x6": "'10\u00b3' is not", "1e3x6": "'1e3' is not", "9" * 5000: "past the limit",
                      f"{2**40}x{2**40}": "too large for 64-bit"},
            "from": {"": "so 2, and has 0", "S0": "so 2, and has 1", "S0,S1,R": "has 3", "S0,S2": "no dimension 2",
                     "S0,Shard": "needs a tensor dimension", "S0,Shrad(1)": "'Shrad' is not a placement",
                     "S01,R": "leading zero", "0,1": "the number 0", "S(0,S1": "closing ')'",
                     "S(0],S1": "']' is not expected", "S0,,S1": "nothing stands", "S(0,1),R": "1 is not a cut",
                     "R(1),R": "'R' is written as", "P(xor),R": "one reduction", "Pmax,Psum": "do not commute",
                     "[" * 5000: "nest", "S\u00b9,R": "is not expected", "S(0,Units(0)),R": "1 or more",
                     "S(0,Units),R": "Units<2>", "S(0,Sizes(1,1)),R": "add up to 2",
                     "S(0,Segments()),R": "one or more of Segment", "S0,S0,CutOrder<1,1>": "each mesh axis",
                     "[S0],[S1]": "inner list", "S0.5,R": "'.' is not expected",
                     "Shard(foo=0),R": "no argument named 'foo'", "S(0,Units(dim=2)),R": "no argument named 'dim'",
                     "P(dim=max),R": "It has reduce_op", "_S(0,dim=1),R": "given dim twice",
                     "_S(sf=2),R": "not given dim", "_S(sf=2,1),R": "split_factor twice",
                     "tp=S0,dp=R": "no argument named 'tp'", "S(dim=),R": "')' is not expected"},
            "dtype": {"float24": "bfloat16", "": "bfloat16"},
            "devices-per-host": {"0": "1 or more", "9" * 10: "9 digits"},
        }  # fmt: skip
        for option, cases in faults.items():
            for text, cause in cases.items():
                with self.subTest(text[:40]), self.assertRaisesRegex(Refusal, re.escape(cause)):
                    explain({option: text})

    def test_a_refusal_is_one_line_that_names_the_option(self):
        done = run({"to": "S0,X"})
        self.assertEqual((done.returncode, done.stdout), (1, ""))
        self.assertRegex(done.stderr, r"\Aexplain: --to 'S0,X': 'X' is not a placement\. .*\.\n\Z")


class Figures(unittest.TestCase):
    def test_an_all_gather_costs_what_the_formula_says(self):
        asked = {"mesh": "4", "shape": "1024x1024", "from": "S0", "to": "R", "dtype": "bf16"}
        for devices, bandwidth, latency in (("4", 87.7, 0.6), ("2", 87.7 * 0.22, 2.7)):
            facts = json.loads(run(asked | {"devices-per-host": devices}, "--json").stdout)
            self.assertEqual(facts["bound"], {"most_received_bytes": 3 << 19, "total_bytes": 3 << 21})
            for plan in facts["plans"].values():
                self.assertEqual((plan["most_received_bytes"], plan["most_sent_bytes"]), (3 << 19, 3 << 19))
                self.assertAlmostEqual(plan["microseconds"], 6.6 + 3 * latency + (3 << 19) / 2**30 / bandwidth * 1e6)
                self.assertIn("all-gather on axis 0", [each["name"] for each in plan["rounds"]])
            self.assertEqual([plan["workspace_bytes"] for plan in facts["plans"].values()], [0, 5 << 19])

    def test_the_bound_is_the_one_in_the_conformance_data(self):
        lines = map(json.loads, (ROOT / "tests/data/plans.jsonl").read_text().splitlines())
        plain = [
            line
            for line in lines
            if math.prod(line["mesh"]) <= 32 and "src_split" not in line and "dst_split" not in line
        ]
        self.assertGreater(len(plain), 100)
        for line in plain:
            keys = {"mesh": "mesh", "shape": "shape", "from": "src", "to": "dst"}
            with self.subTest(line):
                explained = explain({option: str(line[key]) for option, key in keys.items()})
                self.assertEqual(explained.bound.most_received, line["recv_bound"])

    def test_no_plan_beats_the_bound_and_direct_meets_it_for_copies(self):
        shardings = ["S0,S0", "S1,R", "P,S0", "P,P", "R,Pmax", "S(0,Repeated(4)),S(0,BlockCyclic(1))"]
        for source, target in itertools.product(shardings, repeat=2):
            with self.subTest(f"{source} -> {target}"):
                explained = explain({"mesh": "3x2", "shape": "7x5", "from": source, "to": target})
                bound = explained.bound
                for plan in explained.plans:
                    self.assertGreaterEqual(plan.most_received, bound.most_received)
                    self.assertGreaterEqual(plan.total, bound.total)
                if "P" not in source + target:
                    direct = explained.plans[0]
                    self.assertEqual((direct.most_received, direct.total), (bound.most_received, bound.total))

    def test_sizes_at_the_limit(self):
        self.assertIn("(4 EiB)", run({"shape": f"{2**31}x{2**29}", "from": "S0,S1", "to": "S0,S1"}).stdout)


def indices(runs):
    return [
        start + block * stride + i
        for start, length, stride, count in runs
        for block in range(count)
        for i in range(length)
    ]


def elements(region):
    places = itertools.product(*(indices([run]) for run in region["runs"]))
    return [(region["rank"], region["buffer"], place) for place in places]


def held(holdings, buffer):
    """Each element that a rank stores, and its global index."""
    for rank, dims in enumerate(holdings):
        for pairs in itertools.product(*(enumerate(sorted(indices(runs))) for runs in dims)):
            local, position = zip(*pairs, strict=True)
            yield (rank, buffer, local), position


class CopyList(unittest.TestCase):
    def test_carrying_it_out_reshards_the_tensor(self):
        # Rank r's term is (r // 2 + 1) times the element's number, so the three terms add up to 6 times.
        for source, target, factor in (
            ("S0,S1", "S(1,BlockCyclic(2)),S0", 1),
            ("P,S1", "R,S0", 6),
            ("Pavg,R", "S0,S0", 2),
        ):
            facts = json.loads(run({"mesh": "3x2", "shape": "5x9", "from": source, "to": target}, "--json").stdout)
            for planner, plan in facts["plans"].items():
                memory = {
                    key: (9 * i + j + 1) * (key[0] // 2 + 1 if factor > 1 else 1)
                    for key, (i, j) in held(facts["from"]["holdings"], "input")
                }
                moved = 0
                for each in plan["rounds"]:
                    for copy in each["copies"]:
                        divisor = each["divisor"] if copy["combine"] == "reduce" else 1
                        for to, *terms in zip(elements(copy["to"]), *map(elements, copy["from"]), strict=True):
                            memory[to] = sum(memory[term] for term in terms) / divisor
                            moved += 4 * sum(term[0] != to[0] for term in terms)
                with self.subTest(f"{source} -> {target} by {planner}"):
                    expected = {
                        key: factor * (9 * i + j + 1) for key, (i, j) in held(facts["to"]["holdings"], "output")
                    }
                    self.assertGreaterEqual(len(expected), 45)
                    self.assertEqual({key: value for key, value in memory.items() if key[1] == "output"}, expected)
                    self.assertEqual(moved, plan["total_bytes"])


def tiles(panel):
    return [
        (tile[0].text, *(float(tile.get(name)) for name in ("x", "y", "width", "height")))
        for tile in panel.iter(f"{SVG}rect")
    ]


class Picture(unittest.TestCase):
    def test_tiles_and_traffic_are_where_the_plan_puts_them(self):
        before, after, direct, _ = draw({"shape": "4x8", "from": "S0,S(1,Sizes(2,6))", "to": "P,S0"}).findall(f"{SVG}g")
        self.assertEqual(tiles(before)[:2], [("rank 0", 0, 0, 46, 92), ("rank 1", 46, 0, 138, 92)])
        self.assertEqual(tiles(after), [("ranks 0+2", 0, 0, 184, 92), ("ranks 1+3", 0, 92, 184, 92)])
        filled = [path.get("d") for path in direct.iter(f"{SVG}path") if path.get("fill")]
        self.assertEqual(filled, ["M3 2h1v1h-1z", "M0 1h1v1h-1z"])  # 2 sends 3 a little, and 1 sends 0 more

    def test_tiles_cover_the_tensor(self):
        for changes, count in (
            ({"mesh": "16x8", "shape": "4096x4096"}, 128),
            ({"mesh": "2x2x2", "shape": "4x4x4", "from": "S0,S1,S2", "to": "R,R,P"}, 8),
            ({"mesh": "3", "shape": "2", "from": "S0", "to": "R"}, 2),
            ({"mesh": "2", "shape": f"{10**15}", "from": "S(0,BlockCyclic(1))", "to": "S0"}, 16),
        ):
            with self.subTest(changes):
                before, after = map(tiles, draw(changes).findall(f"{SVG}g")[:2])
                self.assertEqual(len(before), count)
                for panel in (before, after):
                    side = max(x + width for _, x, _, width, _ in panel)
                    self.assertAlmostEqual(sum(width * height for *_, width, height in panel) / side**2, 1, 2)
        self.assertIn("empty", draw({"shape": "0x6"}).itertext())

    def test_typed_text_stays_text(self):
        title = '</text><a href="#">&amp; ]]> \\ \u00d7'
        typed = {"title": title, "from": "[ \"shard<0>\", 'Shard<1>' ]"}
        picture = draw(typed)
        self.assertEqual(
            {each.tag.removeprefix(SVG) for each in picture.iter()},
            {"svg", "title", "desc", "rect", "text", "g", "path"},
        )
        self.assertEqual(picture.find(f"{SVG}text").text, title)
        self.assertIn(f"--from={typed['from']}", shlex.split(picture.find(f"{SVG}desc").text))
        self.assertEqual(json.loads(run(typed, "--json").stdout)["typed"], SWAP | typed)
        self.assertEqual(draw({"title": "a\x01b\udcff"}).find(f"{SVG}title").text, "a\ufffdb\ufffd")

    def test_a_refusal_leaves_the_file_alone(self):
        fine = {"mesh": "2x2x2x2", "shape": "99x99x99x99", "to": "RRRR"}
        fine["from"] = ",".join(f"S({dim},BlockCyclic(1))" for dim in range(4))
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "old.svg").write_text("old")
            for changes, name, cause in (
                ({"mesh": "32x16"}, "old.svg", "512 ranks is too large to draw"),
                (fine, "old.svg", "65536 blocks"),
                ({}, "absent/plan.svg", "No such file"),
                ({}, ".", "Is a directory"),
                ({}, "", "name of a file"),
            ):
                with self.subTest(cause):
                    done = run(changes, f"--svg={name}", folder=folder)
                    self.assertEqual((done.returncode, done.stdout), (1, ""))
                    self.assertIn(cause, done.stderr)
                    self.assertEqual(
                        {path.name: path.read_text() for path in Path(folder).iterdir()}, {"old.svg": "old"}
                    )


class Docs(unittest.TestCase):
    def test_the_picture_and_the_sample_are_current(self):
        page = (ROOT / "docs/explain.md").read_text()
        command, sample = re.search(r"```console\n\$ (.*?)\n(.*?)```", page, re.DOTALL).groups()
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "docs").mkdir()
            self.assertEqual(run_with(*shlex.split(command)[1:], folder=folder).stdout, sample)
            drawn = (Path(folder) / "docs/plan.svg").read_bytes()
        self.assertTrue(drawn == (ROOT / "docs/plan.svg").read_bytes(), f"docs/plan.svg is out of date; run {command}")


unittest.main()
