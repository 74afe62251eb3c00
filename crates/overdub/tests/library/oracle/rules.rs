//! Every op's derivative rules against finite differences, on calls that the oracle's cases make, or
//! else the conformance suite's.

use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};

use overdub::context::{Call, Context, Outputs};
use overdub::op::{self, Op};
use overdub::prelude::*;
use overdub::random::{self, Generator};

use super::*;

type Calls = BTreeMap<String, Vec<(Box<dyn Op>, Vec<Tensor>)>>;

/// Keeps a few different calls of each op, and of each composite's parts.
#[derive(Default)]
struct Collect(Mutex<Calls>);

impl Context for Collect {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let (op, inputs) = (call.op(), call.inputs());
        let mut all = self.0.lock().unwrap();
        // A mapped op has the name of the op inside it.
        let name = if op.is::<op::Mapped>() { "mapped" } else { op.name() };
        let calls = all.entry(name.to_owned()).or_default();
        let describe = |op: &dyn Op, count: usize| format!("{op:?} {count}");
        if calls.len() < 8
            && calls
                .iter()
                .all(|(known, x)| describe(&**known, x.len()) != describe(op, inputs.len()))
        {
            calls.push((op.to_owned(), inputs.iter().copied().cloned().collect()));
        }
        drop(all);
        call.recurse()
    }
}

/// The types that implement `Op` in the library's source, and the members of each family.
fn declared(folder: &Path, found: &mut BTreeSet<String>) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            declared(&path, found);
            continue;
        }
        let is_family = ["op/functions.rs", "ops/scalar.rs", "ops/activation.rs"]
            .iter()
            .any(|file| path.ends_with(file));
        for line in std::fs::read_to_string(&path).unwrap().lines() {
            let member =
                line.trim_start().split_once(" = ").map(|pair| pair.0).filter(|_| is_family);
            let member = member.filter(|name| {
                name.starts_with(char::is_uppercase) && name.chars().all(char::is_alphanumeric)
            });
            let own_type =
                line.strip_prefix("impl Op for ").map(|rest| rest.trim_end_matches(" {"));
            found.extend(own_type.or(member).map(str::to_owned));
        }
    }
}

/// Checks the slope along one direction, and that slope's own along another, in every mix of modes.
fn check(op: &dyn Op, inputs: &Vec<Tensor>) -> Result<Option<String>> {
    let noise = |like: &Vec<Tensor>| {
        like.adapt(|leaf| match leaf.tensor() {
            x if x.dtype().is_float() => random::uniform(x.shape(), x.dtype())?.to(x.device()),
            x => Ok(x.clone()),
        })
    };
    let moved = |at: &Vec<Tensor>, along: &Vec<Tensor>, step: f64| -> Result<Vec<Tensor>> {
        at.iter()
            .zip(along)
            .map(|(x, v)| if x.dtype().is_float() { x + v * step } else { Ok(x.clone()) })
            .collect()
    };
    // Away from infinities, ties and kinks.
    let tame = |x: &Tensor| {
        if x.dtype().is_float() {
            x.is_nan()?.select(&x.full_like(1)?, x.clamp(-4.0, 4.0))
        } else {
            Ok(x.clone())
        }
    };
    let at = moved(&inputs.iter().map(tame).collect::<Result<_>>()?, &noise(inputs)?, 0.2)?;
    let results = |x: &Vec<Tensor>| {
        // These ops' derivatives are for changes that keep the matrix symmetric.
        let x = &match op.name() {
            "cholesky" | "eigh" => vec![((&x[0] + x[0].transpose(-1, -2))? / 2.0)?],
            _ => x.clone(),
        };
        op::apply(op, &Vec::from_iter(x))?.to_vec().cast_floats(DType::F64)?.to(at[0].device())
    };
    let outputs = results(&at)?;
    if outputs.iter().all(|y| !y.dtype().is_float()) {
        return Ok(None);
    }
    let (weights, u, v) = (noise(&outputs)?, noise(&at)?, noise(&at)?);
    let loss = |x: &Vec<Tensor>| {
        dot(&results(x)?.iter().map(|y| y.square() + y).collect::<Result<Vec<_>>>()?, &weights)
    };
    let reverse = |x: &Vec<Tensor>| dot(&grad(x, loss)?, &u)?.cast(DType::F64);
    let forward = |x: &Vec<Tensor>| Ok(jvp(x, &u, loss)?.1);
    // The loss of a cast is quadratic, so a step that `f32` can resolve is still exact.
    let step = if format!("{op:?}").contains("Cast") { 0.1 } else { 1e-6 };
    let slope = |function: &dyn Fn(&Vec<Tensor>) -> Result<Tensor>, along| {
        (function(&moved(&at, along, step)?)? - function(&moved(&at, along, -step)?))?
            / (2.0 * step)
    };
    let (first, second) = (slope(&loss, &u)?, slope(&reverse, &v)?);
    let found = [
        (reverse(&at)?, &first),
        (forward(&at)?, &first),
        (dot(&grad(&at, reverse)?, &v)?, &second),
        (dot(&grad(&at, forward)?, &v)?, &second),
        (jvp(&at, &v, reverse)?.1, &second),
        (jvp(&at, &v, forward)?.1, &second),
    ];
    Ok(found.iter().find_map(|(ours, expected)| difference(ours, expected, 1e-5)))
}

