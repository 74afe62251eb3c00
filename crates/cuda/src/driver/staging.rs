//! Uploading through pinned memory, so that the host goes on while the copy waits its turn.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::{NonNull, null_mut};

use overdub_core::Result;

use super::Stream;
use crate::bindings::cuda::{CU_EVENT_DISABLE_TIMING, CUdeviceptr, CUevent};
use crate::bindings::{call, output};

/// Small uploads share a page, and a large one takes several.
const PAGE_BYTES: usize = 8 << 20;
/// The most pages in flight, which hold a few batches of photos. At this limit the host waits for
/// the oldest.
const MAX_PAGES: usize = 32;

/// Pages in the order that they were filled in. They are never freed.
#[derive(Default)]
pub(super) struct Staging(VecDeque<Page>);

struct Page {
    start: NonNull<u8>,
    used: usize,
    /// An event that is recorded after the last copy out of the page.
    emptied: CUevent,
}

// SAFETY: Pinned memory belongs to no thread.
unsafe impl Send for Page {}

impl Page {
    fn new(stream: &Stream) -> Option<Self> {
        let (api, mut start) = (stream.api, null_mut());
        // SAFETY: Each call writes one pointer, and the page is only freed before anything has used it.
        let emptied = unsafe {
            call!(api, cuMemHostAlloc(&raw mut start, PAGE_BYTES, 0)).ok()?;
            let event = output(|out| call!(api, cuEventCreate(out, CU_EVENT_DISABLE_TIMING)));
            event.inspect_err(|_| _ = call!(api, cuMemFreeHost(start))).ok()?
        };
        Some(Self { start: NonNull::new(start.cast())?, used: 0, emptied })
    }
}

impl Staging {
    /// Returns a page that has room, or `None` if no memory can be pinned.
    fn page(&mut self, stream: &Stream) -> Result<Option<&mut Page>> {
        if self.0.back().is_none_or(|last| last.used == PAGE_BYTES) {
            // SAFETY: Events are never destroyed.
            let is_idle =
                |page: &Page| unsafe { call!(stream.api, cuEventQuery(page.emptied)) }.is_ok();
            let grows = self.0.len() < MAX_PAGES && !self.0.front().is_some_and(is_idle);
            if let Some(page) = grows.then(|| Page::new(stream)).flatten() {
                self.0.push_back(page);
            } else if let Some(oldest) = self.0.front_mut() {
                // SAFETY: As above.
                unsafe { call!(stream.api, cuEventSynchronize(oldest.emptied)) }?;
                oldest.used = 0;
                self.0.rotate_left(1);
            }
        }
        Ok(self.0.back_mut())
    }

    /// Queues a copy of `bytes` to the device address `to`. The context must be current.
    pub(super) fn upload(
        &mut self,
        stream: &Stream,
        mut to: CUdeviceptr,
        mut bytes: &[u8],
    ) -> Result<()> {
        let (api, handle) = (stream.api, stream.handle);
        while !bytes.is_empty() {
            let Some(page) = self.page(stream)? else {
                // SAFETY: The copy finishes before the borrow of `bytes` ends.
                unsafe {
                    call!(api, cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), handle))
                }?;
                return stream.finish();
            };
            let (now, later) = bytes.split_at(bytes.len().min(PAGE_BYTES - page.used));
            // SAFETY: This part of the page isn't reused until the page's event, which is recorded
            // after the copy, has passed.
            unsafe {
                let from = page.start.add(page.used).as_ptr();
                from.copy_from_nonoverlapping(now.as_ptr(), now.len());
                page.used = (page.used + now.len()).next_multiple_of(256);
                call!(api, cuMemcpyHtoDAsync_v2(to, from.cast(), now.len(), handle))?;
                call!(api, cuEventRecord(page.emptied, handle))?;
            }
            (to, bytes) = (to + now.len() as u64, later);
        }
        Ok(())
    }
}
