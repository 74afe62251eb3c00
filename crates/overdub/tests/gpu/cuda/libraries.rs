//! What is asked of cuBLAS and cuDNN, and what is done when they decline or can't be trusted.

use overdub::op::{BatchNorm, Normalize, apply};
use overdub::ops::{self, Attend, Conv, Pool};
use overdub::prelude::*;
use overdub::{ErrorKind, gpu};

use super::machine::{Calls, Machine};
use super::{assert_agrees, cuda, dropped, normal};

const CONVOLUTION: &str = "cudnnConvolution";

/// A 3×3 convolution with its gradients.
fn convolve(dtype: DType) -> Result<Calls> {
    let inputs = normal([&[2, 3, 6, 7], &[4, 3, 3, 3]], dtype);
    Calls::of(|| {
        assert_agrees(&cuda(), &inputs, |x| ops::conv(&x[0], &x[1], &Conv::new().padding(1)))
    })
}

/// How the forward pass, the input's gradient and the weight's gradient ran.
fn algorithms(calls: &Calls) -> [&str; 3] {
    ["Forward ", "BackwardData ", "BackwardFilter "].map(|pass| {
        calls.details(&format!("{CONVOLUTION}{pass}")).last().copied().unwrap_or_default()
    })
}

fn batch_norm(x: &[Tensor]) -> Result<Tensor> {
    Ok(apply(&BatchNorm::new(Normalize::new(1e-5)), &Vec::from_iter(x))?[0].clone())
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn tf32_is_used_only_on_request() {
    Machine::whole().run(|| {
        let x = Tensor::full([1, 64, 8, 8], 1.0 + 2f64.powi(-12), DType::F32)?.to(&cuda())?;
        let identity = Tensor::eye(64, DType::F32)?.to(&cuda())?;
        let both = || {
            let convolved = ops::conv(&x, &identity.reshape([64, 64, 1, 1])?, &Conv::new())?;
            let multiplied = x.reshape([64, 64])?.matmul(&identity)?;
            Result::<_>::Ok([convolved.max(..)?.item::<f32>()?, multiplied.max(..)?.item()?])
        };
        assert_eq!(
            [both()?, gpu::tf32(both)?, both()?],
            [[1.000_244_1; 2], [1.0; 2], [1.000_244_1; 2]]
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn sixteen_bits_go_to_tensor_cores_and_stay_channels_last() {
    Machine::whole().run(|| {
        for dtype in [DType::F16, DType::BF16] {
            let expected = ["plain", "racing", "racing"]
                .map(|pass| format!("{pass} tensor_cores channels_last"));
            assert_eq!(algorithms(&convolve(dtype)?), expected);
            let [x, w, scale, m] =
                normal([&[2, 3, 6, 7], &[4, 3, 3, 3], &[4], &[5, 5]], dtype).to(&cuda())?;
            let y = ops::conv_with_bias(&x, &w, Some(&scale), &Conv::new())?;
            let y = (batch_norm(&[y.clone(), scale.clone(), scale])?.relu() + y)?;
            assert_eq!(ops::max_pool(&y, &Pool::new(2).dilation(2))?.strides()[1], 1);
            assert_eq!(Calls::of(|| m.matmul(&m))?.details("gemm ").last(), Some(&"tensor_cores"));
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn an_algorithm_is_asked_for_once_and_keeps_to_its_limits() {
    Machine::whole().run(|| {
        let [first, second] = [convolve(DType::F32)?, convolve(DType::F32)?];
        // Each pass asks once for its trial too.
        assert_eq!([&first, &second].map(|calls| calls.count("cudnnGetConvolution")), [6, 0]);
        assert_eq!(algorithms(&second), ["winograd"; 3]);
        assert_eq!(
            algorithms(&gpu::workspace_limit(1 << 19, || convolve(DType::F32))?),
            ["fft"; 3]
        );
        let lean = || gpu::workspace_limit(0, || convolve(DType::F32));
        assert_eq!(algorithms(&lean()?), ["plain", "racing", "racing"]);
        assert_eq!(algorithms(&gpu::deterministic(lean)?), ["plain"; 3]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn without_room_for_a_workspace_the_next_algorithm_runs_unless_bits_must_repeat() {
    // cuBLAS takes 32 MiB of this, which leaves half of one.
    Machine::whole().set("MEMORY", "34078720").run(|| {
        assert_eq!(algorithms(&convolve(DType::F32)?), ["fft"; 3]);
        assert_eq!(
            gpu::deterministic(|| convolve(DType::F32)).err().map(|error| error.kind()),
            Some(ErrorKind::OutOfMemory)
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn one_nan_reaches_nine_outputs_even_through_a_transform() {
    Machine::whole().run(|| {
        let x = Tensor::from_vec(
            (0..64).map(|at| if at == 27 { f32::NAN } else { 1.0 }).collect(),
            [1, 1, 8, 8],
        )?;
        let (x, w) = (x, Tensor::ones([1, 1, 3, 3], DType::F32)?).to(&cuda())?;
        let options = Conv::new().padding(1);
        for y in [ops::conv(&x, &w, &options)?, ops::conv_transpose(&x, &w, &options, 0)?] {
            let y = y.to_vec::<f32>()?;
            assert_eq!(
                (y.iter().filter(|value| value.is_nan()).count(), y[0], y[1], y[9]),
                (9, 4.0, 6.0, 9.0)
            );
        }
        assert_eq!(algorithms(&Calls::take())[..2], ["winograd"; 2]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_mask_grows_by_exactly_its_window_even_through_a_transform() {
    Machine::whole().run(|| {
        let mask =
            Tensor::arange(64)?.eq(27)?.cast(DType::F32)?.reshape([1, 1, 8, 8])?.to(&cuda())?;
        let ramp = (Tensor::arange(9)?.cast(DType::F32)?.reshape([1, 1, 3, 3])? + 1)?;
        let options = Conv::new().padding(1);
        // Weights that could have been learned keep the library's result, with its error.
        for (weights, expected) in
            [(ramp.clone(), 9), (ramp.full_like(1.0 / 9.0)?, 9), ((ramp * 0.37)?, 64)]
        {
            let w = weights.to(&cuda())?;
            for y in [ops::conv(&mask, &w, &options)?, ops::conv_transpose(&mask, &w, &options, 0)?]
            {
                assert_eq!(y.gt(0)?.sum_all()?.item::<i64>()?, expected);
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn what_a_library_declines_goes_to_our_own_kernel() {
    Machine::whole()
        .set("FAILURES", "gemm cudnnConvolutionBackwardData cudnnGetConvolutionForwardAlgorithm_v7")
        .run(|| {
            assert_eq!(algorithms(&convolve(DType::F32)?), ["", "plain", "winograd"]);
            assert_eq!(algorithms(&convolve(DType::F32)?), ["", "", "winograd"]);
            assert_agrees(&cuda(), &normal([&[7, 9], &[9, 8]], DType::F32), |x| x[0].matmul(&x[1]))
        });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn depthwise_convolutions_are_kept_from_cudnn() {
    Machine::whole().run(|| {
        let inputs = normal([&[2, 8, 6, 6], &[8, 1, 3, 3], &[8]], DType::BF16);
        let options = Conv::new().padding(1).groups(8);
        let layer = |x: &[Tensor]| ops::conv_with_bias(&x[0], &x[1], Some(&x[2]), &options);
        let calls = Calls::of(|| assert_agrees(&cuda(), &inputs, layer))?;
        assert_eq!([CONVOLUTION, "cudnnBackendExecute"].map(|name| calls.count(name)), [0; 2]);
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_routine_that_gives_wrong_numbers_is_dropped_with_the_reason() {
    let wrong = "gemm cublasLtMatmul cudnnBackendExecute cudnnConvolutionBackwardData";
    Machine::whole().set("WRONG", wrong).run(|| {
        let shapes: [&[usize]; 5] = [&[2, 3, 6, 6], &[8, 3, 3, 3], &[8], &[8, 8], &[8]];
        assert_agrees(&cuda(), &normal(shapes, DType::F16), |x| {
            let pixels = ops::conv_with_bias(&x[0], &x[1], Some(&x[2]), &Conv::new())?;
            let tokens = pixels.flatten(2)?.transpose(1, 2)?.reshape([32, 8])?;
            let heads = ops::linear(&tokens, &x[3], Some(&x[4]))?.reshape([2, 1, 16, 8])?;
            ops::attention(&heads, &heads, &heads, None, &Attend::new())
        })?;
        let names = [
            "cuBLAS's products of f16",
            "cuBLASLt's products of f16 with a bias",
            "cuDNN's attention of f16",
            "cuDNN's convolutions of f16 with a bias",
            "cuDNN's gradient of attention of f16",
            "cuDNN's input gradients of convolutions of f16",
        ];
        let found = dropped();
        assert_eq!(found.len(), names.len(), "{found:?}");
        for (line, name) in found.iter().zip(names) {
            assert!(line.starts_with(&format!("{name}: element ")), "{line}");
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn tuning_measures_and_later_processes_use_its_winners() {
    let machine = Machine::whole();
    machine.run(|| {
        let (before, mut all) = (convolve(DType::F32)?, Vec::new());
        overdub::cuda::tune(&cuda(), || convolve(DType::F32), |report| all.push(report.clone()))?;
        assert_eq!(all[0].convolution, "f32 forward pass of 2×3×6×7 with 4×3×3×3, padding 1×1");
        assert_eq!(
            (all.len(), &*all[0].default, &*all[0].times[0].0, all[0].times.len()),
            (3, "winograd_nonfused", "implicit_gemm", 3)
        );
        assert_eq!(
            [algorithms(&before), algorithms(&convolve(DType::F32)?)],
            [["winograd"; 3], ["plain"; 3]]
        );
        let refusal = overdub::cuda::tune(&Device::cpu(), || Ok(()), |_| ()).unwrap_err();
        assert_eq!(refusal.to_string(), "cpu isn't a CUDA device");
        Ok(())
    });
    machine.run(|| {
        let calls = convolve(DType::F32)?;
        assert_eq!((algorithms(&calls), calls.count("cudnnFind")), (["plain"; 3], 0));
        Ok(())
    });
}
