//! Running independent branches side by side, where their ops are too small to fill the threads.
//!
//! Work is counted in multiply-adds. An op on a branch has one thread, so a group of branches is only
//! formed if that is estimated to beat running them in turn.

use std::collections::BTreeSet;

use overdub_core::op::{Attention, Convolution, Fused, MatMul, View};
use overdub_core::{Device, size};
use smallvec::smallvec;

use super::order::{Dependencies, positions};
use super::{Branch, Step};
use crate::{Graph, Node, Value};

/// The amount of work for which a kernel uses one more thread.
const SHARE: usize = 1 << 18;
/// The costs of starting an op, reading one element from memory, and waking the threads for a
/// group.
const CALL: usize = 1 << 15;
const ELEMENT: usize = 8;
const HANDOVER: usize = 1 << 17;
/// The most ops on a branch, and the most neighbours of an op that are tried. This keeps planning linear.
const REACH: usize = 16;

fn work(node: Node<'_>) -> usize {
    let (op, inputs) = (node.op(), Vec::from_iter(node.inputs()));
    let (results, last) =
        (node.outputs().map(Value::usual_len).max().unwrap_or_default(), |x: Value<'_>| {
            x.dims()[x.dims().len() - 1].hint() as usize
        });
    let fused = op.downcast_ref::<Fused>();
    if let Some(convolution) =
        op.downcast_ref::<Convolution>().or(fused.and_then(Fused::convolution))
    {
        let pixels =
            (size::product(&convolution.input[2..]) * convolution.input[0]).hint() as usize;
        return pixels.saturating_mul(convolution.weight.iter().product());
    }
    match () {
        () if op.is::<View>() => 0,
        () if op.is::<Attention>() => (inputs[0].usual_len() + results)
            .saturating_mul(inputs[1].dims()[inputs[1].dims().len() - 2].hint() as usize),
        () if fused.is_some() || op.is::<MatMul>() => results
            .saturating_mul(last(inputs[0]))
            .max(inputs[1].usual_len().saturating_mul(ELEMENT)),
        () => {
            inputs.iter().map(|x| x.usual_len()).fold(results, usize::max).saturating_mul(ELEMENT)
        }
    }
}

struct Planner<'a> {
    dependencies: &'a Dependencies,
    threads: usize,
    /// Each node's work, or `None` if the node can't run on a branch.
    small: Vec<Option<usize>>,
    is_done: Vec<bool>,
}

/// Divides `order` into steps, and moves small independent ops earlier so that they run in
/// parallel.
pub(super) fn side_by_side(
    graph: &Graph,
    dependencies: &Dependencies,
    order: &[usize],
    threads: usize,
) -> Vec<Step> {
    let small = graph.nodes().map(|node| {
        let is_on_cpu = node
            .inputs()
            .chain(node.outputs())
            .all(|value| *value.spec().device() == Device::cpu());
        Some(work(node)).filter(|work| {
            threads > 1 && work / SHARE < threads && is_on_cpu && !node.op().is_effect()
        })
    });
    let mut planner = Planner {
        dependencies,
        threads,
        small: small.collect(),
        is_done: vec![false; order.len()],
    };
    let (positions, mut waiting) =
        (positions(order), Vec::from_iter(dependencies.before.iter().map(Vec::len)));
    // The positions in `order` of the small nodes that are ready to run.
    let is_ready = |node: &usize| waiting[*node] == 0 && planner.small[*node].is_some();
    let mut ready =
        BTreeSet::from_iter(order.iter().copied().filter(is_ready).map(|node| positions[node]));
    let mut steps = Vec::new();
    for &next in order {
        if planner.is_done[next] {
            continue;
        }
        let starts = ready.iter().take(2 * threads).map(|&position| order[position]);
        let group =
            planner.small[next].map(|_| Step::from_iter(starts.map(|start| planner.branch(start))));
        let step = group
            .filter(|group| planner.gains(group))
            .unwrap_or_else(|| smallvec![smallvec![next]]);
        for &node in step.iter().flatten() {
            planner.is_done[node] = true;
            ready.remove(&positions[node]);
            for &later in &dependencies.after[node] {
                waiting[later] -= 1;
                ready.extend(
                    (waiting[later] == 0 && planner.small[later].is_some())
                        .then_some(positions[later]),
                );
            }
        }
        steps.push(step);
    }
    steps
}

impl Planner<'_> {
    /// Builds a branch from the ready node `start`, and the small nodes after it that wait for
    /// nothing else.
    fn branch(&self, start: usize) -> Branch {
        let mut nodes: Branch = smallvec![start];
        while nodes.len() < REACH {
            let follows = |&&node: &&usize| {
                let before = &self.dependencies.before[node];
                let is_met = |earlier: &usize| self.is_done[*earlier] || nodes.contains(earlier);
                self.small[node].is_some() && before.len() <= REACH && before.iter().all(is_met)
            };
            let Some(&next) =
                self.dependencies.after[nodes[nodes.len() - 1]].iter().take(REACH).find(follows)
            else {
                break;
            };
            nodes.push(next);
        }
        nodes
    }

    fn gains(&self, group: &Step) -> bool {
        let works =
            |branch: &Branch| Vec::from_iter(branch.iter().filter_map(|&node| self.small[node]));
        let in_turn: usize =
            group.iter().flat_map(works).map(|work| CALL + work / (work / SHARE).max(1)).sum();
        let alone = Vec::from_iter(
            group.iter().map(|branch| works(branch).iter().map(|work| CALL + work).sum::<usize>()),
        );
        let at_once =
            alone.iter().copied().fold(alone.iter().sum::<usize>() / self.threads, usize::max);
        at_once + HANDOVER < in_turn
    }
}
