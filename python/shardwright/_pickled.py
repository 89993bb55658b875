"""Turns the default form of torch.distributed.checkpoint into its safetensors form, and runs none of its code."""

import io
import json
import math
import os
import pickle
import shutil
import sys
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

SAFETENSORS_TYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
} | {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)}
RECORDS = (
    "Metadata",
    "MetadataIndex",
    "StorageMeta",
    "TensorStorageMetadata",
    "BytesStorageMetadata",
    "ChunkStorageMetadata",
    "_MEM_FORMAT_ENCODING",
)
ALLOWED = {
    *(("torch.distributed.checkpoint.metadata", name) for name in RECORDS),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    ("torch", "Size"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}
MOST_SIDE_FILE_BYTES = 100_000_000
PIECE_BYTES = 1 << 20  # the least that --memory can be


class TensorProperties:
    """PyTorch's class refuses the fields that its later releases add. Only the first is needed."""

    def __setstate__(self, fields: tuple[Any, ...]) -> None:
        self.dtype = fields[0]


class MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.distributed.checkpoint.metadata", "TensorProperties"):
            return TensorProperties
        if (module, name) in ALLOWED or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"its .metadata would run {module}.{name}, which no checkpoint needs")


class Part(io.RawIOBase):
    """Some bytes of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._length)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        count: int = self._file.readinto(memoryview(buffer)[: max(self._length - self._at, 0)])  # type: ignore[attr-defined]
        self._at += count
        return count


def load(chunk: Part, device: str) -> Any:
    chunk.seek(0)
    return torch.load(chunk, map_location=device, weights_only=True)


def copy_values(chunk: Part, like: torch.Tensor, into: BinaryIO) -> None:
    """A chunk is a zip file. Its values pass in pieces, unless they are stored in another order."""
    with zipfile.ZipFile(chunk) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        for member in members.values():
            if member.CRC == 0:  # PyTorch can be told to compute none
                del member.CRC
        values = members["data/0"]
        is_plain = like.is_contiguous() and not like.is_conj() and not like.is_neg() and values.file_size == like.nbytes
        if not is_plain or ("byteorder" in members and archive.read(members["byteorder"]) != b"little"):
            tensor = load(chunk, "cpu").detach().resolve_conj().resolve_neg()
            into.write(tensor.contiguous().view(-1).view(torch.uint8).numpy())
            return
        with archive.open(values) as file:
            shutil.copyfileobj(file, into, PIECE_BYTES)


def copy_chunk(folder: Path, place: Any, shape: Any, dtype: torch.dtype, into: BinaryIO) -> None:
    path = folder / place.relative_path
    if path.resolve().parent != folder.resolve():
        raise ValueError(f"its file {place.relative_path!r} leads out of the folder")
    if getattr(place, "transform_descriptors", None):
        raise ValueError(f"it is stored with {list(place.transform_descriptors)}, which cannot be undone here")
    if place.offset + place.length > path.stat().st_size:
        raise ValueError(f"its file {place.relative_path!r} is cut off")
    with path.open("rb") as file:
        chunk = Part(file, place.offset, place.length)
        like = load(chunk, "meta")
        if (like.shape, like.dtype) != (shape, dtype):
            raise ValueError(f"its file {place.relative_path!r} has another tensor than .metadata says")
        try:
            copy_values(chunk, like, into)
        except zipfile.BadZipFile as error:
            raise ValueError(f"its file {place.relative_path!r} is damaged: {error}") from None


def write_shard(path: Path, folder: Path, chunks: dict[str, tuple[Any, Any, torch.dtype]], with_values: bool) -> None:
    """`chunks` has each tensor's box, its place in a file, and its type."""
    boxes = {name: {"saved_offsets": list(box.offsets)} for name, (box, _, _) in chunks.items()}
    header: dict[str, object] = {"__metadata__": {"DCP_SHARDING_INFO": json.dumps(boxes)}}
    end = 0
    for name, (box, _, dtype) in chunks.items():
        if (kind := SAFETENSORS_TYPES.get(str(dtype).removeprefix("torch."))) is None:
            raise ValueError(f"tensor {name!r} is of {dtype}, which safetensors lacks")
        start, end = end, end + math.prod(box.sizes) * dtype.itemsize
        header[name] = {"dtype": kind, "shape": list(box.sizes), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for box, place, dtype in chunks.values() if with_values else ():
            copy_chunk(folder, place, box.sizes, dtype, file)
        file.truncate(8 + len(text) + end)


def write_shards(folder: Path, into: Path, *, with_values: bool) -> None:
    with (folder / ".metadata").open("rb") as file:
        metadata = MetadataUnpickler(file).load()
    places = {(index.fqn, index.offset): place for index, place in metadata.storage_data.items()}
    shards: dict[int, dict[str, tuple[Any, Any, torch.dtype]]] = defaultdict(dict)
    others = []
    for name, entry in metadata.state_dict_metadata.items():
        if not isinstance(entry, TensorStorageMetadata):
            others.append(name)
            continue
        if sum(math.prod(box.sizes) for box in entry.chunks) != math.prod(entry.size):
            raise ValueError(f"its chunks do not add up to tensor {name!r}")
        for number, box in enumerate(entry.chunks):
            if math.prod(box.sizes) > 0 or math.prod(entry.size) == 0:
                shards[number][name] = (box, places[name, box.offsets], entry.properties.dtype)
    if others:
        names = ", ".join(map(ascii, others[:10])) + (", and more" if len(others) > 10 else "")
        print(f"Left out, since they are no tensors: {names}", file=sys.stderr)
    for number, chunks in shards.items():
        write_shard(into / f"shard-{number + 1:05}.safetensors", folder, chunks, with_values)
    for path in folder.iterdir():  # the tool chooses among them
        if (
            path.is_file()
            and not path.is_symlink()
            and path.suffix != ".distcp"
            and path.stat().st_size <= MOST_SIDE_FILE_BYTES
        ):
            shutil.copy(path, into)
