//! Indexing, and the memory that a kernel declares.

use overdub_core::{DType, ErrorKind};
use smallvec::{SmallVec, smallvec};

use super::flow::{range, when};
use super::operators::binary;
use super::threads::{barrier, expect_groups, group_size, target, thread_in_group};
use super::trace::{self, define, emit, fail};
use super::value::{Value, constant};
use super::{checks, elements, kind_of, select};
use crate::ir::{Atomic, Binary, Element, Expression, Kind, Space, Statement};

/// The most elements in a thread-local array, which must fit in the thread's registers or stack.
const MAX_LOCAL: usize = 4096;

/// The position of an element: either one flat index, or one index for each axis.
#[derive(Debug)]
pub struct Position(pub(super) SmallVec<[Value; 5]>);

/// Converts the expression inside square brackets to a position.
pub fn position(index: impl Into<Position>) -> Position {
    index.into()
}

impl<T: Into<Value>> From<T> for Position {
    fn from(index: T) -> Self {
        Self(smallvec![index.into()])
    }
}

impl<const N: usize> From<[Value; N]> for Position {
    fn from(axes: [Value; N]) -> Self {
        axes[..].into()
    }
}

impl From<&[Value]> for Position {
    fn from(axes: &[Value]) -> Self {
        Self(axes.into())
    }
}

impl From<&Vec<Value>> for Position {
    fn from(axes: &Vec<Value>) -> Self {
        axes[..].into()
    }
}

/// Implements `array[position]` in a kernel.
pub trait Load {
    /// The type of an element.
    type Item;

    /// Reads the element at `position`.
    #[track_caller]
    fn load_at(&self, position: &Position) -> Self::Item;
}

/// Implements `array[position] = value` in a kernel.
pub trait Store {
    /// Writes the element at `position`.
    #[track_caller]
    fn store_at(&mut self, position: &Position, value: impl Into<Value>);
}

/// Indexes a slice on the host while tracing. As in any Rust, an index past the end panics.
impl<T: Clone> Load for [T] {
    type Item = T;

    fn load_at(&self, position: &Position) -> T {
        self[position.single().count("an index into a list of the host's")].clone()
    }
}

impl Position {
    #[track_caller]
    pub(super) fn single(&self) -> Value {
        if self.0.len() != 1 {
            fail(ErrorKind::Invalid, format_args!("expected one index, not {}", self.0.len()));
        }
        self.0.first().copied().unwrap_or(constant(0))
    }
}

/// The location of an element, with the result of its bounds check.
#[derive(Clone, Copy, Debug)]
pub struct Spot {
    pub(super) array: Array,
    /// The element's index in the array, or 0 if the position was out of range.
    pub(super) index: Value,
    pub(super) is_inside: Value,
}

impl Spot {
    #[track_caller]
    pub(super) fn load(self) -> Value {
        elements::decode(self.array.load(self.index), self.array.narrow)
    }

    #[track_caller]
    pub(super) fn store(self, value: Value) {
        let value = elements::encode(value, self.array.narrow).typed(self.array.kind);
        when(self.is_inside, || self.array.store(self.index, value));
    }
}

/// Whether an access reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// What holds elements for a kernel: one of its tensors, or an [`Array`].
pub trait Memory {
    /// Locates one element.
    #[doc(hidden)]
    #[track_caller]
    fn element(&self, position: &Position, access: Access) -> Spot;

    /// Locates the first element of a vector, whose position's last index counts vectors. Returns
    /// `None` unless every such vector is contiguous and aligned.
    #[doc(hidden)]
    #[track_caller]
    fn vector(&self, position: &Position, lanes: usize, access: Access) -> Option<Spot>;
}

/// An array that a group shares, or that is private to a thread. It is indexed with square
/// brackets, and a copy of the handle refers to the same memory.
#[derive(Clone, Copy, Debug)]
pub struct Array {
    number: u32,
    /// Identifies the program that declares the array.
    frame: u64,
    /// The kind that an element is loaded as, before it is decoded.
    pub(super) kind: Kind,
    /// The type of the elements, if they have under 32 bits.
    pub(super) narrow: Option<DType>,
    len: usize,
    is_local: bool,
}

impl Array {
    pub(super) fn new(space: Space, kind: Kind) -> Self {
        trace::expect_kind(kind);
        Self::in_frame(space, Element::Whole(kind), &[])
    }

