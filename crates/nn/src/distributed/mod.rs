//! Training in several processes. The `overdub` crate starts them, and has the guide.

mod batch_norm;
mod buckets;
mod collectives;
mod exchange;
mod orders;
mod overlap;
mod parallel;
pub mod transport;
mod world;

pub(crate) use batch_norm::Shard;
pub use parallel::DataParallel;
pub use world::World;
