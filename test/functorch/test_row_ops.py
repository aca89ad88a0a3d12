# Owner(s): ["module: functorch"]
"""Checks the splitter's tables against the ops themselves."""

import contextlib
import itertools
import operator
from types import SimpleNamespace

from memory_budget_utils import BudgetTestCase

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils import _pytree as pytree


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.chunking import (
        axes,
        hoisting,
        row_ops,
        stages,
    )
    from torch._functorch._activation_checkpointing.memory_budget.chunking.loop import (
        by_rows,
    )


aten, prims = torch.ops.aten, torch.ops.prims

# Each has 36 rows: first, last, on two axes, and on two with an axis of 1 between.
COUNT, SHAPES = 36, [(36, 6), (5, 36), (4, 9, 6), (6, 1, 6, 4)]
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int32, torch.bool]


def tensor(shape, dtype):
    if dtype.is_floating_point:
        return (0.1 + 0.8 * torch.rand(shape)).to(dtype)
    return (
        torch.rand(shape) < 0.5
        if dtype == torch.bool
        else torch.randint(1, 9, shape, dtype=dtype)
    )


def choices(op, formal, shape, dtype):
    """Return some values for one argument, going by its name and its type."""
    name, kind, rank = formal.name, str(formal.real_type), len(shape)
    if name == "mat2":
        return [tensor((shape[-1], n), dtype) for n in (shape[-1], COUNT)]
    if "Tensor" in kind and not kind.startswith("Optional"):
        if kind.startswith("List"):
            return [[tensor(shape, dtype), tensor(shape, dtype)]]
        dtype = torch.bool if name in ("condition", "mask") else dtype
        if name == "index":
            return [torch.rand(shape).argsort(axis) for axis in range(rank)]
        # The backward of a softmax does not check its operands' shapes.
        if name in ("self", "a", "grad_output", "output"):
            return [tensor(shape, dtype)]
        return [tensor(s, dtype) for s in (shape, shape[-1:], (*shape[:-1], 1), ())]
    named = {
        "size": [shape, (COUNT, -1), (-1, 2, 3), (2, *shape)],
        "dims": [[*range(rank)][::-1], [0, *range(rank - 1, 0, -1)]],
        "dim": [[0], [-1], [0, 1], []] if "List" in kind else [0, 1, -1],
        "dim0": [0],
        "dim1": [1, -1],
        "keepdim": [False, True],
        "pad": [[0, 2], [1, 0, 0, 3]],
        "split_sizes": [[2, shape[-1] - 2]],
        "start": [None, 1],
        "input_dtype": [dtype],
        "dtype": [torch.float32, torch.int32, torch.float64],
    }
    if (values := named.get("size" if name == "shape" else name)) is not None:
        return values + [None] * kind.startswith("Optional")
    if kind.startswith("Optional"):
        return [None, 0.5] if "number" in kind else [None]
    if formal.has_default_value():
        return [formal.default_value]
    return {"bool": [False], "str": ["add"]}.get(kind, [2])


def calls(op, shape, dtype):
    """Yield the arguments that op accepts, with its results."""
    formals = op._schema.arguments
    for values in itertools.product(*(choices(op, f, shape, dtype) for f in formals)):
        args = [x for x, formal in zip(values, formals) if not formal.kwarg_only]
        kwargs = {f.name: x for x, f in zip(values, formals) if f.kwarg_only}
        try:
            yield args, kwargs, op(*args, **kwargs)
        except (RuntimeError, TypeError, IndexError, ValueError, AssertionError):
            continue


