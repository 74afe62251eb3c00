//! Gathering work into batches, and submitting them without waiting.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, mpsc};

use overdub_core::{Error, ErrorKind, Result, ensure};
use wgpu::{Buffer, BufferBinding, BufferUsages, PollType, SubmissionIndex};

use crate::driver::failure;

/// The most commands in a batch: enough to hide the cost of a submission, and few enough that the
/// GPU starts soon.
const BATCH: usize = 64;
/// The host waits once it is this many batches ahead.
const IN_FLIGHT: usize = 8;
/// The size of the arena, the buffer that holds a batch's parameters and small uploads.
const ARENA_BYTES: usize = 1 << 20;

enum Command {
    /// Copies `size` bytes from `start` in the arena to `buffer`.
    Write {
        buffer: Buffer,
        start: u64,
        size: u64,
    },
    Dispatch {
        pipeline: wgpu::ComputePipeline,
        bindings: wgpu::BindGroup,
        groups: [u32; 2],
    },
}

pub(crate) struct Queue {
    device: wgpu::Device,
    queue: wgpu::Queue,
    limits: wgpu::Limits,
    commands: Vec<Command>,
    /// The bytes that are copied to the arena after the previous batch and before this one.
    staged: Vec<u8>,
    arena: Buffer,
    in_flight: VecDeque<SubmissionIndex>,
    /// The first error that wgpu reported asynchronously. Once there is one, work has been lost.
    broken: Arc<OnceLock<(ErrorKind, String)>>,
}

