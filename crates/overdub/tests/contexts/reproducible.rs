//! The same bits, however the work is shared out.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::Command;

use overdub::contexts::reproducible::Reproducible;
use overdub::optim::Adam;

use crate::*;

fn exactly<R>(body: impl FnOnce() -> R) -> R {
    within(Reproducible::new(), body)
}

/// Of many sizes.
fn wild(seed: u64, shape: &[usize]) -> Result<Tensor> {
    normal(seed, shape) * (normal(seed + 100, shape) * 2)?.exp()
}

#[test]
fn the_order_of_terms_changes_no_bit() -> Result<()> {
    let order = Generator::new(0).scope(|| random::permutation(70))?;
    let (x, w) = (wild(1, &[70, 70, 5, 5])?, wild(2, &[70, 70, 3, 3])?);
    let results = |x: &Tensor, w: &Tensor| -> Result<_> {
        let [a, b] = [x, w].map(|tensor| tensor.flatten(2)?.at(2, 0));
        Ok([
            x.sum([1, 2])?,
            a?.matmul(&b?.transpose(0, 1)?)?,
            ops::conv(x, w, &Conv::new().padding(1))?,
        ]
        .map(|tensor| bytes(&tensor)))
    };
    let shuffled = [x.index_select(1, &order)?, w.index_select(1, &order)?];
    assert!(exactly(|| results(&x, &w))? == exactly(|| results(&shuffled[0], &shuffled[1]))?);
    let (plain, other) = (results(&x, &w)?, results(&shuffled[0], &shuffled[1])?);
    assert!(plain.iter().zip(&other).all(|(a, b)| a != b));
    Ok(())
}

#[test]
fn results_and_gradients_are_those_of_f64_rounded_once() -> Result<()> {
    let inputs = [wild(1, &[3, 4, 6, 7])?, wild(2, &[6, 2, 3, 2])?, wild(3, &[6])?];
    let dy = wild(4, &[3, 6, 3, 8])?;
    let all = |inputs: &[Tensor; 3]| -> Result<_> {
        let options = Conv::new().groups(2).padding(1).stride([2, 1]);
        let (y, pullback) =
            overdub::vjp(inputs, |[x, w, b]| ops::conv_with_bias(x, w, Some(b), &options))?;
        let gradients = pullback.apply(&dy.cast(y.dtype())?)?;
        Ok(Vec::from_iter([y].iter().chain(&gradients).flat_map(values)))
    };
    let (found, expected) = (exactly(|| all(&inputs))?, all(&inputs.cast_floats(DType::F64)?)?);
    assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 6e-8 * b.abs() + 1e-6));
    let inside = grad(&inputs[0], |x| exactly(|| x.exp()?.log()?.sum_all()))?;
    assert!(values(&inside).iter().all(|value| !value.is_finite() || (value - 1.0).abs() < 1e-5));
    Ok(())
}

#[test]
fn infinities_and_nans_reach_only_their_own_sums() -> Result<()> {
    let x =
        vector(&[1.0, 2.0, f32::INFINITY, 1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 0.0])
            .reshape([4, 2])?;
    for y in exactly(|| [x.sum(1), x.matmul(&vector(&[1.0, 1.0]))]) {
        assert_eq!(format!("{:?}", values(&y?)), "[3.0, inf, NaN, NaN]");
    }
    let huge = Tensor::from_vec(vec![1e300f64; 2], [2])?;
    assert_refused(exactly(|| huge.sum(0)), ErrorKind::Unsupported, &["2^400"]);
    Ok(())
}

fn trained() -> Result<u64> {
    let (mut net, images, mut adam) =
        (small_network()?, wild(0, &[256, 2, 8, 8])?, Adam::new(0.01));
    for _ in 0..5 {
        let gradients = training(|| grad(&net, |net| loss(net, &images)))?;
        adam.step(&mut net, &gradients)?;
    }
    let mut hasher = DefaultHasher::new();
    bytes(&net).hash(&mut hasher);
    Ok(hasher.finish())
}

#[test]
fn training_has_the_same_bytes_on_one_and_two_threads_and_on_each_instruction_set() -> Result<()> {
    const CHILD: &str = "OVERDUB_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        println!("<{}> <{}>", exactly(trained)?, trained()?);
        return Ok(());
    }
    let run = |(threads, set): (&str, &str)| {
        let mut this_test = Command::new(std::env::current_exe().unwrap());
        this_test.args(["training_has_the_same_bytes", "--nocapture"]).env(CHILD, "1");
        let text = String::from_utf8(
            this_test
                .env("OVERDUB_THREADS", threads)
                .env("OVERDUB_SIMD", set)
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap();
        Vec::from_iter(text.split('<').filter_map(|part| Some(part.split_once('>')?.0.to_owned())))
    };
    let all = [("1", ""), ("2", ""), ("3", "avx2"), ("2", "sse2")].map(run);
    assert!(all.iter().all(|run| run[0] == all[0][0]), "{all:?}");
    assert!(all.iter().any(|run| run[1] != all[0][1]), "without the context they should differ");
    Ok(())
}
