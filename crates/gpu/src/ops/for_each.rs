//! One element-wise op on many sets of tensors, in a few launches.

use overdub_core::op::{ForEach, Op, Outputs, Spec};
use overdub_core::{DType, Result, Tensor};

use super::builder::{self, Steps};
use super::chunks::Chunks;
use super::streams::{self, lanes_for};
use super::{Job, order};
use crate::language::{Access, Member};
use crate::{constant, load_vector};

/// One application of the op.
pub(super) struct Application<'a> {
    pub(super) inputs: Vec<&'a Tensor>,
    /// These have one shape, and may be among the inputs.
    pub(super) outputs: Vec<&'a Tensor>,
}

impl<'a> Application<'a> {
    fn tensors(&self) -> impl Iterator<Item = &'a Tensor> {
        self.outputs.iter().chain(&self.inputs).copied()
    }

    fn specs(&self) -> Vec<Spec> {
        self.outputs.iter().map(|y| Spec::like(y)).collect()
    }

    /// Returns what must be the same for applications to share a kernel: each tensor's type, and
    /// whether it is one element that is broadcast. Returns `None` unless all the other tensors are
    /// dense, and laid out alike.
    fn pattern(&self) -> Option<Vec<(DType, bool)>> {
        let model = self.outputs[0];
        let role = |x: &Tensor| match x.len() == 1 && model.len() > 1 {
            true => Some((x.dtype(), true)),
            false => order::are_alike(x, model).then_some((x.dtype(), false)),
        };
        order::is_dense(model).then(|| self.tensors().map(role).collect())?
    }
}

impl Job<'_> {
    /// Applies an op that [runs as one map](builder::runs_as_one_map) to each set of tensors.
    pub(super) fn apply_each(self, op: &dyn Op, applications: &[Application<'_>]) -> Result<()> {
        let mut kinds = Vec::<(_, Vec<&Application<'_>>)>::new();
        for application in applications {
            let pattern = application.pattern();
            match kinds.iter_mut().find(|(other, _)| pattern.is_some() && *other == pattern) {
                Some((_, alike)) => alike.push(application),
                None => kinds.push((pattern, vec![application])),
            }
        }
        for (_, alike) in kinds {
            let mut tables = tables(&alike);
            // A tensor that is updated in place is bound once.
            let mut inputs = tables.split_off(alike[0].outputs.len());
            inputs.retain(|input| {
                !tables.iter().any(|output| output[0].storage().is(input[0].storage()))
            });
            tables.extend(inputs);
            for batch in self.batches(&tables, 0)? {
                let (first, specs) = (alike[batch.start], alike[batch.start].specs());
                let job = Job { inputs: &first.inputs, specs: &specs, ..self };
                match batch.len() {
                    1 => builder::run_into(op, job, &first.outputs)?,
                    _ => job.apply_together(op, &alike[batch])?,
                }
            }
        }
        Ok(())
    }

    /// Launches one kernel for applications that have one pattern. This job has the first's inputs.
    fn apply_together(self, op: &dyn Op, applications: &[&Application<'_>]) -> Result<()> {
        let steps = Steps::of(op, self)?.expect("it is element-wise");
        let (builder, results) = steps.build(self)?;
        let (part, tables) = (builder.circuit.part(&results), tables(applications));
        let (outputs, inputs) = tables.split_at(results.len());
        let inputs = Vec::from_iter(part.leaves.iter().map(|leaf| &inputs[leaf.0]));
        let is_broadcast = |table: &[&Tensor]| table[0].len() < outputs[0][0].len();
        let lens = Vec::from_iter(outputs[0].iter().map(|y| y.len()));
        let streams = tables.iter().filter(|table| !is_broadcast(table)).map(|table| table[0]);
        let lanes = lanes_for(streams, lens.iter().sum());
        let (chunks, reads) =
            (Chunks::new(lens, lanes), Vec::from_iter(inputs.iter().copied().flatten().copied()));
        self.launch(chunks.grid(), &outputs.concat(), &reads, || {
            let chunk = chunks.locate();
            let member = |table, access| Member::choose(table, chunk.member, chunk.len, access);
            let sources = Vec::from_iter(
                inputs.iter().map(|table| (member(table, Access::Read), is_broadcast(table))),
            );
            let targets = Vec::from_iter(outputs.iter().map(|table| member(table, Access::Write)));
            chunk.each_vector(&|index, lanes| {
                let load = |(source, is_broadcast): &(Member<'_>, bool)| match is_broadcast {
                    true => load_vector(source, constant(0), 1).lanes().to_vec(),
                    false => load_vector(source, index, lanes).lanes().to_vec(),
                };
                let values = part.evaluate(sources.iter().map(load).collect());
                for (mut target, &wire) in targets.iter().copied().zip(&results) {
                    streams::store(&mut target, &[index], lanes, values.unrounded(wire));
                }
            });
        })
    }
}

/// Returns a table for each output and then for each input, which has that tensor of every application.
fn tables<'a>(applications: &[&Application<'a>]) -> Vec<Vec<&'a Tensor>> {
    let mut tables = vec![Vec::new(); applications[0].tensors().count()];
    for application in applications {
        tables.iter_mut().zip(application.tensors()).for_each(|(table, x)| table.push(x));
    }
    tables
}

/// Returns a job for each member, given their inputs.
pub(super) fn jobs<'a>(
    job: Job<'a>,
    members: &'a [Vec<&'a Tensor>],
) -> impl Iterator<Item = Job<'a>> {
    let specs = job.specs.chunks(job.specs.len() / members.len());
    members.iter().zip(specs).map(move |(inputs, specs)| Job { inputs, specs, ..job })
}

pub(super) fn run(op: &ForEach, job: Job<'_>) -> Result<Option<Outputs>> {
    let (members, mut results) = (op.members(job.inputs)?, Vec::new());
    for member in jobs(job, &members) {
        if !builder::runs_as_one_map(op.op(), member)? {
            return Ok(None);
        }
        let shape = member.specs[0].shape();
        let blank = |spec: &Spec| job.blank_after(member.inputs, shape, spec.dtype());
        results.push(member.specs.iter().map(blank).collect::<Result<Vec<_>>>()?);
    }
    let application = |(inputs, outputs)| Application { inputs, outputs: Vec::from_iter(outputs) };
    job.apply_each(
        op.op(),
        &Vec::from_iter(members.iter().cloned().zip(&results).map(application)),
    )?;
    Ok(Some(results.into_iter().flatten().collect()))
}
