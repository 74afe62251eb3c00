//! Tests our descriptors against NVIDIA's own cuDNN, which checks them without a GPU.

use overdub_core::op::ConvPass;
use overdub_core::ops::{self, Conv};
use overdub_core::{DType, ErrorKind, Result, Tensor};

use super::Layout;
use super::descriptors::Api;
use super::pass::Pass;
use super::problem::Problem;
use crate::bindings::headers::downloaded;
use crate::discovery::cudnn_in;

/// Returns each combination of type and layout that we give to this version of cuDNN.
fn forms(api: Api) -> impl Iterator<Item = (DType, Layout)> {
    let is_new = api.version.major >= 8;
    let dtypes =
        [DType::F32, DType::F64, DType::F16].into_iter().chain(is_new.then_some(DType::BF16));
    dtypes.flat_map(|dtype| [Layout::RowMajor, Layout::ChannelsLast].map(|layout| (dtype, layout)))
}

/// Asserts that a descriptor is made only if cuDNN's output has the shape that the CPU gave. In the
/// cases that aren't marked as accepted, cuDNN's shape differs.
fn assert_accepts(folder: &str, major: u32) -> Result<()> {
    let api: Api = Box::leak(Box::new(cudnn_in(&downloaded(folder))?));
    assert_eq!(api.version.major, major);
    let ones = |shape| Tensor::ones(shape, DType::F32);
    let assert_as = |outcome: Result<()>, is_accepted: bool, case: String| match outcome {
        Ok(()) => assert!(is_accepted, "{case}"),
        Err(error) => assert!(
            !is_accepted
                && error.kind() == ErrorKind::Unsupported
                && error.to_string().contains("output would be"),
            "{case}: {error}"
        ),
    };

    let convolutions: [(&[usize], &[usize], _, _); 8] = [
        (&[2, 3, 224, 224], &[64, 3, 7, 7], Conv::new().stride(2).padding(3), true),
        (&[1, 64, 1, 1], &[8, 64, 1, 1], Conv::new(), true),
        (
            &[2, 6, 10, 9],
            &[8, 3, 3, 2],
            Conv::new().stride([2, 3]).dilation([2, 1]).groups(2),
            true,
        ),
        (&[4, 5, 30, 30], &[5, 1, 3, 3], Conv::new().groups(5).padding(1), true),
        (&[2, 4, 23], &[6, 4, 4], Conv::new().stride(4).dilation(2).padding(5), true),
        (&[1, 2, 4, 5, 6], &[3, 2, 2, 3, 2], Conv::new().padding([0, 1, 1]), true),
        (&[1, 2, 8, 8], &[3, 2, 3, 3], Conv::new().stride(2).uneven_padding(1, 0), true),
        (&[1, 2, 8, 8], &[3, 2, 3, 3], Conv::new().stride(2).uneven_padding(0, 1), false),
    ];
    for (x, w, options, is_accepted) in convolutions {
        let y = ops::conv(&ones(x)?, &ones(w)?, &options)?;
        for ((dtype, layout), uses_tensor_cores) in
            forms(api).flat_map(|form| [(form, false), (form, true)])
        {
            let (shapes, options) = ([x, w, y.shape()].map(<[_]>::to_vec), options.clone());
            let (pass, is_deterministic, workspace_limit) = (ConvPass::Forward, false, 0);
            let problem = Problem {
                pass,
                options,
                shapes,
                dtype,
                layout,
                uses_tensor_cores,
                is_deterministic,
                workspace_limit,
            };
            assert_as(
                Pass::new(api, &problem, uses_tensor_cores).map(drop),
                is_accepted,
                problem.to_string(),
            );
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs what tools/get-cuda downloads"]
fn cudnn_9_accepts_our_descriptors_and_has_our_output_sizes() -> Result<()> {
    assert_accepts("cudnn9-cuda12/nvidia/cudnn/lib", 9)
}

#[test]
#[ignore = "needs what tools/get-cuda --all downloads"]
fn slow_cudnn_7_and_8_do_too() -> Result<()> {
    assert_accepts("cudnn7-cuda9/lib", 7)?;
    assert_accepts("cudnn8-cuda11/nvidia/cudnn/lib", 8)
}
