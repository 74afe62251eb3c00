//! Everyday ops where stored values don't reach: extreme inputs, empty ones, sampling and bad input.

use std::f64::consts::PI;
use std::fmt::Debug;

use overdub::contexts::debug::CheckFinite;
use overdub::contexts::intervals::bounds;
use overdub::ops::{self, Padding, Resize};
use overdub::random::{self, Generator};
use overdub::{ErrorKind, compile};

use crate::*;

const INFINITY: f64 = f64::INFINITY;

type Method = fn(&Tensor) -> Result<Tensor>;

fn doubles(values: &[f64]) -> Tensor {
    Tensor::from_vec(values.to_vec(), [values.len()]).unwrap()
}

fn integers(x: &Tensor) -> Vec<i64> {
    x.to_vec().unwrap()
}

/// Each element must be within `tolerance` of its own expected magnitude.
#[track_caller]
fn assert_each_near(name: &str, found: &Tensor, expected: &[f64], tolerance: f64) {
    let found = found.cast(DType::F64).unwrap().to_vec::<f64>().unwrap();
    assert_eq!(found.len(), expected.len());
    for (at, (&a, &b)) in found.iter().zip(expected).enumerate() {
        let is_near = b.is_finite() && (a - b).abs() <= tolerance * b.abs();
        assert!(a == b || is_near || a.is_nan() && b.is_nan(), "{name}, {at}: {a:e} isn't {b:e}");
    }
}

/// Numbers that `f32` holds exactly, of both signs: tiny, huge, and close to 1.
fn edges() -> Vec<f64> {
    let sizes = [0.0, 1e-30, 1e-5, 0.4, 0.6, 0.999_999_9, 1.0, 1.000_001, 2.5, 8.5, 89.0, 1e30];
    let sizes = sizes.into_iter().chain([f32::INFINITY, f32::NAN]).map(f64::from);
    sizes.flat_map(|size| [size, -size]).collect()
}

#[test]
fn functions_keep_their_relative_accuracy_at_the_edges() -> Result<()> {
    type Reference = fn(f64) -> f64;
    let functions: [(&str, Method, Reference); 12] = [
        ("tan", Tensor::tan, libm::tan),
        ("asin", Tensor::asin, libm::asin),
        ("acos", Tensor::acos, libm::acos),
        ("sinh", Tensor::sinh, libm::sinh),
        ("cosh", Tensor::cosh, libm::cosh),
        ("asinh", Tensor::asinh, libm::asinh),
        ("acosh", Tensor::acosh, |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) }),
        ("atanh", Tensor::atanh, libm::atanh),
        ("erfc", Tensor::erfc, libm::erfc),
        ("log2", Tensor::log2, libm::log2),
        ("log10", Tensor::log10, libm::log10),
        ("trunc", Tensor::trunc, libm::trunc),
    ];
    let x = doubles(&edges());
    for (name, ours, reference) in functions {
        let exact = Vec::from_iter(edges().into_iter().map(reference));
        assert_each_near(name, &ours(&x)?, &exact, 1e-14);
        let rounded = Vec::from_iter(exact.iter().map(|&y| f64::from(y as f32)));
        assert_each_near(name, &ours(&x.cast(DType::F32)?)?, &rounded, 5e-7);
    }
    assert_eq!(values(&vector(&[0.125, 8.0, 8192.0]).log2()?), [-3.0, 3.0, 13.0]);
    assert_eq!(doubles(&[1e-3, 1e3, 1e15]).log10()?.to_vec::<f64>()?, [-3.0, 3.0, 15.0]);
    Ok(())
}

#[test]
fn functions_of_two_floats_follow_c_at_zeros_and_infinities() -> Result<()> {
    let (all, x) = (edges(), doubles(&edges()));
    let table = |f: fn(f64, f64) -> f64| {
        Vec::from_iter(all.iter().flat_map(|&a| all.iter().map(move |&b| f(a, b))))
    };
    assert_each_near("atan2", &x.unsqueeze(1)?.atan2(&x)?, &table(libm::atan2), 1e-15);
    let x = x.cast(DType::F32)?;
    assert_each_near("hypot", &x.unsqueeze(1)?.hypot(&x)?, &table(libm::hypot), 3e-7);

    let a = doubles(&[0.0, 1e300, -INFINITY, INFINITY, f64::NAN]);
    let b = doubles(&[-50.0, 1e300, -INFINITY, INFINITY, INFINITY]);
    let expected = [f64::exp(-50.0), 1e300, -INFINITY, INFINITY, f64::NAN];
    assert_each_near("logaddexp", &a.logaddexp(&b)?, &expected, 1e-15);
    // These are Python's results.
    let (a, b) = (doubles(&[1.0, -1.0, 1.0, 0.0]), doubles(&[0.1, INFINITY, 0.0, 0.0]));
    assert_each_near("floor_divide", &a.floor_divide(&b)?, &[9.0, -1.0, INFINITY, f64::NAN], 0.0);
    assert_each_near("xlogy", &b.xlogy(0)?, &[-INFINITY, -INFINITY, 0.0, 0.0], 0.0);
    let largest = vector(&[f32::INFINITY, f32::NEG_INFINITY]).cast(DType::F16)?.nan_to_num(0.0)?;
    assert_each_near("nan_to_num", &largest, &[65_504.0, -65_504.0], 0.0);
    Ok(())
}

