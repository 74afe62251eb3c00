//! Philox 4×32-10 (Salmon, Moraes, Dror and Shaw, 2011), which draws the same numbers as on the
//! CPU.

use overdub_core::op::Uniform;
use overdub_core::{DType, Result, Tensor};

use super::Job;
use crate::{Grid, Language, Value, constant, kernel, store_vector, target, thread};

/// Returns the high word of `a × b`. WGSL has no wide multiplication, so there it sums four 16-bit
/// products.
#[kernel(crate = "crate")]
fn high_word(a: Value, b: Value) -> Value {
    if matches!(target().language, Language::Cuda) {
        return (a as i64 * b as i64 >> 32) as u32;
    }
    let [(a0, a1), (b0, b1)] = [a, b].map(|x| (x & 0xffff, x >> 16));
    let middle = a1 * b0 + (a0 * b0 >> 16);
    a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xffff) >> 16)
}

/// Returns the four random words of a block, given its number and the two `i64`s of a key.
#[kernel(crate = "crate")]
pub(super) fn words(block: Value, [seed, stream]: [Value; 2]) -> [Value; 4] {
    let (mut a, mut b, mut c, mut d) =
        (block as u32, 0 as u32, stream as u32, (stream >> 32) as u32);
    let (first, second): (Value, Value) = (0xD251_1F53 as u32, 0xCD9E_8D57 as u32);
    #[unroll]
    for round in 0..10 {
        let keys = [
            seed as u32 + round as u32 * 0x9E37_79B9,
            (seed >> 32) as u32 + round as u32 * 0xBB67_AE85,
        ];
        let next = [
            high_word(c, second) ^ b ^ keys[0],
            c * second,
            high_word(a, first) ^ d ^ keys[1],
            a * first,
        ];
        a = next[0];
        b = next[1];
        c = next[2];
        d = next[3];
    }
    [a, b, c, d]
}

/// Returns the `f32` from 0 to 1 that a random word stands for.
#[kernel(crate = "crate")]
pub(super) fn fraction(word: Value) -> Value {
    (word >> 8) as f32 * (1.0 / (1 << 24))
}

#[kernel(crate = "crate")]
fn block(y: &mut Tensor, key: &Tensor) {
    let [a, b, c, d] = words(thread(), [key[0], key[1]]);
    let draws = match y.dtype() {
        DType::F32 => [a, b, c, d].map(fraction).to_vec(),
        _ => [(a, b), (c, d)]
            .map(|(low, high)| (high as f64 * (1 << 21) + (low >> 11) as f64) * (1.0 / (1 << 53)))
            .to_vec(),
    };
    let (first, lanes) = (thread() * constant(draws.len()), constant(draws.len()));
    if first + lanes <= y.len() {
        store_vector(y, thread(), &draws.iter().copied().collect());
    } else {
        for (lane, draw) in draws.iter().enumerate() {
            if first + constant(lane) < y.len() {
                y[first + constant(lane)] = draw;
            }
        }
    }
}

pub(super) fn uniform(op: &Uniform, job: Job<'_>) -> Result<Tensor> {
    let y = job.output(0)?;
    let blocks = (y.len() * op.dtype.size()).div_ceil(16);
    job.launch(Grid::threads(blocks), &[&y], job.inputs, || block(&mut y.clone(), job.inputs[0]))?;
    Ok(y)
}
