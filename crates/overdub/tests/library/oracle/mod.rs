//! Every op, layer, loss and optimiser against PyTorch's values and derivatives, from `tools/oracle`.

#[cfg(feature = "conformance")]
mod batching;
mod compiled;
mod decoders;
mod everyday;
mod flux;
mod functions;
mod layers;
mod linalg;
mod optimizers;
#[cfg(feature = "conformance")]
mod rules;
mod signals;
mod tensors;
mod training;

use std::collections::{BTreeMap, BTreeSet};

use overdub::checkpoint::Reader;
use overdub::prelude::*;

type Function = fn(&[Tensor]) -> Result<Tensor>;
type Named = BTreeMap<String, Tensor>;

fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/{name}.safetensors", env!("CARGO_MANIFEST_DIR"))
}

/// The modules of `tools/oracle`, each with our side of its cases.
const FAMILIES: &[(&str, &[(&str, Function)])] = &[
    ("compiled", compiled::CASES),
    ("decoders", decoders::CASES),
    ("flux", flux::CASES),
    ("everyday", everyday::CASES),
    ("functions", functions::CASES),
    ("layers", layers::CASES),
    ("optimizers", optimizers::CASES),
    ("linalg", linalg::CASES),
    ("signals", signals::CASES),
    ("tensors", tensors::CASES),
    ("training", training::CASES),
];

/// Each case's name, our function for it, and PyTorch's tensors. `OVERDUB_TEST_FAMILY` picks one family.
fn cases() -> Result<Vec<(String, Function, Named)>> {
    let only = std::env::var("OVERDUB_TEST_FAMILY").ok();
    let families =
        FAMILIES.iter().filter(|(name, _)| only.as_ref().is_none_or(|only| only == name));
    let mut stored = BTreeMap::<String, Named>::new();
    for (family, _) in families.clone() {
        for (key, tensor) in Reader::open(fixture(&format!("oracle/{family}")))?.tensors()? {
            let (case, name) = key.split_once('/').unwrap();
            let earlier =
                stored.entry(case.to_owned()).or_default().insert(name.to_owned(), tensor);
            assert!(earlier.is_none(), "two families have the case {case}");
        }
    }
    let table = families
        .flat_map(|(_, cases)| *cases)
        .flat_map(|&(names, function)| names.split(' ').map(move |name| (name, function)));
    let table = BTreeMap::from_iter(table);
    assert!(!table.is_empty(), "no family is called {only:?}");
    // `NAME@VARIANT` is a further case of the same function.
    let function_of = |case: &str| case.split('@').next().unwrap().to_owned();
    assert!(table.keys().eq(&BTreeSet::from_iter(stored.keys().map(|case| function_of(case)))));
    Ok(stored
        .into_iter()
        .map(|(case, given)| (case.clone(), table[&*function_of(&case)], given))
        .collect())
}

fn inputs(given: &Named) -> Vec<Tensor> {
    (0..).map_while(|i| given.get(&format!("input{i}")).cloned()).collect()
}

/// The same values, with the axes stored in reverse order.
fn column_major(x: &Tensor) -> Result<Tensor> {
    let reversed: Vec<_> = (0..x.rank()).rev().collect();
    let flipped = x.permute(&reversed[..])?;
    Tensor::from_bytes(&flipped.to_bytes()?, x.dtype(), flipped.shape())?.permute(reversed)
}

/// The loss whose derivatives are stored.
fn weighted(y: &Tensor, weights: &Tensor) -> Result<Tensor> {
    ((y.promoted()?.square() + y.promoted()?)? * weights.promoted())?.sum_all()
}

fn dot(a: &[Tensor], b: &[Tensor]) -> Result<Tensor> {
    let floats = a.iter().zip(b).filter(|(a, _)| a.dtype().is_float());
    floats.map(|(a, b)| (a * b)?.sum_all()).reduce(|a, b| a? + b).unwrap()
}

/// Our results for one case, under the fixture's names.
fn compute(function: impl Fn(&[Tensor]) -> Result<Tensor>, given: &Named) -> Result<Named> {
    let inputs = inputs(given);
    let mut results = Named::from([("output".to_owned(), function(&inputs)?)]);
    let Some(weights) = given.get("weights") else { return Ok(results) };
    let first = |inputs: &Vec<Tensor>| grad(inputs, |inputs| weighted(&function(inputs)?, weights));
    let second = grad(&inputs, |inputs| first(inputs).and_then(|first| dot(&first, &first)))?;
    for (i, (first, second)) in first(&inputs)?.into_iter().zip(second).enumerate() {
        results.extend([(format!("first{i}"), first), (format!("second{i}"), second)]);
    }
    Ok(results)
}

