"""What the checkpoint tool's rules cut, and what they refuse: checkpoint_rules_test.py TOOL."""

import json
import re
import unittest

from checkpoint_case import Case, share, spread
from model_files import write


def attention(prefix="attn.", heads=4, keys=4, size=2, hidden=5):
    shapes = {"q_proj": heads, "k_proj": keys, "v_proj": keys}
    return {f"{prefix}{name}.weight": (count * size, hidden) for name, count in shapes.items()} | {
        f"{prefix}o_proj.weight": (hidden, heads * size)
    }


def attention_cuts(heads, prefix="attn.", size=2):
    return {f"{prefix}{name}_proj.weight": (int(name == "o"), spread(heads, size)) for name in "qkvo"}


class Cuts(Case):
    def check(self, ranks, cuts_of, *more):
        for rank, part in enumerate(self.round_trip(ranks, *more)):
            with self.subTest(ranks=ranks, rank=rank):
                self.check_parts(part, cuts_of(rank))


class Blocks(Cuts):
    def test_sinks_follow_their_heads(self):
        self.use_model(attention() | {"attn.sinks": (4,), "attn.q_norm.weight": (2,)}, num_attention_heads=4)
        self.check(2, lambda rank: attention_cuts(share(4, 2, rank)) | {"attn.sinks": (0, share(4, 2, rank))})

    def test_latent_attention(self):
        shapes = {"q_a_proj": (5, 7), "q_a_layernorm": (5,), "q_b_proj": (12, 5), "kv_a_proj_with_mqa": (4, 7)}
        shapes |= {"kv_b_proj": (16, 3), "o_proj": (7, 8)}
        self.use_model(
            {f"a.{name}.weight": shape for name, shape in shapes.items()}, num_attention_heads=4, v_head_dim=2
        )
        sizes = {"q_b_proj": (0, 3), "kv_b_proj": (0, 4), "o_proj": (1, 2)}
        self.check(
            3,
            lambda rank: {
                f"a.{name}.weight": (dim, spread(share(4, 3, rank), size)) for name, (dim, size) in sizes.items()
            },
        )

    def test_a_tower_has_its_own_heads(self):
        shapes = attention(heads=8, keys=8) | attention("vision_tower.attn.", size=4)
        self.use_model(shapes, text_config={"num_attention_heads": 8}, vision_config={"num_attention_heads": 4})
        self.check(
            3,
            lambda rank: attention_cuts(share(8, 3, rank)) | attention_cuts(share(4, 3, rank), "vision_tower.attn.", 4),
        )
        self.use_model(shapes, num_attention_heads=8)
        self.check(3, lambda rank: attention_cuts(share(8, 3, rank)))
        self.assertIn(
            "vision_tower.attn.q_proj.weight", self.succeed("split", "--ranks=3", self.model, self.root / "new")
        )

    def test_heads_that_differ_by_layer(self):
        shapes = attention("layers.0.", size=3) | attention("layers.1.", 6, 6)
        for config in (
            {"num_attention_heads_per_layer": [4, 6]},
            {"n_head": 4, "per_layer_config": {"01": {"n_head": 6}}},
        ):
            self.use_model(shapes, **config)
            self.check(
                3,
                lambda rank: (
                    attention_cuts(share(4, 3, rank), "layers.0.", 3) | attention_cuts(share(6, 3, rank), "layers.1.")
                ),
            )

    def test_stacked_experts_by_width_or_by_expert(self):
        shapes = {"gate_up_proj": (4, 10, 3), "down_proj": (4, 3, 5)}
        self.use_model({f"experts.{name}": shape for name, shape in shapes.items()})
        self.check(
            2,
            lambda rank: {
                "experts.gate_up_proj": (1, spread(share(5, 2, rank), 1, (0, 5))),
                "experts.down_proj": (2, share(5, 2, rank)),
            },
        )
        self.check(3, lambda rank: dict.fromkeys(self.tensors, (0, share(4, 3, rank))), "--expert=3")


