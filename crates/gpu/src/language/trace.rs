//! Traces a kernel into one program for the kernel itself, and one for each site that spawns
//! children.

use std::cell::RefCell;
use std::fmt::Display;
use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering};

use overdub_core::backend::Storage;
use overdub_core::{Error, ErrorKind, Result, Tensor, ensure};

use smallvec::SmallVec;

use super::value::{Computed, Value};
use super::{Site, arrays, checks, threads};
use crate::ir::{self, Element, Expression, Kind, Operand, Program, Source, Space, Statement};
use crate::{Grid, Target};

thread_local! {
    static TRACE: RefCell<Option<Trace>> = const { RefCell::new(None) };
}

/// The description of a launch that is to be traced.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) name: &'static str,
    pub(crate) grid: Grid,
    pub(crate) writes: &'a [&'a Tensor],
    pub(crate) reads: &'a [&'a Tensor],
    /// Whether indices are checked by default, where the kernel doesn't choose for itself.
    pub(crate) is_checked: bool,
}

/// A buffer that a traced program uses.
pub(crate) enum Buffer {
    Tensor {
        storage: Storage,
        is_writable: bool,
    },
    /// The device's records of failed checks.
    Faults,
    /// Scratch memory for a queue of child launches, with its size in words. The first word must
    /// start as 0.
    Queue(usize),
}

impl Buffer {
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Tensor { storage, .. } => storage.len() * storage.dtype().size(),
            Self::Faults => crate::runtime::FAULT_BYTES,
            Self::Queue(words) => 4 * words,
        }
    }
}

/// A program, with the parameters and buffers that it is launched with.
pub(crate) struct Stage {
    pub(crate) program: Program,
    pub(crate) parameters: Vec<u32>,
    /// For each of the program's arrays, the positions among the trace's buffers that it is bound to.
    pub(crate) buffers: Vec<SmallVec<[usize; 1]>>,
    /// The index of the parameter that says which record a failed check is written to.
    pub(crate) fault_slot: Option<usize>,
}

pub(crate) struct Traced {
    /// The programs, in the order that they run in.
    pub(crate) stages: Vec<Stage>,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) sites: Vec<Site>,
}

/// A block of statements that is being traced. Its number is unique.
pub(super) struct Block {
    pub(super) number: u64,
    pub(super) statements: Vec<Statement>,
}

impl Block {
    pub(super) fn new() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self { number: COUNT.fetch_add(1, Ordering::Relaxed), statements: Vec::new() }
    }
}

/// A program that is being traced.
pub(super) struct Frame {
    pub(super) stage: Stage,
    /// The open blocks, from the outermost.
    pub(super) blocks: Vec<Block>,
    /// The program's index among the trace's stages.
    position: usize,
    /// Whether every thread of a group runs, so that they can work together.
    pub(super) has_groups: bool,
    pub(super) thread: Option<Value>,
    /// The shared arrays that must start as zeros.
    pub(super) zeroed: Vec<arrays::Array>,
    /// The shared arrays through which threads exchange values, which every reduction reuses.
    pub(super) boards: Vec<arrays::Array>,
    /// The position of the parameter for each number from the host so far.
    parameter_uses: Vec<u32>,
    /// While [`lanewise`] repeats some code, the uses that the next numbers should match.
    repeated_uses: Option<Range<usize>>,
    pub(super) ledger: checks::Ledger,
    pub(super) inheritance: Option<super::children::Inheritance>,
}

pub(super) struct Trace {
    pub(super) target: Target,
    pub(super) grid: Grid,
    name: &'static str,
    /// The kernel's frame, and then the frame of each nested child that is being traced.
    pub(super) frames: Vec<Frame>,
    stages: Vec<Option<Stage>>,
    pub(super) buffers: Vec<Buffer>,
    pub(super) sites: Vec<Site>,
    pub(super) is_checked: bool,
    /// Whether checks stay on even in `unsafe` blocks.
    pub(super) is_forced: bool,
    error: Option<Error>,
}

/// Calls `body` with the current trace. `body` must not call `with` again.
pub(super) fn with<R>(body: impl FnOnce(&mut Trace) -> R) -> R {
    TRACE.with_borrow_mut(|trace| {
        body(trace.as_mut().expect("a kernel can only be called by a launch"))
    })
}