/// A line about how two tensors differ by more than `tolerance` of the larger's size, if they do.
fn difference(ours: &Tensor, expected: &Tensor, tolerance: f64) -> Option<String> {
    let reals = |x: &Tensor| {
        if x.dtype().is_complex() {
            x.cast(DType::C128)?.view_as_real()
        } else {
            x.cast(DType::F64)
        }
    };
    let [a, b] = [ours, expected].map(|x| reals(x).unwrap().to_vec::<f64>().unwrap());
    let scale = b.iter().fold(1.0f64, |scale, value| scale.max(value.abs()));
    let near = a.iter().zip(&b).all(|(a, b)| (a - b).abs() <= tolerance * scale);
    (!near || ours.shape() != expected.shape())
        .then(|| format!("\n{ours:.7}\nisn't\n{expected:.7}"))
}

/// Runs `check` on every case, and fails with all that it finds.
fn each_case(check: impl Fn(Function, &Named, &mut dyn FnMut(String)) -> Result<()>) -> Result<()> {
    let mut faults = BTreeMap::new();
    for (name, function, given) in cases()? {
        let mut note = |fault: String| _ = faults.entry(name.clone()).or_insert(fault);
        check(function, &given, &mut note).unwrap_or_else(|error| note(error.to_string()));
    }
    assert!(
        faults.is_empty(),
        "{}",
        String::from_iter(faults.iter().map(|(name, fault)| format!("\n{name}: {fault}")))
    );
    Ok(())
}

fn compare(results: &Named, expected: &Named, tolerance: f64, note: &mut dyn FnMut(String)) {
    for (name, theirs) in
        expected.iter().filter(|(name, _)| !name.starts_with("input") && *name != "weights")
    {
        let ours = &results[name];
        assert!(
            ours.dtype() == theirs.dtype() || theirs.dtype().is_float(),
            "{ours:?} isn't {theirs:?}"
        );
        difference(ours, theirs, tolerance)
            .into_iter()
            .for_each(|fault| note(format!("{name}{fault}")));
    }
}

#[test]
fn everything_matches_pytorch_on_every_device_precision_and_layout() -> Result<()> {
    each_case(|function, stored, note| {
        for layout in [stored.clone(), stored.adapt(|leaf| column_major(leaf.tensor()))?] {
            for device in &crate::devices() {
                for (dtype, tolerance) in [(DType::F64, 1e-10), (DType::F32, 5e-5)] {
                    let results = compute(function, &layout.cast_floats(dtype)?.to(device)?)?;
                    assert!(results.values().all(|y| y.dtype() == dtype || !y.dtype().is_float()));
                    compare(&results, stored, tolerance, note);
                }
            }
        }
        Ok(())
    })
}

#[test]
fn recomputing_changes_no_value_or_derivative() -> Result<()> {
    each_case(|function, stored, note| {
        compare(&compute(|x| overdub::recompute(|| function(x)), stored)?, stored, 1e-10, note);
        Ok(())
    })
}

/// Along PyTorch's gradient `g`, the slope is `g · g`, and so on for the second derivative.
#[test]
fn forward_mode_agrees_with_pytorchs_gradients() -> Result<()> {
    each_case(|function, stored, note| {
        let Some(weights) = stored.get("weights") else { return Ok(()) };
        let at = inputs(stored);
        let gradient =
            |(i, x): (usize, &Tensor)| stored.get(&format!("first{i}")).unwrap_or(x).clone();
        let (direction, loss) =
            (Vec::from_iter(at.iter().enumerate().map(gradient)), |x: &Vec<Tensor>| {
                weighted(&function(x)?, weights)
            });
        difference(&jvp(&at, &direction, loss)?.1, &dot(&direction, &direction)?, 1e-10)
            .into_iter()
            .for_each(&mut *note);
        let square = |x: &Vec<Tensor>| grad(x, loss).and_then(|first| dot(&first, &first));
        let second: Option<Vec<_>> = at
            .iter()
            .enumerate()
            .map(|(i, x)| {
                stored.get(&format!("second{i}")).or((!x.dtype().is_float()).then_some(x)).cloned()
            })
            .collect();
        if let Some(second) = second {
            difference(&jvp(&at, &direction, square)?.1, &dot(&second, &direction)?, 1e-10)
                .into_iter()
                .for_each(note);
        }
        Ok(())
    })
}

/// The reference is `f64` on the same rounded inputs, which the first test checks.
#[test]
fn sixteen_bits_give_nearly_the_same_on_every_device() -> Result<()> {
    each_case(|function, stored, note| {
        for (dtype, tolerance) in [(DType::F16, 0.01), (DType::BF16, 0.08)] {
            let rounded = stored.cast_floats(dtype)?;
            let first = |given: &Named| -> Result<Named> {
                let mut results = compute(function, given)?;
                results.retain(|name, _| !name.starts_with("second"));
                Ok(results)
            };
            let exact = first(&rounded.cast_floats(DType::F64)?)?;
            for device in &crate::devices() {
                let results = first(&rounded.to(device)?)?;
                assert!(results.iter().all(|(name, y)| name == "output"
                    || y.dtype() == dtype
                    || !y.dtype().is_float()));
                compare(&results, &exact, tolerance, note);
            }
        }
        Ok(())
    })
}
