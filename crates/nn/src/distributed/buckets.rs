//! One step's gradients on their way between the ranks, a few megabytes at a time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use overdub_core::{Adapt, Result, Tensor};

use super::World;
use super::collectives::{group, pack, unpack};
use super::orders::Orders;
use super::transport::Route;

/// A bucket closes at this many elements. That is enough to hide a network's latency, and few enough
/// for the first to leave early in the backward pass.
const ELEMENTS: usize = 1 << 20;

/// The buckets leave in a fixed order, whenever their gradients arrive. So ranks whose backward
/// passes differ still add like to like, and overlapping changes no bit.
pub(super) struct Buckets {
    world: World,
    pub(super) orders: Arc<Orders>,
    /// The model's last parameter is first, since its gradient tends to be.
    parameters: Vec<(String, Tensor)>,
    arrived: Vec<Option<Tensor>>,
    ranges: Vec<Range<usize>>,
    /// How many have been started in the background.
    sent: usize,
}

impl Buckets {
    /// For parameters in the model's order.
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

    /// Meets the other ranks, sends what is left of `gradients`, and returns their sums.
    pub(super) fn finish<M: Adapt>(&self, purpose: &str, gradients: &M) -> Result<M> {
        let mut local = gradients.tensors()?;
        for (path, gradient) in &mut local {
            *gradient = self.orders.apply(path, gradient)?;
        }
        let paths = |range: &Range<usize>| self.parameters[range.clone()].iter().map(|(p, _)| p);
        let parts = |range| paths(range).map(|path| &local[path]).collect::<Vec<_>>();
        // Nothing that can fail on one rank alone is left for after the meeting, if it can be helped.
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
