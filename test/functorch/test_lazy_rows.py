# Owner(s): ["module: functorch"]
"""Whatever a script does with lazy logits, it gets what it would have had."""

import contextlib
import copy
import functools
import io
import pickle
import warnings
from unittest import mock

from memory_budget_utils import slow
from peak_memory_utils import peak_of, PeakTestCase

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils import _pytree as pytree


# Without the patch these are missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.rows import (
        modes,
        nodes,
        tensor,
    )
    from torch._functorch._activation_checkpointing.memory_budget.tape import values


class Head:
    """A head and its input. With is_lazy, its logits come four rows at a time."""

    def __init__(self, is_lazy, shape=(2, 6), words=12, dtype=torch.float64):
        torch.manual_seed(0)
        self.linear, self.teacher = (nn.Linear(2, words, dtype=dtype) for _ in range(2))
        self.x = torch.randn(*shape, 2, dtype=dtype, requires_grad=True)
        self.labels, self.is_lazy = torch.randint(words, shape), is_lazy
        self.leaves = [self.x, *self.linear.parameters()]

    def logits(self, linear=None):
        linear = linear or self.linear
        if not self.is_lazy:
            return linear(self.x)
        lazy = functools.partial(modes.lazy_logits, lambda *_: 32 * linear.out_features)
        return modes.HeadMode(lazy).run(linear, self.x)

    def gradients(self, loss):
        if self.is_lazy:
            modes.before_backward([loss])
        return torch.autograd.grad(loss, self.leaves, allow_unused=True)


def entropy(head, y):
    return -(y.softmax(-1) * y.log_softmax(-1)).sum(-1).mean()


def cross_entropy(head, y, **options):
    return F.cross_entropy(y.flatten(0, 1), head.labels.flatten(), **options)


def distillation(head, y):
    with torch.no_grad():
        teacher = (head.logits(head.teacher) / 2).softmax(-1)
    return F.kl_div((y / 2).log_softmax(-1), teacher, reduction="batchmean")


def focal(head, y):
    chosen = y.log_softmax(-1).gather(-1, head.labels[..., None])
    return -((1 - chosen.exp()) ** 2 * chosen).mean()


def edited(head, y):
    y = y.clone()
    y /= 0.7
    y.masked_fill_(torch.arange(y.shape[-1]) == 1, -30)
    return cross_entropy(head, y)


LOSSES = {
    "plain": cross_entropy,
    "sum": lambda head, y: 3 * cross_entropy(head, y, reduction="sum", ignore_index=2),
    "class_weights": lambda head, y: cross_entropy(
        head, y, weight=torch.linspace(1, 2, y.shape[-1], dtype=y.dtype)
    ),
    "smoothed": lambda head, y: cross_entropy(head, y, label_smoothing=0.1),
    "token_weights": lambda head, y: (
        cross_entropy(head, y, reduction="none") * head.labels.flatten()
    ).mean(),
    "z_loss": lambda head, y: cross_entropy(head, y) + y.logsumexp(-1).square().mean(),
    "shifted": lambda head, y: F.cross_entropy(
        y[:, :-1].contiguous().flatten(0, 1), head.labels[:, 1:].flatten()
    ),
    "classes_second": lambda head, y: F.cross_entropy(y.transpose(1, 2), head.labels),
    "capped": lambda head, y: cross_entropy(head, 3 * torch.tanh(y / 3)),
    "two_heads": lambda head, y: cross_entropy(head, y + head.logits(head.teacher)),
    "one_by_one": lambda head, y: sum(map(F.cross_entropy, y, head.labels)),
    "halves": lambda head, y: torch.sub(*(x.max(-1)[0] for x in y.chunk(2))).mean(),
    "metrics": lambda head, y: (y.topk(3).values.mean(-1) * y.argmax(-1)).mean(),
    "margin": lambda head, y: (
        (y.max(-1).values - y.mean(-1)).mean() + y.square().mean()
    ),
    "entropy": entropy,
    "distillation": distillation,
    "focal": focal,
    "edited": edited,
}


