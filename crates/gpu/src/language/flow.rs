//! Branches, loops and variables.

use overdub_core::ErrorKind;

use super::arrays::{Array, Local};
use super::checks;
use super::operators::{binary, swapped, unary};
use super::trace::{self, Block, emit, fail};
use super::value::{Value, constant};
use crate::ir::{Binary, Kind, Space, Statement, Unary};

/// A mutable scalar on the device, as declared by `let mut`.
#[derive(Clone, Copy, Debug)]
pub struct Variable(Array);

impl Variable {
    /// Declares a variable that is 0 when its kernel starts.
    pub(super) fn zeroed(kind: Kind) -> Self {
        Self(Array::new(Space::Local(1), kind))
    }

    #[track_caller]
    pub(crate) fn new(first: impl Into<Value>) -> Self {
        let first = first.into().settled();
        let variable = Self::zeroed(first.kind());
        variable.set(first);
        variable
    }

    /// Reads the variable's current value.
    #[track_caller]
    pub fn get(&self) -> Value {
        self.0.load(constant(0))
    }

    /// Reads the variable's current value, as `get` does.
    #[track_caller]
    pub fn place(&self) -> Value {
        self.get()
    }

    /// Assigns to the variable.
    #[track_caller]
    pub fn set(&self, value: impl Into<Value>) {
        self.0.store(constant(0), value.into());
    }
}

/// A type that a kernel can declare with `let mut`.
pub trait Declare {
    /// The type of the declared variable on the device.
    type Declared;

    /// Declares the variable, with `self` as its initial value.
    #[track_caller]
    fn declare(self) -> Self::Declared;
}

impl<T: Into<Value>> Declare for T {
    type Declared = Variable;

    fn declare(self) -> Variable {
        Variable::new(self)
    }
}

impl Declare for Array {
    type Declared = Self;

    fn declare(self) -> Self {
        self
    }
}

impl Declare for Local {
    type Declared = Self;

    fn declare(self) -> Self {
        self
    }
}

/// A type that an arm of an `if` may evaluate to.
#[diagnostic::on_unimplemented(
    message = "a kernel's `if` can't give a `{Self}`",
    note = "it can give numbers, and pairs or triples of them; `match` chooses among anything else on the host"
)]
pub trait Arm {
    /// The same structure, with each number converted to a `Value`.
    type Settled: Merge;

    /// Converts each number to a `Value`.
    fn settle(self) -> Self::Settled;
}

/// Values that the two arms of an `if` give.
pub trait Merge: Copy {
    /// Combines corresponding values of `self` and `other` with `each`.
    fn merge(self, other: Self, each: &mut dyn FnMut(Value, Value) -> Value) -> Self;
}

impl<T: Into<Value>> Arm for T {
    type Settled = Value;

    fn settle(self) -> Value {
        self.into()
    }
}

impl Merge for Value {
    fn merge(self, other: Self, each: &mut dyn FnMut(Self, Self) -> Self) -> Self {
        each(self, other)
    }
}

macro_rules! tuples {
    ($(($($index:tt $type:ident),*))*) => {$(
        #[allow(clippy::unused_unit, unused_variables, reason = "one has no fields")]
        const _: () = {
            impl<$($type: Arm),*> Arm for ($($type,)*) {
                type Settled = ($($type::Settled,)*);

                fn settle(self) -> Self::Settled {
                    ($(self.$index.settle(),)*)
                }
            }

            impl<$($type: Merge),*> Merge for ($($type,)*) {
                fn merge(self, other: Self, each: &mut dyn FnMut(Value, Value) -> Value) -> Self {
                    ($(self.$index.merge(other.$index, each),)*)
                }
            }
        };
    )*};
}
tuples!(() (0 A, 1 B) (0 A, 1 B, 2 C));

/// Traces an `if`. If the host knows its condition, only one arm is traced.
#[expect(missing_debug_implementations, reason = "only `#[kernel]` names it")]
pub struct Fork {
    condition: Value,
    entered: usize,
    then: Option<Block>,
}

impl Fork {
    /// Starts an `if`, before either arm is traced.
    #[track_caller]
    pub fn new(condition: impl Into<Value>) -> Self {
        Self { condition: condition.into().typed(Kind::Bool), entered: 0, then: None }
    }

