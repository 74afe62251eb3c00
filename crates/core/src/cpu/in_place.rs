//! The ops that the CPU can run over their own inputs.

use super::{append, optim, sparse, typed};
use crate::Result;
use crate::op::{AdamStep, Append, InPlace, SgdStep};

type Kernel = fn(&mut InPlace<'_>) -> Result<()>;

/// The kernel for a job, if there is one and the donated tensors suit it.
pub(super) fn kernel(job: &InPlace<'_>) -> Option<Kernel> {
    // Each row is an op, the kind of type that its kernel takes, the condition, and the kernel.
    macro_rules! kernels {
        ($($op:ty: $kind:ident if $accepts:path => $module:ident::$kernel:ident,)*) => {$(
            if job.op().is::<$op>() && $accepts(job) {
                return Some(|job| {
                    let op = job.op().downcast_ref::<$op>().expect("the kernel was chosen for this op");
                    typed!($kind, job.donated()[0].dtype(), T => $module::$kernel::<T>(op, job))
                });
            }
        )*};
    }
    if job.op().is::<Append>() {
        return Some(append::append);
    }
    // Narrow and 16-bit floats are computed as `f32` in separate memory, so they can't be updated in place.
    if job.donated()[0].dtype().is_half() || job.others().iter().any(|x| x.storage().is_narrow()) {
        return None;
    }
    if sparse::fits_in_place(job) {
        return Some(sparse::update_in_place);
    }
    kernels! {
        AdamStep: Float if optim::fits_in_place => optim::adam_in_place,
        SgdStep: Float if optim::fits_in_place => optim::sgd_in_place,
    }
    None
}
