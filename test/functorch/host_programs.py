# Owner(s): ["module: functorch"]
"""A script that does all that scripts do with weights, and returns what it has seen."""

import contextlib
import copy
import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


# The smallest weight that is worth a move.
WIDTH = 256
OPTIMIZERS = {
    "adamw": lambda ps: torch.optim.AdamW(ps, amsgrad=True),
    "fused": lambda ps: torch.optim.Adam(ps, fused=True),
    "foreach": lambda ps: torch.optim.NAdam(ps, foreach=True),
    "sgd": lambda ps: torch.optim.SGD(ps, 0.1, momentum=0.9),
    "adafactor": lambda ps: torch.optim.Adafactor(ps, foreach=True),
    "muon": lambda ps: torch.optim.Muon(ps),
    "own": lambda ps: SignMomentum(ps, {"lr": 0.01}),
}


class SignMomentum(torch.optim.Optimizer):
    """It keeps a view of its state from one step to the next."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for x in group["params"]:
                state = self.state[x]
                if not state:
                    state["momentum"] = torch.zeros_like(x)
                    state["view"] = state["momentum"].T
                state["momentum"].lerp_(x.grad, 0.1)
                x.data -= group["lr"] * state["view"].T.sign()

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        for state in self.state.values():
            state["view"] = state["momentum"].T


class Net(nn.Module):
    """Its table is its head too, and its last layer is frozen."""

    def __init__(self, has_checkpoints):
        super().__init__()
        self.table, self.has_checkpoints = nn.Embedding(WIDTH, WIDTH), has_checkpoints
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, False) for _ in range(3))
        self.layers[-1].requires_grad_(False)

    def block(self, layer, x):
        return x + F.dropout(layer(x.tanh()).tanh(), 0.1, self.training)

    def forward(self, tokens):
        x = self.table(tokens)
        for layer in self.layers:
            if self.has_checkpoints:
                x = checkpoint(self.block, layer, x, use_reentrant=False)
            else:
                x = self.block(layer, x)
        return F.linear(x, self.table.weight).square().mean() / WIDTH


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    # As a copy to a card would, this gives each tensor memory of its own.
    return copy.deepcopy(torch.load(file, "cpu"))


def train(device, make_optimizer, has_checkpoints=False, after_loading=None):
    """Return all that the script can see, the model and the optimizer."""
    torch.manual_seed(0)
    net, seen = Net(has_checkpoints).to(device), []
    trained = [x for x in net.parameters() if x.requires_grad]
    average, scaler = copy.deepcopy(net), torch.amp.GradScaler(device, 4.0)
    optimizer, weight = make_optimizer(trained), net.layers[0].weight
    if after_loading is not None:
        after_loading(net)

    def batch():
        return torch.randint(WIDTH, (4,), device=device)

    for step in range(3):
        with contextlib.suppress(ZeroDivisionError):
            hook = weight.register_hook(lambda _, step=step: 1 / (step - 1) and None)
            scaler.scale(net(batch())).backward()
        hook.remove()
        loss = net(batch())
        if step == 2:
            # The backward pass then reads the new weight, and the old activations.
            weight.data.mul_(0.5)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        seen += [loss.detach(), nn.utils.clip_grad_norm_(trained, 0.01)]
        scaler.step(optimizer)
        scaler.update()
        seen += [x.grad.clone() for x in trained]
        optimizer.zero_grad(set_to_none=step > 0)
        with torch.no_grad():
            torch._foreach_lerp_([*average.parameters()], [*net.parameters()], 0.1)
            seen.append(average.eval()(batch()))
        if step == 1:
            net.load_state_dict(saved_and_loaded(net.state_dict()))
            state = saved_and_loaded(optimizer.state_dict())
            optimizer = make_optimizer(trained)
            optimizer.load_state_dict(state)
    for x in trained:
        state = optimizer.state[x].values()
        state = [y for y in state if torch.is_tensor(y) and y.dim() == x.dim()]
        seen += [x.detach().clone(), *((y * x.detach()).sum() for y in state)]
    return seen, net, optimizer


@contextlib.contextmanager
def one_rank(backend):
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def weights_after_ddp(device, has_views):
    torch.manual_seed(0)
    net = Net(has_checkpoints=False).to(device)
    wrapped = DistributedDataParallel(net, gradient_as_bucket_view=has_views)
    optimizer = OPTIMIZERS["adamw"](net.parameters())
    for _ in range(3):
        with wrapped.no_sync():
            wrapped(torch.randint(WIDTH, (4,), device=device)).backward()
        wrapped(torch.randint(WIDTH, (4,), device=device)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [*net.parameters()]
