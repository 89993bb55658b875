"""Moves sharded arrays between the ranks of a device mesh. For PyTorch, import shardwright.torch."""

from pathlib import Path

from ._errors import BackendError, Error, LimitError, MismatchError, PeerError, ShapeError, TimeoutError, UsageError
from ._group import Group, connect
from ._launch import launch
from ._layout import Layout
from ._reshard import Move, Reshard, explain, redistribute

__all__ = [
    "BackendError",
    "Error",
    "Group",
    "Layout",
    "LimitError",
    "MismatchError",
    "Move",
    "PeerError",
    "Reshard",
    "ShapeError",
    "TimeoutError",
    "UsageError",
    "connect",
    "explain",
    "get_include",
    "launch",
    "redistribute",
]


def get_include() -> str:
    """The folder to give a C++ compiler, so that it finds <shardwright/shardwright.hpp>."""
    return str(Path(__file__).parent / "include")
