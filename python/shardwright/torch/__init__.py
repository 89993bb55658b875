"""Shardwright for PyTorch's CPU tensors. Importing it registers the back end "shardwright" with torch.distributed."""

import torch.distributed

from ._moe import Router, Routing
from ._overrides import override
from ._process_group import ProcessGroup
from ._redistribute import redistribute
from ._sync import Fused, Sync
from ._token_drop import gather_kept_tokens, sample_kept_tokens, scatter_kept_tokens
from ._work import NAME

__all__ = [
    "Fused",
    "Router",
    "Routing",
    "Sync",
    "gather_kept_tokens",
    "redistribute",
    "sample_kept_tokens",
    "scatter_kept_tokens",
]

torch.distributed.Backend.register_backend(NAME, ProcessGroup, extended_api=True, devices=["cpu"])
override()
