//! The context that traces a function into a formula. Each placeholder stands for a tensor of term
//! indices.

use std::sync::{Arc, Mutex};

use overdub_core::backend::Storage;
use overdub_core::context::{Call, Context, Outputs, without_contexts};
use overdub_core::op::*;
use overdub_core::{Adapt, Result, Tensor, ensure, within};

use super::formula::Term;
use crate::symbolic::{meaning, only_moves, through_parts};
use crate::{host, lock};

/// The most terms in a formula. Each box is narrowed through every term, so more would be too slow.
const MAX_TERMS: usize = 1 << 22;

struct Numbers(Tensor);

#[derive(Default)]
struct Terms(Vec<Term>);

/// Adds the terms of an element-wise op, given its operands' term indices, and returns the
/// result's.
type Rule = Box<dyn Fn(&mut Terms, usize, usize) -> usize>;

impl Terms {
    fn add(&mut self, term: Term) -> usize {
        self.0.push(term);
        self.0.len() - 1
    }

    fn plus(&mut self, x: usize, value: f64) -> usize {
        let value = self.add(Term::Constant(value));
        self.add(Term::Add(x, value))
    }

    fn reciprocal(&mut self, x: usize) -> usize {
        let one = self.add(Term::Constant(1.0));
        self.add(Term::Div(one, x))
    }

    /// Applies some functions in turn.
    fn chain(&mut self, x: usize, functions: &[fn(usize) -> Term]) -> usize {
        functions.iter().fold(x, |x, function| self.add(function(x)))
    }

    fn min(&mut self, a: usize, b: usize) -> usize {
        let [a, b] = [a, b].map(|x| self.add(Term::Neg(x)));
        let max = self.add(Term::Max(a, b));
        self.add(Term::Neg(max))
    }

    fn power(&mut self, base: usize, exponent: usize) -> usize {
        match self.0[exponent] {
            Term::Constant(number) if number.fract() == 0.0 && number < 0.0 => {
                let exponent = self.add(Term::Constant(-number));
                let power = self.power(base, exponent);
                self.reciprocal(power)
            }
            Term::Constant(0.0) => self.add(Term::Constant(1.0)),
            Term::Constant(1.0) => base,
            Term::Constant(number) if number.fract() == 0.0 => {
                let half = self.add(Term::Constant((number / 2.0).floor()));
                let root = self.power(base, half);
                let square = self.add(Term::Square(root));
                if number % 2.0 == 0.0 { square } else { self.add(Term::Mul(square, base)) }
            }
            _ => {
                let log = self.add(Term::Log(base));
                let product = self.add(Term::Mul(log, exponent));
                self.add(Term::Exp(product))
            }
        }
    }
}

