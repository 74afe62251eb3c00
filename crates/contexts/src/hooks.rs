//! Hooks that run before and after ops and regions, or that replace an op.
//!
//! ```
//! use overdub::context::region;
//! use overdub::contexts::hooks::Hooks;
//! use overdub::op::Unary;
//! use overdub::prelude::*;
//!
//! let x = Tensor::from_vec(vec![-2f32], [])?;
//! let hooks = Hooks::in_region("second").replace(Unary::Relu, |x| x[0].leaky_relu(0.5));
//! let sum = hooks.run(|| region("first", || x.relu())? + region("second", || x.relu()))?;
//! assert_eq!(sum.item::<f32>()?, -1.0);
//! # Ok::<(), overdub::Error>(())
//! ```

use std::fmt;
use std::sync::{Arc, Mutex};

use overdub_core::context::{Call, Context, Outputs};
use overdub_core::op::{Activation, Op};
use overdub_core::{Error, ErrorKind, Result, Tensor, within};

use crate::lock;

type Before = Box<dyn Fn(Call<'_>) -> Result<()> + Send + Sync>;
type After = Box<dyn Fn(Call<'_>, Outputs) -> Result<Outputs> + Send + Sync>;
type Matcher = Box<dyn Fn(&dyn Op) -> bool + Send + Sync>;
type Function = Box<dyn Fn(&[&Tensor]) -> Result<Tensor> + Send + Sync>;
type Leaving = Box<dyn Fn(&[Tensor]) -> Result<()> + Send + Sync>;

/// Closures to call for the ops of some code. Their own ops aren't hooked.
#[derive(Default)]
#[must_use]
pub struct Hooks {
    region: Option<String>,
    before: Vec<Before>,
    after: Vec<After>,
    replacements: Vec<Replacement>,
    entering: Vec<Before>,
    leaving: Vec<Leaving>,
    /// The results of the latest op, while execution is inside the region.
    latest: Mutex<Option<Outputs>>,
}

/// Whether a path is a region's, or lies inside it.
fn is_within(path: &str, region: &str) -> bool {
    path.strip_prefix(region).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '/']))
}

/// An op to look for, and what runs in its place.
struct Replacement {
    matches: Matcher,
    run: Function,
}

impl Hooks {
    /// Creates hooks that apply to every op.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates hooks for the ops whose [path](overdub_core::context::path) is `path` or lies inside
    /// it, such as `layer2`, or an ONNX model's `/layer2`. It is an error if no op matches.
    pub fn in_region(path: &str) -> Self {
        Self { region: Some(path.into()), ..Self::default() }
    }

    /// Calls `hook` before each op. If the hook fails, the op fails with that error.
    pub fn before(mut self, hook: impl Fn(Call<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        self.before.push(Box::new(hook));
        self
    }

    /// Calls `hook` after each op, and uses what it returns as the op's results.
    pub fn after(
        mut self,
        hook: impl Fn(Call<'_>, Outputs) -> Result<Outputs> + Send + Sync + 'static,
    ) -> Self {
        self.after.push(Box::new(hook));
        self
    }

    /// Calls `hook` with the first op, each time that execution enters the region.
    pub fn before_region(
        mut self,
        hook: impl Fn(Call<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.entering.push(Box::new(hook));
        self
    }

    /// Calls `hook` with the last op's results, each time that execution leaves the region.
    pub fn after_region(
        mut self,
        hook: impl Fn(&[Tensor]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.leaving.push(Box::new(hook));
        self
    }

    /// Replaces each op that equals `op` by a call of `with` on its inputs. Ops inside composites
    /// are replaced too, but other activations aren't decomposed, so replacing ReLU leaves softplus
    /// as it is. To differentiate the replacement, run the hooks inside `grad`.
    pub fn replace<T: Op + PartialEq>(
        mut self,
        op: T,
        with: impl Fn(&[&Tensor]) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        let matches = Box::new(move |other: &dyn Op| other.downcast_ref() == Some(&op));
        self.replacements.push(Replacement { matches, run: Box::new(with) });
        self
    }

    /// Runs `body` with the hooks.
    pub fn run<R>(self, body: impl FnOnce() -> Result<R>) -> Result<R> {
        let active = Arc::new(Active { hooks: self, is_met: false.into() });
        let result = within(Arc::clone(&active), body)?;
        active.hooks.leave()?;
        if let Some(region) = active.hooks.region.as_ref().filter(|_| !*lock(&active.is_met)) {
            let advice = "fields have their paths only inside `grad` or `context::with_paths`";
            return Err(Error::new(
                ErrorKind::Invalid,
                format!("no op was in the region `{region}`; {advice}"),
            ));
        }
        Ok(result)
    }

    fn replacement_for(&self, op: &dyn Op) -> Option<&Replacement> {
        self.replacements.iter().find(|replacement| (replacement.matches)(op))
    }

    fn leave(&self) -> Result<()> {
        let Some(outputs) = lock(&self.latest).take() else { return Ok(()) };
        self.leaving.iter().try_for_each(|hook| hook(&outputs))
    }
}

struct Active {
    hooks: Hooks,
    is_met: Mutex<bool>,
}

impl Context for Active {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let Self { hooks, is_met } = self;
        if hooks.region.as_ref().is_some_and(|region| !is_within(&call.path(), region)) {
            return hooks.leave().and_then(|()| call.proceed());
        }
        *lock(is_met) = true;
        let replacement = hooks.replacement_for(call.op());
        let looks_inside = replacement.is_none()
            && !hooks.replacements.is_empty()
            && !call.op().is::<Activation>();
        if looks_inside && call.has_part(|part| hooks.replacement_for(part).is_some()) {
            return call.recurse();
        }
        let is_first = lock(&hooks.latest).is_none();
        hooks
            .entering
            .iter()
            .filter(|_| is_first)
            .chain(&hooks.before)
            .try_for_each(|hook| hook(call))?;
        let outputs = match replacement {
            Some(replacement) => (replacement.run)(call.inputs())?.into(),
            None => call.proceed()?,
        };
        let outputs = hooks.after.iter().try_fold(outputs, |outputs, hook| hook(call, outputs))?;
        *lock(&hooks.latest) = Some(outputs.clone());
        Ok(outputs)
    }
}

impl fmt::Debug for Hooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hooks").field("region", &self.region).finish_non_exhaustive()
    }
}
