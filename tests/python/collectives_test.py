"""Each call of torch.distributed gives what gloo gives. Run it under torchrun."""

import gc
import threading
import time
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import RANK, SIZE, InWorld, assert_same, numbers
from torch.distributed import ReduceOp

import shardwright

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
COUNTS = (0, 1, 1000, 700_001)  # the last takes several slots of every ring
NEXT, PREVIOUS, LAST = (RANK + 1) % SIZE, (RANK - 1) % SIZE, SIZE - 1


def all_of(*shape, dtype=torch.float32):
    return [numbers(*shape, dtype=dtype, seed=rank) for rank in range(SIZE)]


class BesideGloo(InWorld):
    """Ours is a new group in a world of gloo's."""

    backend = "gloo"

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.ours = dist.new_group(backend="shardwright")

    def same(self, call):
        assert_same(call(self.ours), call(None))

    def test_it_is_ours(self):
        self.assertEqual((dist.get_backend(self.ours), self.ours.name()), ("shardwright",) * 2)

    def test_all_reduce(self):
        plain = (ReduceOp.SUM, ReduceOp.MAX, ReduceOp.MIN, ReduceOp.PRODUCT)
        cases = [(dtype, op, 1000) for dtype in (*FLOATS, *INTEGERS, torch.bool) for op in plain]
        cases += [(dtype, op, 1000) for dtype in INTEGERS for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)]
        cases += [(dtype, ReduceOp.SUM, count) for dtype in (torch.bfloat16, torch.complex64) for count in COUNTS]
        cases += [(dtype, ReduceOp.AVG, 1000) for dtype in FLOATS]
        for dtype, op, count in cases:

            def call(group, dtype=dtype, op=op, count=count):
                tensor = numbers(count, dtype=dtype)
                dist.all_reduce(tensor, op, group)
                return tensor != 0 if dtype == torch.bool else tensor

            with self.subTest(dtype=dtype, op=op, count=count):
                self.same(call)

    def test_sparse_all_reduce(self):
        def call(group):
            tensor = (numbers(5, 3) * (torch.arange(5) < RANK)[:, None]).to_sparse(1)
            dist.all_reduce(tensor, group=group)
            return tensor.to_dense()

        self.same(call)

    def test_rooted(self):
        for count in COUNTS:

            def call(group, count=count):
                reduced, spread, part = numbers(count), numbers(count), torch.empty(count)
                gathered = [torch.empty(count) for _ in range(SIZE)] if RANK == LAST else None
                dist.reduce(reduced, LAST, group=group)
                dist.broadcast(spread, 1, group)
                dist.gather(numbers(count), gathered, LAST, group)
                dist.scatter(part, all_of(count) if RANK == 1 else None, 1, group)
                return spread, part, [reduced, *gathered] if RANK == LAST else []

            with self.subTest(count=count):
                self.same(call)

    def test_gathers_and_scatters(self):
        for count in COUNTS[1:]:

            def call(group, count=count):
                whole, part, summed = torch.empty(SIZE * count), torch.empty(count), torch.empty(count)
                parts = [torch.empty(count) for _ in range(SIZE)]
                dist.all_gather_into_tensor(whole, numbers(count), group)
                dist.all_gather(parts, numbers(count), group)
                dist.reduce_scatter_tensor(part, numbers(SIZE * count), group=group)
                dist.reduce_scatter(summed, list(numbers(SIZE, count)), ReduceOp.MAX, group)
                return whole, parts, part, summed

            with self.subTest(count=count):
                self.same(call)

    def test_all_to_all(self):
        for rows in (1, 3, 40_000):

            def call(group, rows=rows):
                sent = [rows * ((RANK + 2 * peer) % 3) for peer in range(SIZE)]
                received = [rows * ((peer + 2 * RANK) % 3) for peer in range(SIZE)]
                even, uneven = torch.empty(SIZE * rows, 5), torch.empty(sum(received), 5)
                dist.all_to_all_single(even, numbers(SIZE * rows, 5), group=group)
                dist.all_to_all_single(uneven, numbers(sum(sent), 5), received, sent, group)
                return even, uneven

            with self.subTest(rows=rows):
                self.same(call)

    def test_coalesced_and_functional(self):
        def call(group):
            group = group or dist.group.WORLD
            tensors = [numbers(3), numbers(2, 5)]
            lists = [[torch.empty(3), torch.empty(2, 5)] for _ in range(SIZE)]
            dist.all_gather_coalesced(lists, tensors, group)
            dist.all_reduce_coalesced(tensors, group=group)
            results = [
                functional.all_reduce(numbers(7), "sum", group),
                functional.all_gather_tensor(numbers(2, 3), 1, group),
                functional.reduce_scatter_tensor(numbers(SIZE, 3), "sum", 0, group),
                functional.all_to_all_single(numbers(SIZE, 3), None, None, group),
                functional.broadcast(numbers(4), 1, group),
            ]
            return lists, tensors, [result + 0 for result in results]

        self.same(call)

    def test_functional_calls_with_outputs(self):
        def call(group):
            name, ops = (group or dist.group.WORLD).group_name, torch.ops._c10d_functional
            whole, part = torch.empty(SIZE * 3, 2), torch.empty(1, 3)
            ops.all_gather_into_tensor_out(numbers(3, 2), SIZE, name, out=whole)
            ops.reduce_scatter_tensor_out(numbers(SIZE, 3), "sum", SIZE, name, out=part)
            return ops.wait_tensor(whole), ops.wait_tensor(part)

        self.same(call)

    def test_monitored_barrier(self):
        for backend, words in (("gloo", "(?i)ranks? 1.* failed"), ("shardwright", "have not come are: 1(, 3)?\\.$")):
            group = dist.new_group(backend=backend)
            dist.monitored_barrier(group)
            if RANK % 2 == 0:
                with self.assertRaisesRegex(RuntimeError, words if RANK == 0 else ""):
                    dist.monitored_barrier(group, timedelta(seconds=1), wait_all_ranks=True)
            dist.barrier()

    def test_objects(self):
        gathered, spread = [None] * SIZE, [{"rank": RANK}]
        dist.all_gather_object(gathered, "x" * RANK, self.ours)
        dist.broadcast_object_list(spread, LAST, self.ours)
        self.assertEqual((gathered, spread), (["x" * rank for rank in range(SIZE)], [{"rank": LAST}]))


