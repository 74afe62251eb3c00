//! The built-in passes. Each preserves results up to rounding, and [`Graph::optimized`] runs them
//! all.

mod attention;
mod batching;
mod casts;
mod chains;
mod constants;
mod fusion;
pub(crate) mod pattern;
mod products;
mod recognize;
mod simplify;

use std::borrow::Cow;

use casts::move_casts;
pub use chains::fuse_chains;
pub use constants::fold_constants;
use overdub_core::Result;
pub use products::{fold_batch_norm, fuse_products};
pub use recognize::recognize;
pub use simplify::{merge_repeats, simplify};

use crate::{Graph, Pass};

impl Graph {
    /// The graph after every built-in pass.
    pub fn optimized(&self) -> Result<Self> {
        let passes: [&mut dyn Pass; _] = [
            &mut fold_constants(),
            &mut simplify(),
            &mut move_casts(),
            &mut simplify(),
            &mut fold_constants(),
            &mut merge_repeats(),
            &mut recognize(),
            &mut simplify(),
            &mut fold_batch_norm(),
            &mut fuse_products(),
            &mut fold_constants(),
            &mut fuse_chains(),
            &mut simplify(),
        ];
        let mut graph = Cow::Borrowed(self);
        for pass in passes {
            if let Some(changed) = graph.changed_by(pass)? {
                graph = Cow::Owned(changed);
            }
        }
        if graph.nodes().any(pattern::is_generated) {
            return batching::batched(&fusion::fused(&graph)?);
        }
        Ok(graph.into_owned())
    }
}