/// A few calls of every op, by its name.
pub(super) static CALLS: LazyLock<Calls> = LazyLock::new(|| {
    let (collect, further) = (Arc::new(Collect::default()), Arc::new(Collect::default()));
    let run_cases = || {
        Tensor::ones([5], DType::F64)?.to(&crate::toy_backend::device())?.cast(DType::F32)?;
        cases()?.iter().try_for_each(|(_, function, given)| compute(function, given).map(drop))
    };
    within(collect.clone(), run_cases).unwrap();
    // So a row in the conformance suite is all that a new op needs.
    within(further.clone(), || overdub::conformance::run(&Device::cpu()).for_each(drop));
    let mut calls = std::mem::take(&mut *further.0.lock().unwrap());
    calls.append(&mut collect.0.lock().unwrap());
    calls
});

#[test]
fn every_op_has_rules_that_match_finite_differences_to_second_order() -> Result<()> {
    let mut untested = BTreeSet::new();
    for name in ["core", "linalg", "nn"] {
        declared(
            &Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../{name}/src")),
            &mut untested,
        );
    }
    assert!(["MatMul", "Log1p", "Mish", "Unroll"].iter().all(|name| untested.contains(*name)));
    // Families print as their members, and no context or derivative ever meets a `Contiguous`.
    untested.retain(|name| {
        !["Unary", "Math", "Binary", "Compare", "Activation", "View", "Summarize", "Contiguous"]
            .contains(&name.as_str())
    });
    // The oracle's complex cases cover this family, since finite differences here only move floats.
    untested.remove("ComplexView");
    // These need several ranks, so the tests under `mpirun` check their gradients against one process.
    untested.retain(|name| !["AllReduce", "SharedNormalize", "Tap"].contains(&name.as_str()));
    // These belong to a compiled step of an optimiser, which nothing differentiates.
    untested.retain(|name| !["Clock", "RequireUnused", "SumTerms"].contains(&name.as_str()));
    let mut faults = Vec::new();
    for (op, inputs) in CALLS.values().flatten() {
        for word in format!("{op:?}")
            .split(|c: char| !c.is_alphanumeric())
            .filter(|word| !word.is_empty())
            .take(3)
        {
            untested.remove(word);
        }
        let mut inputs = inputs.cast_floats(DType::F64)?;
        if op.name() == "pow" {
            // A negative base has no power once the exponent moves off a whole number.
            inputs[0] = inputs[0].abs()?;
        }
        if inputs.iter().any(|x| x.dtype().is_float())
            && !op.is_effect()
            && !["stop_gradient", "integer_conv"].contains(&op.name())
            // Its matrix and that matrix's factors can't be moved separately.
            && op.name() != "solve"
        {
            let fault = Generator::new(1)
                .scope(|| check(&**op, &inputs))
                .unwrap_or_else(|error| Some(error.to_string()));
            faults.extend(fault.map(|fault| format!("{op:?}: {fault}")));
        }
    }
    assert!(
        faults.is_empty() && untested.is_empty(),
        "never called: {untested:?}\n{}",
        faults.join("\n")
    );
    Ok(())
}

#[test]
fn the_conformance_suite_has_every_op_and_passes_a_back_end_with_only_the_primitives() {
    use overdub::conformance::{Verdict, run};

    /// Notes the words that each op and each of its parts starts with.
    #[derive(Default)]
    struct Words(Mutex<BTreeSet<String>>);

    impl Context for Words {
        fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
            let text = format!("{:?}", call.op());
            let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
            self.0.lock().unwrap().extend(words.take(3).map(str::to_owned));
            call.proceed()
        }
    }

    let (words, mut untested) = (Arc::new(Words::default()), BTreeSet::new());
    for outcome in within(words.clone(), || Vec::from_iter(run(&crate::toy_backend::device()))) {
        assert!(outcome.verdict == Verdict::Passed, "{outcome}");
    }
    for folder in ["../core/src", "../linalg/src"] {
        declared(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), &mut untested);
    }
    untested.retain(|name| !words.0.lock().unwrap().contains(name));
    // Families print as their members, and a `Contiguous` is made beneath any context.
    let unseen =
        ["Activation", "Binary", "Compare", "Contiguous", "Math", "Summarize", "Unary", "View"];
    untested.remove("ComplexView");
    assert!(untested.iter().all(|name| unseen.contains(&&**name)), "never called: {untested:?}");
}

#[test]
fn the_conformance_suite_fails_a_wrong_kernel_and_nothing_else() {
    use overdub::conformance::{Verdict, run};

    struct Swap;

    impl Context for Swap {
        fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
            let is_hit =
                call.op().name() == "max_pool_grad" && call.inputs()[0].device().name() == "toy";
            if is_hit { Ok((call.proceed()?.one()? * 1.2)?.into()) } else { call.proceed() }
        }
    }

    let is_pooling = |outcome: &overdub::conformance::Outcome| {
        outcome.name.contains("pooling") && !outcome.name.contains("special")
    };
    let toy = crate::toy_backend::device();
    for outcome in within(Swap, || {
        Vec::from_iter(run(&toy).take_while(|outcome| outcome.name != "batch_norm"))
    }) {
        let is_caught =
            matches!(&outcome.verdict, Verdict::Failed(reason) if reason.starts_with("gradient 0"));
        assert!(is_caught == is_pooling(&outcome), "{outcome}");
    }
}
