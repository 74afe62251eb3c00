//! Trying a driver out before it is trusted.

use overdub_core::{Adapt, DType, Result, Tensor, ensure};
use overdub_gpu::{Grid, Kernel, driver, kernel};

use crate::driver::Wgpu;

/// Mesa 22's software driver silently ends a thread's loops after this many rounds.
const CUT: u32 = 65_535;
const FACTOR: u32 = 1_664_525;

/// Steps of a congruential generator, which no compiler works out beforehand.
#[kernel(crate = "overdub_gpu")]
fn probe(y: &mut Tensor, rounds: &u32) {
    let mut state = 1u32;
    for _ in 0..rounds {
        state = state * FACTOR + 1;
    }
    y[0] = state as i32;
}

/// The driver, with any limit on its loops noted.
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
        // It counts the rounds of whichever thread of a subgroup is still looping, so there is a margin.
        driver.target.max_rounds = Some(CUT / 2);
    }
    Ok(driver)
}
