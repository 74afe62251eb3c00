//! Each kind of cell's arithmetic on one example's gates, and its gradient.

use std::ops::Range;

use crate::Float;
use crate::simd::{Operand, Pack, Simd, for_packs, with_simd};

/// What a step makes of its gates and of the *memory* that the step before has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    /// `hidden = tanh(gate)`.
    Tanh,
    /// `hidden = max(gate, 0)`.
    Relu,
    /// The gates are `[reset, update, recalled, given]`, of which the last has no hidden weights.
    ///
    /// ```text
    /// new    = tanh(σ(reset) recalled + given)
    /// hidden = memory' = new + σ(update) (memory - new)
    /// ```
    Gru,
    /// The gates are `[input, forget, new, output]`.
    ///
    /// ```text
    /// memory' = σ(forget) memory + σ(input) tanh(new)
    /// hidden  = σ(output) tanh(memory')
    /// ```
    Lstm,
}

/// Runs a body for each pack of a row, in a function of its own.
macro_rules! each {
    ($simd:ident, $len:expr, |$N:ident, $lanes:ident| $body:block) => {
        $simd.enter_apart(
            #[inline(always)]
            || for_packs!(S, $len, |$N, $lanes| $body),
        )
    };
}

impl Cell {
    /// The number of gates.
    pub(super) fn gates(self) -> usize {
        if matches!(self, Self::Gru | Self::Lstm) { 4 } else { 1 }
    }

    /// How many of the gates have hidden weights.
    pub(super) fn products(self) -> usize {
        self.gates() - usize::from(self == Self::Gru)
    }

    /// Writes `[hidden, memory']`.
    pub(super) fn step<T: Float>(self, gates: [&[T]; 4], memory: &[T], out: [&mut [T]; 2]) {
        with_simd!(simd => self.step_with(simd, gates, memory, out));
    }

    fn step_with<T: Float, S: Simd<T>>(
        self,
        simd: S,
        gates: [&[T]; 4],
        memory: &[T],
        [hidden, next]: [&mut [T]; 2],
    ) {
        match self {
            Self::Tanh => each!(simd, hidden.len(), |N, lanes| {
                Pack::<T, S, N>::load(simd, &gates[0][lanes()])
                    .tanh()
                    .flush()
                    .store(&mut hidden[lanes()]);
            }),
            Self::Relu => each!(simd, hidden.len(), |N, lanes| {
                let gate = Pack::<T, S, N>::load(simd, &gates[0][lanes()]);
                gate.clamp([0.0, f64::INFINITY]).flush().store(&mut hidden[lanes()]);
            }),
            Self::Gru => each!(simd, hidden.len(), |N, lanes| {
                let [_, update, _, new] = gru::<T, S, N>(simd, gates, lanes());
                let memory = Pack::load(simd, &memory[lanes()]);
                update.mul_add(memory - new, new).flush().store(&mut hidden[lanes()]);
            }),
            Self::Lstm => each!(simd, hidden.len(), |N, lanes| {
                let memory = Pack::<T, S, N>::load(simd, &memory[lanes()]);
                let [.., output, memory] = lstm(simd, gates, memory, lanes());
                (output * memory.tanh()).flush().store(&mut hidden[lanes()]);
                memory.store(&mut next[lanes()]);
            }),
        }
        if self != Self::Lstm {
            next.copy_from_slice(hidden);
        }
    }

    /// Writes the gradients at the gates. `given` is the memory before the step, and two gradients at
    /// the step's hidden values. `at_memory` comes in as the gradient at the memory after it.
    pub(super) fn gradient<T: Float>(
        self,
        gates: [&[T]; 4],
        given: [&[T]; 3],
        at_gates: [&mut [T]; 4],
        at_memory: &mut [T],
    ) {
        with_simd!(simd => self.gradient_with(simd, gates, given, at_gates, at_memory));
    }

