//! Preparing a picture for a pretrained network.

#[test]
fn a_picture_is_cropped_and_standardised_as_pretrained_weights_expect() -> overdub::Result<()> {
    use overdub::prelude::*;
    use overdub::vision::Picture;
    use overdub::vision::networks::{ResNet, standardize};

    // White in its middle square, and black on both sides.
    let line = Tensor::from_vec(vec![0u8, 0, 255, 255, 255, 255, 0, 0], [8])?;
    let picture = Picture::from_pixels(&line.broadcast_to([3, 4, 8])?)?;
    assert_eq!(picture.resized(3, 5)?.pixels()?.shape(), [3, 5, 3]);
    assert!(picture.resized(0, 5).is_err() && picture.center_crop(u32::MAX).is_err());
    let white = standardize(&picture.center_crop(4)?.pixels()?)?;
    // (1 - 0.485) / 0.229, and so on.
    for (colour, expected) in [2.2489, 2.4286, 2.64].into_iter().enumerate() {
        assert!((white.at(0, colour)? - expected)?.abs()?.max(..)?.item::<f32>()? < 1e-4);
    }

    let net = ResNet::resnet34(2)?;
    assert_eq!(net.features(&white.unsqueeze(0)?)?.shape(), [1, 512]);
    assert_eq!(net.forward(&white).unwrap_err().location().unwrap().file(), file!());
    Ok(())
}
