//! The table of ops that complex tensors have, each written in ops on real tensors.

use super::{functions, with_parts};
use crate::op::*;
use crate::ops::stack;
use crate::{Complex, Error, ErrorKind, Result, Scalar, Tensor};

/// The error for an op or a function that complex numbers don't have.
#[cold]
pub(crate) fn refusal() -> Error {
    let message = "it doesn't take complex numbers; use their `real`, `abs` or `view_as_real`";
    Error::new(ErrorKind::DType, message)
}

/// Runs a validated op, some of whose inputs or results are complex.
#[cold]
pub(crate) fn lowered(op: &dyn Op, inputs: &[&Tensor]) -> Result<Outputs> {
    use Primitive as P;
    let result = match (op.primitive(), inputs) {
        _ if treats_parts_alike(op) => return on_pairs(op, inputs),
        (Some(P::Full(op)), []) => full(op),
        (Some(P::Cast(&Cast { dtype })), [x]) if x.dtype().is_complex() => {
            return on_pairs(&Cast { dtype: dtype.real() }, inputs);
        }
        (Some(P::Cast(&Cast { dtype })), [x]) => {
            let real = x.cast(dtype.real())?;
            Tensor::complex(&real, &real.scalar(0)?)
        }
        (Some(P::Unary(Unary::Abs)), [z]) => functions::abs(z),
        (Some(P::Unary(Unary::Sign)), [z]) => functions::sign(z),
        (Some(P::Math(&function)), [z]) => functions::math(function, z),
        (Some(P::Binary(Binary::Mul)), [z, w]) => functions::product(z, w),
        (Some(P::Binary(Binary::Div)), [z, w]) => functions::quotient(z, w),
        (Some(P::Binary(Binary::Pow)), [z, w]) => functions::power(z, w),
        (Some(P::Compare(Compare::Eq)), [z, w]) => z.view_as_real()?.eq(w.view_as_real())?.min(-1),
        (Some(P::Compare(Compare::Ne)), [z, w]) => z.view_as_real()?.ne(w.view_as_real())?.max(-1),
        (Some(P::MatMul(op)), [a, b]) => matmul(op, a, b),
        _ if has_complex_parts(op) => return op.decompose(inputs)?.ok_or_else(refusal),
        _ => match (op.downcast_ref(), op.downcast_ref()) {
            (Some(view), _) => return on_pairs(&view_of_pairs(view), inputs),
            (_, Some(&Elementary { function })) => functions::elementary(function, inputs[0]),
            _ => Err(refusal()),
        },
    };
    Ok(result?.into())
}

/// Whether the op does the same to the real parts as to the imaginary ones, and leaves a further
/// last axis alone.
fn treats_parts_alike(op: &dyn Op) -> bool {
    use Primitive as P;
    match op.primitive() {
        Some(P::Unary(Unary::Neg) | P::Binary(Binary::Add | Binary::Sub)) => true,
        Some(P::Select(_) | P::Gather(_) | P::Scatter(_)) => true,
        Some(P::Reduce(op)) => op.reduction == Reduction::Sum,
        _ => op.is::<Concat>() || op.is::<Split>() || op.is::<CumSum>() || op.is::<Transfer>(),
    }
}

/// Whether the op is a composite whose decomposition holds for complex numbers too.
fn has_complex_parts(op: &dyn Op) -> bool {
    op.is::<Reduce>() || op.is::<Append>() || op.is::<Fused>() || op.is::<MaskNan>()
}

/// Applies a real op to the pairs of parts. A mask or an index serves both parts.
fn on_pairs(op: &dyn Op, inputs: &[&Tensor]) -> Result<Outputs> {
    let pairs = |x: &&Tensor| match x.dtype().is_complex() {
        true => x.view_as_real(),
        false => x.unsqueeze(-1)?.broadcast_to(with_parts(x.dims())),
    };
    let inputs = inputs.iter().map(pairs).collect::<Result<Vec<_>>>()?;
    apply(op, &Vec::from_iter(&inputs))?.iter().map(Tensor::view_as_complex).collect()
}

fn view_of_pairs(view: &View) -> View {
    match view {
        View::Reshape { shape } => View::Reshape { shape: with_parts(shape) },
        View::Broadcast { shape } => View::Broadcast { shape: with_parts(shape) },
        View::Permute { axes } => View::Permute { axes: [axes, &[axes.len()][..]].concat() },
        View::Slice { .. } | View::StopGradient => view.clone(),
    }
}

fn full(Full { value, spec }: &Full) -> Result<Tensor> {
    let Complex { re, im } = match *value {
        Scalar::Complex(value) => value,
        real => Complex::new(real.to_f64(), 0.0),
    };
    let part = Spec::new(&[], spec.dtype().real(), spec.device());
    let [real, imag] = [re, im].map(|value| run(&Full::new(value, part.clone()), &[]));
    stack([real?, imag?], 0)?.broadcast_to(with_parts(spec.dims()))?.view_as_complex()
}

/// One real product. Each `c + di` of the right factor becomes the block `[[c, d], [-d, c]]`, so
/// that the left factor and the result are used as they are stored.
fn matmul(op: &MatMul, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let ([c, d], batch) = (right.parts()?, &left.dims()[..left.rank() - 2]);
    let (rows, depth, columns) = (left.dim(-2)?, left.dim(-1)?, right.dim(-1)?);
    let blocks = stack([right.view_as_real()?, stack([(-d)?, c], -1)?], -3)?;
    let blocks = blocks.reshape([batch, &[depth * 2, columns * 2]].concat())?;
    let product = run(op, &[&left.view_as_real()?.flatten(-2)?, &blocks])?;
    product.reshape(with_parts(&[batch, &[rows, columns]].concat()))?.view_as_complex()
}
