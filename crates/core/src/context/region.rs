//! Names and typed markers around a stretch of code, which contexts and errors can read.

use std::any::Any;
use std::sync::Arc;

use smallvec::SmallVec;

use super::stack::{regions, with_regions};
use crate::adapt::{self, FieldPaths};
use crate::{Adapt, Result};

pub(super) struct Region {
    label: Label,
    outer: Option<Arc<Region>>,
}

#[derive(Clone)]
pub(super) enum Label {
    /// One more part of the path.
    Name(Arc<str>),
    /// The whole path, which replaces the names of the regions outside it.
    Path(Arc<str>),
    Marker(Arc<dyn Any + Send + Sync>),
}

/// Runs `body` inside some labels, of which the last is the innermost.
pub(super) fn labelled<R>(labels: impl IntoIterator<Item = Label>, body: impl FnOnce() -> R) -> R {
    let enter = |outer, label| Some(Arc::new(Region { label, outer }));
    with_regions(labels.into_iter().fold(regions(), enter), body)
}

/// Returns the labels inside the innermost marker of type `M`, innermost first.
pub(super) fn labels_inside<M: 'static>() -> SmallVec<[Label; 2]> {
    let is_inside = |label: &&Label| !matches!(label, Label::Marker(marker) if marker.is::<M>());
    outwards(regions().as_deref()).take_while(is_inside).cloned().collect()
}

fn outwards(innermost: Option<&Region>) -> impl Iterator<Item = &Label> {
    std::iter::successors(innermost, |region| region.outer.as_deref()).map(|region| &region.label)
}

/// Runs `body` with `name` added to the [`path`].
///
/// ```
/// use overdub::context::{path, region};
///
/// assert_eq!(region("encoder", || region(3, path)), "encoder.3");
/// ```
pub fn region<R>(name: impl ToString, body: impl FnOnce() -> R) -> R {
    labelled([Label::Name(name.to_string().into())], body)
}

/// The names of the enclosing regions, outermost first, joined by dots.
pub fn path() -> String {
    joined(outwards(regions().as_deref()))
}

/// Joins labels into a path. They are given innermost first.
pub(super) fn joined<'a>(labels: impl Iterator<Item = &'a Label>) -> String {
    let mut names = Vec::new();
    for label in labels {
        match label {
            Label::Name(name) => names.push(&**name),
            Label::Path(path) => {
                names.push(path);
                break;
            }
            Label::Marker(_) => {}
        }
    }
    names.reverse();
    names.join(".")
}

/// Runs `body` with a value that [`marker`] finds by its type.
pub fn marked<M: Clone + Send + Sync + 'static, R>(marker: M, body: impl FnOnce() -> R) -> R {
    labelled([Label::Marker(Arc::new(marker))], body)
}

/// The innermost marker of type `M`.
pub fn marker<M: Clone + 'static>() -> Option<M> {
    outwards(regions().as_deref()).find_map(|label| match label {
        Label::Marker(marker) => marker.downcast_ref().cloned(),
        _ => None,
    })
}

/// The innermost marker of type `M`, unless one of type `Boundary` lies inside it.
pub(super) fn marker_inside<M: Clone + 'static, Boundary: 'static>() -> Option<M> {
    let is_either = |label: &&Label| matches!(label, Label::Marker(marker) if marker.is::<M>() || marker.is::<Boundary>());
    match outwards(regions().as_deref()).find(is_either)? {
        Label::Marker(marker) => marker.downcast_ref().cloned(),
        _ => None,
    }
}

/// The marker that turns training mode on or off.
#[derive(Clone, Copy)]
struct Training(bool);

/// Runs `body` in training mode, in which dropout drops and batch norm learns from the batch.
///
/// This is independent of gradients. Outside it, layers evaluate.
pub fn training<R>(body: impl FnOnce() -> R) -> R {
    marked(Training(true), body)
}

/// Runs `body` with layers evaluating, even inside [`training`]: nothing drops out, and no running
/// statistic moves. Gradients still pass through, as a perceptual loss needs.
///
/// ```
/// use overdub::nn::Dropout;
/// use overdub::prelude::*;
///
/// let (teacher, x) = (Dropout(0.5), Tensor::ones([4], DType::F32)?);
/// let target = training(|| overdub::evaluating(|| teacher.forward(&x)))?;
/// assert_eq!(target.to_vec::<f32>()?, [1.0; 4]);
/// # Ok::<(), overdub::Error>(())
/// ```
pub fn evaluating<R>(body: impl FnOnce() -> R) -> R {
    marked(Training(false), body)
}

/// Whether the caller is inside [`training`], with no [`evaluating`] in between. Layers check this,
/// but ops never do.
pub fn is_training() -> bool {
    marker().is_some_and(|Training(is_on)| is_on)
}

/// Runs `body` with each layer of `model` marking its ops with its field path, like `layer3.1.conv2`.
///
/// A field can't see its own name, so this function traverses the model once to find the paths.
/// Derivatives do the same for the model that they pass to their closure. A layer with no fields
/// has no address of its own, and isn't named.
pub fn with_paths<R>(model: &impl Adapt, body: impl FnOnce() -> Result<R>) -> Result<R> {
    marked(Arc::new(adapt::field_paths(model)?), body)
}

/// Runs `body` with the [`path`] that `field` has in the model given to [`with_paths`], if any.
/// Every built-in layer calls this on itself, and so can yours.
pub fn as_field<T, R>(field: &T, body: impl FnOnce() -> R) -> R {
    match marker::<Arc<FieldPaths>>().and_then(|paths| paths.of(field).map(Arc::from)) {
        Some(path) => labelled([Label::Path(path)], body),
        None => body(),
    }
}
