//! A model in the formats that other programs run.

use overdub_core::{Adapt, DType, Result, Tensor, ops};
use overdub_files::{Destination, Output};
use overdub_onnx::Tensors;

use super::suppress::{MAX_IOU, MAX_PER_CLASS};
use super::{Kind, Model, Network, Tones};
use crate::malformed;

impl Model {
    /// Writes it as ONNX or as Core ML, whichever of `.onnx` and `.mlmodel` the name ends in. Either takes
    /// pixels from 0 to 255, and has the classes, a detector's suppression, and a note on how to fit a
    /// photo to its size. A model of IDX files also notes the tones that a photo must be given.
    /// If writing fails, what was there is intact.
    pub fn export(&self, path: impl Destination) -> Result<()> {
        let output = path.output()?;
        match output.path().extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("onnx") => self.to_onnx(&output),
            Some("mlmodel") => self.to_core_ml(&output),
            _ => Err(malformed("its format isn't known; name it .onnx, or .mlmodel for Core ML")
                .in_file(output.path())),
        }
    }

    /// The input's `[channels, height, width]`.
    fn input_shape(&self) -> [usize; 3] {
        let [height, width] = self.description.size.axes();
        [self.description.channels(), height, width]
    }

    /// How a photo is brought to the input's size, by our name and by that of Apple's Vision framework.
    fn resizing(&self) -> [&'static str; 2] {
        if self.description.crops() {
            ["center_crop", "centerCrop"]
        } else {
            ["stretch", "scaleFill"]
        }
    }

    fn notes(&self) -> Result<Vec<(&'static str, String)>> {
        let mut notes = vec![
            ("classes", serde_json::to_string(self.classes()).map_err(malformed)?),
            ("resize", self.resizing()[0].into()),
        ];
        if let Some(Tones::Plain { background, ink }) = self.description.idx_tones() {
            notes.extend([("background", background.to_string()), ("ink", ink.to_string())]);
        }
        Ok(notes)
    }

    fn to_onnx(&self, output: &Output) -> Result<()> {
        let image = Tensor::zeros([&[1], &self.input_shape()[..]].concat(), DType::F32)?
            .to(&self.network.device()?)?;
        let mut export = overdub_onnx::Export::new().names_from(&self.network)?;
        for (name, text) in self.notes()? {
            export = export.note(name, &text);
        }
        if self.description.network == Kind::Detector {
            export = export.suppress(MAX_IOU, self.threshold, MAX_PER_CLASS);
        }
        export.save(output, &Tensors::from([("image".into(), image)]), |inputs| {
            let mut outputs = self.network.infer(&inputs["image"])?;
            if let [scores, _] = &mut outputs[..] {
                // A box has only its likeliest class.
                let is_best = scores.argmax(2)?.one_hot(self.classes().len(), DType::F32)?;
                *scores = (&*scores * is_best)?;
            }
            Ok(Tensors::from_iter(["scores", "boxes"].map(str::to_owned).into_iter().zip(outputs)))
        })
    }

    fn to_core_ml(&self, output: &Output) -> Result<()> {
        let tones = match self.description.idx_tones() {
            Some(Tones::Plain { background, ink }) => {
                format!(
                    " Give it a grey image whose background is {background} and whose ink is {ink}."
                )
            }
            _ => String::new(),
        };
        let summary = format!(
            "Set imageCropAndScaleOption to .{}.{tones} This is {}, trained with Overdub.",
            self.resizing()[1],
            self.description
        );
        let mut export = overdub_coreml::Export::new(self.input_shape(), self.classes())
            .device(&self.network.device()?)
            .summary(&summary);
        for (name, text) in self.notes()? {
            export = export.note(name, &text);
        }
        let Network::Detector(detector) = &self.network else {
            return export.save_classifier(output, |image| self.network.logits(image));
        };
        export.save_detector(output, MAX_IOU, self.threshold, |image| {
            let (confidences, [low, high]) = detector.detect(image)?;
            Ok((confidences, ops::concat([((&low + &high)? / 2)?, (high - low)?], 2)?))
        })
    }
}
