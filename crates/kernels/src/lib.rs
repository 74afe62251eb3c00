//! Threaded SIMD kernels for neural networks, on plain slices.
//!
//! Every function is safe and checks its sizes. The instruction set (AVX-512, AVX2, NEON or a
//! portable fallback) is chosen at run time, so no `target-cpu` flag is needed. A kernel overwrites
//! all of its output and never depends on what was there. For one instruction set, thread count and tuning,
//! the same input always gives the same bits.
//!
//! Images are *channels-last*: `[batch, depth, height, width, channels]`, less any unused axis.
//!
//! ```
//! use overdub_kernels::Epilogue;
//! use overdub_kernels::gemm::{Matrix, Precision, matmul};
//!
//! let a = Matrix::row_major(&[1.0f32, 2.0, 3.0, 4.0], 2, 2)?;
//! let mut product = [0.0; 4];
//! matmul(&[(a, a.transposed())], Precision::Full, Epilogue::default(), &mut product)?;
//! assert_eq!(product, [5.0, 11.0, 11.0, 25.0]);
//! # Ok::<(), overdub_kernels::Error>(())
//! ```

pub mod attention;
mod block;
mod buffer;
mod complex;
pub mod conv;
pub mod cross_entropy;
pub mod elementwise;
mod epilogue;
mod error;
pub mod filter;
pub mod fourier;
pub mod gemm;
pub mod half;
pub mod index;
pub mod layer_norm;
pub mod narrow;
pub mod norm;
mod number;
pub mod optim;
pub mod pool;
pub mod quantize;
pub mod random;
pub mod recurrent;
pub mod reduce;
pub mod roi_align;
mod simd;
#[cfg(feature = "simulation")]
pub mod simulation;
pub mod softmax;
pub mod sort;
mod strided;
mod subnormal;
pub mod suppression;
pub mod threads;
pub mod vectors;
mod window;

pub use buffer::{Buffer, release_cached_memory};
pub use complex::Complex;
pub use epilogue::Epilogue;
pub use error::{Error, Result};
pub use number::{Float, Number};
pub use simd::{LINE as CACHE_LINE, instruction_set};
pub use strided::Strided;
pub use window::Window;
