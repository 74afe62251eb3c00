//! A thread's indices in the grid, and the ways in which threads cooperate.

use overdub_core::ErrorKind;

use super::flow::when;
use super::operators::binary;
use super::trace::{self, define, emit, fail};
use super::value::{Value, constant};
use crate::ir::{Binary, Expression, Kind, Place, Statement};
use crate::{Grid, Target};

/// Returns the target that the kernel is being built for. An `if` or a `match` on it leaves only
/// one arm in the code.
pub fn target() -> Target {
    trace::with(|trace| trace.target)
}

/// Returns this thread's index among all the threads of its launch.
pub fn thread() -> Value {
    trace::with(|trace| trace.frame().thread).unwrap_or(constant(0))
}

/// The number of this thread's group.
pub fn group() -> Value {
    define(Kind::I32, Expression::Place(Place::Group))
}

/// This thread's number in its group.
pub fn thread_in_group() -> Value {
    define(Kind::I32, Expression::Place(Place::ThreadInGroup))
}

/// Returns the number of threads in a group, as a constant that the host knows.
pub fn group_size() -> Value {
    constant(trace::with(|trace| trace.frame().stage.program.group_size))
}

/// Waits for the whole group, and makes its writes to shared memory visible. Every thread of the group
/// must reach the same call: on the CPU that is checked, and on a GPU it may hang.
#[track_caller]
pub fn barrier() {
    expect_groups("a barrier");
    emit(Statement::Barrier);
}

/// Returns this thread's index in its subgroup (warp): the threads that a GPU runs in lockstep. On
/// a device without subgroups, each thread is a subgroup of its own.
pub fn thread_in_subgroup() -> Value {
    match target().has_subgroups {
        true => define(Kind::I32, Expression::Place(Place::ThreadInSubgroup)),
        false => constant(0),
    }
}

/// Sums an `i32`, a `u32` or an `f32` over the threads of the subgroup that reach this call.
#[track_caller]
pub fn subgroup_sum(value: impl Into<Value>) -> Value {
    let value = value.into().settled();
    if !matches!(value.kind(), Kind::I32 | Kind::U32 | Kind::F32) {
        fail(ErrorKind::DType, format_args!("a subgroup can't sum {value:?}"));
    }
    match target().has_subgroups {
        true => define(value.kind(), Expression::SubgroupSum(value.operand())),
        false => value,
    }
}

#[track_caller]
pub(super) fn expect_groups(what: &str) {
    if !trace::with(|trace| trace.frame().has_groups) {
        fail(ErrorKind::Invalid, format_args!("{what} needs a launch over `Grid::groups`"));
    }
}

/// Traces `body` for the threads that the grid asks for, which may not fill its last group.
pub(super) fn within(grid: Grid, body: impl FnOnce()) {
    let thread_index =
        binary(Binary::Add, binary(Binary::Mul, group(), group_size()), thread_in_group());
    trace::with(|trace| trace.frame().thread = Some(thread_index));
    match grid.has_groups() {
        true => body(),
        false => when(binary(Binary::Lt, thread_index, grid.thread_count()), body),
    }
}
