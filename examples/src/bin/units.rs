//! Attaches physical units to tensors, and refuses to add metres to seconds, even under `grad`.

use std::fmt;
use std::sync::Arc;

use overdub::context::{Call, Context, Key, Outputs};
use overdub::op::{Binary, MatMul, Math, Reduce, Reduction, Unary, View};
use overdub::prelude::*;
use overdub::{Error, ErrorKind, ensure};

/// The powers of metres and of seconds.
#[derive(Clone, Copy, Default, PartialEq)]
struct Unit(f32, f32);

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "m^{} s^{}", self.0, self.1)
    }
}

#[derive(Default)]
struct Units(Key<Unit>);

impl Units {
    fn of(&self, x: &Tensor) -> Unit {
        self.0.get(x).copied().unwrap_or_default()
    }

    /// The unit of an op's results, if there is a rule for it.
    fn rule(&self, call: Call<'_>) -> Result<Option<Unit>> {
        let units: Vec<_> = call.inputs().iter().map(|x| self.of(x)).collect();
        if units.iter().all(|&unit| unit == Unit::default()) {
            return Ok(Some(Unit::default()));
        }
        let op = call.op();
        let is_linear = op.is::<View>()
            || op.downcast_ref() == Some(&Unary::Neg)
            || op.downcast_ref::<Reduce>().is_some_and(|op| op.reduction == Reduction::Sum);
        Ok(match (op.downcast_ref(), &units[..]) {
            (Some(Binary::Add | Binary::Sub), &[a, b]) => {
                ensure!(a == b, Invalid, "the units {a} and {b} differ");
                Some(a)
            }
            (Some(Binary::Mul), [a, b]) => Some(Unit(a.0 + b.0, a.1 + b.1)),
            (Some(Binary::Div), [a, b]) => Some(Unit(a.0 - b.0, a.1 - b.1)),
            (_, [a, b]) if op.is::<MatMul>() => Some(Unit(a.0 + b.0, a.1 + b.1)),
            (_, [a]) if op.downcast_ref() == Some(&Math::Sqrt) => Some(Unit(a.0 / 2.0, a.1 / 2.0)),
            (_, &[a]) if is_linear => Some(a),
            _ => None,
        })
    }
}

impl Context for Units {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        match self.rule(call)? {
            Some(unit) => Ok(call.proceed()?.iter().map(|y| self.0.attach(y, unit)).collect()),
            None => call.decompose()?.ok_or_else(|| {
                Error::new(ErrorKind::Unsupported, "there is no rule for inputs with units")
            }),
        }
    }
}

fn main() -> overdub::Result<()> {
    let units = Arc::new(Units::default());
    let quantity = |value, unit| -> Result<Tensor> {
        Ok(units.0.attach(&Tensor::full([], value, DType::F32)?, unit))
    };
    let show = |name, x: Result<Tensor>| match x {
        Ok(x) => println!("{name}: {x:.2} in {}", units.of(&x)),
        Err(error) => println!("{name}: {error}"),
    };
    let height = quantity(100.0, Unit(1.0, 0.0))?;
    let gravity = quantity(9.81, Unit(1.0, -2.0))?;
    let time = quantity(3.0, Unit(0.0, 1.0))?;
    let position = |t: &Tensor| &height - &gravity * (t.square()? / 2.0);

    // Around `grad`, the context sees the backward pass, so gradients get units too.
    within(units.clone(), || {
        show("Position", position(&time));
        show("Velocity", grad(&time, position));
        show("Acceleration", grad(&time, |t| grad(t, position)));
        show("Metres plus seconds", &height + &time);
        show("The same under grad", grad(&time, |t| &height + t));
    });
    Ok(())
}
