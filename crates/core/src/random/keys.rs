//! The generator, and the ops that draw a key from it and turn that into numbers.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use crate::batching::Moment;
use crate::context::{Handle, TraceOrigin, marked, marker};
use crate::error::ensure;
use crate::identity::identified_by_value;
use crate::op::{Batch, Op, Outputs, Spec, apply, exactly, run};
use crate::size::{self, Size};
use crate::{DType, Device, Result, Tensor};

/// A seed, and a count of the keys that have been drawn with it.
#[derive(Debug)]
pub struct Generator(Arc<Counter>);

#[derive(Debug)]
struct Counter {
    seed: AtomicU64,
    drawn: AtomicU64,
    origin: TraceOrigin,
    made: Moment,
    /// Whether [`Generator::fork`] made this counter, in which case a graph reseeds it at each run.
    is_fork: bool,
}

impl Counter {
    fn draw(&self) -> Result<Tensor> {
        let key = [self.seed.load(Ordering::Relaxed), self.drawn.fetch_add(1, Ordering::Relaxed)];
        Tensor::from_bytes(bytemuck::cast_slice(&key), DType::I64, [2])
    }
}

/// Draws a key from the current generator.
#[doc(hidden)]
#[track_caller]
pub fn next_key() -> Result<Tensor> {
    match marker::<Arc<Counter>>() {
        Some(counter)
            if counter.origin.is_inside()
                && !counter.is_fork
                && !counter.made.is_outside_vmap() =>
        {
            counter.draw()
        }
        _ => run(&NextKey, &[]),
    }
}

impl Generator {
    /// Makes a generator with this seed, from which no key has been drawn.
    pub fn new(seed: u64) -> Self {
        Self::resume(seed, 0)
    }

    /// A generator that goes on from another's [`position`](Self::position).
    pub fn resume(seed: u64, position: u64) -> Self {
        Self::at(seed, position, false, Moment::now())
    }

    /// A generator that is seeded by the next key of the current one. Each `stream` gives other numbers, as
    /// the ranks of a job need. In a compiled function it is seeded anew at each call.
    #[track_caller]
    pub fn fork(stream: u64) -> Result<Self> {
        let generator = Self::at(0, 0, true, Moment::now());
        apply(&Reseed { counter: Arc::clone(&generator.0), stream }, &[&next_key()?])?;
        Ok(generator)
    }

    fn at(seed: u64, position: u64, is_fork: bool, made: Moment) -> Self {
        let (seed, drawn) = (seed.into(), position.into());
        Self(Arc::new(Counter { seed, drawn, origin: TraceOrigin::default(), made, is_fork }))
    }

    /// The seed that it was made with.
    pub fn seed(&self) -> u64 {
        self.0.seed.load(Ordering::Relaxed)
    }

    /// The number of keys drawn so far.
    pub fn position(&self) -> u64 {
        self.0.drawn.load(Ordering::Relaxed)
    }

    /// Runs `body` with everything random in it drawn from this generator.
    pub fn scope<R>(&self, body: impl FnOnce() -> R) -> R {
        marked(Arc::clone(&self.0), body)
    }
}

/// The effect that draws a key: the current generator's seed and position, as two `i64`s on the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NextKey;

impl Op for NextKey {
    fn name(&self) -> &str {
        "next_key"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [] = exactly(inputs)?;
        Ok(Spec::new(&[2], DType::I64, &Device::cpu()).into())
    }

    fn evaluate(&self, _: &[&Tensor]) -> Result<Option<Outputs>> {
        Ok(Some(current().draw()?.into()))
    }

    fn is_effect(&self) -> bool {
        true
    }

    /// Each sample's key has the generator's position, and a seed of its own. A generator that the
    /// mapped function made gives all samples the same keys, as it would in a loop.
    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        if batch.level.contains(current().made) {
            return batch.sharing(next_key()?.into());
        }
        let keys =
            ((next_key()? + sample_offsets(batch.size())?)? * key_operand(SAMPLE_FACTOR, 1)?)?;
        Ok(Some(keys.into()))
    }
}

/// Under `vmap`, sample `i` has the seed `(seed + (i + 1) × SAMPLE_STEP) × SAMPLE_FACTOR`, which wraps.
/// The factor keeps the samples `[i, j]` and `[j, i]` of nested calls apart.
const SAMPLE_STEP: i64 = 0x1e37_79b9_7f4a_7c15;
const SAMPLE_FACTOR: i64 = 0x5851_f42d_4c95_7f2d;
const INVERSE_SAMPLE_FACTOR: i64 = 0xc097_ef87_329e_28a5_u64.cast_signed();
const _: () = assert!(SAMPLE_FACTOR.wrapping_mul(INVERSE_SAMPLE_FACTOR) == 1);

