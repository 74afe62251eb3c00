//! Operators on the bits of integers.

use overdub_core::{Result, Tensor, ensure};

use super::{Operator, Setup, one, op};

pub(super) const OPERATORS: &[Operator] = &[
    op("BitwiseAnd", 18, 2..=2, |_| one(|x| integers(&x[0])? & &x[1])),
    op("BitwiseOr", 18, 2..=2, |_| one(|x| integers(&x[0])? | &x[1])),
    op("BitwiseXor", 18, 2..=2, |_| one(|x| integers(&x[0])? ^ &x[1])),
    op("BitwiseNot", 18, 1..=1, |_| one(|x| integers(&x[0]).and_then(|x| !x))),
    op("BitShift", 11, 2..=2, |node| match node.required("direction", Setup::text).as_str() {
        "LEFT" => one(|x| &x[0] << &x[1]),
        other => {
            if other != "RIGHT" {
                node.refuse(format_args!("`direction` \"{other}\""));
            }
            one(|x| &x[0] >> &x[1])
        }
    }),
    op("BitCast", 26, 1..=1, |node| {
        let code = node.required("to", Setup::int);
        let dtype = node.dtype(code);
        one(move |x| {
            let from = x[0].dtype();
            ensure!(from.size() == dtype.size(), DType, "{from} and {dtype} differ in width");
            x.place(&Tensor::from_bytes(&x[0].to_bytes()?, dtype, x[0].shape())?)
        })
    }),
];

fn integers(x: &Tensor) -> Result<&Tensor> {
    let dtype = x.dtype();
    ensure!(dtype.is_integer(), DType, "it takes integers, not {dtype}");
    Ok(x)
}
