//! Emits a program as CUDA C that needs no header.

use super::scalar::Bits;
use super::text::{Dialect, Text};
use super::{Binary, Element, Expression, Kind, Operand, Program, Source, Space, Statement, Unary};

/// The types through which vectors are accessed, and in which tables of buffers are passed.
const TYPES: &str = "\
template <int N> struct alignas(4 * N) Words { unsigned words[N]; };
template <typename T, int N> struct Table { T* members[N]; };";

/// Without this qualifier, each thread may copy a whole argument to its stack in order to index it.
const INDEXED: &str = "\
#if __CUDA_ARCH__ >= 700 && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1107
#define INDEXED const __grid_constant__
#else
#define INDEXED
#endif";

/// A kernel with this much shared memory has few groups at a time, so saving registers gains it nothing.
const ROOMY_SHARED_BYTES: usize = 24 << 10;

/// The instructions that C has no syntax for, in inline PTX.
const INTRINSICS: &str = include_str!("intrinsics.cu");

/// Sums across a warp: by a butterfly reduction if all its threads are active, and otherwise one
/// active thread at a time.
const SUBGROUP_SUM: &str = "\
template <typename T> __device__ T subgroup_sum(T x) {
  unsigned members = __activemask();
  T sum = members == ~0u ? x : T(0);
  if (members == ~0u) for (int bit = 16; bit; bit /= 2) sum += __shfl_xor_sync(members, sum, bit);
  else for (unsigned rest = members; rest; rest &= rest - 1) sum += __shfl_sync(members, x, __ffs(rest) - 1);
  return sum;
}";

impl Program {
    /// Returns the name of the kernel's function in CUDA C, which is what profilers show.
    pub fn cuda_name(&self) -> String {
        format!("{}_kernel", self.name.replace(|c: char| !c.is_ascii_alphanumeric(), "_"))
    }

    /// Returns CUDA C source that defines [one function](Self::cuda_name), whose grid has one dimension.
    /// It takes the parameters as one struct of words, and then a pointer for each of the
    /// [`bindings`](Self::bindings). Some pointers come as a struct of several: see
    /// [`cuda_arguments`](Self::cuda_arguments).
    pub fn cuda_c(&self) -> String {
        let mut text = Text::default();
        text.line(TYPES);
        if self.computes(|value| matches!(value, Expression::SubgroupSum(_))) {
            text.line(SUBGROUP_SUM);
        }
        if self.converts_halves() || self.multiplies_matrices() {
            text.line(INTRINSICS);
        }
        let has_tables = self.arrays.iter().any(|array| matches!(array.space, Space::Table(_)));
        let indexes =
            has_tables || self.computes(|value| matches!(value, Expression::Parameter(_)));
        if indexes {
            text.line(INDEXED);
        }
        let arrays = || self.arrays.iter().enumerate();
        let pointee = |array: &super::Array| {
            format!("{}{}", if array.is_written { "" } else { "const " }, element(array.element))
        };
        text.line(format_args!("struct Parameters {{ unsigned words[{}]; }};", self.parameters));
        let buffers = String::from_iter(arrays().map(|(number, array)| match array.space {
            Space::Buffer(_) => format!(", {}* __restrict__ a{number}", pointee(array)),
            Space::Table(members) => {
                format!(", INDEXED Table<{}, {members}> t{number}", pointee(array))
            }
            Space::Local(_) | Space::Shared(_) => String::new(),
        }));
        text.line(format_args!(
            "extern \"C\" __global__ void __launch_bounds__({}{}) {}({}Parameters p{buffers}) {{",
            self.group_size,
            if self.shared_bytes() >= ROOMY_SHARED_BYTES { ", 1" } else { "" },
            self.cuda_name(),
            if indexes { "INDEXED " } else { "" },
        ));
        for (number, array) in arrays() {
            let name = element(array.element);
            match array.space {
                Space::Local(len) => text.line(format_args!("{name} a{number}[{len}] = {{}};")),
                Space::Shared(len) => {
                    text.line(format_args!("alignas(16) __shared__ {name} a{number}[{len}];"))
                }
                Space::Table(_) => text.line(format_args!("{}* a{number};", pointee(array))),
                Space::Buffer(_) => {}
            }
        }
        text.block(&self.body, &Cuda);
        text.line("}");
        text.text
    }

