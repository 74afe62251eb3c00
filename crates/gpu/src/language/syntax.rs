//! What `#[kernel]` turns Rust's syntax into. Nothing here is stable.

pub use super::arrays::{Load, Local, Position, Store, position, repeated};
pub use super::checks::{Checks, unchecked};
pub use super::flow::{Arm, Declare, Fork, Merge, Variable, forever, leave, range, skip, unrolled};
pub use super::operators::{as_index, binary, cast, swapped, typed, unary};
use super::value::Value;
pub use super::value::constant;
pub use crate::ir::{Binary, Kind, Unary};

/// Converts a number to a `Value`.
pub fn value(number: impl Into<Value>) -> Value {
    number.into()
}