    /// Moves on to the next arm, and returns whether that arm should be traced.
    pub fn enter(&mut self) -> bool {
        self.entered += 1;
        if let Some(known) = self.condition.known() {
            return (known.bits != 0) == (self.entered == 1);
        }
        self.then = (self.entered == 2).then(trace::close);
        trace::open(Block::new());
        true
    }

    /// Ends the `if`, and returns its value.
    #[track_caller]
    pub fn join<M: Merge>(self, then: Option<M>, otherwise: Option<M>) -> M {
        let (block, a, b) = match (self.then, then, otherwise) {
            (Some(block), Some(a), Some(b)) => (block, a, b),
            (_, a, b) => return a.or(b).expect("one arm is always traced"),
        };
        // Each arm ends by assigning to variables, which are read after the `if` has been emitted.
        let (mut results, mut blocks) = (Vec::new(), Vec::new());
        let shape = a.merge(b, &mut |a, b| {
            results.push([a, b]);
            a
        });
        let mut variables = Vec::new();
        for &[a, b] in &results {
            variables.push(Variable::zeroed(a.unified(b)[0].settled().kind()));
        }
        for (arm, block) in [block, trace::close()].into_iter().enumerate() {
            trace::open(block);
            for (variable, values) in variables.iter().zip(&results) {
                variable.set(values[arm]);
            }
            blocks.push(trace::close().statements);
        }
        let otherwise = blocks.pop().unwrap_or_default();
        emit(Statement::If(self.condition.operand(), blocks.pop().unwrap_or_default(), otherwise));
        let mut variables = variables.iter();
        shape.merge(shape, &mut |unchanged, _| variables.next().map_or(unchanged, Variable::get))
    }
}

/// Runs `body` where a condition holds.
#[track_caller]
pub(super) fn when(condition: Value, body: impl FnOnce()) {
    let mut fork = Fork::new(condition);
    let (then, otherwise) = (fork.enter().then(body), fork.enter().then_some(()));
    fork.join(then, otherwise);
}

/// Traces a loop on the device. The iterator yields one item, so the body is traced once: the first
/// call of `next` opens the loop, and the second closes it.
fn looping<T>(start_round: impl FnOnce() -> T) -> impl Iterator<Item = T> {
    let mut start_round = Some(start_round);
    std::iter::from_fn(move || {
        let Some(start_round) = start_round.take() else {
            emit(Statement::Loop(trace::close().statements));
            return None;
        };
        trace::open(Block::new());
        checks::count_rounds(1);
        Some(start_round())
    })
}

/// Implements `loop` in a kernel.
pub fn forever() -> impl Iterator<Item = ()> {
    looping(|| ())
}

/// Implements a loop over `(start..end).step_by(step)` in a kernel.
#[track_caller]
pub fn range(
    start: impl Into<Value>,
    end: impl Into<Value>,
    step: impl Into<Value>,
) -> impl Iterator<Item = Value> {
    let [start, end] = start.into().unified(end.into());
    let (kind, step) = (start.settled().kind(), step.into());
    if !kind.is_integer() || step.integer().is_some_and(|step| step < 1) {
        fail(ErrorKind::Invalid, format_args!("a range of {start:?} can't step by {step:?}"));
    }
    let (next, end, step) =
        (Variable::new(start), end.typed(kind), checks::divisor(step.typed(kind)));
    looping(move || {
        let current = next.get();
        when(unary(Unary::Not, swapped(Binary::Lt, end, current)), leave);
        next.set(binary(Binary::Add, current, step));
        current
    })
}

/// Like `range`, but for `#[unroll]`: the body is traced once for each value.
#[track_caller]
pub fn unrolled(
    start: impl Into<Value>,
    end: impl Into<Value>,
    step: impl Into<Value>,
) -> impl Iterator<Item = Value> {
    let what = "each part of a range that is unrolled";
    (start.into().count(what)..end.into().count(what))
        .step_by(step.into().count(what).max(1))
        .map(constant)
}

/// Traces `body` for each index below `count`. A short loop is unrolled, so that its loads overlap.
pub(crate) fn repeat(count: usize, body: impl Fn(Value)) {
    const MAX_UNROLLED: usize = 9;
    match count {
        ..=MAX_UNROLLED => drop(trace::lanewise(count, |index| body(constant(index)))),
        _ => range(constant(0), constant(count), constant(1)).for_each(body),
    }
}

/// Implements `break` in a kernel.
pub fn leave() {
    emit(Statement::Break);
}

/// Implements `continue` in a kernel.
pub fn skip() {
    emit(Statement::Continue);
}
