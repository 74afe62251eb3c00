"""The methods of tensors."""

import torch
from cases import any_, case, positive, tied
from torch.nn import functional as f


def elementwise() -> None:
    for name in ["neg", "abs", "sign", "relu"]:
        case(name, getattr(torch, name), tied(3, 5))
        case(f"{name}_i32", getattr(torch, name), tied(7).int())
    for name in ["exp", "sin", "cos", "tanh", "erf", "floor"]:
        case(name, getattr(torch, name), any_(3, 5))
    for name in ["log", "sqrt"]:
        case(name, getattr(torch, name), positive(3, 5))
    for name in ["add", "sub", "mul", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge"]:
        case(name, getattr(torch, name), tied(2, 1, 5), tied(3, 1))
        case(f"{name}_i64", getattr(torch, name), tied(2, 4).long(), tied(4).long())
    case("div", torch.div, any_(2, 1, 5), positive(3, 1))
    case("pow", torch.pow, positive(2, 3), any_(3))
    case("pow_scalar", lambda x: x**3, tied(8))
    case("scalars", lambda x: (2.0 - x) * 3 + 1.5 / x, positive(4))
    case("select", torch.where, tied(3, 1) > 0, any_(2, 3, 4), any_(4))
    case("cast_to_i32", lambda x: (x * 3).int(), any_(9))
    case("cast_to_bool", lambda x: x.bool(), tied(9))
    case("cast_from_u8", lambda x, y: x.double() * y, torch.tensor([0, 7, 255]).byte(), any_(3))


def views_and_indexing() -> None:
    case("reshape", lambda x: x.permute(2, 0, 1).reshape(6, 4), any_(2, 3, 4))
    case("flatten", lambda x: x.unsqueeze(-1).transpose(0, 2).flatten(1), any_(2, 3, 4))
    case("squeeze", lambda x: x.squeeze(1), any_(2, 1, 4))
    case("broadcast_to", lambda x: x.expand(2, 3, 4), any_(3, 1))
    case("slice", lambda x: x[1:, :, 1:6:2], any_(3, 2, 7))
    case("flip", lambda x: x.flip(0, 2), any_(3, 2, 4))
    case("stop_gradient", lambda x: x * x.detach(), any_(4))
    case("gather", lambda x, i: x.gather(1, i), any_(2, 4, 3), torch.randint(4, (2, 5, 3)))
    case("index_select", lambda x, i: x[:, i], any_(2, 4, 3), torch.randint(4, (2, 3)))
    zeros = torch.zeros(2, 4, 3).double()
    case(
        "scatter",
        lambda x, i: zeros.scatter_add(1, i, x),
        any_(2, 5, 3),
        torch.randint(4, (2, 5, 3)),
    )


def reductions_and_products() -> None:
    case("sum", lambda x: x.sum((0, 2)), any_(2, 3, 4, 2))
    case("sum_bool", lambda x: x.sum(), tied(9) > 0)
    case("mean", lambda x: x.mean(-1, keepdim=True), any_(2, 3, 4))
    case("prod", lambda x: x.prod(1), tied(6, 5))
    case("max", lambda x: x.amax((1, 2)), tied(3, 2, 4))
    case("min", lambda x: x.amin(0), tied(5, 4))
    case("norm", lambda x: x.norm(dim=1), any_(3, 4))
    case("argmax", lambda x: x.argmax(1), tied(3, 6, 2))
    case("argmin", lambda x: x.argmin(-1), tied(4, 6))
    case("softmax", lambda x: x.softmax(1), any_(2, 5, 3))
    case("log_softmax", lambda x: x.log_softmax(-1), any_(3, 5))
    case("cross_entropy", f.cross_entropy, any_(5, 4), torch.tensor([3, 0, -100, 1, 3]))
    case("cross_entropy_pixels", f.cross_entropy, any_(2, 4, 3), torch.randint(4, (2, 3)))
    case("matmul", torch.matmul, any_(3, 4), any_(4, 5))
    case("matmul_batched", torch.matmul, any_(2, 1, 3, 4), any_(3, 4, 2))
    case("matmul_tall", torch.matmul, any_(2, 3, 4), any_(4, 2))
    case("matmul_row", torch.matmul, any_(4), any_(2, 4, 3))
    case("matmul_column", torch.matmul, any_(2, 3, 4), any_(4))
    case("matmul_dot", torch.matmul, any_(4), any_(4))
    case("linear", f.linear, any_(2, 3, 4), any_(5, 4), any_(5))


def arithmetic() -> None:
    for name in ["expm1", "ceil", "square"]:
        case(name, getattr(torch, name), any_(3, 5))
    case("log1p", torch.log1p, positive(7))
    case("round", torch.round, torch.arange(-12, 13).double() / 4)
    case("clamp", lambda x: x.clamp(-0.5, 0.75), any_(20))
    case("clamp_i64", lambda x: x.clamp(-1, 1), tied(9).long())
    case("is_finite", lambda x: ~(1 / x).isfinite() & ~(x / x).isnan().logical_not(), tied(12))
    case("tril", lambda x: x.tril(1) - 2 * x.triu(-1), any_(2, 4, 5))
    case("constants", lambda x: x + torch.eye(4) + torch.linspace(-1, 0.5, 4), any_(4, 4))
    case("var", lambda x: x.var((0, 2)), any_(2, 3, 4))
    case("std", lambda x: x.std(1, correction=0, keepdim=True), any_(2, 5))
    case("logsumexp", lambda x: x.logsumexp((0, 2)), any_(2, 3, 4))


def joining_and_order() -> None:
    case(
        "concat",
        lambda *x: torch.cat(x, 1),
        any_(2, 3, 2),
        any_(2, 0, 2),
        any_(2, 1, 2),
        any_(2, 2, 2),
    )
    case("concat_bool", lambda *x: torch.cat(x, 1), tied(2, 3) > 0, tied(2, 2) > 0)
    case("stack", lambda *x: torch.stack(x, -2), any_(2, 3), any_(2, 3), any_(2, 3))
    case("split", lambda x: x.split([1, 3, 1], 1)[0] * x.split([1, 3, 1], 1)[2], any_(2, 5))
    case("unstack", lambda x: x.unbind(1)[0] * x.select(1, 2), any_(2, 3, 2))
    case("with_slice", lambda x, y: x.slice_scatter(y.expand(3, 2), 1, 1, 3), any_(3, 5), any_(2))
    case("repeat", lambda x: x.repeat(1, 2).repeat_interleave(3, 0).roll(-1, 1), any_(2, 3))
    places = torch.tensor([[3, 0], [1, 2]])
    case("scatter_set", lambda x, i, y: x.scatter(1, i, y), any_(2, 4), places, any_(2, 2))
    case("scatter_add", lambda x, i, y: x.scatter_add(1, i, y), any_(2, 4), places // 2, any_(2, 2))
    case("one_hot", lambda i: f.one_hot(i, 5), places)
    case("sort", lambda x: x.sort(dim=1, stable=True)[0], tied(2, 11, 2))
    case("argsort", lambda x: (x / x * x).argsort(dim=0, descending=True, stable=True), tied(21, 3))
    case("top_k", lambda x: x.topk(3)[0], any_(2, 7))
    case("cumsum", lambda x: x.cumsum(1), any_(2, 7, 2))
    case("cumsum_bool", lambda x: x.cumsum(0), tied(9) > 0)


def einsum() -> None:
    cases: dict[str, tuple[str, list[tuple[int, ...]]]] = {
        "product": ("bij,bkj->kbi", [(2, 3, 4), (2, 5, 4)]),
        "chain": ("ij,jk,kl", [(2, 3), (3, 4), (4, 2)]),
        "diagonal": ("iji,k->kj", [(3, 2, 3), (4,)]),
        "ellipsis": ("...ij,...jA", [(2, 1, 3, 4), (5, 1, 2)]),
    }
    for name, (equation, shapes) in cases.items():
        case(
            f"einsum_{name}",
            lambda *x, e=equation: torch.einsum(e, *x),
            *(any_(*s) for s in shapes),
        )


def record() -> None:
    elementwise()
    views_and_indexing()
    reductions_and_products()
    arithmetic()
    joining_and_order()
    einsum()
