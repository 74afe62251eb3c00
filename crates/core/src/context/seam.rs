//! The one path that every op takes: validation, then each context, then the back end.

use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;

use super::Site;
use super::parts::Parts;
use super::stack::{self, Frame, Line, attributed_to, with_contexts, within, without_contexts};
use crate::backend::{Storage, Task};
use crate::derivatives::unused;
use crate::error::ensure;
use crate::op::{Op, Outputs, Spec};
use crate::ops::complex;
use crate::{Error, ErrorKind, Result, Tensor};

/// Validates an op, and runs it under the current contexts.
#[inline]
#[track_caller]
pub fn apply(op: &dyn Op, inputs: &[&Tensor]) -> Result<Outputs> {
    apply_into(op, inputs, &mut [])
}

/// Like [`apply`], but offers the back end spare storage for each result, as a memory planner does.
/// A buffer is only taken if no context is active, and only overwritten if nothing else shares it.
#[track_caller]
pub fn apply_into(
    op: &dyn Op,
    inputs: &[&Tensor],
    buffers: &mut [Option<Storage>],
) -> Result<Outputs> {
    let line = stack::caller();
    // Nothing is moved out of a `Result` here, since each move is a real share of a small op.
    let mut result = match check_devices(inputs).and_then(|()| op.infer(inputs)) {
        Ok(ref specs) => Request { op, inputs, specs, line }.run(buffers),
        Err(error) => Err(error),
    };
    if let Err(error) = &mut result {
        error.name_op(op.name(), inputs, line);
    }
    result
}

#[inline]
fn check_devices(inputs: &[&Tensor]) -> Result<()> {
    for pair in inputs.windows(2) {
        let (a, b) = (pair[0].device(), pair[1].device());
        ensure!(a == b, Device, "the inputs are on both {a} and {b}; move them with `to`");
    }
    Ok(())
}

/// An op that has been validated.
#[derive(Clone, Copy)]
struct Request<'a> {
    op: &'a dyn Op,
    inputs: &'a [&'a Tensor],
    specs: &'a [Spec],
    line: Line,
}

impl Request<'_> {
    #[inline(always)]
    fn run(self, buffers: &mut [Option<Storage>]) -> Result<Outputs> {
        let Self { op, inputs, specs, .. } = self;
        specs.iter().try_for_each(Spec::check)?;
        // This check comes before the contexts, so that an unused gradient keeps its mark during
        // capture too.
        if inputs.iter().any(|input| input.is_unused_gradient())
            && let Some(unused) = unused::passed_on(op, inputs, specs)?
        {
            return Ok(unused.into());
        }
        let has_complex = inputs.iter().any(|input| input.dtype().is_complex())
            || specs.iter().any(|spec| spec.dtype().is_complex());
        if has_complex && !op.takes_complex() {
            return attributed_to(self.line, || complex::lowered(op, inputs));
        }
        self.dispatch(buffers)
    }

    /// Hands the op to the innermost active context, or executes it if there is none. The context
    /// is inactive while it handles the op.
    #[inline(always)]
    fn dispatch(self, buffers: &mut [Option<Storage>]) -> Result<Outputs> {
        let result = match stack::contexts() {
            None => self.execute(buffers),
            Some(frame) => with_contexts(frame.outer.clone(), || {
                let (context, call) = (
                    &frame.context,
                    Call { request: self, frame: &frame, this_thread: PhantomData },
                );
                match () {
                    () if context.wants(self.op) => context.intercept(call),
                    () if call.has_part(|part| context.wants(part)) => call.recurse(),
                    () => call.proceed(),
                }
            }),
        };
        if let Ok(outputs) = &result {
            self.check(outputs)?;
        }
        result
    }

    #[inline(always)]
    fn check(self, outputs: &Outputs) -> Result<()> {
        let fits = |(output, spec): (&Tensor, &Spec)| spec.fits(output);
        ensure!(
            outputs.len() == self.specs.len() && outputs.iter().zip(self.specs).all(fits),
            Context,
            "the results {:?} should have the shapes {:?}",
            &outputs[..],
            self.specs.iter().map(Spec::dims).collect::<Vec<_>>()
        );
        Ok(())
    }

    /// Runs the op beneath all contexts. Its results carry no context's data.
    #[inline(always)]
    fn execute(self, buffers: &mut [Option<Storage>]) -> Result<Outputs> {
        let Self { op, inputs, specs, .. } = self;
        ensure!(
            !inputs.iter().any(|input| input.attachments.any_required()),
            Context,
            "an input is being differentiated, but not on this thread or at this depth of contexts; \
             carry the contexts to another thread with `context::Handle`"
        );
        inputs.iter().try_for_each(|input| input.storage().expect_elements())?;
        let bare = |outputs: Outputs| outputs.iter().map(Tensor::bare).collect();
        if let Some(outputs) = op.evaluate(inputs)? {
            return Ok(bare(outputs));
        }
        if let Some(spec) = specs.first()
            && !specs.iter().any(Spec::has_unknown_size)
            && let Some(outputs) =
                spec.device().backend().run(&mut Task { op, inputs, specs, buffers })?
        {
            return Ok(outputs);
        }
        self.decompose()?.map(bare).ok_or_else(|| {
            let device = specs.first().map_or("the device", |spec| spec.device().name());
            Error::new(
                ErrorKind::Unsupported,
                format!("{device} has no kernel for it, and it has no parts"),
            )
        })
    }

    fn decompose(self) -> Result<Option<Outputs>> {
        attributed_to(self.line, || decompose(self.op, self.inputs, self.specs))
    }
}

