//! The table that holds one capture's symbols, the formulas over them, and its guards.
//!
//! A symbolic [`Size`] packs the number of a table and the index of an entry in it. Each formula
//! has one entry, so equal formulas have the same bits. A table lasts as long as the graphs that
//! use it.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::polynomial::Polynomial;
use super::{Guard, LEAST, Size, UNDEFINED};

/// The low bits of a symbolic size are its entry, and the bits above those are its table.
const ENTRY_BITS: u32 = usize::BITS * 5 / 8;
const MAX_TABLE: usize = (LEAST.unsigned_abs() >> ENTRY_BITS) - 1;
/// The upper bound of a symbol. No axis can be longer: see [`layout::count`](crate::layout::count).
const MAX_SYMBOL: isize = isize::MAX / 8;
/// A product with more terms than this isn't multiplied out, so that formulas stay small.
const MAX_TERMS: usize = 64;

/// The tables that are in use, by number, and the number of the newest table.
static TABLES: Mutex<(BTreeMap<usize, Weak<Table>>, usize)> = Mutex::new((BTreeMap::new(), 0));

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How a formula combines two sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    /// Their sum.
    Add,
    /// Their product.
    Mul,
    /// Their quotient, rounded down.
    Div,
    /// The smaller.
    Min,
    /// The larger.
    Max,
    /// The broadcast size: the second size if the first is 1, and otherwise the first.
    Broadcast,
}

/// The outermost step of a formula.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    /// A number.
    Number(i64),
    /// A symbol.
    Symbol,
    /// A function of two smaller formulas.
    Apply(Function, [Size; 2]),
}

/// When a symbol gets its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// At the start of a call.
    Input,
    /// When an op has run, because it depends on values.
    Op,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Form {
    /// A symbol, with its index among the table's symbols.
    Symbol(usize),
    /// A function that no polynomial can express. The operands are the raw bits of two sizes.
    Apply(Function, [usize; 2]),
    /// A polynomial whose variables are entries of the other two forms.
    Polynomial(Polynomial),
}

/// What is known of a formula.
#[derive(Clone, Copy)]
pub(super) struct Facts {
    hint: isize,
    /// The lower and upper bounds of the formula's value.
    pub(super) bounds: [isize; 2],
    /// Whether it has a symbol whose origin is an op.
    pub(super) depends_on_values: bool,
}

impl Facts {
    fn number(value: isize) -> Self {
        Self { hint: value, bounds: [value; 2], depends_on_values: false }
    }

    fn combined(self, function: Function, other: Self) -> Self {
        let ([a, b], [c, d]) = (self.bounds, other.bounds);
        let corners = [[a, c], [a, d], [b, c], [b, d]].map(|[x, y]| function.of_numbers(x, y));
        let bounds = match function {
            Function::Div if c <= 0 => [LEAST, isize::MAX],
            Function::Broadcast => [a.min(c), b.max(d)],
            _ => corners.into_iter().fold([isize::MAX, LEAST], |[low, high], corner| {
                [low.min(corner), high.max(corner)]
            }),
        };
        let depends_on_values = self.depends_on_values || other.depends_on_values;
        Self { hint: function.of_numbers(self.hint, other.hint), bounds, depends_on_values }
    }
}

/// One capture's symbols. Clones share them.
#[derive(Clone)]
pub struct Symbols(Arc<Table>);

struct Table {
    number: usize,
    contents: Mutex<Contents>,
}

#[derive(Default)]
pub(super) struct Contents {
    entries: Vec<(Form, Facts)>,
    positions: HashMap<Form, usize>,
    /// Caches each function's result for the raw bits of two sizes. A model's layers ask for the
    /// same few results again and again.
    applied: HashMap<(Function, [usize; 2]), Size>,
    symbol_count: usize,
    pub(super) guards: Vec<Guard>,
    /// Maps a symbol's raw bits to a formula of earlier symbols that guards have shown it to equal.
    pub(super) replacements: HashMap<usize, Size>,
    /// Caches the results of [`simplified`]. It is cleared whenever `replacements` changes.
    pub(super) simplified: HashMap<usize, Size>,
}

