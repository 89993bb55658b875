"""Writes and reads small safetensors models with no packages, for the checkpoint tool's tests."""

import json
import math
import random
import struct

BITS = {"F4": 4, "F6_E2M3": 6, "BOOL": 8, "U8": 8, "F8_E4M3": 8, "F16": 16, "BF16": 16, "F32": 32, "I64": 64, "C64": 64}


def gpt2_shapes(width=24, vocabulary=31):
    layers = {
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
        "ln_1": (width,),
    }
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (9, width), "h.0.attn.bias": (1, 1, 3, 3)}
    for layer, shape in layers.items():
        shapes |= {f"h.0.{layer}.weight": shape, f"h.0.{layer}.bias": shape[-1:]}
    return shapes


def random_tensors(shapes, dtypes=("F32", "U8", "BF16", "I64"), seed=0):
    """By name: the dtype, the shape and the bytes. The dtypes take turns."""
    source = random.Random(seed)
    tensors = {}
    for number, (name, shape) in enumerate(shapes.items()):
        dtype = dtypes[number % len(dtypes)]
        tensors[name] = (dtype, list(shape), source.randbytes(math.prod(shape) * BITS[dtype] // 8))
    return tensors


def packed(header, data):
    return struct.pack("<Q", len(header)) + header + data


def write(path, tensors):
    """As no library would: the header is indented, oddly padded, and in another order than the bytes."""
    header, end = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"shape": shape, "data_offsets": [end, end + len(data)], "dtype": dtype}
        end += len(data)
    header = {**dict(reversed(header.items())), "__metadata__": {"note": 'é "ü"\n', "format": "pt"}}
    text = json.dumps(header, indent=1, ensure_ascii=False).encode() + b"   "
    path.write_bytes(packed(text, b"".join(data for _, _, data in tensors.values())))


def unpacked(path):
    content = path.read_bytes()
    start = 8 + struct.unpack("<Q", content[:8])[0]
    return json.loads(content[8:start]), content[start:]


def read(path):
    header, data = unpacked(path)
    del header["__metadata__"]
    return {name: (e["dtype"], e["shape"], data[slice(*e["data_offsets"])]) for name, e in header.items()}


def taken(tensor, dim, indices):
    """The tensor with only these indices along a dimension."""
    dtype, shape, data = tensor
    step = math.prod(shape[dim + 1 :]) * BITS[dtype] // 8
    starts = [(row * shape[dim] + i) * step for row in range(math.prod(shape[:dim])) for i in indices]
    return dtype, [*shape[:dim], len(indices), *shape[dim + 1 :]], b"".join(data[at : at + step] for at in starts)
