//! A kernel as a small typed program, which is emitted as WGSL or CUDA C, or interpreted.
//!
//! Bounds checks, saturating casts and child launches are lowered to plain operations before a
//! target sees the program. So is whatever its [`Target`](crate::Target) lacks, such as
//! conversions of 16-bit floats.

mod cuda;
pub(crate) mod interpret;
pub(crate) mod scalar;
mod text;
mod wgsl;

use std::fmt::{self, Display};

use overdub_core::DType;

/// The type of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "only the macro names them")]
pub enum Kind {
    Bool,
    I32,
    U32,
    I64,
    F32,
    F64,
}

impl Kind {
    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::U32 | Self::I64)
    }

    pub(crate) fn bits(self) -> u32 {
        if matches!(self, Self::I64 | Self::F64) { 64 } else { 32 }
    }
}

/// Prints the type's name in Rust and WGSL.
impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["bool", "i32", "u32", "i64", "f32", "f64"][*self as usize])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub(crate) kind: Kind,
    pub(crate) source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    /// The bits of a constant. A float must be 0 or normal, since not every language has literals
    /// for the others.
    Constant(u64),
    /// The index of a word among the launch's parameters. A 64-bit value has its high half in the
    /// next word.
    Parameter(u32),
    Register(u32),
}

/// A built-in index that tells a thread its position in the grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Group,
    ThreadInGroup,
    ThreadInSubgroup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "only the macro names them")]
pub enum Unary {
    Neg,
    Not,
    Abs,
    IsNan,
    Floor,
    Sqrt,
    /// `1 / x`, which may be two units off in the last place, and 0 where `|x|` is over 2¹²⁶.
    FastRecip,
    Exp,
    Exp2,
    Log,
    Expm1,
    Log1p,
    Sin,
    Cos,
    Tanh,
    Erf,
}

/// A binary operation. Both operands have the same kind. Integer arithmetic wraps, and so does the
/// distance of a shift.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "only the macro names them")]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Pow,
    Max,
    And,
    Or,
    Xor,
    Shl,
    Shr,
    Eq,
    Lt,
    Le,
}

impl Binary {
    pub(crate) fn compares(self) -> bool {
        matches!(self, Self::Eq | Self::Lt | Self::Le)
    }

