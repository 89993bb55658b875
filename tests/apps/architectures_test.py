"""The checkpoint tool cuts each architecture as Transformers' plan says: architectures_test.py TOOL."""

import fnmatch
import re
import subprocess
import sys
import tempfile
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

TOOL = sys.argv.pop(1)

try:
    import torch
    from safetensors.torch import load_file, save_file
    from tiny_models import ARCHITECTURES, tiny_config, tiny_model
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config, logging
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
except ModuleNotFoundError as error:
    print(f"skipped: this needs {error.name}, which tools/bench installs")
    sys.exit(77)

torch.set_num_threads(1)
logging.disable_progress_bar()
logging.set_verbosity_error()

RANKS = 2

# Plans leave out much that engines cut. These may be cut too, along that dimension of a weight.
BEYOND_PLANS = {
    r"(q|k|v|q_b|kv_b|gate|up|g|r)_proj|linear_gate|fc1|w1|w3|gate_up_proj|input_linear|sinks|softmax_offset": -2,
    r"sqk|s_gate|suv_gate|suv_up|logit_scale|embed_tokens|embeddings|lm_head": -2,
    r"(o|out|down)_proj|fc2|w2|output_linear": -1,
    r"conv1d": 0,
}
STACKED_AS_IN_OUT = ("aria_text", "gpt_oss", "llama4", "llama4_text")


def numbered(model):
    """Gives every element a value of its own, so that it can be found under any name and in any layout."""
    tensors, first = {}, 1
    for name, tensor in model.named_parameters():
        if tensor.dtype == torch.float32:
            tensors[name] = tensor.data = torch.arange(first, first + tensor.numel()).view(tensor.shape).float()
            first += tensor.numel()
    assert first < 2**24
    for buffer in model.buffers():
        buffer.data = torch.zeros_like(buffer)
    return tensors, first


def style_of(plan, name):
    for path in (name, name.rpartition(".")[0]):
        for pattern, style in plan.items():
            if re.fullmatch(re.escape(pattern).replace(r"\*", r"\d+"), path):
                return style
    return None


def dim_of(style, name, tensor):
    """Where that style cuts; None for nowhere."""
    if "colwise" not in style and "rowwise" not in style:
        return None
    of_outputs = ("colwise" in style) != style.startswith("embedding")
    if tensor.dim() == 1:
        return 0 if of_outputs or not name.endswith("bias") else None
    return -2 if of_outputs else -1


def share(shape, dim, rank, segments):
    mask = torch.zeros(shape, dtype=torch.bool)
    for segment in mask.chunk(segments, dim):
        segment.tensor_split(RANKS, dim)[rank][...] = True
    return mask


def is_half_along(masks, dim):
    lines = [mask.movedim(dim, 0).flatten(1) if mask.dim() > 1 else mask[:, None] for mask in masks]
    halves = all((line == line[:, :1]).all() and 2 * line.sum() == line.numel() for line in lines)
    return halves and bool((masks[0] ^ masks[1]).all())