fn rule(op: &dyn Op) -> Option<Rule> {
    let chain = |functions: &'static [fn(usize) -> Term]| {
        Box::new(|all: &mut Terms, x, _| all.chain(x, functions)) as Rule
    };
    let pair = |term: fn(usize, usize) -> Term| {
        Box::new(move |all: &mut Terms, a, b| all.add(term(a, b))) as Rule
    };
    Some(match op.primitive() {
        Some(Primitive::Unary(Unary::Neg)) => chain(&[Term::Neg]),
        Some(Primitive::Unary(Unary::Abs)) => chain(&[Term::Abs]),
        Some(Primitive::Unary(Unary::Relu)) => Box::new(|all, x, _| {
            let zero = all.add(Term::Constant(0.0));
            all.add(Term::Max(x, zero))
        }),
        Some(Primitive::Math(Math::Exp)) => chain(&[Term::Exp]),
        Some(Primitive::Math(Math::Log)) => chain(&[Term::Log]),
        Some(Primitive::Math(Math::Sqrt)) => chain(&[Term::Sqrt]),
        Some(Primitive::Math(Math::Tanh)) => chain(&[Term::Tanh]),
        Some(Primitive::Math(Math::Sin)) => chain(&[Term::Sin]),
        Some(Primitive::Math(Math::Cos)) => chain(&[Term::Cos]),
        Some(Primitive::Math(Math::Expm1)) => Box::new(|all, x, _| {
            let power = all.add(Term::Exp(x));
            all.plus(power, -1.0)
        }),
        Some(Primitive::Math(Math::Log1p)) => Box::new(|all, x, _| {
            let sum = all.plus(x, 1.0);
            all.add(Term::Log(sum))
        }),
        Some(Primitive::Binary(Binary::Add)) => pair(Term::Add),
        Some(Primitive::Binary(Binary::Mul)) => {
            pair(|a, b| if a == b { Term::Square(a) } else { Term::Mul(a, b) })
        }
        Some(Primitive::Binary(Binary::Div)) => pair(Term::Div),
        Some(Primitive::Binary(Binary::Maximum)) => pair(Term::Max),
        Some(Primitive::Binary(Binary::Minimum)) => Box::new(Terms::min),
        Some(Primitive::Binary(Binary::Pow)) => Box::new(Terms::power),
        Some(Primitive::Binary(Binary::Sub)) => Box::new(|all, a, b| {
            let b = all.add(Term::Neg(b));
            all.add(Term::Add(a, b))
        }),
        _ if matches!(op.downcast_ref(), Some(Root { degree: 2.0, .. })) => chain(&[Term::Sqrt]),
        _ if matches!(op.downcast_ref(), Some(Activation::Sigmoid { .. })) => {
            Box::new(|all, x, _| {
                let power = all.chain(x, &[Term::Neg, Term::Exp]);
                let sum = all.plus(power, 1.0);
                all.reciprocal(sum)
            })
        }
        _ => return None,
    })
}

#[derive(Default)]
struct Tracer(Mutex<Terms>);

fn tensor(numbers: impl Iterator<Item = usize>, shape: &[usize]) -> Result<Tensor> {
    Tensor::from_vec(numbers.map(|number| number as i64).collect(), shape)
}

fn list(numbers: &Tensor) -> Result<Vec<usize>> {
    Ok(numbers.to_vec::<i64>()?.into_iter().map(|number| number as usize).collect())
}

impl Tracer {
    fn numbers(&self, x: &Tensor) -> Result<Tensor> {
        if let Some(Numbers(numbers)) = meaning(x) {
            return Ok(numbers.clone());
        }
        let (values, mut all) = (host::values(x)?, lock(&self.0));
        tensor(values.into_iter().map(|value| all.add(Term::Constant(value))), x.shape())
    }

    fn each(&self, rule: &Rule, [a, b]: [&Tensor; 2], shape: &[usize]) -> Result<Tensor> {
        let count = lock(&self.0).0.len() + shape.iter().product::<usize>();
        ensure!(count <= MAX_TERMS, Unsupported, "a constraint may have up to {MAX_TERMS} terms");
        let (a, b, mut all) =
            (list(&a.broadcast_to(shape)?)?, list(&b.broadcast_to(shape)?)?, lock(&self.0));
        tensor(a.into_iter().zip(b).map(|(a, b)| rule(&mut all, a, b)), shape)
    }

    fn apply(&self, op: &dyn Op, operands: [&Tensor; 2], shape: &[usize]) -> Result<Tensor> {
        self.each(&rule(op).expect("these ops have rules"), operands, shape)
    }

    /// Reduces `x` with `op` along each of `axes`, which are kept with size 1.
    fn fold(&self, op: Binary, x: Tensor, axes: &[usize]) -> Result<Tensor> {
        axes.iter().try_fold(x, |x, &axis| {
            let mut rest = (1..x.shape()[axis]).map(|at| x.slice(axis, at..=at));
            rest.try_fold(x.slice(axis, ..1)?, |all, next| {
                self.apply(&op, [&all, &next?], all.shape())
            })
        })
    }

    fn logsumexp(&self, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
        let sum = self.fold(Binary::Add, self.apply(&Math::Exp, [x; 2], x.shape())?, axes)?;
        self.apply(&Math::Log, [&sum; 2], sum.shape())
    }

