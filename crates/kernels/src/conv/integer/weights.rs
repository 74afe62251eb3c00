//! 8-bit weights in the order that the kernels read them.

use std::sync::OnceLock;

use super::outliers::UNIT;
use super::winograd;
use crate::conv::Problem;
use crate::error::{check_len, volume};
use crate::gemm::{DotKernel, Factors};
use crate::{Buffer, Result, threads};

/// The packed weights of a convolution. They serve images of any size.
#[derive(Debug)]
pub struct Weights {
    pub(super) form: Form,
    /// The exact kernel, and any faster ones that the weights have been packed for instead.
    pub(super) kernel: DotKernel,
    pub(super) bounded: Option<[DotKernel; 2]>,
    pub(super) packed: Buffer<u8>,
    /// The weights for the exact kernel, once an input has had too many outliers for the others.
    as_pairs: OnceLock<Buffer<u8>>,
    /// The terms for each tap: a group's input channels, and the zeros that make them whole words.
    pub(super) terms: usize,
    /// The sum of each output channel's levels.
    pub(super) totals: Vec<i32>,
    /// Whether each group has a further output channel, whose weights are all 1. Its sums give what
    /// must be subtracted for weights whose zero isn't at level 0.
    pub(super) has_ones: bool,
    shape: [usize; 5],
    groups: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Form {
    /// `[group][panel][tap][word][column]`.
    Direct,
    /// `[panel][point][word][column]`.
    Winograd,
}

impl Weights {
    /// Packs levels that are laid out as a [`Filter`](crate::conv::Filter) is. `has_zeros` is
    /// whether any channel has its zero at a level other than 0.
    pub fn pack(problem: &Problem, levels: &[i8], has_zeros: bool) -> Result<Self> {
        let shape = problem.shapes()[1];
        check_len("the weights", levels.len(), &shape)?;
        let (mut totals, mut magnitudes) = (vec![0i32; shape[4]], vec![0u64; shape[4]]);
        for row in levels.chunks(shape[4]) {
            for ((total, magnitude), &level) in totals.iter_mut().zip(&mut magnitudes).zip(row) {
                *total = total.wrapping_add(level.into());
                *magnitude += u64::from(level.unsigned_abs());
            }
        }
        let (kernel, largest) = (DotKernel::for_bytes(), magnitudes.into_iter().max().unwrap_or(0));
        // Padding very few channels to whole units would cost more than it gains.
        let bounded = DotKernel::for_small_bytes().filter(|_| problem.group_in() > 2 * UNIT / 3);
        let terms =
            problem.group_in().next_multiple_of(bounded.map_or(kernel.factors.terms(), |_| UNIT));
        // Exact quads are twice as fast as the pairs that Winograd's algorithm needs, or more.
        let (form, kernel, bounded, packed) = if kernel.factors == Factors::Pairs
            && !has_zeros
            && winograd::pays(problem, largest)
        {
            let kernel = DotKernel::for_wide_pairs();
            (Form::Winograd, kernel, None, winograd::pack(problem, levels, kernel)?)
        } else {
            let usual = bounded.map_or(kernel, |[kernel, _]| kernel);
            (Form::Direct, kernel, bounded, pack_direct(problem, levels, usual, terms, has_zeros)?)
        };
        let (as_pairs, groups) = (OnceLock::new(), problem.groups);
        Ok(Self {
            form,
            kernel,
            bounded,
            packed,
            as_pairs,
            terms,
            totals,
            has_ones: has_zeros,
            shape,
            groups,
        })
    }

    /// Whether they were packed for a problem like this one, and with the same `has_zeros`.
    pub fn suit(&self, problem: &Problem, has_zeros: bool) -> bool {
        (self.shape, self.groups, self.has_ones) == (problem.shapes()[1], problem.groups, has_zeros)
            && (self.form == Form::Direct || winograd::accepts(problem))
    }

    /// Returns the weights in the order of the exact kernel, or of the bounded ones.
    pub(super) fn panels(&self, is_bounded: bool) -> Result<&[u8]> {
        if is_bounded || self.bounded.is_none() {
            return Ok(&self.packed);
        }
        if let Some(pairs) = self.as_pairs.get() {
            return Ok(pairs);
        }
        let (mut pairs, width) = (Buffer::new(self.packed.len())?, self.kernel.width);
        for (quads, to) in self.packed.chunks(4 * width).zip(pairs.chunks_mut(4 * width)) {
            for (index, pair) in quads.as_chunks::<2>().0.iter().enumerate() {
                to.as_chunks_mut().0[index % 2 * width + index / 2] = *pair;
            }
        }
        Ok(self.as_pairs.get_or_init(|| pairs))
    }

    /// The terms in each sum.
    pub(super) fn depth(&self) -> usize {
        self.shape[..4].iter().product()
    }
}

fn pack_direct(
    problem: &Problem,
    levels: &[i8],
    kernel: DotKernel,
    padded: usize,
    has_ones: bool,
) -> Result<Buffer<u8>> {
    let (terms, inputs, outputs) =
        (kernel.factors.terms(), problem.group_in(), problem.group_out());
    let words = padded / terms;
    let panels = outputs.div_ceil(kernel.width) + usize::from(has_ones);
    let panel_bytes = kernel.panel_bytes(problem.taps() * words);
    let mut packed = Buffer::new(volume(&[problem.groups, panels, panel_bytes])?)?;
    threads::for_each(packed.chunks_mut(panel_bytes).enumerate(), |(index, panel)| {
        let (group, first) = (index / panels, index % panels * kernel.width);
        panel.fill(0);
        for (tap, input) in (0..problem.taps()).flat_map(|tap| (0..inputs).map(move |i| (tap, i))) {
            let start = (tap * words + input / terms) * kernel.width * terms + input % terms;
            if first >= outputs {
                panel[start] = 1;
                continue;
            }
            let row = &levels[(tap * inputs + input) * problem.out_channels + group * outputs..];
            let columns = &row[first..outputs.min(first + kernel.width)];
            for (to, &level) in panel[start..].iter_mut().step_by(terms).zip(columns) {
                *to = level.cast_unsigned();
            }
        }
    });
    Ok(packed)
}
