//! Attention's grouped heads, key lengths, causal modes and 16-bit parts, against the formula in plain ops.

use std::sync::{Arc, Mutex};

use overdub::context::{Call, Context, Outputs};
use overdub::op::{self, Attention, MatMul};
use overdub::ops::{self, Attend};
use overdub::random::{self, Generator};

use super::*;

type Inputs = [Tensor; 3];

/// Six query heads over two key heads. The keys and values are views with spare room behind them.
fn inputs(queries: usize, keys: usize) -> Result<Inputs> {
    Generator::new(1).scope(|| {
        let cached = |width| random::normal([2, 2, keys + 5, width], DType::F32)?.slice(2, ..keys);
        Ok([random::normal([2, 6, queries, 8], DType::F32)?, cached(8)?, cached(16)?])
    })
}

/// The formula in `f64`, where `sees(sample, query, key)` tells what is hidden.
fn formula(inputs: &Inputs, sees: impl Fn(usize, usize, usize) -> bool) -> Result<Tensor> {
    let [query, key, value] = inputs.cast_floats(DType::F64)?;
    let owners = Tensor::from_vec(vec![0, 0, 0, 1, 1, 1], [6])?;
    let (key, value) = (key.index_select(1, &owners)?, value.index_select(1, &owners)?);
    let (queries, keys) = (query.size(2)?, key.size(2)?);
    let open =
        (0..2 * queries * keys).map(|i| sees(i / keys / queries, i / keys % queries, i % keys));
    let open = Tensor::from_vec(open.collect(), [2, 1, queries, keys])?.cast(DType::F64)?;
    let weights = ((query.matmul(&key.transpose(2, 3)?)? / 8f64.sqrt())?.exp()? * open)?;
    let totals = (weights.sum(Keep(-1))? + 1e-100)?;
    (weights / totals)?.matmul(&value)?.cast(DType::F32)
}

/// The output, and the gradients of the sum of its squares.
fn results(inputs: &Inputs, attend: impl Fn(&Inputs) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    let gradients = grad(inputs, |inputs| attend(inputs)?.square()?.sum_all())?;
    [&[attend(inputs)?], &gradients[..]].concat().cast_floats(DType::F32)
}

#[track_caller]
fn assert_all_near(found: &[Tensor], expected: &[Tensor], tolerance: f32) {
    for (found, expected) in found.iter().zip(expected) {
        assert_near(found, &values(expected), tolerance);
    }
}

#[test]
fn grouped_heads_that_are_causal_at_the_end_match_the_formula() -> Result<()> {
    // One token, a prompt after a cache, more queries than keys, and several blocks of queries.
    for (queries, keys) in [(1, 9), (4, 9), (7, 3), (131, 133), (131, 2)] {
        let inputs = inputs(queries, keys)?;
        let expected = results(&inputs, |x| formula(x, |_, i, j| j + queries <= keys + i))?;
        // The interpreter is slow.
        for device in &devices()[..if queries * keys > 1000 { 2 } else { devices().len() }] {
            let options = Attend::new().causal_at_end();
            let attend = |[q, k, v]: &Inputs| ops::attention(q, k, v, None, &options);
            assert_all_near(&results(&inputs.to(device)?, attend)?, &expected, 5e-4);
        }
    }
    Ok(())
}

#[test]
fn nothing_beyond_a_samples_key_length_has_any_effect() -> Result<()> {
    type Sees = fn(usize, usize, usize) -> bool;
    let modes: [(Attend, Sees); 3] = [
        (Attend::new(), |length, _, j| j < length),
        (Attend::new().causal_after(1), |length, i, j| j < length && j <= i + 1),
        (Attend::new().causal_at_end(), |length, i, j| j + 3 <= length + i),
    ];
    let clean = inputs(3, 6)?;
    for counts in [[6, 2], [0, 4]] {
        let lengths = Tensor::from_vec(counts.map(|count| count as i64).to_vec(), [2])?;
        let is_real = Tensor::arange(6)?.unsqueeze(1)?.lt(&lengths.reshape([2, 1, 1, 1])?)?;
        let spoil = |x| is_real.select(x, f64::NAN);
        let spoilt = [clean[0].clone(), spoil(&clean[1])?, spoil(&clean[2])?];
        for (options, sees) in modes {
            let expected =
                results(&clean, |x| formula(x, |sample, i, j| sees(counts[sample], i, j)))?;
            for device in devices() {
                let (spoilt, lengths) = (spoilt.to(&device)?, lengths.to(&device)?);
                let attend = |[q, k, v]: &Inputs| {
                    ops::attention_with_lengths(q, k, v, &lengths, None, &options)
                };
                assert_all_near(&results(&spoilt, attend)?, &expected, 1e-4);
            }
        }
    }
    Ok(())
}

