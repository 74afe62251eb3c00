//! cuDNN's calls for one pass of a convolution. The three passes' functions have the same form: two
//! operands, the convolution descriptor (the "window"), and a result.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use overdub_core::Result;
use overdub_core::op::ConvPass;

use super::descriptors::{Api, Descriptor};
use super::problem::Problem;
use crate::bindings::cudnn::{Performance, cudnnHandle_t};
use crate::bindings::{Handle, output};
use crate::driver::overwriting;

/// Room for every algorithm, with and without tensor cores.
const ROOM: usize = 32;

/// Calls whichever of the three functions belongs to the pass.
macro_rules! call_for {
    ($pass:expr, [$forward:ident, $input:ident, $weight:ident]($($argument:expr),* $(,)?)) => {{
        let api = $pass.api;
        let symbol = match $pass.problem.pass {
            ConvPass::Forward => api.$forward,
            ConvPass::InputGrad => api.$input,
            ConvPass::WeightGrad => api.$weight,
        };
        api.check(symbol.name, symbol.get()?($($argument),*))
    }};
}

/// A problem with its descriptors.
pub(super) struct Pass {
    api: Api,
    problem: Problem,
    /// The descriptors of the input, the weight, the output and the window.
    descriptors: [Descriptor; 4],
}

/// Addresses on the device: the two operands in cuDNN's order, the result, and a workspace with its bytes.
#[derive(Clone, Copy)]
pub(super) struct Memory(pub(super) [*mut c_void; 4], pub(super) usize);

fn results(
    get: impl FnOnce(c_int, *mut c_int, *mut Performance) -> Result<()>,
) -> Result<Vec<Performance>> {
    let mut all = vec![Performance::default(); ROOM];
    let count = output(|count| get(ROOM as c_int, count, all.as_mut_ptr()))?;
    all.truncate(count.try_into().unwrap_or_default());
    Ok(all)
}

impl Pass {
    pub(super) fn new(api: Api, problem: &Problem, on_tensor_cores: bool) -> Result<Self> {
        let &Problem { ref options, shapes: [ref x, ref w, ref output], dtype, layout, .. } =
            problem;
        let [x, y] = [x, output].map(|shape| Descriptor::tensor(api, shape, layout, dtype));
        let (x, w) = (x?, Descriptor::filter(api, w, layout, dtype)?);
        let math = problem.math(on_tensor_cores, api.version.major);
        let window = Descriptor::convolution(api, options, (dtype, math), [&x, &w], output)?;
        Ok(Self { api, problem: problem.clone(), descriptors: [x, w, y?, window] })
    }

    /// Returns the descriptors of the two operands, the window and the result, in cuDNN's order.
    fn handles(&self) -> [Handle; 4] {
        let [x, w, y, window] = self.descriptors.each_ref().map(|descriptor| descriptor.handle);
        match self.problem.pass {
            ConvPass::Forward => [x, w, window, y],
            ConvPass::InputGrad => [w, y, window, x],
            ConvPass::WeightGrad => [x, y, window, w],
        }
    }

    /// Returns cuDNN's suggested algorithms, starting with the one that it expects to be fastest.
    pub(super) fn suggestions(&self, dnn: cudnnHandle_t) -> Result<Vec<Performance>> {
        let [a, b, window, c] = self.handles();
        // SAFETY: The call writes at most `room` results.
        results(|room, count, all| unsafe {
            call_for!(
                self,
                [
                    cudnnGetConvolutionForwardAlgorithm_v7,
                    cudnnGetConvolutionBackwardDataAlgorithm_v7,
                    cudnnGetConvolutionBackwardFilterAlgorithm_v7
                ](dnn, a, b, window, c, room, count, all)
            )
        })
    }

    pub(super) fn workspace_bytes(&self, dnn: cudnnHandle_t, algorithm: c_int) -> Result<usize> {
        let [a, b, window, c] = self.handles();
        // SAFETY: The call writes one size.
        output(|bytes| unsafe {
            call_for!(
                self,
                [
                    cudnnGetConvolutionForwardWorkspaceSize,
                    cudnnGetConvolutionBackwardDataWorkspaceSize,
                    cudnnGetConvolutionBackwardFilterWorkspaceSize
                ](dnn, a, b, window, c, algorithm, bytes)
            )
        })
    }

    /// Times the algorithms, and returns them with the fastest first.
    ///
    /// # Safety
    /// The memory must be as the problem describes it.
    pub(super) unsafe fn measure(
        &self,
        dnn: cudnnHandle_t,
        memory: Memory,
    ) -> Result<Vec<Performance>> {
        let ([a, b, window, c], Memory([a_data, b_data, c_data, workspace], bytes)) =
            (self.handles(), memory);
        // SAFETY: The caller vouches for the memory, and the call writes at most `room` results.
        results(|room, count, all| unsafe {
            call_for!(
                self,
                [
                    cudnnFindConvolutionForwardAlgorithmEx,
                    cudnnFindConvolutionBackwardDataAlgorithmEx,
                    cudnnFindConvolutionBackwardFilterAlgorithmEx
                ](
                    dnn, a, a_data, b, b_data, window, c, c_data, room, count, all, workspace, bytes
                )
            )
        })
    }

    /// # Safety
    /// The memory must be as the problem describes it.
    pub(super) unsafe fn run(
        &self,
        dnn: cudnnHandle_t,
        algorithm: c_int,
        memory: Memory,
    ) -> Result<()> {
        let ([a, b, window, c], Memory([a_data, b_data, c_data, workspace], bytes)) =
            (self.handles(), memory);
        let [one, zero] = overwriting(self.problem.dtype);
        // SAFETY: The caller vouches for the memory.
        unsafe {
            call_for!(
                self,
                [
                    cudnnConvolutionForward,
                    cudnnConvolutionBackwardData,
                    cudnnConvolutionBackwardFilter
                ](
                    dnn, one, a, a_data, b, b_data, window, algorithm, workspace, bytes, zero, c,
                    c_data,
                )
            )
        }
    }
}
