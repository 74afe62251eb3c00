//! A driver that keeps a record of what it is asked, on top of the interpreter.

use std::sync::{Arc, Mutex};

use overdub::gpu::Target;
use overdub::gpu::driver::{self, Driver, Interpreter, Program};
use overdub::prelude::*;
use overdub::{Error, ErrorKind};

#[derive(Default)]
pub(crate) struct Log {
    pub(crate) programs: Vec<Program>,
    /// The number of launches before the latest program was compiled.
    pub(crate) launches_before_compiling: usize,
    /// The position of each launch's program, and the bytes of its largest buffer.
    pub(crate) launches: Vec<(usize, usize)>,
    pub(crate) allocations: usize,
    /// The bytes of each.
    pub(crate) reads: Vec<usize>,
    pub(crate) live_bytes: usize,
}

#[derive(Clone, Default)]
pub(crate) struct Spy {
    pub(crate) log: Arc<Mutex<Log>>,
    pub(crate) inner: Interpreter,
    pub(crate) memory: Option<usize>,
    /// Whether launches are only counted, and everything reads as 0.
    pub(crate) is_idle: bool,
}

pub(crate) struct Buffer(<Interpreter as Driver>::Buffer, usize, Arc<Mutex<Log>>);

impl Drop for Buffer {
    fn drop(&mut self) {
        self.2.lock().unwrap().live_bytes -= self.1;
    }
}

impl Spy {
    pub(crate) fn idle(target: Target) -> Self {
        Self { inner: Interpreter::posing_as(target), is_idle: true, ..Self::default() }
    }

    pub(crate) fn device(&self) -> Device {
        driver::device(self.clone())
    }

    pub(crate) fn log(&self) -> std::sync::MutexGuard<'_, Log> {
        self.log.lock().unwrap()
    }
}

impl Driver for Spy {
    type Buffer = Buffer;
    type Kernel = (usize, Program);

    fn name(&self) -> &str {
        "spy"
    }

    fn description(&self) -> String {
        "spy".into()
    }

    fn target(&self) -> Target {
        self.inner.target()
    }

    fn needs_trials(&self) -> bool {
        false
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let mut log = self.log();
        if self.memory.is_some_and(|most| log.live_bytes + bytes > most) {
            return Err(Error::new(ErrorKind::OutOfMemory, "the spy is full"));
        }
        (log.allocations, log.live_bytes) = (log.allocations + 1, log.live_bytes + bytes);
        Ok(Buffer(
            self.inner.allocate(if self.is_idle { 0 } else { bytes })?,
            bytes,
            self.log.clone(),
        ))
    }

    fn write(&self, buffer: &Buffer, bytes: &[u8]) -> Result<()> {
        if self.is_idle { Ok(()) } else { self.inner.write(&buffer.0, bytes) }
    }

    fn read(&self, buffer: &Buffer, start: usize, bytes: &mut [u8]) -> Result<()> {
        self.log().reads.push(bytes.len());
        bytes.fill(0);
        if self.is_idle { Ok(()) } else { self.inner.read(&buffer.0, start, bytes) }
    }

    fn compile(&self, program: &Program) -> Result<Self::Kernel> {
        let mut log = self.log();
        log.programs.push(program.clone());
        log.launches_before_compiling = log.launches.len();
        Ok((log.programs.len() - 1, self.inner.compile(program)?))
    }

    fn launch(
        &self,
        (position, kernel): &Self::Kernel,
        buffers: &[(&Buffer, usize)],
        parameters: &[u32],
    ) -> Result<()> {
        let largest = buffers.iter().map(|&(_, used)| used).max();
        self.log().launches.push((*position, largest.unwrap_or(0)));
        let buffers = Vec::from_iter(buffers.iter().map(|&(buffer, used)| (&buffer.0, used)));
        if self.is_idle { Ok(()) } else { self.inner.launch(kernel, &buffers, parameters) }
    }
}