class Collectives(InWorld):
    def test_any_strides(self):
        tensor, parts = numbers(6, 8), torch.zeros(3, SIZE)
        expected = tensor.clone()
        expected[:, ::2] = sum(all_of(6, 8))[:, ::2]
        dist.all_reduce(tensor.requires_grad_()[:, ::2].t())
        dist.all_gather(list(parts.t()), numbers(1).expand(3))
        assert_same([tensor, parts], [expected, torch.cat(all_of(1)).expand(3, SIZE)])

    def test_in_place(self):
        whole = numbers(SIZE, 50_000)
        dist.reduce_scatter_tensor(whole[RANK], whole.view(-1))
        dist.all_gather_into_tensor(whole.view(-1), whole[RANK])
        assert_same(whole, sum(all_of(SIZE, 50_000)))

    def test_lists_of_uneven_tensors(self):
        parts, summed = [torch.empty(rank) for rank in range(SIZE)], torch.empty(RANK)
        received = [torch.empty(rank + RANK) for rank in range(SIZE)]
        dist.all_gather(parts, numbers(RANK))
        dist.reduce_scatter(summed, [numbers(rank) for rank in range(SIZE)])
        dist.all_to_all(received, [numbers(rank + RANK) for rank in range(SIZE)])
        assert_same(parts, [numbers(rank, seed=rank) for rank in range(SIZE)])
        assert_same(summed, sum(all_of(RANK)))
        assert_same(received, [numbers(rank + RANK, seed=rank) for rank in range(SIZE)])

    def test_gathering_into_one_tensor(self):
        whole = torch.empty(SIZE, 3) if RANK == 0 else torch.empty(0)
        dist.group.WORLD.gather_single(whole, numbers(3)).wait()
        assert_same(list(whole), all_of(3) if RANK == 0 else [])

    def test_premultiplied_sum(self):
        part = torch.empty(4)
        dist.reduce_scatter_tensor(part, numbers(SIZE * 4), dist._make_nccl_premul_sum(0.5))
        assert_same(part, sum(all_of(SIZE, 4))[RANK] / 2)

    def test_types_that_only_move(self):
        tensor = numbers(9).to(torch.float8_e4m3fnuz)
        dist.broadcast(tensor, LAST)
        assert_same(tensor.float(), numbers(9, seed=LAST))

    def test_a_result_that_is_still_on_its_way(self):
        pending = functional.all_reduce(numbers(5), "sum", dist.group.WORLD)
        dist.all_reduce(pending)
        assert_same(pending + 0, SIZE * sum(all_of(5)))

    def test_more_work_at_once_than_there_are_kept_plans(self):
        tensors = [numbers(10 + number % 3) for number in range(100)]
        for work in reversed([dist.all_reduce(tensor, async_op=True) for tensor in tensors]):
            work.wait()
        assert_same(tensors, [sum(all_of(len(tensor))) for tensor in tensors])

    def test_work_goes_on_by_itself(self):
        """The ranks wait in another group, and in different orders."""
        other, tensor = dist.new_group(), numbers(2_000_000)
        work = dist.all_reduce(tensor, async_op=True)
        if RANK == 0:
            work.wait()
        dist.barrier(other)
        work.wait()
        assert_same(tensor, sum(all_of(2_000_000)))

    def test_dropped_work_ends_and_lets_go(self):
        tensor, dropped = numbers(4, 2), numbers(1000)
        seen = weakref.ref(dropped)
        dist.all_reduce(tensor[:, 0], async_op=True)
        dist.all_reduce(dropped, async_op=True)
        del dropped
        dist.barrier()
        gc.collect()
        assert_same(tensor[:, 0], sum(all_of(4, 2))[:, 0])
        self.assertIsNone(seen())

    def test_futures(self):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

        time.sleep(0.05 * RANK)
        future = dist.all_reduce(numbers(5), async_op=True).get_future().then(again)
        assert_same(future.wait(), [SIZE * sum(all_of(5))])

    def test_a_future_holds_up_no_later_one(self):
        time.sleep(0.05 * RANK)
        message = dist.irecv(torch.empty(1), PREVIOUS).get_future()
        first, second = (dist.all_reduce(numbers(5), async_op=True).get_future() for _ in range(2))
        assert_same(first.then(lambda _: second.wait()).wait(), [sum(all_of(5))])
        dist.send(numbers(1), NEXT)
        assert_same(message.wait(), [numbers(1, seed=PREVIOUS)])

    def test_the_profiler_sees_calls_and_waits(self):
        with torch.autograd.profiler.profile() as profile:
            dist.all_reduce(numbers(3))
            work = dist.isend(numbers(3), NEXT)
            dist.recv(torch.empty(3), PREVIOUS)
            work.wait()
        seen = [event.name for event in profile.function_events if event.name.startswith("shardwright:")]
        self.assertEqual(seen, [f"shardwright:{name}" for name in ("all_reduce", "send", "recv", "wait", "wait")])

    def test_under_autocast(self):
        summed = torch.empty(3, dtype=torch.float16)
        with torch.autocast("cpu", torch.bfloat16):
            dist.reduce_scatter(summed, list(numbers(SIZE, 3).half()))
        assert_same(summed, sum(all_of(SIZE, 3))[RANK].half())

    def test_a_wait_with_a_timeout_can_be_repeated(self):
        other, tensor = dist.new_group(), numbers(3)
        if RANK == 0:
            work = dist.all_reduce(tensor, async_op=True)
            self.assertFalse(work.is_completed())
            self.assertRaises(shardwright.TimeoutError, work.wait, timedelta(milliseconds=30))
        dist.barrier(other)
        (work if RANK == 0 else dist.all_reduce(tensor, async_op=True)).wait()
        assert_same(tensor, sum(all_of(3)))

    def test_subgroups(self):
        for ranks in ([0], [0, LAST], list(range(1, SIZE))):
            group, tensor = dist.new_group(ranks), numbers(5)
            if RANK in ranks:
                dist.all_reduce(tensor, group=group)
                assert_same(tensor, sum(numbers(5, seed=rank) for rank in ranks))
                dist.destroy_process_group(group)

    def test_refusals_leave_the_group_usable(self):
        refusals = {
            "serves CPU tensors, and was given one on meta": lambda: dist.all_reduce(torch.empty(2, device="meta")),
            r"shape \(1,\), but must have": lambda: dist.all_gather_into_tensor(torch.empty(1), torch.empty(1)),
            "float32 cannot be reduced by BAND": lambda: dist.all_reduce(torch.empty(2), ReduceOp.BAND),
            "float8_e4m3 cannot be reduced by Sum": lambda: dist.all_reduce(numbers(2).to(torch.float8_e4m3fn)),
            "ranks cannot share equally": lambda: dist.all_to_all_single(torch.empty(1), torch.empty(1)),
            "expanded tensor cannot": lambda: dist.all_reduce(torch.ones(1).expand(2), async_op=True),
            "the tag is -1": lambda: dist.isend(torch.empty(1), NEXT, tag=-1),
            "must be another rank": lambda: dist.isend(torch.empty(1), RANK),
        }
        for words, call in refusals.items():
            with self.subTest(words), self.assertRaisesRegex(ValueError, words):
                call()
        tensor = numbers(3)
        dist.all_reduce(tensor)
        assert_same(tensor, sum(all_of(3)))

    def test_failures_name_their_cause_on_every_rank(self):
        with self.assertRaisesRegex(shardwright.MismatchError, r"shape \(3\).*shape \(4\)|shape \(4\).*shape \(3\)"):
            dist.all_reduce(torch.empty(3 if RANK == LAST else 4), group=dist.new_group())
        group = dist.new_group()
        if RANK == 0:
            options = dist.AllreduceOptions()
            options.timeout = timedelta(milliseconds=100)
            future = group.allreduce([torch.empty(1)], options).get_future()
            self.assertRaisesRegex(RuntimeError, "rank 0 waits for rank 1", future.wait)
        dist.barrier()
        # A rank on another host may get rank 0's call before the news of its end.
        self.assertRaisesRegex(shardwright.Error, "rank 0 (waits for rank 1|calls all_reduce)", dist.barrier, group)


