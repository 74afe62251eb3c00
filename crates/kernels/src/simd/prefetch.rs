//! Cache lines, and hints to fetch them. A hint never faults, whatever the address.
#![cfg_attr(
    any(target_arch = "x86_64", target_arch = "aarch64"),
    expect(unsafe_code, reason = "intrinsics")
)]

/// The bytes of a cache line.
pub const LINE: usize = 64;

/// Starts to bring a cache line into the second-level cache.
#[inline(always)]
pub(crate) fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch accesses nothing, and every x86-64 CPU has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch accesses nothing, and every AArch64 CPU has it.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
    }
    _ = address;
}

/// Rounds `len` elements up to an odd number of cache lines. Rows that far apart use every set of a
/// cache, where rows a power of two apart would evict each other from a few.
pub(crate) fn staggered<T>(len: usize) -> usize {
    let line = LINE / size_of::<T>();
    (len.div_ceil(line) | 1) * line
}