def loops(op, args, kwargs, result):
    """Yield what a loop gives, and what it should, for each way that op is row-wise."""
    graph, mode, real = fx.Graph(), FakeTensorMode(), {}

    def node_for(value, target=None, /, *operands, **options):
        node = graph.placeholder("x")
        if target is not None:
            node = graph.call_function(target, operands, options)
        node.meta["val"] = pytree.tree_map_only(torch.Tensor, mode.from_tensor, value)
        real[node] = value
        return node

    args, kwargs = pytree.tree_map_only(torch.Tensor, node_for, (args, kwargs))
    node = node_for(result, op, *args, **kwargs)
    for mapping in axes.row_mappings(node, COUNT, False):
        ops, sink, want = {node: mapping}, node, result
        if rows := mapping.result:
            if not isinstance(result, torch.Tensor):
                want = result[-1]
                sink = node_for(want, operator.getitem, node, len(result) - 1)
                ops[sink] = axes.RowMapping(rows, {node: rows})
            # This makes the result contiguous, and gives the loop an input with rows.
            everywhere = node_for(torch.ones(want.shape, dtype=torch.bool))
            last = node_for(want.contiguous(), aten.where.self, everywhere, sink, sink)
            ops[last], sink = (
                axes.RowMapping(rows, {everywhere: rows, sink: rows}),
                last,
            )
        region = SimpleNamespace(ops=ops, cut=None)
        stage = stages.Stage(region, [sink], (), is_backward=False)
        with contextlib.suppress(stages.CannotChunk):
            text = stage.body(False, ()).text() if not mapping.cut else None
            if text is not None:
                inputs = [real[node] for node, _ in stage.inputs]
                (got,) = by_rows(inputs, [], text, 16)
                yield got.reshape(want.shape).to(want.dtype), want


def listed_ops():
    tables = [x for name, x in vars(row_ops).items() if name.isupper()]
    return [*dict.fromkeys(itertools.chain(*tables, [aten.constant_pad_nd.default]))]


def overloads_of(packets):
    ops = (getattr(packet, name) for packet in packets for name in packet.overloads())
    return [
        op
        for op in ops
        if not op._schema.is_mutable
        and torch._C._dispatch_has_kernel(op.name())
        and any("Tensor" in str(x.type) for x in op._schema.returns)
    ]


@instantiate_parametrized_tests
class TestRowOps(BudgetTestCase):
    def check(self, op, shapes, dtypes, most):
        """Return the number of loops that were compared."""
        count = 0
        for shape, dtype in itertools.product(shapes, dtypes):
            found = list(calls(op, shape, dtype))
            for k in torch.randperm(len(found))[:most]:
                for got, want in loops(op, *found[k]):
                    rtol = 2e-2 if torch.bfloat16 in (dtype, want.dtype) else 1e-5
                    message = f"{op} on {shape}, {dtype}"
                    self.assertEqual(got, want, message, atol=rtol, rtol=rtol)
                    count += 1
        return count

    def test_every_listed_op_is_row_wise(self):
        for op in listed_ops():
            self.assertGreater(self.check(op, SHAPES, DTYPES, 3), 0, op)

    def test_no_other_overload_of_those_names_is_split_wrongly(self):
        packets = dict.fromkeys(op.overloadpacket for op in listed_ops())
        others = [op for op in overloads_of(packets) if op not in listed_ops()]
        self.assertIn(aten.view.dtype, others)
        for op in others:
            self.check(op, SHAPES[:3], DTYPES[1::2], 3)

    @parametrize("dtype", [torch.float32, torch.int32])
    def test_every_op_that_is_tagged_as_pointwise_is_row_wise(self, dtype):
        names = {n.split(".")[0] for n in torch._C._dispatch_get_all_op_names()}
        names = sorted(
            n.removeprefix("aten::") for n in names if n.startswith("aten::")
        )
        ops = overloads_of(getattr(aten, name) for name in names if name[:2] != "__")
        ops = [op for op in ops if torch.Tag.pointwise in op.tags]
        checked = [op for op in ops if self.check(op, SHAPES[2:3], [dtype], 2)]
        self.assertGreater(len(checked), len(ops) / 2)

    def test_every_op_that_is_taken_to_be_linear_is(self):
        for op, groups in hoisting.LINEAR.items():
            for group in groups:
                count = 0
                for shape in SHAPES:
                    for args, kwargs, result in calls(op, shape, torch.float64):
                        if result.is_floating_point():
                            self.check_linear(op, args, kwargs, group)
                            count += 1
                self.assertGreater(count, 0, op)

    def check_linear(self, op, args, kwargs, group):
        def call(values):
            given = dict(zip(group, values))
            return op(*(given.get(k, x) for k, x in enumerate(args)), **kwargs)

        a, b = (
            [
                torch.randn_like(args[k]) if torch.is_tensor(args[k]) else 0
                for k in group
            ]
            for _ in range(2)
        )
        mixed = [2 * x - 3 * y for x, y in zip(a, b)]
        self.assertEqual(
            call(mixed), 2 * call(a) - 3 * call(b), str(op), atol=1e-4, rtol=1e-4
        )


if __name__ == "__main__":
    run_tests()