#[test]
fn a_key_length_out_of_range_is_an_error_on_every_device() -> Result<()> {
    for device in devices() {
        let [query, key, value] = inputs(1, 4)?.to(&device)?;
        let attend = |lengths: Vec<i64>| {
            let lengths = Tensor::from_vec(lengths.clone(), [lengths.len()])?.to(&device)?;
            ops::attention_with_lengths(&query, &key, &value, &lengths, None, &Attend::new())?
                .to_vec::<f32>()
        };
        assert!(attend(vec![4, 0]).is_ok());
        assert!([vec![5, 0], vec![4, -1], vec![4]].into_iter().all(|bad| attend(bad).is_err()));
    }
    Ok(())
}

#[test]
fn only_an_axis_of_heads_is_grouped() {
    let attend = |query: &[usize], key: &[usize]| {
        ops::attention(&ones(query), &ones(key), &ones(key), None, &Attend::new())
            .map(|out| out.shape().to_vec())
    };
    assert_eq!(attend(&[2, 6, 3, 4], &[1, 2, 5, 4]).unwrap(), [2, 6, 3, 4]);
    assert_eq!(attend(&[2, 1, 3, 4], &[2, 2, 5, 4]).unwrap(), [2, 2, 3, 4]);
    assert_eq!(attend(&[2, 6, 0, 4], &[2, 2, 5, 4]).unwrap(), [2, 6, 0, 4]);
    assert_eq!(attend(&[2, 6, 3, 4], &[2, 2, 0, 4]).unwrap(), [2, 6, 3, 4]);
    assert!(attend(&[6, 3, 4], &[2, 5, 4]).is_err() && attend(&[2, 6, 3, 4], &[2, 5, 4]).is_err());
    assert!(attend(&[4, 6, 3, 4], &[2, 6, 5, 4]).is_err());
    let error = attend(&[1, 6, 3, 4], &[1, 4, 5, 4]).unwrap_err();
    assert!(error.to_string().contains("6 query heads can't share 4 key heads"), "{error}");
}

#[test]
fn the_second_result_is_the_log_sum_exp_of_the_visible_scores() -> Result<()> {
    for device in devices() {
        let (query, key) = (ones([3, 1]).to(&device)?, tensor(&[1.0, 2.0], [2, 1]).to(&device)?);
        let op = Attention::new(Attend::new().causal_at_end(), false, false);
        let both = (1f32.exp() + 2f32.exp()).ln();
        assert_near(&op::apply(&op, &[&query, &key, &key])?[1], &[0.0, 1.0, both], 1e-6);
    }
    Ok(())
}

#[test]
fn a_huge_finite_mask_over_a_whole_row_leaves_its_gradient_right() -> Result<()> {
    let (same, mask) = (ones([1, 2]), tensor(&[f32::MIN; 4], [1, 4]));
    let attend = |value: &Tensor| {
        ops::attention(&same, &ones([4, 2]), value, Some(&mask), &Attend::new())?.sum_all()
    };
    assert_near(&grad(&ones([4, 1]), attend)?, &[0.25; 4], 1e-6);
    Ok(())
}

#[test]
fn the_parts_of_16_bit_attention_multiply_in_16_bits_and_keep_the_scores_in_f32() -> Result<()> {
    /// The type of each product's factors.
    #[derive(Default)]
    struct Factors(Mutex<Vec<DType>>);

    impl Context for Factors {
        fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
            if !call.op().is::<MatMul>() {
                return call.recurse();
            }
            self.0.lock().unwrap().push(call.inputs()[0].dtype());
            call.proceed()
        }
    }

    let attend = |[q, k, v]: &Inputs| ops::attention(q, k, v, None, &Attend::new());
    let halves = inputs(3, 5)?.cast_floats(DType::F16)?;
    let expected = results(&halves.cast_floats(DType::F32)?, |x| formula(x, |_, _, _| true))?;
    for device in devices() {
        let (factors, halves) = (Arc::new(Factors::default()), halves.to(&device)?);
        assert_all_near(&within(factors.clone(), || results(&halves, attend))?, &expected, 0.05);
        assert_eq!(*factors.0.lock().unwrap(), [DType::F16; 9]);

        // The products are 90,000 and 90,300, which `f16` can't hold.
        let large = [&[300.0][..], &[300.0, 301.0], &[0.0, 1.0]].map(|x| tensor(x, [x.len(), 1]));
        let large = large.cast_floats(DType::F16)?.to(&device)?;
        assert_eq!(values(&within(factors, || attend(&large))?.promoted()?), [1.0]);
    }
    Ok(())
}
