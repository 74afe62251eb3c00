//! The built-in rewrites. Each keeps the results but for rounding, and [`Graph::optimized`] runs all.

mod attention;
mod chains;
mod constants;
pub(crate) mod pattern;
mod products;
mod recognize;
mod simplify;

pub use chains::fuse_chains;
pub use constants::fold_constants;
use overdub_core::Result;
pub use products::{fold_batch_norm, fuse_products};
pub use recognize::recognize;
pub use simplify::{merge_repeats, simplify};

use crate::Graph;

impl Graph {
    /// The graph after every built-in pass.
    pub fn optimized(&self) -> Result<Self> {
        let plain =
            self.rewritten(fold_constants())?.rewritten(simplify())?.rewritten(fold_constants())?;
        let whole =
            plain.rewritten(merge_repeats())?.rewritten(recognize())?.rewritten(simplify())?;
        let fused = whole.rewritten(fold_batch_norm())?.rewritten(fuse_products())?;
        fused.rewritten(fold_constants())?.rewritten(fuse_chains())?.rewritten(simplify())
    }
}