    fn results(&self, call: Call<'_>) -> Result<Option<Outputs>> {
        let (op, inputs, shape) =
            (call.op(), call.inputs(), call.specs().first().map_or(&[][..], Spec::shape));
        let numbers = |index: usize| self.numbers(inputs[index.min(inputs.len() - 1)]);
        let result = if !call.specs().iter().all(|spec| spec.dtype().is_float()) || op.is_effect() {
            return Ok(None);
        } else if op.is::<Transfer>() || op.is::<Cast>() {
            return (0..inputs.len()).map(numbers).collect::<Result<_>>().map(Some);
        } else if only_moves(op) || op.is::<Select>() {
            // Masks and indices never depend on the variables, since no op that makes them has a rule.
            let operand = |x: &&Tensor| {
                if x.dtype().is_float() {
                    self.numbers(x)
                } else {
                    host::bare(x)?.to(&Default::default())
                }
            };
            return apply(
                op,
                &Vec::from_iter(&inputs.iter().map(operand).collect::<Result<Vec<_>>>()?),
            )
            .map(Some);
        } else if let Some(rule) = rule(op) {
            self.each(&rule, [&numbers(0)?, &numbers(1)?], shape)?
        } else if op.is::<MatMul>() {
            let (a, b, axis) =
                (numbers(0)?.unsqueeze(-1)?, numbers(1)?.unsqueeze(-3)?, shape.len() - 1);
            let all = [&a.shape()[..=axis], &shape[axis..]].concat();
            self.fold(Binary::Add, self.apply(&Binary::Mul, [&a, &b], &all)?, &[axis])?
                .squeeze(axis)?
        } else if let Some(LogSumExp { axes, .. }) = op.downcast_ref() {
            self.logsumexp(&numbers(0)?, axes)?
        } else if let Some(&Softmax { axis, log, .. }) = op.downcast_ref() {
            let x = numbers(0)?;
            let logs = self.apply(&Binary::Sub, [&x, &self.logsumexp(&x, &[axis])?], shape)?;
            if log { logs } else { self.apply(&Math::Exp, [&logs; 2], shape)? }
        } else if let Some(Reduce { reduction, axes, .. }) = op.downcast_ref() {
            let combine = match reduction {
                Reduction::Sum => Binary::Add,
                Reduction::Max => Binary::Maximum,
                Reduction::Min => Binary::Minimum,
                _ => return Ok(None),
            };
            self.fold(combine, numbers(0)?, axes)?
        } else {
            return Ok(None);
        };
        Ok(Some(result.into()))
    }
}

impl Context for Tracer {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        if !call.inputs().iter().any(|x| meaning::<Numbers>(x).is_some()) {
            return call.proceed();
        }
        match without_contexts(|| self.results(call))? {
            Some(all) => all
                .iter()
                .zip(call.specs())
                .map(|(terms, spec)| Storage::placeholder(spec, Numbers(terms.clone())))
                .collect(),
            None => through_parts(call, "constraints"),
        }
    }
}

/// Traces `function`, with its argument's floats as the variables. Returns the terms, and the term
/// index of each element of the result.
pub(super) fn trace<T: Adapt, U: Adapt>(
    example: &T,
    function: impl FnOnce(&T) -> Result<U>,
) -> Result<(Vec<Term>, Vec<usize>)> {
    crate::symbolic::expect_real(example, "a constraint")?;
    let (tracer, mut results) = (Arc::new(Tracer::default()), Vec::new());
    let argument = example.adapt(|leaf| match leaf.tensor() {
        x if x.dtype().is_float() => {
            let numbers =
                tensor((0..x.len()).map(|_| lock(&tracer.0).add(Term::Variable)), x.shape())?;
            Storage::placeholder(&Spec::like(x), Numbers(numbers))
        }
        x => Ok(x.clone()),
    })?;
    within(Arc::clone(&tracer), || function(&argument))?.adapt(|leaf| {
        results.extend(without_contexts(|| list(&tracer.numbers(leaf.tensor())?))?);
        Ok(leaf.tensor().clone())
    })?;
    Ok((std::mem::take(&mut lock(&tracer.0).0), results))
}
