//! Reductions, described apart from the kernels that run them.

use std::rc::Rc;

use overdub_core::DType;

use super::circuit::{Lanes, lane};
use super::elementwise::{maximum, minimum};
use crate::language::{Variable, lanewise, reduce_spaced};
use crate::{Value, constant, kernel, select};

type Map = Rc<dyn Fn(&[Value]) -> Vec<Value>>;
type Combine = Rc<dyn Fn(&[Value], &[Value]) -> Vec<Value>>;

/// A reduction. Each element gives a *state* of a few values, the states are combined in pairs, and
/// the last one gives the results.
#[derive(Clone)]
pub(super) struct Fold {
    /// The types of a state's values.
    pub(super) dtypes: Vec<DType>,
    /// The identity of `combine`.
    start: Vec<f64>,
    term: Map,
    /// It must not depend on the order of the states, except for rounding.
    combine: Combine,
    finish: Map,
    pub(super) results: Vec<DType>,
}

impl Fold {
    /// Creates a fold whose operands and results are its states, which have `start`'s types and values.
    pub(super) fn new<const N: usize>(
        start: [(DType, f64); N],
        combine: impl Fn([Value; N], [Value; N]) -> [Value; N] + 'static,
    ) -> Self {
        let (dtypes, start): (Vec<_>, _) = start.into_iter().unzip();
        let array = |values: &[Value]| std::array::from_fn(|i| values[i]);
        let combine = Rc::new(move |a: &[Value], b: &[Value]| combine(array(a), array(b)).to_vec());
        let same = Rc::new(<[Value]>::to_vec);
        Self { results: dtypes.clone(), dtypes, start, term: same.clone(), combine, finish: same }
    }

    /// Sets how the operands at one element give a state.
    pub(super) fn of<const N: usize>(
        self,
        term: impl Fn(&[Value]) -> [Value; N] + 'static,
    ) -> Self {
        Self { term: Rc::new(move |operands| term(operands).to_vec()), ..self }
    }

    /// Sets the results' types, and how the last state gives them.
    pub(super) fn giving<const N: usize>(
        self,
        results: [DType; N],
        finish: impl Fn(&[Value]) -> [Value; N] + 'static,
    ) -> Self {
        Self {
            results: results.to_vec(),
            finish: Rc::new(move |state| finish(state).to_vec()),
            ..self
        }
    }

    /// Splits the fold into one that gives states, and one that takes those and gives the results.
    pub(super) fn in_two(&self) -> [Self; 2] {
        let same = Rc::new(<[Value]>::to_vec);
        [
            Self { results: self.dtypes.clone(), finish: same.clone(), ..self.clone() },
            Self { term: same, ..self.clone() },
        ]
    }

    /// Starts a thread's accumulation.
    pub(super) fn accumulator(&self) -> Accumulator<'_> {
        Accumulator { fold: self, state: self.identity().map(Variable::new).collect() }
    }

    /// For an integer type, an infinite start saturates.
    fn identity(&self) -> impl Iterator<Item = Value> {
        self.start.iter().zip(&self.dtypes).map(|(start, &dtype)| constant(start).cast(dtype))
    }
}

/// One thread's state of a fold.
#[derive(Clone)]
pub(super) struct Accumulator<'a> {
    fold: &'a Fold,
    state: Vec<Variable>,
}

impl Accumulator<'_> {
    fn read(&self) -> Vec<Value> {
        self.state.iter().map(Variable::get).collect()
    }

    /// Takes in one of the elements that the operands hold, if it `is_real`.
    pub(super) fn take(&self, operands: &[Lanes], index: usize, is_real: Value) {
        let Fold { term, combine, dtypes, .. } = self.fold;
        let term = term(&Vec::from_iter(operands.iter().map(|lanes| lane(lanes, index))));
        let term = term.into_iter().zip(dtypes).zip(self.fold.identity());
        let term =
            term.map(|((value, &dtype), nothing)| select(is_real, value.cast(dtype), nothing));
        let new = combine(&self.read(), &Vec::from_iter(term));
        self.state.iter().zip(new).for_each(|(variable, new)| variable.set(new));
    }

    /// Takes in each of `lanes` elements.
    pub(super) fn take_all(&self, operands: &[Lanes], lanes: usize) {
        lanewise(lanes, |index| self.take(operands, index, constant(true)));
    }

    /// Combines the states of `threads` threads that are `spacing` apart, and returns the results.
    pub(super) fn results(&self, threads: usize, spacing: usize) -> Vec<Value> {
        let Fold { combine, finish, results, .. } = self.fold;
        let state = reduce_spaced(threads, spacing, &self.read(), &**combine);
        finish(&state).into_iter().zip(results).map(|(value, &dtype)| value.cast(dtype)).collect()
    }
}

#[kernel(crate = "crate")]
impl Fold {
    pub(super) fn sums<const N: usize>(dtype: DType) -> Self {
        Self::new([(dtype, 0.0); N], |a, b| std::array::from_fn(|i| a[i] + b[i]))
    }

    pub(super) fn extreme(dtype: DType, is_max: bool) -> Self {
        match is_max {
            true => Self::new([(dtype, f64::NEG_INFINITY)], |[a], [b]| [maximum(a, b)]),
            false => Self::new([(dtype, f64::INFINITY)], |[a], [b]| [minimum(a, b)]),
        }
    }

    /// The mean and the variance in one pass (Chan, Golub and LeVeque, 1979). The state is the
    /// count, one of the elements, the mean's distance from that, and the sum of the centred squares.
    /// Measuring from an element keeps the accuracy when the mean is far from zero.
    pub(super) fn moments(dtype: DType) -> Self {
        let fold = Self::new([(dtype, 0.0); 4], |[a_count, a_origin, a_mean, a_squares], b| {
            let [b_count, b_origin, b_mean, b_squares] = b;
            let (count, origin) = (a_count + b_count, select(a_count == 0, b_origin, a_origin));
            let gap = (b_origin - origin) + (b_mean - a_mean);
            let step = gap * (b_count * count.max(constant(1)).fast_recip());
            [count, origin, a_mean + step, a_squares + b_squares + gap * (step * a_count)]
        });
        fold.of(|x| [constant(1), x[0], constant(0), constant(0)])
    }

    /// Softmax's denominator in one pass. The state is the largest element, and the sum of
    /// `exp(x - largest)` less 1. The largest's own 1 is left out so that it can't round away small terms.
    pub(super) fn exponentials(dtype: DType) -> Self {
        let start = [(dtype, f64::NEG_INFINITY), (dtype, -1.0)];
        Self::new(start, add_exponentials).of(|x| [x[0], constant(0)])
    }
}

/// Combines two states of [`Fold::exponentials`].
#[kernel(crate = "crate")]
pub(super) fn add_exponentials([a, a_rest]: [Value; 2], [b, b_rest]: [Value; 2]) -> [Value; 2] {
    let (higher, lower) = (select(b > a, b_rest, a_rest), select(b > a, a_rest, b_rest));
    let ratio = select(a == b, constant(1), (-(a - b).abs()).exp());
    [maximum(a, b), higher + (1 + lower) * ratio]
}
