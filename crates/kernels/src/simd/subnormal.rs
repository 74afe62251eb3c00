//! Treating subnormal numbers as zero inside matrix products.
//!
//! Many x86 CPUs take over a hundred cycles for a multiply that meets a subnormal, and weights do
//! decay into that range. Arm CPUs handle them at full speed, so nothing changes there.
#![cfg_attr(target_arch = "x86_64", expect(unsafe_code, reason = "sets the floating-point mode"))]

/// Runs `kernel` with subnormals flushed to zero, then puts this thread's mode back.
///
/// The compiler assumes the default mode, so `kernel` must be arithmetic whose control flow and
/// addresses don't depend on how tiny numbers round.
#[cfg(target_arch = "x86_64")]
pub(crate) fn flushing_subnormals<R>(kernel: impl FnOnce() -> R) -> R {
    use std::arch::asm;

    const FLUSH_TO_ZERO: u32 = 1 << 15;
    const DENORMALS_ARE_ZERO: u32 = 1 << 6;

    fn set(mode: u32) {
        // SAFETY: `mode` came from the register, with at most two bits added that x86-64 defines.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &mode, options(nostack)) }
    }

    struct Restore(u32);
    impl Drop for Restore {
        fn drop(&mut self) {
            set(self.0);
        }
    }

    let mut found = 0u32;
    // SAFETY: writes four bytes to `found`.
    unsafe { asm!("stmxcsr [{}]", in(reg) &mut found, options(nostack, preserves_flags)) }
    let _restore = Restore(found);
    set(found | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO);
    kernel()
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn flushing_subnormals<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}
