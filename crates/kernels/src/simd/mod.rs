//! Choosing an instruction set at run time, and the vector interface that kernels are written in.
//!
//! Code only gets an instruction set's features by being inlined into [`Simd::enter`]. So every
//! function and closure between that call and the arithmetic is `#[inline(always)]`.

#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod bf16;
mod pack;
mod prefetch;
mod token;
mod vector;

use std::sync::LazyLock;

#[cfg(target_arch = "x86_64")]
use fearless_simd::Avx2;
use fearless_simd::Level;

use crate::Float;
#[cfg(target_arch = "x86_64")]
pub(crate) use avx512::Avx512;
pub(crate) use pack::{Operand, Pack, for_packs};
pub use prefetch::LINE;
pub(crate) use prefetch::{prefetch, staggered};
pub(crate) use token::Token;
pub(crate) use vector::Vector;

/// The instruction set that every CPU of the target has.
#[cfg(target_arch = "x86_64")]
pub(crate) type Baseline = fearless_simd::Sse2;
#[cfg(target_arch = "aarch64")]
pub(crate) type Baseline = fearless_simd::Neon;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(crate) type Baseline = fearless_simd::Fallback;

/// An instruction set, with the proof that this CPU has it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Baseline(Baseline),
    /// AVX-512's vector width and tile shapes on baseline instructions, to test them anywhere.
    #[cfg(feature = "simulation")]
    Wide(Baseline),
}

impl Isa {
    /// Returns the instruction sets that this CPU has, best first.
    pub(crate) fn available() -> Vec<Self> {
        let level = Level::new();
        #[cfg(target_arch = "x86_64")]
        let found = [
            level.as_avx2().and_then(Avx512::detect).map(Self::Avx512),
            level.as_avx2().map(Self::Avx2),
            level.as_sse2().map(Self::Baseline),
        ];
        #[cfg(target_arch = "aarch64")]
        let found = [level.as_neon().map(Self::Baseline)];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let found = [Some(level).map(|_| Self::Baseline(Baseline::new()))];
        found.into_iter().flatten().collect()
    }

    #[inline]
    pub(crate) fn current() -> Self {
        static CHOSEN: LazyLock<Isa> = LazyLock::new(|| {
            let available = Isa::available();
            let asked = std::env::var("OVERDUB_SIMD").unwrap_or_default().replace('-', "");
            let named = |isa: &&Isa| isa.name().replace('-', "").eq_ignore_ascii_case(&asked);
            *available.iter().find(named).unwrap_or(&available[0])
        });
        #[cfg(feature = "simulation")]
        if let Some(machine) = crate::simulation::Machine::simulated() {
            return machine.isa;
        }
        *CHOSEN
    }

    fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "AVX2",
            _ if cfg!(target_arch = "x86_64") => "SSE2",
            _ if cfg!(target_arch = "aarch64") => "NEON",
            _ => "portable",
        }
    }
}

/// The instruction set in use: `AVX-512`, `AVX2`, `SSE2`, `NEON` or `portable`.
///
/// It is the best that the CPU has, unless `OVERDUB_SIMD` names another that the CPU also has.
pub fn instruction_set() -> &'static str {
    Isa::current().name()
}

/// Vectors of `T` on one instruction set.
pub(crate) trait Simd<T: Float>: Copy {
    type Token: Token;
    type Vector: Vector<Self::Token, T>;
    const LANES: usize = Self::Vector::LEN;
    const REGISTERS: usize;
    /// The terms of a sum that each lane of [`add_product`](Self::add_product)'s factors holds.
    const TERMS: usize = 1;
    /// Whether kernels have further copies of their loops for the common cases. The copies double
    /// the build time, so `f64` and the rarely used instruction sets do without them.
    const IS_SPECIALISED: bool =
        size_of::<T>() == 4 && (!Self::Token::IS_BASELINE || cfg!(target_arch = "aarch64"));

    fn token(self) -> Self::Token;

    /// Runs `code` with the instruction set's features on.
    #[inline(always)]
    fn enter<R>(self, code: impl FnOnce() -> R) -> R {
        self.token().enter(code)
    }

    /// Like [`enter`](Self::enter), but keeps `code` in a function of its own. On the baseline, a
    /// choice among many kernels would otherwise be one huge function, which is slow to optimise.
    #[inline(always)]
    fn enter_apart<R>(self, code: impl FnOnce() -> R) -> R {
        #[inline(never)]
        fn apart<R>(code: impl FnOnce() -> R) -> R {
            code()
        }
        if const { Self::Token::IS_BASELINE } { apart(code) } else { self.enter(code) }
    }

