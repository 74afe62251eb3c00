//! The ops that only compiled graphs and imported models use, and every case through both of those.

use overdub::graph::capture;
use overdub::op::{self, Binary, Chain, Compare, Epilogue, Fused, Math};
use overdub::ops::{self, Conv};
use overdub::prelude::*;

use super::*;

pub(super) const CASES: &[(&str, Function)] = &[
    ("quotient", |x| x[0].quotient(&x[1])),
    ("fmod", |x| x[0].fmod(&x[1])),
    ("chain", |x| {
        let (silu, select) =
            (op_of(x, |x| x[0].silu())?, op_of(x, |x| x[0].lt(0)?.select(&x[0], 0))?);
        let chain = Chain::new()
            .then(&Binary::Mul, &[0, 1])?
            .then(&Compare::Lt, &[2, 0])?
            .then(&Math::Exp, &[2])?;
        op::apply(&chain.then(&*silu, &[2])?.then(&*select, &[3, 4, 5])?, &[&x[0], &x[1]])?.one()
    }),
    ("fused_matmul", |x| fused(Fused::matmul, &*op_of(x, |x| x[0].gelu())?, x)),
    ("fused_conv", |x| {
        let conv = op_of(x, |x| ops::conv(&x[0], &x[1], &Conv::new().padding(1)))?;
        let conv = conv.downcast_ref::<op::Convolution>().unwrap();
        fused(|epilogue| Fused::conv(conv.clone(), epilogue), &op::Unary::Relu, x)
    }),
];

/// The last op of a function.
fn op_of(x: &[Tensor], function: Function) -> Result<Box<dyn op::Op>> {
    Ok(capture(&x.to_vec(), |x| function(x))?.nodes().next_back().unwrap().op().to_owned())
}

fn fused(
    product: impl Fn(Epilogue) -> Fused,
    activation: &dyn op::Op,
    x: &[Tensor],
) -> Result<Tensor> {
    let epilogue = Epilogue::NONE.adding(true, true).ending_with(activation).unwrap();
    op::apply(&product(epilogue).compiled(), &Vec::from_iter(x))?.one()
}

/// Each case with its first and second derivatives as one graph, three times so that it runs warm.
#[test]
fn compiling_changes_no_value_or_derivative() -> Result<()> {
    each_case(|function, stored, note| {
        for (dtype, tolerance) in [(DType::F64, 1e-10), (DType::F32, 5e-5)] {
            let (given, compiled) =
                (stored.cast_floats(dtype)?, overdub::compile(|given| compute(function, given)));
            for _ in 0..3 {
                compare(&compiled.call(&given)?, stored, tolerance, note);
            }
        }
        Ok(())
    })
}

#[cfg(feature = "onnx")]
#[test]
fn exporting_and_importing_changes_no_value() -> Result<()> {
    use overdub::onnx::{Export, Model, Tensors};

    let (file, mut faults) = (tempfile::NamedTempFile::new()?.into_temp_path(), Vec::new());
    for (name, function, stored) in cases()? {
        let given = inputs(&stored.cast_floats(DType::F32)?);
        let named = Tensors::from_iter(
            given.iter().enumerate().map(|(i, x)| (format!("input_{i}"), x.clone())),
        );
        let round_trip = || {
            // Some cases make a layer, whose random weights they then replace.
            let seeded = |x: &Vec<Tensor>| overdub::random::Generator::new(0).scope(|| function(x));
            Export::new().fixed_batch().save(&file, &given, seeded)?;
            crate::onnx::keep(&name, &file, &named, &stored["output"])?;
            Ok(difference(&Model::open(&file)?.run(&named)?["output"], &stored["output"], 5e-5))
        };
        let fault = round_trip().unwrap_or_else(|error: overdub::Error| Some(error.to_string()));
        if name.starts_with("factorized_") {
            assert!(fault.is_some_and(|fault| fault.contains("ONNX has nothing for")), "{name}");
            continue;
        }
        faults.extend(fault.map(|fault| format!("{name}: {fault}")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
