//! Element-wise functions of complex numbers, as formulas in their parts: `z = a + bi` and
//! `w = c + di`. The branch cuts are C99's and PyTorch's, and the sign of a zero picks a side.

use super::refusal;
use crate::op::{ElementaryFunction, Math};
use crate::{Result, Tensor};

pub(super) fn abs(z: &Tensor) -> Result<Tensor> {
    let [a, b] = z.parts()?;
    a.hypot(b)
}

/// `z / |z|`, and 0 at 0.
pub(super) fn sign(z: &Tensor) -> Result<Tensor> {
    let magnitude = abs(z)?.unsqueeze(-1)?;
    let is_moving = magnitude.ne(0)?;
    is_moving.select(&(z.view_as_real()? / is_moving.select(&magnitude, 1))?, 0)?.view_as_complex()
}

pub(super) fn product(z: &Tensor, w: &Tensor) -> Result<Tensor> {
    let ([a, b], [c, d]) = (z.parts()?, w.parts()?);
    Tensor::complex(&((&a * &c)? - &b * &d)?, &((a * d)? + b * c)?)
}

pub(super) fn quotient(z: &Tensor, w: &Tensor) -> Result<Tensor> {
    let ([a, b], [c, d]) = (z.parts()?, w.parts()?);
    // Dividing by the larger part keeps the squares from overflowing. It cancels, so it is a constant.
    let unit = c.abs()?.maximum(d.abs())?.stop_gradient()?;
    let (unit_c, unit_d) = ((&c / &unit)?, (&d / &unit)?);
    let divisor = ((c * &unit_c)? + d * &unit_d)?;
    let (real, imag) = ((&a * &unit_c)? + &b * &unit_d, (b * unit_c)? - a * unit_d);
    Tensor::complex(&(real / &divisor)?, &(imag / &divisor)?)
}

/// `exp(w log z)`. Zero has no logarithm, so its powers are stated apart: the first and the second
/// with their derivatives, and the rest as constants.
pub(super) fn power(z: &Tensor, w: &Tensor) -> Result<Tensor> {
    let (is_moving, exponent) = (z.ne(0)?, w.stop_gradient()?.real()?);
    let constant = exponent.scalar(0)?.pow(&exponent)?.cast(z.dtype())?;
    let at_zero = w.eq(1)?.select(z, w.eq(2)?.select(&z.square()?, constant))?;
    is_moving.select(&(w * is_moving.select(z, 1)?.log())?.exp()?, at_zero)
}

pub(super) fn math(function: Math, z: &Tensor) -> Result<Tensor> {
    let [a, b] = z.parts()?;
    let (real, imag) = match function {
        Math::Exp => return Tensor::polar(&a.exp()?, &b),
        Math::Log => (abs(z)?.log(), b.atan2(&a)),
        Math::Expm1 => {
            let versine = (&b * 0.5)?.sin()?.square()? * 2;
            ((a.expm1()? * b.cos())? - versine, a.exp()? * b.sin())
        }
        Math::Log1p => return log1p(&a, &b),
        Math::Sqrt => return sqrt(z),
        Math::Sin => (a.sin()? * b.cosh(), a.cos()? * b.sinh()),
        Math::Cos => (a.cos()? * b.cosh(), (-a.sin()?)? * b.sinh()),
        // The addition formula, in which nothing overflows.
        Math::Tanh => {
            let (tanh, cos, sin) = (a.tanh()?, b.cos()?, b.sin()?);
            return Tensor::complex(&(&tanh * &cos)?, &sin)?
                / Tensor::complex(&cos, &(tanh * sin)?);
        }
        // `(log(1 + iz) - log(1 - iz)) / 2i`.
        Math::Atan => {
            let [real, imag] = (log1p(&(-&b)?, &a)? - log1p(&b, &(-&a)?))?.parts()?;
            (imag * 0.5, real * -0.5)
        }
        _ => return Err(refusal()),
    };
    Tensor::complex(&real?, &imag?)
}

/// The hyperbolic functions are the circular ones, turned by a quarter. The inverse sine and cosines
/// are Kahan's, from the roots of `1 ± z`.
pub(super) fn elementary(function: ElementaryFunction, z: &Tensor) -> Result<Tensor> {
    use ElementaryFunction as F;
    let [a, b] = z.parts()?;
    let turned = || Tensor::complex(&(-&b)?, &a);
    let turned_back = |y: Result<Tensor>| y?.parts().map(|[real, imag]| (Ok(imag), -real));
    let root = |real: Result<Tensor>, imag: &Tensor| sqrt(&Tensor::complex(&real?, imag)?)?.parts();
    let (real, imag) = match function {
        F::Tan => turned_back(turned()?.tanh())?,
        F::Sinh => turned_back(turned()?.sin())?,
        F::Cosh => return turned()?.cos(),
        F::Asinh => turned_back(turned()?.asin())?,
        F::Atanh => turned_back(turned()?.atan())?,
        F::Asin | F::Acos => {
            let ([p, q], [r, s]) = (root(1.0 - &a, &(-&b)?)?, root(&a + 1, &b)?);
            let imag = ((&p * &s)? - &q * &r)?.asinh()?;
            match function {
                F::Asin => (a.atan2((p * r)? - q * s), Ok(imag)),
                _ => (p.atan2(r)? * 2, -imag),
            }
        }
        F::Acosh => {
            let ([p, q], [r, s]) = (root(&a - 1, &b)?, root(&a + 1, &b)?);
            (((p * &r)? + &q * s)?.asinh(), q.atan2(r)? * 2)
        }
        _ => return Err(refusal()),
    };
    Tensor::complex(&real?, &imag?)
}

/// Near 0, the real part comes from `|1 + z|² - 1`, in which no digits of `z` are lost.
fn log1p(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let [far, angle] = Tensor::complex(&(a + 1)?, b)?.log()?.parts()?;
    let is_near = a.abs()?.maximum(b.abs())?.lt(0.5)?;
    let near = (((a + 2)? * a)? + b.square())?.log1p()? * 0.5;
    Tensor::complex(&is_near.select(&near?, far)?, &angle)
}

/// The root's larger part is `√((|z| + |a|) / 2)`, in which nothing cancels. Its parts multiply to `b / 2`.
fn sqrt(z: &Tensor) -> Result<Tensor> {
    let [a, b] = z.parts()?;
    let is_right = a.ge(0)?;
    let larger = ((abs(z)? * 0.5)? + is_right.select(&a, -&a)? * 0.5)?.sqrt()?;
    let smaller = (&b / larger.ne(0)?.select(&(&larger * 2)?, 1))?;
    // The sign of `b`, also where that is 0 or -0.
    let side = b.stop_gradient()?.atan2(-1)?.sign()?;
    let real = is_right.select(&larger, &smaller * &side)?;
    Tensor::complex(&real, &is_right.select(&smaller, larger * side)?)
}
