//! What a classifier is shown while it trains.

use std::sync::{Arc, Mutex};

use overdub_core::context::{Call, Context};
use overdub_core::op::Outputs;
use overdub_core::{DType, Result, is_training, within};
use overdub_vision::{Method, Trainer};

use crate::*;

const SIDE: usize = 32;

/// For each image in a training step, which of its pixels have lost the photo's colour.
#[derive(Default)]
struct Blanks(Mutex<Vec<Vec<bool>>>);

impl Context for Blanks {
    fn intercept(&self, call: Call<'_>) -> Result<Outputs> {
        if let ([images], "cast", true) = (call.inputs(), call.op().name(), is_training())
            && images.dtype() == DType::U8
        {
            let pixels: Vec<u8> = images.permute([0, 2, 3, 1])?.to_vec()?;
            let is_grey = |pixel: &[u8]| pixel.iter().all(|&value| value == pixel[0]);
            let blanks = |image: &[u8]| image.chunks(3).map(is_grey).collect();
            self.0.lock().unwrap().extend(pixels.chunks(3 * SIDE * SIDE).map(blanks));
        }
        call.proceed()
    }
}

#[test]
fn some_photos_are_tilted_or_patched_and_most_of_each_stays() -> Result<()> {
    let (folder, blanks) = (Folder::new(), Arc::new(Blanks::default()));
    for n in 0..40 {
        let (class, colour) = [("red", [200, n, 0]), ("blue", [0, n, 200])][usize::from(n % 2)];
        let path = folder.path(&format!("{class}/{n}.png"));
        RgbImage::from_pixel(48, 40, Rgb(colour)).save(path).unwrap();
    }
    let trainer = Trainer::new().method(Method::FromScratch).backbone("mobilenetv3-small");
    let trainer = trainer.resolution(SIDE as u32).epochs(5);
    within(blanks.clone(), || trainer.train(&folder.open(), |_| {}))?;

    let images = blanks.0.lock().unwrap();
    let share = |test: &dyn Fn(&[bool]) -> bool| {
        images.iter().filter(|image| test(image)).count() as f64 / images.len() as f64
    };
    let corners = [0, SIDE - 1, SIDE * (SIDE - 1), SIDE * SIDE - 1];
    let tilted = share(&|image| corners.iter().all(|&corner| image[corner]));
    let whole = share(&|image| !image.contains(&true));
    assert!((0.35..0.65).contains(&tilted), "{tilted} of {} are tilted", images.len());
    assert!(whole > 0.2 && tilted + whole < 0.95, "{whole} are whole");
    // A patch takes up to a quarter, and a square turned by 20° loses an eighth and its rim.
    assert_eq!(share(&|image| image.iter().filter(|&&blank| blank).count() > SIDE * SIDE / 2), 0.0);
    Ok(())
}
