//! Data that contexts attach to tensors, and dropping long chains of it without recursion.

use std::any::Any;
use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use smallvec::SmallVec;

use crate::Tensor;

/// A context's own slot on every tensor, for values of type `T`.
///
/// Two keys never see each other's values, even if their types are the same. A value belongs to a
/// handle and its clones: no op's result inherits it, and it is dropped with the last of them.
///
/// ```
/// use overdub::context::Key;
/// use overdub::prelude::*;
///
/// let unit = Key::new();
/// let plain = Tensor::ones([3], DType::F32)?;
/// let length = unit.attach(&plain, "metres");
/// assert_eq!((unit.get(&length), unit.get(&plain)), (Some(&"metres"), None));
/// # Ok::<(), overdub::Error>(())
/// ```
pub struct Key<T> {
    slot: Arc<Slot>,
    value: PhantomData<fn(T) -> T>,
}

impl<T> fmt::Debug for Key<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

/// A key's identity.
#[derive(Default)]
struct Slot {
    /// While this is set, it is an error for a tensor with this key's value to reach a back end,
    /// because the op has bypassed the key's context.
    required: AtomicBool,
}

/// A list of values, newest first, whose tail may be shared with other handles.
#[derive(Clone, Default)]
pub(crate) struct Attachments(Option<Arc<Link>>);

struct Link {
    slot: Arc<Slot>,
    value: Shared<dyn Any + Send + Sync>,
    rest: Attachments,
}

impl Attachments {
    #[inline]
    fn links(&self) -> impl Iterator<Item = &Link> {
        std::iter::successors(self.0.as_deref(), |link| link.rest.0.as_deref())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    pub(crate) fn any_required(&self) -> bool {
        self.links().any(|link| link.slot.required.load(Ordering::Relaxed))
    }

    fn without(&self, slot: &Arc<Slot>) -> Self {
        match self.0.as_deref() {
            None => Self(None),
            Some(link) if Arc::ptr_eq(&link.slot, slot) => link.rest.clone(),
            Some(Link { slot: other, value, rest }) => {
                let link = Link {
                    slot: Arc::clone(other),
                    value: value.clone(),
                    rest: rest.without(slot),
                };
                Self(Some(Arc::new(link)))
            }
        }
    }
}

impl<T: Send + Sync + 'static> Key<T> {
    /// A key that is unlike every other.
    pub fn new() -> Self {
        Self { slot: Arc::default(), value: PhantomData }
    }

    /// A new handle on `tensor` that carries `value`, in place of any earlier one of this key.
    #[must_use]
    pub fn attach(&self, tensor: &Tensor, value: T) -> Tensor {
        let rest = self.others(tensor);
        let link =
            Link { slot: Arc::clone(&self.slot), value: Shared(Some(Arc::new(value))), rest };
        tensor.with_attachments(Attachments(Some(Arc::new(link))))
    }

    /// The value that this handle carries.
    pub fn get<'a>(&self, tensor: &'a Tensor) -> Option<&'a T> {
        let link = tensor.attachments.links().find(|link| Arc::ptr_eq(&link.slot, &self.slot))?;
        (&*link.value as &dyn Any).downcast_ref()
    }

    /// A new handle on `tensor` that carries only the values of other keys.
    #[must_use]
    pub fn strip(&self, tensor: &Tensor) -> Tensor {
        tensor.with_attachments(self.others(tensor))
    }

    /// Applies [`strip`](Self::strip) to each tensor. A tensor that carries no value of this key is
    /// borrowed, so it stays the very same handle.
    pub(crate) fn strip_all<'a>(&self, tensors: &[&'a Tensor]) -> SmallVec<[Cow<'a, Tensor>; 4]> {
        let strip =
            |&x| if self.get(x).is_some() { Cow::Owned(self.strip(x)) } else { Cow::Borrowed(x) };
        tensors.iter().map(strip).collect()
    }

    fn others(&self, tensor: &Tensor) -> Attachments {
        match self.get(tensor) {
            Some(_) => tensor.attachments.without(&self.slot),
            None => tensor.attachments.clone(),
        }
    }

    /// Runs `body`. During it, an op fails if an input still carries this key's value when the op
    /// reaches its back end.
    pub(crate) fn requiring<R>(&self, body: impl FnOnce() -> R) -> R {
        struct Release<'a>(&'a Slot);

        impl Drop for Release<'_> {
            fn drop(&mut self) {
                self.0.required.store(false, Ordering::Relaxed);
            }
        }

        self.slot.required.store(true, Ordering::Relaxed);
        let _release = Release(&self.slot);
        body()
    }
}

impl<T: Send + Sync + 'static> Default for Key<T> {
    fn default() -> Self {
        Self::new()
    }
}

/// An `Arc` that can form chains of any length without overflowing the stack when dropped. A value
/// that is released during another's drop is queued, and dropped afterwards.
pub(crate) struct Shared<T: ?Sized + Erase>(Option<Arc<T>>);

type Erased = Arc<dyn Any + Send + Sync>;

pub(crate) trait Erase {
    fn erase(self: Arc<Self>) -> Erased;
}

impl<T: Any + Send + Sync> Erase for T {
    fn erase(self: Arc<Self>) -> Erased {
        self
    }
}

impl Erase for dyn Any + Send + Sync {
    fn erase(self: Arc<Self>) -> Erased {
        self
    }
}

impl<T: Erase> Shared<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(Arc::new(value)))
    }
}

impl<T: ?Sized + Erase> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: ?Sized + Erase> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_deref().expect("only `drop` takes the value")
    }
}

impl<T: ?Sized + Erase> Drop for Shared<T> {
    fn drop(&mut self) {
        thread_local! {
            /// The queue of values to drop. It is `Some` while this thread is dropping a `Shared`.
            static WAITING: RefCell<Option<Vec<Erased>>> = const { RefCell::new(None) };
        }

        struct Finish<'a>(&'a RefCell<Option<Vec<Erased>>>);

        impl Drop for Finish<'_> {
            fn drop(&mut self) {
                let next = || self.0.borrow_mut().as_mut().and_then(Vec::pop);
                while next().is_some() {}
                self.0.take();
            }
        }

        let Some(last) = self.0.take().filter(|value| Arc::strong_count(value) == 1) else {
            return;
        };
        _ = WAITING.try_with(|waiting| {
            let mut queue = waiting.borrow_mut();
            if let Some(queue) = queue.as_mut() {
                return queue.push(T::erase(last));
            }
            *queue = Some(Vec::new());
            drop(queue);
            let _finish = Finish(waiting);
            drop(last);
        });
    }
}
