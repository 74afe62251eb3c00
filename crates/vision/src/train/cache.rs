//! Reading a split's photos once, into the form that is quickest to train on.

use std::sync::Arc;

use overdub_core::{Adapt, DType, Device, Result, Tensor};
use overdub_graph::{Compiled, compile};
use overdub_toolkit::train::{DiskCache, Preprocessor, Session};

use super::plan::Plan;
use crate::data::Item;
use crate::model::{BATCH, Description, Kind, Network};
use crate::{Picture, Split, parallel, picture};

/// A photo is cached at this multiple of the network's resolution, since augmentation zooms in.
const OVERSAMPLING: f32 = 1.5;
/// A larger file of a small photo mostly holds other pages or a video, so it is encoded again.
const MAX_CACHED_BYTES: usize = 16 << 20;

/// The usable images of a split, ready to be made into batches.
pub(super) struct CachedSplit {
    pub(super) split: Split,
    pub(super) description: Arc<Description>,
    pub(super) contents: Cached,
}

pub(super) enum Cached {
    /// The images of an IDX file, which are in memory.
    Rows(Tensor),
    /// Each photo's file, or a JPEG of it if that is far smaller.
    Photos(DiskCache),
    /// The backbone's features for each photo, as `f32`s.
    Features(DiskCache),
}

/// Reads the training split, and the validation split if there is one.
pub(super) fn read(
    plan: &Plan,
    session: &mut Session<'_>,
) -> Result<(CachedSplit, Option<CachedSplit>)> {
    let (description, device) = (&plan.description, session.device());
    let backbone = match &plan.network {
        Network::Classifier(classifier) if description.network == Kind::Probe => {
            Some(compile(|images| classifier.features(images)))
        }
        _ => None,
    };
    let photos = plan.train.len() + plan.validation.as_ref().map_or(0, Split::len);
    let mut preprocessor = Preprocessor::new(session, photos, BATCH);
    let mut read_split = |split: &Split| -> Result<CachedSplit> {
        let (split, contents) = match (&split.grey, description.network, &backbone) {
            (Some((images, _)), Kind::SmallCnn, _) => (split.clone(), Cached::Rows(images.clone())),
            (.., Some(backbone)) => {
                let convert =
                    |items: &[Item]| features(split, items, description, backbone, device);
                let (usable, cache) = preprocessor.cache(split, convert)?;
                (usable, Cached::Features(cache))
            }
            (.., None) => {
                let convert = |items: &[Item]| {
                    Ok(parallel::map(items, |item| downscaled(split, item, description)))
                };
                let (usable, cache) = preprocessor.cache(split, convert)?;
                (usable, Cached::Photos(cache))
            }
        };
        Ok(CachedSplit { split, description: description.clone(), contents })
    };
    let validation = plan.validation.as_ref().map(&mut read_split).transpose()?;
    Ok((read_split(&plan.train)?, validation))
}

/// The bytes of the backbone's features for each photo, or the reason why it can't be decoded.
fn features(
    split: &Split,
    items: &[Item],
    description: &Description,
    backbone: &Compiled<'_, Tensor, Tensor>,
    device: &Device,
) -> Result<Vec<Result<Vec<u8>>>> {
    let preprocessed = parallel::map(items, |item| description.preprocess(&split.picture(item)?));
    let pictures = Vec::from_iter(preprocessed.iter().flatten());
    let mut rows = Vec::new();
    if !pictures.is_empty() {
        let images = picture::stack(pictures.iter().copied(), description.size)?.to(device)?;
        let bytes = backbone.call(&images)?.to_bytes()?;
        rows.extend(bytes.chunks(bytes.len() / pictures.len()).map(<[u8]>::to_vec));
    }
    let mut rows = rows.into_iter();
    Ok(preprocessed
        .into_iter()
        .map(|picture| picture.map(|_| rows.next().unwrap_or_default()))
        .collect())
}

/// The bytes to cache for a photo. A large one is scaled down, because decoding it in each epoch
/// would take longer than training on it.
fn downscaled(split: &Split, item: &Item, description: &Description) -> Result<Vec<u8>> {
    let (wanted, seen) = (description.size.extent(), description.region(item.size).extent());
    let factor = OVERSAMPLING * (wanted[0] / seen[0]).max(wanted[1] / seen[1]);
    if split.grey.is_none() && factor >= 0.7 {
        let bytes = split.bytes(item)?;
        if bytes.len() <= MAX_CACHED_BYTES {
            return Picture::decode(&bytes).map(|_| bytes);
        }
    }
    split.picture(item)?.stretched(item.size.scaled(factor.min(1.0)))?.jpeg(95)
}

impl CachedSplit {
    /// A batch of images without augmentation, or of their features if those are what is cached.
    pub(super) fn inputs(&self, indices: &[usize]) -> Result<Tensor> {
        match &self.contents {
            Cached::Rows(images) => {
                Split::rows(images, indices.iter().map(|&index| &self.split.items[index]))
            }
            Cached::Photos(entries) => {
                let preprocessed = parallel::map(indices, |&index| {
                    self.description.preprocess(&Picture::decode(&entries.get(index)?)?)
                });
                self.description.stack(&preprocessed.into_iter().collect::<Result<Vec<_>>>()?)
            }
            Cached::Features(entries) => {
                let bytes = indices
                    .iter()
                    .map(|&index| entries.get(index))
                    .collect::<Result<Vec<_>>>()?
                    .concat();
                Tensor::from_bytes(
                    &bytes,
                    DType::F32,
                    [indices.len(), bytes.len() / size_of::<f32>() / indices.len()],
                )
            }
        }
    }

    /// The positions of all its images, in batches.
    pub(super) fn batches(&self) -> impl Iterator<Item = Vec<usize>> {
        let (count, size) = (
            self.split.len(),
            if matches!(self.contents, Cached::Photos(_)) { BATCH } else { 128 },
        );
        (0..count).step_by(size).map(move |start| (start..count.min(start + size)).collect())
    }

    /// The mean and the variance of each feature.
    pub(super) fn moments(&self) -> Result<[Tensor; 2]> {
        let mean_of = |each: &dyn Fn(Tensor) -> Result<Tensor>| {
            let sum =
                |total: Tensor, indices: Vec<usize>| total + each(self.inputs(&indices)?)?.sum(0);
            self.batches().try_fold(Tensor::zeros([], DType::F32)?, sum)? / self.split.len() as f64
        };
        let mean = mean_of(&Ok)?;
        let variance = mean_of(&|features| (features - &mean)?.square())?;
        // A feature that barely varies here would be blown up by any photo in which it does.
        Ok([mean, (&variance + variance.mean(..)? * 0.001)?])
    }
}