class Architectures(unittest.TestCase):
    def check(self, architecture, folder):
        """Returns the refusal, if there is one."""
        model = tiny_model(architecture)
        tensors, count = numbered(model)
        model.save_pretrained(folder / "model")
        command = [TOOL, "split", f"--ranks={RANKS}", folder / "model", folder / "ranks"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            return done.stderr
        held = torch.zeros(RANKS, count, dtype=torch.bool)
        files = [load_file(path) for path in sorted(folder.glob("ranks/rank-*"))]
        for rank, file in enumerate(files):
            for part in file.values():
                held[rank, part.flatten().long()] = True
        for name, tensor in tensors.items():
            self.check_tensor(architecture, name, tensor, list(held[:, tensor.long()]), style_of(model.tp_plan, name))
        self.check_listed(load_file(folder / "model/model.safetensors"), files[0], done.stdout)
        return None

    def check_tensor(self, architecture, name, tensor, masks, style):
        dim = dim_of(style or "", name, tensor)
        if dim is not None and "gather_output" in style:  # it cuts fused layers anywhere, and we between their parts
            self.assertTrue(is_half_along(masks, dim), f"{name} is not cut as {style}")
        elif dim is not None:
            expected = [share(tensor.shape, dim, rank, 2 if "packed" in style else 1) for rank in range(RANKS)]
            self.assertTrue(all(map(torch.equal, masks, expected)), f"{name} is not cut as {style}")
        elif not all(mask.all() for mask in masks):
            layer = re.sub(r"(\.weight|[._]bias)$", "", name).rpartition(".")[2]
            dim = next((dim for pattern, dim in BEYOND_PLANS.items() if re.fullmatch(pattern, layer)), None)
            self.assertTrue(style in (None, "moe_tp_experts", "local_params") and dim is not None, f"{name} is cut")
            if name.endswith("bias") or tensor.dim() == 1:
                self.assertEqual(dim, -2, f"{name} is cut, but is added to a sum")
                dim = -1
            elif architecture in STACKED_AS_IN_OUT and tensor.dim() == 3:
                dim = -3 - dim
            self.assertTrue(is_half_along(masks, dim), f"{name} is cut wrongly")

    def check_listed(self, wholes, parts, said):
        listed, total = re.findall(r"B  (\S+)", said), sum(whole.nbytes for whole in wholes.values())
        for name, whole in wholes.items():
            if whole.dim() > 1 and whole.nbytes > total / 1000 and parts[name].shape == whole.shape:
                self.assertTrue(any(fnmatch.fnmatch(name, each) for each in listed), f"{name} is silently whole")

    def test_each_is_cut_as_its_plan_says_or_refused(self):
        refusals = {}
        for architecture in ARCHITECTURES:
            with self.subTest(architecture), tempfile.TemporaryDirectory() as folder:
                if refusal := self.check(architecture, Path(folder)):
                    refusals[architecture] = refusal
        print(
            f"{len(ARCHITECTURES) - len(refusals)} of {len(ARCHITECTURES)} architectures are cut",
            *refusals.items(),
            sep="\n",
        )
        self.assertGreater(len(ARCHITECTURES), 100)
        self.assertLessEqual(len(refusals), 0.05 * len(ARCHITECTURES))


def loaded(folder):
    """On a CPU, Transformers undoes any quantization as it loads."""
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.float()


def in_fp8_blocks(tensors):
    config = FineGrainedFP8Config(weight_block_size=(4, 8))
    layers = {name: tensor for name, tensor in tensors.items() if re.search(r"(_proj|\.w\d)\.weight", name)}
    return tensors | Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(layers), config.to_dict()


def in_mxfp4(tensors):
    """Any bits are values."""
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return tensors, {"quant_method": "mxfp4", "dequantize": True}


class ForwardPass(unittest.TestCase):
    """Each rank is a thread with a narrower model. The ranks sum the outputs of each attention and each MLP."""

    def narrowed(self, architecture, ranks, rank, folder, parts, changes):
        whole = tiny_config(architecture, **changes)
        divided = ("num_attention_heads", "num_key_value_heads", "intermediate_size", "moe_intermediate_size")
        sizes = {key: max(getattr(whole, key) // ranks, 1) for key in divided if hasattr(whole, key)}
        fixed = {} if hasattr(whole, "kv_lora_rank") else {"head_dim": whole.hidden_size // whole.num_attention_heads}
        tiny_config(architecture, **changes | sizes | fixed).save_pretrained(own := folder / str(rank))
        # A bias that is added to a sum counts once.
        summed = {
            name: part * (rank == 0) for name, part in parts[rank].items() if re.search("(o|down)_proj.bias", name)
        }
        joined = {
            name: torch.cat([part[name] for part in parts]) for name in ("model.embed_tokens.weight", "lm_head.weight")
        }
        save_file(parts[rank] | summed | joined, own / "model.safetensors")
        return loaded(own)

    def check(self, architecture, ranks, quantized=None, **changes):
        folder, model = (
            Path(self.enterContext(tempfile.TemporaryDirectory())),
            tiny_model(architecture, **changes).eval(),
        )
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder / "model")
        if quantized is not None:
            path = folder / "model/model.safetensors"
            tensors, changes["quantization_config"] = quantized(load_file(path))
            save_file(tensors, path)
            tiny_config(architecture, **changes).save_pretrained(folder / "model")
            model = loaded(folder / "model")
        subprocess.run(
            [TOOL, "split", f"--ranks={ranks}", folder / "model", folder / "ranks"], capture_output=True, check=True
        )
        parts = [load_file(path) for path in sorted(folder.glob("ranks/rank-*"))]
        models = [self.narrowed(architecture, ranks, rank, folder, parts, changes) for rank in range(ranks)]
        terms, barrier, ids = (
            [None] * ranks,
            threading.Barrier(ranks, timeout=60),
            torch.tensor([[3, 14, 15, 9, 26, 5]]),
        )

        def logits(rank):
            def all_reduce(_module, _inputs, output):
                terms[rank] = output[0] if isinstance(output, tuple) else output
                barrier.wait()
                total = sum(terms)
                barrier.wait()
                return (total, *output[1:]) if isinstance(output, tuple) else total

            for layer in models[rank].model.layers:
                for block in (layer.self_attn, layer.mlp):
                    block.register_forward_hook(all_reduce)
            return models[rank](ids).logits

        with ThreadPoolExecutor(ranks) as pool:
            for result in pool.map(logits, range(ranks)):
                torch.testing.assert_close(result, model(ids).logits, rtol=1e-4, atol=1e-4)

    def test_dense_attention(self):
        self.check("llama", 2, num_key_value_heads=8)

    def test_grouped_attention(self):
        self.check("qwen2", 8)  # more ranks than key heads
        self.check("phi3", 4)  # fused

    def test_latent_attention(self):
        self.check("deepseek_v3", 2)

    def test_experts(self):
        self.check("mixtral", 2)

    def test_fp8_blocks(self):
        self.check("llama", 2, in_fp8_blocks)
        self.check("mixtral", 2, in_fp8_blocks)

    def test_mxfp4(self):
        self.check("gpt_oss", 2, in_mxfp4, intermediate_size=128)


unittest.main()
