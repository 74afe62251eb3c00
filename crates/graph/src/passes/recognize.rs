//! Recognising attention, softmax, layer norm and gated activations that were written as separate
//! ops.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use overdub_core::context::Outputs;
use overdub_core::op::{Activation, Binary, Math, Reduce, Reduction};
use overdub_core::{Adapt, Result, Tensor, ops};

use super::attention::attention;
use super::pattern::{binary, either, is_near, is_private, math, number, scaled};
use crate::{Node, Pass, Value, Values};

/// Returns a pass that replaces each written-out attention, softmax, log-softmax, layer norm, RMS
/// norm, GELU (exact or tanh), SiLU and hard swish with a single op.
pub fn recognize() -> impl Pass {
    Recognize
}

struct Recognize;

/// A closure that adds the recognised op to the new graph.
pub(super) type Whole<'a> = Box<dyn FnOnce(&Values) -> Result<Tensor> + 'a>;

fn whole(node: Node<'_>) -> Option<Whole<'_>> {
    let y = node.outputs().next()?;
    [attention, softmax, norm, gated].into_iter().find_map(|find| find(y))
}

impl Pass for Recognize {
    fn applies_to(&self, node: Node<'_>) -> bool {
        whole(node).is_some()
    }

    fn rewrite(&mut self, node: Node<'_>, new: &Values) -> Result<Option<Outputs>> {
        whole(node).map(|write| write(new).map(Outputs::from)).transpose()
    }
}

/// Matches the `wanted` reduction over a single axis, and returns its input and that axis.
fn reduced(y: Value<'_>, wanted: Reduction) -> Option<(Value<'_>, usize)> {
    let (Reduce { reduction, axes, .. }, [x]) = y.made_by()?;
    Some((x, *axes.first()?)).filter(|_| *reduction == wanted && axes.len() == 1)
}

/// Matches `exp(s) / Σ exp(s)` or `s - log Σ exp(s)`, where `s` is `x - max(x)`.
fn softmax(y: Value<'_>) -> Option<Whole<'_>> {
    let logarithmic =
        || binary(y, Binary::Sub).and_then(|[each, all]| Some([each, math(all, Math::Log)?]));
    let plain =
        binary(y, Binary::Div).and_then(|[each, total]| Some([math(each, Math::Exp)?, total]));
    let [shifted, total] = plain.or_else(logarithmic)?;
    let ((weights, axis), [x, largest]) =
        (reduced(total, Reduction::Sum)?, binary(shifted, Binary::Sub)?);
    let fits =
        math(weights, Math::Exp)? == shifted && reduced(largest, Reduction::Max)? == (x, axis);
    let is_plain = plain.is_some();
    let write = move |new: &Values| match is_plain {
        true => new[x].softmax(axis),
        false => new[x].log_softmax(axis),
    };
    fits.then(|| Box::new(write) as _)
}

/// Returns `x` if `y` is the mean of `x` along its last axis.
fn mean(y: Value<'_>) -> Option<Value<'_>> {
    let (sum, factor) = scaled(y)?;
    let (x, axis) = reduced(sum, Reduction::Sum)?;
    (axis + 1 == x.dims().len() && is_near(factor * x.dims()[axis].constant()? as f64, 1.0, y))
        .then_some(x)
}

/// Matches `x / √(mean(x²) + epsilon)`, and returns `x` and `epsilon`.
fn unit(y: Value<'_>) -> Option<(Value<'_>, f64)> {
    let by_reciprocal = |x, factor| {
        let [one, root] = binary(factor, Binary::Div)?;
        (number(one)? == 1.0).then_some([x, root])
    };
    let [x, root] = binary(y, Binary::Div).or_else(|| either(y, Binary::Mul, by_reciprocal))?;
    either(math(root, Math::Sqrt)?, Binary::Add, |square, epsilon| {
        let is_of_x = binary(mean(square)?, Binary::Mul)? == [x, x] && x.is_shaped_like(y);
        Some((x, number(epsilon)?)).filter(|&(_, epsilon)| is_of_x && epsilon >= 0.0)
    })
}

/// Matches a layer norm or an RMS norm: the pattern of [`unit`], with optional centring before it,
/// and an optional weight and bias after it.
fn norm(y: Value<'_>) -> Option<Whole<'_>> {
    let len = *y.dims().last()?;
    let row = |value| {
        Some(value).filter(|value: &Value<'_>| {
            value.count().is(len) && value.dims().last().is_some_and(|size| size.is(len))
        })
    };
    let weighted = |y| {
        let found = either(y, Binary::Mul, |x, weight| {
            Some((unit(x).filter(|_| is_private(x))?, Some(row(weight)?)))
        });
        found.or_else(|| Some((unit(y)?, None)))
    };
    let shifted = either(y, Binary::Add, |x, bias| {
        Some((weighted(x).filter(|_| is_private(x))?, Some(row(bias)?)))
    });
    let (((x, epsilon), weight), bias) = shifted.or_else(|| Some((weighted(y)?, None)))?;
    let uncentred = binary(x, Binary::Sub).filter(|&[x, centre]| mean(centre) == Some(x));
    if uncentred.is_none() && bias.is_some() {
        return None;
    }
    Some(Box::new(move |new| {
        let [weight, bias] = [weight, bias].map(|row| row.map(|row| new[row].reshape([len])));
        let weight = weight
            .unwrap_or_else(|| Tensor::ones([len], y.spec().dtype())?.to(y.spec().device()))?;
        match uncentred {
            Some([x, _]) => ops::layer_norm(&new[x], &weight, bias.transpose()?.as_ref(), epsilon),
            None => ops::rms_norm(&new[x], &weight, epsilon),
        }
    }))
}

/// The most products and sums that are looked through.
const REACH: usize = 5;

/// Matches `x × gate(x)`, however its factors are grouped.
fn gated(y: Value<'_>) -> Option<Whole<'_>> {
    let mut candidates = vec![y];
    for index in 0..2 * REACH {
        let factors =
            candidates.get(index).and_then(|&x| binary(x, Binary::Mul).or(binary(x, Binary::Div)));
        candidates.extend(factors.into_iter().flatten());
    }
    candidates.into_iter().skip(1).filter(|x| x.is_shaped_like(y)).find_map(|x| {
        let Term { factor, power: 1, gate: Some(gate) } = Term::of(y, x, REACH)? else {
            return None;
        };
        let is = |argument: Option<Value<'_>>, [linear, cubic]: [f64; 2]| {
            let found = argument.and_then(|argument| polynomial(argument, x, REACH));
            found.is_some_and(|found| {
                found.iter().zip([0.0, linear, 0.0, cubic]).all(|(&a, b)| is_near(a, b, y))
            })
        };
        let tanh_argument =
            |scale: f64| [1.0, 0.044715].map(|term| term * scale * (2.0 / PI).sqrt());
        let raised = |function| {
            either(gate, Binary::Add, |odd, one| {
                math(odd, function).filter(|_| number(one) == Some(1.0))
            })
        };
        let activation: fn(&Tensor) -> Result<Tensor> = match (gate.made_by(), factor) {
            (Some((Activation::Sigmoid { .. }, [inner])), 1.0) if is(Some(inner), [1.0, 0.0]) => {
                Tensor::silu
            }
            (Some((Activation::Sigmoid { .. }, [inner])), 1.0)
                if is(Some(inner), tanh_argument(2.0)) =>
            {
                Tensor::gelu_tanh
            }
            (Some((Activation::HardSigmoid { .. }, [inner])), 1.0)
                if is(Some(inner), [1.0, 0.0]) =>
            {
                Tensor::hard_swish
            }
            (_, 0.5) if is(raised(Math::Erf), [FRAC_1_SQRT_2, 0.0]) => Tensor::gelu,
            (_, 0.5) if is(raised(Math::Tanh), tanh_argument(1.0)) => Tensor::gelu_tanh,
            _ => return None,
        };
        Some(Box::new(move |new: &Values| activation(&new[x])) as _)
    })
}

/// `factor × xᵖᵒʷᵉʳ × gate`.
struct Term<'a> {
    factor: f64,
    power: usize,
    gate: Option<Value<'a>>,
}

impl<'a> Term<'a> {
    fn of(y: Value<'a>, x: Value<'a>, reach: usize) -> Option<Self> {
        let part = |y| Self::of(y, x, reach.checked_sub(1)?);
        Some(match (number(y), scaled(y), binary(y, Binary::Mul)) {
            _ if y == x => Self { factor: 1.0, power: 1, gate: None },
            (Some(factor), ..) => Self { factor, power: 0, gate: None },
            (_, Some((inner, factor)), _) => {
                part(inner).map(|term| Self { factor: term.factor * factor, ..term })?
            }
            (.., Some([a, b])) => {
                let (a, b) = (part(a)?, part(b)?);
                let gate = (a.gate.is_none() || b.gate.is_none()).then(|| a.gate.or(b.gate))?;
                Self { factor: a.factor * b.factor, power: a.power + b.power, gate }
            }
            _ => Self { factor: 1.0, power: 0, gate: Some(y) },
        })
    }
}

/// Returns the coefficients of `y` as a cubic in `x`, constant term first, if it is such a cubic.
fn polynomial(y: Value<'_>, x: Value<'_>, reach: usize) -> Option<[f64; 4]> {
    if y == x {
        return Some([0.0, 1.0, 0.0, 0.0]);
    }
    if let Some(constant) = number(y) {
        return Some([constant, 0.0, 0.0, 0.0]);
    }
    let part = |y| polynomial(y, x, reach.checked_sub(1)?);
    match y.made_by()? {
        (Binary::Pow, [base, power]) if base == x && number(power)? == 3.0 => {
            Some([0.0, 0.0, 0.0, 1.0])
        }
        (Binary::Div, [a, b]) => number(b).zip(part(a)).map(|(b, a)| a.map(|a| a / b)),
        (Binary::Add, [a, b]) => {
            part(a).zip(part(b)).map(|(a, b)| std::array::from_fn(|i| a[i] + b[i]))
        }
        (Binary::Mul, [a, b]) => {
            let (a, b, mut product) = (part(a)?, part(b)?, [0.0; 7]);
            (0..16).for_each(|i| product[i / 4 + i % 4] += a[i / 4] * b[i % 4]);
            product.first_chunk().copied().filter(|_| product[4..] == [0.0; 3])
        }
        _ => None,
    }
}