    /// Returns the array for one of the trace's buffers. Its length isn't recorded, so the caller
    /// must check indices.
    pub(super) fn buffer(buffer: usize, element: Element) -> Self {
        Self::in_frame(Space::Buffer(1), element, &[buffer])
    }

    /// Declares an array whose elements are stored as a tensor of `dtype` stores them.
    pub(super) fn of_dtype(space: Space, dtype: DType, buffers: &[usize]) -> Self {
        let narrow = (dtype.size() < 4).then_some(dtype);
        let element = match narrow {
            Some(dtype) => Element::Narrow(8 * dtype.size() as u32),
            None => Element::Whole(kind_of(dtype)),
        };
        trace::expect_kind(element.kind());
        Self { narrow, ..Self::in_frame(space, element, buffers) }
    }

    fn in_frame(space: Space, element: Element, buffers: &[usize]) -> Self {
        let (Space::Local(len) | Space::Shared(len) | Space::Buffer(len) | Space::Table(len)) =
            space;
        let (kind, len, is_local) =
            (element.kind(), len as usize, matches!(space, Space::Local(_)));
        trace::with(|trace| {
            let frame = trace.frame();
            let number = frame.array(space, element, buffers);
            Self { number, frame: frame.number(), kind, narrow: None, len, is_local }
        })
    }

    pub(super) fn element_bytes(self) -> usize {
        self.narrow.map_or(self.kind.bits() as usize / 8, DType::size)
    }

    /// Records how the array is used, and returns its number in the program.
    #[track_caller]
    pub(super) fn used(self, is_written: bool, is_atomic: bool) -> u32 {
        let is_here = trace::with(|trace| {
            let frame = Some(trace.frame()).filter(|frame| frame.number() == self.frame)?;
            let array = &mut frame.stage.program.arrays[self.number as usize];
            array.is_written |= is_written;
            array.is_atomic |= is_atomic;
            Some(!is_atomic || !matches!(array.space, Space::Local(_)))
        });
        match is_here {
            None => fail(
                ErrorKind::Invalid,
                "a child can't use its parent's variables; copy one with `let` first",
            ),
            Some(false) => fail(ErrorKind::Invalid, "a thread's own array has no atomics"),
            Some(true) => {}
        }
        self.number
    }

    #[track_caller]
    pub(super) fn load(self, index: Value) -> Value {
        define(self.kind, Expression::Load(self.used(false, false), index.operand()))
    }

    #[track_caller]
    pub(super) fn store(self, index: Value, value: Value) {
        emit(Statement::Store(
            self.used(true, false),
            index.operand(),
            value.typed(self.kind).operand(),
        ));
    }

    #[track_caller]
    pub(super) fn atomic(self, op: Atomic, index: Value, value: Value) -> Value {
        let (index, value) = (index.operand(), value.typed(self.kind).operand());
        define(self.kind, Expression::Atomic(op, self.used(true, true), index, value))
    }

    #[doc(hidden)]
    pub fn get(&self) -> Self {
        *self
    }

    #[doc(hidden)]
    pub fn place(&self) -> Self {
        *self
    }

    #[doc(hidden)]
    pub fn lend(&self) -> Self {
        *self
    }
}

impl Memory for Array {
    fn element(&self, position: &Position, _: Access) -> Spot {
        // Only a constant index lets a compiler keep an array in registers.
        let (index, is_inside) = checks::index(constant(position.single()), constant(self.len));
        Spot { array: *self, index: select(is_inside, index, constant(0)), is_inside }
    }

    fn vector(&self, position: &Position, lanes: usize, _: Access) -> Option<Spot> {
        (!self.is_local && self.len >= lanes).then_some(())?;
        let (index, is_inside) = checks::index(position.single(), constant(self.len / lanes));
        let index = select(is_inside, binary(Binary::Mul, index, constant(lanes)), constant(0));
        Some(Spot { array: *self, index, is_inside })
    }
}

impl Load for Array {
    type Item = Value;

    fn load_at(&self, position: &Position) -> Value {
        self.element(position, Access::Read).load()
    }
}

impl Store for Array {
    fn store_at(&mut self, position: &Position, value: impl Into<Value>) {
        self.element(position, Access::Write).store(value.into());
    }
}

/// The result of `let mut values = [first; len]`. It has no `get`, since a copy would alias the
/// original.
#[derive(Debug)]
pub struct Local(Array);

