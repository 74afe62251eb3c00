//! Sums across the GPUs of several processes, through NCCL.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;
use std::{fmt, thread};

use overdub_core::op::{self, Op, Outputs, Spec};
use overdub_core::{DType, Device, Error, ErrorKind, Result, Tensor, ensure};
use overdub_gpu::driver::Offer;

use crate::bindings::nccl::*;
use crate::bindings::{Handle, call, output};
use crate::discovery::{self, Loaded};
use crate::driver::{Cuda, Stream, queue};
use crate::gpus;

/// The status bytes that start a rank's message while the ranks connect. `FAILED` is followed by
/// the reason.
const READY: u8 = 0;
const WAITING: u8 = 1;
const FAILED: u8 = 2;

type Gather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>>;

/// One GPU's membership of a job's NCCL communicator. The communicator lasts as long as the
/// process, since freeing one either waits for ranks that may have died or aborts the sums under
/// way.
#[derive(Clone)]
pub struct Nccl {
    api: &'static Loaded<Functions>,
    communicator: Handle,
    stream: Arc<Stream>,
}

impl Nccl {
    /// Connects the ranks, which must all call this together. `gather` returns every rank's bytes,
    /// and only its failures become the outer error. If any rank can't use NCCL, every rank gets
    /// the reason as the inner error.
    pub fn connect(
        device: &Device,
        rank: usize,
        gather: Gather<'_>,
    ) -> Result<Result<Self, String>> {
        let prepared = prepare(device, rank);
        let greeting = match &prepared {
            Ok((api, _, id)) => [&[READY][..], &id.0, api.version.to_string().as_bytes()].concat(),
            Err(error) => failed(error),
        };
        let greetings = gather(&greeting)?;
        if let Some(reason) = first_failure(&greetings) {
            return Ok(Err(reason));
        }
        let (api, stream, mut id) = prepared?;
        let version = |greeting: &[u8]| greeting[1 + size_of::<UniqueId>()..].to_vec();
        if greetings.iter().any(|other| version(other) != version(&greeting)) {
            return Ok(Err("the ranks have different versions of NCCL".into()));
        }
        id.0.copy_from_slice(&greetings[0][1..=size_of::<UniqueId>()]);

        // Joining blocks until every rank has joined, which is for ever if one has failed. So it
        // runs on a thread that can be abandoned, while this thread polls the ranks for failures.
        let ((sender, receiver), size, held) = (channel(), greetings.len(), Arc::clone(&stream));
        let join = move || {
            // SAFETY: The call writes one handle.
            let init =
                |out| unsafe { call!(api, ncclCommInitRank(out, size as i32, id, rank as i32)) };
            _ = sender.send(held.current(|| output(init)));
        };
        _ = thread::Builder::new().name("overdub-nccl".into()).spawn(join);
        let mut outcome = None;
        loop {
            outcome = outcome.or_else(|| match receiver.recv_timeout(Duration::from_millis(50)) {
                Ok(outcome) => Some(outcome),
                Err(RecvTimeoutError::Timeout) => None,
                Err(_) => Some(Err(Error::new(ErrorKind::Device, "its thread didn't run"))),
            });
            let news = gather(&match &outcome {
                Some(Ok(_)) => vec![READY],
                Some(Err(error)) => failed(error),
                None => vec![WAITING],
            })?;
            if let Some(reason) = first_failure(&news) {
                return Ok(Err(reason));
            }
            if let Some(Ok(communicator)) = outcome
                && news.iter().all(|message| message == &[READY])
            {
                return Ok(Ok(Self { api, communicator, stream }));
            }
        }
    }

    /// Queues the sum over the ranks of a vector of `f32`, `f64` or `i64`.
    pub fn sum(&self, flat: &Tensor) -> Result<Tensor> {
        if flat.is_empty() { Ok(flat.clone()) } else { op::apply(self, &[flat])?.one() }
    }

    pub(crate) fn accept(&self, offer: &Offer<'_, Cuda>) -> Result<Outputs> {
        let [x] = op::exactly(offer.inputs())?;
        let (count, dtype, nccl) = (x.len(), element(x.dtype())?, self.clone());
        let dense = match x.strides() {
            [1] => x.clone(),
            _ => offer.copy(x, &[0])?,
        };
        let total = offer.blank(x.shape(), &[0], x.dtype())?;
        // SAFETY: Both buffers hold `count` elements of `dtype`, and are kept until the stream is
        // done with them.
        queue(offer, [&total], [&dense], move |[to], [from]| unsafe {
            let Self { api, communicator, stream } = &nccl;
            call!(api, ncclAllReduce(from, to, count, dtype, ncclSum, *communicator, stream.handle))
        })?;
        Ok(total.into())
    }
}

/// The library, the device's stream, and on rank 0 the job's id.
fn prepare(
    device: &Device,
    rank: usize,
) -> Result<(&'static Loaded<Functions>, Arc<Stream>, UniqueId)> {
    let stream = gpus()?.iter().find_map(|gpu| gpu.stream(device));
    let stream = stream.ok_or_else(|| Error::new(ErrorKind::Device, "it isn't a CUDA device"))?;
    let (api, mut id) = (discovery::nccl().needed()?, UniqueId([0; _]));
    if rank == 0 {
        // SAFETY: The call writes one id.
        stream.current(|| unsafe { call!(api, ncclGetUniqueId(&raw mut id)) })?;
    }
    Ok((api, stream, id))
}

fn failed(error: &Error) -> Vec<u8> {
    [&[FAILED][..], error.to_string().as_bytes()].concat()
}

fn first_failure(messages: &[Vec<u8>]) -> Option<String> {
    messages.iter().enumerate().find_map(|(rank, message)| {
        let reason = String::from_utf8_lossy(message.strip_prefix(&[FAILED])?);
        Some(format!("rank {rank} can't use NCCL: {reason}"))
    })
}

fn element(dtype: DType) -> Result<ncclDataType_t> {
    match dtype {
        DType::F32 => Ok(ncclFloat32),
        DType::F64 => Ok(ncclFloat64),
        DType::I64 => Ok(ncclInt64),
        _ => Err(Error::new(ErrorKind::DType, format!("{dtype} isn't summed across GPUs"))),
    }
}

impl Op for Nccl {
    fn name(&self) -> &str {
        "nccl_all_reduce"
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        let [flat] = op::exactly(inputs)?;
        ensure!(flat.rank() == 1, Invalid, "it takes a vector");
        element(flat.dtype()).map(|_| Spec::like(flat).into())
    }

    fn is_effect(&self) -> bool {
        true
    }
}

impl fmt::Display for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NCCL {}", self.api.version)
    }
}

impl fmt::Debug for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
