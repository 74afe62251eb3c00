//! Describes tensors and windows to cuDNN, which needs no GPU for that.
//!
//! cuDNN is given only the padding before each axis. If its output then has the size of ours, its
//! windows are the same as ours.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Deref;

use overdub_core::op::Steps;
use overdub_core::ops::Conv;
use overdub_core::{DType, Result, ensure};

use super::Layout;
use crate::bindings::cudnn::*;
use crate::bindings::{Handle, Owned, Symbol, call};
use crate::discovery::Loaded;
use crate::driver::int;

pub(super) type Api = &'static Loaded<Functions>;

/// A descriptor of the legacy API. It is only read after it is built, so threads may share it.
pub(super) struct Descriptor(Owned);

impl Deref for Descriptor {
    type Target = Owned;

    fn deref(&self) -> &Owned {
        &self.0
    }
}

/// The type that sums are kept in.
fn wide(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}

pub(super) fn kind(dtype: DType) -> cudnnDataType_t {
    match dtype {
        DType::F64 => CUDNN_DATA_DOUBLE,
        DType::F16 => CUDNN_DATA_HALF,
        DType::BF16 => CUDNN_DATA_BFLOAT16,
        _ => CUDNN_DATA_FLOAT,
    }
}

/// Converts `values` to C integers, padded with `filler` to `least` entries. cuDNN takes two or
/// three spatial axes, so a 1D signal gains a second.
fn ints(values: &[usize], least: usize, filler: usize) -> Result<Vec<c_int>> {
    ensure!(values.len() <= least + 1, Unsupported, "cuDNN takes up to three spatial axes");
    let fillers = std::iter::repeat_n(&filler, least.saturating_sub(values.len()));
    values.iter().chain(fillers).map(|&value| int(value)).collect()
}

impl Descriptor {
    fn new(
        api: Api,
        create: Symbol<unsafe extern "C" fn(*mut Handle) -> cudnnStatus_t>,
        destroy: Symbol<unsafe extern "C" fn(Handle) -> cudnnStatus_t>,
    ) -> Result<Self> {
        // SAFETY: The call writes one handle, and each caller passes its kind's destructor.
        unsafe { Owned::new(destroy, |out| api.check(create.name, create.get()?(out))) }.map(Self)
    }

    pub(super) fn tensor(api: Api, shape: &[usize], layout: Layout, dtype: DType) -> Result<Self> {
        int(shape.iter().product())?;
        let descriptor =
            Self::new(api, api.cudnnCreateTensorDescriptor, api.cudnnDestroyTensorDescriptor)?;
        let shape = [shape, &[1; 2][..4usize.saturating_sub(shape.len())]].concat();
        let (strides, shape) = (ints(&layout.strides(&shape), 4, 1)?, ints(&shape, 4, 1)?);
        let (kind, rank) = (kind(dtype), shape.len() as c_int);
        // SAFETY: `shape` and `strides` both have `rank` entries.
        unsafe {
            call!(
                api,
                cudnnSetTensorNdDescriptor(
                    descriptor.handle,
                    kind,
                    rank,
                    shape.as_ptr(),
                    strides.as_ptr()
                )
            )
        }?;
        Ok(descriptor)
    }

    pub(super) fn filter(api: Api, shape: &[usize], layout: Layout, dtype: DType) -> Result<Self> {
        let descriptor =
            Self::new(api, api.cudnnCreateFilterDescriptor, api.cudnnDestroyFilterDescriptor)?;
        let format = if layout == Layout::RowMajor { CUDNN_TENSOR_NCHW } else { CUDNN_TENSOR_NHWC };
        let (kind, shape) = (kind(dtype), ints(shape, 4, 1)?);
        // SAFETY: The rank that is passed is the length of `shape`.
        unsafe {
            call!(
                api,
                cudnnSetFilterNdDescriptor(
                    descriptor.handle,
                    kind,
                    format,
                    shape.len() as c_int,
                    shape.as_ptr()
                )
            )
        }?;
        Ok(descriptor)
    }

    /// Creates a convolution descriptor. It fails unless cuDNN's output for `x` and `w` has the
    /// shape `output`.
    pub(super) fn convolution(
        api: Api,
        options: &Conv,
        (dtype, math): (DType, cudnnMathType_t),
        [x, w]: [&Self; 2],
        output: &[usize],
    ) -> Result<Self> {
        let descriptor = Self::new(
            api,
            api.cudnnCreateConvolutionDescriptor,
            api.cudnnDestroyConvolutionDescriptor,
        )?;
        let Steps { stride, dilation, before, .. } = options.steps(output.len() - 2)?;
        let steps = [ints(&stride, 2, 1)?, ints(&dilation, 2, 1)?, ints(&before, 2, 0)?];
        let [stride, dilation, before] = steps.each_ref().map(Vec::as_ptr);
        let (axes, compute, ours) =
            (steps[0].len() as c_int, kind(wide(dtype)), ints(output, 4, 1)?);
        let mut theirs = vec![0; ours.len()];
        // SAFETY: The lists have `axes` entries, and each descriptor is of the kind that its call
        // expects.
        unsafe {
            let mode = CUDNN_CROSS_CORRELATION;
            call!(
                api,
                cudnnSetConvolutionNdDescriptor(
                    descriptor.handle,
                    axes,
                    before,
                    stride,
                    dilation,
                    mode,
                    compute
                )
            )?;
            call!(
                api,
                cudnnSetConvolutionGroupCount(descriptor.handle, int(options.group_count())?)
            )?;
            call!(api, cudnnSetConvolutionMathType(descriptor.handle, math))?;
            call!(
                api,
                cudnnGetConvolutionNdForwardOutputDim(
                    descriptor.handle,
                    x.handle,
                    w.handle,
                    theirs.len() as c_int,
                    theirs.as_mut_ptr()
                )
            )?;
        }
        ensure!(theirs == ours, Unsupported, "cuDNN's output would be {theirs:?}, not {ours:?}");
        Ok(descriptor)
    }
}
