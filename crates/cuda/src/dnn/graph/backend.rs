//! The graph API's one kind of object: a descriptor, which is a set of attributes.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use overdub_core::Result;

use crate::bindings::cudnn_graph::*;
use crate::bindings::{Handle, Owned, call, output};
use crate::dnn::descriptors::Api;

/// Room for every note that an engine can have.
const MAX_NOTES: usize = 32;

/// An attribute's name and value.
pub(super) type Attribute<'a> = (cudnnBackendAttributeName_t, Value<'a>);

#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Flag(bool),
    Float(f32),
    Integer(i64),
    Integers(&'a [i64]),
    /// A value of the C enum that this attribute type stands for.
    Enum(cudnnBackendAttributeType_t, c_int),
    Addresses(&'a [*mut c_void]),
    /// cuDNN's handle for a GPU.
    Library(Handle),
    Descriptor(Handle),
    Descriptors(&'a [Handle]),
}

impl Value<'_> {
    /// Returns the value as a C array: the type of its elements, their number and their address.
    fn as_array(&self) -> (cudnnBackendAttributeType_t, usize, *const c_void) {
        fn array<T>(kind: c_int, all: &[T]) -> (c_int, usize, *const c_void) {
            (kind, all.len(), all.as_ptr().cast())
        }
        use std::slice::from_ref as one;
        match self {
            Self::Flag(flag) => array(CUDNN_TYPE_BOOLEAN, one(flag)),
            Self::Float(number) => array(CUDNN_TYPE_FLOAT, one(number)),
            Self::Integer(number) => array(CUDNN_TYPE_INT64, one(number)),
            Self::Integers(all) => array(CUDNN_TYPE_INT64, all),
            Self::Enum(kind, value) => array(*kind, one(value)),
            Self::Addresses(all) => array(CUDNN_TYPE_VOID_PTR, all),
            Self::Library(handle) => array(CUDNN_TYPE_HANDLE, one(handle)),
            Self::Descriptor(handle) => array(CUDNN_TYPE_BACKEND_DESCRIPTOR, one(handle)),
            Self::Descriptors(all) => array(CUDNN_TYPE_BACKEND_DESCRIPTOR, all),
        }
    }
}

/// Owns descriptors that may refer to one another, so that all of them last as long as any does.
/// Every descriptor's handle that its methods take must be one that it has returned.
pub(super) struct Descriptors {
    pub(super) api: Api,
    all: Vec<Owned>,
}

impl Drop for Descriptors {
    /// Destroys each descriptor before those that it refers to.
    fn drop(&mut self) {
        self.all.reverse();
    }
}

impl Descriptors {
    pub(super) fn new(api: Api) -> Self {
        Self { api, all: Vec::new() }
    }

    /// Creates a descriptor with no attributes.
    pub(super) fn blank(&mut self, kind: cudnnBackendDescriptorType_t) -> Result<Handle> {
        let api = self.api;
        // SAFETY: The call writes one handle, and one destructor serves every kind.
        let descriptor = unsafe {
            Owned::new(api.cudnnBackendDestroyDescriptor, |out| {
                call!(api, cudnnBackendCreateDescriptor(kind, out))
            })
        }?;
        let handle = descriptor.handle;
        self.all.push(descriptor);
        Ok(handle)
    }

    /// Creates a descriptor and finalises it, at which cuDNN checks it.
    pub(super) fn add(
        &mut self,
        kind: cudnnBackendDescriptorType_t,
        attributes: &[Attribute<'_>],
    ) -> Result<Handle> {
        let (api, descriptor) = (self.api, self.blank(kind)?);
        for (name, value) in attributes {
            let (kind, count, values) = value.as_array();
            // SAFETY: There are `count` values of that type, which the call copies.
            unsafe {
                call!(api, cudnnBackendSetAttribute(descriptor, *name, kind, count as i64, values))
            }?;
        }
        // SAFETY: The descriptor is ours, and so is each one that it refers to.
        unsafe { call!(api, cudnnBackendFinalize(descriptor)) }.map(|()| descriptor)
    }

    /// Reads an attribute into `values`, and keeps as many as were written.
    ///
    /// # Safety
    /// `T` must be the type that `kind` stands for.
    unsafe fn get<T>(
        &self,
        descriptor: Handle,
        name: cudnnBackendAttributeName_t,
        kind: cudnnBackendAttributeType_t,
        mut values: Vec<T>,
    ) -> Result<Vec<T>> {
        let (room, start) = (values.len() as i64, values.as_mut_ptr().cast());
        // SAFETY: The call writes at most `room` values, and the caller vouches for their type.
        let count = output(|count| unsafe {
            call!(self.api, cudnnBackendGetAttribute(descriptor, name, kind, room, count, start))
        })?;
        values.truncate(count.try_into().unwrap_or_default());
        Ok(values)
    }

    /// Reads an attribute that is a size.
    pub(super) fn size(&self, of: Handle, name: cudnnBackendAttributeName_t) -> Result<usize> {
        // SAFETY: The value is an `i64`.
        let all = unsafe { self.get(of, name, CUDNN_TYPE_INT64, vec![0i64]) }?;
        Ok(all.first().map_or(0, |&size| size as usize))
    }

    /// Reads an engine's numerical notes, and then its notes on behaviour.
    pub(super) fn notes(&self, engine: Handle) -> Result<[Vec<c_int>; 2]> {
        // SAFETY: Both kinds of note are C enums.
        let get = |name, kind| unsafe { self.get(engine, name, kind, vec![0; MAX_NOTES]) };
        Ok([
            get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE)?,
            get(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE)?,
        ])
    }

    /// Reads an attribute that is a list of descriptors of this `kind`, as far as the first `room`.
    pub(super) fn children(
        &mut self,
        of: Handle,
        name: cudnnBackendAttributeName_t,
        kind: cudnnBackendDescriptorType_t,
        room: usize,
    ) -> Result<Vec<Handle>> {
        let blanks = (0..room).map(|_| self.blank(kind)).collect::<Result<_>>()?;
        // SAFETY: The values are descriptors, which cuDNN fills in.
        unsafe { self.get(of, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, blanks) }
    }
}
