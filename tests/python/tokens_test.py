"""Expert routing and token dropping, forward and backward, against plain PyTorch. Run it under torchrun."""

import unittest

import torch
from ranks import RANK, SIZE, InWorld, assert_same, numbers

import shardwright
from shardwright.torch import Router, gather_kept_tokens, sample_kept_tokens, scatter_kept_tokens

EXPERTS, TOP_K, HIDDEN = 5, 2, 6


def batch_of(rank, step, dtype):
    """Rank 1 has no tokens."""
    count, generator = 0 if rank == 1 else 7 + rank, torch.Generator().manual_seed(10 * step + rank)
    ids = torch.randint(-1, EXPERTS, (count, TOP_K), generator=generator)
    weights = torch.randint(1, 3, (count, TOP_K), generator=generator).to(dtype)
    return numbers(count, HIDDEN, dtype=dtype, seed=rank + step).requires_grad_(), ids, weights.requires_grad_()


class Experts(InWorld):
    def test_two_passes_and_then_their_gradients(self):
        for dtype in (torch.float32, torch.float64, torch.float16):
            router = Router(EXPERTS, TOP_K, 7 + SIZE, HIDDEN, dtype=dtype)
            ours, theirs = (torch.arange(-2, EXPERTS - 2).to(dtype).requires_grad_() for _ in range(2))
            results, expected, inputs, twins = [], [], [], []
            for step in range(2):
                tokens, ids, weights = batch_of(RANK, step, dtype)
                rows, routing = router.dispatch(tokens, ids.int())
                parts = zip(router.local_experts, rows.split(routing.counts), strict=True)
                worked = torch.cat([ours[expert] * part for expert, part in parts])
                results.append(router.combine(worked, weights, routing))
                inputs += [tokens, weights]
                for rank in range(SIZE):
                    tokens, ids, weights = batch_of(rank, step, dtype)
                    expected.append(tokens * (theirs[ids] * weights * (ids >= 0)).sum(1, keepdim=True))
                    twins += [tokens, weights] if rank == RANK else []
            assert_same(results, expected[RANK::SIZE])
            for outputs in (results, expected):
                sum(output.sum() for output in outputs).backward()
            assert_same([each.grad for each in inputs], [each.grad for each in twins])
            assert_same(ours.grad[router.local_experts], theirs.grad[router.local_experts])

    def test_capacity_and_holders(self):
        router = Router(1, 1, 2, 1, keep="heaviest", capacity=2, holders=[[SIZE - 1]])
        tokens, weights = torch.tensor([[10.0], [20.0]]) + RANK, torch.tensor([[1.0], [2.0 + RANK]])
        rows, routing = router.dispatch(tokens, torch.zeros(2, 1, dtype=torch.int64), weights)
        self.assertEqual(rows.flatten().tolist(), [18 + SIZE, 19 + SIZE] if RANK == SIZE - 1 else [])
        kept = torch.tensor([[0], [RANK >= SIZE - 2]])
        assert_same(router.combine(rows, weights, routing), tokens * weights * kept)

    def test_ranks_must_agree_on_the_type(self):
        router = Router(EXPERTS, 1, 1, HIDDEN, group=torch.distributed.new_group())
        tokens = numbers(1, HIDDEN, dtype=torch.bfloat16 if RANK else torch.float16)
        self.assertRaisesRegex(shardwright.MismatchError, "bfloat16", router.dispatch, tokens, torch.tensor([[0]]))

    def test_a_bad_id_is_raised_on_every_rank(self):
        router, tokens = Router(EXPERTS, 1, 1, HIDDEN), numbers(1, HIDDEN)
        with self.assertRaisesRegex(shardwright.UsageError, "99"):
            router.dispatch(tokens, torch.tensor([[99 if RANK == 1 else 0]]))
        self.assertRaisesRegex(shardwright.UsageError, "must be integers", router.dispatch, tokens, torch.zeros(1, 1))
        rows, routing = router.dispatch(tokens, torch.tensor([[3]]))
        assert_same(router.combine(rows, torch.ones(1, 1), routing), tokens)


class Dropping(unittest.TestCase):
    def test_a_draw_does_not_depend_on_the_split_of_the_batch(self):
        indices = sample_kept_tokens(4, 50, 20, seed=1, step=2)
        self.assertTrue((indices.diff() > 0).all() and indices.min() >= 0 and indices.max() < 50)
        assert_same(sample_kept_tokens(2, 50, 20, seed=1, step=2, first_row=2), indices[2:])
        self.assertFalse(indices.equal(sample_kept_tokens(4, 50, 20, seed=1, step=2, layer=1)))

    def test_a_layer_on_the_kept_tokens(self):
        indices = sample_kept_tokens(3, 9, 4, seed=0)
        spread = indices[..., None].expand(3, 4, 5)
        for dtype in (torch.float32, torch.bfloat16):
            ours, theirs = (numbers(9, 3, 5, dtype=dtype).transpose(0, 1).requires_grad_() for _ in range(2))
            result = scatter_kept_tokens(ours, gather_kept_tokens(ours, indices).square(), indices)
            expected = theirs.scatter(1, spread, theirs.gather(1, spread).square())
            for output in (result, expected):
                output.backward(numbers(3, 9, 5, dtype=dtype, seed=1))
            assert_same([result, ours.grad], [expected, theirs.grad])

    def test_refusals(self):
        tokens = torch.zeros(1, 3, 2)
        self.assertRaisesRegex(shardwright.UsageError, "3", gather_kept_tokens, tokens, torch.tensor([[3]]))
        self.assertRaisesRegex(shardwright.ShapeError, "cannot keep 4", sample_kept_tokens, 1, 3, 4, seed=0)
        with self.assertRaisesRegex(shardwright.UsageError, "of torch.float64"):
            scatter_kept_tokens(tokens, torch.zeros(1, 1, 2).double(), torch.tensor([[0]]))