#[test]
fn special_functions_are_right_in_their_tails_and_at_their_poles() -> Result<()> {
    let points = [1e-200, 1e-5, 0.3, 2.5, 9.99, 10.0, 1e200, -1e-9, -7.25, 0.0, -3.0, INFINITY];
    assert_each_near("lgamma", &doubles(&points).lgamma()?, &points.map(libm::lgamma), 1e-13);
    // ψ(1) is minus Euler's constant, and ψ(x) is nearly -1 / x at 0 and log x at infinity.
    let digamma = doubles(&[1.0, 1e-100, 1e100, 0.0, -2.0]).digamma()?;
    let expected = [-0.577_215_664_901_532_9, -1e100, 1e100f64.ln(), -INFINITY, f64::NAN];
    assert_each_near("digamma", &digamma, &expected, 1e-14);
    let tail = [0.5001, 3.0, 6.2, 6.3, 26.0];
    assert_each_near("erfc", &doubles(&tail).erfc()?, &tail.map(libm::erfc), 1e-13);

    let rests = [0.25, 1.0 / 1024.0, f64::EPSILON / 2.0];
    let inverses = doubles(&rests.map(|rest| 1.0 - rest)).erfinv()?.to_vec::<f64>()?;
    let found = doubles(&Vec::from_iter(inverses.into_iter().map(libm::erfc)));
    assert_each_near("erfinv", &found, &rests, 1e-13);
    let expected = [1e-200 * PI.sqrt() / 2.0, -INFINITY, f64::NAN];
    assert_each_near("erfinv", &doubles(&[1e-200, -1.0, 1.5]).erfinv()?, &expected, 1e-15);
    Ok(())
}

#[test]
fn gradients_stay_finite_where_squares_would_overflow() -> Result<()> {
    let slope =
        |x: &[f32], f: Method| within(CheckFinite::new(), || grad(&vector(x), |x| f(x)?.sum_all()));
    assert_each_near("asinh", &slope(&[1e30, 0.0], Tensor::asinh)?, &[1e-30, 1.0], 1e-6);
    assert_each_near("acosh", &slope(&[1e30], Tensor::acosh)?, &[1e-30], 1e-6);
    assert_each_near("log_cosh", &slope(&[-1e30, 1e-9], Tensor::log_cosh)?, &[-1.0, 1e-9], 1e-6);
    let hypot: Method = |x| x.at(0, 0)?.hypot(x.at(0, 1));
    let atan2: Method = |x| x.at(0, 0)?.atan2(x.at(0, 1));
    assert_each_near("hypot", &slope(&[3e30, 4e30], hypot)?, &[0.6, 0.8], 1e-6);
    assert_each_near("atan2", &slope(&[3e-30, 4e-30], atan2)?, &[16e28, -12e28], 1e-6);
    let own_distances: Method = |x| ops::cdist(&x.unsqueeze(1)?, &x.unsqueeze(1)?);
    for function in [hypot, atan2, own_distances] {
        assert_eq!(values(&slope(&[0.0, 0.0], function)?), [0.0, 0.0]);
    }
    Ok(())
}

#[test]
fn top_k_is_the_start_of_a_sort_with_its_ties_and_nans() -> Result<()> {
    let x = Generator::new(1).scope(|| random::normal([3, 700], DType::F32))?;
    let x = (&x * 3)?.round()?.masked_fill(&x.gt(2.5)?, f32::NAN)?;
    for x in [x.clone(), x.sort(1, false)?.0, x.cast(DType::BF16)?, x.cast(DType::I8)?] {
        for k in [0, 1, 9, 400, 700] {
            for (descending, (_, places)) in [(true, x.top_k(1, k)?), (false, x.bottom_k(1, k)?)] {
                assert_eq!(integers(&places), integers(&x.argsort(1, descending)?.slice(1, ..k)?));
            }
        }
    }
    Ok(())
}

