//! One adapter's memory and compiler.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use overdub_core::{Error, ErrorKind, Result, ensure};
use overdub_gpu::driver::{Binding, Driver, Program};
use overdub_gpu::{Language, Target};
use wgpu::{BufferUsages, ErrorFilter, Features};

use crate::Adapter;
use crate::queue::Queue;

/// The most buffers that one kernel is given. NVIDIA's driver allows far more, but takes seconds to
/// compile a kernel that chooses among a few hundred.
const MAX_BINDINGS: usize = 48;

#[derive(Clone)]
pub(crate) struct Wgpu {
    name: String,
    description: String,
    pub(crate) target: Target,
    device: wgpu::Device,
    queue: Arc<Mutex<Queue>>,
}

pub(crate) struct Pipeline {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
    bindings: Vec<Binding>,
}

pub(crate) fn failure(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Device, Vec::from_iter(cause.to_string().split_whitespace()).join(" "))
}

impl Wgpu {
    pub(crate) fn open(adapter: &Adapter) -> Result<Self> {
        let (limits, wanted) = (
            adapter.adapter.limits(),
            Features::SHADER_F64 | Features::SHADER_INT64 | Features::SUBGROUP,
        );
        let features = adapter.adapter.features() & wanted;
        let mut target = Target::new(Language::Wgsl);
        let threads = limits
            .max_compute_invocations_per_workgroup
            .min(limits.max_compute_workgroup_size_x) as usize;
        let bindings = limits.max_storage_buffers_per_shader_stage;
        let bindings = bindings
            .min(limits.max_buffers_and_acceleration_structures_per_shader_stage - 1)
            as usize;
        let is_enough = threads >= target.max_group_size && bindings >= target.max_bindings;
        ensure!(
            is_enough,
            Device,
            "it allows only {threads} threads in a group, and {bindings} buffers"
        );
        target.has_i64 = features.contains(Features::SHADER_INT64);
        // Our `f64` maths functions work on the bits, so they need `i64`.
        target.has_f64 = features.contains(Features::SHADER_F64) && target.has_i64;
        target.has_subgroups = features.contains(Features::SUBGROUP);
        (target.max_group_size, target.max_bindings) = (threads, bindings.min(MAX_BINDINGS));
        target.max_shared_bytes = limits.max_compute_workgroup_storage_size as usize;
        target.max_binding_bytes =
            limits.max_storage_buffer_binding_size.try_into().unwrap_or(usize::MAX);

        let settings = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: limits,
            ..Default::default()
        };
        let (device, queue) =
            pollster::block_on(adapter.adapter.request_device(&settings)).map_err(failure)?;
        let queue = Arc::new(Queue::new(&device, queue).into());
        Ok(Self {
            name: adapter.name.clone(),
            description: adapter.description(),
            target,
            device,
            queue,
        })
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `make` and catches the errors that wgpu reports for it. Uncaught, they would mark the
    /// device as lost.
    fn making<T>(&self, make: impl FnOnce() -> T) -> Result<T> {
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let made = make();
        let errors = Vec::from_iter(
            scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())),
        );
        self.queue().check()?;
        match errors.first() {
            None => Ok(made),
            Some(wgpu::Error::OutOfMemory { .. }) => {
                Err(Error::new(ErrorKind::OutOfMemory, format!("{} is out of memory", self.name)))
            }
            Some(error) => Err(failure(error)),
        }
    }

    fn buffer(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let (size, most) = (bytes as u64, self.device.limits().max_buffer_size);
        ensure!(
            size <= most,
            OutOfMemory,
            "could not allocate {size} bytes, since {} allows {most} at once",
            self.name
        );
        let settings =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.making(|| self.device.create_buffer(&settings)).or_else(|_| {
            // Dropped buffers are freed only once the work that uses them is done, so wait and
            // retry.
            self.queue().finish()?;
            self.making(|| self.device.create_buffer(&settings))
        })
    }
}

impl Driver for Wgpu {
    type Buffer = wgpu::Buffer;
    type Kernel = Pipeline;

    fn name(&self) -> &str {
        &self.name
    }

    fn description(&self) -> String {
        self.description.clone()
    }

    fn target(&self) -> Target {
        self.target
    }

