//! What contexts cost: instructions under valgrind, and the time of reproducible training.
#![forbid(unsafe_code)]

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use overdub::context::{Call, Context, Outputs};
use overdub::contexts::profile::Profile;
use overdub::contexts::reproducible::Reproducible;
use overdub::prelude::*;
use overdub::random::{self, Generator};
use overdub::vision::networks::{ResNet, SmallCnn};

/// Two counts differ by this many forward passes, which leaves out the start and the first, cold passes.
const PASSES: [usize; 2] = [2, 4];
const ROUNDS: usize = 5;

struct Proceed;

impl Context for Proceed {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        call.proceed()
    }
}

fn nested(depth: usize, body: &dyn Fn() -> Result<()>) -> Result<()> {
    if depth == 0 { body() } else { within(Proceed, || nested(depth - 1, body)) }
}

fn infer(stack: &str, passes: usize) -> Result<()> {
    let (net, x) = Generator::new(0)
        .scope(|| (ResNet::resnet18(1000), random::normal([1, 3, 224, 224], DType::F32)));
    let (net, x) = (net?, x?);
    let body = || (0..passes).try_for_each(|_| net.forward(&x).map(drop));
    match stack {
        "ten that proceed" => nested(10, &body),
        "profile" => within(Profile::new(), body),
        _ => body(),
    }
}

fn instructions(stack: &str) -> Result<f64, Box<dyn Error>> {
    let count = |passes: usize| -> Result<f64, Box<dyn Error>> {
        let mut valgrind = Command::new("valgrind");
        valgrind.args(["--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null"]);
        valgrind
            .arg(std::env::current_exe()?)
            .args([stack, &passes.to_string()])
            .env("OVERDUB_THREADS", "1");
        let output = valgrind.output().map_err(|error| format!("valgrind: {error}"))?;
        let text = String::from_utf8(output.stderr)?;
        let figure = text
            .lines()
            .find_map(|line| line.split_once("refs:"))
            .filter(|_| output.status.success());
        Ok(figure.ok_or(text.clone())?.1.trim().replace(',', "").parse()?)
    };
    Ok((count(PASSES[1])? - count(PASSES[0])?) / (PASSES[1] - PASSES[0]) as f64)
}

/// The best times of a gradient, without the context and with it.
fn reproducible<N: Layer + Adapt>(net: N, shape: [usize; 4]) -> Result<[Duration; 2]> {
    let (x, mut best) = (random::normal(shape, DType::F32)?, [Duration::MAX; 2]);
    let step = || {
        let start = Instant::now();
        training(|| grad(&net, |net| net.forward(&x)?.square()?.mean(..))).map(|_| start.elapsed())
    };
    for _ in 0..ROUNDS {
        best = [best[0].min(step()?), best[1].min(within(Reproducible::new(), step)?)];
    }
    Ok(best)
}

fn main() -> Result<(), Box<dyn Error>> {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [stack, passes] => return Ok(infer(stack, passes.parse()?)?),
        [only] if only == "times" => {}
        [] => {
            let plain = instructions("none")?;
            println!("ResNet-18 at batch 1: {:.1} million instructions", plain / 1e6);
            for stack in ["ten that proceed", "profile"] {
                println!("  {stack}: {:+.2}%", 100.0 * (instructions(stack)? / plain - 1.0));
            }
        }
        _ => return Err("give `times`, or nothing".into()),
    }
    for (name, [plain, exact]) in [
        (
            "the small CNN at batch 128",
            reproducible(SmallCnn::new([1, 28, 28], 10)?, [128, 1, 28, 28])?,
        ),
        ("ResNet-18 at batch 2", reproducible(ResNet::resnet18(1000)?, [2, 3, 224, 224])?),
    ] {
        let ratio = exact.div_duration_f64(plain);
        println!(
            "A reproducible gradient of {name}: {exact:.0?} against {plain:.0?}, or {ratio:.0} times"
        );
    }
    Ok(())
}
