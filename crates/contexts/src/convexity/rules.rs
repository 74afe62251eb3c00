//! The context that propagates curvature, sign and monotonicity through each op.

use overdub_core::backend::Storage;
use overdub_core::context::{Call, Context, Outputs};
use overdub_core::op::*;
use overdub_core::{Result, Tensor};

use super::facts::{Atom, DOWN, Facts, NEITHER, Pair, UP};
use crate::host;
use crate::symbolic::{is_square, meaning, only_moves};

pub(super) struct Rules;

pub(super) fn facts_of(x: &Tensor) -> Result<Facts> {
    meaning::<Facts>(x).cloned().map_or_else(|| Ok(Facts::constant(&host::values(x)?)), Ok)
}

/// A convex function that is least at 0, such as `|x|`.
fn bowl(x: &Facts) -> Atom {
    Atom { curvature: UP, direction: x.sign, sign: UP }
}

fn rising(curvature: Pair, sign: Pair) -> Atom {
    Atom { curvature, direction: UP, sign }
}

/// Returns the facts for `x` to a constant power. Like `log`, a fractional power is only defined
/// for nonnegative inputs.
fn power(x: &Facts, exponent: f64) -> Facts {
    let (is_whole, is_even) = (exponent.fract() == 0.0, exponent % 2.0 == 0.0);
    match exponent {
        0.0 => Facts::constant(&[1.0]),
        1.0 => x.clone(),
        2.0 => Facts { has_convex_root: x.under(bowl(x)).curvature.up, ..x.under(bowl(x)) },
        0.5 if x.has_convex_root => Facts::new(UP, UP, x.slope),
        0.0..1.0 => x.under(rising(DOWN, UP)),
        1.0.. if is_even || x.sign.up || !is_whole => x.under(bowl(x)),
        1.0.. => x.under(rising(x.sign, x.sign)),
        _ if x.sign.up || !is_whole => x.under(Atom { curvature: UP, direction: DOWN, sign: UP }),
        _ => Facts::new(NEITHER, if is_even { UP } else { x.sign }, NEITHER),
    }
}

fn of_function(function: Math, x: &Facts) -> Option<Facts> {
    let Properties { trend, sign, .. } = function.properties();
    let curvature = match trend {
        Trend::Convex => UP,
        Trend::Concave => DOWN,
        Trend::Rising => NEITHER,
        Trend::Wave(_) => return None,
    };
    let sign = match sign {
        Sign::NonNegative => UP,
        Sign::OfInput => x.sign,
        Sign::Unknown => NEITHER,
    };
    // A logarithm of a sum of exponentials is convex, and so is the root of a sum of squares.
    Some(match function {
        Math::Exp => Facts { has_convex_log: x.curvature.up, ..x.under(rising(curvature, sign)) },
        Math::Log if x.has_convex_log => Facts::new(UP, NEITHER, x.slope),
        Math::Log1p if x.has_convex_log => Facts::new(UP, UP, x.slope),
        Math::Sqrt => power(x, 0.5),
        _ => x.under(rising(curvature, sign)),
    })
}

fn of_activation(activation: Activation, x: &Facts) -> Option<Atom> {
    use Activation::*;
    Some(match activation {
        Softplus { .. } => rising(UP, UP),
        LogSigmoid { .. } => rising(DOWN, DOWN),
        Sigmoid { .. } | HardSigmoid { .. } | Relu6 { .. } => rising(NEITHER, UP),
        LeakyRelu { slope: factor @ 0.0.., .. } => {
            rising(Pair { up: factor <= 1.0, down: factor >= 1.0 }, x.sign)
        }
        Elu { alpha: 0.0..=1.0, .. } | Celu { alpha: 0.0.., .. } => rising(UP, x.sign),
        _ => return None,
    })
}

fn of_one(op: &dyn Op, x: &Facts) -> Option<Facts> {
    let atom = match op.primitive() {
        Some(Primitive::Math(&function)) => return of_function(function, x),
        Some(Primitive::Unary(op)) => match op {
            Unary::Neg => return Some(x.scaled(DOWN)),
            Unary::Abs => bowl(x),
            Unary::Relu => rising(UP, UP),
            Unary::Sign => rising(NEITHER, x.sign),
        },
        Some(Primitive::Reduce(op)) => match op.reduction {
            Reduction::Sum => return Some(x.scaled(UP)),
            Reduction::Max => rising(UP, x.sign),
            Reduction::Min => rising(DOWN, x.sign),
            Reduction::Prod => return None,
        },
        Some(_) => return None,
        None if op.is::<LogSumExp>() => rising(UP, x.sign.and(UP)),
        None => match (op.downcast_ref(), op.downcast_ref(), op.downcast_ref()) {
            (Some(Root { degree, .. }), ..) => return Some(power(x, degree.recip())),
            (_, Some(Pooling { kind: PoolKind::Average, .. }), _) => return Some(x.scaled(UP)),
            (_, Some(Pooling { kind: PoolKind::Max, .. }), _) => rising(UP, x.sign),
            (.., Some(Softmax { log: true, .. })) => {
                Atom { curvature: DOWN, direction: NEITHER, sign: DOWN }
            }
            _ => of_activation(*op.downcast_ref()?, x)?,
        },
    };
    Some(x.under(atom))
}

