//! Exact sums from the kernels that add products in 16 bits.
//!
//! Those are up to half as fast again, but need neighbouring terms to be small. Nearly all are, since
//! a grid has to reach the largest activation. So the few *outliers* are taken out of a patch, and their
//! products are added separately.

use bytemuck::cast_slice;

use crate::gemm::DotKernel;
use crate::quantize::{Grid, Values};
use crate::simd::vectorized;

/// The terms of two words, which hold whole sets of addends.
pub(super) const UNIT: usize = 8;
/// The most that the terms in a set of addends may sum to. Any weights then fit an `i16`.
const LIMIT: u64 = 256;

/// A kernel with addends, and what is taken from each level to make its term.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub(super) kernel: DotKernel,
    pub(super) shift: u8,
}

/// What has been taken out of one term.
#[derive(Clone, Copy)]
pub(super) struct Outlier {
    /// The term's position, in a patch or in a row of the product.
    pub(super) position: usize,
    pub(super) amount: i32,
}

impl Bounds {
    /// Picks the fastest of `kernels` for a sample of the input, or none if it has too many outliers.
    pub(super) fn choose(kernels: [DotKernel; 2], input: Values<'_>, grid: Grid) -> Option<Self> {
        const SAMPLES: usize = 64;
        // Times are relative to the kernel with four addends.
        const EXACT: f32 = 1.55;
        const OUTLIER: f32 = 12.0;
        let mut sample = [[grid.zero; UNIT]; SAMPLES];
        let units = input.len() / UNIT;
        for (index, levels) in sample.iter_mut().enumerate().filter(|_| units > 0) {
            // The second term keeps the samples from all having the same channels.
            let run = (index * (units / SAMPLES) + index * index) % units * UNIT..;
            match input {
                Values::Floats(values) => {
                    vectorized!(simd => grid.quantize(simd, &values[run], 0, levels))
                }
                Values::Levels(all, _) => levels
                    .iter_mut()
                    .zip(&all[run])
                    .for_each(|(level, byte)| *level = byte ^ grid.sign_bit()),
            }
        }
        // With zero at these terms, values of either sign become outliers at about the same magnitude.
        let costs =
            kernels.into_iter().zip([(75, 1.25), (44, 1.0)]).map(|(kernel, (zero, time))| {
                let (bounds, mut outliers) =
                    (Self { kernel, shift: grid.zero.saturating_sub(zero) }, Vec::new());
                bounds.enforce({ sample }.as_flattened_mut(), &mut outliers);
                (time + OUTLIER * outliers.len() as f32 / (SAMPLES * UNIT) as f32, bounds)
            });
        costs
            .filter(|&(cost, _)| cost < EXACT)
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, bounds)| bounds)
    }

    /// Turns whole units of levels into terms that the kernel takes, and lists what those lack.
    pub(super) fn enforce(self, levels: &mut [u8], outliers: &mut Vec<Outlier>) {
        /// The units that are tested together.
        const RUN: usize = 64;
        outliers.clear();
        let mut shortfalls = [[0; UNIT]; RUN];
        vectorized!(for (index, run) in levels.chunks_mut(RUN * UNIT).enumerate() {
            if self.shift > 0 {
                for (shortfall, level) in shortfalls.as_flattened_mut().iter_mut().zip(&mut *run) {
                    (*shortfall, *level) =
                        (self.shift.saturating_sub(*level), level.saturating_sub(self.shift));
                }
            }
            let (units, mut faulty) = (run.as_chunks_mut::<UNIT>().0, 0u64);
            for (unit, (&terms, &shortfalls)) in units.iter().zip(&shortfalls).enumerate() {
                faulty |=
                    u64::from(self.excesses(terms) | u64::from_ne_bytes(shortfalls) != 0) << unit;
            }
            while faulty != 0 {
                let unit = faulty.trailing_zeros() as usize;
                self.mend(
                    &mut units[unit],
                    shortfalls[unit],
                    (index * RUN + unit) * UNIT,
                    outliers,
                );
                faulty &= faulty - 1;
            }
        });
    }

    /// Sets the top bit of a `u16` for each set of addends that is over the limit.
    #[inline(always)]
    fn excesses(self, terms: [u8; UNIT]) -> u64 {
        const EACH: u64 = 0x0001_0001_0001_0001;
        let terms = u64::from_le_bytes(terms);
        let pairs = (terms & (0xFF * EACH)) + (terms >> 8 & (0xFF * EACH));
        let sums = pairs + if self.kernel.addends == 4 { pairs >> 32 } else { 0 };
        (sums + (0x7FFF - LIMIT) * EACH) & (0x8000 * EACH)
    }

    /// Lists how far each of a unit's levels fell short of the shift, and takes out its largest terms
    /// until it is within the limit.
    #[inline(never)]
    fn mend(
        self,
        terms: &mut [u8; UNIT],
        shortfalls: [u8; UNIT],
        first: usize,
        outliers: &mut Vec<Outlier>,
    ) {
        let mut shortfalls = u64::from_le_bytes(shortfalls);
        while shortfalls != 0 {
            let at = shortfalls.trailing_zeros() as usize / 8;
            let amount = -i32::from(shortfalls.to_le_bytes()[at]);
            outliers.push(Outlier { position: first + at, amount });
            shortfalls &= !(0xFF << (8 * at));
        }
        while let excesses @ 1.. = self.excesses(*terms) {
            let pair = 2 * (excesses.trailing_zeros() as usize / 16);
            let set = [pair, pair + 1, (pair + 4) % UNIT, (pair + 5) % UNIT];
            let set = if self.kernel.addends == 4 { set } else { [pair, pair + 1, pair, pair + 1] };
            let at =
                set.map(|at| usize::from(terms[at]) * UNIT + at).into_iter().fold(0, usize::max)
                    % UNIT;
            outliers.push(Outlier {
                position: first + at,
                amount: std::mem::take(&mut terms[at]).into(),
            });
        }
    }
}

