//! Statements about every input, and not only those that were tried.

use std::f64::consts::PI;

use overdub::contexts::constraints::Constraint;
use overdub::contexts::convexity::{Sign, analyze, minimize};
use overdub::contexts::intervals;
use overdub::prelude::*;
use overdub::{nn, ops, optim, random};

pub(crate) fn controller() -> Result<()> {
    let mut net = nn::Sequential::new()
        .then(nn::Linear::new(2, 16)?)
        .then(nn::Relu)
        .then(nn::Linear::new(16, 1)?);
    let (states, mut adam) =
        (((random::uniform([1000, 2], DType::F32)? * 2)? - 1)?, optim::Adam::new(0.01));
    let torques = ((states.slice(1, ..1)? * -0.8)? - states.slice(1, 1..)? * 0.3)?;
    for _ in 0..300 {
        let gradients = grad(&net, |net| (net.forward(&states) - &torques)?.square()?.mean(..))?;
        adam.step(&mut net, &gradients)?;
    }
    for noise in [0.01, 0.1] {
        let (low, high) = intervals::around(&states, noise, |states| net.forward(states))?;
        let safe = low.ge(-1)?.minimum(high.le(1)?)?.sum_all()?.item::<i64>()?;
        println!("With sensors off by up to {noise}, {safe} of 1000 states are proved safe");
    }
    Ok(())
}

pub(crate) fn arm() -> Result<()> {
    let hand = |angles: &Tensor| {
        let (upper, lower) = (angles.at(0, 0)?, angles.sum(0)?);
        Ok([(upper.cos()? + lower.cos()? * 0.8)?, (upper.sin()? + lower.sin()? * 0.8)?])
    };
    let reach = Constraint::new(&Tensor::zeros([2], DType::F64)?, &[[1.2; 2], [0.6; 2]], hand)?;
    let boxes = reach.pave(&[[-PI, PI]; 2], 1e-8)?.boundary;
    let mut poses = Vec::from_iter(
        boxes
            .iter()
            .map(|angles| format!("shoulder {:.5}, elbow {:.5}", angles[0][0], angles[1][0])),
    );
    poses.sort();
    poses.dedup();
    println!("{}\nThere is no other", poses.join("\n"));
    Ok(())
}

pub(crate) fn robust_line() -> Result<()> {
    let x = Tensor::linspace(0.0, 1.0, 100, DType::F64)?;
    let is_outlier = random::uniform([100], DType::F64)?.lt(0.1)?;
    let y = is_outlier
        .select(&x.full_like(50)?, ((&x * 3)? + 1)? + random::normal([100], DType::F64)? * 0.05)?;
    let (columns, start) =
        (ops::stack([&x, &x.full_like(1)?], 1)?, Tensor::zeros([2], DType::F64)?);
    let errors = |line: &Tensor| (columns.matmul(line) - &y)?.abs();
    let capped = analyze(&start, Sign::Unknown, |line| errors(line)?.minimum(1)?.sum_all())?;
    println!("A capped loss may have several valleys: {}", capped.culprit.unwrap_or_default());
    let (line, _) = minimize(&start, 2000, |line| errors(line)?.sum_all())?;
    println!(
        "The absolute error is convex, and least for the slope and intercept {:.2?}",
        line.to_vec::<f64>()?
    );
    Ok(())
}