impl Drop for Table {
    fn drop(&mut self) {
        lock(&TABLES).0.remove(&self.number);
    }
}

impl Default for Symbols {
    fn default() -> Self {
        let (tables, newest) = &mut *lock(&TABLES);
        // Table number 0 is reserved for `Size::UNKNOWN`.
        loop {
            *newest = *newest % MAX_TABLE + 1;
            if !tables.contains_key(newest) {
                break;
            }
        }
        let table = Arc::new(Table { number: *newest, contents: Mutex::default() });
        tables.insert(*newest, Arc::downgrade(&table));
        Self(table)
    }
}

impl fmt::Debug for Symbols {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Symbols").field("guards", &self.guards()).finish_non_exhaustive()
    }
}

impl Symbols {
    /// A new symbol, which is `hint` in the call that is being captured.
    pub fn fresh(&self, origin: Origin, hint: usize) -> Size {
        let contents = &mut *self.lock();
        contents.symbol_count += 1;
        let facts = Facts {
            hint: hint as isize,
            bounds: [0, MAX_SYMBOL],
            depends_on_values: origin == Origin::Op,
        };
        self.insert(contents, Form::Symbol(contents.symbol_count - 1), facts)
    }

    /// The least [`Size::age`] that a symbol can have if it is made from now on.
    pub fn age(&self) -> usize {
        self.lock().entries.len()
    }

