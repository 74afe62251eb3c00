//! Checks that a kernel makes as it runs. A thread remembers the first that fails, goes on harmlessly,
//! and reports it when it ends.

use std::panic::Location;

use overdub_core::{Error, ErrorKind};

use super::arrays::Array;
use super::flow::{Variable, when};
use super::operators::{binary, cast, select};
use super::trace::{self, Buffer, define, fail};
use super::value::{Value, constant};
use crate::ir::{Atomic, Binary, Element, Expression, Kind, Operand, Source};
use crate::kernel;

/// The number of words in a failure report. They are the site's number counted from 1, the low and
/// high halves of the offending value, and the limit that it broke.
pub(crate) const FAULT_WORDS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Complaint {
    Index,
    ZeroDivisor,
    Children,
    Rounds,
}

/// A check in a kernel's source.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Site {
    complaint: Complaint,
    pub(crate) line: &'static Location<'static>,
}

impl Site {
    pub(crate) fn error(self, number: i64, limit: u32) -> Error {
        let (kind, message) = match self.complaint {
            Complaint::Index => {
                (ErrorKind::Index, format!("index {number} is out of range 0..{limit}"))
            }
            Complaint::ZeroDivisor => (
                ErrorKind::Invalid,
                "an integer was divided by zero, or a range stepped by it".into(),
            ),
            Complaint::Children => (
                ErrorKind::Invalid,
                format!("more than {limit} children were launched from one place"),
            ),
            Complaint::Rounds => (
                ErrorKind::Unsupported,
                format!(
                    "a thread looped more than {limit} times, which this driver would cut short; update it"
                ),
            ),
        };
        Error::new(kind, message)
    }
}

/// The variables that a thread uses for its checks. Each is declared only when first needed.
#[derive(Clone, Copy, Default)]
pub(super) struct Ledger {
    report: Option<[Variable; FAULT_WORDS]>,
    rounds: Option<Variable>,
}

fn ledger() -> Ledger {
    trace::with(|trace| trace.frame().ledger)
}

/// A guard that restores the previous checking mode when it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Checks(bool);

impl Checks {
    fn set(is_checked: bool) -> Self {
        trace::with(|trace| {
            Self(std::mem::replace(&mut trace.is_checked, is_checked || trace.is_forced))
        })
    }
}

impl Drop for Checks {
    fn drop(&mut self) {
        trace::with(|trace| trace.is_checked = self.0);
    }
}

/// Turns checks off. `#[kernel]` calls this at the start of an `unsafe` block.
///
/// # Safety
///
/// While the result lives, every index must be in range, and no divisor may be 0.
#[allow(unsafe_code, reason = "it makes `forbid(unsafe_code)` hold for kernels too")]
pub unsafe fn unchecked() -> Checks {
    Checks::set(false)
}

/// Traces `body` with checks on. Built-in kernels use this for indices that come from a tensor's
/// data rather than from validated shapes.
pub(crate) fn always_checked<R>(body: impl FnOnce() -> R) -> R {
    let _checks = Checks::set(true);
    body()
}

fn is_checked() -> bool {
    trace::with(|trace| trace.is_checked)
}

#[track_caller]
pub(super) fn require(holds: Value, complaint: Complaint, number: Value, limit: Value) {
    let site = Site { complaint, line: Location::caller() };
    let position = trace::with(|trace| {
        trace.sites.iter().position(|known| *known == site).unwrap_or_else(|| {
            trace.sites.push(site);
            trace.sites.len() - 1
        })
    });
    let report =
        ledger().report.unwrap_or_else(|| std::array::from_fn(|_| Variable::zeroed(Kind::I32)));
    trace::with(|trace| trace.frame().ledger.report = Some(report));
    remember(report, holds, constant(position + 1), number.settled(), limit);
}

#[kernel(crate = "crate")]
fn remember(
    report: [Variable; FAULT_WORDS],
    holds: Value,
    site: Value,
    number: Value,
    limit: Value,
) {
    if !holds & (report[0].get() == 0) {
        let high = match number.kind() {
            Kind::U32 => constant(0),
            _ => {
                number >> 31 >> select(matches!(number.kind(), Kind::I64), constant(1), constant(0))
            }
        };
        for (variable, word) in report.iter().zip([site, number, high, limit]) {
            variable.set(word as i32);
        }
    }
}

