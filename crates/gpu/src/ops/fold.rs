//! Reductions along some axes, which combine their terms in the same order every time.
//!
//! Several threads share each result, and combine their parts in a tree. A long axis is cut into
//! slices, whose results are folded in turn, so rounding errors grow slowly and no thread loops for
//! long.

use overdub_core::op::Outputs;
use overdub_core::{DType, Result, Tensor};

use super::Job;
use super::map::{load_all, merged, store_all};
use crate::grid::GROUP_SIZE;
use crate::language::{Variable, unfilled, unravel};
use crate::{Grid, Value, barrier, constant, group, kernel, thread_in_group};

/// The most terms that one thread combines.
const RUN: usize = 256;

/// A reduction with a state of `N` values. `combine` must not depend on the order of the states,
/// except for rounding.
#[derive(Clone, Copy)]
pub(super) struct Fold<'a, const N: usize> {
    pub(super) dtypes: [DType; N],
    /// The identity of `combine`.
    pub(super) start: [Value; N],
    pub(super) combine: &'a dyn Fn([Value; N], [Value; N]) -> [Value; N],
}

/// Computes one term, from the inputs' values at a position and that position's row-major index
/// along the folded axes.
type Term<'a, const N: usize> = &'a dyn Fn(&[Value], Value) -> [Value; N];

#[kernel(crate = "crate")]
fn add<const N: usize>(a: [Value; N], b: [Value; N]) -> [Value; N] {
    std::array::from_fn(|i| a[i] + b[i])
}

impl<const N: usize> Fold<'static, N> {
    pub(super) fn sums(dtype: DType) -> Self {
        Self { dtypes: [dtype; N], start: [constant(0); N], combine: &add::<N> }
    }
}

/// How the work is shared out. The inputs' axes are the kept ones, and then the folded ones.
struct Plan {
    kept: Vec<usize>,
    folded: Vec<usize>,
    /// The number of results, of terms in each result, and of threads that share each result.
    count: usize,
    len: usize,
    lanes: usize,
    /// Whether neighbouring threads take neighbouring terms, and not neighbouring results.
    runs_along: bool,
}

impl Plan {
    fn new(x: &Tensor, [kept, folded]: [Vec<usize>; 2]) -> Self {
        let [count, len] = [&kept, &folded].map(|sizes| sizes.iter().product());
        let step = |axes: &[usize]| {
            axes.last().copied().filter(|&stride| stride > 0).unwrap_or(usize::MAX)
        };
        let (outer, inner) = x.strides().split_at(kept.len());
        let runs_along = step(inner) <= step(outer);
        // There are only a few lane counts, since each is another kernel to compile.
        let lanes = match len {
            ..=16 => 1,
            ..=RUN if !runs_along && count >= 1 << 14 => 1,
            1024.. if runs_along || count < 16 => GROUP_SIZE,
            _ => 16,
        };
        Self { kept, folded, count, len, lanes, runs_along }
    }

    fn tiles(&self) -> usize {
        self.count.div_ceil(GROUP_SIZE / self.lanes)
    }

    fn slices(&self) -> usize {
        self.len.div_ceil(self.lanes * RUN).max(1)
    }
}

/// Folds each slice of each result. Each output has the shape `[results, slices]`.
#[kernel(crate = "crate")]
fn fold_slices<const N: usize>(
    outputs: &[Tensor],
    inputs: &[Tensor],
    plan: &Plan,
    term: Term<'_, N>,
    fold: Fold<'_, N>,
) {
    let (member, lanes) = (thread_in_group(), constant(plan.lanes));
    let rows = GROUP_SIZE / lanes;
    let (lane, row, apart) = if plan.runs_along {
        (member % lanes, member / lanes, 1)
    } else {
        (member / rows, member % rows, rows)
    };
    let (slice, result) = (group() / plan.tiles(), group() % plan.tiles() * rows + row);

    let state: [_; N] = std::array::from_fn(|i| Variable::new(fold.start[i].cast(fold.dtypes[i])));
    let read = || state.map(|variable| variable.get());
    let take = |more| {
        state.iter().zip((fold.combine)(read(), more)).for_each(|(variable, new)| variable.set(new))
    };
    if result < plan.count {
        let (kept, first) = (unravel(result, &plan.kept), slice * lanes * RUN);
        for i in (first + lane..(first + lanes * RUN).min(plan.len)).step_by(lanes) {
            take(term(&load_all(inputs, &[kept.clone(), unravel(i, &plan.folded)].concat()), i));
        }
    }
    if lanes > 1 {
        let board = fold.dtypes.map(|dtype| unfilled(constant(GROUP_SIZE), dtype));
        #[unroll]
        for level in 0..plan.lanes.ilog2() {
            let half = lanes >> (level + 1);
            if (lane >= half) & (lane < 2 * half) {
                board.iter().zip(read()).for_each(|(array, value)| array.place()[member] = value);
            }
            barrier();
            if lane < half {
                take(board.map(|array| array[member + half * apart]));
            }
        }
    }
    if (lane == 0) & (result < plan.count) {
        store_all(outputs, &[result, slice], &read());
    }
}

impl Job<'_> {
    /// Folds the terms of `inputs`, which broadcast to the first's shape. The results keep `axes`, at size 1.
    pub(super) fn fold<const N: usize>(
        self,
        inputs: &[&Tensor],
        axes: &[usize],
        term: Term<'_, N>,
        fold: Fold<'_, N>,
    ) -> Result<[Tensor; N]> {
        let shape = inputs[0].shape();
        let (mut folded, kept): (Vec<_>, Vec<_>) =
            (0..shape.len()).partition(|axis| axes.contains(axis));
        folded.sort_by_key(|&axis| std::cmp::Reverse(inputs[0].strides()[axis]));
        let (views, sizes) = merged(inputs, shape, [&kept, &folded])?;
        let plan = Plan::new(&views[0], sizes);
        let outputs =
            fold.dtypes.iter().map(|&dtype| self.blank(&[plan.count, plan.slices()], dtype));
        let mut outputs: [_; N] = outputs.collect::<Result<Outputs>>()?.array()?;
        let grid = Grid::groups(plan.tiles() * plan.slices(), GROUP_SIZE);
        self.launch(grid, &outputs.each_ref(), inputs, || {
            fold_slices(&outputs, &views, &plan, term, fold)
        })?;
        if plan.slices() > 1 {
            outputs = self.fold(
                &outputs.each_ref(),
                &[1],
                &|states, _| std::array::from_fn(|i| states[i]),
                fold,
            )?;
        }
        let shape = Vec::from_iter(
            (0..shape.len()).map(|axis| if axes.contains(&axis) { 1 } else { shape[axis] }),
        );
        outputs
            .iter()
            .map(|y| y.storage().clone().into_tensor(&shape))
            .collect::<Result<Outputs>>()?
            .array()
    }
}
