//! Emits a program as WGSL.

mod accessors;

use accessors::Accessors;

use super::scalar::Bits;
use super::text::{Dialect, Text};
use super::{Binary, Expression, Kind, Operand, Place, Program, Source, Space, Statement, Unary};

impl Program {
    /// Returns a WGSL module with the entry point `main`. It uses `naga`'s dialect for 64-bit types
    /// and subgroups.
    ///
    /// Binding 0 is the parameters, as a uniform buffer that is padded to 16 bytes, and the pieces
    /// of the [`bindings`](Self::bindings) follow. The groups may be dispatched as a 2D grid, in
    /// which any surplus groups return at once.
    pub fn wgsl(&self) -> String {
        let (mut text, mut binding) = (Text::default(), 0);
        let declares = |wanted| {
            self.has(|statement| matches!(*statement, Statement::Let(_, kind, _) if kind == wanted))
        };
        let has_f64 = declares(Kind::F64)
            || self.arrays.iter().any(|array| array.element.kind() == Kind::F64);
        if has_f64 {
            text.line("enable wgpu_f64;");
            // The sign is masked off because, on NVIDIA's GPUs, `abs` leaves a NaN's sign as it is.
            text.line("fn nan_f64(x: f64) -> bool {");
            text.line("  return (bitcast<i64>(x) & 0x7fffffffffffffffli) > 0x7ff0000000000000li;");
            text.line("}");
        }
        // A shader compiler may assume that there are no NaNs, so we detect them by their bits.
        text.line(
            "fn nan_f32(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }",
        );
        let rows = self.parameters.div_ceil(4);
        text.line(format_args!("@group(0) @binding(0) var<uniform> p: array<vec4<u32>, {rows}>;"));
        for (number, &array) in self.arrays.iter().enumerate() {
            Accessors::new(self, number as u32, array).write(&mut text, &mut binding);
        }
        text.line(format_args!("@compute @workgroup_size({})", self.group_size));
        text.line("fn main(");
        text.line("  @builtin(workgroup_id) id: vec3<u32>,");
        text.line("  @builtin(num_workgroups) count: vec3<u32>,");
        text.line("  @builtin(local_invocation_index) thread: u32,");
        if self.computes(|value| value == Expression::Place(Place::ThreadInSubgroup)) {
            text.line("  @builtin(subgroup_invocation_id) lane: u32,");
        }
        text.line(") {");
        text.line("let group = id.y * count.x + id.x;");
        text.line("if (group >= p[0].x) { return; }");
        for (number, array) in self.arrays.iter().enumerate() {
            match (array.space, array.element.kind()) {
                (Space::Local(1), kind) => text.line(format_args!("var a{number}: {kind};")),
                (Space::Local(len), kind) => {
                    text.line(format_args!("var a{number}: array<{kind}, {len}>;"))
                }
                _ => {}
            }
        }
        text.block(&self.body, &Wgsl(self));
        text.line("}");
        text.text
    }
}

/// Zero-extends a `u32` to an `i64`. For Vulkan, `naga` would sign-extend a plain conversion.
fn widened(word: &str) -> String {
    format!("(i64({word}) & 0xffffffffli)")
}

struct Wgsl<'a>(&'a Program);

impl Wgsl<'_> {
    /// Returns the expression for an element of a thread-local array, or `None` for any other
    /// array.
    fn local(&self, array: u32, index: &str) -> Option<String> {
        match self.0.arrays[array as usize].space {
            Space::Local(1) => Some(format!("a{array}")),
            Space::Local(_) => Some(format!("a{array}[{index}]")),
            _ => None,
        }
    }

    fn binary(&self, op: Binary, a: Operand, b: Operand) -> String {
        let (x, y, symbol) = (self.operand(a), self.operand(b), op.symbol());
        match op {
            Binary::Pow => format!("pow({x}, {y})"),
            Binary::Shl | Binary::Shr => match (b.source, u64::from(a.kind.bits() - 1)) {
                (Source::Constant(bits), mask) => format!("{x} {symbol} {}u", bits & mask),
                (_, mask) => format!("{x} {symbol} (u32({y}) & {mask}u)"),
            },
            Binary::Xor if a.kind == Kind::Bool => format!("{x} != {y}"),
            _ if op.compares() && a.kind.is_float() => {
                let unknown = [(a, &x), (b, &y)]
                    .into_iter()
                    .filter(|(operand, _)| !matches!(operand.source, Source::Constant(_)));
                let guards =
                    unknown.map(|(operand, name)| format!(" & !nan_{}({name})", operand.kind));
                format!("({x} {symbol} {y}){}", String::from_iter(guards))
            }
            _ => format!("{x} {symbol} {y}"),
        }
    }
}

