"""Factorisations, solvers and norms. The name of each case that needs a factorisation says so."""

from collections.abc import Callable, Iterable
from math import inf

import torch
from cases import any_, case, tied
from torch import Tensor, linalg


def joined(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in parts])


def dominant(*shape: int) -> Tensor:
    """Well conditioned, and positive definite when added to its transpose."""
    return (any_(*shape) / 4 + 1.5 * torch.eye(*shape[-2:])).float().double()


def spread(*shape: int) -> Tensor:
    """With values far apart, so that its vectors are well determined even in 16 bits."""
    steps = torch.eye(*shape[-2:]) * torch.arange(1, shape[-1] + 1)
    return (any_(*shape) / 4 + steps).float().double()


def doubled(x: Tensor) -> Tensor:
    """A matrix whose first column is there twice."""
    return torch.cat([x, x[..., :1]], -1)


def factorized(name: str, function: Callable[..., Tensor], *inputs: Tensor) -> None:
    case(f"factorized_{name}", function, *inputs)


def solvers() -> None:
    factorized("cholesky", lambda x: linalg.cholesky(x + x.mT), dominant(2, 4, 4))
    factorized(
        "cholesky_solve",
        lambda x, b: torch.cholesky_solve(b, x.tril()),
        dominant(3, 3),
        any_(2, 3, 2),
    )
    factorized(
        "solve_triangular",
        lambda a, b: joined(
            linalg.solve_triangular(a, b, upper=upper, unitriangular=unit)
            for unit in (False, True)
            for upper in (False, True)
        ),
        dominant(2, 3, 3),
        any_(3, 2),
    )
    # Reversed rows need pivoting.
    factorized("solve", linalg.solve, dominant(2, 1, 3, 3).flip(-2), any_(2, 3, 2))
    factorized("solve@vector", linalg.solve, dominant(2, 4, 4).roll(1, -2), any_(4))
    factorized("solve@vectors", linalg.solve, dominant(3, 3, 3), any_(3, 3))
    factorized("inv", linalg.inv, dominant(2, 3, 3).roll(1, -2))
    factorized("det", linalg.det, dominant(2, 3, 3).flip(-2))
    factorized("slogdet", lambda a: joined(linalg.slogdet(a)), dominant(2, 3, 3).flip(-2))


def signless_eigh(x: Tensor) -> Tensor:
    values, vectors = linalg.eigh(x + x.mT)
    return joined([values, vectors * vectors[..., :1, :]])


def signless_svd(a: Tensor) -> Tensor:
    u, s, vh = linalg.svd(a, full_matrices=False)
    return joined([u * u[..., :1, :], s, vh.mT * u[..., :1, :]])


def factors() -> None:
    for variant, shape in {"": (2, 3, 3), "@tall": (5, 3), "@wide": (3, 4)}.items():
        factorized(f"lu{variant}", lambda a: joined(linalg.lu(a)), dominant(*shape).roll(1, -2))
        factorized(f"qr{variant}", lambda a: joined(linalg.qr(a)), dominant(*shape))
        factorized(f"svd{variant}", signless_svd, spread(*shape))
        factorized(f"svdvals{variant}", linalg.svdvals, spread(*shape))
        factorized(f"pinv{variant}", linalg.pinv, dominant(*shape))
    factorized("eigh", signless_eigh, spread(2, 3, 3))
    factorized("eigvalsh", lambda x: linalg.eigvalsh(x + x.mT), spread(4, 4))
    factorized("lstsq", lambda a, b: linalg.lstsq(a, b).solution, dominant(5, 3), any_(5, 2))
    factorized(
        "deficient_lstsq",
        lambda x, b: linalg.lstsq(doubled(x), b, driver="gelsd").solution,
        dominant(5, 2),
        any_(5),
    )
    factorized("matrix_rank", lambda x: linalg.matrix_rank(doubled(x)), dominant(2, 5, 3))
    factorized(
        "matrix_norm",
        lambda a: joined(linalg.matrix_norm(a, order) for order in ("nuc", 2)),
        spread(2, 4, 3),
    )


def record() -> None:
    solvers()
    factors()
    case("diagonal", linalg.diagonal, any_(2, 4, 3))
    case("diag_embed", torch.diag_embed, any_(2, 3))
    case("trace", torch.trace, any_(3, 4))
    case(
        "matrix_norm",
        lambda a: joined(linalg.matrix_norm(a, order) for order in ("fro", 1, inf)),
        spread(2, 4, 3),
    )
    case(
        "vector_norm",
        lambda x: joined(linalg.vector_norm(x, p, -1) for p in (1, 2, 3, 0.5, -1, inf, -inf)),
        (tied(3, 1).sign() + 0.5) * torch.tensor([1.0, -2.0, 1.5]).double(),
    )
    case(
        "vector_norm_of_zeros",
        lambda x: joined(linalg.vector_norm(x, p, -1) for p in (0, 1, 3)),
        torch.tensor([[0.0, 0.0, 0.0], [1.0, 0.0, -2.0]]).double(),
        twice=False,
    )
