//! Writes the snake activation as a GPU kernel with a gradient, and checks it against built-in ops.

use overdub::ensure;
use overdub::gpu::{Grid, Kernel, kernel, thread};
use overdub::prelude::*;
use overdub::random::{self, Generator};

/// An input, and a frequency for each of its elements.
type Inputs = (Tensor, Tensor);

#[kernel]
fn snake_forward(y: &mut Tensor, (x, a): &Inputs) {
    let i = thread();
    let sine = (a[i] * x[i]).sin();
    y[i] = x[i] + sine * sine / a[i];
}

#[kernel]
fn snake_backward((dx, da): &mut Inputs, ((x, a), dy): &(Inputs, Tensor)) {
    let i = thread();
    let (sine, slope) = ((a[i] * x[i]).sin(), (2.0 * a[i] * x[i]).sin());
    dx[i] = dy[i] * (1.0 + slope);
    da[i] = dy[i] * (x[i] * slope - sine * sine / a[i]) / a[i];
}

/// x + sin²(a x) / a.
fn snake(x: &Tensor, a: &Tensor) -> Result<Tensor> {
    let grid = Grid::threads(x.len());
    // Broadcasting here leaves the sum in `a`'s gradient to the library.
    let inputs = (x.clone(), a.broadcast_to(x.shape())?);
    Kernel::new(snake_forward)
        .derivative(move |inputs, _, dy| {
            Kernel::new(snake_backward).launch(grid, inputs, &(inputs.clone(), dy.clone()))
        })
        .launch(grid, &x.full_like(0)?, &inputs)
}

fn built_in(x: &Tensor, a: &Tensor) -> Result<Tensor> {
    x + (a * x)?.sin()?.square()? / a
}

fn check(name: &str, ours: &Tensor, theirs: &Tensor) -> Result<()> {
    let error = (ours - theirs)?.abs()?.max(..)?.item::<f64>()?;
    ensure!(error < 1e-12, Invalid, "{name} is off by {error:.1e}");
    println!("{name} is within {error:.1e}");
    Ok(())
}

fn main() -> overdub::Result<()> {
    let x = Generator::new(0).scope(|| random::normal([5, 4], DType::F64))?;
    let a = Tensor::linspace(0.5, 2.0, 4, DType::F64)?;
    check("The value", &snake(&x, &a)?, &built_in(&x, &a)?)?;

    // The square makes the incoming gradient uneven, so a rule that ignored it would fail.
    let at = (x, a);
    let ours = grad(&at, |(x, a)| snake(x, a)?.square()?.sum_all())?;
    let theirs = grad(&at, |(x, a)| built_in(x, a)?.square()?.sum_all())?;
    check("The gradient at x", &ours.0, &theirs.0)?;
    check("The gradient at a", &ours.1, &theirs.1)
}