class Quantized(Cuts):
    def test_fp8_blocks(self):
        for blocks, width in ((4, 512), (3, 384), (3, 300)):
            shapes = {"up_proj.weight": (width, 2), "up_proj.weight_scale_inv": (blocks, 1), "up_proj.input_scale": ()}
            shapes |= {"down_proj.weight": (2, width), "down_proj.weight_scale_inv": (1, blocks)}
            for config in ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, {}):
                self.use_model(shapes, ["F8_E4M3"], **config)

                def cuts(rank, blocks=blocks, width=width):
                    own = share(blocks, 2, rank)
                    rows = [row for row in spread(own, 128) if row < width]
                    by_ending = {"weight": rows, "weight_scale_inv": own}
                    return {
                        f"{layer}.{ending}": (dim, kept)
                        for dim, layer in enumerate(("up_proj", "down_proj"))
                        for ending, kept in by_ending.items()
                    }

                self.check(2, cuts)

    def test_heads_that_share_a_block_stay_together(self):
        scales = {
            f"attn.{name}_proj.weight_scale_inv": shape
            for name, shape in zip("qkvo", [(6, 2), (3, 2), (3, 2), (2, 6)], strict=True)
        }
        config = {"quant_method": "fp8", "weight_block_size": [4, 4]}
        self.use_model(attention(heads=12, keys=6) | scales, num_attention_heads=12, quantization_config=config)
        for ranks in (2, 12):
            for rank, part in enumerate(self.round_trip(ranks)):
                own = len(share(3, ranks, rank))
                shapes = [
                    part[f"attn.{name}"][1] for name in ("q_proj.weight", "k_proj.weight", "k_proj.weight_scale_inv")
                ]
                self.assertEqual(shapes, [[8 * own, 5], [4 * own, 5], [own, 2]])

    def use_packed(self, method, **more):
        """A width of 128 in groups of 32, with 8 values in an int32."""
        shapes = {}
        for layer, (inputs, outputs) in {"up_proj": (32, 128), "down_proj": (128, 32)}.items():
            own = {"qzeros": (inputs // 32, outputs // 8), "scales": (inputs // 32, outputs), "bias": (outputs,)}
            own |= (
                {"qweight": (inputs // 8, outputs), "g_idx": (inputs,)}
                if method == "gptq"
                else {"qweight": (inputs, outputs // 8)}
            )
            shapes |= {f"mlp.{layer}.{ending}": shape for ending, shape in own.items()}
        self.use_model(
            shapes,
            intermediate_size=128,
            quantization_config={"quant_method": method, "bits": 4, "group_size": 32} | more,
        )

    def test_gptq_and_awq(self):
        for method in ("gptq", "awq"):
            self.use_packed(method)
            of_outputs, of_inputs = (32, 4) if method == "gptq" else (4, 32)
            sizes = {
                "up_proj.qweight": (1, of_outputs),
                "up_proj.qzeros": (1, 4),
                "up_proj.scales": (1, 32),
                "up_proj.bias": (0, 32),
            }
            sizes |= {
                "down_proj.qweight": (0, of_inputs),
                "down_proj.qzeros": (0, 1),
                "down_proj.scales": (0, 1),
                "down_proj.g_idx": (0, 32),
            }
            self.check(
                3,
                lambda rank, sizes=sizes: {
                    f"mlp.{name}": (dim, spread(share(4, 3, rank), size)) for name, (dim, size) in sizes.items()
                },
            )

    def test_reordered_groups_keep_all_their_scales(self):
        self.use_packed("gptq", desc_act=True)
        part = self.round_trip(2)[1]
        self.assertEqual(
            [part[f"mlp.down_proj.{name}"][1] for name in ("qweight", "scales", "g_idx")], [[8, 32], [4, 32], [64]]
        )

    def test_mxfp4(self):
        shapes = {
            "gate_up_proj_blocks": (4, 192, 1, 16),
            "gate_up_proj_scales": (4, 192, 1),
            "gate_up_proj_bias": (4, 192),
        }
        shapes |= {"down_proj_blocks": (4, 32, 3, 16), "down_proj_scales": (4, 32, 3), "down_proj_bias": (4, 32)}
        self.use_model(
            {f"experts.{name}": shape for name, shape in shapes.items()},
            ["U8"],
            quantization_config={"quant_method": "mxfp4"},
        )

        def by_width(rank):
            cuts = {
                f"experts.gate_up_proj_{ending}": (1, spread(share(3, 2, rank), 64))
                for ending in ("blocks", "scales", "bias")
            }
            return cuts | {f"experts.down_proj_{ending}": (2, share(3, 2, rank)) for ending in ("blocks", "scales")}

        self.check(2, by_width)
        self.check(2, lambda rank: dict.fromkeys(self.tensors, (0, share(4, 2, rank))), "--expert=2")

    def test_what_cannot_be_cut_is_named(self):
        self.use_model({"up_proj.weight": (2048, 1), "up_proj.weight.absmax": (64,)}, ["U8"])
        self.refuse_split('quantized by "bitsandbytes"')
        self.use_packed("awq", version="GEMV")
        self.refuse_split('quantized by "awq gemv"')
        self.use_packed("gptq", group_size=64)
        self.refuse_split("does not fit the 128 inputs of its layer in blocks of 64")
        (self.model / "config.json").unlink()
        self.refuse_split("the config names no quantization")

    def test_scales_keep_their_type(self):
        self.use_model(
            {"up_proj.weight_scale": (2, 1), "up_proj.weight": (2, 3), "norm.weight": (3,)}, ["F32", "F8_E4M3", "F32"]
        )
        self.succeed("split", "--ranks=2", "--dtype=float16", self.model, self.ranks)
        self.assertEqual(
            re.findall(r"^\S+ +(\w+) +\[", self.succeed("inspect", self.ranks), re.MULTILINE), ["F16", "F8_E4M3", "F32"]
        )


class Refusals(Cuts):
    def rules(self, text):
        (self.root / "rules.json").write_text(text)
        return "--rules", self.root / "rules.json"

    def advice(self):
        done = self.run_tool("split", "--ranks=2", self.model, self.ranks)
        self.assertEqual(done.returncode, 1)
        return done.stderr, re.search(r'\{".*\}', done.stderr)[0]

    def test_an_unknown_tensor_comes_with_its_rule(self):
        self.use_model(attention() | {"attn.temperature.weight": (4,)}, n_head=4)
        said, rule = self.advice()
        self.assertIn('"attn.temperature.weight" has no rule', said)
        self.check(2, lambda rank: attention_cuts(share(4, 2, rank)), *self.rules(rule))
        following = self.rules(rule.replace('"whole": true', re.search("write (.*) in place", said)[1]))
        self.check(
            2,
            lambda rank: attention_cuts(share(4, 2, rank)) | {"attn.temperature.weight": (0, share(4, 2, rank))},
            *following,
        )

    def test_sizes_that_the_config_does_not_explain(self):
        self.use_model(attention(), n_head=4, head_dim=3, own=2)
        said, rule = self.advice()
        self.assertIn("would have a size of 2", said)
        self.check(2, lambda rank: attention_cuts(share(4, 2, rank)), *self.rules(rule.replace("KEY", "own")))
        self.use_model({"up_proj.weight": (6, 2), "down_proj.weight": (2, 6)}, intermediate_size=4)
        self.refuse_split("its width of 6 is no multiple")
        self.use_model({"up_proj.weight": (6, 2), "down_proj.weight": (2, 4)})
        self.refuse_split('"up_proj.weight": it has 6 indices')

    def test_bad_rules(self):
        faults = {
            'entry 1 of "rules": it has "dimension", which is none of match': {
                "rules": [{"match": "a", "dimension": 0}]
            },
            'its "dim" is not a whole number': {"rules": [{"match": "a", "dim": "0", "by": "heads"}]},
            'cuts by "head", which is not a unit': {"rules": [{"match": "a", "dim": 0, "by": "head"}]},
            'need an o or an i at its "dim"': {"rules": [{"match": "a", "dim": 2, "by": "heads"}]},
            'it has "rule", which is none of rules': {"rule": []},
        }
        for cause, rules in faults.items():
            self.refuse_split(cause, *self.rules(json.dumps(rules)))

    def test_the_built_in_rules_are_a_rules_file(self):
        self.assertEqual(self.round_trip(2, *self.rules(self.succeed("rules"))), self.round_trip(2))

    def test_elements_smaller_than_a_byte(self):
        write(self.model / "model.safetensors", {"up_proj.weight": ("F4", [2, 2], bytes(2))})
        self.refuse_split("smaller than a byte")


unittest.main()
