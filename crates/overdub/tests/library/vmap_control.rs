//! Branches and loops under `vmap`, against a loop over the samples.

use overdub::prelude::*;
use overdub::random::{self, Generator};
use overdub::{ErrorKind, State, compile, cond, graph, jacobian, scan, vmap, while_loop};

use crate::vmap::{assert_refused, looped, normal};
use crate::{assert_near, ones, scalar, tensor, values, vector};

type Function = fn(&Tensor, &Tensor) -> Result<Tensor>;

/// Checks `function` of a sample and a shared weight, and its gradients on either side of `vmap`,
/// as it is and compiled. The first batch decides what is captured.
fn check(function: Function, batches: &[&[f32]]) -> Result<()> {
    let slopes =
        |x: &Tensor, weight: &Tensor| grad(&(x.clone(), weight.clone()), |(x, w)| function(x, w));
    let all = |at: &(Tensor, Tensor)| {
        let mapped = |(xs, weight): &(Tensor, Tensor)| vmap(xs, |x| function(x, weight));
        let nested = vmap(&at.0.unsqueeze(1)?, |xs| vmap(xs, |x| function(x, &at.1)))?;
        let around = grad(at, |at| mapped(at)?.sum_all())?;
        Ok((mapped(at)?, nested, vmap(&at.0, |x| slopes(x, &at.1))?, around))
    };
    let (compiled, weight) = (compile(all), scalar(1.5));
    for batch in batches {
        let at = (vector(batch), weight.clone());
        let expected = looped(&at.0, |x| function(x, &weight));
        let at_samples = looped(&at.0, |x| Ok(slopes(x, &weight)?.0));
        let at_weight = looped(&at.0, |x| Ok(slopes(x, &weight)?.1));
        for (mapped, nested, inside, around) in [all(&at)?, compiled.call(&at)?] {
            assert_near(&mapped, &expected, 1e-4);
            assert_near(&nested, &expected, 1e-4);
            assert_near(&inside.0, &at_samples, 1e-3);
            assert_near(&inside.1, &at_weight, 1e-3);
            assert_near(&around.0, &at_samples, 1e-3);
            assert_near(&around.1, &[at_weight.iter().sum()], 1e-3);
        }
    }
    assert_eq!(compiled.compilations(), 1);
    Ok(())
}

const SIGNS: &[&[f32]] = &[&[4.0, -1.0, 0.0, 9.0], &[1.0, 2.0], &[-3.0, -2.0, -1.0], &[]];

#[test]
fn a_shared_predicate_picks_one_branch_for_all() -> Result<()> {
    check(|x, w| cond(&w.gt(1)?, || x * x * w, || x.log()), SIGNS)
}

#[test]
fn each_sample_takes_its_own_branch_and_no_nan_from_the_other() -> Result<()> {
    check(
        |x, w| {
            let root = || x.sqrt()?.reshape([1])?.matmul(&w.reshape([1])?);
            cond(&x.gt(0)?, root, || cond(&x.lt(-1.5)?, || x * w, || Ok(w.clone())))
        },
        SIGNS,
    )
}

#[test]
fn each_sample_stops_at_its_own_step_and_never_indexes_past_it() -> Result<()> {
    check(
        |x, w| {
            let table = vector(&[1.0, 2.0, 3.0]);
            let step = |(index, sum): &(Tensor, Tensor)| {
                Ok(((index + 1)?, (sum * w + table.index_select(0, index)?)?))
            };
            Ok(while_loop(&(x.cast(DType::I64)?, x.clone()), |(index, _)| index.lt(3), step)?.1)
        },
        &[&[0.5, 2.5, 7.0, 1.0], &[5.0, 4.0], &[1.5], &[]],
    )
}

#[test]
fn a_loop_in_a_branch_ends_though_it_would_not_for_the_other_samples() -> Result<()> {
    check(|x, w| cond(&x.gt(0)?, || while_loop(x, |x| x.lt(5), |x| x * w), || Ok(x.clone())), SIGNS)
}

