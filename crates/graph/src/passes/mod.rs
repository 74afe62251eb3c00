//! The built-in passes. Each preserves results up to rounding, and [`Graph::optimized`] runs them
//! all.

mod attention;
mod chains;
mod constants;
pub(crate) mod pattern;
mod products;
mod recognize;
mod simplify;

use std::borrow::Cow;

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
        Ok(graph.into_owned())
    }
}
