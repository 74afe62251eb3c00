//! Running a case on two devices.

use overdub_core::random::{self, Generator};
use overdub_core::{Adapt, DType, Device, Result, Tensor, ensure, vjp};

use crate::cases::Case;
use crate::inputs::{Input, scattered};

pub(crate) fn case(case: &Case, dtype: DType, device: &Device) -> Result<()> {
    let make = || case.inputs.iter().map(|input| input.make(dtype)).collect::<Result<Vec<_>>>();
    let plain = Generator::new(1).scope(make)?;
    // Each special value gets a tolerance relative to itself, since the largest says nothing about
    // the rest.
    let is_special = case.inputs.iter().any(|input| matches!(input, Input::Row | Input::Column));
    let results =
        |inputs: &Vec<Tensor>| Generator::new(2).scope(|| results(case, inputs, !is_special));
    let expected = results(&plain)?;
    let strided =
        (dtype == DType::F32).then(|| plain.adapt(|leaf| scattered(leaf.tensor()))).transpose()?;
    for (inputs, layout) in [plain].into_iter().chain(strided).zip(["", " from strided inputs"]) {
        for (number, (found, expected)) in
            results(&inputs.to(device)?)?.iter().zip(&expected).enumerate()
        {
            let part =
                if number == 0 { "the result".into() } else { format!("gradient {}", number - 1) };
            ensure!(found.device() == device, Device, "{part} is on {}", found.device());
            agree(found, expected, tolerance(dtype), is_special)
                .map_err(|error| error.in_part(part + layout))?;
        }
    }
    Ok(())
}

/// Returns the case's result, followed by the gradient at each input if gradients are wanted and
/// the case works on floats.
fn results(case: &Case, inputs: &Vec<Tensor>, wants_gradients: bool) -> Result<Vec<Tensor>> {
    let y = (case.function)(inputs)?;
    if !wants_gradients || !y.dtype().is_float() || !inputs[0].dtype().is_float() {
        return Ok(vec![y]);
    }
    let (_, pullback) = vjp(inputs, |inputs| (case.function)(inputs))?;
    let dy = random::normal(y.shape(), DType::F32)?.cast(y.dtype())?.to(y.device())?;
    Ok([vec![y], pullback.apply(&dy)?].concat())
}

pub(crate) fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-11,
        DType::F16 => 4e-3,
        DType::BF16 => 3e-2,
        _ => 1e-4,
    }
}

/// Checks that `found` matches `expected`. Floats may differ by `tolerance` times the largest
/// finite expected magnitude. With `is_each`, the scale is each element's own expected magnitude,
/// or 10⁻³ if that is larger. Other types must match exactly.
pub(crate) fn agree(
    found: &Tensor,
    expected: &Tensor,
    tolerance: f64,
    is_each: bool,
) -> Result<()> {
    let is_alike = (found.shape(), found.dtype()) == (expected.shape(), expected.dtype());
    ensure!(is_alike, Invalid, "it is {found:?}, but should be like {expected:?}");
    let found = found.to(&Device::cpu())?;
    if found.to_bytes()? == expected.to_bytes()? {
        return Ok(());
    }
    let [ours, theirs] = [&found, expected].map(|x| x.cast(DType::F64)?.to_vec::<f64>());
    let (ours, theirs) = (ours?, theirs?);
    let largest = theirs
        .iter()
        .filter(|value| value.is_finite())
        .fold(0.0, |most, value| value.abs().max(most));
    for (position, (&a, &b)) in ours.iter().zip(&theirs).enumerate() {
        let scale = if is_each { b.abs().max(1e-3) } else { largest };
        let is_near = a == b
            || a.is_nan() && b.is_nan()
            || b.is_finite() && (a - b).abs() <= tolerance * scale;
        ensure!(
            if found.dtype().is_float() { is_near } else { a == b },
            Invalid,
            "element {position} is {a}, but should be {b}"
        );
    }
    ensure!(found.dtype().is_float(), Invalid, "its low bits differ");
    Ok(())
}