def both_ways(loss):
    return lambda s, k: loss(s, k, 1) + loss(s, k, 0)


# Each is given the scores of all pairs, and the numbers of their rows.
CONTRASTIVE = {
    "transposed": lambda s, k: F.cross_entropy(s, k) + F.cross_entropy(s.T, k),
    "copied": lambda s, k: F.cross_entropy(s, k) + F.cross_entropy(s.T.contiguous(), k),
    "scaled": lambda s, k: F.cross_entropy(s / 2, k) + F.cross_entropy(s.t() / 2, k),
    "diag": both_ways(lambda s, k, d: -s.log_softmax(d).diag().mean()),
    "diagonal": both_ways(lambda s, k, d: -s.softmax(d).diagonal().log().mean()),
    "indexed": both_ways(lambda s, k, d: -s.log_softmax(d)[k, k].mean()),
    "gathered": both_ways(
        lambda s, k, d: -s.log_softmax(d).gather(d, k.unsqueeze(d)).mean()
    ),
    "logsumexp": both_ways(lambda s, k, d: (s.logsumexp(d) - s.diag()).mean()),
    "ratio": both_ways(lambda s, k, d: -(s.diag().exp() / s.exp().sum(d)).log().mean()),
    "logsumexp_transposed": lambda s, k: sum(
        (x.logsumexp(-1) - x.diagonal()).mean() for x in (s, s.T)
    ),
    "nll_transposed": lambda s, k: (
        F.nll_loss(s.log_softmax(1), k) + F.nll_loss(s.log_softmax(0).T, k)
    ),
    "hardest": both_ways(lambda s, k, d: s.detach().amax(d).mean() * s.mean()),
}


class Scores(Head):
    """Its logits are square, and have no bias."""

    def __init__(self, is_lazy, count=12):
        super().__init__(is_lazy, (count,), count)
        self.linear.bias, self.leaves = None, self.leaves[:2]


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1.0)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def hooked_afterwards(head, y):
    loss = cross_entropy(head, y)
    y.register_hook(lambda gradient: gradient * (torch.arange(12) > 5))
    return loss


def with_labels_edited(head, y):
    loss = cross_entropy(head, y)
    head.labels.data.fill_(3)
    return loss


def with_weights_edited(head, y):
    loss = cross_entropy(head, y)
    head.linear.weight.data.mul_(2)
    return loss


def with_a_penalty(head, y):
    (slope,) = torch.autograd.grad(focal(head, y), head.x, create_graph=True)
    return slope.square().sum()


def assigned(head, y):
    other = torch.zeros_like(head.x)
    other.data = y.detach()
    return other


def overwritten(head, y):
    y.data = torch.ones(2, 6, 12, dtype=y.dtype)
    return y.exp()


def through_a_view(head, y):
    before, view = y * 2, y[1]
    y.view(-1)[-1] = 5
    return before, view


