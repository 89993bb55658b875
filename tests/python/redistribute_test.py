"""shardwright.torch's redistribute and Sync, against whole tensors. Run it under torchrun."""

import itertools

import torch
import torch.distributed as dist
from ranks import RANK, SIZE, InWorld, assert_same, numbers
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry

import shardwright
from shardwright.torch import Fused, Sync, redistribute

HALF = SIZE // 2


def cut(whole, mesh, placements):
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def assert_is_cut_of(tensor, whole):
    if tensor.device_mesh.get_coordinate() is None:
        assert tensor.to_local().numel() == 0
    else:
        assert_same(tensor.to_local(), cut(whole, tensor.device_mesh, tensor.placements).to_local())
    assert (tensor.shape, tensor.stride()) == (whole.shape, whole.stride())


class Meshes(InWorld):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.grid = init_device_mesh("cpu", (HALF, 2))
        cls.first, cls.second = DeviceMesh("cpu", list(range(HALF))), DeviceMesh("cpu", list(range(HALF, SIZE)))
        cls.line = DeviceMesh("cpu", list(range(SIZE)))


class Redistribute(Meshes):
    def test_on_one_mesh(self):
        whole = numbers(7, 5, seed=0)
        layouts = list(itertools.product((Replicate(), Shard(0), Shard(1)), repeat=2))
        for source, target in itertools.product(layouts, repeat=2):
            assert_is_cut_of(redistribute(cut(whole, self.grid, source), placements=target), whole)

    def test_between_meshes_and_back(self):
        whole, weights = numbers(7, 5, seed=0), numbers(7, 5, seed=1)
        layouts = [(self.grid, [Shard(1), Shard(0)]), (self.first, [Shard(0)]), (self.second, [Shard(-1)])]
        for source, target in itertools.product([*layouts, (self.line, [Replicate()])], repeat=2):
            tensor = cut(whole, *source).detach().requires_grad_()
            moved = redistribute(tensor, *target)
            assert_is_cut_of(moved.detach(), whole)
            (moved.to_local() * cut(weights, *target).to_local()).sum().backward()
            assert_is_cut_of(tensor.grad, weights)

    def test_terms_and_their_gradient(self):
        own = numbers(6, 4).requires_grad_()
        moved = redistribute(DTensor.from_local(own, self.line, [Partial()]), self.second, [Shard(1)])
        assert_is_cut_of(moved.detach(), sum(numbers(6, 4, seed=rank) for rank in range(SIZE)))
        (3 * moved.to_local()).sum().backward()
        assert_same(own.grad, torch.full((6, 4), 3.0))

    def test_a_transposed_tensor_a_scalar_and_a_norm(self):
        whole = numbers(7, 5, seed=0).to(torch.bfloat16)
        tensor = cut(whole, self.line, [Shard(0)])
        assert_is_cut_of(redistribute(tensor.t(), self.second, [Shard(0)]), whole.t().contiguous())
        assert_is_cut_of(redistribute(tensor.sum(), self.second, [Replicate()]), whole.sum())
        norm = redistribute(torch.linalg.vector_norm(tensor.float()), placements=[Replicate()])
        torch.testing.assert_close(norm.to_local(), whole.float().norm())

    def test_axes_that_cut_in_another_order(self):
        whole = torch.arange(2.0 * SIZE)
        meta, (row, column) = cut(whole, self.grid, [Shard(0)] * 2)._spec.tensor_meta, self.grid.get_coordinate()
        spec = DTensorSpec(self.grid, (Shard(0), Shard(0)), meta, (ShardOrderEntry(0, (1, 0)),))
        tensor = DTensor(whole.chunk(2)[column].chunk(HALF)[row], spec, requires_grad=False)
        assert_is_cut_of(redistribute(tensor, self.line, [Replicate()]), whole)

    def test_in_a_compiled_function(self):
        doubled = torch.compile(lambda tensor: redistribute(2 * tensor, placements=[Replicate()]), backend="eager")
        assert_is_cut_of(doubled(cut(numbers(8, seed=0), self.line, [Shard(0)])), 2 * numbers(8, seed=0))

    def test_refusals(self):
        tensor = cut(numbers(4, seed=0), self.line, [Shard(0)])
        self.assertRaisesRegex(shardwright.UsageError, "was given a Tensor", redistribute, numbers(4), None, [Shard(0)])
        self.assertRaisesRegex(ValueError, "Shard<1> names a dimension", redistribute, tensor, None, [Shard(1)])
        self.assertRaisesRegex(
            ValueError, "one placement for each mesh axis", redistribute, tensor, None, [Shard(0)] * 2
        )
        with self.assertRaisesRegex(shardwright.UsageError, "no memory of its own"):
            dist.all_reduce(tensor, group=dist.new_group(backend="shardwright"))


class RedistributeInGloosWorld(Redistribute):
    backend = "gloo"


