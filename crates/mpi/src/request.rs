//! Non-blocking collectives that own their buffers, and can be given up on.
//!
//! The `mpi` crate's own requests borrow their buffers, and panic unless they complete.
#![expect(unsafe_code)]

use std::mem::{self, MaybeUninit};
use std::thread;
use std::time::{Duration, Instant};

use mpi::collective::SystemOperation;
use mpi::datatype::Equivalence;
use mpi::ffi;
use mpi::raw::AsRaw;
use mpi::topology::SimpleCommunicator;
use overdub_core::backend::HostBytes;
use overdub_core::{DType, Error, ErrorKind, Result, Tensor, ensure};
use overdub_kernels::Buffer;

/// The most bytes in one call. MPI counts in an `int`.
const PIECE: usize = 1 << 28;

/// A collective under way. MPI's own errors end the job, as they do by default, so no call's status
/// needs checking.
pub(crate) struct Request {
    /// An MPI request for each piece that isn't known to be complete. While any remain, MPI owns
    /// the buffers.
    pieces: Vec<ffi::MPI_Request>,
    sent: Option<HostBytes>,
    /// This is boxed because a short buffer keeps its bytes inline, and those mustn't move.
    received: Box<Buffer<u8>>,
    dtype: DType,
}

impl Request {
    /// Starts an all-reduce. It is out of place, so that Open MPI can use its ring algorithm.
    pub(crate) fn reduce(
        ranks: &SimpleCommunicator,
        flat: &Tensor,
        operation: SystemOperation,
    ) -> Result<Self> {
        let dtype = flat.dtype();
        let element = match dtype {
            DType::F32 => f32::equivalent_datatype(),
            DType::F64 => f64::equivalent_datatype(),
            DType::I64 => i64::equivalent_datatype(),
            _ => return Err(Error::new(ErrorKind::DType, format!("MPI isn't given {dtype}"))),
        };
        let sent = HostBytes::of(flat)?;
        let from = sent.get()?;
        let mut received = Box::new(Buffer::new(from.len())?);
        let start = |(from, to): (&[u8], &mut [u8])| {
            let mut request = MaybeUninit::uninit();
            // SAFETY: both slices hold that many aligned elements of that type. They are neither moved,
            // touched nor freed until the request completes. The call writes the request.
            unsafe {
                ffi::MPI_Iallreduce(
                    from.as_ptr().cast(),
                    to.as_mut_ptr().cast(),
                    (from.len() / dtype.size()) as i32,
                    element.as_raw(),
                    operation.as_raw(),
                    ranks.as_raw(),
                    request.as_mut_ptr(),
                );
                request.assume_init()
            }
        };
        let pieces = from.chunks(PIECE).zip(received.chunks_mut(PIECE)).map(start).collect();
        Ok(Self { pieces, sent: Some(sent), received, dtype })
    }

    /// Starts a broadcast of `len` bytes from `root`. Only the root passes `sent`.
    pub(crate) fn broadcast(
        ranks: &SimpleCommunicator,
        root: usize,
        len: usize,
        sent: Option<&[u8]>,
    ) -> Result<Self> {
        let mut received = Box::new(Buffer::new(len)?);
        sent.inspect(|sent| received.copy_from_slice(sent));
        let start = |piece: &mut [u8]| {
            let mut request = MaybeUninit::uninit();
            // SAFETY: as in `reduce`.
            unsafe {
                ffi::MPI_Ibcast(
                    piece.as_mut_ptr().cast(),
                    piece.len() as i32,
                    u8::equivalent_datatype().as_raw(),
                    root as i32,
                    ranks.as_raw(),
                    request.as_mut_ptr(),
                );
                request.assume_init()
            }
        };
        let pieces = received.chunks_mut(PIECE).map(start).collect();
        Ok(Self { pieces, sent: None, received, dtype: DType::U8 })
    }

    /// Returns whether the collective has completed. Polling is also what lets MPI make progress.
    pub(crate) fn is_done(&mut self) -> bool {
        self.pieces.retain_mut(|request| {
            let mut is_done = 0;
            // SAFETY: the request is live, since one that completes is removed at once.
            unsafe { ffi::MPI_Test(request, &raw mut is_done, ffi::RSMPI_STATUS_IGNORE) };
            is_done == 0
        });
        self.pieces.is_empty()
    }

    /// Waits for the result without sleeping. Use it when all ranks are known to have started the
    /// collective.
    pub(crate) fn wait(self, patience: Duration) -> Result<Tensor> {
        self.poll(patience, |_| thread::yield_now())
    }

    /// Waits for the result when another rank may be slow to arrive. It sleeps between later polls,
    /// which frees the core and adds at most 1% to the wait.
    pub(crate) fn wait_idly(self, patience: Duration) -> Result<Tensor> {
        self.poll(patience, |waited| match waited.as_millis() {
            ..100 => thread::yield_now(),
            _ => thread::sleep(Duration::from_micros(200)),
        })
    }

    fn poll(mut self, patience: Duration, pause: impl Fn(Duration)) -> Result<Tensor> {
        let start = Instant::now();
        while !self.is_done() {
            ensure!(
                start.elapsed() < patience,
                Io,
                "another rank hasn't answered for {} s, so it has died or is stuck; \
                 if it is only slow, raise OVERDUB_MPI_TIMEOUT",
                patience.as_secs_f64()
            );
            pause(start.elapsed());
        }
        HostBytes::vector(self.dtype, mem::take(&mut *self.received))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // A collective can't be cancelled, so MPI keeps the buffers of one that never completed.
        if !self.pieces.is_empty() {
            mem::forget((self.sent.take(), mem::take(&mut self.received)));
        }
    }
}
