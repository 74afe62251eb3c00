//! Tensors over memory that isn't ours.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use overdub::ops;

use super::*;

const SIDE: usize = 128;

/// Two matrices of one value each. It lends the bytes of whichever is current, `shift` past an aligned address.
struct Frames {
    bytes: [Vec<u8>; 2],
    shift: usize,
    current: AtomicUsize,
}

struct Lender(Arc<Frames>);

impl AsRef<[u8]> for Lender {
    fn as_ref(&self) -> &[u8] {
        let bytes = &self.0.bytes[self.0.current.load(Ordering::Relaxed)];
        &bytes[bytes.as_ptr().align_offset(4) + self.0.shift..][..4 * SIDE * SIDE]
    }
}

fn frames(shift: usize) -> Arc<Frames> {
    let bytes = [1f32, 2.0].map(|value| {
        let mut bytes = vec![0; 4 * SIDE * SIDE + 8];
        let start = bytes.as_ptr().align_offset(4) + shift;
        for element in bytes[start..].chunks_exact_mut(4) {
            element.copy_from_slice(&value.to_ne_bytes());
        }
        bytes
    });
    Arc::new(Frames { bytes, shift, current: 0.into() })
}

#[test]
fn an_owner_lives_as_long_as_its_last_view_unless_its_bytes_had_to_be_copied() -> Result<()> {
    for (shift, handles) in [(0, 2), (1, 1)] {
        let frames = frames(shift);
        let row = Tensor::from_owner(Lender(frames.clone()), DType::F32, [SIDE, SIDE])?.at(0, 5)?;
        assert_eq!((values(&row), Arc::strong_count(&frames)), (vec![1.0; SIDE], handles));
        drop(row);
        assert_eq!(Arc::strong_count(&frames), 1);
    }
    Ok(())
}

#[test]
fn bytes_that_dont_make_the_tensor_are_refused() {
    let square = [SIDE, SIDE];
    assert!(Tensor::from_owner(Lender(frames(0)), DType::F64, square).is_err());
    assert!(Tensor::from_owner(vec![2; SIDE * SIDE], DType::Bool, square).is_err());
    assert!(Tensor::from_changing_owner(Lender(frames(1)), DType::F32, square).is_err());
    assert!(Tensor::from_reader(&[1, 2][..], DType::Bool, [2]).is_err());
    let error = Tensor::from_reader(&[0; 7][..], DType::F32, [2]).unwrap_err();
    assert!(error.to_string().contains("cut short"), "{error}");
}

#[test]
fn nothing_is_cached_from_weights_that_their_owner_may_change() -> Result<()> {
    let frames = frames(0);
    let weight = Tensor::from_changing_owner(Lender(frames.clone()), DType::F32, [SIDE, SIDE])?;
    let model = |x: &Tensor| ops::linear(x, &weight, None)? + weight.max(..);
    let (compiled, x) = (overdub::compile(model), ones([2, SIDE]));
    for frame in [0, 0, 0, 1] {
        frames.current.store(frame, Ordering::Relaxed);
        let expected = vec![((frame + 1) * (SIDE + 1)) as f32; 2 * SIDE];
        assert_eq!(values(&model(&x)?), expected);
        assert_eq!(values(&compiled.call(&x)?), expected);
    }
    Ok(())
}

#[test]
fn an_optimiser_never_writes_an_owners_bytes() -> Result<()> {
    let frames = frames(0);
    let before = frames.bytes.clone();
    let mut weight = Tensor::from_owner(Lender(frames.clone()), DType::F32, [SIDE, SIDE])?;
    overdub::optim::Sgd::new(0.25).step(&mut weight, &ones([SIDE, SIDE]))?;
    assert!(values(&weight) == [0.75; SIDE * SIDE] && frames.bytes == before);
    Ok(())
}
