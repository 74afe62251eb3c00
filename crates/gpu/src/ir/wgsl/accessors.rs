//! The declaration of a shared array, a buffer or a table in WGSL, and the functions that access it.
//!
//! WGSL has no type under 32 bits, so a narrow element is changed atomically within its word.
//! WGSL has no atomic floats either, so those are stored as their bits.

use crate::ir::text::Text;
use crate::ir::{Array, Atomic, Element, Expression, Kind, Program, Space, Statement};

/// The WGSL type that an array is declared as an array of.
#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Plain(Kind),
    Atomic,
    /// Four words, for an array that is only accessed so. WGSL can't view one array as two types.
    Vector,
}

pub(super) struct Accessors {
    number: u32,
    array: Array,
    piece_bytes: u64,
    cell: Cell,
    /// The numbers of words that the program accesses at once.
    widths: Vec<u32>,
}

impl Accessors {
    pub(super) fn new(program: &Program, number: u32, array: Array) -> Self {
        let has_width = |width: &u32| {
            program.has(|statement| match *statement {
                Statement::LoadWords { array, count, .. } => (array, count) == (number, *width),
                Statement::StoreWords { array, ref words, .. } => {
                    (array, words.len() as u32) == (number, *width)
                }
                _ => false,
            })
        };
        let widths = Vec::from_iter([1, 2, 4].into_iter().filter(has_width));
        let loads =
            program.computes(|value| matches!(value, Expression::Load(from, _) if from == number));
        let stores =
            program.has(|statement| matches!(*statement, Statement::Store(to, ..) if to == number));
        let cell = match array.element {
            _ if array.is_atomic => Cell::Atomic,
            Element::Narrow(_) if stores => Cell::Atomic,
            _ if widths == [4] && !loads && !stores => Cell::Vector,
            element => Cell::Plain(element.kind()),
        };
        Self { number, array, piece_bytes: program.piece_bytes, cell, widths }
    }

    fn cell_bytes(&self) -> usize {
        if self.cell == Cell::Vector { 16 } else { self.array.element.bytes().max(4) }
    }

    pub(super) fn write(&self, text: &mut Text, binding: &mut usize) {
        let (Array { space, element, is_written, .. }, n) = (self.array, self.number);
        let cell = match self.cell {
            Cell::Plain(kind) => kind.to_string(),
            Cell::Atomic => "atomic<i32>".into(),
            Cell::Vector => "vec4<u32>".into(),
        };
        match space {
            Space::Local(_) => return,
            Space::Shared(len) => {
                let cells = (len as usize * element.bytes()).div_ceil(self.cell_bytes());
                text.line(format_args!("var<workgroup> a{n}_0: array<{cell}, {cells}>;"));
            }
            Space::Buffer(parts) | Space::Table(parts) => (0..parts).for_each(|part| {
                let access = if is_written { "read_write" } else { "read" };
                *binding += 1;
                text.line(format_args!(
                    "@group(0) @binding({binding}) var<storage, {access}> a{n}_{part}: array<{cell}>;"
                ));
            }),
        }
        if let Space::Table(_) = space {
            text.line(format_args!("var<private> member{n}: i32;"));
        }
        self.write_vector_accessors(text);
        if self.cell != Cell::Vector {
            self.write_element_accessors(text);
        }
    }

    /// Returns the expression that reads a cell as a `kind`.
    fn read(&self, cell: &str, kind: Kind) -> String {
        match self.cell {
            Cell::Atomic => format!("bitcast<{kind}>(atomicLoad(&{cell}))"),
            Cell::Plain(declared) if declared != kind => format!("bitcast<{kind}>({cell})"),
            _ => cell.to_owned(),
        }
    }

    /// Returns the statement that overwrites a cell with a `kind`.
    fn assign(&self, cell: &str, value: &str, kind: Kind) -> String {
        match self.cell {
            Cell::Atomic => format!("atomicStore(&{cell}, bitcast<i32>({value}));"),
            Cell::Plain(declared) if declared != kind => {
                format!("{cell} = bitcast<{declared}>({value});")
            }
            _ => format!("{cell} = {value};"),
        }
    }

