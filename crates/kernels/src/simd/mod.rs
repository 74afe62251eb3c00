//! Choosing an instruction set at run time, and the vector interface that kernels are written in.
//!
//! Code only gets an instruction set's features by being inlined into [`Simd::enter`]. So every
//! function and closure between that call and the arithmetic is `#[inline(always)]`.

mod prefetch;
mod subnormal;
mod token;

use std::sync::LazyLock;

#[cfg(target_arch = "x86_64")]
use fearless_simd::{Avx2, Avx512};
use fearless_simd::{Level, SimdBase, SimdFloat};

use crate::Float;
pub(crate) use prefetch::{LINE, prefetch};
pub(crate) use subnormal::flushing_subnormals;
pub(crate) use token::Token;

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
    #[cfg(test)]
    Wide(Baseline),
}

impl Isa {
    /// Those that this CPU has, best first.
    pub(crate) fn available() -> Vec<Self> {
        let level = Level::new();
        #[cfg(target_arch = "x86_64")]
        let found = [
            level.as_avx512().map(Self::Avx512),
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
        #[cfg(test)]
        if let Some(machine) = crate::tests::Machine::simulated() {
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
/// It is the best that the CPU has, unless `OVERDUB_SIMD` names another that it has too.
pub fn instruction_set() -> &'static str {
    Isa::current().name()
}

/// Vectors of `T` on one instruction set.
pub(crate) trait Simd<T: Float>: Copy {
    type Token: Token;
    type Vector: SimdFloat<Self::Token, Element = T>;
    const LANES: usize = Self::Vector::LEN;
    const REGISTERS: usize;

    fn token(self) -> Self::Token;

    /// Runs `code` with the instruction set's features on.
    #[inline(always)]
    fn enter<R>(self, code: impl FnOnce() -> R) -> R {
        fearless_simd::Simd::vectorize(self.token(), code)
    }

    #[inline(always)]
    fn splat(self, value: T) -> Self::Vector {
        Self::Vector::splat(self.token(), value)
    }

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(T::ZERO)
    }

    /// The first `LANES` elements.
    #[inline(always)]
    fn load(self, from: &[T]) -> Self::Vector {
        Self::Vector::from_slice(self.token(), &from[..Self::LANES])
    }

    /// Overwrites the first `LANES` elements.
    #[inline(always)]
    fn store(self, vector: Self::Vector, to: &mut [T]) {
        vector.store_slice(&mut to[..Self::LANES]);
    }

    /// As many elements as there are and as fit, followed by zeros.
    #[inline(always)]
    fn load_some(self, from: &[T]) -> Self::Vector {
        if from.len() >= Self::LANES {
            return self.load(from);
        }
        let mut vector = self.zero();
        self.token().load_prefix(from, vector.as_mut_slice());
        vector
    }

    /// Stores as many lanes as fit.
    #[inline(always)]
    fn store_some(self, vector: Self::Vector, to: &mut [T]) {
        if to.len() >= Self::LANES {
            self.store(vector, to);
        } else {
            self.token().store_prefix(vector.as_slice(), to);
        }
    }

    /// Adds as many lanes as fit.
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
    type Vector = T::Register<K>;
    const REGISTERS: usize = K::REGISTERS;

    #[inline(always)]
    fn token(self) -> K {
        self.0
    }
}

#[cfg(test)]
#[derive(Clone, Copy)]
pub(crate) struct Wide(pub(crate) Baseline);

#[cfg(test)]
impl<T: Float> Simd<T> for Wide {
    type Token = Baseline;
    type Vector = T::Wide<Baseline>;
    const REGISTERS: usize = 32;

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
            #[cfg(test)]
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
/// bound to its [`Simd`]. Without, the body is plain loops for the compiler to vectorise.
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

/// The elements of `T` in one vector.
pub(crate) fn lanes<T: Float>() -> usize {
    fn of<T: Float, S: Simd<T>>(_: S) -> usize {
        S::LANES
    }
    with_simd!(simd => of::<T, _>(simd))
}

/// Runs a body for each vector's range of `0..len`. The body is compiled twice, so that the copy
/// for whole vectors carries no test for a partial one.
macro_rules! for_lanes {
    ($width:expr, $len:expr, |$lanes:ident| $body:block) => {{
        let len = $len;
        let whole = len - len % $width;
        for start in (0..whole).step_by($width) {
            let $lanes = || start..start + $width;
            $body
        }
        if whole < len {
            let $lanes = || whole..whole + len % $width;
            $body
        }
    }};
}
pub(crate) use for_lanes;
