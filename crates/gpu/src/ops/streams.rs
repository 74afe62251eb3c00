//! The tensors that a kernel passes over together, seen through the same few axes.

use overdub_core::{Result, Tensor};

use super::circuit::{Lanes, lane};
use crate::language::{Memory, VECTOR_BYTES, offset_at};
use crate::{Value, Vector, constant, kernel, load_vector, store_vector};

/// The most elements of one tensor that a thread takes at once. More would cost registers.
const MAX_LANES: usize = 8;
/// The fewest elements that are worth taking as vectors. With fewer, more threads finish sooner.
const MIN_VECTORISED: usize = 1024;

/// Views that have one shape. Their axes come in two groups, and vectors lie along the last axis.
pub(super) struct Streams {
    writes: Vec<Tensor>,
    reads: Vec<Tensor>,
    /// The sizes of the outer and of the inner group of axes.
    pub(super) sizes: [Vec<usize>; 2],
}

impl Streams {
    /// Broadcasts the tensors to `shape`, and puts their axes in the order of `groups`. The axes of
    /// each group are merged as far as all the tensors allow, so that a thread has the fewest
    /// divisions to do.
    pub(super) fn new(
        writes: &[&Tensor],
        reads: &[&Tensor],
        shape: &[usize],
        groups: [&[usize]; 2],
    ) -> Result<Self> {
        // For each merged axis, this holds the innermost of its original axes.
        let mut innermost = Vec::new();
        let sizes = groups.map(|axes| {
            let mut sizes = Vec::new();
            for &axis in axes.iter().filter(|&&axis| shape[axis] != 1) {
                let follows = |&outer: &usize| {
                    let is_even = |x: &&Tensor| {
                        stride(x, shape, outer) == stride(x, shape, axis) * shape[axis]
                    };
                    writes.iter().chain(reads).all(is_even)
                };
                match sizes.last_mut().zip(innermost.last_mut().filter(|outer| follows(outer))) {
                    Some((size, outer)) => (*size, *outer) = (*size * shape[axis], axis),
                    None => {
                        sizes.push(shape[axis]);
                        innermost.push(axis);
                    }
                }
            }
            sizes
        });
        let view = |x: &&Tensor| {
            let strides = Vec::from_iter(innermost.iter().map(|&axis| stride(x, shape, axis)));
            x.storage().clone().into_view(&sizes.concat(), &strides, x.offset())
        };
        let [writes, reads] =
            [writes, reads].map(|all| all.iter().map(view).collect::<Result<_>>());
        Ok(Self { writes: writes?, reads: reads?, sizes })
    }

    /// Returns the lanes that give the narrowest of the contiguous tensors a whole vector.
    pub(super) fn widest_lanes(&self) -> usize {
        let is_contiguous =
            |x: &&Tensor| x.strides().last() == Some(&1) && !x.storage().is_placeholder();
        let len = self.sizes.iter().flatten().product();
        lanes_for(self.writes.iter().chain(&self.reads).filter(is_contiguous), len)
    }

    /// Returns the most lanes, up to the widest, that divide the last axis.
    pub(super) fn lanes(&self) -> usize {
        self.sizes[1].last().map_or(1, |&size| lanes_dividing(size, self.widest_lanes()))
    }

    /// Returns the sizes of the inner axes, with the last counted in vectors.
    pub(super) fn inner_vectors(&self, lanes: usize) -> Vec<usize> {
        let mut sizes = self.sizes[1].clone();
        sizes.last_mut().into_iter().for_each(|size| *size /= lanes);
        sizes
    }

    /// Whether these are matrices, and every row of some input is the same.
    pub(super) fn repeats_a_row(&self) -> bool {
        self.reads.iter().any(|x| matches!(*x.strides(), [0, step] if step > 0))
    }

    /// Returns the number of inputs that change along every axis, and so are read from memory all the way.
    pub(super) fn streamed_reads(&self) -> usize {
        self.reads.iter().filter(|x| !x.strides().contains(&0)).count()
    }

    /// Loads a vector of each input. The last index of `at` counts vectors.
    pub(super) fn load(&self, at: &[Value], lanes: usize) -> Vec<Lanes> {
        let load = |x: &Tensor| {
            let lanes = if x.strides().last() == Some(&0) { 1 } else { lanes };
            match x.storage().is_placeholder() {
                true => positions(x, at, lanes),
                false => load_vector(x, at, lanes).lanes().to_vec(),
            }
        };
        self.reads.iter().map(load).collect()
    }

    /// Stores a vector in each output.
    pub(super) fn store<'a>(
        &self,
        at: &[Value],
        lanes: usize,
        values: impl Iterator<Item = &'a [Value]>,
    ) {
        self.writes
            .iter()
            .zip(values)
            .for_each(|(y, values)| store(&mut y.clone(), at, lanes, values));
    }
}

/// Returns the stride of `x` along an axis of `shape`, which it broadcasts to.
pub(super) fn stride(x: &Tensor, shape: &[usize], axis: usize) -> usize {
    let own_axis = (axis + x.rank()).checked_sub(shape.len()).filter(|&axis| x.shape()[axis] != 1);
    own_axis.map_or(0, |axis| x.strides()[axis])
}

/// Returns the lanes that give the narrowest of these tensors a whole vector, for a kernel over `len`
/// elements.
pub(super) fn lanes_for<'a>(tensors: impl Iterator<Item = &'a Tensor>, len: usize) -> usize {
    let narrowest = tensors.map(|x| x.dtype().size()).min().filter(|_| len >= MIN_VECTORISED);
    narrowest.map_or(1, |bytes| (VECTOR_BYTES / bytes).min(MAX_LANES))
}

/// Returns the most lanes that divide `size`, up to the power of two `most`.
pub(super) fn lanes_dividing(size: usize, most: usize) -> usize {
    1 << (size | most).trailing_zeros()
}

/// Stores a vector of `lanes` values, or of one value repeated.
pub(super) fn store(y: &mut impl Memory, at: &[Value], lanes: usize, values: &[Value]) {
    store_vector(y, at, &Vector::from_iter((0..lanes).map(|index| lane(values, index))));
}

/// Returns the offsets of a vector's elements in `x`.
#[kernel(crate = "crate")]
fn positions(x: &Tensor, at: &[Value], lanes: usize) -> Lanes {
    let offset = |lane: usize| match at.split_last() {
        Some((last, outer)) => offset_at(
            constant(0),
            &[outer, &[last * constant(lanes) + constant(lane)]].concat(),
            x.strides(),
        ),
        None => constant(0),
    };
    (0..lanes).map(offset).collect()
}

/// Calls `work` with an index and its lanes: once for the vector `index` of `len` elements, or for each
/// of its elements if it is cut short.
#[kernel(crate = "crate")]
pub(super) fn vector_or_tail(index: Value, lanes: usize, len: Value, work: &dyn Fn(Value, usize)) {
    let first = index * constant(lanes);
    if first + constant(lanes) <= len {
        work(index, lanes);
    } else if constant(lanes) > 1 {
        for element in first..len {
            work(element, 1);
        }
    }
}
