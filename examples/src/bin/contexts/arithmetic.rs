//! Where floats let a formula down.

use overdub::contexts::debug::CheckFinite;
use overdub::contexts::fuzz::Fuzz;
use overdub::contexts::reproducible::Reproducible;
use overdub::contexts::rounding::Rounding;
use overdub::prelude::*;
use overdub::{nn, random};

pub(crate) fn debug() -> Result<()> {
    let logits = Tensor::from_vec(vec![0.5f32, -3.0, 20.0], [3])?;
    let entropy = || {
        let p = logits.sigmoid()?;
        let q = (1.0 - &p)?;
        ((&p * p.log())? + &q * q.log())?.sum_all()? * -1
    };
    println!("The loss is {}", entropy()?.item::<f32>()?);
    within(CheckFinite::new(), entropy).inspect_err(|error| println!("{error}")).ok();
    Ok(())
}

pub(crate) fn fuzz() -> Result<()> {
    let corner = |value: f64| Tensor::full([2, 3], value, DType::F32);
    let (low, high) = (corner(-4.0)?, corner(4.0)?);
    let apart = |pair: &Tensor| (pair.at(0, 0)? - pair.at(0, 1))? + 0.5;
    let naive = |pair: &Tensor| (1.0 - apart(pair)?.square()?.sum_all()?.sqrt()?)?.relu();
    let stable = |pair: &Tensor| (1.0 - apart(pair)?.norm(..)?)?.relu();
    for (name, finding) in [
        ("As written", Fuzz::new().run(&low, &high, naive)?),
        ("Rewritten", Fuzz::new().run(&low, &high, stable)?),
    ] {
        match finding {
            Some(finding) => {
                println!("{name}: at {:?}, {}", finding.input.to_vec::<f32>()?, finding.cause)
            }
            None => println!("{name}: nothing found"),
        }
    }
    Ok(())
}

pub(crate) fn rounding() -> Result<()> {
    let x = (random::normal([1000], DType::F32)? + 16)?;
    let variances = || Ok([(x.square()?.mean(0) - x.mean(0)?.square()?)?, x.var(0, 0)?]);
    for (name, bits) in [("f32", 24), ("bf16", 8)] {
        let [one, two] =
            Rounding::new(bits).digits(20, variances)?.map(|finding| finding.item::<f32>());
        println!(
            "In {name}, a variance has {:.1} digits in one pass, and {:.1} in two passes",
            one?, two?
        );
    }
    Ok(())
}

pub(crate) fn reproducible() -> Result<()> {
    let (layer, batch) = (nn::Linear::new(32, 4)?, random::normal([500, 32], DType::F32)?);
    let shuffled = batch.index_select(0, &random::permutation(500)?)?;
    let gradient =
        |x: &Tensor| grad(&layer, |layer| layer.forward(x)?.tanh()?.mean(..))?.weight.to_bytes();
    let is_same = || Result::<_>::Ok(gradient(&batch)? == gradient(&shuffled)?);
    println!(
        "The same bits without the context: {}, and with it: {}",
        is_same()?,
        within(Reproducible::new(), is_same)?
    );
    Ok(())
}
