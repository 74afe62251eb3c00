//! Packing small codes into bytes, and unpacking them.
//!
//! The codes of a group are the digits of one number. The numbers' bits follow each other along an
//! axis. Both digits and bits start with the least significant.

use overdub_core::{DType, Result, Tensor, ensure};

use super::call;
use super::host::{Elements, written};
use super::{Call, Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("Pack", 29, 1..=1, |node| {
        node.among("output_type", &[2]);
        let packing = Packing::of(node);
        one(move |x| packing.by_rows(x, |count| Ok(packing.bytes_for(count)), Packing::pack))
    }),
    op("Unpack", 29, 2..=2, |node| {
        let packing = Packing::of(node);
        one(move |x| {
            let count = call::sizes(&[x.scalar(1)?.unwrap_or_default()])?[0];
            let checked = |bytes: usize| {
                let needed = packing.bytes_for(count);
                ensure!(bytes == needed, Invalid, "{count} codes take {needed} bytes, not {bytes}");
                Ok(count)
            };
            packing.by_rows(x, checked, Packing::unpack)
        })
    })
    .settings_from(1),
];

#[derive(Clone, Copy)]
struct Packing {
    axis: i64,
    radix: u64,
    /// The number of codes in a group.
    group: usize,
    /// The number of bits that a group takes.
    width: usize,
}

impl Packing {
    fn of(node: &mut Setup<'_>) -> Self {
        let (radix, group) = match ["bits", "radix", "group_size"].map(|name| node.count(name)) {
            [Some(bits @ 1..=8), None, None] => (1 << bits, 1),
            [None, Some(radix @ 2..=256), Some(group)] => (radix as u64, group),
            _ => (0, 1),
        };
        let numbers = (radix as i64).checked_pow(group as u32).filter(|&numbers| numbers > 1);
        if numbers.is_none() {
            node.refuse("neither `bits` from 1 to 8, nor a `radix` and a `group_size` in range");
        }
        let width = numbers.map_or(0, |numbers| (numbers - 1).ilog2() as usize + 1);
        Self { axis: node.int("axis").unwrap_or(-1), radix, group, width }
    }

    fn bytes_for(self, codes: usize) -> usize {
        codes.div_ceil(self.group).saturating_mul(self.width).div_ceil(8)
    }

    /// Runs `convert` on each row along the axis. `resize` computes an output row's length from an
    /// input row's.
    fn by_rows(
        self,
        x: &Call<'_>,
        resize: impl Fn(usize) -> Result<usize>,
        convert: fn(Self, &[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Tensor> {
        ensure!(x[0].dtype() == DType::U8, DType, "it takes u8, not {}", x[0].dtype());
        let axis = call::axis(self.axis, x[0].rank())?;
        let (rows, old) = (x[0].transpose(axis, -1)?, x[0].size(axis)?);
        let (elements, new) = (Elements::of(&rows, DType::U8)?, resize(old)?);
        let shape = call::resized(rows.shape(), rows.rank() - 1, new);
        let converted = written(&shape, x.device, |out: &mut [u8]| {
            let mut pairs = elements.get()?.chunks(old.max(1)).zip(out.chunks_mut(new.max(1)));
            pairs.try_for_each(|(row, out)| convert(self, row, out))
        });
        converted?.transpose(axis, -1)
    }

    fn pack(self, codes: &[u8], bytes: &mut [u8]) -> Result<()> {
        let is_in_range = codes.iter().all(|&code| u64::from(code) < self.radix);
        ensure!(is_in_range, Invalid, "the codes must be below {}", self.radix);
        bytes.fill(0);
        for (index, digits) in codes.chunks(self.group).enumerate() {
            let number =
                digits.iter().rfold(0, |high, &digit| high * self.radix + u64::from(digit));
            for (bit, place) in (0..self.width).zip(index * self.width..) {
                bytes[place / 8] |= (((number >> bit) & 1) as u8) << (place % 8);
            }
        }
        Ok(())
    }

    fn unpack(self, bytes: &[u8], codes: &mut [u8]) -> Result<()> {
        for (index, digits) in codes.chunks_mut(self.group).enumerate() {
            let mut number = 0;
            for (bit, place) in (0..self.width).zip(index * self.width..) {
                number |= u64::from((bytes[place / 8] >> (place % 8)) & 1) << bit;
            }
            let is_in_range = number < self.radix.pow(self.group as u32);
            ensure!(is_in_range, Invalid, "{number} is no group of {} codes", self.group);
            for digit in digits {
                (*digit, number) = ((number % self.radix) as u8, number / self.radix);
            }
        }
        Ok(())
    }
}
