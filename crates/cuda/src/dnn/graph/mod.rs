//! Graphs of operations, which cuDNN runs as one fused kernel or a few.
//!
//! A [`Graph`] is plain data, so it is also the key under which its plan is cached. `lower` turns it
//! into cuDNN's descriptors, and `plan` chooses an engine for those and runs it.

mod backend;
mod lower;
mod plan;
#[cfg(test)]
mod tests;

use overdub_core::DType;
use overdub_core::op::{ConvPass, Steps};
pub(super) use plan::{Plans, Policy};

use super::Layout;
use super::descriptors::kind;
use crate::bindings::cudnn::{CUDNN_DATA_FLOAT, cudnnDataType_t};
use crate::bindings::cudnn_graph::*;

/// A tensor's position in its graph, which is also its unique id for cuDNN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Id(usize);

/// A tensor's shape, strides and type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct TensorSpec {
    shape: Vec<usize>,
    strides: Vec<usize>,
    kind: cudnnDataType_t,
}

impl TensorSpec {
    pub(super) fn new(shape: &[usize], strides: &[usize], dtype: DType) -> Self {
        Self { shape: shape.to_vec(), strides: strides.to_vec(), kind: kind(dtype) }
    }

    pub(super) fn dense(shape: &[usize], layout: Layout, dtype: DType) -> Self {
        Self::new(shape, &layout.strides(shape), dtype)
    }

    /// Returns the same memory, seen with its last two axes swapped.
    pub(super) fn transposed(mut self) -> Self {
        let last = self.shape.len() - 1;
        self.shape.swap(last - 1, last);
        self.strides.swap(last - 1, last);
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Operation {
    Pointwise(cudnnPointwiseMode_t),
    /// Gives each element its position along this axis.
    Index(usize),
    MatMul,
    Reduction(cudnnReduceTensorOp_t),
    /// Sees the same memory with another shape and other strides.
    Reshape,
    /// The lists are the stride, the dilation, and the padding before and after.
    Convolution(ConvPass, [Vec<usize>; 4]),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Node {
    operation: Operation,
    inputs: Vec<Id>,
    result: Id,
}

/// A graph that is being built. All of its arithmetic is in `f32`.
///
/// An operation's result is a *virtual* tensor of `f32`s, which never reaches memory, until it is
/// made an [`output`](Self::output).
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Graph {
    tensors: Vec<TensorSpec>,
    nodes: Vec<Node>,
    /// The tensors that are read from the GPU's memory, in the order that a plan takes them.
    inputs: Vec<Id>,
    /// The tensors that are written there, likewise.
    outputs: Vec<Id>,
    /// The numbers that are passed by value, each as the bits of an `f32`.
    scalars: Vec<(Id, u32)>,
}

impl Graph {
    fn tensor(&mut self, spec: TensorSpec) -> Id {
        self.tensors.push(spec);
        Id(self.tensors.len() - 1)
    }

    fn node(&mut self, operation: Operation, inputs: &[Id], result: TensorSpec) -> Id {
        let result = self.tensor(TensorSpec { kind: CUDNN_DATA_FLOAT, ..result });
        self.nodes.push(Node { operation, inputs: inputs.to_vec(), result });
        result
    }

    fn spec(&self, x: Id) -> &TensorSpec {
        &self.tensors[x.0]
    }

    pub(super) fn shape(&self, x: Id) -> &[usize] {
        &self.spec(x).shape
    }

    /// Adds the next input.
    pub(super) fn input(&mut self, spec: TensorSpec) -> Id {
        let id = self.tensor(spec);
        self.inputs.push(id);
        id
    }

    /// Makes a virtual tensor the next output, which is stored as `spec` says.
    pub(super) fn output(&mut self, x: Id, spec: TensorSpec) {
        self.tensors[x.0] = spec;
        self.outputs.push(x);
    }

    /// Adds a number that broadcasts to any tensor of four axes.
    pub(super) fn scalar(&mut self, value: f32) -> Id {
        let id = self.tensor(TensorSpec::dense(&[1; 4], Layout::RowMajor, DType::F32));
        self.scalars.push((id, value.to_bits()));
        id
    }

    /// Changes the type of a virtual tensor, for all of its uses.
    pub(super) fn round(&mut self, x: Id, dtype: DType) -> Id {
        self.retype(x, kind(dtype))
    }

    fn retype(&mut self, x: Id, kind: cudnnDataType_t) -> Id {
        self.tensors[x.0].kind = kind;
        x
    }

    /// Applies a function to each element. The later inputs broadcast to the first.
    pub(super) fn pointwise(&mut self, mode: cudnnPointwiseMode_t, inputs: &[Id]) -> Id {
        self.node(Operation::Pointwise(mode), inputs, self.spec(inputs[0]).clone())
    }

    /// Returns `x` on and below the diagonal of each matrix, and `filler` above it.
    pub(super) fn lower_triangle(&mut self, x: Id, filler: f32) -> Id {
        let rank = self.shape(x).len();
        let [row, column] = [rank - 2, rank - 1].map(|axis| {
            let index = self.node(Operation::Index(axis), &[x], self.spec(x).clone());
            self.retype(index, CUDNN_DATA_INT32)
        });
        let is_kept = self.pointwise(CUDNN_POINTWISE_CMP_GE, &[row, column]);
        let (is_kept, filler) = (self.retype(is_kept, CUDNN_DATA_BOOLEAN), self.scalar(filler));
        self.pointwise(CUDNN_POINTWISE_BINARY_SELECT, &[x, filler, is_kept])
    }

    /// Multiplies batches of matrices. Along a batch axis `b` may have fewer than `a`, and each is
    /// then shared by a run of those.
    pub(super) fn matmul(&mut self, a: Id, b: Id) -> Id {
        let last = self.shape(a).len() - 1;
        let shape = [&self.shape(a)[..last], &self.shape(b)[last..]].concat();
        self.node(
            Operation::MatMul,
            &[a, b],
            TensorSpec::dense(&shape, Layout::RowMajor, DType::F32),
        )
    }

    /// Reduces runs of elements along `axis`, so that `size` are left.
    pub(super) fn reduce(
        &mut self,
        operator: cudnnReduceTensorOp_t,
        x: Id,
        axis: usize,
        size: usize,
    ) -> Id {
        let mut shape = self.shape(x).to_vec();
        shape[axis] = size;
        let result = TensorSpec::dense(&shape, Layout::RowMajor, DType::F32);
        self.node(Operation::Reduction(operator), &[x], result)
    }

    /// Swaps the last two axes.
    pub(super) fn transpose(&mut self, x: Id) -> Id {
        self.node(Operation::Reshape, &[x], self.spec(x).clone().transposed())
    }

    /// Adds one pass of a convolution, whose operands are in the order of our op's. cuDNN infers
    /// the number of groups from the shapes.
    pub(super) fn convolution(
        &mut self,
        pass: ConvPass,
        Steps { stride, dilation, before, after, .. }: Steps,
        operands: [Id; 2],
        result: TensorSpec,
    ) -> Id {
        let window = [stride, dilation, before, after];
        self.node(Operation::Convolution(pass, window), &operands, result)
    }
}
