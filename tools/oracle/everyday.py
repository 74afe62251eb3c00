"""Trigonometry, special functions, bits, running results, searching, counting and rotation."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from cases import any_, case, positive, tied
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as f


def between(low: float, high: float, *shape: int) -> Tensor:
    return (low + (high - low) * torch.rand(shape)).double()


def exactly(*values: float) -> Tensor:
    return torch.tensor(values).double()


def flat(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in parts])


def log_gamma_derivative(x: Tensor, order: int) -> Tensor:
    """As a Taylor series about `x`, since PyTorch's own slope of digamma has only nine digits."""
    at = x.detach()
    zeta = torch.special.zeta
    value, slope, curvature = [at.lgamma(), at.digamma(), zeta(2, at), -2 * zeta(3, at)][order:][:3]
    return value + slope * (x - at) + curvature * (x - at) ** 2 / 2


def functions() -> None:
    for name in ["sinh", "cosh", "asinh", "erfc", "trunc"]:
        case(name, getattr(torch, name), torch.cat([any_(6), exactly(0.0)]))
    for name in ["tan", "asin", "acos", "atanh", "erfinv"]:
        case(name, getattr(torch, name), torch.cat([between(-0.9, 0.7, 6), exactly(0.0)]))
    for name in ["reciprocal", "rsqrt", "log2", "log10"]:
        case(name, getattr(torch, name), positive(6))
    case("acosh", torch.acosh, positive(6) + 1)
    case("logit", torch.logit, between(0.1, 0.7, 6))
    case("sinc", torch.sinc, exactly(-1.5, -0.25, 0.03125, 0.75, 2.0))
    points = exactly(-2.5, -0.625, 0.5, 1.0, 3.25, 12.0)
    case("lgamma", lambda x: log_gamma_derivative(x, 0), points.clone())
    case("digamma", lambda x: log_gamma_derivative(x, 1), points.clone())
    case("log_cosh", lambda x: x.cosh().log(), torch.cat([any_(8), exactly(0.0)]))
    case("gelu_sigmoid", lambda x: x * (1.702 * x).sigmoid(), any_(6))
    case("atan2", torch.atan2, exactly(-2, -0.5, 0.75, 3).unsqueeze(1), exactly(-1, 0, 2))
    case("hypot", torch.hypot, any_(2, 1), any_(3))
    case("logaddexp", torch.logaddexp, tied(3, 1), tied(4))
    case("xlogy", torch.xlogy, tied(8), positive(8))
    case("lerp", torch.lerp, any_(2, 3), any_(3), between(-0.25, 1.25, 2, 3))
    case("remainder", torch.remainder, any_(8) * 2, exactly(0.75, -1.5).unsqueeze(1))
    case("floor_divide", lambda a, b: a.detach() // b.detach(), tied(8) * 1.5, exactly(-2))
    numbers, divisors = torch.arange(-4, 5), torch.tensor([[3], [-2]])
    case("remainder_i64", torch.remainder, numbers, divisors)
    case("floor_divide_i64", torch.floor_divide, numbers, divisors)
    case("is_close", lambda a, b: torch.isclose(1 / a, 1 / b, 0.6, 0.1), tied(4, 1), tied(6))
    case("is_infinite", lambda x: (x / x.relu()).isinf(), torch.arange(-1.0, 2.0).double())
    case("nan_to_num", lambda x: x.where(x > 0, math.nan).nan_to_num(2.0), tied(9))


def bits() -> None:
    for dtype in [torch.uint8, torch.int8, torch.int32]:
        suffix, limits = str(dtype).removeprefix("torch."), torch.iinfo(dtype)
        a = torch.tensor([[limits.min + 77], [limits.max - 26]]).to(dtype)
        b = torch.randint(limits.min, limits.max, (3,)).to(dtype)
        shifts = torch.tensor([0, 3, limits.bits - 1, limits.bits, 100]).to(dtype)
        case(f"bitwise@{suffix}", lambda a, b: torch.stack([a & b, a | b, ~a ^ b]), a, b)
        case(f"shifts@{suffix}", lambda a, b: torch.stack([a << b, a >> b]), a, shifts)


def running() -> None:
    case("cumprod", lambda x: x.cumprod(1), tied(4, 6))
    case("cumprod_i32", lambda x: x.cumprod(0), tied(5, 2).int())
    case("logcumsumexp", lambda x: x.logcumsumexp(0), any_(5, 2))
    case("cummax", lambda x: x.cummax(1)[0], tied(2, 7))
    case("cummin", lambda x: (x / x * x).cummin(1)[1], tied(3, 7))
    case("diff", lambda x: x.diff(dim=0), any_(4, 2))


def searching() -> None:
    def both_sides(edges: Tensor, x: Tensor) -> Tensor:
        return torch.stack([torch.searchsorted(edges, x, right=right) for right in (False, True)])

    case("bottom_k", lambda x: x.topk(2, 0, largest=False)[0], any_(5, 2))
    case("search_sorted@rows", both_sides, tied(2, 5).sort()[0], tied(2, 6))
    case("search_sorted@vector", both_sides, tied(4).sort()[0], tied(2, 3))
    case("is_in", torch.isin, tied(2, 5), tied(3))
    case("unique", lambda x: flat(x.unique(True, True, True)), tied(3, 4).long())
    case("unique_consecutive", lambda x: flat(x.unique_consecutive(True, True)), tied(14).long())
    case("median", lambda x: x.median(1)[0], any_(2, 6))
    case("quantile", lambda x: x.quantile(0.3, 0), any_(6, 2))
    case("masked_fill", lambda x, m: x.masked_fill(m, 2.5), any_(2, 4), tied(4) > 0)
    mask = torch.tensor([[True, False, True], [False, False, True]])
    for name, shape in {"each": (3, 2), "all": (2,)}.items():
        inputs = any_(2, 3, 2), mask, any_(*shape)
        case(f"with_masked@{name}", lambda x, m, v: x.index_put((m,), v), *inputs)


def counting() -> None:
    def scattered(reduction: str) -> Callable[[Tensor, Tensor], Tensor]:
        # The base is NaN, since PyTorch counts a base that equals the extreme as one of its ties.
        base = torch.full((2, 4), math.nan).double()
        return lambda x, i: base.scatter_reduce(1, i, x, reduction, include_self=False).nan_to_num()

    case("any", lambda x: torch.stack([x.any(1), x.all(1)]), tied(8, 2).relu())
    case("bincount", lambda x: x.bincount(minlength=6), tied(9).long() + 2)
    case("histogram", lambda x: x.detach().histc(4, -1, 1).long(), tied(20) * 0.5 + 0.25 * tied(20))
    groups = torch.tensor([[0, 3, 0, 0, 3, 1], [2, 2, 2, 0, 2, 0]])
    for name, reduction in {"mean": "mean", "max": "amax", "min": "amin"}.items():
        case(f"scatter_{name}", scattered(reduction), tied(2, 6), groups)
    case("normalize", lambda x: f.normalize(x, dim=1), any_(2, 3))
    case("standardize", lambda x: f.layer_norm(x, (4,), eps=1e-3), any_(2, 4))
    case("rescale", lambda x: (x - x.amin(0)) / (x.amax(0) - x.amin(0) + 1e-3), any_(4, 2))


def geometry() -> None:
    def grid(corners: bool) -> Callable[[Tensor], Tensor]:
        return lambda m: f.affine_grid(m, [2, 1, 2, 3], corners)

    def distances(a: Tensor, b: Tensor) -> Tensor:
        return (a.unsqueeze(-2) - b.unsqueeze(-3)).square().sum(-1).sqrt()

    case("outer", torch.outer, any_(3), any_(2))
    case("cross", lambda a, b: torch.linalg.cross(a, b, dim=0), any_(3, 2), any_(3, 1))
    case("kron", torch.kron, any_(2, 2), any_(2, 3))
    case("cdist@few", distances, any_(2, 3, 2), any_(4, 2))
    case("cdist@many", distances, any_(2, 17), any_(2, 17))
    case("cosine_similarity", lambda a, b: f.cosine_similarity(a, b, -1), any_(2, 3), any_(3))
    case("meshgrid", lambda *x: torch.stack(torch.meshgrid(x, indexing="ij")), any_(2), any_(3))
    case("move_axis", lambda x: x.movedim(0, -1), any_(2, 3, 2))
    case("rot90", lambda x: flat(x.rot90(turns) for turns in (0, 1, 2, -1)), any_(2, 3))
    case("windows", lambda x: x.unfold(0, 3, 2), any_(6, 2))
    case("pad_symmetric", lambda x: x[:, np.pad(np.arange(3), (3, 2), "symmetric")], any_(2, 3))
    case("affine_grid", grid(corners=False), any_(2, 2, 3))
    case("affine_grid_aligned", grid(corners=True), any_(2, 2, 3))

    # A rotation is linear in the image, so SciPy's result for each single pixel gives its matrix.
    pixels = np.eye(12).reshape(12, 3, 4)
    turned = ndimage.rotate(pixels, 30, (1, 2), reshape=False, order=1, mode="grid-constant")
    matrix = torch.from_numpy(turned).flatten(1)
    case("rotate", lambda x: (x.flatten(2) @ matrix).view_as(x), any_(2, 1, 3, 4))


def record() -> None:
    functions()
    bits()
    running()
    searching()
    counting()
    geometry()
