//! The kernel that folds along any axes, and combines its terms in the same order every time.
//!
//! A *team* of threads shares each result. A long axis is cut into slices, whose states are folded
//! by a second launch, so rounding errors grow slowly and no thread loops for long.

use std::cmp::Reverse;

use overdub_core::{Result, Tensor};

use super::circuit::{Circuit, Lanes, Wire};
use super::fold::Fold;
use super::streams::{self, Streams, stride};
use super::{Job, order};
use crate::grid::{FULL, GROUP_SIZE, WARP};
use crate::language::{lanewise, unravel};
use crate::{Grid, Value, constant, group, kernel, thread_in_group};

/// The fewest and the most vectors in a thread's part of a slice.
const RUNS: [usize; 2] = [16, 256];
/// A thread takes up to this many, if that saves the second launch.
const SINGLE_RUN: usize = 64;

/// The vectors that a thread should have on their way from memory at once, to hide the wait for them.
const IN_FLIGHT: usize = 4;
/// A fold of up to this many vectors can't fill a GPU, so its time is that of one thread's loop,
/// and large teams shorten that.
const FEW_VECTORS: usize = 4 * FULL;
/// A group has two such teams, since two vectors side by side are the least that memory delivers.
const LARGE_TEAM: usize = GROUP_SIZE / 2;
/// The most terms that such a team takes in one launch.
const LARGE_TEAM_RUN: usize = LARGE_TEAM * SINGLE_RUN;

/// How the work is shared out. Sizes along the streams' last axis count vectors.
struct Plan {
    kept: Vec<usize>,
    folded: Vec<usize>,
    /// Whether neighbouring elements belong to one result. If not, each lane is a result of its own.
    runs_along: bool,
    lanes: usize,
    team: usize,
    run: usize,
    /// The number of its terms that a thread loads before it uses any.
    batch: usize,
}

impl Plan {
    fn new(streams: &Streams, runs_along: bool) -> Self {
        let lanes = streams.lanes();
        let (outer, inner) = (streams.sizes[0].clone(), streams.inner_vectors(lanes));
        let (kept, folded) = if runs_along { (outer, inner) } else { (inner, outer) };
        let [count, len] = [&kept, &folded].map(|sizes| sizes.iter().product::<usize>());
        // There are only a few sizes of team, since each is another kernel to compile.
        let team = match (runs_along, len) {
            (true, ..=4) | (false, ..=16) => 1,
            (true, ..64) => 8,
            (true, ..1024) => WARP,
            (true, _) => GROUP_SIZE,
            (false, ..=256) if count >= FULL / 4 => 1,
            (false, LARGE_TEAM..=LARGE_TEAM_RUN) if count > 1 && count * len <= FEW_VECTORS => {
                LARGE_TEAM
            }
            (false, _) => GROUP_SIZE / count.next_power_of_two().min(16),
        };
        let least = if len <= team * SINGLE_RUN { SINGLE_RUN } else { RUNS[0] };
        let run = (count * len / (2 * FULL)).clamp(least, RUNS[1]);
        let batch = (IN_FLIGHT / streams.streamed_reads().max(1)).max(1);
        let batch = if len >= team * batch { batch } else { 1 };
        Self { kept, folded, runs_along, lanes, team, run: run.next_multiple_of(batch), batch }
    }

    fn count(&self) -> usize {
        self.kept.iter().product()
    }

    fn len(&self) -> usize {
        self.folded.iter().product()
    }

    fn teams(&self) -> usize {
        GROUP_SIZE / self.team
    }

    fn result_lanes(&self) -> usize {
        if self.runs_along { 1 } else { self.lanes }
    }

    /// Returns the position in the streams of one of a result's terms.
    fn position(&self, kept: &[Value], term: Value) -> Vec<Value> {
        let folded = unravel(term, &self.folded);
        if self.runs_along { [kept, &folded].concat() } else { [&folded, kept].concat() }
    }

    fn tiles(&self) -> usize {
        self.count().div_ceil(self.teams())
    }

    fn slices(&self) -> usize {
        self.len().div_ceil(self.team * self.run).max(1)
    }
}

/// Returns the lanes of each of a fold's operands, given a position and what the streams hold there.
type Operands<'a> = &'a dyn Fn(&[Value], Vec<Lanes>) -> Vec<Lanes>;

