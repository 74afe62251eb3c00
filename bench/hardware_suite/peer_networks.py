"""PyTorch's side of the network workloads in `crates/workloads`."""

from collections.abc import Callable

import torch
from networks import NETWORKS, Gpt2
from torch import Tensor, nn
from torch.nn import functional

from .work import Setup, Work

Step = Callable[[], Tensor]
CLASSES = 1000


def dtype_of(work: Work) -> torch.dtype:
    return torch.bfloat16 if work.precision == "bf16" else torch.float32


def layout_of(setup: Setup) -> torch.memory_format:
    return torch.channels_last if setup.channels_last else torch.contiguous_format


def training_step(
    work: Work,
    setup: Setup,
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: tuple[Tensor, Tensor],
    max_norm: float | None = None,
) -> Step:
    """One step, which waits for nothing. The loss is compiled with the network, to fuse them."""

    def forward(inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=work.precision == "bf16"):
            return functional.cross_entropy(network(inputs), labels)

    loss_of = torch.compile(forward, mode=setup.compile_mode) if setup.compile_mode else forward
    parameters = list(network.parameters())

    def step() -> Tensor:
        if setup.compile_mode:
            torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        if max_norm:
            nn.utils.clip_grad_norm_(parameters, max_norm, foreach=True)
        optimizer.step()
        return loss.detach()

    return step


def resnet(work: Work, setup: Setup) -> Step:
    dtype, layout = torch.float32 if work.trains else dtype_of(work), layout_of(setup)
    network = NETWORKS[work.name](CLASSES).to(setup.device, dtype, memory_format=layout)
    images = torch.randn(work.sizes["batch"], 3, 224, 224)
    images = images.to(setup.device, dtype, memory_format=layout)
    if not work.trains:
        network.eval()
        return lambda: network(images)
    labels = torch.randint(CLASSES, [len(images)], device=setup.device)
    optimizer = torch.optim.SGD(network.parameters(), 1e-3, momentum=0.9, fused=True)
    return training_step(work, setup, network, optimizer, (images, labels))


def gpt2(work: Work, setup: Setup) -> Step:
    """A training step."""
    batch, tokens, vocabulary = (work.sizes[name] for name in ("batch", "tokens", "vocabulary"))
    with torch.device(setup.device):
        network = Gpt2(vocabulary, tokens, work.sizes["layers"])
        inputs, targets = torch.randint(vocabulary, [2, batch, tokens])
    optimizer = torch.optim.AdamW(
        network.parameters(), 3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    return training_step(work, setup, network, optimizer, (inputs, targets.flatten()), max_norm=1.0)


WORKLOADS: dict[str, Callable[[Work, Setup], Step]] = {
    "resnet18": resnet,
    "resnet50": resnet,
    "gpt2": gpt2,
}
