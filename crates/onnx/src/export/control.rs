//! `cond` as ONNX's `If`, and both kinds of loop as its `Loop`.

use overdub_core::{DType, Result, Size};
use overdub_graph::{Cond, Graph, Loop, Node};

use super::draft::Setting::{self, Int};
use super::draft::{Draft, value_info};
use crate::proto;

impl Draft {
    pub(super) fn cond(
        &mut self,
        op: &Cond,
        node: Node<'_>,
        inputs: &[String],
    ) -> Result<Vec<String>> {
        let (for_true, for_false) = inputs[1..].split_at(op.branches()[0].graph().inputs().len());
        let mut settings = Vec::new();
        for (name, branch, inputs) in [("then_branch", 0, for_true), ("else_branch", 1, for_false)]
        {
            let graph = self.nested(|draft| draft.body(op.branches()[branch].graph(), inputs))?;
            settings.push((name, Setting::Graph(graph)));
        }
        Ok(self.add_with_outputs("If", &[&inputs[0]], settings, node.outputs().len()))
    }

    pub(super) fn repeat(
        &mut self,
        op: &Loop,
        node: Node<'_>,
        inputs: &[String],
    ) -> Result<Vec<String>> {
        let (carry, rest) = inputs.split_at(op.carries());
        let (sequences, shared) = rest.split_at(op.sequences());
        let steps = node
            .inputs()
            .nth(op.carries())
            .filter(|_| op.sequences() > 0)
            .map(|sequence| sequence.dims()[0]);
        let body = self.nested(|draft| {
            let [count, goes_on] = ["step", "goes_on"].map(|name| draft.unique(name));
            let mut given = Vec::from_iter(carry.iter().map(|_| draft.unique("carry")));
            draft.graph.inputs = vec![
                value_info(&count, DType::I64, &[], &[]),
                value_info(&goes_on, DType::Bool, &[], &[]),
            ];
            for (name, x) in given.iter().zip(node.inputs()) {
                draft.graph.inputs.push(value_info(name, x.spec().dtype(), x.dims(), &[]));
            }
            let time = match steps.filter(|_| op.is_reversed()) {
                Some(steps) => {
                    draft.size(steps - 1).map(|last| draft.add("Sub", &[&last, &count], vec![]))?
                }
                None => count,
            };
            given.extend(
                sequences
                    .iter()
                    .map(|all| draft.add("Gather", &[all, &time], vec![("axis", Int(0))])),
            );
            draft.body(op.body().graph(), &[&given, shared].concat())?;
            let condition =
                if steps.is_some() { goes_on } else { draft.graph.outputs[0].name.clone() };
            let condition = draft.as_scalar(&condition)?;
            draft.graph.outputs.insert(0, value_info(&condition, DType::Bool, &[], &[]));
            Ok(())
        })?;
        let limits = match steps {
            Some(steps) => [self.size(steps)?, String::new()],
            None => [String::new(), self.as_scalar(&carry[0])?],
        };
        let (inputs, count) = (Vec::from_iter(limits.iter().chain(carry)), node.outputs().len());
        let mut results =
            self.add_with_outputs("Loop", &inputs, vec![("body", Setting::Graph(body))], count);
        if steps.is_some() {
            // After no steps, a runtime can only guess the other sizes of a stacked result.
            for (result, value) in results.iter_mut().zip(node.outputs()).skip(op.carries()) {
                let sizes = self.dims(value.dims())?;
                *result = self.add("Reshape", &[result, &sizes], vec![("allowzero", Int(1))]);
            }
        }
        if let Some(steps) = steps.filter(|_| op.is_reversed()) {
            let backwards = self.progression(steps - 1, (-1).into(), steps)?;
            for result in &mut results[op.carries()..] {
                *result = self.add("Gather", &[result, &backwards], vec![("axis", Int(0))]);
            }
        }
        Ok(results)
    }

    fn as_scalar(&mut self, name: &String) -> Result<String> {
        let no_axes = self.dims(&[] as &[Size])?;
        Ok(self.add("Reshape", &[name, &no_axes], vec![]))
    }

    /// Returns a subgraph of the nodes that `write` adds. They may read any value that is defined
    /// so far.
    fn nested(&mut self, write: impl FnOnce(&mut Self) -> Result<()>) -> Result<proto::Graph> {
        let inner = proto::Graph { name: self.unique("body"), ..Default::default() };
        let outer = (
            std::mem::replace(&mut self.graph, inner),
            std::mem::take(&mut self.names),
            self.sizes.clone(),
        );
        write(self)?;
        let inner = std::mem::take(&mut self.graph);
        (self.graph, self.names, self.sizes) = outer;
        Ok(inner)
    }

    /// Writes the body of a control-flow op, with `inputs` as the names of its inputs.
    fn body(&mut self, graph: &Graph, inputs: &[String]) -> Result<()> {
        self.names
            .extend(graph.inputs().map(|(_, value)| value.index()).zip(inputs.iter().cloned()));
        self.nodes(graph)?;
        for (_, value) in graph.outputs() {
            let name = self.add("Identity", &[&self.name(value)?], vec![]);
            self.graph.outputs.push(value_info(&name, value.spec().dtype(), value.dims(), &[]));
        }
        Ok(())
    }
}
