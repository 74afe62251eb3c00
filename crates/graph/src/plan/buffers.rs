//! Which values need memory and for how long, and letting them share it.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use overdub_core::op::{ComplexView, Full, View};

use crate::{Graph, Value};

/// The memory of a graph's values.
pub(super) struct Footprint {
    /// For each value, the value that owns its memory. That is itself, unless it is a view.
    pub(super) owners: Vec<usize>,
    /// For each value, the bytes that making it allocates.
    pub(super) bytes: Vec<usize>,
    /// For each owner, whether its memory outlives the run.
    pub(super) escapes: Vec<bool>,
}

/// The steps at which some memory is first written and last read.
#[derive(Clone, Copy)]
struct Life {
    owner: usize,
    first: usize,
    last: usize,
}

/// The assignment of values to buffers.
pub(super) struct Assignment {
    /// For each value, its buffer if it has one.
    pub(super) buffers: Vec<Option<usize>>,
    pub(super) count: usize,
    pub(super) bytes: usize,
    pub(super) live_bytes: usize,
}

impl Footprint {
    pub(super) fn of(graph: &Graph) -> Self {
        let len = graph.values.len();
        let (mut owners, mut bytes, mut escapes) =
            (Vec::from_iter(0..len), vec![0; len], vec![false; len]);
        for node in graph.nodes() {
            let takes_none = node.op().is_effect() || node.op().is::<Full>();
            for y in node.outputs() {
                let is_view = node.op().is::<View>() || node.op().is::<ComplexView>();
                match node.inputs().next().filter(|_| is_view) {
                    Some(x) => owners[y.index()] = owners[x.index()],
                    // This op's results take over its inputs' memory, so they get no buffer, which
                    // would keep holding it.
                    None if node.op().donated() > 0 => {}
                    None if takes_none => {}
                    None => bytes[y.index()] = y.usual_len().max(1) * y.spec().dtype().size(),
                }
                escapes[owners[y.index()]] |=
                    y.is_result() || y.readers().any(|reader| reader.op().is_effect());
            }
        }
        Self { owners, bytes, escapes }
    }

    /// Returns the lifetime of each allocation. `times` holds the step of each node.
    fn lives(&self, graph: &Graph, times: &[usize]) -> Vec<Life> {
        let mut lives = vec![None; self.owners.len()];
        for node in graph.nodes() {
            let time = times[node.index()];
            for owner in node.outputs().map(Value::index).filter(|&value| self.bytes[value] > 0) {
                lives[owner] = Some(Life {
                    owner,
                    first: time,
                    last: if self.escapes[owner] { times.len() } else { time },
                });
            }
            for value in node.inputs() {
                lives[self.owners[value.index()]]
                    .iter_mut()
                    .for_each(|life| life.last = life.last.max(time));
            }
        }
        lives.into_iter().flatten().collect()
    }

    /// The most bytes that are in use at any step.
    pub(super) fn peak(&self, graph: &Graph, times: &[usize]) -> usize {
        self.peak_of(&self.lives(graph, times), times.len())
    }

    fn peak_of(&self, lives: &[Life], steps: usize) -> usize {
        let mut changes = vec![0i128; steps + 2];
        for life in lives {
            changes[life.first] += self.bytes[life.owner] as i128;
            changes[life.last + 1] -= self.bytes[life.owner] as i128;
        }
        let totals =
            changes.iter().scan(0, |total, change| Some(std::mem::replace(total, *total + change)));
        totals.max().unwrap_or_default().try_into().unwrap_or(usize::MAX)
    }

    /// Assigns buffers to values, largest first, so that no buffer has to grow. Each value takes a
    /// buffer that is free for its whole lifetime, or else a new one.
    pub(super) fn assign(&self, graph: &Graph, times: &[usize]) -> Assignment {
        let mut lives = self.lives(graph, times);
        lives.retain(|life| !self.escapes[life.owner]);
        let live_bytes = self.peak_of(&lives, times.len());
        let mut all =
            Assignment { buffers: vec![None; self.owners.len()], count: 0, bytes: 0, live_bytes };
        lives.sort_by_key(|life| (Reverse(self.bytes[life.owner]), life.first));

        // Storage has an element type and a device, so each pair of those has buffers of its own.
        let mut kinds = Vec::<(_, Gaps)>::new();
        for Life { owner, first, last } in lives {
            let spec = graph.value(owner).spec();
            let kind = (spec.dtype(), spec.device());
            let index = kinds.iter().position(|(known, _)| *known == kind).unwrap_or_else(|| {
                kinds.push((kind, Gaps::new(times.len())));
                kinds.len() - 1
            });
            let gaps = &mut kinds[index].1;
            let (start, end, buffer) = gaps.take(first, last + 1).unwrap_or_else(|| {
                (all.count, all.bytes) =
                    (all.count + 1, all.bytes.saturating_add(self.bytes[owner]));
                (0, times.len(), all.count - 1)
            });
            gaps.add(start, first, buffer);
            gaps.add(last + 1, end, buffer);
            all.buffers[owner] = Some(buffer);
        }
        all
    }
}

/// The ranges of steps in which buffers are free. One that covers a given range is found in
/// logarithmic time.
struct Gaps {
    /// For each first step, the end and the buffer of the gaps that start there.
    starting: Vec<BTreeSet<(usize, usize)>>,
    /// A binary tree over the first steps, of the latest end below each node. Its root is at 1.
    latest: Vec<usize>,
}

impl Gaps {
    fn new(steps: usize) -> Self {
        let leaves = (steps + 1).next_power_of_two();
        Self { starting: vec![BTreeSet::new(); leaves], latest: vec![0; 2 * leaves] }
    }

    fn add(&mut self, start: usize, end: usize, buffer: usize) {
        if start < end {
            self.starting[start].insert((end, buffer));
            self.refresh(start);
        }
    }

    /// Removes the gap that covers `start..end` most tightly, and returns its range and its buffer.
    fn take(&mut self, start: usize, end: usize) -> Option<(usize, usize, usize)> {
        let (leaves, mut at) = (self.starting.len(), self.starting.len() + start);
        while self.latest[at] < end {
            // Move to the largest subtree that ends just before this one.
            at = Some((at >> at.trailing_zeros()) - 1).filter(|&before| before > 0)?;
        }
        while at < leaves {
            at = 2 * at + usize::from(self.latest[2 * at + 1] >= end);
        }
        let tightest = *self.starting[at - leaves].range((end, 0)..).next()?;
        let (end, buffer) = self.starting[at - leaves].take(&tightest)?;
        self.refresh(at - leaves);
        Some((at - leaves, end, buffer))
    }

    fn refresh(&mut self, start: usize) {
        let mut at = self.starting.len() + start;
        self.latest[at] = self.starting[start].last().map_or(0, |&(end, _)| end);
        while at > 1 {
            at /= 2;
            self.latest[at] = self.latest[2 * at].max(self.latest[2 * at + 1]);
        }
    }
}
