//! Matrix products.

use crate::error::{InOp, ensure};
use crate::identity::identified_by_value;
use crate::op::{
    Batch, Derivative, Epilogue, Forward, Fused, Op, Outputs, Precision, Spec, exactly, run,
};
use crate::size::{self, Sizes};
use crate::{Result, Tensor};

/// The primitive product of `[…, m, k]` and `[…, k, n]`, whose leading axes are the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct MatMul {
    /// Whether the product of 16-bit factors stays in the `f32` that it is summed in. A back end that
    /// declines this is sent the factors as `f32`.
    pub promotes: bool,
    /// How exactly `f32` factors are taken. Its derivatives inherit that.
    pub precision: Precision,
}

impl MatMul {
    /// The product whose result has its factors' type.
    pub const PLAIN: Self = Self { promotes: false, precision: Precision::Full };

    /// `a × b`, for factors with the same leading axes, as `f32` if they have 16 bits.
    pub(crate) fn promoting(a: &Tensor, b: &Tensor) -> Result<Tensor> {
        run(&Self { promotes: a.dtype().is_half(), ..Self::PLAIN }, &[a, b])
    }
}

impl Op for MatMul {
    identified_by_value!();

    fn name(&self) -> &str {
        "matmul"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [a, b] = exactly(inputs)?;
        let batch = check(a, b)?;
        let alike = a.rank() == batch.len() + 2 && b.rank() == a.rank();
        let alike = alike && size::must_match(&a.dims()[..batch.len()], &b.dims()[..batch.len()]);
        ensure!(alike, Invalid, "both must be matrices, with the same leading axes");
        let shape = size::resized(a.dims(), a.rank() - 1, b.dim(-1)?);
        let dtype = if self.promotes { a.dtype().promoted() } else { a.dtype() };
        Ok(Spec::with_dims(&shape, dtype, a.device()).into())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        if !self.promotes {
            return Ok(None);
        }
        Ok(Some(inputs[0].promoted()?.matmul(&inputs[1].promoted()?)?.into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        if self.promotes {
            return Ok(None);
        }
        Ok(Some(self.backward_rules(forward.inputs()?).bilinear()))
    }

    /// With a shared matrix, the samples make one tall product, which gives that matrix its gradient
    /// in one piece.
    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        let [a, b] = exactly(batch.inputs())?;
        match [a.rank(), b.rank()] {
            [3, 2] => batch.merged(self, ..1),
            [2, 3] => {
                // The product is transposed, so that the samples lie along the rows.
                let (samples, depth, columns) = (b.dims()[0], b.dims()[1], b.dims()[2]);
                let rows = b.transpose(1, 2)?.reshape([samples * columns, depth])?;
                let product = run(self, &[&rows, &a.transpose(0, 1)?])?;
                Ok(Some(product.reshape([samples, columns, a.dims()[0]])?.transpose(1, 2)?.into()))
            }
            _ => batch.leading(self, ..),
        }
    }
}

impl MatMul {
    pub(super) fn backward_rules(self, [a, b]: [Tensor; 2]) -> Derivative {
        // A linear layer's `b` is its weight's transpose. A GPU must have the gradient in that layout
        // too, to update the weight at full speed.
        let is_swapped = b.device().generates_kernels()
            && !b.storage().is_placeholder()
            && matches!(*b.strides(), [1, columns] if columns > 1);
        let rule = Derivative::new().input(0, move |dy| run(&self, &[dy, &b.transpose(-1, -2)?]));
        rule.input(1, move |dy| match is_swapped {
            true => run(&self, &[&dy.transpose(0, 1)?, &a])?.transpose(0, 1),
            false => run(&self, &[&a.transpose(-1, -2)?, dy]),
        })
    }
}

/// Checks two factors, and returns the shape that their batch axes broadcast to.
fn check(a: &Tensor, b: &Tensor) -> Result<Sizes> {
    a.expect_float_or_complex()?;
    b.expect_dtype(a.dtype())?;
    ensure!(a.rank() > 0 && b.rank() > 0, Invalid, "each factor needs at least one axis");
    let (a_batch, b_batch) = (a.rank().saturating_sub(2), b.rank().saturating_sub(2));
    let (left, right) = (a.dims()[a.rank() - 1], b.dims()[b_batch]);
    ensure!(left.must_equal(right), Invalid, "the inner sizes {left} and {right} differ");
    size::broadcast(&a.dims()[..a_batch], &b.dims()[..b_batch])
}

impl Tensor {
    /// The matrix product of floats over the last two axes. The others broadcast.
    /// A vector is a row on the left and a column on the right, and the result lacks that axis.
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        let batch = check(self, other).in_op("matmul", &[self, other])?;
        match (self.dims(), other.dims()) {
            ([_, _], [_, _]) => run(&MatMul::PLAIN, &[self, other]),
            (_, [_]) => self.matmul(&other.unsqueeze(1)?)?.squeeze(-1),
            ([_], _) => self.unsqueeze(0)?.matmul(other)?.squeeze(-2),
            // One tall product is faster than a batch, and gives `other` its gradient in one piece.
            ([rows @ .., depth], [_, columns]) => {
                let product = self.reshape([size::product(rows), *depth])?.matmul(other)?;
                product.reshape([rows, &[*columns]].concat())
            }
            (a, b) => {
                let a = self.broadcast_to([&batch, &a[a.len() - 2..]].concat())?;
                let b = other.broadcast_to([&batch, &b[b.len() - 2..]].concat())?;
                run(&MatMul::PLAIN, &[&a, &b])
            }
        }
    }
}

/// `x × weightᵀ + bias`, for `x` of `[…, inputs]`, `weight` of `[outputs, inputs]` and `bias` of
/// `[outputs]`.
#[track_caller]
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let check = || {
        ensure!(weight.rank() == 2, Invalid, "the weight must be [outputs, inputs]");
        let inputs = weight.dims()[1];
        let fits = x.dims().last().is_some_and(|features| features.must_equal(inputs));
        ensure!(fits, Invalid, "the weight takes {inputs} features along the input's last axis");
        x.expect_dtype(weight.dtype())?;
        bias.map_or(Ok(()), |bias| bias.expect("the bias", &weight.dims()[..1], x))
    };
    check().in_op("linear", &[x, weight])?;
    let (weight, leading) = (weight.transpose(0, 1)?, &x.dims()[..x.rank() - 1]);
    let Some(bias) = bias else { return x.matmul(&weight) };
    let rows = x.reshape([size::product(leading), weight.dims()[0]])?;
    run(&Fused::matmul(Epilogue::BIAS), &[&rows, &weight, bias])?
        .reshape([leading, bias.dims()].concat())
}
