"""The checkpoint tool on good and bad models: checkpoint_test.py TOOL."""

import filecmp
import hashlib
import json
import resource
import shutil
import signal
import subprocess
import time
import unittest
from pathlib import Path

from checkpoint_case import INDEX, TOOL, Case, contents, share, spread
from model_files import BITS, gpt2_shapes, packed, random_tensors, unpacked, write


class RoundTrips(Case):
    def test_gpt2_is_cut_by_heads(self):
        for ranks in (1, 2, 4, 7):
            for rank, part in enumerate(self.round_trip(ranks)):
                heads, inner = share(6, ranks, rank), share(96, ranks, rank)
                cuts = {
                    "wte.weight": (0, share(31, ranks, rank)),
                    "h.0.attn.c_attn.weight": (1, spread(heads, 4, (0, 24, 48))),
                    "h.0.attn.c_attn.bias": (0, spread(heads, 4, (0, 24, 48))),
                    "h.0.attn.c_proj.weight": (0, spread(heads, 4)),
                    "h.0.mlp.c_fc.weight": (1, inner),
                    "h.0.mlp.c_fc.bias": (0, inner),
                    "h.0.mlp.c_proj.weight": (0, inner),
                }
                with self.subTest(ranks=ranks, rank=rank):
                    self.check_parts(part, cuts)

    def test_llama_keeps_each_query_head_with_its_key_head(self):
        shapes = {"q_proj": (18, 5), "k_proj": (6, 5), "v_proj": (6, 5), "o_proj": (5, 18), "up_proj": (7, 5)}
        shapes |= {"down_proj": (5, 7), "fused.qkv_proj": (30, 5), "fused.o_proj": (5, 18), "gate_up_proj": (14, 5)}
        self.tensors = random_tensors({f"{name}.weight": shape for name, shape in shapes.items()})
        write(self.model / "model.safetensors", self.tensors)
        (self.model / "config.json").write_text('{"num_attention_heads": 9}')
        query_heads = {2: [range(6), range(6, 9)], 6: [[0, 1], [2], [3, 4], [5], [6, 7], [8]]}
        for ranks, heads in query_heads.items():
            for rank, part in enumerate(self.round_trip(ranks)):
                queries, keys = spread(heads[rank], 2), sorted({head // 3 for head in heads[rank]})
                cuts = {
                    "q_proj": (0, queries),
                    "k_proj": (0, spread(keys, 2)),
                    "v_proj": (0, spread(keys, 2)),
                    "o_proj": (1, queries),
                    "fused.qkv_proj": (0, queries + spread(keys, 2, (18, 24))),
                    "fused.o_proj": (1, queries),
                    "up_proj": (0, share(7, ranks, rank)),
                    "down_proj": (1, share(7, ranks, rank)),
                    "gate_up_proj": (0, spread(share(7, ranks, rank), 1, (0, 7))),
                }
                with self.subTest(ranks=ranks, rank=rank):
                    self.check_parts(part, {f"{name}.weight": cut for name, cut in cuts.items()})
        for ranks in (4, 5, 11):
            self.round_trip(ranks)

    def test_other_tensors_of_any_dtype_are_replicated(self):
        shapes = {dtype: (3, 4) for dtype in BITS} | {"deep": (2,) * 10, "no\nrows": (0, 4), "scalar": ()}
        self.tensors = random_tensors(shapes, list(BITS))
        write(self.model / "model.safetensors", self.tensors)
        (self.model / "config.json").unlink()
        self.refuse_split("nothing would be cut")
        self.tensors |= random_tensors({"wte.weight": (3, 2)})
        write(self.model / "model.safetensors", self.tensors)
        for rank, part in enumerate(self.round_trip(3)):
            self.check_parts(part, {"wte.weight": (0, [rank])})
        self.round_trip(2, "--fsdp=2")

    def test_no_tensors(self):
        write(self.model / "model.safetensors", {})
        self.assertEqual(self.round_trip(2), [{}, {}])

    def test_a_config_as_python_or_windows_saves_it(self):
        config = {"note": 'a "NaN', "limits": [float("inf"), -float("inf"), float("nan")], "n_head": 6.0}
        (self.model / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
        self.assertEqual([part["h.0.attn.c_attn.bias"][1] for part in self.round_trip(4)], [[24], [24], [12], [12]])

    def test_rank_files_of_version_1(self):
        self.succeed("merge", Path(__file__).parents[1] / "data/rank_files_1", self.merged)
        digests = {name: hashlib.sha256(content).hexdigest()[:16] for name, content in contents(self.merged).items()}
        self.assertEqual(digests, {"config.json": "5d81a989055faf44", "model.safetensors": "e469f2d496f22b9a"})
        self.succeed("split", "--ranks=3", self.merged, self.ranks)
        for old in Path(__file__).parents[1].glob("data/rank_files_1/*"):
            self.assertEqual((self.ranks / old.name).read_bytes(), old.read_bytes())

    def test_an_index(self):
        whole = self.round_trip(3)
        self.use_index()
        self.assertEqual(self.round_trip(3), whole)
        self.succeed("split", INDEX, "--ranks=3", "../again", cwd=self.model)
        self.assertEqual(contents(self.root / "again"), contents(self.ranks))

    def test_heads_from_the_command_line(self):
        (self.root / "other.json").write_text('{"n_head": 3}')
        for more in (["--heads", 3], ["--config", self.root / "other.json"]):
            self.assertEqual([part["h.0.attn.c_attn.bias"][1] for part in self.round_trip(2, *more)], [[48], [24]])

    def test_small_batches_give_the_same_files(self):
        write(self.model / "model.safetensors", random_tensors(gpt2_shapes(300, 999), ["F32"]))
        whole = [file.read_bytes() for file in self.split(3)]
        self.assertTrue([file.read_bytes() for file in self.split(3, "--memory", 1)] == whole)
        self.succeed("merge", "--memory", 1, self.ranks, self.merged)
        self.assertTrue(contents(self.merged) == contents(self.model))


def allow_quitting():
    """A shell's background jobs ignore it."""
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)


class Large(Case):
    def setUp(self):
        super().setUp()
        size = 48 << 20
        entries = {
            name: {"dtype": "U8", "shape": [size // 4096, 4096], "data_offsets": [i * size, (i + 1) * size]}
            for i, name in enumerate(["wte.weight", "down_proj.weight", "other"])
        }
        with (self.model / "model.safetensors").open("wb") as file:
            file.truncate(file.write(packed(json.dumps(entries).encode(), b"")) + 3 * size)

    def peak_mib(self, *words):
        """From /proc, since a child's rusage also counts its parent's memory."""
        with subprocess.Popen([TOOL, *map(str, words)], stdout=subprocess.DEVNULL) as process:
            peak = 0
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max([peak] + [int(line.split()[1]) for line in status.splitlines() if "VmHWM" in line])
                time.sleep(0.002)
        self.assertEqual(process.returncode, 0)
        return peak / 1024

    def test_memory_stays_below_one_tensor(self):
        for words in (["split", "--ranks", 2, self.model, self.ranks], ["merge", self.ranks, self.merged]):
            self.assertTrue(2 < self.peak_mib(*words, "--memory", 8) < 24)
        self.assertTrue(filecmp.cmp(self.model / "model.safetensors", self.merged / "model.safetensors", shallow=False))

    def interrupt(self, number):
        command = [TOOL, "split", "--ranks=8", "--memory=1", self.model, self.ranks]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=allow_quitting) as process:
            while process.poll() is None and not any(file.stat().st_size > 1 << 20 for file in self.ranks.glob("*/*")):
                time.sleep(0.001)
            process.send_signal(number)
            time.sleep(1.1 if number == signal.SIGSTOP else 0)
            process.send_signal(signal.SIGCONT)
            return process.stderr.read()

    def test_an_interrupted_run_leaves_nothing(self):
        for number in (signal.SIGTERM, signal.SIGQUIT):
            self.assertIn("interrupted", self.interrupt(number))
            self.assertFalse(self.ranks.exists())

    def test_a_long_run_shows_progress(self):
        self.assertRegex(self.interrupt(signal.SIGSTOP), r"^\d+%, [0-9.]+ MiB of 144 MiB\n")

    def test_a_killed_run_leaves_no_final_name(self):
        self.interrupt(signal.SIGKILL)
        self.assertEqual([path.name[:9] for path in self.ranks.iterdir()], [".partial-"])


class BadModels(Case):
    def test_command_lines(self):
        self.refuse("needs --ranks", "split", self.model, self.ranks, status=2)
        self.refuse("split or merge", "join", self.model, self.ranks, status=2)
        self.refuse("from the rank files", "merge", "--ranks=2", self.model, self.ranks, status=2)
        self.refuse_split("from 1 to 1024", "--ranks=0", status=2)
        self.refuse_split('"--colour"', "--colour", status=2)
        self.refuse_split("needs a value", "--heads", status=2)

    def test_heads(self):
        self.refuse_split("not 5 whole heads", "--heads", 5)
        for cause, config in {
            "Pass --heads": "{}",
            "whole number": '{"n_head": "6"}',
            "line 2, column 2": "{\n ,}",
        }.items():
            (self.model / "config.json").write_text(config)
            self.refuse_split(cause)

    def test_an_unknown_fused_layout(self):
        write(self.model / "model.safetensors", random_tensors({"attn.c_attn.weight": (72, 24)}))
        self.refuse_split('24 indices where it is cut, which are not ["heads","heads","heads"]')

    def test_files(self):
        file = self.model / "model.safetensors"
        file.write_bytes(file.read_bytes()[:-1])
        self.refuse_split("model.safetensors: it is cut off")
        shutil.copy(file, self.model / "other.safetensors")
        self.refuse_split("several")
        self.refuse("No such file", "split", "--ranks=2", self.root / "absent", self.ranks)

    def test_one_rank_file(self):
        self.refuse("one rank's file", "split", "--ranks=2", self.split(2)[0], self.merged)

    def test_indexes(self):
        self.use_index("absent.safetensors")
        self.refuse_split("absent.safetensors: No such file")
        self.use_index("a.safetensors")
        self.refuse_split("which lacks it")
        self.use_index()
        write(self.model / "b.safetensors", self.tensors)
        self.refuse_split("is also in")
        (self.model / INDEX).write_text('{"weight_map": {"a": 1}}')
        self.refuse_split("weight_map")

    def test_an_index_cannot_lead_out(self):
        self.use_index()
        outside = shutil.copy(self.model / "b.safetensors", self.root)
        for name in ("../b.safetensors", outside, "..", "", "b.safetensors\0", "..\\b.safetensors"):
            self.use_index(name)
            self.refuse_split("not a plain file name")
        (self.model / "link.safetensors").symlink_to(outside)
        self.use_index("link.safetensors")
        self.refuse_split("leads out")

    def test_links_in_the_hugging_face_cache(self):
        self.use_index()
        expected = contents(self.model)
        repository = self.root / "hub/models--some--name"
        snapshot = repository / "snapshots/0123"
        snapshot.mkdir(parents=True)
        blobs = self.model.rename(repository / "blobs")
        self.model = snapshot
        for name in expected:
            (snapshot / name).symlink_to(f"../../blobs/{name}")
        (self.root / "hub/blobs/ab").mkdir(parents=True)
        shared = (blobs / "b.safetensors").rename(self.root / "hub/blobs/ab/abcd")
        (blobs / "b.safetensors").symlink_to(shared)
        self.round_trip(2)
        self.assertEqual(contents(self.merged), expected)
        shared.symlink_to(shared.rename(self.root / "hub/private"))
        self.refuse_split("leads out")


class Outputs(Case):
    def test_nothing_is_replaced(self):
        self.split(2)
        self.refuse("rank files already", "split", "--ranks=3", self.model, self.ranks)
        self.refuse("exists already", "merge", self.ranks, self.model)
        self.merged.mkdir()
        (self.merged / "config.json").symlink_to(self.root / "absent")
        self.refuse_merge("exists already")

    def test_a_failed_write_leaves_nothing(self):
        self.split(2)
        small_files = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))}
        self.refuse_split("File too large", **small_files)
        self.refuse_merge("File too large", **small_files)
        few_files = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))}
        self.refuse_split("Too many open files", "--ranks=32", **few_files)