    /// Returns the number of pointers in each of the function's arguments after the first.
    pub fn cuda_arguments(&self) -> impl Iterator<Item = usize> {
        self.arrays.iter().filter_map(|array| match array.space {
            Space::Buffer(_) => Some(1),
            Space::Table(members) => Some(members as usize),
            Space::Local(_) | Space::Shared(_) => None,
        })
    }
}

fn name(kind: Kind) -> &'static str {
    ["bool", "int", "unsigned", "long long", "float", "double"][kind as usize]
}

fn element(element: Element) -> &'static str {
    match element {
        Element::Narrow(8) => "unsigned char",
        Element::Narrow(_) => "unsigned short",
        Element::Whole(kind) => name(kind),
    }
}

/// Casts `value` to the unsigned type of the same width, for which C defines overflow.
fn unsigned(kind: Kind, value: &str) -> String {
    format!("(unsigned{}){value}", if kind == Kind::I64 { " long long" } else { "" })
}

fn bitcast(from: Kind, to: Kind, value: &str) -> String {
    match (from, to) {
        (Kind::F32, _) => format!("__float_as_int({value})"),
        (Kind::F64, _) => format!("__double_as_longlong({value})"),
        (_, Kind::F32) => format!("__int_as_float({value})"),
        (_, Kind::F64) => format!("__longlong_as_double({value})"),
        _ => format!("({})({value})", name(to)),
    }
}

struct Cuda;

impl Dialect for Cuda {
    fn operand(&self, Operand { kind, source }: Operand) -> String {
        match source {
            Source::Register(register) => format!("r{register}"),
            Source::Constant(bits) => match kind {
                Kind::F32 => format!("({:e}f)", f32::of(bits)),
                Kind::F64 => format!("({:e})", f64::of(bits)),
                _ => format!("({}){bits}ull", name(kind)),
            },
            Source::Parameter(at) if kind.bits() == 64 => {
                let words =
                    format!("(unsigned long long)p.words[{}] << 32 | p.words[{at}]", at + 1);
                bitcast(Kind::I64, kind, &words)
            }
            Source::Parameter(at) => bitcast(Kind::U32, kind, &format!("p.words[{at}]")),
        }
    }