impl Dialect for Wgsl<'_> {
    fn operand(&self, Operand { kind, source }: Operand) -> String {
        match source {
            Source::Register(register) => format!("r{register}"),
            Source::Constant(bits) => match kind {
                Kind::Bool => bool::of(bits).to_string(),
                Kind::I32 => format!("i32({})", i32::of(bits)),
                Kind::U32 => format!("{bits}u"),
                Kind::I64 if i64::of(bits) == i64::MIN => format!("({}li - 1li)", -i64::MAX),
                Kind::I64 => format!("({}li)", i64::of(bits)),
                Kind::F32 => format!("({:e}f)", f32::of(bits)),
                Kind::F64 => format!("({:e}lf)", f64::of(bits)),
            },
            Source::Parameter(first) => {
                let word = |at: u32| format!("p[{}][{}]", at / 4, at % 4);
                let wide =
                    || format!("(i64({}) << 32u) | {}", word(first + 1), widened(&word(first)));
                match kind {
                    Kind::Bool => format!("({} != 0u)", word(first)),
                    Kind::I64 | Kind::F64 => format!("bitcast<{kind}>({})", wide()),
                    _ => format!("bitcast<{kind}>({})", word(first)),
                }
            }
        }
    }

    fn define(&self, register: u32, kind: Kind, expression: Expression) -> String {
        let of = |operand| self.operand(operand);
        let value = match expression {
            Expression::Place(place) => {
                format!("i32({})", ["group", "thread", "lane"][place as usize])
            }
            Expression::Unary(Unary::Neg, x) if kind == Kind::U32 => format!("0u - {}", of(x)),
            Expression::Unary(Unary::Neg, x) => format!("-{}", of(x)),
            Expression::Unary(Unary::Not, x) if kind == Kind::Bool => format!("!{}", of(x)),
            Expression::Unary(Unary::Not, x) => format!("~{}", of(x)),
            Expression::Unary(Unary::IsNan, x) => format!("nan_{}({})", x.kind, of(x)),
            Expression::Unary(Unary::FastRecip, x) => format!("1 / {}", of(x)),
            Expression::Unary(op, x) => format!("{}({})", format!("{op:?}").to_lowercase(), of(x)),
            Expression::Binary(op, a, b) => self.binary(op, a, b),
            Expression::Select([holds, a, b]) => {
                format!("select({}, {}, {})", of(b), of(a), of(holds))
            }
            Expression::Convert(x) if (x.kind, kind) == (Kind::U32, Kind::I64) => widened(&of(x)),
            Expression::Convert(x) => format!("{kind}({})", of(x)),
            Expression::Bitcast(x) => format!("bitcast<{kind}>({})", of(x)),
            Expression::Load(array, index) => self
                .local(array, &of(index))
                .unwrap_or_else(|| format!("load{array}({})", of(index))),
            Expression::Atomic(op, array, index, x) => {
                format!("atomic{op:?}{array}({}, {})", of(index), of(x))
            }
            Expression::SubgroupSum(x) => format!("subgroupAdd({})", of(x)),
            Expression::Shuffle(x, mask) => {
                format!("subgroupShuffleXor({}, u32({}))", of(x), of(mask))
            }
            Expression::Parameter(index) => {
                format!("bitcast<{kind}>(p[{0} / 4][{0} % 4])", of(index))
            }
            Expression::Pack(..) | Expression::Widen(_) => unreachable!("only CUDA has these"),
        };
        format!("let r{register} = {value};")
    }

    fn statement(&self, statement: &Statement) -> String {
        let of = |operand| self.operand(operand);
        match *statement {
            Statement::Store(array, index, value) => match self.local(array, &of(index)) {
                Some(element) => format!("{element} = {};", of(value)),
                None => format!("store{array}({}, {});", of(index), of(value)),
            },
            Statement::LoadWords { first, count, array, index } => {
                let each = (0..count).map(|i| format!(" let r{} = v{first}[{i}];", first + i));
                let all = format!("let v{first} = load{array}_{count}({});", of(index));
                all + &String::from_iter(each)
            }
            Statement::StoreWords { array, index, ref words } => {
                let all = (0..4).map(|i| words.get(i).map_or("0u".into(), |&word| of(word)));
                let all = Vec::from_iter(all).join(", ");
                format!("store{array}_{}({}, vec4<u32>({all}));", words.len(), of(index))
            }
            Statement::Choose { array, member } => format!("member{array} = {};", of(member)),
            Statement::Barrier => "workgroupBarrier();".into(),
            _ => unreachable!("WGSL has no {statement:?}"),
        }
    }
}
