//! Vectors: neighbouring elements that a thread reads or writes at once.

use overdub_core::{DType, ErrorKind};

use super::arrays::{Access, Array, Load, Memory, Position, Spot};
use super::elements::{decode, encode, pack, unpack};
use super::flow::when;
use super::kind_of;
use super::operators::{binary, bitcast, is_wgsl, select};
use super::threads::target;
use super::trace::{define_several, emit, fail, lanewise};
use super::value::{Value, constant};
use crate::ir::{Binary, Kind, Statement};
use crate::kernel;

/// The most bytes that one instruction reads or writes.
pub(crate) const VECTOR_BYTES: usize = 16;
const MAX_LANES: usize = 16;

/// One thread's copy of some neighbouring elements, which are called its lanes. `vector[i]` reads
/// the lane at an index that the host knows.
#[derive(Clone, Debug)]
pub struct Vector {
    lanes: Vec<Value>,
    /// The words that 16-bit lanes were loaded as. Storing these again needs no conversion.
    packed: Option<(DType, Vec<Value>)>,
}

impl Vector {
    /// Returns the lanes' values.
    pub fn lanes(&self) -> &[Value] {
        &self.lanes
    }

    /// Applies `function` to each lane.
    pub fn map(&self, function: impl Fn(Value) -> Value) -> Self {
        Self::from_iter(lanewise(self.lanes.len(), |lane| function(self.lanes[lane])))
    }

    /// Applies `function` to each pair of lanes of two vectors of the same length.
    #[track_caller]
    pub fn zip_with(&self, other: &Self, function: impl Fn(Value, Value) -> Value) -> Self {
        let (len, other_len) = (self.lanes.len(), other.lanes.len());
        if len != other_len {
            fail(
                ErrorKind::Invalid,
                format_args!("vectors of {len} and {other_len} lanes don't pair up"),
            );
            return self.clone();
        }
        Self::from_iter(lanewise(len, |lane| function(self.lanes[lane], other.lanes[lane])))
    }

    /// Returns the sum of the lanes.
    #[track_caller]
    pub fn sum(&self) -> Value {
        let add = |sum, lane| binary(Binary::Add, sum, lane);
        self.lanes.iter().copied().reduce(add).unwrap_or(constant(0))
    }

    /// Returns the vector where the condition holds, and zeros elsewhere.
    pub(crate) fn or_zeros(&self, condition: Value) -> Self {
        let kept =
            |values: &[Value]| values.iter().map(|x| select(condition, x, x.like(0))).collect();
        let packed = self.packed.as_ref().map(|(dtype, words)| (*dtype, kept(words)));
        Self { lanes: kept(&self.lanes), packed }
    }
}

impl FromIterator<Value> for Vector {
    fn from_iter<I: IntoIterator<Item = Value>>(lanes: I) -> Self {
        Self { lanes: lanes.into_iter().collect(), packed: None }
    }
}

impl Load for Vector {
    type Item = Value;

    #[track_caller]
    fn load_at(&self, position: &Position) -> Value {
        let (lane, len) = (position.single().integer(), self.lanes.len());
        if let Some(&value) = lane.and_then(|lane| self.lanes.get(usize::try_from(lane).ok()?)) {
            return value;
        }
        match lane {
            Some(lane) => {
                fail(ErrorKind::Index, format_args!("a vector of {len} has no lane {lane}"))
            }
            None => fail(
                ErrorKind::Invalid,
                "the host must know a lane's index, so mark its loop `#[unroll]`",
            ),
        }
        self.lanes.first().copied().unwrap_or(constant(0))
    }
}

/// Reads `lanes` neighbouring elements, where `lanes` is 1, 2, 4, 8 or 16. The position's last index
/// counts vectors, so `load_vector(x, [i, j], 4)` reads `x[[i, 4 * j]]` and the next three.
///
/// If the elements are contiguous and aligned, each 16 bytes take one instruction. Otherwise they
/// are read one by one.
#[track_caller]
pub fn load_vector(memory: &impl Memory, position: impl Into<Position>, lanes: usize) -> Vector {
    let position = position.into();
    let Some(Spot { array, index, .. }) = in_words(memory, &position, lanes, Access::Read) else {
        let lanes = spots(memory, &position, lanes, Access::Read);
        return lanes.into_iter().map(Spot::load).collect();
    };
    let (number, mut words) = (array.used(false, false), Vec::new());
    for (index, count) in instructions(array, index, lanes) {
        let (index, count) = (index.operand(), count as u32);
        let load = |first| Statement::LoadWords { first, count, array: number, index };
        words.extend(define_several(Kind::U32, count, load));
    }
    let lanes = from_words(&words, array);
    Vector { lanes, packed: array.narrow.filter(|dtype| dtype.is_half()).zip(Some(words)) }
}

