//! Labelled images, in memory.

mod folder;
mod idx;

use std::path::{Path, PathBuf};

use overdub_core::{Error, Result, Tensor};

use crate::malformed;
use idx::{Idx, Source};

/// Grey images of one size, and the class of each.
#[derive(Clone, Debug)]
pub struct Split {
    /// `u8[count, 1, height, width]`.
    pub(crate) images: Tensor,
    /// `u8[count]`.
    pub(crate) labels: Tensor,
    /// One more than the highest label.
    pub(crate) classes: usize,
    pub(crate) image_file: PathBuf,
    pub(crate) label_file: PathBuf,
}

#[expect(clippy::len_without_is_empty, reason = "an empty split is refused when it is read")]
impl Split {
    /// The number of images.
    pub fn len(&self) -> usize {
        self.labels.len()
    }

    /// The height and width of the images.
    pub fn size(&self) -> [usize; 2] {
        [self.images.shape()[2], self.images.shape()[3]]
    }

    /// The CRC-32 of the images and the labels.
    pub(crate) fn checksum(&self) -> Result<u32> {
        const IMAGES: usize = 1024;
        let mut crc = flate2::Crc::new();
        for start in (0..self.len()).step_by(IMAGES) {
            crc.update(&self.images.slice(0, start..self.len().min(start + IMAGES))?.to_bytes()?);
        }
        crc.update(&self.labels.to_bytes()?);
        Ok(crc.sum())
    }

    fn read([images, labels]: [Source; 2]) -> Result<Self> {
        let (images, labels) = (Idx::open(images, 3)?, Idx::open(labels, 1)?);
        let (image_file, label_file) = (images.path().to_owned(), labels.path().to_owned());
        let (count, label_count) = (images.shape()[0], labels.shape()[0]);
        if count != label_count {
            let message = format!(
                "it has {label_count} labels, but {} has {count} images",
                image_file.display()
            );
            return Err(malformed(message).in_file(label_file));
        }
        let (images, labels) = (images.read()?.unsqueeze(1)?, labels.read()?);
        let classes = usize::from(labels.max(..)?.item::<u8>()?) + 1;
        Ok(Self { images, labels, classes, image_file, label_file })
    }

    /// Checks that a model for images of this size, with this many classes, can be scored here.
    pub(crate) fn check_fits(&self, size: [usize; 2], classes: usize) -> Result<()> {
        let ([height, width], [own_height, own_width]) = (size, self.size());
        if self.size() != size {
            let message = format!(
                "its images are {own_width}×{own_height}, but the model's are {width}×{height}"
            );
            return Err(malformed(message).in_file(&self.image_file));
        }
        if self.classes > classes {
            let (label, last) = (self.classes - 1, classes - 1);
            let message =
                format!("it has the label {label}, but the model's classes are 0 to {last}");
            return Err(malformed(message).in_file(&self.label_file));
        }
        Ok(())
    }
}

/// A split to train on, the names of its classes, and perhaps a split to test on.
#[derive(Clone, Debug)]
pub struct Dataset {
    train: Split,
    test: Option<Split>,
    classes: Vec<String>,
}

impl Dataset {
    /// Reads a folder of IDX files, plain or gzipped, named as MNIST's are. A class's name is its number.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder::Found { train, test } = folder::find(folder.as_ref())?;
        let missing =
            || malformed("it has only a test split; add train-images-idx3-ubyte and its labels");
        let train = Split::read(train.ok_or_else(|| missing().in_file(&folder))?)?;
        let test = test.map(Split::read).transpose()?;
        let classes = train.classes.max(test.as_ref().map_or(0, |test| test.classes));
        test.iter().try_for_each(|test| test.check_fits(train.size(), classes))?;
        Ok(Self { train, test, classes: (0..classes).map(|class| class.to_string()).collect() })
    }

    /// Reads only what a model is scored on: the folder's test split, or else its one other split.
    pub fn open_test(folder: impl AsRef<Path>) -> Result<Split> {
        let folder::Found { train, test } = folder::find(folder.as_ref())?;
        Split::read(test.or(train).ok_or_else(|| no_data(folder.as_ref()))?)
    }

    /// The first 6,000 training and 1,000 test images of Fashion-MNIST, which are built in.
    /// They are the work of Zalando Research, under the MIT licence.
    pub fn fashion_mnist_sample() -> Result<Self> {
        macro_rules! built_in {
            ($($name:literal),*) => {
                Split::read([$(Source::BuiltIn($name, include_bytes!(concat!("../../data/fashion-mnist/", $name)))),*])
            };
        }
        let classes = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot";
        Ok(Self {
            train: built_in!("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz")?,
            test: Some(built_in!("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz")?),
            classes: classes.split(',').map(str::to_owned).collect(),
        })
    }

    /// The images to train on.
    pub fn train(&self) -> &Split {
        &self.train
    }

    /// The images to test on.
    pub fn test(&self) -> Option<&Split> {
        self.test.as_ref()
    }

    /// The name of each class, by label.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }
}

fn no_data(folder: &Path) -> Error {
    let expected = "train-images-idx3-ubyte and train-labels-idx1-ubyte, plain or gzipped";
    malformed(format!("it holds no IDX files; give the folder that has {expected}")).in_file(folder)
}