/// Makes the launch fail with an error that names the caller's line. Tracing continues, so that the
/// kernel needs no `?`.
#[track_caller]
pub(super) fn fail(kind: ErrorKind, message: impl Display) {
    let error = Error::new(kind, format_args!("{message}, at {}", Location::caller()));
    with(|trace| _ = trace.error.get_or_insert(error));
}

#[track_caller]
pub(super) fn define(kind: Kind, expression: Expression) -> Value {
    expect_kind(kind);
    with(|trace| {
        let frame = trace.frame();
        let register = frame.stage.program.registers;
        frame.stage.program.registers += 1;
        let block = frame.block();
        block.statements.push(Statement::Let(register, kind, expression));
        Computed { kind, register, block: block.number }.into()
    })
}

/// Emits a statement that sets `count` consecutive registers, and returns their values.
/// `statement` is given the first register.
pub(super) fn define_several(
    kind: Kind,
    count: u32,
    statement: impl FnOnce(u32) -> Statement,
) -> Vec<Value> {
    with(|trace| {
        let frame = trace.frame();
        let first = frame.stage.program.registers;
        frame.stage.program.registers += count;
        let block = frame.block();
        block.statements.push(statement(first));
        let value = |register| Computed { kind, register, block: block.number }.into();
        (first..first + count).map(value).collect()
    })
}

/// Traces `body` for each of `count` lanes. The lanes share the parameters that hold their numbers
/// from the host, which lets a compiler do only once whatever is the same in all of them.
pub(crate) fn lanewise<T>(count: usize, mut body: impl FnMut(usize) -> T) -> Vec<T> {
    let uses = || with(|trace| trace.frame().parameter_uses.len());
    let repeat = |uses| with(|trace| trace.frame().repeated_uses = uses);
    if count < 2 || with(|trace| trace.frame().repeated_uses.is_some()) {
        return (0..count).map(body).collect();
    }
    let (start, first, end) = (uses(), body(0), uses());
    let rest = (1..count).map(|lane| {
        repeat(Some(start..end));
        body(lane)
    });
    let all = [first].into_iter().chain(rest).collect();
    repeat(None);
    all
}

pub(super) fn emit(statement: Statement) {
    with(|trace| trace.frame().block().statements.push(statement));
}

#[track_caller]
pub(super) fn expect_kind(kind: Kind) {
    let has = |Target { has_f64, has_i64, .. }| if kind == Kind::F64 { has_f64 } else { has_i64 };
    if kind.bits() == 64 && !has(threads::target()) {
        fail(ErrorKind::Unsupported, format_args!("the device has no {kind}"));
    }
}

pub(super) fn open(block: Block) {
    with(|trace| trace.frame().blocks.push(block));
}

pub(super) fn close() -> Block {
    with(|trace| trace.frame().blocks.pop()).unwrap_or_else(Block::new)
}

impl Frame {
    fn block(&mut self) -> &mut Block {
        self.blocks.last_mut().expect("a frame's first block is open until it ends")
    }

    /// Returns the number of the frame's outermost block, which identifies the frame.
    pub(super) fn number(&self) -> u64 {
        self.blocks[0].number
    }

    /// Returns an operand for a number from the host.
    pub(super) fn parameter(&mut self, kind: Kind, bits: u64) -> Operand {
        let words = &[bits as u32, (bits >> 32) as u32][..kind.bits() as usize / 32];
        let earlier = self.repeated_uses.as_mut().and_then(Iterator::next);
        let earlier = earlier.map(|position| self.parameter_uses[position]);
        let is_same = |&first: &u32| self.stage.parameters[first as usize..].starts_with(words);
        let first = earlier.filter(is_same).unwrap_or_else(|| self.parameters(words));
        self.parameter_uses.push(first);
        Operand { kind, source: Source::Parameter(first) }
    }

    /// Adds words to the launch's parameters, and returns the position of the first.
    pub(super) fn parameters(&mut self, words: &[u32]) -> u32 {
        self.stage.parameters.extend(words);
        (self.stage.parameters.len() - words.len()) as u32
    }

    /// Adds an array to the program, and returns its position. The same buffers are added only once.
    pub(super) fn array(&mut self, space: Space, element: Element, bound: &[usize]) -> u32 {
        let Stage { program, buffers, .. } = &mut self.stage;
        let known = buffers.iter().position(|other| !other.is_empty() && other[..] == *bound);
        known.unwrap_or_else(|| {
            program.arrays.push(ir::Array { space, element, is_written: false, is_atomic: false });
            buffers.push(bound.into());
            buffers.len() - 1
        }) as u32
    }
}

