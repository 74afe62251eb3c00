//! What a model says of its inputs and outputs, and checking inputs against that.

use std::collections::BTreeMap;
use std::fmt;

use overdub_core::{DType, Result, ensure};

use crate::{Tensors, proto, tensor};

/// One input or output of a model. It prints as in `` `image`, f32[batch, 3, 224, 224] ``.
#[derive(Clone, Debug)]
pub struct Port {
    name: String,
    dtype: DType,
    /// The shape, or `None` if any rank is allowed.
    shape: Option<Vec<Size>>,
}

#[derive(Clone, Debug)]
enum Size {
    Fixed(usize),
    /// A free size. Axes with the same name must have the same size.
    Named(String),
    Any,
}

impl Port {
    /// Reads a port from the file. The error describes what isn't supported.
    pub(super) fn new(info: &proto::ValueInfo) -> Result<Self, String> {
        let kind = info.kind.as_ref().and_then(|kind| kind.tensor.as_ref());
        let kind = kind.ok_or("an input or output that isn't a tensor")?;
        let size =
            |dim: &proto::Dimension| match (dim.size.map(usize::try_from), dim.name.as_deref()) {
                (Some(Ok(size)), _) => Size::Fixed(size),
                // Converters write these names for sizes that have nothing to do with each other.
                (_, None | Some("" | "?" | "-1" | "None" | "unk")) => Size::Any,
                (_, Some(name)) => Size::Named(name.to_owned()),
            };
        let shape = kind.shape.as_ref().map(|shape| shape.dims.iter().map(size).collect());
        Ok(Self { name: info.name.clone(), dtype: tensor::dtype(kind.data_type)?, shape })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its element type in the file.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns the port's shape, or `None` if its rank is unknown. `free` chooses the size of each
    /// free axis, from its position and name.
    pub fn shape(&self, mut free: impl FnMut(usize, Option<&str>) -> usize) -> Option<Vec<usize>> {
        let sizes = self.shape.as_ref()?.iter().enumerate().map(|(axis, size)| match size {
            Size::Fixed(size) => *size,
            Size::Named(name) => free(axis, Some(name)),
            Size::Any => free(axis, None),
        });
        Some(sizes.collect())
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |size: &Size| match size {
            Size::Fixed(size) => size.to_string(),
            Size::Named(name) => name.clone(),
            Size::Any => "_".to_owned(),
        };
        let sizes =
            self.shape.as_ref().map(|sizes| Vec::from_iter(sizes.iter().map(text)).join(", "));
        write!(f, "`{}`, {}[{}]", self.name, self.dtype, sizes.as_deref().unwrap_or("…"))
    }
}

/// Checks the `given` inputs against the ports. `floats` is the type that the model has been cast
/// to, if any.
pub(super) fn check(ports: &[Port], given: &Tensors, floats: Option<DType>) -> Result<()> {
    let all = || Vec::from_iter(ports.iter().map(Port::to_string)).join("; ");
    for name in given.keys() {
        let is_known = ports.iter().any(|port| port.name == *name);
        ensure!(is_known, Invalid, "the model has no input `{name}`; it takes {}", all());
    }
    let mut named = BTreeMap::new();
    for port in ports {
        let port = Port {
            dtype: floats.filter(|_| port.dtype.is_float()).unwrap_or(port.dtype),
            ..port.clone()
        };
        ensure!(given.contains_key(&port.name), Invalid, "the input {port} is missing");
        let (dtype, shape) = (given[&port.name].dtype(), given[&port.name].dims());
        let message = format_args!("the input {port} was given as {dtype}{shape:?}");
        ensure!(dtype == port.dtype, DType, "{message}");
        let is_right = |(size, found): (&Size, &overdub_core::Size)| !matches!(size, Size::Fixed(size) if !found.must_equal(*size));
        let fits = port.shape.as_ref().is_none_or(|sizes| {
            sizes.len() == shape.len() && sizes.iter().zip(shape).all(is_right)
        });
        ensure!(fits, Invalid, "{message}");
        for (size, &found) in port.shape.iter().flatten().zip(shape) {
            let Size::Named(name) = size else { continue };
            let (earlier, source) = named.entry(name.clone()).or_insert((found, port.name.clone()));
            ensure!(
                earlier.must_equal(found),
                Invalid,
                "{message}, but {name} is {earlier} in `{source}`"
            );
        }
    }
    Ok(())
}
