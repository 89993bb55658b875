"""Ranks of a PyTorch job that die, leave or are interrupted, on one host and as if each had its own."""

import contextlib
import os
import signal
import threading
import time
import unittest
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from ranks import forked

import shardwright
from shardwright.torch._connect import relay_messages


def signal_soon(number):
    threading.Timer(0.2, os.kill, (os.getpid(), number)).start()


class OnOneHost(unittest.TestCase):
    def assert_raised(self, result, kind, words):
        self.assertIsInstance(result, kind)
        self.assertRegex(str(result), words)

    def test_a_killed_rank_is_named_and_ddp_raises(self):
        def body(rank):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
            dist.barrier()
            if rank == 1:
                signal_soon(signal.SIGKILL)
                time.sleep(60)
            model(torch.ones(4)).sum().backward()

        first, _, last = forked(3, body)
        for result in (first, last):
            self.assert_raised(result, RuntimeError, "rank 1, whose process has ended")

    def test_a_receive_from_any_rank_ends_when_all_have_left(self):
        results = forked(3, lambda rank: dist.recv(torch.empty(1)) if rank == 0 else "left")
        self.assert_raised(results[0], shardwright.PeerError, "recv from any rank .* has left")

    def test_a_rank_that_leaves_does_not_disturb_a_pair(self):
        def body(rank):
            tensor = torch.full((3,), rank)
            if rank == 1:
                time.sleep(0.3)
                dist.send(tensor, 0)
            return rank == 0 and (dist.recv(tensor, 1), tensor.tolist())

        self.assertEqual(forked(3, body)[0], (1, [1, 1, 1]))

    def test_ctrl_c(self):
        def body(rank):
            if rank == 0:
                signal_soon(signal.SIGINT)
            dist.recv(torch.empty(1), 1 - rank)

        first, second = forked(2, body)
        self.assertIsInstance(first, KeyboardInterrupt)
        self.assert_raised(second, shardwright.PeerError, "rank 0 was interrupted")

    def test_a_signal_handler_may_destroy_the_group(self):
        def body(rank):
            group = dist.new_group()
            if rank == 0:
                signal.signal(signal.SIGTERM, lambda *_: dist.destroy_process_group(group))
                signal_soon(signal.SIGTERM)
                dist.barrier(group)
            dist.recv(torch.empty(1), 0, group)

        for result in forked(2, body):
            self.assert_raised(result, shardwright.PeerError, "rank 0 closed its group during a call")

    def test_later_calls_repeat_the_first_cause(self):
        def body(rank):
            with contextlib.suppress(shardwright.MismatchError):
                dist.all_reduce_coalesced([torch.empty(1 + rank), torch.empty(1)])
            dist.barrier()

        for result in forked(2, body):
            self.assert_raised(result, shardwright.MismatchError, "ranks disagree")

    def test_timeouts(self):
        def body(rank):
            short = dist.new_group(timeout=timedelta(seconds=1))
            try:
                return rank == 0 and dist.barrier(short)
            finally:
                dist.barrier()

        self.assert_raised(
            forked(2, body)[0], TimeoutError, "rank 1, which has not come in 1000 ms.* the timeout of the group"
        )

    def test_a_timeout_that_is_set_later(self):
        def body(rank):
            dist.group.WORLD.set_timeout(timedelta(seconds=60 if rank else 0.1))
            dist.recv(torch.empty(1), 1 - rank)

        for result in forked(2, body):
            self.assert_raised(result, TimeoutError, "rank 0 waits for rank 1.* 100 ms")

    def test_a_rank_that_never_joins_is_named(self):
        results = forked(2, lambda rank: rank == 0 and dist.new_group(timeout=timedelta(seconds=0.2)))
        self.assert_raised(results[0], shardwright.TimeoutError, "rank 0 waits for rank 1 to form a group")


class OnAHostEach(OnOneHost):
    def setUp(self):
        self.enterContext(mock.patch("shardwright._native.host", os.getpid))

    def test_a_group_forms_although_a_faster_rank_has_failed_in_it(self):
        def body(rank):
            def slowly(relay, next_message, start, peer):
                delay = 0.1 if (rank, peer, start.__name__) == (2, 1, "send") else 0
                relay_messages(relay, next_message, lambda *message: time.sleep(delay) or start(*message), peer)

            with mock.patch("shardwright.torch._connect.relay_messages", slowly):
                group = dist.new_group()
            with self.assertRaisesRegex(shardwright.MismatchError, "rank 0 expects at most 16 bytes"):
                if rank == 2:
                    dist.send(torch.empty(5), 0, group)
                dist.recv(torch.empty(4), 0 if rank else 2, group)
            return "formed"

        self.assertEqual(forked(3, body), ["formed"] * 3)