/// Bounds-checks an index. Returns it as an `i32`, and whether it is in `0..size`.
#[track_caller]
pub(super) fn index(index: Value, size: Value) -> (Value, Value) {
    if !index.kind().is_integer() {
        fail(ErrorKind::DType, format_args!("an index must be an integer, not {index:?}"));
        return (constant(0), constant(true));
    }
    let is_sure =
        index.integer().zip(size.integer()).is_some_and(|(index, size)| (0..size).contains(&index));
    if is_sure || !is_checked() && index.known().is_none() {
        return (cast(index, Kind::I32), constant(true));
    }
    let is_inside = is_below(index, size);
    require(is_inside, Complaint::Index, index, size);
    (cast(index, Kind::I32), is_inside)
}

/// Returns an index from a tensor's data as an `i32`. If it isn't in `0..size`, this reports a
/// failed check and returns 0.
#[track_caller]
pub(crate) fn checked_index(value: Value, size: usize) -> Value {
    let (value, is_inside) = always_checked(|| index(value, size.into()));
    select(is_inside, value, constant(0))
}

#[kernel(crate = "crate")]
fn is_below(index: Value, size: Value) -> Value {
    match index.kind() {
        Kind::I64 => (index >= 0) & (index < size),
        _ => (index as u32) < size as u32,
    }
}

/// Returns an integer divisor or range step, checked against 0 where that is needed.
#[track_caller]
pub(super) fn divisor(b: Value) -> Value {
    match b.integer() {
        None if !is_checked() => b,
        Some(known) if known != 0 => b,
        _ => nonzero(b),
    }
}

/// Returns `b`, unless it is 0. In that case it reports a failed check and returns 1.
#[track_caller]
pub(crate) fn nonzero(b: Value) -> Value {
    let is_zero = binary(Binary::Eq, b, constant(0));
    require(
        select(is_zero, constant(false), constant(true)),
        Complaint::ZeroDivisor,
        constant(0),
        constant(0),
    );
    select(is_zero, constant(1), b)
}

/// Adds to the thread's count of loop iterations, if the driver silently ends loops after too many.
pub(super) fn count_rounds(rounds: u32) {
    if rounds > 0 && super::target().max_rounds.is_some() {
        let count = ledger().rounds.unwrap_or_else(|| Variable::zeroed(Kind::U32));
        trace::with(|trace| trace.frame().ledger.rounds = Some(count));
        count.set(binary(Binary::Add, count.get(), constant(rounds)));
    }
}

/// Emits the end of a program, where the first thread to arrive with a failed check writes its
/// report.
pub(super) fn report() {
    if let Some((rounds, most)) = ledger().rounds.zip(super::target().max_rounds) {
        require(
            binary(Binary::Le, rounds.get(), constant(most)),
            Complaint::Rounds,
            constant(0),
            constant(most),
        );
    }
    let Some(report) = ledger().report else { return };
    let (buffer, slot) = trace::with(|trace| {
        let frame = trace.frame();
        frame.stage.fault_slot = Some(frame.stage.parameters.len());
        let slot = Operand { kind: Kind::I32, source: Source::Parameter(frame.parameters(&[0])) };
        trace.buffers.push(Buffer::Faults);
        (trace.buffers.len() - 1, slot)
    });
    let (faults, site) = (Array::buffer(buffer, Element::Whole(Kind::I32)), report[0].get());
    when(binary(Binary::Lt, constant(0), site), || {
        // A record is one word that the first thread claims, followed by the report.
        let start = binary(
            Binary::Mul,
            define(Kind::I32, Expression::Convert(slot)),
            constant(FAULT_WORDS + 1),
        );
        let earlier = faults.atomic(Atomic::Max, start, constant(1));
        when(binary(Binary::Eq, earlier, constant(0)), || {
            for (word, variable) in (1..).zip(report) {
                faults.store(binary(Binary::Add, start, constant(word)), variable.get());
            }
        });
    });
}
