//! A sum, or a sum of squares, for each of many tensors, in two launches for each few dozen.

use overdub_core::op::{Outputs, Summarize};
use overdub_core::{DType, Result, Tensor};

use super::chunks::Chunks;
use super::elementwise::maximum;
use super::fold::Fold;
use super::streams::lanes_for;
use super::{Job, order};
use crate::grid::GROUP_SIZE;
use crate::language::{Access, Member, Numbers};
use crate::{Grid, Value, constant, group, kernel, load_vector, select, thread_in_group};

/// Returns the fold whose state is a unit of at least 1, and a sum of squares in that unit.
#[kernel(crate = "crate")]
fn squares(dtype: DType) -> Fold {
    let fold = Fold::new([(dtype, 1.0), (dtype, 0.0)], |[a, a_sum], [b, b_sum]| {
        // The fast reciprocal of a number near the type's limit would be 0.
        let unit = maximum(a, b);
        let ratio = 0.25 * select(b > a, a, b) * (0.25 * unit).fast_recip();
        [unit, select(b > a, b_sum, a_sum) + select(b > a, a_sum, b_sum) * ratio * ratio]
    });
    fold.of(|x| {
        let in_units = x[0].abs().min(constant(1));
        [maximum(x[0].abs(), x[0].like(1)), in_units * in_units]
    })
}

/// Has the group's first thread write one value to each output.
#[kernel(crate = "crate")]
fn store_once(outputs: &[Tensor], index: Value, values: Vec<Value>) {
    if thread_in_group() == 0 {
        outputs.iter().zip(values).for_each(|(y, value)| y.clone()[index] = value);
    }
}

fn fold_chunks(partials: &[Tensor], table: &[&Tensor], chunks: &Chunks, fold: &Fold) {
    let (chunk, accumulator) = (chunks.locate(), fold.accumulator());
    let x = Member::choose(table, chunk.member, chunk.len, Access::Read);
    chunk.each_vector(&|index, lanes| {
        accumulator.take_all(&[load_vector(&x, index, lanes).lanes().to_vec()], lanes)
    });
    store_once(partials, group(), accumulator.results(GROUP_SIZE, 1));
}

/// Has each group fold the states of one member's chunks, and write the results at its place.
#[kernel(crate = "crate")]
fn fold_members(
    outputs: &[Tensor],
    places: &[usize],
    partials: &[Tensor],
    chunks: &Chunks,
    fold: &Fold,
) {
    let (starts, accumulator) = (Numbers::new(chunks.starts.iter().copied()), fold.accumulator());
    for chunk in
        (starts.get(group()) + thread_in_group()..starts.get(group() + 1)).step_by(GROUP_SIZE)
    {
        accumulator.take_all(&Vec::from_iter(partials.iter().map(|x| [x[chunk]].to_vec())), 1);
    }
    store_once(
        outputs,
        Numbers::new(places.iter().copied()).get(group()),
        accumulator.results(GROUP_SIZE, 1),
    );
}

pub(super) fn run(op: &Summarize, job: Job<'_>) -> Result<Option<Outputs>> {
    let dtype = job.specs[0].dtype();
    let [of_chunks, of_members] = match op {
        Summarize::Sums => Fold::sums::<1>(dtype).in_two(),
        Summarize::Squares => squares(dtype).in_two(),
        _ => return Ok(None),
    };
    let dense =
        |&x: &&Tensor| if order::is_dense(x) { Ok(x.clone()) } else { job.converted(x, x.dtype()) };
    let inputs = job.inputs.iter().map(dense).collect::<Result<Vec<_>>>()?;
    let outputs =
        (0..job.specs.len()).map(|index| job.output(index)).collect::<Result<Vec<_>>>()?;
    let mut places = Vec::from_iter(0..inputs.len());
    places.sort_by_key(|&place| inputs[place].dtype() as usize);
    for places in places.chunk_by(|&a, &b| inputs[a].dtype() == inputs[b].dtype()) {
        let table = [Vec::from_iter(places.iter().map(|&place| &inputs[place]))];
        for batch in job.batches(&table, outputs.len())? {
            let (table, places) = (&table[0][batch.clone()], &places[batch]);
            let lens = Vec::from_iter(table.iter().map(|x| x.len()));
            let lanes = lanes_for(table.iter().copied(), lens.iter().sum());
            let chunks = Chunks::new(lens, lanes);
            let partials = outputs
                .iter()
                .map(|_| job.blank(&[chunks.count()], dtype))
                .collect::<Result<Vec<_>>>()?;
            let (writes, reads) = (Vec::from_iter(&outputs), Vec::from_iter(&partials));
            job.launch(chunks.grid(), &reads, table, || {
                fold_chunks(&partials, table, &chunks, &of_chunks)
            })?;
            job.launch(Grid::groups(places.len(), GROUP_SIZE), &writes, &reads, || {
                fold_members(&outputs, places, &partials, &chunks, &of_members);
            })?;
        }
    }
    Ok(Some(outputs.into_iter().collect()))
}