    fn write_vector_accessors(&self, text: &mut Text) {
        let (n, is_whole) = (self.number, self.cell == Cell::Vector);
        for &width in &self.widths {
            self.function(text, format!("load{n}_{width}(i: i32) -> vec4<u32>"), |cell| {
                let word = |i| if i < width { self.read(&cell(i), Kind::U32) } else { "0u".into() };
                match is_whole {
                    true => format!("return {};", cell(0)),
                    false => format!("return vec4<u32>({});", [0, 1, 2, 3].map(word).join(", ")),
                }
            });
            if self.array.is_written {
                self.function(text, format!("store{n}_{width}(i: i32, x: vec4<u32>)"), |cell| {
                    match is_whole {
                        true => self.assign(&cell(0), "x", Kind::U32),
                        false => (0..width)
                            .map(|i| self.assign(&cell(i), &format!("x[{i}]"), Kind::U32))
                            .collect(),
                    }
                });
            }
        }
    }

    fn write_element_accessors(&self, text: &mut Text) {
        let (Array { element, is_written, is_atomic, .. }, n) = (self.array, self.number);
        let (kind, is_narrow) = (element.kind(), matches!(element, Element::Narrow(_)));
        self.function(text, format!("load{n}(i: i32) -> {kind}"), |cell| match is_narrow {
            true => format!("return ({} >> shift) & mask;", self.read(&cell(0), kind)),
            false => format!("return {};", self.read(&cell(0), kind)),
        });
        if is_written && (!is_narrow || self.cell == Cell::Atomic) {
            self.function(text, format!("store{n}(i: i32, x: {kind})"), |cell| match is_narrow {
                true => format!(
                    "atomicAnd(&{0}, i32(~(mask << shift))); atomicOr(&{0}, i32((x & mask) << shift));",
                    cell(0)
                ),
                false => self.assign(&cell(0), "x", kind),
            });
        }
        let ops = [Atomic::Add, Atomic::Min, Atomic::Max];
        for op in
            ops.into_iter().filter(|&op| is_atomic && (kind == Kind::I32 || op == Atomic::Add))
        {
            self.function(text, format!("atomic{op:?}{n}(i: i32, x: {kind}) -> {kind}"), |cell| match kind {
                Kind::I32 => format!("return atomic{op:?}(&{}, x);", cell(0)),
                _ => format!(
                    "var old = atomicLoad(&{0}); loop {{ \
                     let seen = atomicCompareExchangeWeak(&{0}, old, bitcast<i32>(bitcast<f32>(old) + x)); \
                     if (seen.exchanged) {{ break; }} old = seen.old_value; }} return bitcast<f32>(old);",
                    cell(0)
                ),
            });
        }
    }

    /// Emits one accessor. `body` is called for each piece of a buffer or member of a table. Its
    /// argument returns the expression for a cell there, counted from the one that holds element `i`.
    fn function(
        &self,
        text: &mut Text,
        signature: String,
        body: impl Fn(&dyn Fn(u32) -> String) -> String,
    ) {
        let (Array { space, element, .. }, n) = (self.array, self.number);
        let elements = self.cell_bytes() / element.bytes();
        text.line(format_args!("fn {signature} {{"));
        text.line(format_args!("let at = u32(i) / {elements}u;"));
        if let Element::Narrow(bits) = element {
            let mask = (1 << bits) - 1;
            text.line(format_args!(
                "let shift = u32(i) % {elements}u * {bits}u; let mask = {mask}u;"
            ));
        }
        let access =
            |part: u64, first: u64| body(&|later| format!("a{n}_{part}[at + {later}u - {first}u]"));
        match space {
            Space::Buffer(pieces) => (1..u64::from(pieces)).rev().for_each(|piece| {
                let first = piece * self.piece_bytes / self.cell_bytes() as u64;
                text.line(format_args!("if (at >= {first}u) {{ {} }} else", access(piece, first)));
            }),
            Space::Table(members) => (1..u64::from(members)).for_each(|member| {
                text.line(format_args!(
                    "if (member{n} == {member}) {{ {} }} else",
                    access(member, 0)
                ));
            }),
            Space::Local(_) | Space::Shared(_) => {}
        }
        text.line(format_args!("{{ {} }}", access(0, 0)));
        text.line("}");
    }
}
