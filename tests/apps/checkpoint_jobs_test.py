"""The checkpoint tool's kinds of parallelism, and its commands beyond a round trip: checkpoint_jobs_test.py TOOL."""

import json
import random
import shutil
import struct
import unittest

from checkpoint_case import Case, contents, share
from model_files import packed, random_tensors, read, taken, unpacked, write


def experts_model(layers=3, tied=False):
    shapes = {"model.embed_tokens.weight": (7, 4), "model.norm.weight": (4,), "steps": ()}
    for layer in range(layers):
        own = {"attn.qkv_proj": (16, 4), "attn.o_proj": (4, 8), "mlp.gate": (3, 4)}
        own |= {
            f"mlp.experts.{expert}.{name}": shape
            for expert in range(3)
            for name, shape in {"up_proj": (5, 4), "down_proj": (4, 5)}.items()
        }
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in own.items()}
    return shapes | ({} if tied else {"lm_head.weight": (7, 4)})


class WithExperts(Case):
    def setUp(self):
        super().setUp()
        self.use_model(experts_model(), num_attention_heads=4, vocab_size=7, torch_dtype="float32")


class Parallelism(WithExperts):
    def test_experts(self):
        up = "model.layers.0.mlp.experts.{}.up_proj.weight".format
        for rank, part in enumerate(self.round_trip(4, "--expert=2")):
            own = {
                up(expert): taken(self.tensors[up(expert)], 0, share(5, 2, rank % 2))
                for expert in share(3, 2, rank // 2)
            }
            self.assertEqual({up(expert): part[up(expert)] for expert in range(3) if up(expert) in part}, own)
        for rank, part in enumerate(self.round_trip(3, "--expert=3", "--tensor=1")):
            self.assertEqual(
                part,
                {
                    name: each
                    for name, each in self.tensors.items()
                    if "experts" not in name or f"experts.{rank}" in name
                },
            )

    def test_pipeline(self):
        for tied in (False, True):
            self.use_model(experts_model(tied=tied))
            stages = [
                ("embed", "layers.0", "layers.1", "steps"),
                ("layers.2", "norm", "embed" if tied else "lm_head", "steps"),
            ]
            expected = [
                {name: each for name, each in self.tensors.items() if any(word in name for word in stage)}
                for stage in stages
            ]
            self.assertEqual(self.round_trip(2, "--pipeline=2"), expected)

    def test_fsdp_cuts_what_tensor_parallelism_has_left(self):
        fused = self.tensors[name := "model.layers.0.attn.qkv_proj.weight"]
        rows = [[0, 1, 2], [4, 5, 6], [3, 8, 9], [7, 10, 11], [12, 13], [14, 15]]
        self.assertEqual(
            [part[name] for part in self.round_trip(6, "--fsdp=3")], [taken(fused, 0, own) for own in rows]
        )

    def test_what_does_not_fit(self):
        self.refuse_split("does not divide 2 ranks", "--fsdp=3", status=2)
        self.refuse_split("would cut nothing", "--tensor=1", status=2)
        self.refuse_split("3 layers, too few for 4 stages", "--ranks=4", "--pipeline=4")
        self.use_model({"wte.weight": (4, 2)})
        self.refuse_split("has no experts", "--expert=2")

    def test_a_chain_of_reshards_gives_what_splits_give(self):
        source, before = random.Random(1), self.root / "before"
        self.split(3)
        for _ in range(12):
            ways = {
                name: source.choice(sizes)
                for name, sizes in {"pipeline": (1, 2, 3), "fsdp": (1, 2, 3), "tensor": (2, 3, 4)}.items()
            }
            options = [f"--{name}={size}" for name, size in ways.items()] + [f"--expert={source.choice((1, 2))}"]
            ranks = 2 * ways["pipeline"] * ways["fsdp"] * ways["tensor"]
            self.ranks.rename(before)
            self.succeed("reshard", f"--ranks={ranks}", *options, before, self.root / "resharded")
            self.round_trip(ranks, *options)
            self.assertEqual(contents(self.root / "resharded"), contents(self.ranks), options)
            for folder in (before, self.root / "resharded"):
                shutil.rmtree(folder)

    def test_rows_that_are_larger_than_a_buffer(self):
        self.use_model({"experts.gate_up_proj": (2, 6, 100_001), "experts.down_proj": (2, 100_001, 3)})
        expected = [taken(self.tensors["experts.gate_up_proj"], 1, rows) for rows in ([0, 1, 3, 4], [2, 5])]
        self.assertTrue([part["experts.gate_up_proj"] for part in self.round_trip(2, "--memory=1")] == expected)


class Changed(WithExperts):
    def save_anew(self, folder):
        """As a trainer would: with other values, in another order, and without our metadata."""
        write(self.model / "model.safetensors", trained := random_tensors(experts_model(), ["F32"], seed=1))
        self.succeed("split", "--ranks=4", self.model, self.root / "trained")
        for file in (self.root / "trained").glob("rank-*"):
            write(folder / file.name, dict(reversed(read(file).items())))
        return trained

    def test_new_values_need_the_flag(self):
        self.split(4)
        trained = self.save_anew(self.ranks)
        self.refuse_merge("pass --changed")
        self.succeed("merge", "--changed", self.ranks, self.merged)
        self.assertEqual(read(self.merged / "model.safetensors"), trained)

    def test_in_another_folder(self):
        self.split(4)
        (saved := self.root / "saved").mkdir()
        trained = self.save_anew(saved)
        self.refuse("Pass --split", "merge", "--changed", saved, self.merged)
        (self.ranks / "shardwright.json").unlink()  # which the first release did not write
        self.succeed("merge", "--changed", "--split", self.ranks, saved, self.merged)
        self.assertEqual(read(self.merged / "model.safetensors"), trained)

    def test_what_is_still_refused(self):
        file = self.split(4)[2]
        part, fused = read(file), "model.layers.1.attn.qkv_proj.weight"
        dtype, shape, data = part[fused]
        faults = {
            'replicas of tensor "steps" disagree': {"steps": ("F32", [], bytes(4))},
            f'replicas of tensor "{fused}" disagree': {fused: (dtype, shape, data[:-4] + bytes(4))},  # a repeated head
            f'"{fused}" has shape [4,6], and not [6,4]': {fused: (dtype, shape[::-1], data)},
            '"steps" is F16, and not F32': {"steps": ("F16", [], bytes(2))},
            '"extra" does not belong here': {"extra": part["steps"]},
            '"steps" is missing': {"steps": None},
        }
        for cause, change in faults.items():
            write(file, {name: each for name, each in (part | change).items() if each})
            self.refuse(cause, "merge", "--changed", self.ranks, self.merged)

    def test_in_another_float_type(self):
        self.split(2)
        self.succeed("split", "--ranks=2", "--dtype=float64", self.model, self.root / "wide")
        for file in (self.root / "wide").glob("rank-*"):
            write(self.ranks / file.name, read(file))
        self.succeed("merge", "--changed", self.ranks, self.merged)
        self.succeed("merge", self.root / "wide", self.root / "expected")
        self.assertEqual(*(read(folder / "model.safetensors") for folder in (self.merged, self.root / "expected")))


class Extras(WithExperts):
    def test_another_float_type(self):
        values = [1.0, -0.0, 1 + 2**-11, 1 + 3 * 2**-11, 65504.0, 2**-24]
        self.tensors = {"wte.weight": ("F32", [6], struct.pack("6f", *values)), "ids": ("I32", [1], bytes(4))}
        self.use_index()
        self.split(2)
        self.succeed("reshard", "--ranks=3", "--dtype=float16", self.ranks, self.root / "half")
        self.succeed("merge", self.root / "half", self.merged)
        self.assertEqual(read(self.merged / "a.safetensors"), {"wte.weight": ("F16", [6], struct.pack("6e", *values))})
        self.assertEqual(json.loads((self.merged / "config.json").read_text())["torch_dtype"], "float16")
        self.assertEqual(
            json.loads((self.merged / "model.safetensors.index.json").read_text())["metadata"], {"total_size": 16}
        )

    def test_side_files_come_along(self):
        for name in ("tokenizer.model", "generation_config.json", "merges.txt"):
            (self.model / name).write_bytes(name.encode() + bytes(range(256)))
        self.round_trip(2)
        (self.model / "holiday.jpg").touch()
        (self.model / "vocab.json").symlink_to(self.merged / "merges.txt")
        self.assertIn(
            "Left behind: holiday.jpg vocab.json\n", self.succeed("split", "--ranks=2", self.model, self.root / "new")
        )
        self.succeed("split", "--ranks=2", self.model, self.model)

    def test_a_dry_run_shows_what_inspect_will(self):
        options = ("split", "--ranks=6", "--pipeline=2", self.model, self.ranks)
        shown = self.succeed(*options, "--dry-run")
        self.assertFalse(self.ranks.exists())
        self.assertRegex(
            shown, r"layers.2.attn.qkv_proj.weight +F32 +\[16,4\] +dim 0: 6 6 8, in 3 segments; in file 3-5\n"
        )
        self.assertRegex(shown, r"whole on every rank.*\n +144 B  model.layers.\*.mlp.gate.weight \(3 tensors\)\n")
        self.succeed(*options)
        self.assertTrue(shown.startswith(self.succeed("inspect", self.ranks)))
        for rank, file in enumerate(sorted(self.ranks.glob("rank-*"))):
            self.assertIn(f"file {rank}, {file.name}: {len(unpacked(file)[1])} bytes", shown)


class Shards(WithExperts):
    def shards(self, *more):
        self.succeed("split", "--ranks=4", "--format=dcp", *more, self.model, self.ranks)
        return sorted(self.ranks.glob("shard-*"))

    def test_each_element_is_stored_once(self):
        for more in ([], ["--tensor=4"], ["--pipeline=2", "--expert=2"]):
            stored = sum(len(unpacked(file)[1]) for file in self.shards(*more))
            self.assertEqual(stored, sum(len(data) for _, _, data in self.tensors.values()))
            self.succeed("merge", self.ranks, self.merged)
            self.assertEqual(read(self.merged / "model.safetensors"), self.tensors)
            for folder in (self.ranks, self.merged):
                shutil.rmtree(folder)

    def test_a_prefix(self):
        self.shards()
        self.succeed("merge", "--prefix=model.layers.1.attn.", self.ranks, self.merged)
        self.assertEqual(set(read(self.merged / "model.safetensors")), {"o_proj.weight", "qkv_proj.weight"})
        self.refuse("no tensor whose name begins", "merge", "--prefix=optimizer.", self.ranks, self.root / "new")

    def test_lost_and_foreign_shards(self):
        files = self.shards()
        self.refuse("one shard", "split", "--ranks=2", files[0], self.merged)
        for lost, cause in ((1, "Is a file missing?"), (3, "Is the last shard missing?")):
            files[lost].rename(self.root / "away")
            self.refuse_merge(cause)
            (self.root / "away").rename(files[lost])
        header, data = unpacked(files[1])
        (self.ranks / "shard-00009.safetensors").write_bytes(packed(json.dumps(header).encode(), bytes(len(data))))
        self.refuse_merge("disagree")
        header["__metadata__"]["DCP_SHARDING_INFO"] = header["__metadata__"]["DCP_SHARDING_INFO"].replace(
            "[2,0]", "[1,0]"
        )
        (self.ranks / "shard-00009.safetensors").write_bytes(packed(json.dumps(header).encode(), data))
        self.refuse_merge("overlap in part")

    def test_pickles_are_left_to_python(self):
        self.ranks.mkdir()
        (self.ranks / ".metadata").touch()
        self.refuse_merge("pickled")


unittest.main()