    fn allocate(&self, bytes: usize) -> Result<wgpu::Buffer> {
        self.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)
    }

    fn write(&self, buffer: &wgpu::Buffer, bytes: &[u8]) -> Result<()> {
        self.queue().write(buffer, bytes)
    }

    fn read(&self, buffer: &wgpu::Buffer, start: usize, bytes: &mut [u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        // wgpu copies only whole, aligned 4-byte words.
        let (skipped, size) = (start % 4, (start % 4 + bytes.len()).next_multiple_of(4));
        let staging = self.buffer(size, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        self.queue().map(buffer, (start - skipped) as u64, &staging)?;
        bytes.copy_from_slice(
            &staging.get_mapped_range(..).map_err(failure)?[skipped..][..bytes.len()],
        );
        Ok(())
    }

    fn compile(&self, program: &Program) -> Result<Pipeline> {
        let (bindings, label) = (Vec::from_iter(program.bindings()), Some(program.name()));
        let pieces = bindings.iter().flat_map(|binding| {
            vec![
                wgpu::BufferBindingType::Storage { read_only: !binding.is_written };
                binding.pieces
            ]
        });
        let entries = (0..).zip([wgpu::BufferBindingType::Uniform].into_iter().chain(pieces));
        let entries = Vec::from_iter(entries.map(|(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        }));
        self.making(|| {
            let source = wgpu::ShaderSource::Wgsl(program.wgsl().into());
            let layout = self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label,
                entries: &entries,
            });
            let whole = wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 0,
            };
            let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&self.device.create_pipeline_layout(&whole)),
                module: &self
                    .device
                    .create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
                entry_point: None,
                // A program that wants zeros writes them itself, with all of its threads.
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            });
            Pipeline { pipeline, layout, bindings }
        })
    }

    fn launch(
        &self,
        kernel: &Pipeline,
        buffers: &[(&wgpu::Buffer, usize)],
        parameters: &[u32],
    ) -> Result<()> {
        let piece = self.target.piece_bytes();
        let pieces = buffers.iter().zip(&kernel.bindings).flat_map(|(&(buffer, used), binding)| {
            (0..binding.pieces).map(move |number| {
                let size = (used - number * piece).clamp(1, piece).next_multiple_of(8) as u64;
                wgpu::BufferBinding {
                    buffer,
                    offset: (number * piece) as u64,
                    size: size.try_into().ok(),
                }
            })
        });
        self.queue().dispatch(&kernel.pipeline, &kernel.layout, pieces, parameters)
    }
}

#[cfg(test)]
mod tests {
    use overdub_core::{Adapt, DType, Tensor};

    use super::*;

    #[test]
    #[ignore = "needs a Vulkan or Metal driver, such as Mesa's lavapipe"]
    fn a_lost_device_is_an_error_from_then_on() -> Result<()> {
        let driver = Wgpu::open(&crate::adapters()[0])?;
        let x = Tensor::arange(100)?
            .cast(DType::F32)?
            .to(&overdub_gpu::driver::device(driver.clone()))?;
        let queued = (&x + 1)?;
        driver.device.destroy();
        for outcome in [queued.to_vec::<f32>().map(drop), x.exp().map(drop), x.to_bytes().map(drop)]
        {
            let error = outcome.unwrap_err();
            assert!(
                error.kind() == ErrorKind::Device && error.to_string().contains("was lost"),
                "{error}"
            );
        }
        Ok(())
    }

    #[test]
    #[ignore = "needs a Vulkan or Metal driver, such as Mesa's lavapipe"]
    fn a_rejected_module_is_found_by_the_probe_and_names_both_versions() -> Result<()> {
        let adapter = &crate::adapters()[0];
        let required_limits =
            wgpu::Limits { max_compute_invocations_per_workgroup: 64, ..Default::default() };
        let settings = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
        let (device, queue) =
            pollster::block_on(adapter.adapter.request_device(&settings)).unwrap();
        let queue = Arc::new(Queue::new(&device, queue).into());
        let reason = adapter.tried(Ok(Wgpu { device, queue, ..Wgpu::open(adapter)? })).unwrap_err();
        for part in [&adapter.adapter.get_info().driver_info, env!("CARGO_PKG_VERSION"), "probe"] {
            assert!(reason.contains(part), "{reason}");
        }
        Ok(())
    }
}
