//! Products, angles and distances between vectors.

use crate::error::ensure;
use crate::op::function;
use crate::{Axis, Keep, Result, Tensor, size};

/// With up to this many features, [`cdist`] subtracts every pair, which takes that many times the
/// memory of its result.
const MAX_SUBTRACTED: i64 = 16;

/// The Euclidean distance from each row of `a`, of `[…, n, features]`, to each row of `b`, of
/// `[…, m, features]`. The result is `[…, n, m]`, and its gradient at a distance of 0 is 0.
///
/// Above 16 features it uses a matrix product. In `f32`, a distance below about a thousandth of the
/// points' spread is then lost in rounding.
#[track_caller]
pub fn cdist(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    a.binary_formula("cdist", b, |a, b| {
        let fits = a.rank() >= 2 && b.rank() >= 2 && a.dim(-1)?.must_equal(b.dim(-1)?);
        ensure!(fits, Invalid, "it takes […, n, features] and […, m, features]");
        if a.dim(-1)? <= MAX_SUBTRACTED {
            return (a.unsqueeze(-2)? - b.unsqueeze(-3))?.norm(-1);
        }
        // Moving the points changes no distance, and near the origin fewer digits cancel.
        let constant = a.stop_gradient()?;
        let centre = constant.is_finite()?.select(&constant, 0)?.sum(Keep(-2))?;
        let centre = (centre / a.dim(-2)?.max(1))?;
        let (a, b) = ((a - &centre)?, (b - &centre)?.transpose(-2, -1)?);
        let squares = (a.square()?.sum(Keep(-1))? + b.square()?.sum(Keep(-2)))?;
        (squares - a.matmul(&b)? * 2)?.relu()?.root(2.0)
    })
}

/// The cosine of the angle between the vectors that lie along one axis of `a` and `b`, which
/// broadcast. A norm below 10⁻⁸ counts as that.
#[track_caller]
pub fn cosine_similarity(a: &Tensor, b: &Tensor, axis: impl Axis) -> Result<Tensor> {
    a.binary_formula("cosine_similarity", b, |a, b| {
        let shape = size::broadcast(a.dims(), b.dims())?;
        let [a, b] = [a, b].map(|x| x.broadcast_to(&shape)?.normalize(axis, 1e-8));
        (a? * b)?.sum(axis)
    })
}

/// Products besides [`matmul`](Self::matmul).
impl Tensor {
    /// The matrix of each element of this vector times each element of another.
    #[track_caller]
    pub fn outer(&self, other: &Self) -> Result<Self> {
        function("outer", &[self, other], || {
            ensure!(self.rank() == 1 && other.rank() == 1, Invalid, "it takes two vectors");
            self.unsqueeze(1)? * other
        })
    }

    /// The cross product of the vectors of three elements that lie along one axis of two tensors, which
    /// broadcast.
    #[track_caller]
    pub fn cross(&self, other: &Self, axis: impl Axis) -> Result<Self> {
        function("cross", &[self, other], || {
            let fits = self.rank() == other.rank()
                && self.dim(axis)?.must_equal(3)
                && other.dim(axis)?.must_equal(3);
            ensure!(fits, Invalid, "both must have the same rank, and 3 elements along the axis");
            let term = |a: &Self, b: &Self| a.roll(axis, -1)? * b.roll(axis, 1);
            term(self, other)? - term(other, self)
        })
    }

    /// The Kronecker product of two tensors of one rank: a copy of `other` for each element of this,
    /// times that element.
    #[track_caller]
    pub fn kron(&self, other: &Self) -> Result<Self> {
        function("kron", &[self, other], || {
            ensure!(self.rank() == other.rank(), Invalid, "both must have the same rank");
            let blocks = Vec::from_iter(self.dims().iter().flat_map(|&len| [len, 1.into()]));
            let within = Vec::from_iter(other.dims().iter().flat_map(|&len| [1.into(), len]));
            let shape = Vec::from_iter(self.dims().iter().zip(other.dims()).map(|(&a, &b)| a * b));
            (self.reshape(blocks)? * other.reshape(within))?.reshape(shape)
        })
    }
}