class Syncs(Meshes):
    def test_from_a_trainer_to_an_engine(self):
        wholes = {name: numbers(rows, 6, seed=rows) for name, rows in {"q": 8, "k": 4, "embed": 5, "spare": 1}.items()}
        trainer = {name: cut(whole.clone(), self.first, [Shard(0)]) for name, whole in wholes.items()}
        trainer |= {"steps": torch.tensor(7), "note": "no tensor"}
        shapes = {"qk": (12, 6), "qk by heads": (12, 6), "embed": (5, 6)}
        engine = {name: cut(torch.zeros(shape).bfloat16(), self.second, [Shard(0)]) for name, shape in shapes.items()}
        engine |= {"head": engine["embed"].detach(), "steps": torch.tensor(0)}
        fuse = {"qk": Fused(["q", "k"]), "qk by heads": Fused(["q", "k"], cut_each=True)}
        sync = Sync(trainer, None) if RANK < HALF else Sync(None, engine, fuse=fuse)
        for _ in range(2):
            sync()
            if RANK >= HALF:
                q, k, embed = (wholes[name].bfloat16() for name in ("q", "k", "embed"))
                assert_is_cut_of(engine["qk"], torch.cat([q, k]))
                assert_is_cut_of(engine["head"], embed)
                by_heads = torch.cat([q.chunk(HALF)[RANK - HALF], k.chunk(HALF)[RANK - HALF]])
                assert_same([engine["qk by heads"].to_local(), engine["steps"]], [by_heads, torch.tensor(7)])
            for name in wholes:
                wholes[name] += 1
                trainer[name] = cut(wholes[name].clone(), self.first, [Shard(0)])

    def test_to_engines_that_each_have_a_mesh(self):
        whole = numbers(7, 5, seed=0)
        model = {"weight": torch.nn.Parameter(cut(whole, self.grid, [Shard(0), Shard(1)]))}
        engine = {"weight": cut(torch.zeros(7, 5), self.first if RANK < HALF else self.second, [Shard(1)])}
        Sync(model, engine)()
        assert_is_cut_of(engine["weight"], whole)

    def test_ranks_may_tie_different_weights_and_dicts_may_nest(self):
        source = {"model": {"embed": torch.ones(3), "head": torch.ones(3)}, 0: torch.tensor(5.0)}
        shared = torch.zeros(3)
        tied = {"head": shared, "embed": shared}
        model = (tied, dict(reversed(tied.items())), {"head": shared}, {"embed": shared, "head": torch.zeros(3)})[RANK]
        target = {"model": model, "0": torch.tensor(0.0)}
        sync = Sync(source if RANK == 0 else None, target)
        for _ in range(2):
            sync()
            assert_same([*model.values(), target["0"]], [*[torch.ones(3)] * len(model), source[0]])
            model["head"] = torch.zeros(3)

    def test_each_process_group_fails_alone(self):
        state = {"weight": torch.zeros(4)}
        failing = Sync(state, {"weight": torch.zeros(4)}, group=(group := dist.new_group()))
        with self.assertRaises(shardwright.MismatchError):
            failing() if RANK == 0 else Sync(state, state, group=group)
        target = {"weight": torch.ones(4)}
        Sync(state, target, group=dist.new_group())()
        assert_same(target, state)

    def test_every_rank_hears_what_is_wrong(self):
        source = {"weight": cut(torch.zeros(4), self.line, [Shard(0)])}
        faults = {
            'no rank has the source "bias"': (source, {"bias": torch.zeros(4)}),
            r"has shape \(5,\), which cannot be made of \(4,\)": (source, {"weight": torch.zeros(5)}),
            "float32 cannot arrive as int64": (source, {"weight": torch.zeros(4, dtype=torch.int64)}),
            'rank 0: the target "weight": .* on meta': (source, {"weight": torch.zeros(4, device="meta")}),
            'the source "weight" has rank 0, which': (None, {"weight": torch.zeros(4)}),
            "negated view cannot be written": (source, {"weight": torch.zeros(4, dtype=torch.cfloat).conj().imag}),
            "expanded tensor cannot be written": (source, {"weight": torch.zeros(1).expand(4)}),
            'disagree on the shape or the type of the source "weight"': ({"weight": torch.zeros(5)}, source),
            "no rank has given a target": (source, None),
        }
        for words, on_first_rank in faults.items():
            with self.subTest(words), self.assertRaisesRegex(shardwright.Error, words):
                Sync(*(on_first_rank if RANK == 0 else (source, None)))
        self.assertRaisesRegex(ValueError, 'fuse has "qk"', Sync, source, source, fuse={"qk": Fused(["weight"])})
        sync = Sync(source, {"weight": torch.zeros(4)})
        source["weight"] = cut(torch.zeros(4), self.line, [Replicate()])
        self.assertRaisesRegex(shardwright.UsageError, "other placements", sync)
