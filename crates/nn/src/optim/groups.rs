//! Settings for the parameters whose paths match a pattern.

use overdub_core::{Adapt, Result, ensure};

/// Settings that override the optimiser's for some parameters: see
/// [`Optimizer::group`](super::Optimizer::group).
#[derive(Clone, Copy, Debug, Default, PartialEq, Adapt)]
#[adapt(crate = "overdub_core")]
#[must_use]
pub struct Group {
    pub(super) rate_factor: Option<f64>,
    pub(super) weight_decay: Option<f64>,
    pub(super) sign_decay: Option<f64>,
    pub(super) is_frozen: Option<bool>,
}

impl Group {
    /// A group that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the factor that the learning rate is multiplied by.
    pub fn rate_factor(self, factor: f64) -> Self {
        Self { rate_factor: Some(factor), ..self }
    }

    /// The weight decay, in place of the optimiser's.
    pub fn weight_decay(self, decay: f64) -> Self {
        Self { weight_decay: Some(decay), ..self }
    }

    /// The sign decay, in place of the optimiser's.
    pub fn sign_decay(self, decay: f64) -> Self {
        Self { sign_decay: Some(decay), ..self }
    }

    /// Whether the parameters stay as they are. Their gradients are still computed, and running state
    /// still moves: [`Frozen::only`](overdub_core::Frozen::only) stops both.
    pub fn frozen(self, is_frozen: bool) -> Self {
        Self { is_frozen: Some(is_frozen), ..self }
    }
}

/// Patterns with their groups, of which later ones override earlier ones.
#[derive(Clone, Debug, Default, Adapt)]
#[adapt(crate = "overdub_core")]
pub(super) struct Groups(pub(super) Vec<(String, Group)>);

impl Groups {
    pub(super) fn of(&self, path: &str) -> Group {
        let matching = self.0.iter().filter(|(pattern, _)| matches(pattern, path));
        matching.fold(Group::new(), |earlier, (_, later)| Group {
            rate_factor: later.rate_factor.or(earlier.rate_factor),
            weight_decay: later.weight_decay.or(earlier.weight_decay),
            sign_decay: later.sign_decay.or(earlier.sign_decay),
            is_frozen: later.is_frozen.or(earlier.is_frozen),
        })
    }

    /// Fails if a pattern matches none of `paths`, since it is then most likely misspelt.
    pub(super) fn check<'a>(&self, paths: impl Iterator<Item = &'a String> + Clone) -> Result<()> {
        for (pattern, _) in &self.0 {
            ensure!(
                paths.clone().any(|path| matches(pattern, path)),
                Invalid,
                "no parameter's path matches `{pattern}`"
            );
        }
        Ok(())
    }
}

/// Whether the pattern matches the path, or the path of a part that holds it.
fn matches(pattern: &str, path: &str) -> bool {
    match pattern.split_once('*') {
        None => {
            path.strip_prefix(pattern).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        }
        Some((start, pattern)) => path.strip_prefix(start).is_some_and(|rest| {
            (0..=rest.len())
                .filter_map(|skipped| rest.get(skipped..))
                .any(|rest| matches(pattern, rest))
        }),
    }
}