    /// Returns the operator as Rust, C and WGSL write it.
    pub(crate) fn symbol(self) -> &'static str {
        const SYMBOLS: [&str; 15] =
            ["+", "-", "*", "/", "%", "pow", "max", "&", "|", "^", "<<", ">>", "==", "<", "<="];
        SYMBOLS[self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Atomic {
    Add,
    Min,
    Max,
}

/// A computation of one value. It names an array by its position in [`Program::arrays`], and
/// indexes it by an `i32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Expression {
    Place(Place),
    Unary(Unary, Operand),
    Binary(Binary, Operand, Operand),
    /// The operands are a condition, the value if it is true, and the value if it is false.
    Select([Operand; 3]),
    /// Converts between numeric kinds. A float that is converted to an integer must be in range.
    Convert(Operand),
    Bitcast(Operand),
    Load(u32, Operand),
    /// Updates an element atomically and gives its old value. It takes an array, an index and a
    /// value.
    Atomic(Atomic, u32, Operand, Operand),
    SubgroupSum(Operand),
    /// The first operand, in the thread of this subgroup whose index is this thread's XOR the
    /// second. Every thread of the subgroup must take part.
    Shuffle(Operand, Operand),
    /// The word among the launch's parameters that has this index.
    Parameter(Operand),
    /// Rounds two `f32`s to a 16-bit type, as the low and the high half of a `u32`.
    Pack(DType, Operand, Operand),
    /// Converts the `f16` in the low half of a `u32` to an `f32`.
    Widen(Operand),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Statement {
    /// Sets a register, which only the rest of its block reads.
    Let(u32, Kind, Expression),
    /// Writes an element. It takes an array, an index and a value.
    Store(u32, Operand, Operand),
    /// Reads 1, 2 or 4 words into consecutive `u32` registers from `first`, starting at the element
    /// `index`. The access must be aligned to its size.
    LoadWords {
        first: u32,
        count: u32,
        array: u32,
        index: Operand,
    },
    /// Writes `u32`s, under the rules of `LoadWords`.
    StoreWords {
        array: u32,
        index: Operand,
        words: Vec<Operand>,
    },
    /// NVIDIA's `ldmatrix`, which reads four 8×8 matrices of 16-bit elements from shared memory.
    /// Thread `i` of a warp gives the index of row `i % 8` of matrix `i / 8`. In each of four
    /// registers from `first`, it gets two elements of one matrix or of its transpose: those from
    /// column `2 × (i % 4)` of row `i / 4`.
    LoadMatrices {
        first: u32,
        array: u32,
        index: Operand,
        is_transposed: bool,
    },
    /// NVIDIA's `mma.m16n8k16`, with which a warp computes `a × b + c` into four `f32` registers
    /// from `first`. The operands are a thread's four words of `a`, two words of `b` and four
    /// floats of `c`.
    MatrixProduct {
        first: u32,
        dtype: DType,
        operands: Vec<Operand>,
    },
    /// Makes a table stand for one of its buffers. All of a group's threads must choose the same.
    Choose {
        array: u32,
        member: Operand,
    },
    If(Operand, Vec<Statement>, Vec<Statement>),
    Loop(Vec<Statement>),
    Break,
    Continue,
    Barrier,
}

/// How an array holds its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Element {
    /// The low 8 or 16 bits of a `u32`.
    Narrow(u32),
    Whole(Kind),
}

impl Element {
    pub(crate) fn kind(self) -> Kind {
        match self {
            Self::Narrow(_) => Kind::U32,
            Self::Whole(kind) => kind,
        }
    }

    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::Narrow(bits) => bits as usize / 8,
            Self::Whole(kind) => kind.bits() as usize / 8,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Space {
    /// An array of this length that is private to a thread. It starts as zeros.
    Local(u32),
    /// An array of this length that a group's threads share.
    Shared(u32),
    /// The launch's next buffer, bound in this many pieces.
    Buffer(u32),
    /// This many of the launch's next buffers, each in one piece. A group [chooses](Statement::Choose)
    /// one.
    Table(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Array {
    pub(crate) space: Space,
    pub(crate) element: Element,
    pub(crate) is_written: bool,
    pub(crate) is_atomic: bool,
}

/// A kernel, specialised for one [`Target`](crate::Target). Equal programs need compiling only once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    pub(crate) name: &'static str,
    pub(crate) group_size: u32,
    /// The number of 32-bit words in a launch's parameters. The first word is the number of groups.
    pub(crate) parameters: u32,
    pub(crate) registers: u32,
    /// The size in bytes of each piece, when a buffer is bound in several. It is a power of two.
    pub(crate) piece_bytes: u64,
    pub(crate) arrays: Vec<Array>,
    pub(crate) body: Vec<Statement>,
}

/// How a [`Program`] uses one of a launch's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Binding {
    /// Whether the program writes to the buffer.
    pub is_written: bool,
    /// The number of pieces that the buffer is bound in. All but the last have the target's
    /// `piece_bytes`.
    pub pieces: usize,
}

impl Program {
    /// Returns the name of the kernel's Rust function, or of its op.
    pub fn name(&self) -> &str {
        self.name
    }

    /// Returns the number of threads in each group.
    pub fn group_size(&self) -> usize {
        self.group_size as usize
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        let bytes = |array: &Array| match array.space {
            Space::Shared(len) => len as usize * array.element.bytes(),
            _ => 0,
        };
        self.arrays.iter().map(bytes).sum()
    }

    /// Returns a binding for each buffer of a launch, in order.
    pub fn bindings(&self) -> impl Iterator<Item = Binding> {
        self.arrays.iter().flat_map(|&Array { space, is_written, .. }| {
            let (buffers, pieces) = match space {
                Space::Buffer(pieces) => (1, pieces as usize),
                Space::Table(members) => (members as usize, 1),
                Space::Local(_) | Space::Shared(_) => (0, 0),
            };
            std::iter::repeat_n(Binding { is_written, pieces }, buffers)
        })
    }

    pub(crate) fn accesses_vectors(&self) -> bool {
        self.has(|line| matches!(line, Statement::LoadWords { .. } | Statement::StoreWords { .. }))
    }

    pub(crate) fn shuffles(&self) -> bool {
        self.computes(|value| matches!(value, Expression::Shuffle(..)))
    }

    pub(crate) fn converts_halves(&self) -> bool {
        self.computes(|value| matches!(value, Expression::Pack(..) | Expression::Widen(_)))
    }

    fn multiplies_matrices(&self) -> bool {
        self.has(|statement| matches!(statement, Statement::MatrixProduct { .. }))
    }

    /// Whether any statement passes a test.
    fn has(&self, test: impl Fn(&Statement) -> bool) -> bool {
        fn within(block: &[Statement], test: &dyn Fn(&Statement) -> bool) -> bool {
            block.iter().any(|statement| match statement {
                Statement::If(_, then, otherwise) => within(then, test) || within(otherwise, test),
                Statement::Loop(body) => within(body, test),
                other => test(other),
            })
        }
        within(&self.body, &test)
    }

    /// Whether any expression passes a test.
    fn computes(&self, test: impl Fn(Expression) -> bool) -> bool {
        self.has(|statement| matches!(*statement, Statement::Let(.., value) if test(value)))
    }
}
