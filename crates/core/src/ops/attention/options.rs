//! The options of attention.

use crate::identity::hash_with_floats;

/// The options of [`attention`](super::attention). By default every query sees every key, and nothing is dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Attend {
    causality: Option<Causal>,
    scale: Option<f64>,
    dropout: f64,
    keeps_nan: bool,
}

hash_with_floats!(Attend { scale, dropout; causality, keeps_nan });

/// Which keys causal attention lets each query see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Causal {
    /// Query `i` sees the keys up to this position plus `i`.
    After(usize),
    /// The last query sees every key, and each earlier one sees one fewer.
    AtEnd,
}

impl Attend {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets query `i` see only the keys up to `i`.
    pub fn causal(self) -> Self {
        self.causal_after(0)
    }

    /// Lets query `i` see only the keys up to `cached + i`.
    pub fn causal_after(self, cached: usize) -> Self {
        Self { causality: Some(Causal::After(cached)), ..self }
    }

    /// Lets query `i` see only the keys up to `keys - queries + i`, for keys that start with those
    /// of a KV cache. The option holds no length, so one compiled graph serves every step of
    /// decoding.
    ///
    /// If samples have key lengths of their own, each one's length takes the place of `keys`.
    pub fn causal_at_end(self) -> Self {
        Self { causality: Some(Causal::AtEnd), ..self }
    }

    /// What the scores are multiplied by. The default is `1 / √features`.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Sets the probability that an attention weight is dropped. It applies in any mode, so the
    /// calling layer must check whether it is training.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Makes a query whose keys are all masked give NaN, as a plain softmax does, instead of zeros.
    pub fn plain_softmax(self) -> Self {
        Self { keeps_nan: true, ..self }
    }

    /// Which keys each query sees, if it is causal.
    pub fn causality(&self) -> Option<Causal> {
        self.causality
    }

    /// What the scores are multiplied by, if queries have this many features.
    pub fn scale_for(&self, features: usize) -> f64 {
        self.scale.unwrap_or((features.max(1) as f64).sqrt().recip())
    }

    /// The chance that a weight is dropped.
    pub fn dropout_chance(&self) -> f64 {
        self.dropout
    }

    /// Whether a query whose keys are all masked gets NaN.
    pub fn is_plain_softmax(&self) -> bool {
        self.keeps_nan
    }
}
