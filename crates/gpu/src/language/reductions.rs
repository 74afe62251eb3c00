//! Combining a value from each of several threads of a group.

use overdub_core::ErrorKind;

use super::arrays::Array;
use super::flow::{Variable, range};
use super::operators::binary;
use super::threads::{barrier, expect_groups, group_size, target, thread_in_group};
use super::trace::{self, define, fail};
use super::value::{Value, constant};
use crate::ir::{Binary, Expression, Kind, Space};

/// Combines `values` over each run of `threads` neighbouring threads, and gives the result to all of
/// them. `threads` is a power of two that divides the group's size, and `combine` must give the same
/// for its arguments in either order.
///
/// Threads of one subgroup exchange their values by shuffles, and the rest through shared memory.
/// Every thread of the group must reach the same call, as for a [`barrier`].
#[track_caller]
pub fn reduce_across<const N: usize>(
    threads: usize,
    values: [Value; N],
    combine: impl Fn([Value; N], [Value; N]) -> [Value; N],
) -> [Value; N] {
    // This gives a mistaken type the caller's line. A compiler drops the unused result.
    let values = values.map(Value::settled);
    for (combined, value) in combine(values, values).into_iter().zip(values) {
        combined.typed(value.kind());
    }
    let array = |values: &[Value]| std::array::from_fn(|i| values[i]);
    array(&reduce_spaced(threads, 1, &values, |a, b| combine(array(a), array(b)).to_vec()))
}

/// Like [`reduce_across`], for threads whose indices are `spacing` apart, which is a power of two.
#[track_caller]
pub(crate) fn reduce_spaced(
    threads: usize,
    spacing: usize,
    values: &[Value],
    combine: impl Fn(&[Value], &[Value]) -> Vec<Value>,
) -> Vec<Value> {
    expect_groups("a reduction across threads");
    let (size, span) = (group_size().count("a group's size"), threads * spacing);
    if !threads.is_power_of_two() || !size.is_multiple_of(span) {
        let rule = "a power of two that divides the group's";
        fail(
            ErrorKind::Invalid,
            format_args!("a reduction's {threads} threads must be {rule} {size}"),
        );
        return values.to_vec();
    }
    let (values, subgroup) =
        (Vec::from_iter(values.iter().map(|x| x.settled())), target().subgroup_size);
    let fit_words = values.iter().all(|x| matches!(x.kind(), Kind::I32 | Kind::U32 | Kind::F32));
    let shuffled = if fit_words && size.is_multiple_of(subgroup) { subgroup } else { 1 };

    // This is a butterfly: at each level, a thread meets the one whose index differs in one bit.
    let [first, middle, end] = [spacing, shuffled.clamp(spacing, span), span].map(usize::ilog2);
    let state = Vec::from_iter(values.into_iter().map(Variable::new));
    let read = || Vec::from_iter(state.iter().map(Variable::get));
    let levels = |start: u32, end: u32, exchange: &dyn Fn(&[Value], Value) -> Vec<Value>| {
        if start == end {
            return;
        }
        for level in range(constant(start), constant(end), constant(1)) {
            let mine = read();
            let theirs = exchange(&mine, binary(Binary::Shl, constant(1), level));
            state.iter().zip(combine(&mine, &theirs)).for_each(|(variable, new)| variable.set(new));
        }
    };
    levels(first, middle, &|mine, bit| {
        mine.iter()
            .map(|x| define(x.kind(), Expression::Shuffle(x.operand(), bit.operand())))
            .collect()
    });
    levels(middle, end, &|mine, bit| through_shared_memory(mine, bit, size));
    read()
}

/// Returns the `values` of the thread whose index is this thread's XOR `bit`.
fn through_shared_memory(values: &[Value], bit: Value, size: usize) -> Vec<Value> {
    let boards = Vec::from_iter(values.iter().enumerate().map(|(position, value)| {
        let earlier = values[..position].iter().filter(|x| x.kind() == value.kind()).count();
        board(value.kind(), earlier, size)
    }));
    boards.iter().zip(values).for_each(|(board, &value)| board.store(thread_in_group(), value));
    barrier();
    let partner = binary(Binary::Xor, thread_in_group(), bit);
    let theirs = boards.iter().map(|board| board.load(partner)).collect();
    barrier();
    theirs
}

/// Returns the program's `number`th board of this kind, which has an element for each thread.
fn board(kind: Kind, number: usize, size: usize) -> Array {
    let known = trace::with(|trace| {
        trace.frame().boards.iter().filter(|board| board.kind == kind).nth(number).copied()
    });
    known.unwrap_or_else(|| {
        let board = Array::new(Space::Shared(size as u32), kind);
        trace::with(|trace| trace.frame().boards.push(board));
        board
    })
}
