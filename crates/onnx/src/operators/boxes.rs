//! Non-maximum suppression. The size of its result depends on the values, so it runs on the host.

use overdub_core::{Result, Tensor, ensure};
use overdub_kernels::suppression;

use super::{Call, Operator, one, op};
use crate::tensor::read;

pub(super) const OPERATORS: &[Operator] = &[op("NonMaxSuppression", 10, 2..=5, |node| {
    let is_centred = node.flag("center_point_box", false);
    one(move |x| suppress(x, is_centred))
})
.settings_from(2)];

/// Returns the image, class and box indices of each box that is kept. Within a class, the best
/// score comes first.
fn suppress(x: &Call<'_>, is_centred: bool) -> Result<Tensor> {
    let fits = matches!((x[0].shape(), x[1].shape()), ([a, b, 4], [c, _, d]) if (a, b) == (c, d));
    ensure!(fits, Invalid, "boxes of [batch, count, 4] need scores of [batch, classes, count]");
    let (classes, count) = (x[1].shape()[1], x[1].shape()[2]);
    let most = x.scalar::<i64>(2)?.unwrap_or(0).max(0) as usize;
    let (max_overlap, min_score) = (x.scalar::<f32>(3)?.unwrap_or(0.0), x.scalar::<f32>(4)?);
    let extent = |corners: &[f32]| {
        [0, 1].map(|axis| match (corners[axis], corners[axis + 2]) {
            (centre, size) if is_centred => [centre - size / 2.0, centre + size / 2.0],
            (a, b) => [a.min(b), a.max(b)],
        })
    };
    let (boxes, mut chosen) =
        (Vec::from_iter(read::<f32>(&x[0])?.chunks(4).map(extent)), Vec::new());
    for (row, scores) in read::<f32>(&x[1])?.chunks(count.max(1)).enumerate() {
        let mut order =
            Vec::from_iter((0..count).filter(|&i| min_score.is_none_or(|least| scores[i] > least)));
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let kept =
            suppression::suppress(&boxes[row / classes * count..], &order, max_overlap, most)?;
        chosen.extend(
            kept.into_iter()
                .flat_map(|index| [row / classes, row % classes, index].map(|n| n as i64)),
        );
    }
    let shape = [chosen.len() / 3, 3];
    x.place(&Tensor::from_vec(chosen, shape)?)
}