impl Trace {
    pub(super) fn frame(&mut self) -> &mut Frame {
        self.frames.last_mut().expect("a kernel is traced within a frame")
    }

    pub(super) fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    fn finish(self) -> Result<Traced> {
        let Self { target, buffers, sites, stages, error, .. } = self;
        error.map_or(Ok(()), Err)?;
        let mut stages = Vec::from_iter(stages.into_iter().flatten());
        for Stage { program, buffers: stage_buffers, .. } in &mut stages {
            let mut bindings = 0;
            for (array, bound) in program.arrays.iter_mut().zip(stage_buffers) {
                match &mut array.space {
                    Space::Buffer(pieces) => {
                        *pieces = target.pieces(buffers[bound[0]].bytes()) as u32;
                        bindings += *pieces as usize;
                    }
                    Space::Table(members) => bindings += *members as usize,
                    Space::Shared(_) | Space::Local(_) => {}
                }
            }
            let argument_bytes = 8 * (program.parameters.div_ceil(2) as usize + bindings);
            for (what, needed, most) in [
                ("bindings for its tensors", bindings, target.max_bindings),
                ("bytes of arguments", argument_bytes, target.max_argument_bytes),
                ("bytes of shared memory", program.shared_bytes(), target.max_shared_bytes),
                ("threads in a group", program.group_size(), target.max_group_size),
            ] {
                ensure!(
                    needed <= most,
                    Unsupported,
                    "it needs {needed} {what}, but the device has {most}"
                );
            }
        }
        Ok(Traced { stages, buffers, sites })
    }
}

/// Traces one program.
pub(super) fn stage(grid: Grid, body: impl FnOnce()) {
    with(|trace| {
        let program = Program {
            name: trace.name,
            group_size: grid.group_size() as u32,
            parameters: 0,
            registers: 0,
            piece_bytes: trace.target.piece_bytes() as u64,
            arrays: Vec::new(),
            body: Vec::new(),
        };
        let parameters = vec![grid.group_count() as u32];
        trace.frames.push(Frame {
            stage: Stage { program, parameters, buffers: Vec::new(), fault_slot: None },
            blocks: vec![Block::new()],
            position: trace.stages.len(),
            has_groups: grid.has_groups(),
            thread: None,
            zeroed: Vec::new(),
            boards: Vec::new(),
            parameter_uses: Vec::new(),
            repeated_uses: None,
            ledger: checks::Ledger::default(),
            inheritance: None,
        });
        trace.stages.push(None);
    });
    threads::within(grid, body);
    checks::report();
    let rest = with(|trace| std::mem::take(&mut trace.frame().block().statements));
    arrays::zero(with(|trace| std::mem::take(&mut trace.frame().zeroed)));
    let mut body = close().statements;
    body.extend(rest);
    with(|trace| {
        if let Some(Frame { mut stage, position, .. }) = trace.frames.pop() {
            (stage.program.body, stage.program.parameters) = (body, stage.parameters.len() as u32);
            trace.stages[position] = Some(stage);
        }
    });
}

/// A guard that restores the enclosing trace, even after a panic.
struct Restore(Option<Trace>);

impl Drop for Restore {
    fn drop(&mut self) {
        TRACE.set(self.0.take());
    }
}

pub(crate) fn trace(target: Target, request: Request<'_>, kernel: &dyn Fn()) -> Result<Traced> {
    let Request { name, grid, writes, reads, is_checked } = request;
    grid.check()?;
    let tensors = writes.iter().map(|x| (x, true)).chain(reads.iter().map(|x| (x, false)));
    let buffers = tensors
        .map(|(x, is_writable)| Buffer::Tensor { storage: x.storage().clone(), is_writable });
    let is_forced = crate::settings::is_checked();
    let _restore = Restore(TRACE.replace(Some(Trace {
        target,
        grid,
        name,
        frames: Vec::new(),
        stages: Vec::new(),
        buffers: buffers.collect(),
        sites: Vec::new(),
        is_checked: is_checked || is_forced,
        is_forced,
        error: None,
    })));
    stage(grid, kernel);
    TRACE.take().expect("it was put there above").finish()
}
