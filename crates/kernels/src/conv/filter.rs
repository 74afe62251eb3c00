//! A convolution's weights, and the packed forms of them that are kept between calls.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::{Algorithm, Pass, Problem, stencil};
use crate::gemm::{Matrix, Packing, Precision};
use crate::{Buffer, Float, Result};

/// The most packed forms that one filter keeps. A further one replaces the oldest.
const MAX_FORMS: usize = 4;

/// The weights of a convolution: `[depth, height, width, in_channels / groups, out_channels]`, less
/// any unused axis.
#[derive(Debug)]
pub struct Filter<'a, T> {
    weights: Weights<'a, T>,
    /// A cached answer: the number of output channels assumed, and whether the weights are a
    /// stencil.
    is_stencil: OnceLock<(usize, bool)>,
}

#[derive(Debug)]
enum Weights<'a, T> {
    Borrowed(&'a [T]),
    Kept(Buffer<T>, Mutex<Vec<(Form, Arc<Buffer<T>>)>>),
}

/// The cache key of packed weights: all that they depend on, which excludes batch and image size.
#[derive(Debug, PartialEq)]
pub(super) struct Form {
    pass: Pass,
    algorithm: Algorithm,
    precision: Precision,
    channels: [usize; 3],
    axes: [[usize; 5]; 3],
}

impl Form {
    pub(super) fn new(
        problem: &Problem,
        pass: Pass,
        algorithm: Algorithm,
        precision: Precision,
    ) -> Self {
        let axes =
            problem.axes.map(|a| [a.size, a.stride, a.dilation, a.before, a.stride.min(a.input)]);
        Self {
            pass,
            algorithm,
            precision,
            channels: [problem.in_channels, problem.out_channels, problem.groups],
            axes,
        }
    }
}

impl<'a, T: Float> Filter<'a, T> {
    /// Borrows weights that each call packs or transforms anew. This suits training, where they
    /// change.
    pub fn new(weights: &'a [T]) -> Self {
        Self { weights: Weights::Borrowed(weights), is_stencil: OnceLock::new() }
    }

    /// Copies the weights into a filter that caches their packed or transformed form for later
    /// calls.
    pub fn kept(weights: &[T]) -> Result<Self> {
        let mut copy = Buffer::new(weights.len())?;
        copy.copy_from_slice(weights);
        Ok(Self { weights: Weights::Kept(copy, Mutex::default()), is_stencil: OnceLock::new() })
    }

    pub(super) fn weights(&self) -> &[T] {
        match &self.weights {
            Weights::Borrowed(weights) => weights,
            Weights::Kept(weights, _) => weights,
        }
    }

    pub(super) fn is_kept(&self) -> bool {
        matches!(self.weights, Weights::Kept(..))
    }

    /// Returns whether the weights are a stencil. That can read every weight, so the answer is
    /// cached.
    pub(super) fn is_stencil(&self, out_channels: usize) -> bool {
        let examine = || stencil::is_stencil(self.weights(), out_channels);
        match *self.is_stencil.get_or_init(|| (out_channels, examine())) {
            (channels, answer) if channels == out_channels => answer,
            _ => examine(),
        }
    }

    /// Packs the weights as one matrix, with a column for each output channel, or for an input
    /// gradient as its transpose.
    pub(super) fn as_packed_matrix(
        &self,
        problem: &Problem,
        pass: Pass,
        precision: Precision,
    ) -> Result<(Packing, Arc<Buffer<T>>)> {
        let (weights, outputs) = (self.weights(), problem.out_channels);
        let matrix = Matrix::with_pitch(weights, weights.len() / outputs, outputs, outputs);
        let matrix = if pass == Pass::Forward { matrix } else { matrix.transposed() };
        let precision = precision.for_product::<T>(matrix.rows, matrix.columns);
        let packing = Packing::new::<T>(matrix.rows, matrix.columns).at(precision);
        let form = Form::new(problem, pass, Algorithm::Pointwise, precision);
        Ok((packing, self.packed(form, || packing.pack_matrix(matrix))?))
    }

    pub(super) fn packed(
        &self,
        form: Form,
        pack: impl FnOnce() -> Result<Buffer<T>>,
    ) -> Result<Arc<Buffer<T>>> {
        let Weights::Kept(_, forms) = &self.weights else { return pack().map(Arc::new) };
        let mut forms = forms.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, packed)) = forms.iter().find(|(kept, _)| *kept == form) {
            return Ok(Arc::clone(packed));
        }
        let packed = Arc::new(pack()?);
        forms.truncate(MAX_FORMS - 1);
        forms.insert(0, (form, Arc::clone(&packed)));
        Ok(packed)
    }
}
