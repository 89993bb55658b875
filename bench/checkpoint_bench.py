"""Times shardwright-checkpoint beside a copy and beside a script. Start it through tools/python checkpoint-bench."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

HIDDEN, WIDTH, HEADS, KEY_WIDTH = 2048, 8192, 16, 512
LAYER = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEY_WIDTH, HIDDEN),
    "self_attn.v_proj": (KEY_WIDTH, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (WIDTH, HIDDEN),
    "mlp.up_proj": (WIDTH, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDTH),
    "input_layernorm": (HIDDEN,),
}


def make_model(folder: Path, gib: float, is_sparse: bool = False) -> None:
    """Llama's layers in bfloat16, up to that size."""
    header: dict[str, object] = {}
    end, noise = 0, os.urandom(1 << 20)
    while end < gib * 2**30:
        layer = len(header) // len(LAYER)
        for name, shape in LAYER.items():
            start, end = end, end + 2 * torch.Size(shape).numel()
            header[f"model.layers.{layer}.{name}.weight"] = {
                "dtype": "BF16",
                "shape": shape,
                "data_offsets": [start, end],
            }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"num_attention_heads": HEADS, "intermediate_size": WIDTH}))
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _ in range(0, 0 if is_sparse else end, len(noise)):
            file.write(noise)
        file.truncate(8 + len(text) + end)


def tool(*words: object) -> None:
    subprocess.run(["shardwright-checkpoint", *map(str, words)], check=True, capture_output=True)


def copy(source: Path, out: Path) -> None:
    subprocess.run(["cp", "-r", "--reflink=never", source, out], check=True)
    subprocess.run(["sync", *out.iterdir()], check=True)


def script(source: Path, out: Path, ranks: int) -> None:
    """What people write today. It is not charged for starting Python, and keeps no checksums."""
    files = [safe_open(path, "pt") for path in sorted(source.glob("*.safetensors"))]
    dims = {name: None if "norm" in name else int("o_proj" in name or "down_proj" in name) for name in files[0].keys()}  # noqa: SIM118
    wholes = {}
    for name, dim in dims.items():
        parts = [file.get_tensor(name) for file in (files[:1] if dim is None else files)]
        wholes[name] = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    out.mkdir()
    for rank in range(ranks):
        own = {
            name: whole if dims[name] is None else whole.tensor_split(ranks, dims[name])[rank].contiguous()
            for name, whole in wholes.items()
        }
        save_file(own, out / f"{rank}.safetensors")
    subprocess.run(["sync", *out.iterdir()], check=True)


def medians(contenders: list[Callable[[], None]], out: Path, turns: int) -> list[float]:
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(turns):
        for contender, own in zip(contenders, times, strict=True):
            os.sync()
            start = time.perf_counter()
            contender()
            own.append(time.perf_counter() - start)
            shutil.rmtree(out)
    return [statistics.median(own) for own in times]


def peak_mib(*words: object) -> float:
    """From /proc, since a child's own figure also counts its parent's memory, and so would Python's start."""
    with subprocess.Popen(
        ["shardwright-checkpoint", *map(str, words)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        peak = 0
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            lines = [line for line in status.splitlines() if "VmHWM" in line]
            peak = int(lines[0].split()[1]) if lines else peak
            time.sleep(0.01)
    if process.returncode != 0:
        raise SystemExit(f"bench: the tool failed on {words}")
    return peak / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2, help="the model's size; the folder needs 25 times as much room")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk that is to be measured")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        model, four, out, large = (Path(name) / each for each in ("model", "four", "out", "large"))
        make_model(model, options.gib)
        tool("split", "--ranks=4", model, four)
        print(f"{'seconds':24}{'ours':>8}{'copy':>8}{'script':>8}{'ours / copy':>14}{'script / ours':>16}")
        for words, source, ranks in (
            (["split", "--ranks=4"], model, 4),
            (["merge"], four, 1),
            (["reshard", "--ranks=3"], four, 3),
        ):
            contenders = [
                partial(tool, *words, source, out),
                partial(copy, source, out),
                partial(script, source, out, ranks),
            ]
            ours, copied, scripted = medians(list(contenders), out, options.turns)
            ratios = f"{ours / copied:14.2f}{scripted / ours:16.2f}"
            print(f"{' '.join(words):24}{ours:8.2f}{copied:8.2f}{scripted:8.2f}{ratios}", flush=True)
        few, many = medians(
            [partial(tool, "split", f"--ranks={ranks}", model, out) for ranks in (16, 256)], out, options.turns
        )
        print(f"split to 16 ranks {few:.2f} s, and to 256 {many:.2f} s: {many / few:.2f} times as long")
        make_model(large, 10 * options.gib, is_sparse=True)
        peaks = [peak_mib("split", "--ranks=4", large, out), peak_mib("merge", out, Path(name) / "merged")]
        print(f"at ten times the size, with --memory 64: split takes {peaks[0]:.0f} MiB, and merge {peaks[1]:.0f} MiB")


if __name__ == "__main__":
    main()