#[test]
fn a_scan_batches_its_carry_its_sequences_and_the_branches_inside() -> Result<()> {
    check(
        |x, w| {
            let steps = (vector(&[1.0, -2.0, 0.5]) * x)?;
            let ((sum, scale), partial) =
                scan(&(scalar(0.0), scalar(1.0)), &steps, |(sum, scale), x| {
                    let term = cond(&x.gt(0)?, || x.sqrt(), || x * scale)?;
                    Ok((((sum + term)?, (scale * w)?), sum.clone()))
                })?;
            sum * scale + partial.at(0, 2)?
        },
        SIGNS,
    )
}

#[test]
fn steps_are_only_stacked_if_every_sample_takes_as_many() -> Result<()> {
    let powers = |x: &Tensor, limit: &Tensor| {
        let first = (scalar(0.0).lt(1)?, (scalar(0.0), x.clone()));
        let (_, all) = graph::scan_while(&first, |(_, (count, power))| {
            let count = (count + 1)?;
            Ok(((count.lt(limit)?, (count, (power * x)?)), power.clone()))
        })?;
        Ok(all)
    };
    let alike = |xs: &Tensor| vmap(xs, |x| powers(x, &scalar(3.0)));
    let (ragged, xs) = (|xs: &Tensor| vmap(xs, |x| powers(x, x)), vector(&[2.0, 3.0]));
    for powers in [alike(&xs)?, compile(alike).call(&xs)?] {
        assert_eq!(values(&powers), [2.0, 4.0, 8.0, 3.0, 9.0, 27.0]);
    }
    assert_refused(ragged(&xs), ErrorKind::Context, "vmap");
    assert_refused(compile(ragged).call(&xs), ErrorKind::Context, "vmap");
    let uneven = vmap(&xs, |x| cond(&x.gt(2)?, || Ok(ones([2])), || Ok(ones([1]))));
    assert_refused(uneven, ErrorKind::Context, "`vmap` can't stack");
    Ok(())
}

#[test]
fn only_the_samples_in_a_branch_or_a_step_write_their_state() -> Result<()> {
    let counts = |xs: &Tensor| {
        vmap(xs, |x| {
            let count = State::new(scalar(0.0));
            let add = |amount: f64| count.set(&(count.get()? + amount)?);
            cond(&x.gt(3)?, || add(10.0), || add(20.0))?;
            while_loop(x, |x| x.gt(1), |x| add(1.0).and(x / 2))?;
            count.get()
        })
    };
    let xs = vector(&[8.0, 1.0, 2.0]);
    for counts in [counts(&xs)?, compile(counts).call(&xs)?] {
        assert_eq!(values(&counts), [13.0, 20.0, 21.0]);
    }
    Ok(())
}

#[test]
fn a_compiled_loop_draws_the_same_numbers_and_leaves_the_generator_where_it_would() -> Result<()> {
    let draw = || random::uniform([], DType::F32);
    let walks = |xs: &Tensor| {
        let step = |sum: &Tensor, x: &Tensor| Ok(((sum + x * draw()?)?, sum.clone()));
        let walk = |xs: &Tensor| vmap(xs, |x| Ok(scan(&scalar(0.0), x, step)?.0));
        let (_, walks) = scan(&(), xs, |(), xs| Ok(((), walk(xs)?)))?;
        overdub::ops::concat([walks.flatten(0)?, walk(&xs.at(0, 0)?)?, draw()?.reshape([1])?], 0)
    };
    let xs = ones([2, 3, 4]);
    let eager = values(&Generator::new(1).scope(|| walks(&xs))?);
    assert_near(&Generator::new(1).scope(|| compile(walks).call(&xs))?, &eager, 1e-6);
    assert_eq!(std::collections::BTreeSet::from_iter(eager.iter().map(|x| x.to_bits())).len(), 10);
    Ok(())
}

#[test]
fn a_jacobian_passes_through_compiled_control_flow() -> Result<()> {
    let sums = |x: &Tensor| {
        let x = cond(&x.square()?.sum_all()?.gt(0)?, || x * 2, || x * 3)?;
        Ok(scan(&scalar(0.0), &x, |sum, x| Ok(((sum + x)?, (sum + x)?)))?.1)
    };
    let matrix = compile(|x| jacobian(x, sums)).call(&normal(1, [2]))?;
    assert_eq!(values(&matrix), values(&tensor(&[2.0, 0.0, 2.0, 2.0], [2, 2])));
    Ok(())
}
