//! Giving a placeholder other formulas for the same sizes.

use overdub_core::context::Outputs;
use overdub_core::op::{Batch, Derivative, Forward, Op, Spec, apply, exactly};
use overdub_core::size::{self, Size};
use overdub_core::{Result, Tensor, ensure};

/// Returns `x` with the symbolic sizes `dims`. The caller knows that they equal its sizes at run
/// time, although the formulas don't show it.
pub(crate) fn renamed(x: &Tensor, dims: &[Size]) -> Result<Tensor> {
    apply(&Rename(dims.to_vec()), &[x])?.one()
}

/// An identity op that gives its input other symbolic sizes. With an empty list, it only serves to
/// bind the symbols of its result.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rename(Vec<Size>);

impl Op for Rename {
    fn name(&self) -> &str {
        "rename"
    }

    fn takes_complex(&self) -> bool {
        true
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [x] = exactly(inputs)?;
        Ok(if self.0.is_empty() { Spec::like(x) } else { Spec::sized(&self.0, x) }.into())
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        let mut op = self.clone();
        size::replace_all(&mut op.0, replace);
        Some(Box::new(op))
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let (found, expected) = (inputs[0].dims(), &self.0[..]);
        ensure!(
            expected.is_empty() || found == expected,
            Guard,
            "{found:?} was taken to be {expected:?}"
        );
        Ok(Some(inputs[0].clone().into()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let [dims] = forward.inputs()?.map(|x| x.dims().to_vec());
        Ok(Some(Derivative::new().input(0, move |gradient| renamed(gradient, &dims))))
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        let dims =
            if self.0.is_empty() { Vec::new() } else { [&[batch.size()], &self.0[..]].concat() };
        batch.leading(&Self(dims), ..)
    }
}
