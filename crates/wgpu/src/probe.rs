//! Trying a driver out before it is trusted.

use overdub_core::{Adapt, DType, Result, Tensor, ensure};
use overdub_gpu::{Grid, Kernel, driver, kernel};

use crate::driver::Wgpu;

/// Mesa 22's software driver silently ends a thread's loops after this many iterations.
const CUT: u32 = 65_535;
const FACTOR: u32 = 1_664_525;

/// Runs `rounds` steps of a linear congruential generator, which no compiler can fold into a
/// constant.
#[kernel(crate = "overdub_gpu")]
fn probe(y: &mut Tensor, rounds: &u32) {
    let mut state = 1u32;
    for _ in 0..rounds {
        state = state * FACTOR + 1;
    }
    y[0] = state as i32;
}

/// Checks that the driver runs a kernel correctly, and returns it with any limit on loop iterations
/// recorded in its target.
pub(crate) fn examined(mut driver: Wgpu) -> Result<Wgpu> {
    let blank = Tensor::zeros([1], DType::I32)?.to(&driver::device(driver.clone()))?;
    let is_right = |rounds: u32| {
        let expected =
            (0..rounds).fold(1u32, |state, _| state.wrapping_mul(FACTOR).wrapping_add(1));
        Result::<_>::Ok(
            Kernel::new(probe).launch(Grid::threads(1), &blank, &rounds)?.item::<i32>()?
                == expected as i32,
        )
    };
    ensure!(is_right(100)?, Device, "a kernel gave a wrong result");
    if !is_right(CUT + 100)? {
        // Mesa counts an iteration whenever any thread of a subgroup is still looping, so we leave
        // a margin.
        driver.target.max_rounds = Some(CUT / 2);
    }
    Ok(driver)
}