    fn define(&self, register: u32, kind: Kind, expression: Expression) -> String {
        let (of, suffix) =
            (|operand| self.operand(operand), if kind == Kind::F32 { "f" } else { "" });
        let value = match expression {
            Expression::Place(place) => {
                ["blockIdx.x", "threadIdx.x", "threadIdx.x % 32"][place as usize].into()
            }
            Expression::Unary(op, x) => match (op, of(x)) {
                (Unary::Neg, x) if kind.is_float() => format!("-{x}"),
                (Unary::Neg, x) => format!("0 - {}", unsigned(kind, &x)),
                (Unary::Not, x) => format!("{}{x}", if kind == Kind::Bool { "!" } else { "~" }),
                (Unary::Abs, x) if kind.is_float() => format!("fabs{suffix}({x})"),
                (Unary::Abs, x) => {
                    format!("{x} > 0 || {} ? {x} : 0 - {}", kind == Kind::U32, unsigned(kind, &x))
                }
                (Unary::IsNan, x) => format!("{x} != {x}"),
                (Unary::FastRecip, x) if kind == Kind::F32 => format!("__fdividef(1, {x})"),
                (Unary::FastRecip, x) => format!("1 / {x}"),
                (_, x) => format!("{}{suffix}({x})", format!("{op:?}").to_lowercase()),
            },
            Expression::Binary(op, a, b) => match (op, of(a), op.symbol(), of(b)) {
                (Binary::Pow, x, _, y) => format!("pow{suffix}({x}, {y})"),
                (Binary::Max, x, _, y) => format!("fmax{suffix}({x}, {y})"),
                (Binary::Rem, x, _, y) if kind.is_float() => format!("fmod{suffix}({x}, {y})"),
                (Binary::Add | Binary::Sub | Binary::Mul, x, symbol, y) if kind.is_integer() => {
                    format!("{} {symbol} {}", unsigned(kind, &x), unsigned(kind, &y))
                }
                (Binary::Shl, x, _, y) => {
                    format!("{} << ({y} & {})", unsigned(kind, &x), kind.bits() - 1)
                }
                (Binary::Shr, x, _, y) => format!("{x} >> ({y} & {})", kind.bits() - 1),
                (_, x, symbol, y) => format!("{x} {symbol} {y}"),
            },
            Expression::Select([holds, a, b]) => format!("{} ? {} : {}", of(holds), of(a), of(b)),
            Expression::Convert(x) => of(x),
            Expression::Bitcast(x) => bitcast(x.kind, kind, &of(x)),
            Expression::Load(array, index) => format!("a{array}[{}]", of(index)),
            Expression::Atomic(op, array, index, x) => {
                format!("atomic{op:?}(&a{array}[{}], {})", of(index), of(x))
            }
            Expression::SubgroupSum(x) => format!("subgroup_sum({})", of(x)),
            Expression::Shuffle(x, mask) => {
                format!("__shfl_xor_sync(~0u, {}, {})", of(x), of(mask))
            }
            Expression::Parameter(index) => format!("p.words[{}]", of(index)),
            Expression::Pack(dtype, low, high) => {
                format!("pack_{dtype}({}, {})", of(low), of(high))
            }
            Expression::Widen(bits) => format!("widen_f16({})", of(bits)),
        };
        format!("const {} r{register} = {value};", name(kind))
    }

    fn statement(&self, statement: &Statement) -> String {
        let of = |operand| self.operand(operand);
        let list =
            |operands: &[Operand]| Vec::from_iter(operands.iter().copied().map(of)).join(", ");
        // Defines the registers from `first` as the fields of a struct.
        let spread = |first: u32, count: u32, value: String| {
            let each = (0..count).map(|i| format!("r{} = v{first}.words[{i}]", first + i));
            let each = Vec::from_iter(each).join(", ");
            format!("const Words<{count}> v{first} = {value}; const unsigned {each};")
        };
        match *statement {
            Statement::Store(array, index, value) => {
                format!("a{array}[{}] = {};", of(index), of(value))
            }
            Statement::LoadWords { first, count, array, index } => {
                spread(first, count, format!("*(const Words<{count}>*)(a{array} + {})", of(index)))
            }
            Statement::StoreWords { array, index, ref words } => {
                let (count, words) = (words.len(), list(words));
                format!("*(Words<{count}>*)(a{array} + {}) = {{{{{words}}}}};", of(index))
            }
            Statement::LoadMatrices { first, array, index, is_transposed } => {
                let function = if is_transposed { "load_transposed" } else { "load_matrices" };
                spread(first, 4, format!("{function}(a{array} + {})", of(index)))
            }
            Statement::MatrixProduct { first, dtype, ref operands } => {
                let each = Vec::from_iter((0..4).map(|i| format!("r{}", first + i))).join(", ");
                format!("float {each}; multiply_{dtype}({each}, {});", list(operands))
            }
            Statement::Choose { array, member } => {
                format!("a{array} = t{array}.members[{}];", of(member))
            }
            Statement::Barrier => "__syncthreads();".into(),
            _ => unreachable!("{statement:?} is the same in every dialect"),
        }
    }
}
