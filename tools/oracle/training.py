"""Losses, optimisers and schedules."""

from collections.abc import Callable
from functools import partial

import torch
from cases import any_, case, positive, tensors, tied
from torch import Tensor, optim
from torch.nn import functional as f
from torch.optim import lr_scheduler, swa_utils


def loss(name: str, function: Callable[..., Tensor], *inputs: Tensor, twice: bool = True) -> None:
    """A case whose output is each loss, then their sum, then their mean."""

    def reduced(*values: Tensor) -> Tensor:
        return torch.cat(
            [function(*values, reduction=r).flatten() for r in ("none", "sum", "mean")]
        )

    case(name, reduced, *inputs, twice=twice)


def formula(each: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A loss that PyTorch lacks, from its definition."""

    def function(*inputs: Tensor, reduction: str) -> Tensor:
        losses = each(*inputs)
        return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]

    return function


def binary_focal(x: Tensor, target: Tensor) -> Tensor:
    right = x.sigmoid() * target + (1 - x.sigmoid()) * (1 - target)
    surprise = f.binary_cross_entropy_with_logits(x, target, reduction="none")
    return (0.25 * target + 0.75 * (1 - target)) * (1 - right) ** 2 * surprise


def focal(x: Tensor, classes: Tensor) -> Tensor:
    right = x.softmax(1).gather(1, classes[:, None])[:, 0]
    return -((1 - right) ** 1.5) * right.log()


def dice(p: Tensor, t: Tensor) -> Tensor:
    return 1 - (2 * (p * t).sum((1, 2)) + 1) / (p.sum((1, 2)) + t.sum((1, 2)) + 1)


def ctc(x: Tensor, reduction: str) -> Tensor:
    targets, logs = torch.tensor([1, 1, 3, 0, 3]), x.log_softmax(2).transpose(0, 1)
    return f.ctc_loss(logs, targets, (6, 4, 3), (3, 2, 0), blank=2, reduction=reduction)


def losses() -> None:
    def chances(*shape: int) -> Tensor:
        return any_(*shape).softmax(1).float().double()

    def weighted(x: Tensor, target: Tensor, reduction: str) -> Tensor:
        weights = torch.tensor([0.5, 2, 1, 0.25]).double()
        ignored = -100 if target.is_floating_point() else 1
        return f.cross_entropy(x, target, weights, None, ignored, None, reduction, 0.25)

    def divergence(x: Tensor, target: Tensor, reduction: str) -> Tensor:
        return f.kl_div(x, target, reduction=reduction.replace("mean", "batchmean"))

    loss("mse", f.mse_loss, any_(2, 3), any_(2, 3))
    loss("mae", f.l1_loss, tied(3, 4), tied(3, 4))
    loss("huber", partial(f.huber_loss, delta=0.75), any_(3, 4), any_(3, 4))
    loss("binary_cross_entropy", f.binary_cross_entropy_with_logits, tied(3, 4), chances(3, 4))
    loss("cross_entropy_plain", f.cross_entropy, any_(4, 3), torch.tensor([2, -100, 0, 2]))
    loss("cross_entropy_weighted", weighted, any_(3, 4, 2), torch.tensor([[0, 1], [3, 2], [1, 3]]))
    loss("cross_entropy_soft", weighted, any_(3, 4), chances(3, 4))
    loss("kl_divergence", divergence, any_(3, 4), chances(3, 4))
    loss("poisson", f.poisson_nll_loss, any_(2, 3), positive(2, 3))
    loss("hinge", formula(lambda x, t: (1 - x * t).relu()), tied(12), any_(12).sign())
    loss("binary_focal", formula(binary_focal), any_(3, 4), chances(3, 4))
    loss("focal", formula(focal), any_(4, 3), torch.tensor([2, 1, 0, 2]))
    loss("dice", formula(dice), chances(2, 3, 2), chances(2, 3, 2))
    loss("ctc", ctc, any_(3, 6, 4), twice=False)


class Lion(optim.SGD):
    """From algorithm 2 of "Symbolic Discovery of Optimization Algorithms", with a decay of 0.5."""

    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            for w in group["params"]:
                mean = self.state[w].get("mean", 0)
                w.data -= group["lr"] * ((0.9 * mean + 0.1 * w.grad).sign() + 0.5 * w.data)
                self.state[w]["mean"] = 0.99 * mean + 0.01 * w.grad


Maker = Callable[[list[Tensor]], optim.Optimizer]


def optimisers() -> None:
    makers: dict[str, Maker] = {
        "sgd": optim.SGD,
        "sgd_momentum": partial(optim.SGD, momentum=0.9),
        "sgd_nesterov": partial(optim.SGD, momentum=0.8, nesterov=True, weight_decay=0.5),
        "adam": optim.Adam,
        "adam_tuned": partial(optim.Adam, betas=(0.5, 0.9), eps=0.1, weight_decay=0.5),
        "adamw": optim.AdamW,
        "nadam": optim.NAdam,
        "radam": optim.RAdam,
        "rmsprop": optim.RMSprop,
        "rmsprop_momentum": partial(optim.RMSprop, alpha=0.9, momentum=0.5),
        "adagrad": optim.Adagrad,
        "adadelta": optim.Adadelta,
        "lion": Lion,
    }
    for name, make in makers.items():
        descend(name, make)


def descend(name: str, make: Maker, shape: tuple[int, ...] = (2, 3), peak: float = 0.02) -> None:
    """Ten steps down `sum((w - target)⁴)`, on a one-cycle schedule."""
    start, target = any_(*shape) / 2, any_(*shape) / 2
    weights = start.clone().requires_grad_()
    optimiser = make([weights])
    cycle = lr_scheduler.OneCycleLR(optimiser, peak, 10, cycle_momentum=False)
    for _ in range(10):
        optimiser.zero_grad()
        torch.autograd.backward(((weights - target) ** 4).sum())
        optimiser.step()
        cycle.step()
    found = {"input0": start, "input1": target, "output": weights.detach()}
    tensors.update({f"{name}/{key}": x for key, x in found.items()})


def composed() -> None:
    """Groups, clipping, accumulation and averaging at once. The third parameter is frozen."""
    averagers = {"exponential": swa_utils.get_ema_multi_avg_fn(0.75), "uniform": None}
    for name, averager in averagers.items():
        start = [any_(4) for _ in range(3)]
        model = torch.nn.ParameterList([w.clone() for w in start])
        groups = [{"params": [model[0]]}, {"params": [model[1]], "lr": 0.05, "weight_decay": 0}]
        optimiser = optim.AdamW(groups, 0.1, eps=0.5, weight_decay=0.5)
        averaged = swa_utils.AveragedModel(model, multi_avg_fn=averager)
        for update in range(5):
            optimiser.zero_grad()
            for target in (2 * update, 2 * update + 1):
                terms = torch.stack([(w - target / 8) ** 4 for w in model])
                torch.autograd.backward(terms.sum() / 2)
            torch.nn.utils.clip_grad_value_([model[0], model[1]], 3)
            torch.nn.utils.clip_grad_norm_([model[0], model[1]], 4)
            optimiser.step()
            if averager or update >= 2:
                averaged.update_parameters(model)
        found = {f"input{i}": w for i, w in enumerate(start)}
        found["output"] = torch.cat([*model, *averaged.parameters()]).detach()
        tensors.update({f"composed_{name}/{key}": x for key, x in found.items()})


def schedules() -> None:
    makers: list[Callable[[optim.Optimizer], lr_scheduler.LRScheduler]] = [
        lambda o: lr_scheduler.StepLR(o, 3, 0.5),
        lambda o: lr_scheduler.LinearLR(o, 1, 0.25, 6),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 9, 0.25),
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4, eta_min=0.25),
    ]
    rates = []
    for make in makers:
        optimiser = optim.SGD([any_(1)], 1)
        schedule = make(optimiser)
        for _ in range(10):
            rates += schedule.get_last_lr()
            optimiser.step()
            schedule.step()
    case("schedules", lambda x: x * torch.tensor(rates, dtype=torch.float64), any_(40))


def record() -> None:
    losses()
    # NAdam keeps a product in the default type.
    torch.set_default_dtype(torch.float64)
    optimisers()
    composed()
    schedules()