    #[inline(always)]
    fn splat(self, value: T) -> Self::Vector {
        Self::Vector::splat(self.token(), value)
    }

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(T::ZERO)
    }

    /// The step of a matrix product's tile. The compiler moves no load past it.
    #[inline(always)]
    fn add_product(
        self,
        left: Self::Vector,
        right: Self::Vector,
        sums: Self::Vector,
    ) -> Self::Vector {
        self.token().pin(left.mul_add(right, sums))
    }

    /// Loads the first `LANES` elements.
    #[inline(always)]
    fn load(self, from: &[T]) -> Self::Vector {
        Self::Vector::load(self.token(), &from[..Self::LANES])
    }

    /// Overwrites the first `LANES` elements.
    #[inline(always)]
    fn store(self, vector: Self::Vector, to: &mut [T]) {
        vector.store(&mut to[..Self::LANES]);
    }

    /// Loads `LANES` elements, which must all be readable.
    #[inline(always)]
    #[expect(unsafe_code, reason = "for loops whose bounds have been checked beforehand")]
    unsafe fn read(self, from: *const T) -> Self::Vector {
        const { assert!(size_of::<Self::Vector>() == Self::LANES * size_of::<T>()) };
        // SAFETY: the caller guarantees the memory. A vector is just its lanes, and `self` proves
        // that one may exist.
        unsafe { from.cast::<Self::Vector>().read_unaligned() }
    }

    /// Overwrites `LANES` elements, which must all be writable.
    #[inline(always)]
    #[expect(unsafe_code, reason = "for loops whose bounds have been checked beforehand")]
    unsafe fn write(self, vector: Self::Vector, to: *mut T) {
        const { assert!(size_of::<Self::Vector>() == Self::LANES * size_of::<T>()) };
        // SAFETY: the caller guarantees the memory, and a vector is just its lanes.
        unsafe { to.cast::<Self::Vector>().write_unaligned(vector) }
    }

    /// Loads `len` elements, which must all be readable and fit a vector. Any other lanes are zero.
    #[inline(always)]
    #[expect(unsafe_code, reason = "for loops whose bounds have been checked beforehand")]
    unsafe fn read_some(self, from: *const T, len: usize) -> Self::Vector {
        // SAFETY: the caller guarantees the memory.
        unsafe {
            match len >= Self::LANES {
                true => self.read(from),
                false => self.load_some(std::slice::from_raw_parts(from, len)),
            }
        }
    }

    /// Overwrites `len` elements, which must all be writable and fit a vector.
    #[inline(always)]
    #[expect(unsafe_code, reason = "for loops whose bounds have been checked beforehand")]
    unsafe fn write_some(self, vector: Self::Vector, to: *mut T, len: usize) {
        // SAFETY: the caller guarantees the memory.
        unsafe {
            match len >= Self::LANES {
                true => self.write(vector, to),
                false => self.store_some(vector, std::slice::from_raw_parts_mut(to, len)),
            }
        }
    }

    /// Loads up to `LANES` elements, and fills any remaining lanes with zeros.
    #[inline(always)]
    fn load_some(self, from: &[T]) -> Self::Vector {
        if from.len() >= Self::LANES {
            return self.load(from);
        }
        let mut vector = self.zero();
        self.token().load_prefix(from, vector.lanes_mut());
        vector
    }

    /// Stores as many lanes as fit.
    #[inline(always)]
    fn store_some(self, vector: Self::Vector, to: &mut [T]) {
        if to.len() >= Self::LANES {
            self.store(vector, to);
        } else {
            self.token().store_prefix(vector.lanes(), to);
        }
    }

    /// Makes zero the lanes whose magnitude is below `floor`.
    #[inline(always)]
    fn flush_below(self, vector: Self::Vector, floor: T) -> Self::Vector {
        vector.unless(self.splat(floor).above(vector.magnitudes()), self.zero())
    }

    /// Makes the subnormal lanes zero.
    #[inline(always)]
    fn flush(self, vector: Self::Vector) -> Self::Vector {
        self.flush_below(vector, T::SMALLEST_NORMAL)
    }

    /// Makes zero all but the first `len` lanes.
    #[inline(always)]
    fn keep_first(self, vector: Self::Vector, len: usize) -> Self::Vector {
        if len >= Self::LANES {
            return vector;
        }
        let mut positions = self.zero();
        for (position, lane) in positions.lanes_mut().iter_mut().enumerate() {
            *lane = T::from_i64(position as i64);
        }
        vector.unless(self.splat(T::from_i64(len as i64)).at_most(positions), self.zero())
    }

    /// Clamps each lane between two bounds, and keeps NaN.
    #[inline(always)]
    fn clamp(self, mut vector: Self::Vector, [low, high]: [T; 2]) -> Self::Vector {
        // Written lane by lane, each comparison becomes one instruction, or none if its bound is infinite.
        for lane in vector.lanes_mut() {
            let raised = if low > *lane { low } else { *lane };
            *lane = if high < raised { high } else { raised };
        }
        vector
    }

    /// Adds the vector to `to`, for as many lanes as fit.
    #[inline(always)]
    fn add_some(self, vector: Self::Vector, to: &mut [T]) {
        self.store_some(self.load_some(to) + vector, to);
    }
}

