//! Values that aren't in memory yet, each described by how it follows from others.
//!
//! Ops add their formulas to a circuit, and a kernel then evaluates the part that it needs. So the
//! same code runs an op alone, and fused with its neighbours.

use overdub_core::backend::Storage;
use overdub_core::op::Spec;
use overdub_core::{DType, Device, Result, Tensor};

use super::fold::Fold;
use crate::Value;
use crate::language::lanewise;

/// One value of a [`Circuit`], which stands for a whole tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Wire(pub(super) usize);

type Formula<'a> = Box<dyn Fn(&[Value]) -> Value + 'a>;

enum Source<'a> {
    Stored(Tensor),
    Computed(Formula<'a>, Vec<Wire>),
    /// The result with this index of a fold along the last axis. A fold's results are consecutive
    /// wires.
    RowFold(Fold, Vec<Wire>, usize),
    /// The sum of a wire over every axis but the last.
    ColumnSum(Wire),
}

#[derive(Default)]
pub(super) struct Circuit<'a>(Vec<(Source<'a>, DType)>);

impl<'a> Circuit<'a> {
    fn add(&mut self, source: Source<'a>, dtype: DType) -> Wire {
        self.0.push((source, dtype));
        Wire(self.0.len() - 1)
    }

    pub(super) fn stored(&mut self, x: &Tensor) -> Wire {
        self.add(Source::Stored(x.clone()), x.dtype())
    }

    /// Adds each element's index along an axis of `shape`. It is a view without elements,
    /// whose offsets kernels compute in place of loading.
    pub(super) fn position(
        &mut self,
        shape: &[usize],
        axis: usize,
        device: &Device,
    ) -> Result<Wire> {
        let mut strides = vec![0; shape.len()];
        strides[axis] = 1;
        let counting =
            Storage::placeholder(&Spec::new(&shape[axis..=axis], DType::I32, device), ())?;
        Ok(self.stored(&counting.storage().clone().into_view(shape, &strides, 0)?))
    }

    /// Adds an element-wise function, whose result is rounded to `dtype`.
    pub(super) fn computed(
        &mut self,
        dtype: DType,
        operands: &[Wire],
        function: impl Fn(&[Value]) -> Value + 'a,
    ) -> Wire {
        self.add(Source::Computed(Box::new(function), operands.to_vec()), dtype)
    }

    pub(super) fn row_fold(&mut self, operands: &[Wire], fold: &Fold) -> Vec<Wire> {
        let result = |(index, &dtype)| {
            self.add(Source::RowFold(fold.clone(), operands.to_vec(), index), dtype)
        };
        fold.results.iter().enumerate().map(result).collect()
    }

    pub(super) fn column_sum(&mut self, term: Wire, dtype: DType) -> Wire {
        self.add(Source::ColumnSum(term), dtype)
    }

    /// Notes that a wire's values have been written to `x`.
    pub(super) fn store(&mut self, wire: Wire, x: &Tensor) {
        self.0[wire.0].0 = Source::Stored(x.clone());
    }

    pub(super) fn dtype(&self, wire: Wire) -> DType {
        self.0[wire.0].1
    }

    /// Returns the wire's tensor, if it is in memory.
    pub(super) fn tensor(&self, wire: Wire) -> Option<&Tensor> {
        if let Source::Stored(x) = &self.0[wire.0].0 { Some(x) } else { None }
    }

    /// Returns the wire that this one sums, if it is a [`column_sum`](Self::column_sum).
    pub(super) fn column_term(&self, wire: Wire) -> Option<Wire> {
        if let Source::ColumnSum(term) = self.0[wire.0].0 { Some(term) } else { None }
    }

    /// Returns what a kernel must evaluate to know these wires, none of which may be a column sum.
    pub(super) fn part(&self, wanted: &[Wire]) -> Part<'_> {
        let mut is_needed = vec![false; self.0.len()];
        wanted.iter().for_each(|wire| is_needed[wire.0] = true);
        for (position, (source, _)) in self.0.iter().enumerate().rev() {
            match source {
                _ if !is_needed[position] => {}
                Source::RowFold(.., index @ 1..) => is_needed[position - index] = true,
                Source::Computed(_, operands) | Source::RowFold(_, operands, _) => {
                    operands.iter().for_each(|operand| is_needed[operand.0] = true);
                }
                Source::Stored(_) | Source::ColumnSum(_) => {}
            }
        }
        let needed = (0..self.0.len()).filter(|&position| is_needed[position]).map(Wire);
        let (leaves, steps) = needed.partition(|&wire| self.tensor(wire).is_some());
        Part { circuit: self, leaves, steps }
    }
}

