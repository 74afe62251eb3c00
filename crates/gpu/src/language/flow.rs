//! Branches, loops and variables.

use overdub_core::ErrorKind;

use super::arrays::{Array, Local};
use super::checks;
use super::operators::{binary, swapped, unary};
use super::trace::{self, Block, emit, fail};
use super::value::{Value, constant};
use crate::ir::{Binary, Kind, Space, Statement, Unary};

/// What a `let mut` of a number is.
#[derive(Clone, Copy, Debug)]
pub struct Variable(Array);

impl Variable {
    /// One that is 0 when its kernel starts.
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

    /// Its value now.
    #[track_caller]
    pub fn get(&self) -> Value {
        self.0.load(constant(0))
    }

    /// The same.
    #[track_caller]
    pub fn place(&self) -> Value {
        self.get()
    }

    /// Assigns to it.
    #[track_caller]
    pub fn set(&self, value: impl Into<Value>) {
        self.0.store(constant(0), value.into());
    }
}

/// What can be `mut`.
pub trait Declare {
    /// Its form on the device.
    type Declared;

    /// Makes that.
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

/// What the arm of an `if` may give.
#[diagnostic::on_unimplemented(
    message = "a kernel's `if` can't give a `{Self}`",
    note = "it can give numbers, and pairs or triples of them; `match` chooses among anything else on the host"
)]
pub trait Arm {
    /// It with values for its numbers.
    type Settled: Merge;

    /// Converts it.
    fn settle(self) -> Self::Settled;
}

/// Values that the two arms of an `if` give.
pub trait Merge: Copy {
    /// Combines those in the same place.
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

/// An `if`. If the host knows its condition, only one arm is traced.
#[expect(missing_debug_implementations, reason = "only `#[kernel]` names it")]
pub struct Fork {
    condition: Value,
    entered: usize,
    then: Option<Block>,
}

impl Fork {
    /// Before either arm.
    #[track_caller]
    pub fn new(condition: impl Into<Value>) -> Self {
        Self { condition: condition.into().typed(Kind::Bool), entered: 0, then: None }
    }

    /// Goes on to the next arm, and tells whether that is to be traced.
    pub fn enter(&mut self) -> bool {
        self.entered += 1;
        if let Some(known) = self.condition.known() {
            return (known.bits != 0) == (self.entered == 1);
        }
        self.then = (self.entered == 2).then(trace::close);
        trace::open(Block::new());
        true
    }

    /// The value of the whole.
    #[track_caller]
    pub fn join<M: Merge>(self, then: Option<M>, otherwise: Option<M>) -> M {
        let (block, a, b) = match (self.then, then, otherwise) {
            (Some(block), Some(a), Some(b)) => (block, a, b),
            (_, a, b) => return a.or(b).expect("one arm is always traced"),
        };
        // Each arm ends by assigning to variables, which are read once the whole has been emitted.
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

/// A loop on the device. It has one item, so that the body is traced once, between its two calls.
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

/// `loop`.
pub fn forever() -> impl Iterator<Item = ()> {
    looping(|| ())
}

/// `(start..end).step_by(step)`.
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

/// The same under `#[unroll]`.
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

/// `break`.
pub fn leave() {
    emit(Statement::Break);
}

/// `continue`.
pub fn skip() {
    emit(Statement::Continue);
}
