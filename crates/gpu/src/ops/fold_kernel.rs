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

/// How the work is shared out. Sizes along the streams' last axis count vectors.
struct Plan {
    kept: Vec<usize>,
    folded: Vec<usize>,
    /// Whether neighbouring elements belong to one result. If not, each lane is a result of its own.
    runs_along: bool,
    lanes: usize,
    team: usize,
    run: usize,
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
            (false, _) => GROUP_SIZE / count.next_power_of_two().min(16),
        };
        let least = if len <= team * SINGLE_RUN { SINGLE_RUN } else { RUNS[0] };
        let run = (count * len / (4 * FULL)).clamp(least, RUNS[1]);
        Self { kept, folded, runs_along, lanes, team, run }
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

    fn tiles(&self) -> usize {
        self.count().div_ceil(self.teams())
    }

    fn slices(&self) -> usize {
        self.len().div_ceil(self.team * self.run).max(1)
    }
}

/// Folds each slice of each result into `outputs`, which are `[slices, results]`. `operands` returns
/// the lanes of each at a position.
#[kernel(crate = "crate")]
fn fold_slices(
    outputs: &[Tensor],
    plan: &Plan,
    fold: &Fold,
    operands: &dyn Fn(&[Value]) -> Vec<Lanes>,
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
        for term in (first + member..(first + team * plan.run).min(plan.len())).step_by(team) {
            let folded = unravel(term, &plan.folded);
            match plan.runs_along {
                true => {
                    accumulators[0].take_all(&operands(&[&kept[..], &folded].concat()), plan.lanes)
                }
                false => {
                    let operands = operands(&[&folded[..], &kept].concat());
                    lanewise(plan.lanes, |lane| {
                        accumulators[lane].take(&operands, lane, constant(true))
                    });
                }
            }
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
                fold_slices(&outputs, &plan, fold, &|at| {
                    let values = part.evaluate(streams.load(at, plan.lanes));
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
