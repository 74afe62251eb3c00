//! Decoding a file as it is read, so that each tensor's bytes go straight to memory of their own.
//!
//! A tensor may start at any byte of a file. In a copy of the whole file, few tensors would be
//! aligned well enough to use in place, and the rest would be held twice.

use std::io::{BufRead, BufReader, Read};

use overdub_core::backend::HostBytes;
use overdub_core::{DType, Error, Result, Tensor};
use prost::bytes::{Buf, Bytes};
use prost::{DecodeError, Message};

/// Decodes the `len` bytes that `reader` has left. The outer error is from reading them.
pub(crate) fn decode<M: Message + Default>(
    reader: impl Read,
    len: usize,
) -> Result<Result<M, DecodeError>> {
    let mut stream = Stream { reader: BufReader::new(reader), remaining: len, failure: None };
    stream.refill();
    let message = M::decode(&mut stream);
    stream.failure.map_or(Ok(message), Err)
}

/// A [`Buf`] can't fail. So after a failure this gives zeros, which are no valid field, and so end the decoding.
struct Stream<R> {
    reader: BufReader<R>,
    remaining: usize,
    failure: Option<Error>,
}

impl<R: Read> Stream<R> {
    fn refill(&mut self) {
        if self.remaining > 0 && self.failure.is_none() {
            self.failure = match self.reader.fill_buf() {
                Ok([]) => Some(crate::malformed("it was cut short while it was being read")),
                Ok(_) => None,
                Err(error) => Some(error.into()),
            };
        }
    }
}

impl<R: Read> Buf for Stream<R> {
    fn remaining(&self) -> usize {
        self.remaining
    }

    fn chunk(&self) -> &[u8] {
        let chunk = if self.failure.is_some() { &[0; 256] } else { self.reader.buffer() };
        &chunk[..chunk.len().min(self.remaining)]
    }

    fn advance(&mut self, mut count: usize) {
        while count > 0 && self.remaining > 0 {
            let step = count.min(self.chunk().len());
            self.reader.consume(step);
            (count, self.remaining) = (count - step, self.remaining - step);
            self.refill();
        }
    }

    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        if len <= self.reader.capacity() {
            let mut short = vec![0; len];
            self.copy_to_slice(&mut short);
            return short.into();
        }
        let vector = Tensor::from_reader(&mut self.reader, DType::U8, [len]);
        self.remaining -= len;
        match vector.and_then(|vector| HostBytes::of(&vector)) {
            Ok(bytes) => {
                self.refill();
                Bytes::from_owner(Aligned(bytes))
            }
            Err(error) => {
                self.failure.get_or_insert(error);
                Bytes::new()
            }
        }
    }
}

/// Bytes in a tensor's memory, which is aligned for any kernel.
struct Aligned(HostBytes);

impl AsRef<[u8]> for Aligned {
    fn as_ref(&self) -> &[u8] {
        self.0.get().unwrap_or_default()
    }
}
