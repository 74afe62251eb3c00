//! Launches a user's kernel as an op.

use std::any::type_name;
use std::fmt;
use std::sync::{Arc, LazyLock};

use overdub_core::backend::Storage;
use overdub_core::op::{Derivative, Forward, Op, Outputs, Spec, apply};
use overdub_core::{Adapt, Device, Result, Tensor, ensure};

use crate::Grid;
use crate::driver::{self, Interpreter};
use crate::language::Argument;

type Function<O, I> = Arc<dyn Fn(&mut O, &I) + Send + Sync>;
type Rule<O, I> = Arc<dyn Fn(&I, &O, &O) -> Result<I> + Send + Sync>;

/// A [`#[kernel]`](macro@crate::kernel) function that writes its outputs `O` from its inputs `I`. Each is a
/// tensor, or anything else that is [`Adapt`].
#[must_use]
pub struct Kernel<O, I> {
    name: &'static str,
    function: Function<O, I>,
    rule: Option<Rule<O, I>>,
}

impl<O, I> Kernel<O, I>
where
    O: Adapt + Send + Sync + 'static,
    I: Adapt + Send + Sync + 'static,
{
    /// Wraps a kernel function. Errors and contexts refer to the kernel by the function's name.
    pub fn new<F: Fn(&mut O, &I) + Send + Sync + 'static>(function: F) -> Self {
        let path = type_name::<F>().split('<').next().unwrap_or_default();
        let name = path.rsplit("::").find(|part| !part.is_empty() && !part.starts_with('{'));
        Self { name: name.unwrap_or("kernel"), function: Arc::new(function), rule: None }
    }

    /// Makes the kernel differentiable. `rule` takes the inputs, the results and the gradients of
    /// the results, and returns the gradients of the inputs. It may use ops and other kernels.
    /// `jvp` and second derivatives differentiate the rule itself, so they need its kernels to have
    /// rules too.
    pub fn derivative(
        self,
        rule: impl Fn(&I, &O, &O) -> Result<I> + Send + Sync + 'static,
    ) -> Self {
        Self { rule: Some(Arc::new(rule)), ..self }
    }

    /// Runs the kernel on its tensors' device, which may be the CPU. The kernel writes to a copy of
    /// `outputs`, which is returned, so no other tensor sees its writes.
    ///
    /// On a GPU the kernel is only queued. If one of its checks fails, the error is returned on
    /// reading a result, or anything that was computed from one.
    #[track_caller]
    pub fn launch(&self, grid: Grid, outputs: &O, inputs: &I) -> Result<O> {
        let (written, read) = (leaves(outputs)?, leaves(inputs)?);
        let blank = |x: &Tensor| Storage::placeholder(&Spec::like(x), ());
        let blanks = (
            outputs.adapt(|leaf| blank(leaf.tensor()))?,
            inputs.adapt(|leaf| blank(leaf.tensor()))?,
        );
        let (function, rule) = (Arc::clone(&self.function), self.rule.clone());
        let body = Arc::new(Typed { function, rule, blanks });
        let op = Launch { name: self.name, grid, outputs: written.len(), body };
        filled(outputs, &apply(&op, &Vec::from_iter(written.iter().chain(&read)))?)
    }
}

impl<O, I> fmt::Debug for Kernel<O, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({})", self.name)
    }
}

/// Returns the tensors in `value`, in the order that an adaptor visits them.
fn leaves(value: &impl Adapt) -> Result<Vec<Tensor>> {
    let mut all = Vec::new();
    value.adapt(|leaf| {
        all.push(leaf.tensor().clone());
        Ok(leaf.tensor().clone())
    })?;
    Ok(all)
}

/// Rebuilds `blank` with these tensors, in the order of `leaves`.
fn filled<T: Adapt>(blank: &T, tensors: &[Tensor]) -> Result<T> {
    let mut tensors = tensors.iter();
    blank.adapt(|leaf| Ok(tensors.next().unwrap_or(leaf.tensor()).clone()))
}

/// A kernel and the structure of its arguments, with their types erased.
trait Body: Send + Sync {
    fn bound<'a>(&'a self, outputs: &[Tensor], inputs: &[Tensor]) -> Result<Box<dyn Fn() + 'a>>;

    /// Returns the inputs' gradients, given the inputs, the results and the results' gradients.
    fn gradients(&self, tensors: [&[Tensor]; 3]) -> Result<Vec<Tensor>>;

    fn has_rule(&self) -> bool;
}

struct Typed<O, I> {
    function: Function<O, I>,
    rule: Option<Rule<O, I>>,
    blanks: (O, I),
}