/// The wires that one kernel evaluates.
pub(super) struct Part<'a> {
    circuit: &'a Circuit<'a>,
    /// Those that it loads.
    pub(super) leaves: Vec<Wire>,
    steps: Vec<Wire>,
}

/// A wire's values at the elements that one thread holds. A single value stands for all of them.
pub(super) type Lanes = Vec<Value>;

/// Returns the value at one of the elements.
pub(super) fn lane(lanes: &[Value], index: usize) -> Value {
    lanes[if lanes.len() == 1 { 0 } else { index }]
}

/// Folds the row that several threads hold, given each operand's lanes, and returns the results.
pub(super) type FoldRow<'a> = &'a dyn Fn(&Fold, &[Lanes]) -> Vec<Value>;

impl<'a> Part<'a> {
    /// Returns the tensor of each leaf.
    pub(super) fn tensors(&self) -> Vec<&'a Tensor> {
        self.leaves.iter().filter_map(|&leaf| self.circuit.tensor(leaf)).collect()
    }

    /// Returns the tensors that a kernel must bind, which leaves out [positions](Circuit::position).
    pub(super) fn reads(&self) -> Vec<&'a Tensor> {
        self.tensors().into_iter().filter(|x| !x.storage().is_placeholder()).collect()
    }

    /// Whether only a kernel that holds whole rows can evaluate it.
    pub(super) fn folds_rows(&self) -> bool {
        self.steps.iter().any(|wire| matches!(self.circuit.0[wire.0].0, Source::RowFold(..)))
    }

    /// Traces a part that folds no rows, given the lanes of each leaf.
    pub(super) fn evaluate(&self, leaves: Vec<Lanes>) -> Evaluation<'a> {
        self.evaluate_row(leaves, &|_, _| unreachable!("it has no row to fold"))
    }

    pub(super) fn evaluate_row(&self, leaves: Vec<Lanes>, fold_row: FoldRow<'_>) -> Evaluation<'a> {
        let mut known =
            Evaluation { circuit: self.circuit, wires: vec![Vec::new(); self.circuit.0.len()] };
        self.leaves.iter().zip(leaves).for_each(|(leaf, lanes)| known.wires[leaf.0] = lanes);
        for &Wire(position) in &self.steps {
            match &self.circuit.0[position] {
                (Source::Computed(function, operands), dtype) => {
                    let operands = known.operands(operands);
                    let count = operands.iter().map(Vec::len).max().unwrap_or(1);
                    known.wires[position] = lanewise(count, |index| {
                        let elements =
                            Vec::from_iter(operands.iter().map(|lanes| lane(lanes, index)));
                        function(&elements).cast(*dtype)
                    });
                }
                (Source::RowFold(fold, operands, 0), _) => {
                    let results = fold_row(fold, &known.operands(operands));
                    known.wires[position..]
                        .iter_mut()
                        .zip(results)
                        .for_each(|(lanes, result)| *lanes = vec![result]);
                }
                _ => {}
            }
        }
        known
    }
}

/// The values of a part's wires in one thread.
pub(super) struct Evaluation<'a> {
    circuit: &'a Circuit<'a>,
    wires: Vec<Lanes>,
}

impl Evaluation<'_> {
    /// Returns a wire's lanes before any rounding to 16 bits, which storing them will do.
    pub(super) fn unrounded(&self, wire: Wire) -> &[Value] {
        &self.wires[wire.0]
    }

    /// Returns each wire's lanes as they would be read back from memory, so that fusing changes no result.
    pub(super) fn operands(&self, wires: &[Wire]) -> Vec<Lanes> {
        let rounded = |&wire: &Wire| match self.circuit.dtype(wire) {
            dtype if dtype.is_half() && self.circuit.tensor(wire).is_none() => {
                self.unrounded(wire).iter().map(|value| value.rounded(dtype)).collect()
            }
            _ => self.unrounded(wire).to_vec(),
        };
        wires.iter().map(rounded).collect()
    }
}