/// Returns an operand for keys, with one number for the seed and one for the position.
fn key_operand(seed: i64, position: i64) -> Result<Tensor> {
    Tensor::from_vec(vec![seed, position], [2])
}

/// Returns what is added to a key for each of `count` samples, as `[count, 2]`.
fn sample_offsets(count: Size) -> Result<Tensor> {
    Tensor::progression(1, 1, count)?.unsqueeze(1)? * key_operand(SAMPLE_STEP, 0)?
}

/// The effect that seeds a [fork](Generator::fork) from a key.
#[derive(Clone, Debug)]
struct Reseed {
    counter: Arc<Counter>,
    stream: u64,
}

/// One step of SplitMix64: a bijection in which each bit of the result depends on all of `word`.
fn scrambled(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

impl Op for Reseed {
    fn name(&self) -> &str {
        "reseed"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [key] = exactly(inputs)?;
        check_key(key)?;
        Ok(Outputs::default())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        let key = inputs[0].to_vec::<i64>()?.into_iter().map(i64::cast_unsigned);
        let seed = key.chain([self.stream]).fold(0, |hash, word| scrambled(hash ^ word));
        self.counter.seed.store(seed, Ordering::Relaxed);
        self.counter.drawn.store(0, Ordering::Relaxed);
        Ok(Some(Outputs::default()))
    }

    fn is_effect(&self) -> bool {
        true
    }
}

/// The effect that makes its input the current generator's next key. It has no result.
///
/// A captured loop derives its keys by counting from one that was drawn before the loop. It ends
/// with this op, so that the generator continues after the keys that the loop used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SetNextKey;

impl Op for SetNextKey {
    fn name(&self) -> &str {
        "set_next_key"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [key] = exactly(inputs)?;
        check_key(key)?;
        ensure!(
            !current().origin.is_inside() || current().is_fork,
            Captured,
            "control flow can't draw from a generator that the captured function made; make it outside"
        );
        Ok(Outputs::default())
    }

    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        current().drawn.store(inputs[0].to_vec::<i64>()?[1] as u64, Ordering::Relaxed);
        Ok(Some(Outputs::default()))
    }

    fn is_effect(&self) -> bool {
        true
    }

    /// Restores the generator's own seed, and goes on from the sample that has drawn the most.
    fn batch(&self, batch: &Batch<'_>) -> Result<Option<Outputs>> {
        let mut keys = batch.batched(0)?;
        if !batch.level.contains(current().made) {
            keys =
                ((keys * key_operand(INVERSE_SAMPLE_FACTOR, 1)?)? - sample_offsets(batch.size())?)?;
        }
        apply(self, &[&keys.max(0)?]).map(Some)
    }
}

fn current() -> Arc<Counter> {
    static UNSEEDED: LazyLock<Generator> = LazyLock::new(|| {
        // The generator is made outside all regions, since it outlives any capture or `vmap` that
        // uses it first.
        let seed = RandomState::new().hash_one(());
        Handle::default().enter(|| Generator::at(seed, 0, false, Moment::FIRST))
    });
    marker().unwrap_or_else(|| Arc::clone(&UNSEEDED.0))
}

/// A number that tells the current generator from every other that exists.
#[doc(hidden)]
pub fn generator_id() -> usize {
    Arc::as_ptr(&current()).addr()
}

pub(crate) fn check_key(key: &Tensor) -> Result<()> {
    ensure!(key.shape() == [2] && key.dtype() == DType::I64, Invalid, "a key is two i64s");
    Ok(())
}

/// The primitive that turns a key into floats in `[0, 1)`, in row-major order, on the key's device.
///
/// Block `i` is Philox 4×32-10 of the counter `(i, position)` under the key `seed`, low words first.
/// An `f32` is the top 24 bits of one word, and an `f64` the top 53 of two, the first being the low.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Uniform {
    /// The result's shape.
    pub shape: Vec<Size>,
    /// The result's type: `f32` or `f64`.
    pub dtype: DType,
}

impl Op for Uniform {
    identified_by_value!();

    fn name(&self) -> &str {
        "uniform"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [key] = exactly(inputs)?;
        check_key(key)?;
        let dtype = self.dtype;
        ensure!(
            dtype.is_float() && !dtype.is_half(),
            DType,
            "random numbers are floats, not {dtype}"
        );
        Ok(Spec::with_dims(&self.shape, self.dtype, key.device()).into())
    }

    fn map_sizes(&self, replace: &mut dyn FnMut(Size) -> Size) -> Option<Box<dyn Op>> {
        let mut op = self.clone();
        size::replace_all(&mut op.shape, replace);
        Some(Box::new(op))
    }
}