    /// Returns the table that holds a formula. Returns `None` for a plain number, or once the
    /// graphs that used the table have been dropped.
    pub(super) fn of(size: Size) -> Option<Self> {
        thread_local! {
            /// Caches the table that this thread used last. A capture asks for its table many times
            /// for each op, and this avoids locking the list of all tables.
            static LAST_USED: RefCell<Weak<Table>> = const { RefCell::new(Weak::new()) };
        }
        let number = size.is_symbolic().then_some((size.0 ^ Size::UNKNOWN.0) >> ENTRY_BITS)?;
        let last = LAST_USED.with_borrow(Weak::upgrade).filter(|table| table.number == number);
        if let Some(table) = last {
            return Some(Self(table));
        }
        let table = lock(&TABLES).0.get(&number).cloned()?;
        LAST_USED.set(table.clone());
        table.upgrade().map(Self)
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Contents> {
        lock(&self.0.contents)
    }

    pub(super) fn size(&self, entry: usize) -> Size {
        Size(Size::UNKNOWN.0 | self.0.number << ENTRY_BITS | entry)
    }

    fn holds(&self, size: Size) -> bool {
        self.size(entry(size)).0 == size.0
    }

    fn insert(&self, contents: &mut Contents, form: Form, facts: Facts) -> Size {
        let Contents { entries, positions, .. } = contents;
        self.size(*positions.entry(form).or_insert_with_key(|form| {
            entries.push((form.clone(), facts));
            entries.len() - 1
        }))
    }

    fn form(&self, size: Size) -> Form {
        self.lock().entries[entry(size)].0.clone()
    }

    pub(super) fn polynomial(&self, size: Size) -> Polynomial {
        match size.as_number().ok_or_else(|| self.form(size)) {
            Ok(value) => Polynomial::term(value, &[]),
            Err(Form::Polynomial(polynomial)) => polynomial,
            Err(_) => Polynomial::term(1, &[entry(size)]),
        }
    }

    /// Returns the size that stands for `polynomial`, adding an entry to the table if it needs one.
    pub(super) fn intern(&self, polynomial: Polynomial) -> Size {
        match Vec::from_iter(polynomial.terms())[..] {
            [] => return Size::number(0),
            [(value, [])] => return Size::number(value),
            [(1, &[variable])] => return self.size(variable),
            _ => {}
        }
        let contents = &mut *self.lock();
        let mut sum = Facts::number(0);
        for (coefficient, variables) in polynomial.terms() {
            let times = |term: Facts, &variable: &usize| {
                term.combined(Function::Mul, contents.entries[variable].1)
            };
            let term = variables.iter().fold(Facts::number(coefficient), times);
            sum = sum.combined(Function::Add, term);
        }
        self.insert(contents, Form::Polynomial(polynomial), sum)
    }

    /// Returns `function(a, b)` as an unexpanded entry of its own, or as a number if its bounds
    /// allow only one value.
    fn opaque(&self, function: Function, [a, b]: [Size; 2]) -> Size {
        match facts(a).combined(function, facts(b)) {
            Facts { bounds: [low, high], .. } if low == high => Size::number(low),
            facts => self.insert(&mut self.lock(), Form::Apply(function, [a.0, b.0]), facts),
        }
    }

    fn apply(&self, function: Function, [a, b]: [Size; 2]) -> Size {
        let key = (function, [a.0, b.0]);
        if let Some(&known) = self.lock().applied.get(&key) {
            return known;
        }
        let result = self.work_out(function, [a, b]);
        self.lock().applied.insert(key, result);
        result
    }

    fn work_out(&self, function: Function, [a, b]: [Size; 2]) -> Size {
        let (left, right) = (self.polynomial(a), self.polynomial(b));
        let in_order = if a.0 < b.0 { [a, b] } else { [b, a] };
        match function {
            Function::Add => self.intern(left.plus(&right)),
            Function::Mul if left.len() * right.len() <= MAX_TERMS => {
                self.intern(left.times(&right))
            }
            Function::Mul => self.opaque(function, in_order),
            Function::Div => match (left.divided_exactly(&right), b.as_number()) {
                (Some(quotient), _) => self.intern(quotient),
                (None, Some(divisor @ 1..)) => {
                    let [whole, rest] =
                        left.divided_with_remainder(divisor).map(|part| self.intern(part));
                    whole + self.opaque(function, [rest, b])
                }
                (None, _) => self.opaque(function, [a, b]),
            },
            Function::Min | Function::Max => {
                let [first, second] = if function == Function::Min { [a, b] } else { [b, a] };
                match facts(a - b).bounds {
                    [_, most] if most <= 0 => first,
                    [least, _] if least >= 0 => second,
                    _ => self.opaque(function, in_order),
                }
            }
            Function::Broadcast => {
                let includes = |whole: Size, part: Size| {
                    matches!(whole.part(), Part::Apply(Function::Broadcast, operands)
                        if operands.iter().any(|operand| operand.0 == part.0))
                };
                match () {
                    () if a.0 == b.0 || b.0 == 1 || includes(a, b) => a,
                    () if a.0 == 1 || includes(b, a) => b,
                    () => self.opaque(function, in_order),
                }
            }
        }
    }
}

fn entry(size: Size) -> usize {
    size.0 & ((1 << ENTRY_BITS) - 1)
}

impl Function {
    /// Applies the function to two sizes.
    #[inline]
    pub fn of(self, a: Size, b: Size) -> Size {
        if a.0 == UNDEFINED.0 || b.0 == UNDEFINED.0 || (self == Self::Div && b.0 == 0) {
            return UNDEFINED;
        }
        match (a.as_number(), b.as_number()) {
            (Some(a), Some(b)) => Size::number(self.of_numbers(a, b)),
            _ => self.of_formulas(a, b),
        }
    }

    #[inline]
    fn of_numbers(self, a: isize, b: isize) -> isize {
        match self {
            Self::Add => a.saturating_add(b),
            Self::Mul => a.saturating_mul(b),
            Self::Div if b == 0 => LEAST,
            Self::Div if b < 0 => a.saturating_neg().div_euclid(b.saturating_neg()),
            Self::Div => a.div_euclid(b),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Broadcast => [a, b][usize::from(a == 1)],
        }
    }

