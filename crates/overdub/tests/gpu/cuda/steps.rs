//! Whole training steps of full-size networks in mixed precision, and the bytes that they move.
//!
//! Each is compared with a *fully fused* step, counted by hand. In that, a product reads its operands
//! and writes its result once, and takes in whatever cuBLASLt's epilogues can. All else is done in the
//! fewest passes over memory that the order of the arithmetic allows.

use overdub::gpu::Traffic;
use overdub::prelude::*;
use overdub::workloads::Workload;

use super::cuda;
use super::machine::{Calls, Machine};

/// The bytes of a 16-bit float, and of an `f32`.
const HALF: usize = 2;
const FULL: usize = 4;

/// The bytes for each weight, besides the update of the optimiser's `moments`.
fn bytes_per_weight(moments: usize) -> usize {
    let cast = FULL + HALF;
    // Two products read the weight, and a third writes its gradient.
    let products = 3 * HALF;
    // The gradient is read to check and clip it, and again by the update.
    let update = 2 * HALF + 2 * (1 + moments) * FULL;
    cast + products + update
}

fn fully_fused_gpt2(tokens: usize, vocabulary: usize) -> usize {
    let (width, layers, weights) = (768, 12, 124_475_904);
    // These are the bytes for each element of the residual stream, which is `f32`. A linear layer is
    // three products, each of which touches a tensor like its input and one like its output.
    let linear = |inputs: usize, outputs: usize| 3 * (inputs + outputs) * HALF;
    // It reads the stream and a branch, and writes their sum and its norm.
    let norm = 2 * FULL + 2 * HALF;
    // It reads the stream and two gradients, and writes the stream's gradient in both types.
    let norm_gradient = 3 * FULL + 2 * HALF;
    let attention = (3 + 1) * HALF + (5 + 3) * HALF;
    // One epilogue keeps GELU's input, and another reads it.
    let gelu = 2 * 4 * HALF;
    let linears = linear(1, 3) + linear(1, 1) + linear(1, 4) + linear(4, 1);
    let block = linears + 2 * (norm + norm_gradient) + attention + gelu;
    let stream = layers * block + norm + norm_gradient + linear(1, 0);
    // The loss and its gradient take one pass over the logits.
    let logits = linear(0, 1) + 2 * HALF;
    tokens * (width * stream + vocabulary * logits) + weights * bytes_per_weight(2)
}

fn fully_fused_resnet50(images: usize) -> usize {
    // A convolution's three products each touch its input and its output. Its batch norm reads that
    // output for the statistics, and again to write the result. The norm's gradient reads two tensors
    // for the sums, and again to write the result. ReLU adds nothing.
    let layer =
        |input: usize, output: usize| 3 * (input + output) + (1 + 2) * output + (2 + 3) * output;
    let (image, stem, mut input) = (3 * 224 * 224, 64 * 112 * 112, 64 * 56 * 56);
    let pooling = 2 * (stem + input);
    // The image is cast once, and has no gradient.
    let mut elements = image * (FULL + HALF) / HALF + layer(image, stem) - image + pooling;
    let mut side = 56;
    for (stage, blocks) in [3, 4, 6, 3].into_iter().enumerate() {
        for block in 0..blocks {
            let (channels, before) = (64 << stage, side * side);
            side /= if block == 0 && stage > 0 { 2 } else { 1 };
            let [first, second, output] =
                [before, side * side, 4 * side * side].map(|pixels| channels * pixels);
            elements += layer(input, first) + layer(first, second) + layer(second, output);
            // The last norm reads the shortcut. Its gradient reads the shortcut's gradient and the
            // ReLU's result, and writes the gradient that both branches get.
            elements += 4 * output;
            if block == 0 {
                // The shortcut's norm shares the last norm's passes, and its result is never written.
                elements += layer(input, output) - 4 * output;
            }
            input = output;
        }
    }
    images * elements * HALF + 25_557_032 * bytes_per_weight(1)
}

/// Checks a step once it has settled. The simulator logs its large kernels and doesn't run them.
fn assert_is_one_lean_launch(workload: Workload, fully_fused: usize) -> Result<()> {
    let mut step = workload.training(true).dtype(DType::BF16).on(&cuda())?;
    (0..4).try_for_each(|_| step().map(drop))?;
    let (calls, traffic) = Traffic::of(|| Calls::of(&mut step));
    let (calls, ratio) = (calls?, traffic.bytes as f64 / fully_fused as f64);
    println!("{traffic:?}, which is {ratio:.2} times {fully_fused} bytes");

    // The loss, the learning rate and the outcomes of checks are a few bytes. Every weight matrix is more.
    let is_bookkeeping = |call: &str| match call.split_once(' ') {
        Some(("cuMemcpyHtoDAsync_v2" | "cuMemcpyDtoDAsync_v2" | "cuMemAlloc_v2", bytes)) => {
            bytes.parse::<usize>().unwrap() <= 1024
        }
        _ => call == "cuEventRecord",
    };
    let (bookkeeping, work): (Vec<_>, Vec<_>) =
        calls.starting("").into_iter().partition(|call| is_bookkeeping(call));
    assert_eq!(work, ["cuGraphLaunch"]);
    assert!(bookkeeping.len() <= 10, "{bookkeeping:?}");
    assert!((1.0..=1.3).contains(&ratio), "{ratio}");
    assert_eq!(cuda().dropped_paths(), []);
    Ok(())
}

fn roomy_machine() -> Machine {
    Machine::whole().set("MEMORY", "85899345920").set("REAL_BYTES", "1048576")
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_resnet_50_step_is_one_launch_that_moves_little_more_than_it_must() {
    roomy_machine().run(|| {
        let workload = Workload::new("resnet50")?.size("batch", 64)?;
        assert_is_one_lean_launch(workload, fully_fused_resnet50(64))
    });
}

#[test]
#[ignore = "needs g++, and what tools/get-cuda downloads"]
fn a_gpt_2_step_is_one_launch_that_moves_little_more_than_it_must() {
    roomy_machine().run(|| {
        let workload = Workload::new("gpt2")?.size("batch", 16)?.size("tokens", 1024)?;
        let workload = workload.size("vocabulary", 50_304)?;
        assert_is_one_lean_launch(workload, fully_fused_gpt2(16 * 1024, 50_304))
    });
}
