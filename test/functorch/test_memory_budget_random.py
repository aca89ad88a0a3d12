# Owner(s): ["module: functorch"]
import contextlib
import operator

from memory_budget_utils import (
    BACKENDS,
    BudgetTestCase,
    count,
    EXACT,
    mlp_args,
    train_step,
)

import torch
import torch.nn.functional as F
from torch._functorch import partitioners
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import checkpoint


# Without the patch this is missing, and each test must then fail by itself.
with contextlib.suppress(ImportError):
    from torch._functorch._activation_checkpointing.memory_budget.rules import known_ops


own_generator = torch.Generator()
library = torch.library.Library("test_memory_budget_random", "FRAGMENT")
library.define("noise(Tensor x) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
library.impl("noise", lambda x: torch.rand(x.shape, generator=own_generator), "CPU")
library.impl("noise", torch.empty_like, "Meta")


@torch.library.custom_op("test_memory_budget_random::untagged", mutates_args=())
def untagged(x: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """It draws without saying so, as flash-attn does, and relies on strides."""
    if x.stride(0) != 1:
        raise ValueError("x must be transposed")
    return scale * torch.rand(x.shape), torch.rand(())


untagged.register_fake(lambda x, scale: (x.new_empty(x.shape), x.new_empty(())))


@torch.library.custom_op("test_memory_budget_random::fill", mutates_args=("x",))
def fill(x: torch.Tensor) -> None:
    x.uniform_()


def filled(h):
    fill(noise := torch.empty_like(h))
    return h * noise


def attention(h):
    q = h.view(1, 2, -1, h.shape[1])
    return F.scaled_dot_product_attention(q, q, q, dropout_p=0.3).view_as(h)


def in_cond(h):
    def draw(t):
        return torch.rand_like(t)

    return h * torch.cond(h.sum() > 0, draw, draw, (h.detach(),))


RANDOM_OPS = {
    "dropout": lambda h: F.dropout(h, 0.4),
    "rand": lambda h: h * torch.rand(h.shape),
    "small_rand": lambda h: h * torch.rand(h.shape[1]),
    "randn_like": lambda h: h * torch.randn_like(h),
    "randint": lambda h: h * torch.randint(1, 3, h.shape),
    "bernoulli": lambda h: h * torch.bernoulli(h.detach().sigmoid()),
    "bernoulli_": lambda h: h * torch.empty_like(h).bernoulli_(0.6),
    "randperm": lambda h: h[torch.randperm(h.shape[0])],
    "rrelu": lambda h: F.rrelu(h, training=True),
    "attention": attention,
    "custom_op": lambda h: h * torch.ops.test_memory_budget_random.noise(h.detach()),
    "untagged": lambda h: h * untagged(h.detach().cos().T, 2.0)[0].T,
    "untagged_in_place": filled,
    "cond": in_cond,
    "beside_checkpoint": lambda h: F.dropout(
        checkpoint(F.dropout, h, use_reentrant=False)
    ),
}


def net_with(*ops):
    def net(x, weights):
        for weight in weights:
            x = torch.tanh(x @ weight)
            for op in ops:
                x = op(x)
        return x.square().mean()

    return net


@instantiate_parametrized_tests
class TestRandomOps(BudgetTestCase):
    def check(self, net, plans, args=None, **options):
        def run(budget, solver):
            own_generator.manual_seed(0)
            inputs = args or mlp_args((8, 32, 32))
            return train_step(net, inputs, budget, solver, **options)

        full = run(1.0, "dp")
        for plan in plans:
            step = run(*plan)
            self.assertEqual(step.loss, full.loss)
            self.assertEqual(step.grads, full.grads)
            self.assertEqual(step.next_draw, full.next_draw)

    @parametrize("op", list(RANDOM_OPS))
    def test_gradients(self, op):
        plans = [(0.0, "dp"), (0.05, "greedy"), (0.3, "dp"), (0.3, EXACT)]
        self.check(net_with(RANDOM_OPS[op]), plans)

    @parametrize("fallback_random", [False, True])
    def test_gradients_with_inductor(self, fallback_random):
        names = ["dropout", "randn_like", "bernoulli", "bernoulli_", "attention"]
        net = net_with(*(RANDOM_OPS[name] for name in names))
        with torch._inductor.config.patch(fallback_random=fallback_random):
            plans = [(0.0, "dp"), (0.2, EXACT)]
            self.check(net, plans, mlp_args((8, 32)), backend="inductor")

    @parametrize("backend", BACKENDS)
    def test_an_untagged_op_is_replayed_from_a_state(self, backend):
        net, args = net_with(RANDOM_OPS["untagged"]), mlp_args((8, 64, 64), rows=512)
        self.check(net, [(0.0, "dp")], args, backend=backend)
        step = train_step(net, args, 0.0, backend=backend)
        self.assertEqual(step.held, 2 * torch.get_rng_state().nbytes)

    def test_every_op_that_takes_a_generator_is_known_to_draw(self):
        for name in torch._C._dispatch_get_all_op_names():
            namespace, _, rest = name.partition("::")
            packet, _, overload = rest.partition(".")
            if namespace in ("aten", "prims") and not packet.startswith("__"):
                op = operator.attrgetter(f"{namespace}.{packet}")(torch.ops)
                op = getattr(op, overload or "default")
                if any("Generator" in str(x.type) for x in op._schema.arguments):
                    self.assertTrue(known_ops.is_seeded(op), name)

    def test_inductor_is_known_through_a_custom_partitioner(self):
        class Custom(CustomPartitionerFn):
            def __call__(self, module, inputs, **kwargs):
                kwargs.pop("compiler", None)
                return partitioners.min_cut_rematerialization_partition(
                    module, inputs, **kwargs
                )

            def uuid(self):
                return None

        settings = {"custom_partitioner_fn": Custom(), "fallback_random": True}
        net, args = net_with(RANDOM_OPS["dropout"]), mlp_args((8, 64))
        with torch._inductor.config.patch(settings):
            step = train_step(net, args, 0.0, backend="inductor")
        self.assertEqual(count(step, "rng_state"), 0)

    def test_no_flag_is_taken_to_mean_inductor(self):
        net, args = net_with(RANDOM_OPS["dropout"]), mlp_args((8, 64))
        step = train_step(net, args, 0.0, unlift_effect_tokens=True)
        self.assertEqual(count(step, "rng_state"), 1)

    def test_dynamic_shapes(self):
        self.check(net_with(RANDOM_OPS["dropout"]), [(0.0, "dp")], dynamic=True)

    @parametrize("backend", BACKENDS)
    def test_keeps_the_seed_rather_than_the_mask(self, backend):
        args = mlp_args((8, 64), rows=1024)
        net = net_with(RANDOM_OPS["dropout"])
        step = train_step(net, args, 0.0, backend=backend)
        self.assertGreater(step.held, 0)
        self.assertLessEqual(step.held, torch.get_rng_state().nbytes)

    def test_keeps_a_result_that_is_smaller_than_the_state(self):
        step = train_step(net_with(RANDOM_OPS["small_rand"]), mlp_args((8, 32)), 0.0)
        self.assertEqual(step.held, 32 * 4)

    def test_attention_without_dropout_needs_no_state(self):
        def plain(h):
            q = h.view(1, 2, -1, h.shape[1])
            return F.scaled_dot_product_attention(q, q, q)

        step = train_step(net_with(plain), mlp_args((8, 32)), 0.0)
        self.assertEqual((step.held, count(step, "rng_state")), (0, 0))


if __name__ == "__main__":
    run_tests()