class BadRankFiles(Case):
    def setUp(self):
        super().setUp()
        self.files = self.split(3)

    def test_missing(self):
        for file, cause in zip(
            self.files, ["00000-of-00003.safetensors: it is missing"] * 2 + ["no files"], strict=True
        ):
            file.unlink()
            self.refuse_merge(cause)

    def test_truncated(self):
        self.files[1].write_bytes(self.files[1].read_bytes()[:-1])
        self.refuse_merge("00001-of-00003.safetensors: it is cut off")

    def test_one_changed_bit(self):
        content = self.files[2].read_bytes()
        self.files[2].write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        self.refuse_merge("00002-of-00003.safetensors: its checksum is wrong")

    def test_duplicates(self):
        shutil.copy(self.files[1], self.ranks / "rank-00001-of-00003 (1).safetensors")
        self.refuse_merge("is a duplicate")
        shutil.copy(self.files[1], self.files[2])
        self.refuse_merge('holds rank "1"')

    def test_from_a_model_that_differs_only_in_its_values(self):
        old = self.files[1].read_bytes()
        write(self.model / "model.safetensors", random_tensors(gpt2_shapes(), seed=1))
        self.split(3)[1].write_bytes(old)
        self.refuse_merge("another split")

    def test_not_a_rank_file(self):
        shutil.copy(self.model / "model.safetensors", self.files[0])
        self.refuse_merge("did not write it")

    def test_a_link_out(self):
        self.files[1].symlink_to(self.files[1].rename(self.root / "elsewhere"))
        self.refuse_merge("leads out")

    def test_edited_metadata(self):
        originals = {file: unpacked(file) for file in self.files}
        edits = [
            ("version", "1", "3", 'version "3"'),
            ("manifest", '"model.safetensors"', '"../escaped"', "not a plain file name"),
            ("manifest", '"config.json"', json.dumps(str(self.root / "escaped")), "not a plain file name"),
            ("manifest", '"config.json"', '"model.safetensors"', "two files"),
            ("manifest", '"ranks":3', '"ranks":0', "damaged"),
            ("manifest", '"dim":1', '"dim":2', "damaged"),
            ("manifest", '"dim":1', '"dim":1,"parts":2', "damaged"),
            ("manifest", '"dim":1', '"dim":1,"stride":0', "damaged"),
            ("manifest", '"extent":96', '"extent":97', "damaged"),
            ("manifest", '"numbers":[4]', '"numbers":[0]', "damaged"),
            ("manifest", '"numbers":[4]', '"numbers":[12]', "not those that its manifest gives"),
            ("manifest", "n_head", "n_tail", "checksum is wrong"),
        ]
        for key, old, new, cause in edits:
            for file, (header, data) in originals.items():
                metadata = dict(header["__metadata__"])
                metadata[f"shardwright.{key}"] = metadata[f"shardwright.{key}"].replace(old, new)
                file.write_bytes(packed(json.dumps({**header, "__metadata__": metadata}).encode(), data))
            with self.subTest(new):
                self.refuse_merge(cause)


unittest.main()