/// The outliers in each row of a product, whose rows are windows on a patch.
#[derive(Default)]
pub(super) struct Corrections {
    pub(super) in_patch: Vec<Outlier>,
    /// For each pixel of the patch, the row whose window starts there, if any.
    row_at: Vec<usize>,
    /// Each row with one of its outliers, in order.
    in_rows: Vec<(usize, Outlier)>,
}

impl Corrections {
    /// Hands the patch's outliers to the rows. The offsets are in words, of which a pixel has `words`.
    pub(super) fn distribute(
        &mut self,
        rows: &[usize],
        terms: &[usize],
        words: usize,
        patch_words: usize,
    ) {
        let Self { in_patch, row_at, in_rows } = self;
        in_rows.clear();
        if in_patch.is_empty() {
            return;
        }
        row_at.clear();
        row_at.resize(patch_words / words, usize::MAX);
        rows.iter().enumerate().for_each(|(row, offset)| row_at[offset / words] = row);
        let taps = Vec::from_iter(terms.iter().step_by(words).map(|offset| offset / words));
        for &Outlier { position, amount } in &*in_patch {
            let (pixel, channel) = (position / (4 * words), position % (4 * words));
            for (tap, &distance) in taps.iter().enumerate() {
                if let Some(&row) =
                    row_at.get(pixel.wrapping_sub(distance)).filter(|&&row| row < rows.len())
                {
                    in_rows.push((row, Outlier { position: 4 * words * tap + channel, amount }));
                }
            }
        }
        in_rows.sort_unstable_by_key(|&(row, _)| row);
    }

    /// Adds the outliers' products with some panels of quads to the sums of the rows from `first` on.
    pub(super) fn apply(
        &self,
        first: usize,
        panels: &[u8],
        width: usize,
        sums: &mut [i32],
        pitch: usize,
    ) {
        if self.in_rows.is_empty() {
            return;
        }
        let (panels, end): (&[i32], _) = (cast_slice(panels), first + sums.len() / pitch);
        let (start, panel_words) =
            (self.in_rows.partition_point(|&(row, _)| row < first), panels.len() / (pitch / width));
        vectorized!(for &(row, Outlier { position, amount }) in
            self.in_rows[start..].iter().take_while(|&&(row, _)| row < end)
        {
            let (mut at, raise) = (position / 4 * width, 24 - position % 4 * 8);
            for sums in sums[(row - first) * pitch..][..pitch].chunks_exact_mut(width) {
                for (sums, words) in
                    sums.as_chunks_mut::<16>().0.iter_mut().zip(panels[at..].as_chunks::<16>().0)
                {
                    *sums = std::array::from_fn(|i| {
                        sums[i].wrapping_add((words[i] << raise >> 24) * amount)
                    });
                    // Without this, AVX-512's vectors would run across the chunks, by gathers.
                    std::hint::black_box(());
                }
                at += panel_words;
            }
        });
    }
}
