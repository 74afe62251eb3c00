//! Runs a program on the CPU. A group's threads execute each statement in lockstep, so a barrier
//! has nothing to wait for.

mod memory;
mod tensor_cores;

use memory::Memory;
use overdub_core::{DType, Error, ErrorKind, Result, ensure};

use super::scalar::{self, Bits};
use super::{Atomic, Binary, Expression, Kind, Operand, Place, Program, Source, Statement};
use crate::grid::WARP;

/// Interprets one launch of `program`. `buffers` are in the order of its bindings.
pub(crate) fn run(program: &Program, buffers: Vec<&mut [u8]>, parameters: &[u32]) -> Result<()> {
    let (threads, mut buffers) = (program.group_size as usize, buffers.into_iter());
    let arrays = program.arrays.iter().map(|array| Memory::new(array, threads, &mut buffers));
    let registers = vec![0; program.registers as usize * threads];
    let mut group = Group { number: 0, threads, parameters, registers, arrays: arrays.collect() };
    for number in 0..parameters[0] {
        group.number = number;
        group.arrays.iter_mut().for_each(Memory::reset);
        group.block(&program.body, &mut Vec::from_iter(0..threads), &mut Jumps::default())?;
    }
    Ok(())
}

fn stray() -> Error {
    Error::new(ErrorKind::Index, "an unchecked index is out of range; find it with `gpu::checked`")
}

/// The threads that have left the innermost loop, and those that wait for its next iteration.
#[derive(Default)]
struct Jumps {
    broken: Vec<usize>,
    continued: Vec<usize>,
}

/// Where any thread finds the value of an operand.
#[derive(Clone, Copy)]
enum Reader {
    Same(u64),
    /// Each thread has its own value. They start at this offset in the registers.
    Each(usize),
}

struct Group<'a> {
    number: u32,
    threads: usize,
    parameters: &'a [u32],
    registers: Vec<u64>,
    arrays: Vec<Memory<'a>>,
}