#[test]
fn nans_and_empty_tensors_follow_pytorch() -> Result<()> {
    let x = vector(&[2.0, f32::NAN, 1.0, f32::NAN, 2.0]);
    assert!(values(&x.median(0)?.0)[0].is_nan() && values(&x.quantile(0, 0.0)?)[0].is_nan());
    assert_eq!(integers(&x.median(0)?.1), [1]);
    assert_eq!(integers(&x.unique()?.2), [1, 2, 1, 1]);
    assert_eq!(x.is_in(&x)?.to_vec::<bool>()?, [true, false, true, false, true]);
    assert_eq!(integers(&x.histogram(2, 1.0, 2.0)?), [1, 2]);
    let groups = Tensor::from_vec(vec![0, 0, 2, 3, 2], [5])?;
    let expected = [f64::NAN, 0.0, 1.0, f64::NAN];
    assert_each_near("scatter_min", &x.scatter_min(0, &groups, 4)?, &expected, 0.0);
    let extremes = Tensor::from_vec(vec![i32::MIN, 5, -1, 7, i32::MAX], [5])?;
    assert_eq!(extremes.scatter_min(0, &groups, 4)?.to_vec::<i32>()?, [i32::MIN, 0, -1, 7]);

    let (none, no_indices) = (ones([0]), Tensor::arange(0)?);
    let (distinct, inverse, counts) = none.unique()?;
    assert!([distinct, inverse, counts, none.cumprod(0)?].iter().all(|x| x.shape() == [0]));
    assert!(!none.any(..)?.item::<bool>()? && none.all(..)?.item::<bool>()?);
    assert_eq!(integers(&none.search_sorted(&x, true)?), [0; 5]);
    assert_eq!(values(&none.scatter_max(0, &no_indices, 2)?), [0.0; 2]);
    assert_eq!(values(&ones([2]).with_masked(&ones([2]).lt(0)?, &none)?), [1.0; 2]);
    Ok(())
}

/// The pictures are those of NNlib's documentation of `imrotate`, with its axes reversed.
#[test]
fn rotation_turns_the_way_of_nnlib() -> Result<()> {
    let lit = |side: usize, [row, column]: [usize; 2]| {
        let pixel = Tensor::full([], (row * side + column) as i64, DType::I64)?;
        pixel.one_hot(side * side, DType::F32)?.reshape([1, 1, side, side])
    };
    let turned = ops::rotate(&lit(4, [1, 1])?, PI / 2.0, Some([2.0, 2.0]), Resize::linear())?;
    assert_near(&turned, &values(&lit(4, [3, 1])?), 1e-6);
    let turned = ops::rotate(&lit(3, [1, 0])?, PI / 4.0, None, Resize::nearest())?;
    assert_near(&turned.at(2, 2)?, &[1.0, 0.0, 0.0], 0.0);
    Ok(())
}

/// Checks that counts are within five standard deviations of what these chances predict.
#[track_caller]
fn assert_drawn_by(counts: &Tensor, chances: &[f64]) {
    let (counts, total) = (integers(counts), integers(counts).iter().sum::<i64>() as f64);
    for (&count, &chance) in counts.iter().zip(chances) {
        let deviation = (total * chance * (1.0 - chance)).sqrt();
        assert!((count as f64 - total * chance).abs() <= 5.0 * deviation, "{counts:?} {chances:?}");
    }
}

#[test]
fn draws_follow_their_weights_with_and_without_replacement() -> Result<()> {
    let chances = [0.5, 0.0, 0.1, 0.4, 0.0];
    // The sum of these weights overflows.
    let weights = ((doubles(&chances) * f64::MAX)? * 2)?;
    Generator::new(5).scope(|| {
        assert_drawn_by(&random::multinomial(&weights, 20_000, true)?.bincount(5)?, &chances);
        let pairs = random::multinomial(&weights.broadcast_to([10_000, 5])?, 2, false)?;
        let pairs = ((pairs.at(1, 0)? * 5)? + pairs.at(1, 1))?;
        let chance = |pair: usize| match [pair / 5, pair % 5] {
            [first, second] if first == second => 0.0,
            [first, second] => chances[first] * chances[second] / (1.0 - chances[first]),
        };
        assert_drawn_by(&pairs.bincount(25)?, &Vec::from_iter((0..25).map(chance)));
        assert_drawn_by(&(random::integers([9000], -1..2)? + 1)?.bincount(3)?, &[1.0 / 3.0; 3]);
        Ok(())
    })
}

