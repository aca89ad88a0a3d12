# Owner(s): ["module: functorch"]
"""Generates small training scripts that do everything that a script may do."""

import contextlib
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


SIZE, STEPS = 24, 5


class Scale(torch.autograd.Function):
    """It saves a temporary, and its input."""

    @staticmethod
    def forward(ctx, x):
        slope = x.cos()
        ctx.save_for_backward(x, slope)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        x, slope = ctx.saved_tensors
        return gradient * slope + 0 * x


class RawKernel(torch.autograd.Function):
    """As a Triton kernel does, it fills an empty tensor that it then saves."""

    @staticmethod
    def forward(ctx, x):
        result = torch.empty(x.shape, dtype=torch.float32)
        source = x.float().contiguous()
        _raw(result)[:] = _raw(source)[::-1]
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient.flip(0, 1) * ctx.saved_tensors[0].tanh()


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.mul_(0.5))
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


def _raw(x):
    import ctypes

    return (ctypes.c_float * x.numel()).from_address(x.data_ptr())


def _edited_raw(x):
    """A kernel that overwrites its input, unseen by autograd."""
    y = (x * 1).float().contiguous()
    _raw(y)[0] = 0.25
    return y


def _assigned(x, y):
    z = x * 1
    z[2:5] = y[7:10]
    z[:, 3] *= 2
    return z


def _through_a_view(x, y):
    z = x + 1
    z.T[::2].mul_(y[::2].detach())
    return z.tanh()


def _edited_after_use(x, y):
    z = x + y
    w = (z * 2).sin()
    return w + z.add_(1)


def _edited_after_saving(x):
    z = x + 1
    w = z.sin()
    z.data.mul_(2)
    return w


def _hooked(net, x):
    y = x.sin()
    if y.requires_grad:
        y.register_hook(lambda g: net.note(g) or g * 0.5)
    return y


def _retained(net, x):
    y = x.cos()
    if y.requires_grad:
        y.retain_grad()
        net.retained.append(y)
    return y