impl Group<'_> {
    fn reader(&self, Operand { kind, source }: Operand) -> Reader {
        match source {
            Source::Constant(bits) => Reader::Same(bits),
            Source::Register(register) => Reader::Each(register as usize * self.threads),
            Source::Parameter(first) => {
                let words = &self.parameters[first as usize..][..kind.bits() as usize / 32];
                Reader::Same(words.iter().rfold(0, |bits, &word| bits << 32 | u64::from(word)))
            }
        }
    }

    fn read(&self, reader: Reader, thread: usize) -> u64 {
        match reader {
            Reader::Same(bits) => bits,
            Reader::Each(start) => self.registers[start + thread],
        }
    }

    /// Runs a block on the `active` threads, and leaves in `active` those that reach its end.
    fn block(
        &mut self,
        block: &[Statement],
        active: &mut Vec<usize>,
        jumps: &mut Jumps,
    ) -> Result<()> {
        for statement in block {
            match *statement {
                _ if active.is_empty() => break,
                Statement::Let(register, kind, expression) => {
                    if matches!(expression, Expression::Shuffle(..)) {
                        self.expect_all(active, "a reduction across threads")?;
                    }
                    self.define(register, kind, expression, active).ok_or_else(stray)?;
                }
                Statement::Store(array, index, value) => {
                    let readers = [index, value].map(|operand| self.reader(operand));
                    for &thread in &*active {
                        let [index, value] = readers.map(|reader| self.read(reader, thread));
                        let array = &mut self.arrays[array as usize];
                        array.store(thread, index as usize, value).ok_or_else(stray)?;
                    }
                }
                Statement::LoadWords { first, count, array, index } => {
                    let index = self.reader(index);
                    for &thread in &*active {
                        let index = self.read(index, thread) as usize;
                        let words = self.arrays[array as usize].words(index, count as usize)?;
                        let words =
                            words.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
                        for (register, word) in (first as usize..).zip(words) {
                            self.registers[register * self.threads + thread] = word.into();
                        }
                    }
                }
                Statement::StoreWords { array, index, ref words } => {
                    for &thread in &*active {
                        let index = self.read(self.reader(index), thread) as usize;
                        for (position, &word) in words.iter().enumerate() {
                            let word = self.read(self.reader(word), thread) as u32;
                            let all = self.arrays[array as usize].words(index, words.len())?;
                            all[4 * position..][..4].copy_from_slice(&word.to_le_bytes());
                        }
                    }
                }
                Statement::LoadMatrices { first, array, index, is_transposed } => {
                    self.load_matrices(first, array, index, is_transposed, active)?;
                }
                Statement::MatrixProduct { first, dtype, ref operands } => {
                    self.multiply_matrices(first, dtype, operands, active)?;
                }
                Statement::Choose { array, member } => {
                    let member = self.read(self.reader(member), active[0]);
                    self.arrays[array as usize].choose(member as usize);
                }
                Statement::If(condition, ref then, ref otherwise) => {
                    let condition = self.reader(condition);
                    let fails = |thread: &mut usize| self.read(condition, *thread) == 0;
                    let mut others = Vec::from_iter(active.extract_if(.., fails));
                    self.block(then, active, jumps)?;
                    self.block(otherwise, &mut others, jumps)?;
                    rejoin(active, &mut others);
                }
                Statement::Loop(ref body) => {
                    let mut inner_jumps = Jumps::default();
                    while !active.is_empty() {
                        self.block(body, active, &mut inner_jumps)?;
                        rejoin(active, &mut inner_jumps.continued);
                    }
                    rejoin(active, &mut inner_jumps.broken);
                }
                Statement::Break => jumps.broken.append(active),
                Statement::Continue => jumps.continued.append(active),
                Statement::Barrier => self.expect_all(active, "a barrier")?,
            }
        }
        Ok(())
    }

    fn expect_all(&self, active: &[usize], meeting: &str) -> Result<()> {
        let (some, all) = (active.len(), self.threads);
        ensure!(some == all, Invalid, "only {some} of a group's {all} threads reach {meeting}");
        Ok(())
    }

    /// Evaluates `expression` into `register` for each active thread. Returns `None` if an index is
    /// out of range.
    fn define(
        &mut self,
        register: u32,
        kind: Kind,
        expression: Expression,
        active: &[usize],
    ) -> Option<()> {
        let start = register as usize * self.threads;
        macro_rules! each {
            ($thread:ident, [$($operand:ident),*] => $value:expr) => {{
                $(let $operand = self.reader($operand);)*
                for &$thread in active {
                    $(let $operand = self.read($operand, $thread);)*
                    self.registers[start + $thread] = $value;
                }
            }};
        }
        match expression {
            Expression::Place(place) => each!(thread, [] => match place {
                Place::Group => self.number.into(),
                Place::ThreadInGroup => thread as u64,
                Place::ThreadInSubgroup => (thread % WARP) as u64,
            }),
            Expression::Unary(op, x) => {
                let function = scalar::unary(op, x.kind)?;
                each!(thread, [x] => function(x));
            }
            Expression::Binary(op, a, b) => {
                let function = scalar::binary(op, a.kind)?;
                each!(thread, [a, b] => function(a, b));
            }
            Expression::Select([holds, a, b]) => {
                each!(thread, [holds, a, b] => if holds != 0 { a } else { b });
            }
            Expression::Convert(x) => {
                let function = scalar::convert(x.kind, kind);
                each!(thread, [x] => function(x));
            }
            Expression::Bitcast(x) => each!(thread, [x] => x),
            Expression::Load(array, index) => {
                each!(thread, [index] => self.arrays[array as usize].load(thread, index as usize)?);
            }
            Expression::Atomic(op, array, index, value) => each!(thread, [index, value] => {
                let array = &mut self.arrays[array as usize];
                let old = array.load(thread, index as usize)?;
                let new = match op {
                    Atomic::Add => scalar::binary(Binary::Add, kind)?(old, value),
                    Atomic::Min => i32::of(old).min(i32::of(value)).bits(),
                    Atomic::Max => i32::of(old).max(i32::of(value)).bits(),
                };
                array.store(thread, index as usize, new)?;
                old
            }),
            Expression::Shuffle(x, mask) => {
                let x = self.reader(x);
                each!(thread, [mask] => self.read(x, thread ^ mask as usize));
            }
            Expression::Parameter(index) => {
                each!(thread, [index] => (*self.parameters.get(index as usize)?).into());
            }
            Expression::Pack(dtype, low, high) => each!(thread, [low, high] => {
                scalar::narrowed(dtype, f32::of(high)) << 16 | scalar::narrowed(dtype, f32::of(low))
            }),
            Expression::Widen(x) => each!(thread, [x] => scalar::widened(DType::F16, x).bits()),
            Expression::SubgroupSum(x) => {
                let (x, add) = (self.reader(x), scalar::binary(Binary::Add, kind)?);
                for members in active.chunk_by(|a, b| a / WARP == b / WARP) {
                    let sum = members.iter().fold(0, |sum, &thread| add(sum, self.read(x, thread)));
                    members.iter().for_each(|thread| self.registers[start + thread] = sum);
                }
            }
        }
        Some(())
    }
}

fn rejoin(active: &mut Vec<usize>, others: &mut Vec<usize>) {
    if !others.is_empty() {
        active.append(others);
        active.sort();
    }
}