/// Folds each slice of each result into `outputs`, which are `[slices, results]`.
#[kernel(crate = "crate")]
fn fold_slices(
    outputs: &[Tensor],
    plan: &Plan,
    fold: &Fold,
    streams: &Streams,
    operands: Operands<'_>,
) {
    let (team, teams) = (constant(plan.team), constant(plan.teams()));
    let (member, slot, spacing) = match plan.runs_along {
        true => (thread_in_group() % team, thread_in_group() / team, 1),
        false => (thread_in_group() / teams, thread_in_group() % teams, plan.teams()),
    };
    let (slice, result) = (group() / plan.tiles(), group() % plan.tiles() * teams + slot);
    let accumulators = lanewise(plan.result_lanes(), |_| fold.accumulator());
    if result < plan.count() {
        let (kept, first) = (unravel(result, &plan.kept), slice * team * plan.run);
        let end = (first + team * plan.run).min(plan.len());
        let mut term = first + member;
        let take_batches = |batch: usize| {
            while term + team * constant(batch - 1) < end {
                let loaded = lanewise(batch, |k| {
                    let at = plan.position(&kept, term + team * constant(k));
                    (streams.load(&at, plan.lanes), at)
                });
                lanewise(batch, |k| {
                    let operands = operands(&loaded[k].1, loaded[k].0.clone());
                    lanewise(plan.lanes, |lane| {
                        // The lanes either have an accumulator each, or share one.
                        let accumulator = &accumulators[lane % accumulators.len()];
                        accumulator.take(&operands, lane, constant(true))
                    });
                });
                term += team * constant(batch);
            }
        };
        take_batches(plan.batch);
        if plan.batch > 1 {
            take_batches(1);
        }
    }
    let results = Vec::from_iter(accumulators.iter().map(|sum| sum.results(plan.team, spacing)));
    if (member == 0) & (result < plan.count()) {
        for (index, y) in outputs.iter().enumerate() {
            let values = Vec::from_iter(results.iter().map(|lane| lane[index]));
            streams::store(&mut y.clone(), &[slice, result], plan.result_lanes(), &values);
        }
    }
}

/// The elements that are folded.
#[derive(Clone, Copy)]
pub(super) struct Domain<'a> {
    pub(super) shape: &'a [usize],
    pub(super) axes: &'a [usize],
}

impl Job<'_> {
    /// Folds `operands`, and returns row-major results that keep the folded axes at size 1. On the
    /// way, it writes each of `extras` to its tensor, which has the domain's shape.
    pub(super) fn fold_wires(
        self,
        circuit: &Circuit,
        operands: &[Wire],
        Domain { shape, axes }: Domain<'_>,
        fold: &Fold,
        extras: &[(Wire, Tensor)],
    ) -> Result<Vec<Tensor>> {
        let (extra_wires, extra_tensors): (Vec<_>, Vec<_>) =
            extras.iter().map(|(wire, y)| (*wire, y)).unzip();
        let part = circuit.part(&[operands, &extra_wires].concat());
        let tensors = part.tensors();
        let leader = order::leader(&tensors, shape).unwrap_or(tensors[0]);
        let (mut folded, kept): (Vec<_>, Vec<_>) =
            (0..shape.len()).partition(|axis| axes.contains(axis));
        folded.sort_by_key(|&axis| Reverse(stride(leader, shape, axis)));
        let step = |axes: &[usize]| {
            let last = axes
                .iter()
                .rfind(|&&axis| shape[axis] != 1)
                .map(|&axis| stride(leader, shape, axis));
            last.filter(|&stride| stride > 0).unwrap_or(usize::MAX)
        };
        let runs_along = step(&folded) <= step(&kept);
        let groups = if runs_along { [&kept[..], &folded] } else { [&folded[..], &kept] };
        let streams = Streams::new(&extra_tensors, &tensors, shape, groups)?;
        let plan = Plan::new(&streams, runs_along);

        let ([states, rest], slices) = (fold.in_two(), plan.slices());
        let fold = if slices > 1 { &states } else { fold };
        let blank = |&dtype| self.blank(&[slices, plan.count() * plan.result_lanes()], dtype);
        let mut outputs = fold.results.iter().map(blank).collect::<Result<Vec<_>>>()?;
        let writes = Vec::from_iter(outputs.iter().chain(extra_tensors));
        self.launch(
            Grid::groups(plan.tiles() * slices, GROUP_SIZE),
            &writes,
            &part.reads(),
            || {
                fold_slices(&outputs, &plan, fold, &streams, &|at, leaves| {
                    let values = part.evaluate(leaves);
                    streams.store(
                        at,
                        plan.lanes,
                        extra_wires.iter().map(|&wire| values.unrounded(wire)),
                    );
                    values.operands(operands)
                });
            },
        )?;
        if slices > 1 {
            outputs = self.fold(&Vec::from_iter(&outputs), &[0], &rest)?;
        }
        let shape = Vec::from_iter(
            (0..shape.len()).map(|axis| if axes.contains(&axis) { 1 } else { shape[axis] }),
        );
        outputs.iter().map(|y| y.storage().clone().into_tensor(&shape)).collect()
    }

    /// Like `fold_wires`, for tensors that have the first's shape.
    pub(super) fn fold(
        self,
        inputs: &[&Tensor],
        axes: &[usize],
        fold: &Fold,
    ) -> Result<Vec<Tensor>> {
        let mut circuit = Circuit::default();
        let operands = Vec::from_iter(inputs.iter().map(|x| circuit.stored(x)));
        self.fold_wires(&circuit, &operands, Domain { shape: inputs[0].shape(), axes }, fold, &[])
    }
}
