//! A kernel as a small typed program, which is emitted as WGSL or CUDA C, or interpreted.
//!
//! The IR has only operations that behave alike on every target. Bounds checks, 16-bit floats,
//! saturating casts and child launches are all lowered to them before a target sees the program.

mod cuda;
pub(crate) mod interpret;
pub(crate) mod scalar;
mod wgsl;

use std::fmt::{self, Display, Write};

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
    Exp,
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
        ["+", "-", "*", "/", "%", "pow", "&", "|", "^", "<<", ">>", "==", "<", "<="][self as usize]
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
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Statement {
    /// Sets a register, which only the rest of its block reads.
    Let(u32, Kind, Expression),
    /// Writes an element. It takes an array, an index and a value.
    Store(u32, Operand, Operand),
    If(Operand, Vec<Statement>, Vec<Statement>),
    Loop(Vec<Statement>),
    Break,
    Continue,
    Barrier,
}

/// Returns the statements of `block` up to and including its first `Break` or `Continue`.
fn reachable(block: &[Statement]) -> &[Statement] {
    let jump = block
        .iter()
        .position(|statement| matches!(statement, Statement::Break | Statement::Continue));
    &block[..jump.map_or(block.len(), |jump| jump + 1)]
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

    /// Returns a binding for each buffer of a launch, in order.
    pub fn bindings(&self) -> impl Iterator<Item = Binding> {
        self.arrays.iter().filter_map(|&Array { space, is_written, .. }| match space {
            Space::Buffer(pieces) => Some(Binding { is_written, pieces: pieces as usize }),
            _ => None,
        })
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
}

/// Source text, indented by its braces.
#[derive(Default)]
struct Text {
    text: String,
    depth: usize,
}

impl Text {
    fn line(&mut self, line: impl Display) {
        let line = line.to_string();
        self.depth -= usize::from(line.starts_with('}'));
        _ = writeln!(self.text, "{:1$}{line}", "", 2 * self.depth);
        self.depth += usize::from(line.ends_with('{'));
    }

    /// Emits a block of statements. Control flow is written the same way in CUDA C and WGSL.
    fn block(&mut self, block: &[Statement], language: &impl Dialect) {
        for statement in reachable(block) {
            match *statement {
                Statement::If(condition, ref then, ref otherwise) => {
                    self.line(format_args!("if ({}) {{", language.operand(condition)));
                    self.block(then, language);
                    if !otherwise.is_empty() {
                        self.line("} else {");
                        self.block(otherwise, language);
                    }
                    self.line("}");
                }
                Statement::Loop(ref body) => {
                    self.line("for (;;) {");
                    self.block(body, language);
                    self.line("}");
                }
                Statement::Break => self.line("break;"),
                Statement::Continue => self.line("continue;"),
                Statement::Barrier => self.line(language.barrier()),
                Statement::Let(register, kind, expression) => {
                    self.line(language.define(register, kind, expression));
                }
                Statement::Store(array, index, value) => {
                    let [index, value] = [index, value].map(|operand| language.operand(operand));
                    self.line(language.store(array, &index, &value));
                }
            }
        }
    }
}

/// The syntax that differs between CUDA C and WGSL.
trait Dialect {
    fn operand(&self, operand: Operand) -> String;
    fn define(&self, register: u32, kind: Kind, expression: Expression) -> String;
    fn store(&self, array: u32, index: &str, value: &str) -> String;
    fn barrier(&self) -> &'static str;
}
