"""The less common optimisers, and traces of those whose steps can't be one function of tensors."""

from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from cases import FIXTURES, any_, tensors
from safetensors.torch import save_file
from torch import Tensor, nn, optim
from torch.nn import functional as f
from training import Maker, descend

State = dict[str, Tensor | float]


class ByFormula(optim.SGD):
    """A rule that PyTorch lacks. `change` takes the state, the gradient, the rate and the step."""

    def __init__(
        self, change: Callable[[State, Tensor, float, int], Tensor], w: list[Tensor]
    ) -> None:
        super().__init__(w)
        self.change, self.steps = change, 0

    def step(self, closure: None = None) -> None:
        (group,), self.steps = self.param_groups, self.steps + 1
        (w,) = group["params"]
        w.data -= self.change(self.state[w], w.grad, group["lr"], self.steps)


def adabelief(state: State, g: Tensor, rate: float, t: int) -> Tensor:
    """Algorithm 2 of "AdaBelief Optimizer" (Zhuang and others, 2020)."""
    m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    s = state["s"] = 0.999 * state.get("s", 0) + 0.001 * (g - m) ** 2 + 1e-3
    return rate * m / (1 - 0.9**t) / ((s / (1 - 0.999**t)).sqrt() + 1e-3)


def oadam(state: State, g: Tensor, rate: float, t: int) -> Tensor:
    """Algorithm 1 of "Training GANs with Optimism"."""
    m = state["m"] = 0.5 * state.get("m", 0) + 0.5 * g
    v = state["v"] = 0.9 * state.get("v", 0) + 0.1 * g**2
    last = state.get("last", 0)
    now = state["last"] = rate * m / (1 - 0.5**t) / ((v / (1 - 0.9**t)).sqrt() + 1e-8)
    return 2 * now - last


def rules() -> None:
    descend("amsgrad", partial(optim.Adam, betas=(0.9, 0.5), amsgrad=True))
    descend("adamax", partial(optim.Adamax, betas=(0.9, 0.99), eps=0.01))
    descend("adabelief", partial(ByFormula, adabelief))
    descend("oadam", partial(ByFormula, oadam))
    descend("rmsprop_centered", partial(optim.RMSprop, alpha=0.9, momentum=0.5, centered=True))
    # Its steps start at 0.125, so that they overshoot and meet both bounds.
    descend("rprop", partial(optim.Rprop, step_sizes=(0.03, 0.2)), peak=3.125)
    # Muon's iterations are kept in f64.
    with mock.patch.object(torch, "bfloat16", torch.float64):
        descend("muon", optim.Muon, (4, 3))
        tuned = partial(optim.Muon, momentum=0.5, nesterov=False, adjust_lr_fn="match_rms_adamw")
        descend("muon_tuned", partial(tuned, ns_steps=2))


def modifiers() -> None:
    """An L1 penalty on the first parameter, after each gradient's own norm has been clipped."""
    start = [any_(4), any_(4) / 4]
    model = [w.clone().requires_grad_() for w in start]
    optimiser = optim.SGD(model, 0.01)
    for _ in range(3):
        optimiser.zero_grad()
        torch.autograd.backward((torch.stack(model) ** 4).sum())
        for w in model:
            nn.utils.clip_grad_norm_(w, 2)
        torch.autograd.backward(0.5 * model[0].abs().sum())
        optimiser.step()
    found = {"input0": start[0], "input1": start[1], "output": torch.cat(model).detach()}
    tensors.update({f"sign_decay_and_clipping/{key}": x for key, x in found.items()})


def lookups(make: Maker, table: Tensor, batches: Tensor) -> Tensor:
    """Returns the table after a step down `sum((row - 1)²)` for each batch. Row 0 is padding."""
    table = table.clone().requires_grad_()
    optimiser = make([table])
    for batch in batches:
        optimiser.zero_grad()
        rows = f.embedding(batch, table, padding_idx=0, sparse=True)
        torch.autograd.backward(((rows - 1) ** 2).sum())
        optimiser.step()
    return table.detach()


SPARSE: dict[str, Maker] = {
    "sparse_adam": partial(optim.SparseAdam, lr=0.1, eps=0.01),
    "sgd": partial(optim.SGD, lr=0.1),
    "adagrad": partial(optim.Adagrad, lr=0.1),
}
BATCHES = torch.tensor([[1, 3, 3, 0], [2, 0, 0, 5], [3, 1, 1, 1], [5, 2, 3, 4]])


def sparse_traces() -> dict[str, Tensor]:
    """The table has 4,096 rows of 16, of which every 700th may be looked up."""
    table = torch.arange(4096 * 16.0).sin().reshape(4096, 16)
    found = {name: lookups(make, table, BATCHES * 700)[::700] for name, make in SPARSE.items()}
    return found | {"batches": BATCHES * 700}


def rosenbrock(x: Tensor) -> Tensor:
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def ripples(x: Tensor) -> Tensor:
    return ((5 * x).sin() + 0.05 * x**2).sum() + 0.1 * x.sum() ** 2


def lbfgs_trace(loss: Callable[[Tensor], Tensor], **settings: float) -> Tensor:
    """For each of four steps, the point and then the number of evaluations."""
    x = torch.tensor([-1.25, 1, 0.5, -2], requires_grad=True)
    optimiser, trace = optim.LBFGS([x], line_search_fn="strong_wolfe", **settings), []

    def closure() -> Tensor:
        optimiser.zero_grad()
        value = loss(x)
        torch.autograd.backward(value)
        return value.detach()

    for _ in range(4):
        optimiser.step(closure)
        trace.append([*x.tolist(), optimiser.state[x]["func_evals"]])
    return torch.tensor(trace)


def plateau_traces() -> dict[str, Tensor]:
    """The rate after each of some losses."""
    losses = 2 + any_(60) / 4 - torch.arange(60) / 40
    losses[7] = torch.nan
    settings: dict[str, dict[str, object]] = {
        "default": {},
        "tuned": {"factor": 0.5, "patience": 1, "cooldown": 2, "threshold": 0.1, "min_lr": 0.004},
        "score": {"mode": "max", "patience": 3, "threshold_mode": "abs", "threshold": 0.25},
    }
    traces = {"losses": losses}
    for name, given in settings.items():
        optimiser, rates = optim.SGD([any_(1)], 1), []
        schedule = optim.lr_scheduler.ReduceLROnPlateau(optimiser, **given)
        for loss in losses:
            schedule.step(loss)
            rates += schedule.get_last_lr()
        traces[name] = torch.tensor(rates)
    return traces


def record() -> None:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    rules()
    modifiers()
    table = any_(7, 2)
    found = {"input0": table, "input1": BATCHES}
    found["output"] = lookups(SPARSE["sparse_adam"], table, BATCHES)
    tensors.update({f"sparse_adam/{key}": x for key, x in found.items()})
    lbfgs = {
        "rosenbrock": lbfgs_trace(rosenbrock, max_iter=8),
        "short": lbfgs_trace(rosenbrock, max_iter=6, max_eval=100, history_size=2, lr=0.01),
        "ripples": lbfgs_trace(ripples, max_iter=3, max_eval=100, lr=30),
        "starved": lbfgs_trace(ripples, max_iter=3, max_eval=2, lr=5),
    }
    groups = {"lbfgs": lbfgs, "plateau": plateau_traces(), "sparse": sparse_traces()}
    traces = {f"{group}.{name}": x for group, all_ in groups.items() for name, x in all_.items()}
    save_file(
        {name: x.contiguous() for name, x in traces.items()},
        FIXTURES / "optimizer_traces.safetensors",
    )
    torch.set_default_dtype(default)