    fn gradient_with<T: Float, S: Simd<T>>(
        self,
        simd: S,
        gates: [&[T]; 4],
        [memory, at_step, at_later]: [&[T]; 3],
        at_gates: [&mut [T]; 4],
        at_memory: &mut [T],
    ) {
        macro_rules! sum {
            ($N:ident, $lanes:ident, $first:ident $(, $other:ident)*) => {
                (Pack::<T, S, $N>::load(simd, &$first[$lanes()]) $(+ Pack::load(simd, &$other[$lanes()]))*).flush_decayed()
            };
        }
        match self {
            Self::Tanh | Self::Relu => each!(simd, at_memory.len(), |N, lanes| {
                let (total, gate) = (
                    sum!(N, lanes, at_step, at_later, at_memory),
                    Pack::load(simd, &gates[0][lanes()]),
                );
                let at_gate = if self == Self::Relu {
                    total.unless_at_most(gate, 0.0)
                } else {
                    let hidden = gate.tanh();
                    total * (-hidden).mul_add(hidden, 1.0)
                };
                at_gate.store(&mut at_gates[0][lanes()]);
                0.0.like(total).store(&mut at_memory[lanes()]);
            }),
            Self::Gru => each!(simd, at_memory.len(), |N, lanes| {
                let [reset, update, recalled, new] = gru(simd, gates, lanes());
                let (total, one) = (sum!(N, lanes, at_step, at_later, at_memory), 1.0.like(new));
                let (kept, replaced) = (total * update, total * (one - update));
                let at_given = replaced * (one - new * new);
                let gap = Pack::load(simd, &memory[lanes()]) - new;
                (at_given * reset * recalled * (one - reset)).store(&mut at_gates[0][lanes()]);
                (replaced * update * gap).store(&mut at_gates[1][lanes()]);
                (at_given * reset).store(&mut at_gates[2][lanes()]);
                at_given.store(&mut at_gates[3][lanes()]);
                kept.store(&mut at_memory[lanes()]);
            }),
            Self::Lstm => each!(simd, at_memory.len(), |N, lanes| {
                let memory = Pack::<T, S, N>::load(simd, &memory[lanes()]);
                let [input, forget, new, output, next] = lstm(simd, gates, memory, lanes());
                let (one, squashed) = (1.0.like(memory), next.tanh());
                let at_squashed = sum!(N, lanes, at_step, at_later) * output;
                let at_next = Pack::load(simd, &at_memory[lanes()]);
                let total = at_squashed.mul_add(one - squashed * squashed, at_next).flush_decayed();
                let (admitted, kept) = (total * input, total * forget);
                (admitted * new * (one - input)).store(&mut at_gates[0][lanes()]);
                (kept * memory * (one - forget)).store(&mut at_gates[1][lanes()]);
                (admitted * (one - new * new)).store(&mut at_gates[2][lanes()]);
                (at_squashed * squashed * (one - output)).store(&mut at_gates[3][lanes()]);
                kept.store(&mut at_memory[lanes()]);
            }),
        }
    }
}

/// Returns `[σ(reset), σ(update), recalled, new]`.
#[inline(always)]
fn gru<T: Float, S: Simd<T>, const N: usize>(
    simd: S,
    [reset, update, recalled, given]: [&[T]; 4],
    lanes: Range<usize>,
) -> [Pack<T, S, N>; 4] {
    let reset = Pack::load(simd, &reset[lanes.clone()]).sigmoid();
    let update = Pack::load(simd, &update[lanes.clone()]).sigmoid();
    let recalled = Pack::load(simd, &recalled[lanes.clone()]);
    [reset, update, recalled, reset.mul_add(recalled, Pack::load(simd, &given[lanes])).tanh()]
}

/// Returns the four gates after their activations, followed by the next memory.
#[inline(always)]
fn lstm<T: Float, S: Simd<T>, const N: usize>(
    simd: S,
    [input, forget, new, output]: [&[T]; 4],
    memory: Pack<T, S, N>,
    lanes: Range<usize>,
) -> [Pack<T, S, N>; 5] {
    let input = Pack::load(simd, &input[lanes.clone()]).sigmoid();
    let forget = Pack::load(simd, &forget[lanes.clone()]).sigmoid();
    let new = Pack::load(simd, &new[lanes.clone()]).tanh();
    let output = Pack::load(simd, &output[lanes]).sigmoid();
    [input, forget, new, output, forget.mul_add(memory, input * new)]
}
