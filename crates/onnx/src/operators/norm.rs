//! The normalisations.

use overdub_core::op::{Normalize, apply};
use overdub_core::{DType, Keep, Result, Tensor, ops};

use super::call;
use super::{Call, Kernel, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("BatchNormalization", 7, 5..=5, batch_norm).outputs(3).settings_from(3),
    op("InstanceNormalization", 6, 3..=3, |node| {
        let epsilon = node.float_or("epsilon", 1e-5);
        one(move |x| ops::instance_norm(&x[0], Some([&x[1], &x[2]]), epsilon))
    }),
    op("GroupNormalization", 18, 3..=3, group_norm),
    // This is standard from opset 17, but ONNX Runtime's optimiser writes it into models of any
    // opset.
    op("LayerNormalization", 1, 2..=3, |node| layer_norm(node, true)).outputs(3),
    op("RMSNormalization", 23, 2..=2, |node| layer_norm(node, false)),
];

/// The least precision that statistics are worked out in.
#[derive(Clone, Copy)]
struct Stash(DType);

impl Stash {
    fn of(node: &mut Setup<'_>) -> Self {
        let code = node.among("stash_type", &[1, 11]);
        Self(node.dtype(code))
    }

    fn widen(self, x: &Tensor) -> Result<Tensor> {
        x.cast(if x.dtype().size() < self.0.size() { self.0 } else { x.dtype() })
    }
}

fn batch_norm(node: &mut Setup<'_>) -> Kernel {
    let (norm, kept) =
        (Normalize::new(node.float_or("epsilon", 1e-5)), node.float_or("momentum", 0.9));
    let trains = node.flag("training_mode", false);
    node.among("spatial", &[1]);
    if !trains && node.outputs() > 1 {
        node.refuse("statistics as outputs, but no `training_mode`");
    }
    Box::new(move |x| {
        let images = if x[0].rank() == 1 { x[0].unsqueeze(1)? } else { x[0].clone() }.promoted()?;
        let [weight, bias, mean, variance] =
            [1, 2, 3, 4].map(|input| x[input].cast(images.dtype()));
        let (mut statistics, mut running) = ([mean?, variance?], Vec::new());
        if trains {
            let axes = Vec::from_iter((0..images.rank()).filter(|&axis| axis != 1));
            let batch = [images.mean(&axes[..])?, images.var(axes, 0)?];
            for (old, new) in std::mem::replace(&mut statistics, batch.clone()).iter().zip(batch) {
                running.push(((old * kept)? + new * (1.0 - kept))?.cast(x[3].dtype())?);
            }
        }
        let y =
            apply(&norm, &[&images, &statistics[0], &statistics[1], &weight?, &bias?])?.one()?;
        Ok([vec![y.cast(x[0].dtype())?.reshape(x[0].dims())?], running].concat())
    })
}

/// Before opset 21, the weight and the bias have an entry for each group, and not for each channel.
fn group_norm(node: &mut Setup<'_>) -> Kernel {
    let (groups, epsilon) =
        (node.required("num_groups", Setup::count), node.float_or("epsilon", 1e-5));
    let (stash, is_by_group) = (Stash::of(node), node.opset < 21);
    one(move |x| {
        let copies = if is_by_group { x[0].size(1)? / groups } else { 1 };
        let [weight, bias] =
            [1, 2].map(|input| stash.widen(&x[input])?.repeat_interleave(0, copies));
        let input = stash.widen(&x[0])?;
        ops::group_norm(&input, groups, Some([&weight?, &bias?]), epsilon)?.cast(x[0].dtype())
    })
}

fn layer_norm(node: &mut Setup<'_>, is_centred: bool) -> Kernel {
    let (axis, epsilon, stash) =
        (node.int("axis").unwrap_or(-1), node.float_or("epsilon", 1e-5), Stash::of(node));
    Box::new(move |x| {
        let (first, input) = (call::axis(axis, x[0].rank())?, stash.widen(&x[0])?);
        let y = scaled_rows(x, &input, first, |weight, bias| match is_centred {
            true => ops::layer_norm(&input, weight, bias, epsilon),
            false => ops::rms_norm(&input, weight, epsilon),
        })?;
        let mut outputs = vec![y.cast(x[usize::from(!is_centred)].dtype())?];
        if x.outputs > 1 {
            let axes = Vec::from_iter(first..input.rank());
            outputs.push(input.mean(Keep(&axes[..]))?.cast(stash.0)?);
            outputs.push((1.0 / (input.var(Keep(axes), 0)? + epsilon)?.sqrt()?)?.cast(stash.0)?);
        }
        Ok(outputs)
    })
}

/// Runs `norm` with the node's weight and bias. Our norms need those to have a row's shape, but
/// ONNX's may be anything that broadcasts, and are then applied afterwards.
fn scaled_rows(
    x: &Call<'_>,
    input: &Tensor,
    first: usize,
    norm: impl Fn(&Tensor, Option<&Tensor>) -> Result<Tensor>,
) -> Result<Tensor> {
    let (row, weight) = (&input.dims()[first..], x[1].cast(input.dtype())?);
    let bias = x.get(2).map(|bias| bias.cast(input.dtype())).transpose()?;
    if x.all().skip(1).all(|given| {
        given.rank() == row.len()
            && given.dims().iter().zip(row).all(|(&a, &b)| a.hint() == b.hint() && a.must_equal(b))
    }) {
        return norm(&weight, bias.as_ref());
    }
    let unit = norm(&x.place(&Tensor::ones(row, input.dtype())?)?.cast(input.dtype())?, None)?;
    let mut y = (unit * weight)?;
    if let Some(bias) = bias {
        y = (y + bias)?;
    }
    y.reshape(input.dims())
}
