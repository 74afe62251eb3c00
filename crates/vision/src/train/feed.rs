//! Making augmented batches from the cached training split.

use std::sync::Arc;

use fastrand::Rng;
use overdub_core::{DType, Result, Tensor, random};
use overdub_nn::data::DataSource;
use overdub_toolkit::train::DiskCache;

use super::augment::{Augmenter, Scene};
use super::stock::{Form, Stock};
use crate::data::Truth;
use crate::{Picture, parallel};

pub(super) struct Feed {
    pub(super) stock: Arc<Stock>,
    pub(super) flips: bool,
    /// The chance that one of a detector's images is a mosaic.
    pub(super) mosaics: f32,
}

impl DataSource for Feed {
    /// The inputs, and each one's ground truth. Boxes are in the input's pixels.
    type Item = (Tensor, Vec<Truth>);

    fn count(&self) -> Result<usize> {
        Ok(self.stock.split.len())
    }

    fn get(&self, index: usize) -> Result<Self::Item> {
        let (inputs, truths) = self.batch(&[index])?;
        Ok((inputs.at(0, 0)?, truths))
    }

    fn batch(&self, indices: &[usize]) -> Result<Self::Item> {
        let Stock { split, description, form } = &*self.stock;
        let Form::Photos(shelf) = form else {
            return Ok((
                self.stock.inputs(indices)?,
                indices.iter().map(|&index| split.items[index].truth.clone()).collect(),
            ));
        };
        // Each image has a generator of its own, so that it doesn't matter which thread takes it.
        let seeds: Vec<f64> = random::uniform([indices.len()], DType::F64)?.to_vec()?;
        let varied =
            parallel::map(&Vec::from_iter(indices.iter().zip(seeds)), |&(&index, seed)| {
                self.varied(
                    shelf,
                    index,
                    Augmenter {
                        rng: Rng::with_seed(seed.to_bits()),
                        size: description.size,
                        flips: self.flips,
                    },
                )
            });
        let (pictures, truths): (Vec<_>, _) = varied.into_iter().collect::<Result<_>>()?;
        Ok((description.stack(&pictures)?, truths))
    }
}

impl Feed {
    fn varied(
        &self,
        shelf: &DiskCache,
        index: usize,
        mut augmenter: Augmenter,
    ) -> Result<(Picture, Truth)> {
        let items = &self.stock.split.items;
        let scene = |index| -> Result<Scene> {
            Ok((Picture::decode(&shelf.get(index)?)?, items[index].objects_in_shares()))
        };
        let (picture, objects) = match items[index].truth {
            Truth::Class(class) => {
                return Ok((augmenter.crop(&scene(index)?.0)?, Truth::Class(class)));
            }
            Truth::Objects(_) if augmenter.rng.f32() < self.mosaics => {
                let [b, c, d] =
                    [(); 3].map(|()| scene(augmenter.rng.u64(..items.len() as u64) as usize));
                augmenter.mosaic([scene(index)?, b?, c?, d?])?
            }
            Truth::Objects(_) => augmenter.single(scene(index)?)?,
        };
        Ok((picture, Truth::Objects(objects)))
    }
}
