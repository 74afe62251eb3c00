//! Trigonometry, special functions, bits, running results, selection and sampling.

use overdub_core::random;

use super::*;

const INTEGERS: &[DType] = NUMBERS.split_at(4).0;

fn trigonometry(x: &[Tensor]) -> Result<Tensor> {
    let (x, within_one, above_one) = (&x[0], (x[0].tanh()? * 0.7)?, (x[0].abs()? + 1.5)?);
    let bounded = [Tensor::tan, Tensor::asin, Tensor::acos, Tensor::atanh].map(|f| f(&within_one));
    joined(bounded.into_iter().chain([x.sinh(), x.cosh(), x.asinh(), above_one.acosh()]))
}

fn chosen(x: &[Tensor]) -> Result<Tensor> {
    joined([x[0].top_k(1, 3), x[0].bottom_k(1, 40), x[0].top_k(0, 2)].map(|pair| Ok(pair?.1)))
}

#[rustfmt::skip]
pub(super) const CASES: &[Case] = cases! {
    "trigonometry": MIXED, [Any(&[40])], trigonometry;
    "atan2 and hypot": F32, [Any(&[7, 1]), Any(&[9])], |x| joined([x[0].atan2(&x[1]), x[0].hypot(&x[1])]);
    "special angles": F32, [Row, Column], |x| x[0].atan2(&x[1]);
    "erfc and its inverse": F32, [Any(&[20])], |x| joined([x[0].erfc(), (x[0].tanh()? * 0.7)?.erfinv()]);
    "gamma functions": F32, [Positive(&[20])], |x| joined([x[0].lgamma(), x[0].digamma()]);
    "log_cosh and gelu_sigmoid": F32, [Any(&[40])], |x| joined([x[0].log_cosh(), x[0].gelu_sigmoid()]);
    "bits": INTEGERS, [Any(&[5, 1]), Any(&[6])], |x| joined([&x[0] & &x[1], &x[0] | &x[1], &x[0] ^ &x[1], &x[0] << &x[1], &x[0] >> &x[1]]);
    "wide bits": F32, [Indices(&[20], 1 << 62), Indices(&[20], 66)], |x| joined([!&x[0] ^ &x[0].flip(0)?, &x[0] << &x[1], !&x[0] >> &x[1]]);
    "running results": F32, [Ties(&[3, 9])], |x| joined([x[0].cumprod(1), x[0].logcumsumexp(1), x[0].cummax(1).map(|pair| pair.0)]);
    "top_k": F32, [Ties(&[3, 150])], chosen;
    "unique": F32, [Ties(&[5, 6])], |x| x[0].unique().and_then(|(_, inverse, counts)| joined([Ok(inverse), Ok(counts)]));
    "scatter_max": F32, [Ties(&[3, 9]), Indices(&[3, 9], 5)], |x| x[0].scatter_max(1, &x[1], 5);
    "permutation": F32, [Any(&[3, 11])], |x| x[0].index_select(1, &random::permutation(11)?.to(x[0].device())?);
    "multinomial": F32, [Positive(&[3, 11])], |x| joined([true, false].map(|replacement| random::multinomial(&x[0], 7, replacement)));
};
