//! The ops that are one of a family of functions, with their names and their CPU kernels.

use overdub_kernels::{elementwise, reduce};

macro_rules! families {
    ($(
        $(#[$doc:meta])*
        $family:ident in $module:ident { $($(#[$about:meta])* $member:ident = $name:literal,)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $family {
            $($(#[$about])* $member,)*
        }

        impl $family {
            pub(crate) fn label(self) -> &'static str {
                match self {
                    $(Self::$member => $name,)*
                }
            }

            #[inline]
            pub(crate) fn kernel(self) -> $module::$family {
                match self {
                    $(Self::$member => $module::$family::$member,)*
                }
            }
        }
    )*};
}

families! {
    /// An element-wise function of one input of numbers. Integers wrap.
    Unary in elementwise {
        /// `-x`.
        Neg = "neg",
        /// `|x|`.
        Abs = "abs",
        /// -1, 0 or 1, and 0 for NaN.
        Sign = "sign",
        /// `max(x, 0)`, which keeps NaN. It is a composite op.
        Relu = "relu",
    }

    /// An element-wise function of two inputs, which broadcast. Integers wrap.
    Binary in elementwise {
        /// `a + b`.
        Add = "add",
        /// `a - b`.
        Sub = "sub",
        /// `a × b`.
        Mul = "mul",
        /// `a / b`, of floats.
        Div = "div",
        /// `aᵇ`, of floats.
        Pow = "pow",
        /// `a / b`, rounded towards zero. An integer divisor of 0 is an error.
        Quotient = "quotient",
        /// The remainder of `Quotient`, which has the sign of `a`. An integer divisor of 0 is an
        /// error.
        Rem = "rem",
        /// The larger, or NaN if either is.
        Maximum = "maximum",
        /// The smaller, or NaN if either is.
        Minimum = "minimum",
        /// 0 where `b ≤ 0`, and `a` elsewhere, which is ReLU's gradient. It is a composite op.
        Gate = "relu_grad",
    }

    /// An element-wise comparison of two inputs, which broadcast. Only `Ne` holds for NaN.
    Compare in elementwise {
        /// `a = b`.
        Eq = "eq",
        /// `a ≠ b`.
        Ne = "ne",
        /// `a < b`.
        Lt = "lt",
        /// `a ≤ b`.
        Le = "le",
    }

    /// How a [`Reduce`](super::Reduce) combines elements.
    Reduction in reduce {
        /// Their sum.
        Sum = "sum",
        /// Their product.
        Prod = "prod",
        /// The largest, or NaN if there is one.
        Max = "max",
        /// The smallest, or NaN if there is one.
        Min = "min",
    }

    /// What a [`Locate`](super::Locate) looks for.
    Extreme in reduce {
        /// The largest element.
        Max = "argmax",
        /// The smallest element.
        Min = "argmin",
    }
}
