"""Training scripts as people write them. None knows of a memory budget."""

from __future__ import annotations

import functools
import tempfile
from dataclasses import dataclass
from typing import Any, TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


@dataclass
class Job:
    backend: str = "inductor"
    device: str = "cpu"
    width: int = 128
    layers: int = 6
    steps: int = 8
    batch: int = 8
    # A checkpoint on each block, as an expert would put by hand.
    checkpoints: bool = False
    # For the Hugging Face rows: a model to load, in place of a small random Llama.
    pretrained: str | None = None

    @property
    def words(self) -> int:
        return 4 * self.width

    def compile(self, model: Any) -> Any:
        return torch.compile(model, backend=self.backend)

    def batches(
        self, count: int, lengths: tuple[int, ...] = (128,)
    ) -> Iterator[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        for k in range(count):
            shape = self.batch, lengths[k % len(lengths)]
            yield torch.randint(self.words, shape, generator=generator).to(self.device)


class Block(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        width, self.checkpoints = job.width, job.checkpoints
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

    def body(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]

    def forward(self, x: torch.Tensor) -> Any:
        return (
            checkpoint(self.body, x, use_reentrant=False)
            if self.checkpoints
            else self.body(x)
        )


class Transformer(nn.Module):
    """breaks is where its graph breaks: "nowhere", at the "loss", or in its "loop"."""

    def __init__(self, job: Job, breaks: str = "nowhere") -> None:
        super().__init__()
        self.breaks, self.embed = breaks, nn.Embedding(job.words, job.width)
        self.blocks = nn.ModuleList(Block(job) for _ in range(job.layers))
        self.head = nn.Linear(job.width, job.words)
        self.to(job.device)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
            if self.breaks == "loop":
                torch._dynamo.graph_break()
        logits = self.head(x)
        if self.breaks == "loss":
            torch._dynamo.graph_break()
        return F.cross_entropy(
            logits.flatten(0, 1).float(), tokens.roll(-1, 1).flatten()
        )


def train(
    job: Job,
    model: nn.Module,
    lengths: tuple[int, ...] = (128,),
    accumulation: int = 1,
    autocast: bool = False,
    evaluates: bool = False,
) -> list[float]:
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
    for k, tokens in enumerate(job.batches(job.steps * accumulation, lengths), 1):
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            loss = model(tokens) / accumulation
        loss.backward()
        losses.append(loss.item())
        if k % accumulation == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if evaluates and k % 3 == 0:
            with torch.no_grad():
                losses.append(model.eval()(tokens).item())
            model.train()
    return losses


def whole(job: Job, breaks: str = "nowhere", **options: Any) -> list[float]:
    return train(job, job.compile(Transformer(job, breaks)), **options)


def by_block(job: Job) -> Transformer:
    model = Transformer(job)
    for block in model.blocks:
        block.compile(backend=job.backend)
    return model


def two_models(job: Job) -> list[float]:
    """They take turns, and the second learns from the first, as in a GAN."""
    models = [job.compile(Transformer(job)) for _ in range(2)]
    first, second = (torch.optim.AdamW(model.parameters(), 1e-3) for model in models)
    losses = []
    for tokens in job.batches(job.steps):
        for optimizer, used in ((first, models[:1]), (second, models)):
            for model in models:
                model.zero_grad()
            loss = torch.stack([model(tokens) for model in used]).prod()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses


def trainer(job: Job, lora: bool = False) -> list[float]:
    import transformers

    if job.pretrained:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            job.pretrained, dtype=torch.float32
        )
        # Weights that are mapped from their file would escape the hard limit's count.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        # Left unset by GPT-2, it is logged about, which breaks the graph.
        model.loss_type = "ForCausalLM"
        tokenizer = transformers.AutoTokenizer.from_pretrained(job.pretrained)
        # Python's own manual, since it needs no download.
        from pydoc_data.topics import topics

        text = tokenizer(
            " ".join(" ".join(topics.values()).split())[: 6000 * job.steps]
        )
        rows, batch = torch.tensor(text.input_ids[: 512 * job.steps]).view(-1, 128), 4
    else:
        sizes = {"hidden_size": job.width, "intermediate_size": 3 * job.width}
        config = transformers.LlamaConfig(
            vocab_size=job.words,
            num_hidden_layers=job.layers,
            num_attention_heads=4,
            **sizes,
        )
        model = transformers.LlamaForCausalLM(config)
        rows, batch = torch.cat([*job.batches(job.steps)]).cpu(), job.batch
    model.config.use_cache = False
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    # Its attention sets a variable and resets it, inside each checkpoint.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = job.checkpoints
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            torch_compile=True,
            torch_compile_backend=job.backend,
            use_cpu=job.device == "cpu",
            gradient_checkpointing=job.checkpoints,
            per_device_train_batch_size=batch,
            max_steps=job.steps,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        run = transformers.Trainer(model, arguments, train_dataset=data)
        run.train()
    return [entry["loss"] for entry in run.state.log_history if "loss" in entry]


def lightning(job: Job, is_compiled: bool = True) -> list[float]:
    import lightning

    losses = []

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = Transformer(job)

        def training_step(self, tokens: torch.Tensor) -> Any:
            return self.model(tokens)

        def on_train_batch_end(self, outputs: Any, *args: Any) -> None:
            losses.append(outputs["loss"].item())

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), 1e-3)

    run = lightning.Trainer(
        accelerator=job.device, devices=1, max_epochs=1, barebones=True
    )
    run.fit(job.compile(Module()) if is_compiled else Module(), job.batches(job.steps))
    return losses


def distributed(job: Job, shards: bool) -> list[float]:
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo" if job.device == "cpu" else None)
    if job.device != "cpu":
        torch.accelerator.set_device_index(dist.get_rank())
    if shards:
        model: Any = by_block(job)
        mesh = dist.init_device_mesh(job.device, (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    else:
        # A bucket for every two blocks. Dynamo refuses one under a megabyte.
        cap = max(2 * 12 * job.width**2 * 4 / 2**20, 1)
        model = job.compile(
            nn.parallel.DistributedDataParallel(Transformer(job), bucket_cap_mb=cap)
        )
    losses = train(job, model, lengths=(128 - 16 * dist.get_rank(),))
    dist.destroy_process_group()
    return losses


SCRIPTS: dict[str, Callable[[Job], list[float]]] = {
    "one-graph": whole,
    "accumulation": functools.partial(whole, accumulation=2, autocast=True),
    "break-at-loss": functools.partial(whole, breaks="loss"),
    "break-in-loop": functools.partial(whole, breaks="loop"),
    "each-block": lambda job: train(job, by_block(job)),
    "no-compile": lambda job: train(job, Transformer(job)),
    "lengths": functools.partial(whole, lengths=(48, 80, 128, 40, 120, 128, 64)),
    "evaluation": functools.partial(whole, evaluates=True),
    "two-models": two_models,
    "trainer": trainer,
    "trainer-lora": functools.partial(trainer, lora=True),
    "lightning": lightning,
    "ddp": functools.partial(distributed, shards=False),
    "fsdp2": functools.partial(distributed, shards=True),
}
