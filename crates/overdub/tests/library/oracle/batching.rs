//! `vmap` of every op against a loop over it, on the calls that the oracle's cases and the conformance
//! suite make. So a new op is covered once it has a row in either.

use overdub::op::{self, Op, Spec};
use overdub::prelude::*;
use overdub::random::{self, Generator};
use overdub::{ErrorKind, ops, vjp, vmap};

use super::difference;

type Tensors = Vec<Tensor>;
type Function<'a> = &'a dyn Fn(&Tensors) -> Result<Tensors>;
/// Maps a function over the inputs that a mask picks, and shares the rest.
type Map = fn(&[bool], &Tensors, Function<'_>) -> Result<Tensors>;

fn by_vmap(is_batched: &[bool], inputs: &Tensors, function: Function<'_>) -> Result<Tensors> {
    let batch = inputs.iter().zip(is_batched).map(|(x, is_batched)| is_batched.then(|| x.clone()));
    vmap(&Vec::from_iter(batch), |samples| {
        function(
            &samples.iter().zip(inputs).map(|(x, all)| x.as_ref().unwrap_or(all).clone()).collect(),
        )
    })
}

fn by_loop(is_batched: &[bool], inputs: &Tensors, function: Function<'_>) -> Result<Tensors> {
    let first = is_batched.iter().position(|&is_batched| is_batched).unwrap();
    let run = |sample: usize| {
        let slice = |(x, &is_batched): (&Tensor, _)| {
            if is_batched { x.at(0, sample) } else { Ok(x.clone()) }
        };
        function(&inputs.iter().zip(is_batched).map(slice).collect::<Result<_>>()?)
    };
    let results = (0..inputs[first].size(0)?).map(run).collect::<Result<Vec<_>>>()?;
    (0..results[0].len())
        .map(|index| ops::stack(results.iter().map(|all| &all[index]), 0))
        .collect()
}

/// Ways to make another sample from an input, boldest first. An op may refuse the bolder ones, as a
/// factorisation refuses a shuffled matrix.
const VARIATIONS: [fn(&Tensor) -> Result<Tensor>; 3] = [
    |x| {
        let order = random::permutation(x.len())?.to(x.device())?;
        scaled(&x.reshape([x.len()])?.index_select(0, &order)?.reshape(x.dims())?)
    },
    scaled,
    |x| Ok(x.clone()),
];

fn scaled(x: &Tensor) -> Result<Tensor> {
    let factor = 0.5 + random::uniform([], DType::F64)?.item::<f64>()? / 2.0;
    if x.dtype().is_differentiable() { x * factor } else { Ok(x.clone()) }
}

/// The inputs, with `count` samples of each that is batched.
fn batch(
    is_batched: &[bool],
    inputs: &Tensors,
    count: usize,
    vary: fn(&Tensor) -> Result<Tensor>,
) -> Result<Tensors> {
    let samples = |(x, &is_batched): (&Tensor, _)| match is_batched {
        true => ops::stack((0..count).map(|_| vary(x)).collect::<Result<Vec<_>>>()?, 0),
        false => Ok(x.clone()),
    };
    inputs.iter().zip(is_batched).map(samples).collect()
}

/// Replaces what isn't finite by numbers that can be compared.
fn finite(x: &Tensor) -> Result<Tensor> {
    if x.dtype().is_complex() {
        finite(&x.view_as_real()?)?.view_as_complex()
    } else if x.dtype().is_float() {
        x.is_nan()?.select(&x.full_like(1)?, x.clamp(-1e6, 1e6))
    } else {
        Ok(x.clone())
    }
}

/// The gradients of `function`, with its own results as the gradients there.
fn gradients(inputs: &Tensors, function: Function<'_>) -> Result<Tensors> {
    let (results, pullback) = vjp(inputs, function)?;
    pullback.apply_once(&results)
}

/// Returns how `experiment` differs between `vmap` and a loop, if it does. Where the loop fails, so
/// must `vmap`.
fn compare(what: &str, experiment: impl Fn(Map) -> Result<Tensors>) -> Option<String> {
    let run = |map| experiment(map)?.iter().map(finite).collect::<Result<Tensors>>();
    let fault = match (run(by_vmap), run(by_loop)) {
        (Ok(ours), Ok(expected)) => ours.iter().zip(&expected).find_map(|(ours, expected)| {
            let tolerance = if expected.dtype() == DType::F32 { 1e-4 } else { 1e-8 };
            difference(ours, expected, tolerance)
        }),
        (Err(_), Err(_)) => None,
        (Err(error), _) | (_, Err(error)) => Some(format!("only one of the two fails: {error}")),
    };
    fault.map(|fault| format!("{what}: {fault}"))
}

/// Every subset of up to four inputs. Of more: each alone, all together, and a few at random.
fn subsets(count: usize) -> Result<Vec<Vec<bool>>> {
    let masks = match count {
        ..=4 => Vec::from_iter(
            (1..1 << count).map(|bits| (0..count).map(|i| bits >> i & 1 == 1).collect()),
        ),
        _ => {
            let alone = (0..count.min(8)).map(|only| (0..count).map(|i| i == only).collect());
            let drawn = random::uniform([3, count], DType::F32)?.lt(0.5)?.to_vec::<bool>()?;
            alone.chain(drawn.chunks(count).map(<[_]>::to_vec)).chain([vec![true; count]]).collect()
        }
    };
    Ok(masks.into_iter().filter(|mask: &Vec<bool>| mask.contains(&true)).collect())
}

/// Checks the values for each subset of batched inputs, and if `is_thorough` every derivative too.
/// Otherwise only one subset gets those.
fn check(op: &dyn Op, inputs: &Tensors, is_thorough: bool) -> Result<Option<String>> {
    let apply: Function<'_> =
        &|inputs: &Tensors| Ok(op::apply(op, &Vec::from_iter(inputs))?.to_vec());
    let subsets = subsets(inputs.len())?;
    if op.infer(&Vec::from_iter(inputs))?.iter().any(Spec::has_unknown_size) {
        let all = &vec![true; inputs.len()];
        let outcome = by_vmap(all, &batch(all, inputs, 3, VARIATIONS[2])?, apply);
        let is_refused = outcome.is_err_and(|error| error.kind() == ErrorKind::Context);
        return Ok((!is_refused).then(|| "a size that depends on values isn't refused".into()));
    }
    let [chosen, outer] =
        [(); 2].map(|()| random::permutation(subsets.len())?.at(0, 0)?.item::<i64>());
    let (chosen, outer) = (&subsets[chosen? as usize], &subsets[outer? as usize]);
    for mask in &subsets {
        let is_accepted = |vary| {
            let varied = batch(mask, inputs, 3, vary).ok()?;
            by_loop(mask, &varied, apply).is_ok().then_some(varied)
        };
        let Some(x) = &VARIATIONS.into_iter().find_map(is_accepted) else { continue };
        let mut faults = vec![compare("the values", |map| map(mask, x, apply))];
        if is_thorough || mask == chosen {
            faults.extend([
                compare("gradients inside", |map| map(mask, x, &|x| gradients(x, apply))),
                compare("gradients around", |map| gradients(x, &|x| map(mask, x, apply))),
                compare("tangents around", |map| Ok(jvp(x, x, |x| map(mask, x, apply))?.1)),
            ]);
        }
        if mask == chosen {
            let twice = &batch(outer, x, 2, scaled)?;
            faults.push(compare("nested", |map| map(outer, twice, &|x| map(mask, x, apply))));
        }
        if is_thorough && mask == chosen {
            faults.push(compiled(op, mask, x)?);
        }
        if let Some(fault) = faults.into_iter().flatten().next() {
            return Ok(Some(format!("with {mask:?} batched, {fault}")));
        }
    }
    Ok(None)
}

/// Checks that one graph serves batches of several sizes.
fn compiled(op: &dyn Op, mask: &[bool], inputs: &Tensors) -> Result<Option<String>> {
    let apply = |inputs: &Tensors| Ok(op::apply(op, &Vec::from_iter(inputs))?.to_vec());
    let compiled = overdub::compile(|inputs: &Tensors| by_vmap(mask, inputs, &apply));
    for count in [3, 2] {
        let cut = |(x, &is_batched): (&Tensor, _)| {
            if is_batched { x.slice(0, ..count) } else { Ok(x.clone()) }
        };
        let x = &inputs.iter().zip(mask).map(cut).collect::<Result<Tensors>>()?;
        let (ours, expected) = (compiled.call(x)?, by_loop(mask, x, &apply)?);
        for (ours, expected) in ours.iter().zip(&expected) {
            if let Some(fault) = difference(&finite(ours)?, &finite(expected)?, 1e-4) {
                return Ok(Some(format!("compiled: {fault}")));
            }
        }
    }
    Ok((compiled.compilations() > 1).then(|| "the batch's size isn't symbolic".into()))
}

#[test]
fn vmap_of_every_op_equals_a_loop_over_it() -> Result<()> {
    let mut faults = Vec::new();
    for calls in super::rules::CALLS.values() {
        for (number, (op, inputs)) in calls.iter().enumerate() {
            if op.is_effect() || inputs.is_empty() {
                continue;
            }
            let wide = inputs.cast_floats(DType::F64)?;
            let inputs = if op.infer(&Vec::from_iter(&wide)).is_ok() { &wide } else { inputs };
            let inputs = inputs.iter().map(finite).collect::<Result<_>>()?;
            let fault = Generator::new(number as u64).scope(|| check(&**op, &inputs, number == 0));
            let fault = fault.unwrap_or_else(|error| Some(error.to_string()));
            faults.extend(fault.map(|fault| format!("{op:?} of {inputs:?}: {fault}")));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
