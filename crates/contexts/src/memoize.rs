//! Reusing the result of an op that has been run before on the same inputs.
//!
//! ```
//! use std::sync::Arc;
//!
//! use overdub::contexts::memoize::Memoize;
//! use overdub::prelude::*;
//!
//! let (x, memoize) = (Tensor::ones([100], DType::F32)?, Arc::new(Memoize::new(1 << 20)));
//! within(memoize.clone(), || x.exp()? + x.exp())?;
//! assert_eq!((memoize.hits(), memoize.misses()), (1, 2));
//! # Ok::<(), overdub::Error>(())
//! ```

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;

use overdub_core::context::{Call, Context, Identity, Outputs};
use overdub_core::op::{Dropout, Signature, Spec, Uniform, View};
use overdub_core::{Result, Tensor};

use crate::lock;

/// The bytes charged for each entry on top of its tensors, so that small entries are limited too.
const ENTRY_BYTES: usize = 512;

/// A context that caches ops' results, and evicts the least recently used.
///
/// Effects, random ops and ops with no [signature](overdub_core::op::Op::signature) always run, and so does an
/// op whose inputs or results carry another context's data. A result is reused whatever scope it was made in.
pub struct Memoize {
    capacity: usize,
    /// The hasher for elements, which is only set if inputs are matched by value.
    hasher: Option<RandomState>,
    cache: Mutex<Cache>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    /// An op and its inputs. The entry holds the op's results.
    Call(Signature, Vec<Identity>),
    /// A tensor's identity. The entry holds the first tensor seen with the same elements.
    Alias(Identity),
    /// A hash of a tensor's shape and elements. The entry holds the first tensor seen with them.
    Elements(u64),
}

#[derive(Default)]
struct Cache {
    /// Each entry's tensors, the time of its last use, and all the storage that it keeps alive.
    entries: HashMap<Key, (Outputs, u64, Vec<Identity>)>,
    ages: BTreeMap<u64, Key>,
    /// Each storage's bytes, and how many times entries name it.
    held: HashMap<Identity, (usize, usize)>,
    bytes: usize,
    clock: u64,
    hits: u64,
    misses: u64,
}

impl Cache {
    fn get(&mut self, key: &Key) -> Option<Outputs> {
        let (outputs, age, _) = self.entries.get_mut(key)?;
        self.clock += 1;
        let key = self.ages.remove(&std::mem::replace(age, self.clock))?;
        self.ages.insert(self.clock, key);
        Some(outputs.clone())
    }

    fn insert(&mut self, key: Key, inputs: &[&Tensor], outputs: Outputs, capacity: usize) {
        self.remove(&key);
        let mut storages = Vec::new();
        for storage in inputs.iter().copied().chain(outputs.iter()).map(Tensor::storage) {
            let whole = storage
                .clone()
                .into_tensor(&[storage.len()])
                .ok()
                .and_then(|whole| whole.identity());
            storages.extend(whole.inspect(|whole| {
                let (bytes, count) = self
                    .held
                    .entry(whole.clone())
                    .or_insert((storage.len() * storage.dtype().size(), 0));
                self.bytes += if *count == 0 { *bytes } else { 0 };
                *count += 1;
            }));
        }
        (self.clock, self.bytes) = (self.clock + 1, self.bytes + ENTRY_BYTES);
        self.ages.insert(self.clock, key.clone());
        self.entries.insert(key, (outputs, self.clock, storages));
        while let Some(oldest) =
            self.ages.values().next().filter(|_| self.bytes > capacity).cloned()
        {
            self.remove(&oldest);
        }
    }

    fn remove(&mut self, key: &Key) {
        let Some((_, age, storages)) = self.entries.remove(key) else { return };
        self.ages.remove(&age);
        self.bytes -= ENTRY_BYTES;
        for storage in storages {
            if let Entry::Occupied(mut held) = self.held.entry(storage) {
                held.get_mut().1 -= 1;
                self.bytes -= if held.get().1 == 0 { held.remove().0 } else { 0 };
            }
        }
    }
}

fn identity(x: &Tensor) -> Option<Identity> {
    x.identity().filter(|_| !x.storage().is_placeholder())
}

impl Memoize {
    /// Creates a cache that keeps up to `capacity` bytes alive, inputs included. Inputs match if
    /// they are the same view of the same memory.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, hasher: None, cache: Mutex::default() }
    }

    /// Also matches inputs that have the same elements. Each new input is then read once.
    #[must_use]
    pub fn by_value(self) -> Self {
        Self { hasher: Some(RandomState::new()), ..self }
    }

    /// Returns the number of ops whose results were reused.
    pub fn hits(&self) -> u64 {
        lock(&self.cache).hits
    }

    /// Returns the number of cacheable ops that weren't in the cache, and had to run.
    pub fn misses(&self) -> u64 {
        lock(&self.cache).misses
    }

    /// Returns the number of bytes that the cache keeps alive.
    pub fn bytes(&self) -> usize {
        lock(&self.cache).bytes
    }

    fn known(&self, key: &Key) -> Option<Tensor> {
        lock(&self.cache).get(key)?.one().ok()
    }

    /// Returns the identity of `x` or, when matching by value, of the first tensor seen that equals
    /// it.
    fn original(&self, x: &Tensor) -> Option<Identity> {
        let alias = identity(x)?;
        let Some(hasher) = &self.hasher else { return Some(alias) };
        if let Some(original) = self.known(&Key::Alias(alias.clone())) {
            return original.identity();
        }
        let read = |x: &Tensor| overdub_core::context::without_contexts(|| x.to_bytes()).ok();
        let bytes = read(x)?;
        let key = Key::Elements(hasher.hash_one((x.shape(), &bytes)));
        let is_same = |other: &Tensor| {
            Spec::like(other) == Spec::like(x) && read(other).is_some_and(|stored| stored == bytes)
        };
        let original = self.known(&key).filter(is_same).unwrap_or_else(|| x.clone());
        let mut cache = lock(&self.cache);
        cache.insert(key, &[], original.clone().into(), self.capacity);
        cache.insert(Key::Alias(alias), &[x], original.clone().into(), self.capacity);
        original.identity()
    }

    fn key(&self, call: Call<'_>) -> Option<Key> {
        let op = call.op();
        let is_skipped = op.is_effect() || op.is::<Uniform>() || op.is::<Dropout>();
        // Views are free, so they aren't cached. A reshape may copy, so it must return the same
        // tensor again.
        let is_free = op.downcast_ref().is_some_and(|view| !matches!(view, View::Reshape { .. }));
        let signature = op.signature().filter(|_| !is_skipped && !is_free)?;
        Some(Key::Call(
            signature,
            call.inputs().iter().map(|x| self.original(x)).collect::<Option<_>>()?,
        ))
    }
}

impl Context for Memoize {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let Some(key) = self.key(call) else { return call.proceed() };
        let mut cache = lock(&self.cache);
        if let Some(outputs) = cache.get(&key) {
            cache.hits += 1;
            return Ok(outputs);
        }
        cache.misses += 1;
        drop(cache);
        let outputs = call.proceed()?;
        if outputs.iter().all(|y| identity(y).is_some()) {
            lock(&self.cache).insert(key, call.inputs(), outputs.clone(), self.capacity);
        }
        Ok(outputs)
    }
}

impl fmt::Debug for Memoize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memoize({} of {} bytes)", self.bytes(), self.capacity)
    }
}
