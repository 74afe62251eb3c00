//! The state of one traversal: where it is, and which ties it has met.

use std::any::{Any, type_name};
use std::collections::HashMap;
use std::fmt::{self, Display, Write};

use super::ties::TieLog;
use super::wrappers::Freeze;
use super::{Outline, State, Summary};
use crate::{Adapt, Result, Size, Tensor};

/// The role that a tensor plays in its model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Floats that are trained.
    Parameter,
    /// Floats inside [`Frozen`](super::Frozen).
    Frozen,
    /// The value of a [`State`](super::State).
    State,
    /// Integers or booleans, which are never trained or cast.
    Discrete,
}

/// A tensor, as an adaptor meets it.
#[derive(Clone, Copy, Debug)]
pub struct Leaf<'a> {
    tensor: &'a Tensor,
    path: &'a str,
    role: Role,
    state: Option<&'a State>,
    is_tied: bool,
    is_in_struct: bool,
}

impl<'a> Leaf<'a> {
    /// The tensor.
    pub fn tensor(&self) -> &'a Tensor {
        self.tensor
    }

    /// The field names, positions and keys that lead to it, joined by dots: `layers.0.weight`.
    /// `Option`, `Box` and wrappers of one unnamed field add nothing.
    pub fn path(&self) -> &'a str {
        self.path
    }

    /// Returns the role that the tensor plays in the model.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Returns the `State` that holds the tensor, if it is running state.
    pub fn state(&self) -> Option<&'a State> {
        self.state
    }

    /// Whether the tensor is a field of a struct that may be a model, in which case its sizes
    /// aren't expected to change.
    pub fn is_in_struct(&self) -> bool {
        self.is_in_struct
    }

    pub(crate) fn is_tied(&self) -> bool {
        self.is_tied
    }
}

type Adaptor<'a> = dyn FnMut(Leaf<'_>) -> Result<Tensor> + 'a;
type Editor<'a> = dyn FnMut(&str, &mut dyn Any) -> Result<()> + 'a;

/// What a traversal does with the cells of running state.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cells {
    Copy,
    Share,
    /// Tells each cell whether it is frozen.
    Mark,
}

/// A traversal under way, which [`Adapt::rebuild`] passes its parts to.
pub struct Walk<'a> {
    adaptor: &'a mut Adaptor<'a>,
    pub(super) path: String,
    pub(super) cells: Cells,
    /// For each [`Frozen`](super::Frozen) around this part, what it freezes and the length of its
    /// path.
    pub(super) freezes: Vec<(Freeze, usize)>,
    pub(super) tied: bool,
    is_in_struct: bool,
    size_adaptor: Option<&'a mut dyn FnMut(Size) -> Size>,
    editor: Option<&'a mut Editor<'a>>,
    /// Maps the address of each tie met so far to whether it was frozen, its index, and its rebuilt
    /// value.
    pub(super) ties: HashMap<usize, (bool, usize, Box<dyn Any>)>,
    pub(super) tie_log: TieLog,
    pub(super) outline: Option<Outline>,
    fields: Option<FieldPaths>,
    pub(super) summary: Option<Summary>,
}

impl fmt::Debug for Walk<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Walk").field("path", &self.path).finish_non_exhaustive()
    }
}

impl<'a> Walk<'a> {
    pub(super) fn new(adaptor: &'a mut Adaptor<'a>) -> Self {
        let (path, ties) = (String::new(), HashMap::new());
        Self {
            adaptor,
            path,
            cells: Cells::Copy,
            freezes: Vec::new(),
            tied: false,
            is_in_struct: false,
            size_adaptor: None,
            editor: None,
            ties,
            tie_log: TieLog::default(),
            outline: None,
            fields: None,
            summary: None,
        }
    }

    /// Rebuilds a part that adds `name` to the path.
    pub fn field<T: Adapt>(&mut self, name: &dyn Display, value: &T) -> Result<T> {
        let outer = self.path.len();
        _ = write!(self.path, "{}{name}", if outer > 0 { "." } else { "" });
        let rebuilt = self.inner(value);
        self.path.truncate(outer);
        rebuilt
    }

    /// Rebuilds a part that adds nothing to the path.
    pub fn inner<T: Adapt>(&mut self, value: &T) -> Result<T> {
        if let Some(fields) = &mut self.fields
            && size_of::<T>() > 0
            && !self.path.is_empty()
        {
            fields.0.entry(identity(value)).or_insert_with(|| self.path.clone());
        }
        self.begin_part(type_name::<T>());
        let first_tie = self.tie_log.len();
        let was_in_struct = self.is_in_struct;
        let rebuilt = value.rebuild(self)?;
        self.is_in_struct = was_in_struct;
        if self.tie_log.len() > first_tie + 1 {
            self.tie_log.end_part(first_tie, type_name::<T>(), &self.path)?;
        }
        Ok(rebuilt)
    }

    /// Gives the value that is being rebuilt a line of this name in a [`Summary`].
    pub fn named(&mut self, name: &str) {
        self.is_in_struct = true;
        if let Some(summary) = &mut self.summary {
            summary.add_part(&self.path, name);
        }
    }

