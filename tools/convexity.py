"""Prints CVXPY's verdicts and its optimum of a lasso, for the tests of `contexts::convexity`.

python tools/convexity.py > crates/overdub/tests/fixtures/cvxpy.txt
"""

import cvxpy as cp
import numpy as np

x = cp.Variable(4)
A = np.sin(np.arange(12.0) ** 2).reshape(3, 4)
b = np.array([1.0, -2.0, 0.5])

EXPRESSIONS = {
    "affine": A @ x + b,
    "square": cp.square(x),
    "least squares": cp.sum(cp.square(A @ x - b)),
    "norm": cp.norm(A @ x - b),
    "l1": cp.sum(cp.abs(x)),
    "max": cp.max(x),
    "min": cp.min(A @ x),
    "exp": cp.exp(x),
    "log": cp.log(x),
    "sqrt": cp.sqrt(x),
    "logsumexp": cp.log_sum_exp(A @ x),
    "softplus": cp.logistic(x),
    "hinge": cp.sum(cp.pos(1 - A @ x)),
    "negated norm": -cp.norm(x),
    "exp of square": cp.exp(cp.square(x)),
    "exp of negated square": cp.exp(-cp.square(x)),
    "square of relu": cp.square(cp.pos(x)),
    "square of a shifted square": cp.square(cp.square(x) - 1),
    "square of negated exp": cp.square(-cp.exp(x)),
    "log of min": cp.log(cp.minimum(x, 2)),
    "log of abs": cp.log(cp.abs(x)),
    "sqrt of log": cp.sqrt(cp.log(x)),
    "convex less concave": cp.exp(x) - cp.log(x),
    "convex less convex": cp.exp(x) - cp.square(x),
    "product": cp.multiply(x, x + 1),
    "mixed weights": A @ cp.exp(x),
    "positive weights": np.abs(A) @ cp.exp(x),
    "maximum of convex": cp.maximum(cp.abs(x), -cp.sqrt(x)),
    "fourth power": cp.power(x, 4),
    "inverse of sqrt": cp.inv_pos(cp.sqrt(x)),
}

print(f"# CVXPY {cp.__version__}")
for name, expression in EXPRESSIONS.items():
    print(f"{name}: {expression.curvature} {expression.sign}".lower())

weights = cp.Variable(8)
features = np.sin(np.arange(160.0) ** 2).reshape(20, 8)
targets = 3 * features[:, 0] - 2 * features[:, 3] + 0.1 * np.cos(np.arange(20.0))
loss = cp.sum_squares(features @ weights - targets) / 2 + cp.norm1(weights)
print(f"lasso: {cp.Problem(cp.Minimize(loss)).solve(solver=cp.CLARABEL):.8f}")
