//! The table of functions of one float.

use super::functions::MAX_ANGLE;
use super::{BLOCK, in_parallel};
use crate::number::precompiled;
use crate::simd::vectorized;
use crate::{Float, Result, Strided};

/// Defines `Math`. Each row gives a function's name, its portable form in `f64`, and its usual
/// form. With `below`, the usual form only serves up to that magnitude, and the portable form takes
/// the rest.
macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident: $portable:path, |$x:ident| $usual:expr $(, below $limit:ident)?;)*) => {
        /// A function of one floating-point number.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Math {
            $($(#[$doc])* $name,)*
        }

        impl Math {
            /// Evaluates the function at `x`, with the same bits on every platform.
            pub fn portable(self, x: f64) -> f64 {
                match self {
                    $(Self::$name => $portable(x),)*
                }
            }

            fn apply<T: Float>(self, inputs: &[T], out: &mut [T]) {
                match self {$(
                    Self::$name => {
                        vectorized!(for (out, &$x) in out.iter_mut().zip(inputs) {
                            *out = $usual;
                        });
                        $(self.redo_above(T::from_f64($limit), inputs, out);)?
                    }
                )*}
            }
        }
    };
}

functions! {
    /// `eˣ`. In `f32`, it is within 1.5 units in the last place.
    Exp: libm::exp, |x| x.exponential();
    /// The natural logarithm.
    Log: libm::log, |x| in_f64(x, f64::ln);
    /// `eˣ - 1`, which is accurate near 0.
    Expm1: libm::expm1, |x| in_f64(x, f64::exp_m1);
    /// `log(1 + x)`, which is accurate near 0.
    Log1p: libm::log1p, |x| in_f64(x, f64::ln_1p);
    /// The square root.
    Sqrt: libm::sqrt, |x| x.square_root();
    /// The sine. In `f32`, it is within 2 units in the last place.
    Sin: libm::sin, |x| x.sine(), below MAX_ANGLE;
    /// The cosine. In `f32`, it is within 2 units in the last place.
    Cos: libm::cos, |x| x.cosine(), below MAX_ANGLE;
    /// The arctangent.
    Atan: libm::atan, |x| in_f64(x, f64::atan);
    /// The hyperbolic tangent. In `f32`, it is within 2 units in the last place.
    Tanh: libm::tanh, |x| x.hyperbolic_tangent();
    /// The error function. In `f32`, it is within 2 units in the last place.
    Erf: libm::erf, |x| x.error_function();
    /// The largest whole number that is at most `x`.
    Floor: libm::floor, |x| in_f64(x, f64::floor);
    /// The nearest whole number, and of two such the even one.
    Round: libm::rint, |x| in_f64(x, f64::round_ties_even);
}

#[inline(always)]
fn in_f64<T: Float>(x: T, function: impl Fn(f64) -> f64) -> T {
    T::from_f64(function(x.to_f64()))
}

impl Math {
    /// Recomputes, with the portable form, the outputs whose input exceeds `limit` in magnitude.
    /// This is a second pass because such inputs are rare, and a branch for each element would keep
    /// the first loop from being vectorised.
    fn redo_above<T: Float>(self, limit: T, inputs: &[T], out: &mut [T]) {
        if vectorized!(inputs.iter().fold(false, |found, x| found | (x.magnitude() > limit))) {
            for (out, &x) in out.iter_mut().zip(inputs).filter(|(_, x)| x.magnitude() > limit) {
                *out = in_f64(x, |x| self.portable(x));
            }
        }
    }
}

precompiled!(
    /// Applies `function` to every element.
    pub fn math<T: Float>(function: Math, x: &Strided<'_, T>, out: &mut [T]) -> Result<()> {
        x.check_len(out.len())?;
        in_parallel(out, &|first, out| {
            let mut gathered = Vec::new();
            for (start, out) in (first..).step_by(BLOCK).zip(out.chunks_mut(BLOCK)) {
                function.apply(x.read(start, out.len(), &mut gathered), out);
            }
        });
        Ok(())
    }
);
