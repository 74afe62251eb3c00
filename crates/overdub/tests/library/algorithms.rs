//! Forcing, observing and tuning the CPU's convolution algorithms, and reusing packed weights.

use std::process::Command;

use overdub::ops::{self, Conv};
use overdub::random::{self, Generator};
use overdub::tuning::{self, Algorithm};

use crate::*;

fn ran(body: impl FnOnce() -> Result<Tensor>) -> Result<Vec<Algorithm>> {
    Ok(tuning::observe(body)?.1.iter().map(tuning::Run::algorithm).collect())
}

/// Weights such as a network learns.
fn learned(shape: &[usize]) -> Result<Tensor> {
    Generator::new(1).scope(|| random::normal(shape, DType::F32))
}

fn all_passes(x: &Tensor, w: &Tensor, conv: &Conv) -> Result<Tensor> {
    Ok(grad(&(x.clone(), w.clone()), |(x, w)| ops::conv(x, w, conv)?.sum_all())?.0)
}

#[test]
fn a_forced_algorithm_runs_all_three_passes_or_declines() -> Result<()> {
    let (x, w) = (ones([1, 2, 9, 9]), ones([2, 2, 3, 3]));
    let forced =
        |conv: Conv| ran(|| tuning::force(Algorithm::Winograd8, || all_passes(&x, &w, &conv)));
    assert_eq!(forced(Conv::new())?, [Algorithm::Winograd8; 3]);
    assert!(!forced(Conv::new().stride(2))?.contains(&Algorithm::Winograd8));
    let spoilt = (&x * f32::NAN)?;
    assert_eq!(
        ran(|| tuning::force(Algorithm::Fft16, || ops::conv(&spoilt, &w, &Conv::new())))?,
        [Algorithm::Gemm]
    );
    Ok(())
}

#[test]
fn every_kind_of_convolution_takes_a_fast_path_by_default() -> Result<()> {
    let (plain, x, w) = (Conv::new(), ones([4, 64, 30, 30]), learned(&[64, 64, 3, 3])?);
    let runs = [
        ran(|| all_passes(&x, &w, &plain.clone().uneven_padding(0, 2).flip(true)))?,
        ran(|| ops::conv_transpose(&x, &w, &plain, 0))?,
        ran(|| all_passes(&ones([4, 64, 900]), &learned(&[64, 64, 9])?, &plain))?,
        ran(|| all_passes(&ones([1, 64, 8, 18, 18]), &learned(&[64, 64, 3, 3, 3])?, &plain))?,
        ran(|| all_passes(&ones([4, 32, 44, 44]), &learned(&[32, 32, 13, 13])?, &plain))?,
        ran(|| all_passes(&x, &learned(&[64, 1, 3, 3])?, &plain.clone().groups(64)))?,
    ];
    assert!(
        runs.iter().all(|runs| !runs.is_empty() && !runs.contains(&Algorithm::Gemm)),
        "{runs:?}"
    );
    Ok(())
}

#[test]
fn a_deep_layer_on_few_pixels_gives_the_same_bits_on_every_call() -> Result<()> {
    let draw = |shape| Generator::new(3).scope(|| random::normal(shape, DType::F32));
    let (x, w) = (draw([1, 150, 7, 7])?, draw([150, 150, 3, 3])?);
    for &algorithm in Algorithm::ALL {
        let w = (&w * 1)?;
        let call =
            || values(&tuning::force(algorithm, || ops::conv(&x, &w, &Conv::new())).unwrap());
        assert!(call() == call(), "{algorithm}");
    }
    Ok(())
}

#[test]
fn kept_weights_give_the_same_bits_and_never_serve_another_view_or_shape() -> Result<()> {
    let (x, both) = Generator::new(2).scope(|| {
        (random::normal([1, 24, 13, 13], DType::F32), random::normal([48, 24, 3, 3], DType::F32))
    });
    let (x, both) = (x?, both?);
    let views = [both.slice(0, ..24)?, both.slice(0, 24..)?, both.slice(0, ..24)?.transpose(0, 1)?];
    let uses = [
        (13, Conv::new()),
        (9, Conv::new().padding(1)),
        (13, Conv::new().stride(2)),
        (3, Conv::new().stride(4).padding(2)),
    ];
    for &algorithm in Algorithm::ALL {
        for (w, (size, conv)) in
            views.iter().cycle().take(9).flat_map(|w| uses.iter().map(move |used| (w, used)))
        {
            let x = x.slice(2, ..*size)?;
            let results = |w: &Tensor| {
                tuning::force(algorithm, || {
                    [ops::conv(&x, w, conv), all_passes(&x, w, conv)].map(|y| values(&y.unwrap()))
                })
            };
            assert!(results(w) == results(&tensor(&values(w), w.shape())), "{algorithm} {conv:?}");
        }
    }
    Ok(())
}

#[test]
fn later_processes_use_the_tuned_winners_unless_the_file_is_stale_or_damaged() -> Result<()> {
    const ROLE: &str = "OVERDUB_TEST_TUNING_ROLE";
    let with = |weights: &Tensor| ops::conv(&ones([1, 8, 12, 12]), weights, &Conv::new());
    let convolve = || with(&learned(&[8, 8, 3, 3])?);
    if let Ok(role) = std::env::var(ROLE) {
        if role == "tune" {
            tuning::tune(convolve, |timings| println!("<{}>", timings.times[0].0))?;
        }
        let ran = if role == "count" { ran(|| with(&ones([8, 8, 3, 3]))) } else { ran(convolve) };
        println!("<{}>", ran?[0]);
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let process = |role: &str, threads: &str| -> Result<Vec<String>> {
        let mut this_test = Command::new(std::env::current_exe()?);
        this_test.args(["later_processes_use", "--nocapture"]).env(ROLE, role);
        let output = this_test
            .env("OVERDUB_CACHE_DIR", folder.path())
            .env("OVERDUB_THREADS", threads)
            .output()?;
        let text = String::from_utf8_lossy(&output.stdout);
        Ok(text.split('<').filter_map(|part| Some(part.split_once('>')?.0.to_owned())).collect())
    };
    let (default, tuned) = (process("run", "2")?, process("tune", "2")?);
    assert_eq!([&tuned[1], &process("run", "2")?[0]], [&tuned[0]; 2]);

    // No timing would pick this one, so it shows exactly when the file is being followed.
    let path = folder.path().read_dir()?.next().unwrap()?.path();
    let text = std::fs::read_to_string(&path)?.replace(&format!("{}\t", tuned[0]), "fft32\t");
    let body = &text[..text.len() - 17];
    let signed = |body: &str| {
        let fnv = body.bytes().fold(0xCBF2_9CE4_8422_2325_u64, |h, b| {
            (h ^ u64::from(b)).wrapping_mul(0x100_0000_01B3)
        });
        format!("{body}{fnv:016x}\n")
    };
    std::fs::write(&path, signed(body))?;
    assert_eq!(
        (process("run", "2")?, process("run", "3")?),
        (vec!["fft32".to_owned()], default.clone())
    );
    assert_eq!(process("count", "2")?, ["gemm"], "a stencil is applied directly, whatever won");
    let stale = signed(&body.replace("release ", "release 0.0.0+"));
    let unfit = signed(&body.replace("fft32", "depthwise"));
    for bytes in
        [text.as_bytes(), stale.as_bytes(), unfit.as_bytes(), body.as_bytes(), b"", b"\xFF\n\n"]
    {
        std::fs::write(&path, bytes)?;
        assert_eq!(process("run", "2")?, default);
    }
    Ok(())
}