impl Queue {
    pub(crate) fn new(device: &wgpu::Device, queue: wgpu::Queue) -> Self {
        let broken = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (Arc::clone(&broken), Arc::clone(&broken));
        device.on_uncaptured_error(Arc::new(move |error| {
            let is_full = matches!(error, wgpu::Error::OutOfMemory { .. });
            _ = on_error.set((
                if is_full { ErrorKind::OutOfMemory } else { ErrorKind::Device },
                failure(error).to_string(),
            ));
        }));
        device.set_device_lost_callback(move |reason, message| {
            _ = on_loss.set((ErrorKind::Device, format!("{reason:?} {message}").trim().to_owned()));
        });
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let arena = wgpu::BufferDescriptor {
            label: None,
            size: ARENA_BYTES as u64,
            usage,
            mapped_at_creation: false,
        };
        Self {
            device: device.clone(),
            queue,
            limits: device.limits(),
            commands: Vec::new(),
            staged: Vec::new(),
            arena: device.create_buffer(&arena),
            in_flight: VecDeque::new(),
            broken,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.broken.get().map_or(Ok(()), |(kind, cause)| {
            Err(Error::new(
                *kind,
                format!(
                    "the GPU was lost, with its tensors ({cause}); start again from a checkpoint"
                ),
            ))
        })
    }

    /// Makes room in the batch for one command with `bytes` of data, and returns the data's offset
    /// in the arena.
    fn reserve(&mut self, bytes: usize) -> Result<u64> {
        let start = self
            .staged
            .len()
            .next_multiple_of(self.limits.min_uniform_buffer_offset_alignment as usize);
        if start + bytes > ARENA_BYTES || self.commands.len() >= BATCH {
            return self.submit(None).map(|()| 0);
        }
        self.staged.resize(start, 0);
        self.check().map(|()| start as u64)
    }

    pub(crate) fn write(&mut self, buffer: &Buffer, bytes: &[u8]) -> Result<()> {
        // A large upload bypasses the arena. Such a write runs ahead of any commands not yet
        // submitted, so those are submitted first.
        let direct = if bytes.len() > ARENA_BYTES / 4 { bytes.len() / 4 * 4 } else { 0 };
        if direct > 0 {
            self.submit(None)?;
            self.queue.write_buffer(buffer, 0, &bytes[..direct]);
            if direct < bytes.len() {
                let last = [&bytes[direct..], &[0; 3]].concat();
                self.queue.write_buffer(buffer, direct as u64, &last[..4]);
            }
        } else if !bytes.is_empty() {
            let size = bytes.len().next_multiple_of(4);
            let start = self.reserve(size)?;
            self.staged.extend(bytes);
            self.staged.resize(start as usize + size, 0);
            self.commands.push(Command::Write { buffer: buffer.clone(), start, size: size as u64 });
        }
        self.check()
    }

    pub(crate) fn dispatch<'a>(
        &mut self,
        pipeline: &wgpu::ComputePipeline,
        layout: &wgpu::BindGroupLayout,
        pieces: impl Iterator<Item = BufferBinding<'a>>,
        parameters: &[u32],
    ) -> Result<()> {
        let (size, most) = (
            size_of_val(parameters).next_multiple_of(16),
            self.limits.max_uniform_buffer_binding_size,
        );
        ensure!(
            size <= ARENA_BYTES.min(most as usize),
            Unsupported,
            "its {size} bytes of parameters are too many"
        );
        let offset = self.reserve(size)?;
        self.staged.extend(parameters.iter().flat_map(|word| word.to_le_bytes()));
        self.staged.resize(offset as usize + size, 0);
        let mut all = vec![BufferBinding {
            buffer: &self.arena,
            offset,
            size: (size as u64).try_into().ok(),
        }];
        pieces.for_each(|piece| all.push(piece));
        let entry = |(binding, buffer)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(buffer),
        };
        let entries = Vec::from_iter((0..).zip(all).map(entry));
        let bindings = self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout,
            entries: &entries,
        });
        let rows = parameters[0].div_ceil(self.limits.max_compute_workgroups_per_dimension);
        self.commands.push(Command::Dispatch {
            pipeline: pipeline.clone(),
            bindings,
            groups: [parameters[0].div_ceil(rows), rows],
        });
        self.check()
    }

    /// Submits the batch, followed by `copy` if there is one. That has a source, a byte offset into
    /// it, and a buffer to fill.
    fn submit(&mut self, copy: Option<(&Buffer, u64, &Buffer)>) -> Result<()> {
        self.check()?;
        if !self.staged.is_empty() {
            self.queue.write_buffer(&self.arena, 0, &self.staged);
            self.staged.clear();
        }
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let are_dispatches = |a: &Command, b: &Command| {
            [a, b].iter().all(|command| matches!(command, Command::Dispatch { .. }))
        };
        for run in std::mem::take(&mut self.commands).chunk_by(are_dispatches) {
            if let [Command::Write { buffer, start, size }] = run {
                encoder.copy_buffer_to_buffer(&self.arena, *start, buffer, 0, *size);
                continue;
            }
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for command in run {
                if let Command::Dispatch { pipeline, bindings, groups: [x, y] } = command {
                    pass.set_pipeline(pipeline);
                    pass.set_bind_group(0, bindings, &[]);
                    pass.dispatch_workgroups(*x, *y, 1);
                }
            }
        }
        if let Some((from, start, to)) = copy {
            encoder.copy_buffer_to_buffer(from, start, to, 0, to.size());
        }
        match self.queue.submit([encoder.finish()]) {
            Some(index) => self.in_flight.push_back(index),
            None => _ = self.broken.set((ErrorKind::Device, "it refused some work".into())),
        }
        self.wait(IN_FLIGHT)
    }

    /// Waits until at most `most` batches are in flight.
    fn wait(&mut self, most: usize) -> Result<()> {
        let surplus = self.in_flight.len().saturating_sub(most);
        let last = self.in_flight.drain(..surplus).next_back();
        let wait = |index| PollType::Wait { submission_index: Some(index), timeout: None };
        let outcome = last.map(|index| self.device.poll(wait(index)));
        self.check()?;
        outcome.transpose().map(drop).map_err(failure)
    }

    pub(crate) fn finish(&mut self) -> Result<()> {
        self.submit(None).and_then(|()| self.wait(0))
    }

    /// Fills `staging` from byte `start` of `buffer` once all earlier work is done, and maps it.
    pub(crate) fn map(&mut self, buffer: &Buffer, start: u64, staging: &Buffer) -> Result<()> {
        self.submit(Some((buffer, start, staging)))?;
        let (sender, outcome) = mpsc::channel();
        staging.map_async(wgpu::MapMode::Read, .., move |result| _ = sender.send(result));
        self.wait(0)?;
        outcome.recv().map_err(failure)?.map_err(failure)
    }
}