#[test]
fn draws_are_the_same_on_every_device_and_compiled() -> Result<()> {
    let draw = |weights: &Tensor| random::multinomial(weights, 3, false);
    let twice = |draw: &dyn Fn() -> Result<Tensor>| {
        Generator::new(2)
            .scope(|| Ok::<_, overdub::Error>([draw()?, draw()?].map(|x| integers(&x))))
    };
    let weights = Tensor::linspace(0.0, 1.0, 40, DType::F32)?.reshape([2, 20])?;
    let expected = twice(&|| draw(&weights))?;
    assert_ne!(expected[0], expected[1]);
    for device in devices() {
        let (weights, compiled) = (weights.to(&device)?, compile(draw));
        assert_eq!(draw(&weights)?.device(), &device);
        assert_eq!(twice(&|| draw(&weights))?, expected);
        assert_eq!(twice(&|| compiled.call(&weights))?, expected);
    }
    Ok(())
}

#[test]
fn under_vmap_each_sample_draws_for_itself() -> Result<()> {
    let (chances, samples) = ([0.2, 0.0, 0.8], ones([2000]));
    let draw = |_: &Tensor| random::multinomial(&doubles(&chances), 1, false);
    let drawn = Generator::new(4).scope(|| overdub::vmap(&samples, draw))?;
    assert_drawn_by(&drawn.bincount(3)?, &chances);
    Ok(())
}

#[test]
fn one_plan_serves_every_length() -> Result<()> {
    let function = |x: &Tensor| {
        let (distinct, inverse, counts) = x.round()?.unique()?;
        let replaced = x.with_masked(&x.gt(0)?, x.masked(&x.gt(0)?)?.cumprod(0))?;
        let others = [x.median(0)?.0, x.cummax(0)?.0, x.windows(0, 2, 2)?, x.atan2(x.sinh())?];
        let all = [distinct, (inverse ^ 1)?, counts, replaced].into_iter().chain(others);
        let all = all.map(|x| x.cast(DType::F32)?.reshape([-1]));
        ops::concat(all.collect::<Result<Vec<_>>>()?, 0)
    };
    let compiled = compile(function);
    for len in [7, 4, 12] {
        let x = Generator::new(len as u64).scope(|| random::normal([len], DType::F32))?;
        assert_near(&compiled.call(&x)?, &values(&function(&x)?), 1e-6);
    }
    assert_eq!(compiled.compilations(), 1);
    Ok(())
}

#[track_caller]
fn assert_refused(result: Result<impl Debug>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
}

#[test]
fn contexts_and_exports_work_through_the_parts_or_refuse_by_name() -> Result<()> {
    let (low, high) = (vector(&[0.5, 1.0]), vector(&[1.0, 2.0]));
    let (least, most) = bounds(&low, &high, |x| x.cumprod(0)?.cosh())?;
    assert!(values(&least)[1] <= 0.5f32.cosh() && values(&most)[1] >= 2f32.cosh());
    assert!(values(&least)[1] > 0.0 && values(&most)[1] < 5.0);
    let draw = |x: &Tensor| random::multinomial(x, 1, true);
    assert_refused(bounds(&low, &high, draw), ErrorKind::Unsupported, "multinomial");
    #[cfg(feature = "onnx")]
    {
        let file = tempfile::NamedTempFile::new()?.into_temp_path();
        let error = overdub::onnx::Export::new().save(&file, &low, draw).unwrap_err();
        assert!(error.to_string().contains("random"), "{error}");
    }
    Ok(())
}

