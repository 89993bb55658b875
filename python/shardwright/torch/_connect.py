"""How the ranks of a PyTorch job form a group: they meet in its store, and use gloo between hosts."""

import hashlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._errors import TimeoutError, UsageError
from .._group import Group, milliseconds

# The library keeps the deadlines. An idle link must not pass one of gloo's, which would close it.
FOR_EVER = timedelta(days=10_000)


def relay_messages(
    relay: _native.Relay, next_message: Callable[[], memoryview | None], start: Callable[..., Any], peer: int
) -> None:
    try:
        while (message := next_message()) is not None:
            start([torch.frombuffer(message, dtype=torch.uint8)], peer, 0).wait(FOR_EVER)
    except RuntimeError:
        relay.lose_peer()


def start_thread(group: Group, target: Callable[..., None], *arguments: object) -> None:
    """It is a daemon, since the group is closed only after Python has joined all other threads."""
    thread = threading.Thread(target=target, args=arguments, name="shardwright", daemon=True)
    thread.start()
    group._threads[:] = [*filter(threading.Thread.is_alive, group._threads), thread]


def connect(store: Any, rank: int, members: Sequence[int], timeout: timedelta) -> Group:
    """Collective over the `members`, which are ranks of the world."""
    size, seconds = len(members), timeout.total_seconds()
    # A store outlives its groups, and keeps their keys.
    roll = hashlib.sha256(repr((list(members), os.environ.get("TORCHELASTIC_RESTART_COUNT"))).encode()).hexdigest()[:16]
    store = dist.PrefixStore(f"shardwright/{roll}/{store.add(f'shardwright/{roll}/joined/{rank}', 1)}", store)

    def all_gather(topic: str, own: bytes) -> list[bytes]:
        store.set(f"{topic}/{rank}", own)
        keys = [f"{topic}/{peer}" for peer in range(size)]
        start = time.monotonic()
        while not store.check(keys):  # the store's own wait does not end at Ctrl-C
            waited = time.monotonic() - start
            if waited > seconds:
                late = ", ".join(str(members[peer]) for peer, key in enumerate(keys) if not store.check([key]))
                raise TimeoutError(
                    f"rank {members[rank]} waits for rank {late} to form a group, in vain for {seconds:g} s."
                )
            time.sleep(min(waited / 8, 0.1))
        return [store.get(key) for key in keys]

    if len(set(all_gather("host", b"%d" % _native.host()))) == 1:
        native = _native.group_by_gather(
            lambda own: b"".join(all_gather("memory", own)), rank, size, milliseconds(seconds)
        )
        group = Group(native, seconds)
    else:
        gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
        group = Group(_native.group_by_relays(rank, size, milliseconds(seconds)), seconds)
        for peer in set(range(size)) - {rank}:
            relay = group._native.relay(peer)
            start_thread(group, relay_messages, relay, relay.next_to_send, gloo.send, peer)
            start_thread(group, relay_messages, relay, relay.next_to_receive, gloo.recv, peer)
    group._native.open()
    return group


groups_by_world: weakref.WeakKeyDictionary[object, dict[object, Group]] = weakref.WeakKeyDictionary()


def group_of(members: Sequence[int], owner: Any = None) -> Group:
    """A group of these ranks of the world, whatever its back end. Only they take part in making it.

    Each process group that is given as the `owner` has its own.
    """
    world = dist.distributed_c10d._get_default_group()
    owner = owner or world
    known, key = groups_by_world.setdefault(world, {}), (tuple(members), owner.group_name)
    if key not in known:
        timeout = getattr(owner, "_timeout", None) or owner._get_backend(owner._device_types[0]).options._timeout
        store = dist.PrefixStore(f"members of {owner.group_name}", dist.distributed_c10d._get_default_store())
        known[key] = connect(store, members.index(dist.get_rank()), members, timeout)
    return known[key]


def members_of(group: Any) -> list[int]:
    """The world's ranks in a process group, which is the world if it is None."""
    if dist.get_rank(group) < 0:
        raise UsageError(f"rank {dist.get_rank()} is not in the group that it has given.")
    return list(dist.get_process_group_ranks(group or dist.group.WORLD))