    /// Returns the value that has just been rebuilt, after letting [`edit_parts`] change it.
    pub fn editable<T: Any>(&mut self, mut rebuilt: T) -> Result<T> {
        if let Some(editor) = &mut self.editor {
            editor(&self.path, &mut rebuilt)?;
        }
        Ok(rebuilt)
    }

    /// Says that the sizes of the tensors in the value that is being rebuilt are expected to change.
    pub fn sizes_vary(&mut self) {
        self.is_in_struct = false;
    }

    /// Whether the part that is being rebuilt is frozen.
    pub(super) fn is_frozen(&self) -> bool {
        self.freezes
            .iter()
            .any(|(freeze, start)| freeze.covers(self.path[*start..].trim_start_matches('.')))
    }

    pub(super) fn size(&mut self, size: Size) -> Size {
        self.size_adaptor.as_mut().map_or(size, |adaptor| adaptor(size))
    }

    pub(super) fn leaf(&mut self, tensor: &Tensor, state: Option<&State>) -> Result<Tensor> {
        self.hashed(&(tensor.dtype(), tensor.rank(), tensor.device()));
        let role = match () {
            () if state.is_some() => Role::State,
            () if !tensor.dtype().is_differentiable() => Role::Discrete,
            () if self.is_frozen() => Role::Frozen,
            () => Role::Parameter,
        };
        let (is_tied, is_in_struct) = (self.tied, self.is_in_struct);
        let leaf = Leaf { tensor, path: &self.path, role, state, is_tied, is_in_struct };
        if let Some(summary) = &mut self.summary {
            summary.add_leaf(leaf);
        }
        (self.adaptor)(leaf)
    }
}

pub(super) fn unchanged(leaf: Leaf<'_>) -> Result<Tensor> {
    Ok(leaf.tensor.clone())
}

/// Returns a copy of `model`, after calling `editor` with the path of each part whose type has made
/// it [`editable`](Walk::editable), and with that part of the copy. An adaptor can only replace a
/// tensor, but an editor can add one, which is how a linear layer gets a low-rank adapter.
///
/// ```
/// use overdub::nn::{Linear, Relu, Sequential};
/// use overdub::prelude::*;
///
/// let net = Sequential::new().then(Linear::new(4, 2)?).then(Relu);
/// let unbiased = overdub::adapt::edit_parts(&net, |_path, part| {
///     if let Some(linear) = part.downcast_mut::<Linear>() {
///         linear.bias = None;
///     }
///     Ok(())
/// })?;
/// assert!(unbiased.tensors()?.keys().eq(["0.weight"]));
/// # Ok::<(), overdub::Error>(())
/// ```
pub fn edit_parts<T: Adapt>(
    model: &T,
    mut editor: impl FnMut(&str, &mut dyn Any) -> Result<()>,
) -> Result<T> {
    Walk { editor: Some(&mut editor), ..Walk::new(&mut unchanged) }.inner(model)
}

/// Like [`Adapt::adapt`], but the result shares its running state with `model`, so that using it
/// updates the original's. The adaptor doesn't meet that state.
#[doc(hidden)]
pub fn lend<T: Adapt>(model: &T, mut adaptor: impl FnMut(Leaf<'_>) -> Result<Tensor>) -> Result<T> {
    Walk { cells: Cells::Share, ..Walk::new(&mut adaptor) }.inner(model)
}

/// Runs a traversal whose copies have the same tensors, and share their running state with the originals.
#[doc(hidden)]
pub fn lending<R>(rebuild: impl FnOnce(&mut Walk<'_>) -> Result<R>) -> Result<R> {
    rebuild(&mut Walk { cells: Cells::Share, ..Walk::new(&mut unchanged) })
}

/// Like [`Adapt::adapt`], with a second adaptor for each [`Size`] in the value.
#[doc(hidden)]
pub fn with_sizes<T: Adapt>(
    value: &T,
    mut adaptor: impl FnMut(Leaf<'_>) -> Result<Tensor>,
    mut size_adaptor: impl FnMut(Size) -> Size,
) -> Result<T> {
    Walk { size_adaptor: Some(&mut size_adaptor), ..Walk::new(&mut adaptor) }.inner(value)
}

/// Maps the address and type of each part of a model to its field path. It is valid only while the
/// model is borrowed.
#[derive(Default)]
pub(crate) struct FieldPaths(HashMap<(usize, &'static str), String>);

impl FieldPaths {
    pub(crate) fn of<T>(&self, part: &T) -> Option<&str> {
        self.0.get(&identity(part)).map(String::as_str)
    }
}

/// Identifies a part by its address and type. A struct may share its address with one of its
/// fields, but not its type as well.
fn identity<T>(part: &T) -> (usize, &'static str) {
    (std::ptr::from_ref(part).addr(), type_name::<T>())
}

pub(crate) fn field_paths(model: &impl Adapt) -> Result<FieldPaths> {
    let mut adaptor = unchanged;
    let mut walk = Walk { fields: Some(FieldPaths::default()), ..Walk::new(&mut adaptor) };
    walk.inner(model)?;
    Ok(walk.fields.unwrap_or_default())
}
