//! The forward transform of complex signals, of any length.

use super::block::{Block, RADICES};
use super::roots::{Roots, Table};
use crate::{Complex, Float, Result};

pub(super) enum Plan<T> {
    /// The length is a product of the [`RADICES`].
    Direct(Passes<T>),
    /// Bluestein's algorithm, which writes the transform as a convolution of a length that is such a
    /// product.
    Bluestein {
        passes: Passes<T>,
        /// `exp(-πik² / length)` for each `k` below the length.
        chirp: Table<T>,
        /// The conjugate spectrum of the conjugate chirp, divided by the convolution's length.
        filter: Table<T>,
    },
}

impl<T: Float> Plan<T> {
    pub(super) fn new(length: usize) -> Result<Self> {
        if radices(length).iter().product::<usize>() == length {
            return Passes::new(length).map(Self::Direct);
        }
        let least = 2 * length - 1;
        let candidates = [1, 3, 5].map(|odd| odd * least.div_ceil(odd).next_power_of_two());
        let period = candidates.into_iter().fold(usize::MAX, usize::min);
        let (passes, roots) = (Passes::new(period)?, Roots::new(2 * length));
        let square = |k: usize| ((k as u128).pow(2) % (2 * length as u128)) as usize;
        let chirp = Table::<T>::new(length, |k| roots.get(square(k)))?;

        let mut block = Block::new(period, 1)?;
        let [re, im] = &mut block.planes;
        for (k, value) in chirp.iter().enumerate() {
            for row in [k, (period - k) % period] {
                (re[row], im[row]) = (value.re, -value.im);
            }
        }
        passes.run(&mut block);
        let part = |plane: usize, k: usize| block.planes[plane][k].to_f64() / period as f64;
        let filter = Table::new(period, |k| Complex::new(part(0, k), -part(1, k)))?;
        Ok(Self::Bluestein { passes, chirp, filter })
    }

    /// The number of rows that a block needs.
    pub(super) fn rows(&self) -> usize {
        let (Self::Direct(passes) | Self::Bluestein { passes, .. }) = self;
        passes.roots.len()
    }

    /// Replaces the block's signals with their spectra.
    pub(super) fn run(&self, block: &mut Block<T>) {
        match self {
            Self::Direct(passes) => passes.run(block),
            Self::Bluestein { passes, chirp, filter } => {
                block.multiply(chirp, false);
                let padding = chirp.len() * block.width..filter.len() * block.width;
                block.planes.iter_mut().for_each(|plane| plane[padding.clone()].fill(T::ZERO));
                passes.run(block);
                // An inverse transform is a forward one between two conjugations.
                block.multiply(filter, true);
                passes.run(block);
                block.multiply(chirp, true);
            }
        }
    }
}

pub(super) struct Passes<T> {
    radices: Vec<usize>,
    roots: Table<T>,
}

impl<T: Float> Passes<T> {
    fn new(length: usize) -> Result<Self> {
        let roots = Roots::new(length);
        Ok(Self { radices: radices(length), roots: Table::new(length, |k| roots.get(k))? })
    }

    fn run(&self, block: &mut Block<T>) {
        let mut count = 1;
        for &radix in &self.radices {
            block.pass(radix, count, &self.roots);
            count *= radix;
        }
    }
}

/// The factors of `length` that are [`RADICES`].
fn radices(mut length: usize) -> Vec<usize> {
    let mut found = Vec::new();
    for radix in RADICES {
        while length.is_multiple_of(radix) {
            found.push(radix);
            length /= radix;
        }
    }
    found
}
