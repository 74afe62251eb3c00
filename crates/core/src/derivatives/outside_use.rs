//! Detects a function that uses the caller's own model, instead of the copy that a derivative
//! passes (lends) to it.
//!
//! In `grad(&net, |_| net.forward(&x))`, the lent parameters reach nothing, so the gradient would be zeros.
//! This context follows what is computed from the original parameters, as the tape follows the lent ones,
//! and it is an error if that reaches the result.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use crate::adapt::{self, Leaf, Role};
use crate::context::{Call, Context, Key, Line, caller, marked, marker, with_paths};
use crate::op::{Outputs, View};
use crate::{Adapt, Error, ErrorKind, Result, Tensor, within};

const ADVICE: &str = "give both one name, as in `grad(&net, |net| …)`";

/// Runs `function` on a copy of `at` in which `track` has replaced each parameter. Returns the
/// result and that copy. `line` is where the derivative was called.
pub(super) fn call_with_lent<T: Adapt, U: Adapt>(
    at: &T,
    line: Line,
    mut track: impl FnMut(Leaf<'_>) -> Result<Tensor>,
    is_tracked: impl Fn(&Tensor) -> bool + Send + Sync + 'static,
    function: impl FnOnce(&T) -> Result<U>,
) -> Result<(U, T)> {
    let mut originals = Vec::new();
    let lent = adapt::lend(at, |leaf| {
        if leaf.role() != Role::Parameter {
            return Ok(leaf.tensor().clone());
        }
        originals.push(Original::new(leaf));
        track(leaf)
    })?;
    let guard = Arc::new(Guard::new(originals, Box::new(is_tracked)));
    let run = || marked(Arc::downgrade(&guard), || with_paths(&lent, || function(&lent)));
    let result = within(Arc::clone(&guard), run)?;
    let result = adapt::lend(&result, |leaf| guard.check_result(leaf.tensor(), line))?;
    guard.check_captured(line)?;
    Ok((result, lent))
}

impl Tensor {
    /// Returns this tensor as the result of a function that has nothing to do, such as a cast to
    /// the same type. A plain clone would make a use of an original parameter look like a constant,
    /// and so hide it from the check.
    #[track_caller]
    pub(crate) fn passed_through(&self) -> Self {
        let innermost = marker::<Weak<Guard>>().and_then(|guard| guard.upgrade());
        let (mut handle, line) = (self.clone(), caller());
        for guard in std::iter::successors(innermost, |guard| guard.outer.upgrade()) {
            if let Some(outside) =
                guard.original_use(self, line).filter(|found| !found.may_be_clone)
            {
                handle = guard.key.attach(&handle, outside);
            }
        }
        handle
    }
}

/// A parameter as the caller holds it.
struct Original {
    tensor: Tensor,
    path: String,
    /// The address of the caller's handle, if that distinguishes it from a clone. It is `None` for
    /// a tied parameter, because clones of a model share that handle. It is also `None` for a lone
    /// tensor, which may well be meant as a constant too, as in `grad(x, |y| x * y)`.
    address: Option<usize>,
}

impl Original {
    fn new(leaf: Leaf<'_>) -> Self {
        let is_telling = !leaf.is_tied() && !leaf.path().is_empty();
        let address = is_telling.then(|| std::ptr::from_ref(leaf.tensor()).addr());
        Self { tensor: leaf.tensor().clone(), path: leaf.path().to_owned(), address }
    }

    fn name(&self) -> String {
        if self.path.is_empty() { "the tensor".to_owned() } else { format!("`{}`", self.path) }
    }
}

/// The mark on a tensor that was computed from an original parameter.
#[derive(Clone, Copy)]
struct OutsideUse {
    /// The index of that parameter in `Guard::originals`.
    index: usize,
    line: Line,
    /// Whether the use may have been of a clone. A clone is a legitimate constant, unless the
    /// function ignores its argument altogether.
    may_be_clone: bool,
}

struct Guard {
    /// The caller's parameters, sorted by the address of their storage.
    originals: Vec<Original>,
    is_tracked: Box<dyn Fn(&Tensor) -> bool + Send + Sync>,
    is_argument_used: AtomicBool,
    key: Key<OutsideUse>,
    /// The guard of the enclosing derivative, if there is one.
    outer: Weak<Self>,
}

impl Guard {
    fn new(
        mut originals: Vec<Original>,
        is_tracked: Box<dyn Fn(&Tensor) -> bool + Send + Sync>,
    ) -> Self {
        originals.sort_by_key(|original| original.tensor.storage().address());
        let outer = marker().unwrap_or_default();
        Self { originals, is_tracked, is_argument_used: false.into(), key: Key::new(), outer }
    }

    /// Returns the outside use, if `x` is an original parameter or was computed from one.
    fn outside_use(&self, x: &Tensor, line: Line) -> Option<OutsideUse> {
        let inherited = self.key.get(x).copied();
        if (self.is_tracked)(x) {
            self.is_argument_used.store(true, Ordering::Relaxed);
            return inherited;
        }
        self.gravest(inherited.into_iter().chain(self.original_use(x, line)))
    }

    /// Returns the outside use, if `x` itself is an original parameter or a clone of one.
    fn original_use(&self, x: &Tensor, line: Line) -> Option<OutsideUse> {
        let storage = x.storage().address();
        let first =
            self.originals.partition_point(|other| other.tensor.storage().address() < storage);
        let candidates = self.originals.iter().enumerate().skip(first);
        let uses = candidates
            .take_while(|(_, original)| original.tensor.storage().is(x.storage()))
            .filter(|(_, original)| Arc::ptr_eq(&original.tensor.view, &x.view))
            .map(|(index, original)| {
                let may_be_clone = original.address != Some(std::ptr::from_ref(x).addr());
                OutsideUse { index, line, may_be_clone }
            });
        uses.min_by_key(|outside| outside.may_be_clone)
    }

    /// Returns the most serious of `uses`, if it is a mistake given what has been seen so far. A
    /// use of an original is more serious than a use of what may be a clone.
    fn gravest(&self, uses: impl Iterator<Item = OutsideUse>) -> Option<OutsideUse> {
        let gravest = uses.min_by_key(|outside| outside.may_be_clone);
        gravest.filter(|outside| {
            !(outside.may_be_clone && self.is_argument_used.load(Ordering::Relaxed))
        })
    }

    fn check_result(&self, y: &Tensor, line: Line) -> Result<Tensor> {
        let Some(outside) = self.gravest(self.outside_use(y, line).into_iter()) else {
            return Ok(self.key.strip(y));
        };
        let name = self.originals[outside.index].name();
        let message = match outside.may_be_clone {
            true => format!(
                "the function ignores the argument that it is lent, and uses {name} from outside; {ADVICE}"
            ),
            false => format!(
                "the function uses {name} from outside, and not from the argument that it is lent, so that use \
                 would have no derivative; {ADVICE}, or make the constant from a clone or with `stop_gradient`"
            ),
        };
        Err(Error::new(ErrorKind::Context, message).in_op_at("derivative", &[], outside.line))
    }

    /// Fails if a function that is being captured ignores its argument. There the originals are
    /// placeholders, so the caller's own tensors can't be recognised, and only this case is caught.
    fn check_captured(&self, line: Line) -> Result<()> {
        let mut storages = self.originals.iter().map(|original| original.tensor.storage());
        let is_captured = storages.any(|storage| storage.is_placeholder() && !storage.is_sample());
        if !is_captured || self.is_argument_used.load(Ordering::Relaxed) {
            return Ok(());
        }
        let message = format!(
            "the function ignores the argument that it is lent, so whatever it uses is from outside; {ADVICE}"
        );
        Err(Error::new(ErrorKind::Context, message).in_op_at("derivative", &[], line))
    }
}

impl Context for Guard {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        let uses = call.inputs().iter().filter_map(|x| self.outside_use(x, call.location()));
        let (outside, outputs) = (self.gravest(uses), call.proceed()?);
        let Some(outside) = outside else { return Ok(outputs) };
        let is_stopped = matches!(call.op().downcast_ref(), Some(View::StopGradient));
        // No derivative passes through integers or masks, so none is lost there.
        let mark = |y: &Tensor| match y.dtype().is_differentiable() && !is_stopped {
            true => self.key.attach(y, outside),
            false => self.key.strip(y),
        };
        Ok(outputs.iter().map(mark).collect())
    }
}