impl Local {
    /// Returns the array, for indexing.
    pub fn place(&self) -> Array {
        self.0
    }

    /// Returns the array, for a `&mut` borrow.
    pub fn lend(&self) -> Array {
        self.0
    }
}

/// Implements `[first; len]` in a kernel.
#[track_caller]
pub fn repeated(first: impl Into<Value>, len: impl Into<Value>) -> Local {
    let (first, len) = (first.into().settled(), checked_len(len.into(), MAX_LOCAL));
    let array = Array::new(Space::Local(len), first.kind());
    (0..len).for_each(|index| array.store(constant(index), first));
    Local(array)
}

#[track_caller]
fn checked_len(len: Value, most: usize) -> u32 {
    let len = len.count("an array's length");
    if !(1..=most).contains(&len) {
        fail(
            ErrorKind::Invalid,
            format_args!("this array may have 1 to {most} elements, not {len}"),
        );
    }
    len.clamp(1, most) as u32
}

/// An array that a group's threads share, which holds zeros when the kernel starts. One thread sees what
/// another wrote only after a [`barrier`]. Its elements have the type that `dtype` is computed in.
#[track_caller]
pub fn shared(len: impl Into<Value>, dtype: DType) -> Array {
    zeroed(unfilled(len, dtype))
}

/// Like [`shared`], but its elements take only the bytes of `dtype`. So an `f32` is rounded when it
/// is stored in an array of `f16` or `bf16`.
#[track_caller]
pub fn shared_packed(len: impl Into<Value>, dtype: DType) -> Array {
    zeroed(unfilled_packed(len, dtype))
}

fn zeroed(array: Array) -> Array {
    trace::with(|trace| trace.frame().zeroed.push(array));
    array
}

#[track_caller]
fn shared_space(len: Value, element_bytes: usize) -> Space {
    expect_groups("shared memory");
    Space::Shared(checked_len(len, target().max_shared_bytes / element_bytes))
}

/// Like [`shared`], but uninitialised, for a kernel that writes each element before it reads it.
#[track_caller]
pub(crate) fn unfilled(len: impl Into<Value>, dtype: DType) -> Array {
    Array::new(shared_space(len.into(), kind_of(dtype).bits() as usize / 8), kind_of(dtype))
}

/// Like [`shared_packed`], but uninitialised.
#[track_caller]
pub(crate) fn unfilled_packed(len: impl Into<Value>, dtype: DType) -> Array {
    Array::of_dtype(shared_space(len.into(), dtype.size()), dtype, &[])
}

pub(super) fn zero(arrays: Vec<Array>) {
    for array in &arrays {
        for index in range(thread_in_group(), constant(array.len), group_size()) {
            array.store(index, Value::zero(array.kind));
        }
    }
    if !arrays.is_empty() {
        barrier();
    }
}

#[track_caller]
fn atomic(op: Atomic, spot: Spot, value: Value) -> Value {
    let kind = spot.array.kind;
    if kind != Kind::I32 && (kind, op) != (Kind::F32, Atomic::Add) {
        fail(ErrorKind::DType, "atomics are for i32, and `atomic_add` for f32 too");
        return Value::zero(kind);
    }
    // A float addition is a compare-and-swap loop, which may retry once for each thread of a
    // subgroup.
    checks::count_rounds(if kind == Kind::F32 { 8 } else { 0 });
    let (old, value) = (super::Variable::new(Value::zero(kind)), value.typed(kind));
    when(spot.is_inside, || old.set(spot.array.atomic(op, spot.index, value)));
    old.get()
}

macro_rules! atomics {
    ($($(#[$doc:meta])* $name:ident = $op:ident;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(memory: &mut impl Memory, index: impl Into<Position>, value: impl Into<Value>) -> Value {
            atomic(Atomic::$op, memory.element(&index.into(), Access::Write), value.into())
        }
    )*};
}

atomics! {
    /// Atomically adds to an `i32` or an `f32`, and returns its old value. Threads arrive in any
    /// order, so a sum of floats may round differently each time.
    atomic_add = Add;
    /// Atomically sets an `i32` to the minimum of itself and `value`, and returns its old value.
    atomic_min = Min;
    /// Atomically sets an `i32` to the maximum of itself and `value`, and returns its old value.
    atomic_max = Max;
}
