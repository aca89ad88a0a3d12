# Owner(s): ["module: functorch"]
"""Small models of random parts, and the things that scripts do around them."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


ROWS, WIDTH, WORDS = 80, 8, 48


def mask_of(seed, x):
    generator = torch.Generator().manual_seed(int(seed))
    return 2 * (torch.rand(x.shape, generator=generator) > 0.5)


@torch.library.custom_op("script_programs::drop", mutates_args=())
def drop(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As flash-attn does, it draws with no tag, and returns its seed for backward."""
    seed = torch.randint(1 << 30, (1,))
    return x * mask_of(seed, x), seed


@torch.library.custom_op("script_programs::drop_again", mutates_args=())
def drop_again(x: torch.Tensor, seed: torch.Tensor) -> torch.Tensor:
    return x * mask_of(seed, x)


@torch.library.custom_op("script_programs::noise", mutates_args=())
def noise(x: torch.Tensor, scale: float) -> torch.Tensor:
    return 1 + scale * torch.rand(x.shape, dtype=x.dtype)


@torch.library.custom_op("script_programs::fill_with_noise", mutates_args=("x",))
def fill_with_noise(x: torch.Tensor) -> None:
    x.copy_(torch.rand(x.shape))


@torch.library.custom_op("script_programs::next_row", mutates_args=())
def next_row(x: torch.Tensor) -> torch.Tensor:
    return x.roll(1, 0).contiguous()


drop.register_fake(lambda x: (torch.empty_like(x), x.new_empty(1, dtype=torch.int64)))
drop.register_autograd(
    lambda ctx, gradient, _: drop_again(gradient, ctx.seed),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "seed", output[1]),
)
drop_again.register_fake(lambda x, seed: torch.empty_like(x))
noise.register_fake(lambda x, scale: x.new_empty(x.shape))
next_row.register_fake(lambda x: x.new_empty(x.shape))


def rounded(h):
    """To a few bits of mantissa, as quantization-aware training does."""
    bits = h.detach().view(torch.int64)
    return h + ((bits - bits % (1 << 48)).view(h.dtype) - h).detach()


def mutated(h):
    factor = torch.empty_like(h)
    fill_with_noise(factor)
    return h * factor


# What an MLP does to its wide tensor.
ACTIVATIONS = [
    *(F.gelu, F.silu, torch.tanh, rounded, lambda h: F.dropout(h, 0.3)),
    lambda h: h * h.detach().float().view(torch.bfloat16)[:, 1::2].double().tanh(),
    lambda h: h * next_row(h.detach()).cos(),
]
# A checkpoint under torch.compile would draw anew in these, with no budget too.
UNTAGGED = [lambda h: drop(h.sin())[0], lambda h: h * noise(h.detach(), 0.5), mutated]
LOSSES = {
    "mean": F.cross_entropy,
    "sum": lambda z, y: F.cross_entropy(z, y, reduction="sum"),
    "smooth": lambda z, y: F.cross_entropy(z, y, reduction="sum", label_smoothing=0.1),
    "times a mask": lambda z, y: (
        F.cross_entropy(z, y.clamp(0), reduction="none") * (y >= 0)
    ).sum(),
    "wide mask": lambda z, y: torch.where(y[:, None] >= 0, z.square(), 0).sum(),
    "each row": lambda z, y: F.cross_entropy(z, y, reduction="none"),
}


class Layer(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.kind = draw.choice(["plain", "plain", "checkpoint", "frozen", "teacher"])
        is_plain = self.kind != "checkpoint"
        self.activation = draw.choice(ACTIVATIONS + UNTAGGED * is_plain)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, draw.random() < 0.5)
        self.down = nn.Linear(4 * WIDTH, WIDTH)
        self.requires_grad_(self.kind not in ("frozen", "teacher"))
        self.register_buffer("shift", torch.rand(WIDTH))

    def mlp(self, x):
        return self.down(self.activation(self.up(x - self.shift)))

    def forward(self, x):
        if self.kind == "checkpoint":
            return x + checkpoint(self.mlp, x, use_reentrant=False)
        with torch.set_grad_enabled(self.kind != "teacher"):
            y = self.mlp(x)
        return x * y.tanh() if self.kind == "teacher" else x + y


class Script(nn.Module):
    """A model in float64, with a step in which any of its tensors may be edited."""

    def __init__(self, seed):
        super().__init__()
        self.draw = draw = random.Random(seed)
        torch.manual_seed(seed)
        self.first = draw.choice([torch.tanh, torch.sin, torch.relu, torch.neg])
        self.layers = nn.Sequential(*(Layer(draw) for _ in range(draw.randint(1, 2))))
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.head = nn.Linear(WIDTH, WORDS, draw.random() < 0.5)
        self.head.requires_grad_(draw.random() < 0.7)
        self.loss = LOSSES[draw.choice(list(LOSSES))]
        self.returns = draw.sample(["logits", "hidden", "scores"], draw.randint(0, 2))
        self.trains_input, self.uses_outputs = (draw.random() < 0.4 for _ in range(2))
        self.double()
        self.initial = {name: x.clone() for name, x in self.state_dict().items()}

    def forward(self, x, labels):
        hidden = self.layers(self.first(x)) * self.gain
        logits = self.head(hidden)
        results = {"logits": logits, "hidden": hidden, "scores": logits[:, :4]}
        return self.loss(logits, labels), *(results[name] for name in self.returns)

    def editable(self):
        """Return the names of what an edit may be made to."""
        tensors = [*self.named_parameters(), *self.named_buffers()]
        fixed = [name for name, x in tensors if not x.requires_grad]
        return ["x", "labels", "loss", *self.returns, *fixed]

    def step(self, forward, edits=(), batch="plain", scale=1.0):
        """Return the gradients and the next random number.

        scale may be "count", to divide by the number of labels, or a batch of numbers.
        """
        self.load_state_dict(self.initial)
        torch.manual_seed(0)
        leaf = torch.randn(ROWS, WIDTH, dtype=torch.float64)
        labels = torch.randint(WORDS, (ROWS,))
        labels[torch.rand(ROWS) < (1 if batch == "empty" else 0.2)] = -100
        if batch == "nonfinite":
            leaf[3, 1], leaf[70, 2] = math.inf, math.nan
        x = leaf.requires_grad_(self.trains_input).clone()
        loss, *outputs = forward(x, labels)
        total = loss.sum()
        if self.uses_outputs:
            total = total + sum((0.01 * output).sin().sum() for output in outputs)
        if scale == "count":
            total, scale = total / (labels >= 0).sum(), 1.0
        tensors = self.state_dict() | dict(zip(self.returns, outputs))
        tensors |= {"x": x, "labels": labels, "loss": loss}
        for name in edits:
            tensor = tensors[name].detach()
            tensor.copy_(tensor.flip(-1) * (0.5 if tensor.is_floating_point() else 1))
        trained = [p for p in (leaf, *self.parameters()) if p.requires_grad]
        incoming = torch.tensor(scale, dtype=torch.float64)
        gradients = torch.autograd.grad(
            total, trained, incoming, is_grads_batched=incoming.dim() > 0
        )
        return torch.cat([g.flatten() for g in gradients]), torch.rand(())
