//! Several element-wise functions in one pass over memory.
//!
//! All the steps run on one block before the next is read, so the intermediate results stay in the
//! first-level cache. Each step uses the kernel that it would use alone, so chaining changes no
//! bit.

use bytemuck::{cast_slice, cast_slice_mut};
use smallvec::SmallVec;

use super::activation::{Activation, activate};
use super::{BLOCK, Binary, Compare, Math, Unary, binary, compare, math, select, unary};
use crate::error::ensure;
use crate::number::precompiled;
use crate::threads::{self, GRAIN};
use crate::{Buffer, Float, Result, Strided};

/// A list with an entry for each input or step. Few chains are longer than this holds inline, and
/// on a small tensor allocating would cost more than the arithmetic.
type Short<T> = SmallVec<[T; 8]>;

/// A function and its operands' indices. The chain's inputs are numbered first, and then the steps'
/// results.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Step {
    /// [`unary`].
    Unary(Unary, [usize; 1]),
    /// [`math`].
    Math(Math, [usize; 1]),
    /// [`activate`].
    Activation(Activation, [usize; 1]),
    /// [`binary`].
    Binary(Binary, [usize; 2]),
    /// [`compare`], whose result is a mask.
    Compare(Compare, [usize; 2]),
    /// [`select`], whose first operand is a mask.
    Select([usize; 3]),
}

impl Step {
    fn operands(&self) -> &[usize] {
        match self {
            Self::Unary(_, one) | Self::Math(_, one) | Self::Activation(_, one) => one,
            Self::Binary(_, two) | Self::Compare(_, two) => two,
            Self::Select(three) => three,
        }
    }
}

/// An input of a chain.
#[derive(Clone, Debug)]
pub enum Input<'a, T> {
    /// Floats.
    Numbers(Strided<'a, T>),
    /// Booleans.
    Mask(Strided<'a, u8>),
}

precompiled!(
    /// Runs the steps, and writes the result of the last one, which must not be a mask.
    pub fn evaluate<T: Float>(
        steps: &[Step],
        inputs: &[Input<'_, T>],
        out: &mut [T],
    ) -> Result<()> {
        check(steps, inputs, out.len())?;
        let chain = Chain { steps, inputs, registers: assign_registers(steps, inputs.len()) };
        let task = (GRAIN / steps.len()).next_multiple_of(BLOCK);
        threads::try_for_each(out.chunks_mut(task).enumerate(), |scratch, (index, out)| {
            let mut blocks = (index * task..).step_by(BLOCK).zip(out.chunks_mut(BLOCK));
            blocks.try_for_each(|(start, out)| chain.block(start, out, scratch))
        })
    }
);

fn check<T: Float>(steps: &[Step], inputs: &[Input<'_, T>], len: usize) -> Result<()> {
    let mut is_mask = Short::new();
    for input in inputs {
        is_mask.push(match input {
            Input::Numbers(numbers) => numbers.check_len(len).map(|()| false),
            Input::Mask(mask) => mask.check_len(len).map(|()| true),
        }?);
    }
    for step in steps {
        for (position, &operand) in step.operands().iter().enumerate() {
            let needs_mask = position == 0 && matches!(step, Step::Select(_));
            ensure!(
                is_mask.get(operand) == Some(&needs_mask),
                "{step:?} can't take value {operand}"
            );
        }
        is_mask.push(matches!(step, Step::Compare(..)));
    }
    ensure!(!steps.is_empty() && is_mask.last() == Some(&false), "a chain must end in numbers");
    Ok(())
}

/// Returns the index of the scratch block that each step writes. A block is reused once its last
/// reader has run.
fn assign_registers(steps: &[Step], inputs: usize) -> Short<usize> {
    let (mut registers, mut free) = (Short::new(), Short::from_iter((0..steps.len()).rev()));
    for (index, step) in steps.iter().enumerate() {
        registers.extend(free.pop());
        for &operand in step.operands().iter().filter(|&&operand| operand >= inputs) {
            let is_read =
                steps[index + 1..].iter().any(|later| later.operands().contains(&operand));
            if !is_read && !free.contains(&registers[operand - inputs]) {
                free.push(registers[operand - inputs]);
            }
        }
    }
    registers
}

struct Chain<'a, T> {
    steps: &'a [Step],
    inputs: &'a [Input<'a, T>],
    registers: Short<usize>,
}

#[derive(Default)]
struct Scratch<T> {
    /// The steps' results, one block each. A mask uses only the first bytes of its block.
    registers: Short<Buffer<T>>,
    /// Scratch for gathering each strided input: the first vector for floats, the second for a
    /// mask.
    gathered: Short<(Vec<T>, Vec<u8>)>,
}

impl<T: Float> Chain<'_, T> {
    fn block(&self, start: usize, out: &mut [T], scratch: &mut Scratch<T>) -> Result<()> {
        let (len, Scratch { registers, gathered }) = (out.len(), scratch);
        registers.resize_with(self.steps.len(), Buffer::default);
        gathered.resize_with(self.inputs.len(), Default::default);
        let given = self.inputs.iter().zip(gathered).map(|(input, (numbers, mask))| match input {
            Input::Numbers(all) => cast_slice(all.read(start, len, numbers)),
            Input::Mask(all) => all.read(start, len, mask),
        });
        let given: Short<&[u8]> = given.collect();

        for (index, (&step, &register)) in self.steps.iter().zip(&self.registers).enumerate() {
            let mut target = std::mem::take(&mut registers[register]);
            let to = if index + 1 == self.steps.len() { &mut *out } else { target.resized(len)? };
            let bytes = |value: usize| match value.checked_sub(given.len()) {
                Some(step) => cast_slice(&registers[self.registers[step]]),
                None => given[value],
            };
            let of = |value| Strided::from(&cast_slice::<u8, T>(bytes(value))[..len]);
            match step {
                Step::Unary(function, [x]) => unary(function, &of(x), to),
                Step::Math(function, [x]) => math(function, &of(x), to),
                Step::Activation(function, [x]) => activate(function, &of(x), to),
                Step::Binary(function, [a, b]) => binary(function, &of(a), &of(b), to),
                Step::Compare(function, [a, b]) => {
                    compare(function, &of(a), &of(b), &mut cast_slice_mut(to)[..len])
                }
                Step::Select([mask, a, b]) => {
                    select(&bytes(mask)[..len].into(), &of(a), &of(b), to)
                }
            }?;
            registers[register] = target;
        }
        Ok(())
    }
}