/// Returns the value of a constant's elements, if they are all equal.
fn uniform(x: &Tensor) -> Result<Option<f64>> {
    let all = host::values(x)?;
    Ok(all.first().copied().filter(|first| all.iter().all(|other| other == first)))
}

fn of_many(call: Call<'_>, x: &[Facts]) -> Result<Option<Facts>> {
    let (op, inputs) = (call.op(), call.inputs());
    let is_fixed = |index: usize| meaning::<Facts>(inputs[index]).is_none();
    let product = || match (is_fixed(0), is_fixed(1)) {
        (true, _) => x[1].scaled(x[0].sign),
        (_, true) => x[0].scaled(x[1].sign),
        _ => Facts::new(NEITHER, x[0].sign.through(x[1].sign), NEITHER),
    };
    let extreme = |side: Pair| {
        let both = x[0].plus(&x[1]);
        Facts::new(
            both.curvature.and(side),
            both.sign.or(x[0].sign.or(x[1].sign).and(side)),
            both.slope,
        )
    };
    Ok(Some(match op.downcast_ref() {
        Some(Binary::Add) => x[0].plus(&x[1]),
        Some(Binary::Sub) => x[0].plus(&x[1].scaled(DOWN)),
        Some(Binary::Mul) if is_square(call) => power(&x[0], 2.0),
        Some(Binary::Div) if is_fixed(0) => power(&x[1], -1.0).scaled(x[0].sign),
        Some(Binary::Mul | Binary::Div) => product(),
        Some(Binary::Maximum) => extreme(UP),
        Some(Binary::Minimum) => extreme(DOWN),
        Some(Binary::Pow) if is_fixed(1) => {
            return Ok(uniform(inputs[1])?.map(|exponent| power(&x[0], exponent)));
        }
        _ if op.is::<MatMul>() || op.is::<Convolution>() => product(),
        _ if (op.is::<Gather>() || op.is::<Scatter>()) && is_fixed(1) => x[0].scaled(UP),
        _ if op.is::<Select>() && is_fixed(0) => x[1].plus(&x[2]),
        // With a stop-gradient, the computed gradient would not be a subgradient.
        _ if op.is::<Gather>() || op.downcast_ref() == Some(&View::StopGradient) => {
            return Ok(None);
        }
        _ if only_moves(op) || op.is::<Cast>() => {
            x[1..].iter().fold(x[0].clone(), |all, operand| all.plus(operand))
        }
        _ => return Ok(None),
    }))
}

/// Returns whether `op` should not be decomposed: either its parts don't show its curvature, or it
/// has none and should itself be named as the culprit.
fn is_whole(op: &dyn Op) -> bool {
    op.is::<Activation>()
        || op.is::<Softmax>()
        || op.is::<LayerNorm>()
        || op.is::<BatchNorm>()
        || op.is::<Attention>()
}

impl Context for Rules {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let (op, inputs) = (call.op(), call.inputs());
        if !inputs.iter().any(|x| meaning::<Facts>(x).is_some()) {
            return call.proceed();
        }
        let x = inputs.iter().map(|x| facts_of(x)).collect::<Result<Vec<_>>>()?;
        let is_real = call.specs().iter().all(|spec| spec.dtype().is_float());
        let known = of_one(op, &x[0])
            .map_or_else(|| of_many(call, &x), |outcome| Ok(Some(outcome)))?
            .filter(|_| is_real);
        if known.is_none()
            && !is_whole(op)
            && let Some(outputs) = call.decompose()?
        {
            return Ok(outputs);
        }
        let cause = if known.is_some() { "breaks the rules" } else { "has no known curvature" };
        let mut facts = known.unwrap_or(Facts::new(NEITHER, NEITHER, NEITHER));
        if facts.curvature == NEITHER {
            let names =
                Vec::from_iter(x.iter().map(|operand| super::Curvature::of(operand).to_string()))
                    .join(" and ");
            let place = Some(call.path())
                .filter(|path| !path.is_empty())
                .map_or(String::new(), |path| format!(", in {path}"));
            let here = || {
                format!("`{}` of {names} {cause}{place}, at {}", op.name(), call.location()).into()
            };
            facts.culprit =
                Some(x.iter().find_map(|operand| operand.culprit.clone()).unwrap_or_else(here));
        }
        call.specs().iter().map(|spec| Storage::placeholder(spec, facts.clone())).collect()
    }
}