def _autocast(net, x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.gelu(net.linears[0](x.float()) @ x.float()).float() / SIZE


def _with_own_hooks(net, x):
    hooks = (lambda t: t.detach().half()), (lambda t: t.float())
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        return x.sin().tanh()


def _penalty(net, x):
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    y = net.linears[1](x).tanh().sum()
    return x + torch.autograd.grad(y, x, create_graph=True)[0]


def _without_grad(net, x):
    with torch.no_grad():
        net.average.lerp_(net.linears[0](x), 0.1)
    return x * net.average.clone()


def _routed(x, y):
    values, places = x.topk(4)
    return y.scatter_add(1, places, values.softmax(-1))


def _branch(x, y):
    return x * y if x.sum().item() > 0 else x - y


def _attention(x, y):
    q, k = x.reshape(1, 2, -1, SIZE), y.reshape(1, 2, -1, SIZE)
    return F.scaled_dot_product_attention(q, k, k, is_causal=True).reshape(x.shape)


def _cached(net, x):
    net.cache[net.draws.randrange(SIZE)] = x[0].detach()
    return x + net.cache.sin() * x


def _seeded_again(x):
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return x * torch.rand_like(x)


def _checkpointed(net, x, is_reentrant):
    def function(x):
        return F.dropout(net.linears[1](x).tanh(), 0.2)

    if is_reentrant and (net.has_second_derivative or not x.requires_grad):
        return function(x)
    return checkpoint(function, x, use_reentrant=is_reentrant)


# Each takes the network and two tensors, and returns one of the same shape.
STATEMENTS = [
    lambda net, x, y: x * y,
    lambda net, x, y: x + y,
    lambda net, x, y: (x @ y) / SIZE,
    lambda net, x, y: x.tanh(),
    lambda net, x, y: F.gelu(x),
    lambda net, x, y: x.softmax(-1) * y,
    lambda net, x, y: net.linears[0](x),
    lambda net, x, y: net.linears[1](x).relu_(),
    lambda net, x, y: net.normalized(x),
    lambda net, x, y: net.layer_norm(x),
    lambda net, x, y: net.batch_norm(x),
    lambda net, x, y: net.convolution(x[None, None])[0, 0],
    lambda net, x, y: net.cell(x, y),
    lambda net, x, y: net.rnn(x)[0],
    lambda net, x, y: x.T,
    lambda net, x, y: x[:1].expand(SIZE, SIZE),
    lambda net, x, y: torch.cat([x.chunk(2)[1].sin(), y.chunk(2)[0]]),
    lambda net, x, y: x.detach() * y,
    lambda net, x, y: x.double().square().float().sin(),
    lambda net, x, y: torch.complex(x, y).conj().mul(torch.complex(y, x)).imag.tanh(),
    lambda net, x, y: x[torch.randperm(SIZE)].sin(),
    lambda net, x, y: torch.where(x > 0, x, y.sin()),
    lambda net, x, y: (x.detach().relu().to_sparse() @ y) / SIZE,
    lambda net, x, y: F.dropout(x, 0.3),
    lambda net, x, y: F.dropout(x + 1, 0.3, inplace=True).sin(),
    lambda net, x, y: F.rrelu(x, training=True),
    lambda net, x, y: x * torch.randn(x.shape, generator=net.generator),
    lambda net, x, y: x * torch.empty_like(x).uniform_().add_(net.draws.random()),
    lambda net, x, y: x * torch.tensor([net.draws.random() for _ in range(SIZE)]),
    lambda net, x, y: (x * 1).mul_(y.detach()).sigmoid_(),
    lambda net, x, y: x * torch.add(y.detach(), 1, out=torch.empty(0)),
    lambda net, x, y: Scale.apply(x),
    lambda net, x, y: RawKernel.apply(x).sin(),
    lambda net, x, y: InPlace.apply(x + 1).sin(),
    lambda net, x, y: _edited_raw(x).sin(),
    lambda net, x, y: _assigned(x, y).sin(),
    lambda net, x, y: _through_a_view(x, y),
    lambda net, x, y: _edited_after_use(x, y),
    lambda net, x, y: _edited_after_saving(x),
    lambda net, x, y: _hooked(net, x),
    lambda net, x, y: _retained(net, x),
    lambda net, x, y: _autocast(net, x),
    lambda net, x, y: _with_own_hooks(net, x),
    lambda net, x, y: _without_grad(net, x),
    lambda net, x, y: _routed(x, y),
    lambda net, x, y: _branch(x, y),
    lambda net, x, y: _attention(x, y),
    lambda net, x, y: _cached(net, x),
    lambda net, x, y: _seeded_again(x),
    lambda net, x, y: _checkpointed(net, x, False),
    lambda net, x, y: checkpoint(net.batch_norm, x, use_reentrant=False),
    lambda net, x, y: checkpoint(net.linears[0], x, use_reentrant=False).sin(),
    lambda net, x, y: torch.vmap(torch.dot)(x, y).sin() * x,
    lambda net, x, y: torch.func.grad(lambda z: z.sin().sum())(x),
]
# Each of these may make eager code fail, and must then fail under a budget too.
RARE_STATEMENTS = [
    lambda net, x, y: x.mul_(0.5),
    lambda net, x, y: _penalty(net, x),
    lambda net, x, y: _checkpointed(net, x, True),
]
# What a script may do between a forward pass and its backward pass.
EDITS = [
    lambda net, x: None,
    lambda net, x: net.linears[0].weight.data.mul_(0.5),
    lambda net, x: net.linears[1].bias.detach().add_(1),
    lambda net, x: setattr(net.linears[1].weight, "data", torch.randn(SIZE, SIZE) / 9),
    lambda net, x: x.data.zero_(),
    lambda net, x: net.cache.fill_(1),
    lambda net, x: net.batch_norm.eval(),
    lambda net, x: torch.manual_seed(3) and net.generator.manual_seed(4),
]


class Network(nn.Module):
    """Runs any part of a list of statements, each on two of the last few results."""

    def __init__(self, statements, has_second_derivative):
        super().__init__()
        self.statements, self.has_second_derivative = statements, has_second_derivative
        self.linears = nn.ModuleList(nn.Linear(SIZE, SIZE) for _ in range(2))
        self.normalized = nn.utils.parametrizations.weight_norm(nn.Linear(SIZE, SIZE))
        self.layer_norm, self.batch_norm = nn.LayerNorm(SIZE), nn.BatchNorm1d(SIZE)
        self.convolution = nn.Conv2d(1, 1, 3, padding=1)
        self.cell, self.rnn = nn.GRUCell(SIZE, SIZE), nn.LSTM(SIZE, SIZE)
        self.register_buffer("average", torch.zeros(SIZE, SIZE))
        self.register_buffer("cache", torch.zeros(SIZE, SIZE))
        self.generator, self.draws = torch.Generator().manual_seed(1), random.Random(2)
        self.seen, self.retained = [], []

    def note(self, x):
        if x is not None:
            self.seen.append(x.detach().clone().contiguous().numpy().tobytes())

    def forward(self, part, *recent):
        recent = list(recent)
        for statement, first, second in self.statements[part]:
            recent.append(statement(self, recent[first], recent[second]))
            del recent[0]
        return recent


def run_program(seed):
    """Return the bytes of all that a script could look at, and any error at the end."""
    draws = random.Random(seed)
    torch.manual_seed(seed)
    kinds = draws.sample(STATEMENTS, draws.randint(3, 20))
    kinds += [each for each in RARE_STATEMENTS if draws.random() < 0.1]
    statements = [
        (draws.choice(kinds), draws.choice([-1, -1, -2]), draws.randrange(3))
        for _ in range(draws.randint(4, 40))
    ]
    ending = draws.choice(["plain"] * 3 + ["twice", "second", "skipped"])
    net = Network(statements, ending == "second")
    optimizer = torch.optim.SGD(net.parameters(), 1e-3, momentum=0.9)
    edit = draws.choice(EDITS) if draws.random() < 0.5 else EDITS[0]
    split = draws.randrange(len(statements))
    error = ""
    try:
        for _ in range(STEPS):
            _step(net, optimizer, split, edit, ending)
    except RuntimeError as raised:
        error = str(raised)[:60]
    return net.seen, error


def _step(net, optimizer, split, edit, ending):
    def loss_of(x):
        recent = net(slice(split), x, net.linears[0](x), net.linears[1](x))
        # The other outputs get no gradient.
        *_, last, output = net(slice(split, None), *recent)
        return (output.tanh() + last.sin() + net.linears[1].bias).mean()

    x = torch.randn(SIZE, SIZE)
    with contextlib.ExitStack() as stack:
        if ending == "skipped":
            stack.callback(net.note, loss_of(x))
        loss = loss_of(x)
        edit(net, x)
        if ending == "second":
            weight = net.linears[1].bias
            (slope,) = torch.autograd.grad(loss, weight, create_graph=True)
            loss = loss + slope.square().sum()
        if ending == "twice":
            loss.backward(retain_graph=True)
        loss.backward()
    gradients = [x.grad for x in (*net.parameters(), *net.retained)]
    states = torch.get_rng_state(), net.generator.get_state()
    for x in (loss, *gradients, *net.buffers(), *states):
        net.note(x)
    net.retained.clear()
    net.train()
    optimizer.step()
    optimizer.zero_grad()