def saved(head, y):
    torch.save(y.detach(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_inference_mode(head, y):
    with torch.inference_mode():
        return y.reshape(-1, 12).float().softmax(-1), y.to(torch.float64), y[0]


def scripted(x):
    return x.tanh().sum(-1)


def in_torchscript(head, y):
    return torch.jit.script(scripted)(y)


USES = [
    *(hooked_afterwards, with_labels_edited, with_weights_edited, with_a_penalty),
    *(assigned, overwritten, through_a_view, saved, in_inference_mode),
    lambda head, y: cross_entropy(head, Reverse.apply(y)),
    lambda head, y: torch.autograd.grad(cross_entropy(head, y), y),
    lambda head, y: torch.autograd.grad(
        cross_entropy(head, leaf := y.detach().requires_grad_()), leaf
    ),
    lambda head, y: pickle.loads(pickle.dumps(y.detach())),
    lambda head, y: copy.deepcopy(y.detach()),
    in_torchscript,
    lambda head, y: torch.vmap(scripted)(y),
    lambda head, y: y + head.x.sum(-1, True).expand(2, 6, 12),
    lambda head, y: y.permute(1, 0, 2).exp().stride(),
    lambda head, y: y[:, ::2].exp().sum(-1) + y[:, 1:4, :].amax(-1),
    lambda head, y: (y[..., 1:].sum(-1), y.view(torch.int64).sum(-1)),
    lambda head, y: torch.cat([y, y.flip(0), torch.ones_like(y)], 1).logsumexp(-1),
]
# They return addresses or memory that nothing has written, or they change the process.
UNCOMPARABLE = (
    *(
        "data_ptr",
        "empty",
        "storage",
        "resize",
        "set_",
        "share_memory",
        "print",
        "seed",
    ),
    *(
        "manual",
        "compile",
        "init",
        "import",
        "prepare",
        "register",
        "Storage",
        "Tensor",
    ),
    *("_thread", "use_", "save", "load", "typename", "type_as_", "backward", "fork"),
    *("has_torch_function", "lowrank"),
    *("quantize", "fbgemm", "sym_", "is_set_to", "wait", "dlpack", "hash", "cond"),
)
# What a function is given after the logits.
ARGUMENTS = [
    lambda y: (),
    lambda y: (-1,),
    lambda y: (1,),
    lambda y: (y.detach().cos(),),
    lambda y: (torch.linspace(1, 2, 12, dtype=y.dtype),),
]


def every_function():
    for owner in (torch.Tensor, torch, F, torch.special):
        for name in dir(owner):
            function = getattr(owner, name, None)
            is_public = not name.startswith("_") and not isinstance(function, type)
            if is_public and callable(function):
                if not any(part in name for part in UNCOMPARABLE):
                    yield f"{owner.__name__}.{name}", function


def outcome(use, is_lazy, moment, kind=Head):
    """Return the results, the logits afterwards and the gradients, or the error."""
    head = kind(is_lazy)
    y = head.logits()
    if moment == "after_the_step":
        F.cross_entropy(y.flatten(0, -2), head.labels.flatten()).backward()
        if is_lazy:
            tensor.before_update()
        torch.optim.SGD(head.leaves[1:], 1).step()
    try:
        with torch.set_grad_enabled(moment != "no_grad"):
            results = pytree.tree_leaves(use(head, y))
        trained = [x for x in results if getattr(x, "requires_grad", False)]
        gradients = ()
        if trained and moment == "training":
            gradients = head.gradients(sum(x.abs().sum() for x in trained))
    except Exception as error:
        return type(error)
    kinds = (torch.Tensor, int, float)
    results = [x for x in (*results, y, *gradients) if isinstance(x, kinds)]
    return pytree.tree_map_only(torch.Tensor, torch.detach, results), len(trained)


@instantiate_parametrized_tests
class TestLazyRows(PeakTestCase):
    def setUp(self):
        super().setUp()
        stack = contextlib.ExitStack()
        stack.enter_context(values.guarding_marks())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        self.addCleanup(stack.close)

    @parametrize("name", [*LOSSES])
    def test_a_loss_on_rows_is_chunked(self, name):
        found, peaks = [], []
        for is_lazy in (False, True):
            head = Head(is_lazy, (2, 128), 1024)

            def step(head=head):
                loss = LOSSES[name](head, head.logits())
                found.append([loss, *head.gradients(loss)])

            peaks.append(peak_of(step))
        self.assertEqual(*found)
        self.assertLess(peaks[1], 2 * 128 * 1024 * 8 / 3)

    def test_an_extension_gets_an_error_and_not_a_null_pointer(self):
        logits = Head(True, (2, 128), 1024).logits()
        with torch._C.DisableTorchFunction():
            with self.assertRaisesRegex(RuntimeError, "Cannot access data pointer"):
                torch._C.TensorBase.data_ptr(logits)

    @parametrize("name", [*CONTRASTIVE])
    def test_a_contrastive_loss_is_chunked(self, name):
        found, peaks = [], []
        for is_lazy in (False, True):
            head = Scores(is_lazy, 160)

            def step(head=head):
                loss = CONTRASTIVE[name](head.logits(), torch.arange(160))
                found.append([loss, *head.gradients(loss)])

            peaks.append(peak_of(step))
        self.assertEqual(*found)
        self.assertLess(peaks[1], 160 * 160 * 8 / 2)

    @parametrize("name,products", [("plain", 3), ("sum", 3), ("capped", 4)])
    def test_a_plain_cross_entropy_takes_no_more_matmuls(self, name, products):
        head = Head(True, (2, 128), 1024)
        with torch.profiler.profile(record_shapes=True) as profiler:
            head.gradients(LOSSES[name](head, head.logits()))
        names = "aten::mm", "aten::addmm", "aten::addmm_"
        shapes = [x.input_shapes for x in profiler.events() if x.name in names]
        # Of each chunk of four rows, one has a factor with four rows or four columns.
        chunks = [x for x in shapes if any(4 in shape for shape in x)]
        self.assertEqual(len(chunks), products * 256 // 4)

    @parametrize("moment", ["training", "no_grad", "after_the_step"])
    def test_unusual_uses(self, moment):
        for k, use in enumerate(USES):
            want, got = outcome(use, False, moment), outcome(use, True, moment)
            # 2.16 has no torch.jit.script.
            if moment == "training" and use is not in_torchscript:
                self.assertNotIsInstance(want, type, k)
            if moment == "training" or not isinstance(want, type):
                self.assertEqual(got, want, msg=lambda text, k=k: f"use {k}: {text}")

    @parametrize("moment", [*map(slow, ("training", "no_grad", "after_the_step"))])
    def test_every_function_and_method(self, moment):
        self.check_every_function(moment, ARGUMENTS, Head, torch.positive)

    def check_every_function(self, moment, all_arguments, kind, take):
        compared, differences = 0, {}
        for name, function in every_function():
            for arguments in all_arguments:

                def use(head, y, function=function, arguments=arguments):
                    return function(take(y), *arguments(take(y)))

                if not isinstance(want := outcome(use, False, moment, kind), type):
                    got, compared = outcome(use, True, moment, kind), compared + 1
                    try:
                        self.assertEqual(got, want)
                    except AssertionError as error:
                        differences[name] = str(error)[:80]
        self.assertFalse(differences)
        self.assertGreater(compared, 1000)

    @parametrize("view", [*map(slow, ("positive", "t"))])
    def test_every_function_on_square_scores(self, view):
        arguments = [lambda y: (0,), lambda y: (0, True), *ARGUMENTS]
        self.check_every_function("training", arguments, Scores, getattr(torch, view))

    def test_a_maximum_has_a_gradient_though_the_whole_rounds_otherwise(self):
        whole, found = nodes.Head.whole, []
        for is_lazy in (False, True):
            head = Head(is_lazy)
            with mock.patch.object(nodes.Head, "whole", lambda x: whole(x) + 1e-12):
                loss = (y := head.logits()).amax(-1).sum()
                y.tolist()
            found.append(head.gradients(loss))
        self.assertEqual(*found)

    def test_a_loss_with_no_labels_has_no_gradient(self):
        head = Head(True)
        head.labels.fill_(-100)
        gradients = head.gradients(cross_entropy(head, head.logits()))
        self.assertEqual([x.abs().sum().item() for x in gradients], [0, 0, 0])

    def test_complex_logits_are_not_lazy(self):
        self.assertIs(type(Head(True, dtype=torch.complex64).logits()), torch.Tensor)

    def test_what_is_kept_holds_no_more_memory_than_it_would(self):
        head = Head(True, (4, 16), 64)
        address = head.linear.weight.data_ptr()
        whole = head.logits().detach()
        row, some = whole[0, 0].clone(), whole[0, :3].clone()
        self.assertIs(type(row), torch.Tensor)
        self.assertFalse(some.is_computed)
        tensor.before_update()
        self.assertEqual((some.is_computed, whole.is_computed), (True, False))
        self.assertEqual(head.linear.weight.data_ptr(), address)


if __name__ == "__main__":
    run_tests()