/// Writes a vector's lanes to the elements that [`load_vector`] would read.
#[track_caller]
pub fn store_vector(memory: &mut impl Memory, position: impl Into<Position>, vector: &Vector) {
    let (position, lanes) = (position.into(), vector.lanes.len());
    let Some(Spot { array, index, is_inside }) = in_words(memory, &position, lanes, Access::Write)
    else {
        for (spot, &value) in
            spots(memory, &position, lanes, Access::Write).iter().zip(&vector.lanes)
        {
            spot.store(value);
        }
        return;
    };
    // This gives a mistaken type the caller's line.
    for lane in &vector.lanes {
        lane.typed(array.narrow.map_or(array.kind, kind_of));
    }
    let words = match &vector.packed {
        Some((dtype, words)) if array.narrow == Some(*dtype) => words.clone(),
        _ => to_words(&vector.lanes, array),
    };
    let (number, mut words) = (array.used(true, false), words.into_iter());
    when(is_inside, || {
        for (index, count) in instructions(array, index, lanes) {
            let words = words.by_ref().take(count).map(Value::operand).collect();
            emit(Statement::StoreWords { array: number, index: index.operand(), words });
        }
    });
}

/// Locates a vector, if it can be accessed as whole words.
#[track_caller]
fn in_words(
    memory: &impl Memory,
    position: &Position,
    lanes: usize,
    access: Access,
) -> Option<Spot> {
    if !lanes.is_power_of_two() || lanes > MAX_LANES {
        fail(ErrorKind::Invalid, format_args!("a vector has 1, 2, 4, 8 or 16 lanes, not {lanes}"));
        return None;
    }
    (lanes > 1 && target().has_vector_access).then_some(())?;
    memory.vector(position, lanes, access).filter(|Spot { array, .. }| {
        // WGSL can't split a 64-bit element into words, and a shared bool has no fixed size.
        let has_words = array.kind != Kind::Bool && (array.kind.bits() == 32 || !is_wgsl());
        has_words && array.element_bytes() * lanes >= 4
    })
}

/// Locates each element of a vector.
#[track_caller]
fn spots(memory: &impl Memory, position: &Position, lanes: usize, access: Access) -> Vec<Spot> {
    let mut all = Vec::new();
    for lane in 0..lanes.min(MAX_LANES) {
        let mut indices = position.0.clone();
        if let Some(last) = indices.last_mut() {
            *last =
                binary(Binary::Add, binary(Binary::Mul, *last, constant(lanes)), constant(lane));
        }
        all.push(memory.element(&Position(indices), access));
    }
    all
}

/// Returns the first element and the number of words of each instruction that accesses a vector.
fn instructions(array: Array, first: Value, lanes: usize) -> impl Iterator<Item = (Value, usize)> {
    let each = lanes.min(VECTOR_BYTES / array.element_bytes());
    let words = each * array.element_bytes() / 4;
    (0..lanes).step_by(each).map(move |lane| (binary(Binary::Add, first, constant(lane)), words))
}

#[kernel(crate = "crate")]
fn from_words(words: &[Value], array: Array) -> Vec<Value> {
    let bytes = |word: &Value| [0, 8, 16, 24].map(|shift| word >> constant(shift) & 0xff);
    let joined = |pair: &[Value]| (pair[1] as i64) << 32 | pair[0] as i64;
    match (array.narrow, array.element_bytes()) {
        (Some(dtype), 2) => words.iter().flat_map(|word| unpack(*word, dtype)).collect(),
        (_, 1) => words.iter().flat_map(bytes).map(|byte| decode(byte, array.narrow)).collect(),
        (_, 4) => words.iter().map(|word| bitcast(*word, array.kind)).collect(),
        _ => words.chunks(2).map(|pair| bitcast(joined(pair), array.kind)).collect(),
    }
}

#[kernel(crate = "crate")]
fn to_words(lanes: &[Value], array: Array) -> Vec<Value> {
    let bits = |lane: &Value, kind| bitcast(lane.typed(array.kind), kind);
    let joined = |bytes: &[Value]| {
        bytes.iter().rfold(constant(0), |word, byte| word << 8 | encode(*byte, array.narrow))
    };
    let halves = |bits: Value| [bits as u32, (bits >> 32) as u32];
    match (array.narrow, array.element_bytes()) {
        (Some(dtype), 2) => lanes.chunks(2).map(|pair| pack(pair[0], pair[1], dtype)).collect(),
        (_, 1) => lanes.chunks(4).map(joined).collect(),
        (_, 4) => lanes.iter().map(|lane| bits(lane, Kind::U32)).collect(),
        _ => lanes.iter().flat_map(|lane| halves(bits(lane, Kind::I64))).collect(),
    }
}