    #[cold]
    fn of_formulas(self, a: Size, b: Size) -> Size {
        let tables = [a, b].map(|size| size.is_symbolic().then(|| Symbols::of(size)));
        match tables {
            [Some(None), _] | [_, Some(None)] | [None, None] => Size::UNKNOWN,
            // A nested capture can't track the outer capture's sizes, so when the operands are from
            // different tables, `b` is fixed to its current value.
            [Some(Some(table)), Some(_)] if !table.holds(b) => self.of(a, Size(b.pinned())),
            [Some(Some(table)), _] | [_, Some(Some(table))] => table.apply(self, [a, b]),
        }
    }
}

impl Size {
    /// Returns the outermost step of the size's formula, so that an exporter can translate it.
    pub fn part(self) -> Part {
        let Some(table) = Symbols::of(self) else {
            return self.as_number().map_or(Part::Symbol, |value| Part::Number(value as i64));
        };
        let polynomial = match table.form(self) {
            Form::Symbol(_) => return Part::Symbol,
            Form::Apply(function, operands) => return Part::Apply(function, operands.map(Self)),
            Form::Polynomial(polynomial) => polynomial,
        };
        let (coefficient, variables) = polynomial.terms().next().unwrap_or_default();
        let term = |coefficient, variables| table.intern(Polynomial::term(coefficient, variables));
        match variables {
            [others @ .., last] if polynomial.len() == 1 => {
                Part::Apply(Function::Mul, [term(coefficient, others), table.size(*last)])
            }
            _ => {
                let lowest = term(coefficient, variables);
                let others =
                    polynomial.terms().skip(1).map(|(factor, variables)| term(factor, variables));
                Part::Apply(Function::Add, [others.sum(), lowest])
            }
        }
    }

    /// For a symbol, a number that is greater for one that was made later: see [`Symbols::age`].
    pub fn age(self) -> usize {
        entry(self)
    }

    /// Whether the size is only known once some op has run, and not at the start of a call.
    pub fn depends_on_values(self) -> bool {
        facts(self).depends_on_values
    }
}

pub(super) fn facts(size: Size) -> Facts {
    match (size.as_number(), Symbols::of(size)) {
        (Some(value), _) => Facts::number(value),
        (None, Some(table)) => table.lock().entries[entry(size)].1,
        (None, None) => Facts { hint: 0, bounds: [0, MAX_SYMBOL], depends_on_values: true },
    }
}

#[cold]
pub(super) fn hint(size: Size) -> isize {
    facts(size).hint
}

/// The formula without the symbols that guards have replaced.
#[cold]
pub(super) fn simplified(size: Size) -> Size {
    let Some(table) = Symbols::of(size) else { return size };
    if let Some(&known) = table.lock().simplified.get(&size.0) {
        return known;
    }
    let replacement = table.lock().replacements.get(&size.0).copied();
    let result = match (replacement, size.part()) {
        (Some(formula), _) => formula.simplified(),
        (None, Part::Apply(function, [a, b])) => function.of(a.simplified(), b.simplified()),
        (None, _) => size,
    };
    table.lock().simplified.insert(size.0, result);
    result
}

pub(super) fn write_formula(size: Size, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    match (size.part(), Symbols::of(size).map(|table| table.form(size))) {
        (Part::Number(value), _) => write!(f, "{value}"),
        (Part::Symbol, Some(Form::Symbol(number))) => write!(f, "s{number}"),
        (Part::Symbol, _) => f.write_str("?"),
        (Part::Apply(Function::Add, [a, b]), _) => write!(f, "{a:#} + {b:#}"),
        (Part::Apply(Function::Mul, [a, b]), Some(Form::Polynomial(_))) => write!(f, "{a:#}·{b:#}"),
        (Part::Apply(Function::Mul, [a, b]), _) => write!(f, "({a:#})·({b:#})"),
        (Part::Apply(Function::Div, [a, b]), _) => write!(f, "⌊({a:#}) / ({b:#})⌋"),
        (Part::Apply(Function::Min, [a, b]), _) => write!(f, "min({a:#}, {b:#})"),
        (Part::Apply(Function::Max, [a, b]), _) => write!(f, "max({a:#}, {b:#})"),
        (Part::Apply(Function::Broadcast, [a, b]), _) => write!(f, "broadcast({a:#}, {b:#})"),
    }
}