/// Runs an op's parts under the current contexts, in `f32` if it [accumulates](Op::accumulates).
pub(crate) fn decompose(
    op: &dyn Op,
    inputs: &[&Tensor],
    specs: &[Spec],
) -> Result<Option<Outputs>> {
    if !op.accumulates() || !inputs.iter().any(|x| x.dtype().is_half()) {
        return op.decompose(inputs);
    }
    let wide = inputs.iter().map(|x| x.promoted()).collect::<Result<Vec<_>>>()?;
    let round = |outputs: Outputs| {
        outputs.iter().zip(specs).map(|(y, spec)| y.cast(spec.dtype())).collect()
    };
    op.decompose(&Vec::from_iter(&wide))?.map(round).transpose()
}

/// An op on its way through a context.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    request: Request<'a>,
    frame: &'a Arc<Frame>,
    /// Keeps a call on its own thread, because the outer contexts are thread-local.
    this_thread: PhantomData<*const ()>,
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("op", &self.op())
            .field("inputs", &self.inputs())
            .finish_non_exhaustive()
    }
}

impl<'a> Call<'a> {
    /// Returns the op. Use `downcast_ref` to find out which op it is.
    pub fn op(&self) -> &'a dyn Op {
        self.request.op
    }

    /// Its inputs.
    pub fn inputs(&self) -> &'a [&'a Tensor] {
        self.request.inputs
    }

    /// Returns the shape, element type and device that each result will have.
    pub fn specs(&self) -> &'a [Spec] {
        self.request.specs
    }

    /// Returns the line of the program that made the op.
    pub fn location(&self) -> &'static Location<'static> {
        self.request.line
    }

    /// The names of the regions around it, joined by dots: see [`path`](super::path).
    pub fn path(&self) -> String {
        super::path()
    }

    /// Returns the op's line, regions and markers, which are needed to run it later.
    pub fn site(&self) -> Site {
        Site::new(self.request.line)
    }

    /// The innermost marker of this type around it: see [`marked`](super::marked).
    pub fn marker<M: Clone + 'static>(&self) -> Option<M> {
        super::marker()
    }

    /// Hands the op to the next context outwards, or to the back end.
    pub fn proceed(&self) -> Result<Outputs> {
        self.request.dispatch(&mut [])
    }

    /// Like `proceed`, but runs the op on other inputs.
    pub fn proceed_with(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        attributed_to(self.location(), || apply(self.op(), inputs))
    }

    /// Sends a composite's parts through this context, and hands a primitive outwards.
    pub fn recurse(&self) -> Result<Outputs> {
        self.decompose()?.map_or_else(|| self.proceed(), Ok)
    }

    /// Sends a composite's parts through this context. Returns `None` for a
    /// [primitive](crate::backend).
    pub fn decompose(&self) -> Result<Option<Outputs>> {
        with_contexts(Some(Arc::clone(self.frame)), || self.request.decompose())
    }

    /// Whether `is_wanted` accepts any of a composite's parts, at any depth. No values are computed
    /// to find out.
    pub fn has_part(&self, is_wanted: impl Fn(&dyn Op) -> bool) -> bool {
        let parts = Arc::new(Parts::default());
        let outline = without_contexts(|| within(Arc::clone(&parts), || self.request.decompose()));
        // A decomposition that reads values fails on placeholders, so it may contain any op.
        outline.is_err() || parts.take().iter().any(|part| is_wanted(&**part))
    }

    /// Returns the same call with other handles on the same tensors, which need no second
    /// validation.
    pub(crate) fn with_handles(self, inputs: &'a [&'a Tensor]) -> Self {
        Self { request: Request { inputs, ..self.request }, ..self }
    }
}