#[test]
fn bad_input_is_refused_by_name() -> Result<()> {
    use ErrorKind::{DType as Type, Index, Invalid};

    let (x, indices) = (ones([2, 3]), Tensor::arange(3)?);
    let mask = x.gt(0)?;
    assert_refused(&x & &x, Type, "bitwise_and of f32[2, 3], f32[2, 3]: expected bools or");
    assert_refused(&mask | &indices, Type, "or of bool[2, 3], i64[3]");
    assert_refused(&mask << &mask, Type, "shift_left");
    assert_refused(indices.tan(), Type, "tan of i64[3]");
    assert_refused(x.hypot(x.cast(DType::BF16)), Type, "hypot");
    assert_refused(x.bottom_k(1, 4), Invalid, "bottom_k of f32[2, 3]: there are only 3");
    assert_refused(x.with_masked(&mask, ones([5])), Invalid, "with_masked");
    assert_refused(ones([3]).masked_fill(&mask, 0), Invalid, "masked_fill");
    assert_refused(x.search_sorted(&ones([3, 3]), false), Invalid, "search_sorted");
    assert_refused(ones([0]).median(0), Invalid, "median of f32[0]: the axis is empty");
    assert_refused(x.quantile(0, f64::NAN), Invalid, "quantile");
    assert_refused(indices.bincount(2), Index, "bincount");
    assert_refused(x.histogram(3, 1.0, 1.0), Invalid, "histogram");
    assert_refused(x.scatter_max(1, &indices, 3), Invalid, "scatter_max");
    assert_refused(x.windows(1, 4, 1), Invalid, "windows");
    assert_refused(x.windows(1, 2, 0), Invalid, "windows");
    assert_refused(x.outer(&x), Invalid, "outer");
    assert_refused(x.cross(&x, 0), Invalid, "cross");
    assert_refused(x.kron(&ones([3])), Invalid, "kron");
    assert_refused(x.standardize(1, -1.0), Invalid, "standardize of f32[2, 3]: epsilon can't be");
    assert_refused(ops::cdist(&x, &ones([2, 1])), Invalid, "cdist");
    assert_refused(ops::pad(&x, [[4, 0]], Padding::Symmetric), Invalid, "pad");
    assert_refused(ops::affine_grid(&x, [2, 2], false), Invalid, "affine_grid");
    assert_refused(ops::rotate(&x, 1.0, None, Resize::linear()), Invalid, "rotate");
    assert_refused(random::integers([2], 3..3), Invalid, "integers");
    assert_refused(random::integers([2], i64::MIN..i64::MAX), Invalid, "integers");
    let draw =
        |weights: &[f32], samples: usize| random::multinomial(&vector(weights), samples, false);
    assert_refused(draw(&[1.0, -1.0], 1), Invalid, "multinomial of f32[2]: a weight can't be -1");
    assert_refused(draw(&[1.0, f32::NAN], 1), Invalid, "a weight can't be NaN");
    assert_refused(draw(&[0.0, 0.0], 1), Invalid, "all the weights of a row are 0");
    assert_refused(draw(&[1.0, 0.0, 1.0], 3), Invalid, "only 2 weights above 0");
    assert_refused(draw(&[], 1), Invalid, "there are no categories");
    Ok(())
}

#[test]
fn a_running_product_is_finite_wherever_the_true_one_is() -> Result<()> {
    for device in &crate::devices() {
        let running = |x: Tensor| x.to(device)?.cumprod(0)?.to_vec::<f32>();
        assert_eq!(running(Tensor::arange(200)?.cast(DType::F32)?)?, [0.0; 200]);
        let found = running(vector(&[1e-30, 1e30, 1e30, 1e-25, 1e-25, 1e38, 1e38]))?;
        let expected = [1e-30, 1.0, 1e30, 1e5, 1e-20, 1e18];
        assert!(found.iter().zip(expected).all(|(a, b)| (a / b - 1.0).abs() < 1e-5), "{found:?}");
        assert_eq!(found[6], f32::INFINITY);
    }
    Ok(())
}

/// The expected values are PyTorch's.
#[test]
fn a_product_of_extreme_factors_has_a_finite_gradient() -> Result<()> {
    let found = grad(&vector(&[1e-30, 1e30, 1e30, 1e-30, 2.0, 5.0]), |x| x.prod(0))?;
    crate::assert_near(&(found / vector(&[1e31, 1e-29, 1e-29, 1e31, 5.0, 2.0]))?, &[1.0; 6], 1e-5);
    Ok(())
}

#[test]
fn each_sample_and_each_compiled_call_draws_its_own_permutation() -> Result<()> {
    let shuffled = |x: &Tensor| x.index_select(0, &random::permutation(20)?);
    let (x, compiled) = (Tensor::arange(20)?, overdub::compile(shuffled));
    let mut orders = overdub::vmap(&x.broadcast_to([2, 20])?, shuffled)?.unstack(0)?;
    orders.extend([compiled.call(&x)?, compiled.call(&x)?]);
    let orders = std::collections::BTreeSet::from_iter(orders.iter().map(integers));
    assert_eq!(orders.len(), 4);
    for mut order in orders {
        order.sort_unstable();
        assert_eq!(order, integers(&x));
    }
    Ok(())
}