/// Vectors as wide as the instruction set's registers.
#[derive(Clone, Copy)]
pub(crate) struct Native<K>(pub(crate) K);

impl<T: Float, K: Token> Simd<T> for Native<K> {
    type Token = K;
    type Vector = K::Vector<T>;
    const REGISTERS: usize = K::REGISTERS;

    #[inline(always)]
    fn token(self) -> K {
        self.0
    }
}

#[cfg(feature = "simulation")]
#[derive(Clone, Copy)]
pub(crate) struct Wide(pub(crate) Baseline);

#[cfg(feature = "simulation")]
impl<T: Float> Simd<T> for Wide {
    type Token = Baseline;
    type Vector = T::Wide<Baseline>;
    const REGISTERS: usize = 32;
    const IS_SPECIALISED: bool = size_of::<T>() == 4;

    #[inline(always)]
    fn token(self) -> Baseline {
        self.0
    }
}

/// Evaluates `$body` with `$simd` bound to the current [`Simd`], without entering it.
macro_rules! with_simd {
    ($simd:ident => $body:expr) => {
        match $crate::simd::Isa::current() {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512(token) => $crate::simd::with_simd!(@ Native(token), $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2(token) => $crate::simd::with_simd!(@ Native(token), $simd, $body),
            $crate::simd::Isa::Baseline(token) => $crate::simd::with_simd!(@ Native(token), $simd, $body),
            #[cfg(feature = "simulation")]
            $crate::simd::Isa::Wide(token) => $crate::simd::with_simd!(@ Wide(token), $simd, $body),
        }
    };
    (@ $width:ident($token:ident), $simd:ident, $body:expr) => {{
        let $simd = $crate::simd::$width($token);
        $body
    }};
}
pub(crate) use with_simd;

/// Evaluates `$body` with the current instruction set's features on. With `$simd =>`, that name is
/// bound to the current [`Simd`]. Without it, the body is plain loops for the compiler to
/// vectorise.
macro_rules! vectorized {
    ($simd:ident => $body:expr) => {
        $crate::simd::with_simd!($simd => $crate::simd::Simd::<f32>::enter(
            $simd,
            #[inline(always)]
            || $body
        ))
    };
    ($body:expr) => {
        $crate::simd::vectorized!(simd => $body)
    };
}
pub(crate) use vectorized;

/// Returns how many elements of `T` fit in one vector of the current instruction set.
pub(crate) fn lanes<T: Float>() -> usize {
    fn of<T: Float, S: Simd<T>>(_: S) -> usize {
        S::LANES
    }
    with_simd!(simd => of::<T, _>(simd))
}

/// Runs a body for each vector-sized range of `0..len`. Where `$S` [is
/// specialised](Simd::IS_SPECIALISED), the body is compiled twice, so that the copy for whole
/// vectors carries no test for a partial one.
macro_rules! for_lanes {
    ($S:ident, $len:expr, |$lanes:ident| $body:block) => {{
        let len = $len;
        if const { $S::IS_SPECIALISED } {
            let whole = len - len % $S::LANES;
            for start in (0..whole).step_by($S::LANES) {
                let $lanes = || start..start + $S::LANES;
                $body
            }
            if whole < len {
                let $lanes = || whole..whole + len % $S::LANES;
                $body
            }
        } else {
            for start in (0..len).step_by($S::LANES) {
                let $lanes = || start..len.min(start + $S::LANES);
                $body
            }
        }
    }};
}
pub(crate) use for_lanes;
