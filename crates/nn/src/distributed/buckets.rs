//! Groups one step's gradients into buckets of a few megabytes, to be summed across the ranks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use overdub_core::{Adapt, Result, Tensor};

use super::World;
use super::collectives::{group, pack, unpack};
use super::orders::Orders;
use super::transport::Route;

/// A bucket is full at this many elements. That is enough to hide a network's latency, and few
/// enough for the first bucket to be sent early in the backward pass.
const ELEMENTS: usize = 1 << 20;

/// Buckets are sent in a fixed order, no matter when their gradients arrive. So ranks whose
/// backward passes differ still sum matching buckets, and overlapping doesn't change the results.
pub(super) struct Buckets {
    world: World,
    pub(super) orders: Arc<Orders>,
    /// The parameters in reverse order, since the last one's gradient tends to be ready first.
    parameters: Vec<(String, Tensor)>,
    arrived: Vec<Option<Tensor>>,
    ranges: Vec<Range<usize>>,
    /// The number of buckets whose sums have been started in the background.
    sent: usize,
}

impl Buckets {
    /// Divides `parameters`, which are given in the model's order, into empty buckets.
    pub(super) fn new(
        world: &World,
        mut parameters: Vec<(String, Tensor)>,
        orders: Arc<Orders>,
    ) -> Self {
        parameters.reverse();
        let (mut ranges, mut start, mut elements) = (Vec::new(), 0, 0);
        for (index, (_, tensor)) in parameters.iter().enumerate() {
            elements += tensor.len();
            let next = parameters.get(index + 1);
            if elements >= ELEMENTS || next.is_none_or(|(_, next)| group(next) != group(tensor)) {
                ranges.push(start..index + 1);
                (start, elements) = (index + 1, 0);
            }
        }
        let arrived = vec![None; parameters.len()];
        Self { world: world.clone(), orders, parameters, arrived, ranges, sent: 0 }
    }

    /// The parameters by path, in the order that [`deliver`](Self::deliver) numbers them.
    pub(super) fn parameters(&self) -> &[(String, Tensor)] {
        &self.parameters
    }

    /// Takes a complete gradient, and sends the buckets that were waiting for it.
    pub(super) fn deliver(&mut self, index: usize, gradient: &Tensor) -> Result<()> {
        self.arrived[index] = Some(self.orders.apply(&self.parameters[index].0, gradient)?);
        while let Some(range) = self.ranges.get(self.sent).cloned()
            && self.arrived[range.clone()].iter().all(Option::is_some)
        {
            let parts: Vec<_> = self.arrived[range].iter_mut().filter_map(Option::take).collect();
            let flat = pack(&parts.iter().collect::<Vec<_>>())?;
            self.world.in_background(|transport| transport.start_sum(&flat))??;
            self.sent += 1;
        }
        self.world.in_background(|transport| transport.advance())
    }

    /// Synchronises with the other ranks, sends the rest of `gradients`, and returns their sums.
    pub(super) fn finish<M: Adapt>(&self, purpose: &str, gradients: &M) -> Result<M> {
        let mut local = gradients.tensors()?;
        for (path, gradient) in &mut local {
            *gradient = self.orders.apply(path, gradient)?;
        }
        let paths = |range: &Range<usize>| self.parameters[range.clone()].iter().map(|(p, _)| p);
        let parts = |range| paths(range).map(|path| &local[path]).collect::<Vec<_>>();
        // As far as possible, work that can fail on a single rank is done before the ranks
        // synchronise.
        let unsent = self.ranges[self.sent..].iter().map(|range| pack(&parts(range)));
        let unsent = unsent.collect::<Result<Vec<_>>>()?;
        let totals = self.world.meet(purpose, |connection| {
            // `None` stands for a sum that runs in the background.
            let mut totals = vec![None; self.sent];
            for flat in unsent {
                totals.push(match connection.route(flat.device())? {
                    Route::Direct(_, link) => Some(link(&flat)?),
                    Route::Host(_) => {
                        connection.transport.start_sum(&flat)?;
                        None
                    }
                });
            }
            let complete = |(total, range): (Option<Tensor>, &Range<usize>)| {
                let device = self.parameters[range.start].1.device();
                total.map_or_else(|| connection.transport.finish_sum()?.to(device), Ok)
            };
            totals.into_iter().zip(&self.ranges).map(complete).collect::<Result<Vec<_>>>()
        })?;
        let mut sums = BTreeMap::new();
        for (total, range) in totals.iter().zip(&self.ranges) {
            for (path, sum) in paths(range).zip(unpack(total, &parts(range))?) {
                sums.insert(path.as_str(), self.orders.undo(path, &sum)?);
            }
        }
        gradients.adapt(|leaf| Ok(sums.get(leaf.path()).unwrap_or(leaf.tensor()).clone()))
    }
}