impl<O: Adapt + Send + Sync, I: Adapt + Send + Sync> Body for Typed<O, I> {
    fn bound<'a>(&'a self, outputs: &[Tensor], inputs: &[Tensor]) -> Result<Box<dyn Fn() + 'a>> {
        let stand_in = |x: &Tensor| Storage::placeholder(&Spec::like(x), Argument(x.clone()));
        let [outputs, inputs] =
            [outputs, inputs].map(|all| all.iter().map(stand_in).collect::<Result<Vec<_>>>());
        let (outputs, inputs) =
            (filled(&self.blanks.0, &outputs?)?, filled(&self.blanks.1, &inputs?)?);
        let outputs = std::cell::RefCell::new(outputs);
        Ok(Box::new(move || (self.function)(&mut outputs.borrow_mut(), &inputs)))
    }

    fn gradients(&self, [inputs, results, at_results]: [&[Tensor]; 3]) -> Result<Vec<Tensor>> {
        let (Some(rule), (outputs, input_blanks)) = (&self.rule, &self.blanks) else {
            return Ok(Vec::new());
        };
        let gradients = leaves(&rule(
            &filled(input_blanks, inputs)?,
            &filled(outputs, results)?,
            &filled(outputs, at_results)?,
        )?)?;
        let (found, wanted) = (gradients.len(), inputs.len());
        ensure!(found == wanted, Invalid, "its rule gave {found} gradients for {wanted} inputs");
        Ok(gradients)
    }

    fn has_rule(&self) -> bool {
        self.rule.is_some()
    }
}

/// The op of one launch. Its inputs are the initial values of the outputs, and then the kernel's
/// inputs.
#[derive(Clone)]
pub(crate) struct Launch {
    pub(crate) name: &'static str,
    pub(crate) grid: Grid,
    pub(crate) outputs: usize,
    body: Arc<dyn Body>,
}

impl Launch {
    /// Returns a closure that calls the kernel, with placeholders for these tensors as its
    /// arguments.
    pub(crate) fn bound(
        &self,
        outputs: &[Tensor],
        inputs: &[&Tensor],
    ) -> Result<Box<dyn Fn() + '_>> {
        self.body.bound(outputs, &Vec::from_iter(inputs.iter().copied().cloned()))
    }
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Launch({}, {:?})", self.name, self.grid)
    }
}

impl Op for Launch {
    fn name(&self) -> &str {
        self.name
    }

    fn infer(&self, inputs: &[&Tensor]) -> Result<Outputs<Spec>> {
        ensure!(
            (1..=inputs.len()).contains(&self.outputs),
            Invalid,
            "a kernel needs a tensor to write to"
        );
        self.grid.check()?;
        Ok(inputs[..self.outputs].iter().map(|x| Spec::like(x)).collect())
    }

    /// On the CPU, this moves the tensors to the interpreter, runs there, and moves the results
    /// back.
    fn evaluate(&self, inputs: &[&Tensor]) -> Result<Option<Outputs>> {
        static INTERPRETER: LazyLock<Device> =
            LazyLock::new(|| driver::device(Interpreter::default()));
        if *inputs[0].device() != Device::cpu() {
            return Ok(None);
        }
        let moved = Vec::from_iter(inputs.iter().copied().cloned()).to(&INTERPRETER)?;
        let results = apply(self, &Vec::from_iter(&moved))?.to_vec().to(&Device::cpu())?;
        Ok(Some(results.into_iter().collect()))
    }

    fn derivative(&self, forward: &mut Forward<'_>) -> Result<Option<Derivative>> {
        let (count, body) = (self.outputs, Arc::clone(&self.body));
        ensure!(
            body.has_rule(),
            Unsupported,
            "the kernel `{}` has no derivative; give it one with `Kernel::derivative`",
            self.name
        );
        let advice = "pass that as an input, and start the outputs from `full_like`";
        let starts_from_it = (0..count).any(|index| forward.wants(index));
        ensure!(
            !starts_from_it,
            Unsupported,
            "an output starts as what is being differentiated; {advice}"
        );
        let inputs = forward.all_inputs().split_off(count);
        let results = (0..count).map(|index| forward.output(index)).collect::<Result<Vec<_>>>()?;
        let rule = move |at_results: Vec<Tensor>| {
            let gradients = body.gradients([&inputs, &results, &at_results])?;
            Ok(Vec::from_iter(vec![None; count].into_iter().chain(gradients.into_iter().map(Some))))
        };
        Derivative::dense(forward, rule).map(Some)
    }
}