class Messages(InWorld):
    def test_a_ring(self):
        for count in COUNTS:
            tensor = torch.empty(2, count).t()
            batch = [dist.P2POp(dist.isend, numbers(count, 2), NEXT), dist.P2POp(dist.irecv, tensor, PREVIOUS)]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            assert_same(tensor, numbers(count, 2, seed=PREVIOUS))

    def test_tags_match_in_any_order(self):
        tags = (0, 2**31 - 1, 7, 7)
        works = [dist.isend(numbers(300_000, seed=number), NEXT, tag=tag) for number, tag in enumerate(tags)]
        for number in (2, 1, 3, 0):
            tensor = torch.empty(300_000)
            self.assertEqual(dist.recv(tensor, PREVIOUS, tag=tags[number]), PREVIOUS)
            assert_same(tensor, numbers(300_000, seed=number))
        for work in works:
            work.wait()

    def test_from_any_rank(self):
        if RANK > 0:
            return dist.send(numbers(100_000), 0, tag=3)
        tensors = [torch.empty(100_000) for _ in range(1, SIZE)]
        by_sender = {dist.recv(tensor, tag=3): tensor for tensor in tensors}
        assert_same(by_sender, {rank: numbers(100_000, seed=rank) for rank in range(1, SIZE)})

    def test_a_dropped_send_arrives_while_its_rank_is_elsewhere(self):
        other, tensor = dist.new_group(), torch.empty(3_000_000)
        if RANK == 0:
            dist.isend(numbers(3_000_000), LAST)
        if RANK == LAST:
            dist.recv(tensor, 0)
            assert_same(tensor, numbers(3_000_000, seed=0))
        dist.barrier(other)

    def test_one_thread_receives_while_another_sends(self):
        tensor = torch.empty(5)
        thread = threading.Thread(target=dist.recv, args=(tensor, PREVIOUS))
        thread.start()
        time.sleep(0.05)
        dist.send(numbers(5), NEXT)
        thread.join()
        assert_same(tensor, numbers(5, seed=PREVIOUS))

    def test_a_message_that_is_too_long(self):
        group = dist.new_group()
        if RANK == 0:
            dist.send(torch.empty(5), LAST, group)
        if RANK == LAST:
            with self.assertRaisesRegex(shardwright.MismatchError, "at most 16 bytes from rank 0, and is sent 20"):
                dist.recv(torch.empty(4), 0, group)

    def test_what_a_rank_has_sent_outlives_its_group(self):
        group, tensor = dist.new_group([0, LAST]), torch.empty(2_000_000)
        if RANK == 0:
            dist.isend(numbers(2_000_000), LAST, group)
            dist.destroy_process_group(group)
        if RANK == LAST:
            time.sleep(0.1)
            dist.recv(tensor, 0, group)
            assert_same(tensor, numbers(2_000_000, seed=0))
            self.assertRaisesRegex(shardwright.PeerError, "rank 0, which has left", dist.recv, tensor, 0, group)
