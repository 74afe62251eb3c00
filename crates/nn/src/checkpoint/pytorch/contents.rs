//! Finding the tensors and the plain values in a pickle, and naming each by its path.

use std::collections::BTreeMap;
use std::fmt::Write;

use overdub_core::{DType, Result, ensure};

use super::globals::{Element, Global};
use super::pickle::{Call, Id, Object, Pickle, damaged};
use crate::checkpoint::entry::{Entries, Entry, Notes, byte_count};

const MAX_DEPTH: usize = 128;
const MAX_AXES: usize = 64;
/// The most bytes of names, values and shapes. An object that is shared counts each time that it is
/// reached, since a few hundred bytes of pickle can reach one object 2⁶⁴ times.
const MAX_LISTING: usize = 100_000_000;
/// What each object adds to that count, besides its text.
const OBJECT_BYTES: usize = 32;

/// A flat array that lies outside the pickle.
pub(super) struct Storage<'a> {
    pub(super) key: &'a str,
    pub(super) element: Element,
    pub(super) bytes: usize,
}

impl Pickle {
    /// Reads a persistent id, which is `("storage", class, key, device, length)`.
    pub(super) fn storage(&self, id: Id) -> Result<Storage<'_>> {
        let Object::Persistent(tuple) = self.objects()[id] else {
            return Err(damaged("a tensor has no storage"));
        };
        let [_, class, key, _device, len] = self.leading(tuple)?;
        // The legacy format has a sixth item, which was once a range of the storage.
        let range = self.sequence(tuple)?.get(5);
        let is_whole = range.is_none_or(|&range| self.sequence(range).is_err());
        ensure!(
            is_whole,
            Format,
            "it has a view of a storage; load it in PyTorch, and save it again"
        );
        let (key, element) = (self.text(key)?, self.element(class)?);
        ensure!(key.len() <= 64, Format, "a storage's key is over 64 bytes long");
        Ok(Storage { key, element, bytes: self.size(len)?.saturating_mul(element.size) })
    }
}

/// Where a tensor's elements are.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct View {
    /// Its storage's position in [`Contents::arrays`].
    pub(super) array: usize,
    pub(super) offset: usize,
    pub(super) strides: Vec<usize>,
    /// Whether the stored elements are those of the tensor's negative.
    pub(super) is_negated: bool,
    /// Whether they are those of its conjugate.
    pub(super) is_conjugated: bool,
}

/// A storage, as elements of one type.
#[derive(Debug)]
pub(super) struct Array {
    pub(super) key: String,
    pub(super) dtype: DType,
    pub(super) bytes: usize,
    /// The number of its views that are yet to be read.
    pub(super) unread_views: usize,
}

/// All that a file holds.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) entries: Entries,
    pub(super) notes: Notes,
    /// The view of each entry whose type tensors can hold.
    pub(super) views: BTreeMap<String, View>,
    pub(super) arrays: Vec<Array>,
}

impl Contents {
    pub(super) fn of(pickle: &Pickle, root: Id) -> Result<Self> {
        let mut walk = Walk {
            pickle,
            contents: Self::default(),
            path: String::new(),
            listed_bytes: 0,
            array_places: BTreeMap::new(),
            first_names: BTreeMap::new(),
        };
        walk.visit(root, 0)?;
        Ok(walk.contents)
    }
}

struct Walk<'a> {
    pickle: &'a Pickle,
    contents: Contents,
    /// The keys that lead to the current object, each followed by a dot.
    path: String,
    listed_bytes: usize,
    /// The position in [`Contents::arrays`] for each storage's key, size and element type.
    array_places: BTreeMap<(&'a str, usize, &'static str), usize>,
    /// The first name that was found for each view and shape.
    first_names: BTreeMap<(View, Vec<usize>), String>,
}

impl Walk<'_> {
    fn name(&self) -> String {
        self.path.strip_suffix('.').unwrap_or_default().to_owned()
    }

    fn count(&mut self, bytes: usize) -> Result<()> {
        self.listed_bytes += bytes;
        let fits = self.listed_bytes <= MAX_LISTING;
        ensure!(
            fits,
            Format,
            "the names and values in its pickle come to over the limit of 100 MB"
        );
        Ok(())
    }

    /// Counts an object that is `depth` others deep.
    fn enter(&mut self, depth: usize) -> Result<()> {
        ensure!(
            depth <= MAX_DEPTH,
            Format,
            "its pickle nests deeper than the limit of {MAX_DEPTH}"
        );
        self.count(OBJECT_BYTES + self.path.len())
    }

    fn visit(&mut self, id: Id, depth: usize) -> Result<()> {
        self.enter(depth)?;
        let pickle = self.pickle;
        match &pickle.objects()[id] {
            Object::Sequence(items) => {
                let mut items = items.iter().enumerate();
                items.try_for_each(|(place, &item)| self.visit_item(&place, item, depth))
            }
            Object::Dict(items) => self.visit_pairs(items, depth),
            Object::Call(call) => self.visit_call(call, depth),
            other => plain_text(other).map_or(Ok(()), |text| {
                self.count(text.len())?;
                self.contents.notes.insert(self.name(), text);
                Ok(())
            }),
        }
    }

    fn visit_item(&mut self, key: &dyn std::fmt::Display, value: Id, depth: usize) -> Result<()> {
        let parent = self.path.len();
        _ = write!(self.path, "{key}.");
        self.visit(value, depth + 1)?;
        self.path.truncate(parent);
        Ok(())
    }

    /// Visits a dict's values. A key that is no text or number, such as a tuple, goes by its position.
    fn visit_pairs(&mut self, items: &[Id], depth: usize) -> Result<()> {
        for (place, &[key, value]) in items.as_chunks().0.iter().enumerate() {
            let key = plain_text(&self.pickle.objects()[key]).unwrap_or_else(|| place.to_string());
            self.visit_item(&key, value, depth)?;
        }
        Ok(())
    }

    fn visit_call(&mut self, call: &Call, depth: usize) -> Result<()> {
        let pickle = self.pickle;
        let Global::Dict = pickle.global(call.callee)? else {
            let advice = "load it in PyTorch, and save it again";
            ensure!(
                !call.has_state,
                Format,
                "`{}` is in a form that isn't read; {advice}",
                self.name()
            );
            return self.visit_result(call.callee, call.arguments, depth);
        };
        // Python 2 gave an `OrderedDict` a list of pairs as its argument.
        if let Some(&pairs) = pickle.sequence(call.arguments)?.first() {
            for &pair in pickle.sequence(pairs)? {
                self.visit_pairs(&pickle.leading::<2>(pair)?, depth)?;
            }
        }
        self.visit_pairs(&call.items, depth)
    }

    /// Visits what `callee` would return.
    fn visit_result(&mut self, callee: Id, arguments: Id, depth: usize) -> Result<()> {
        self.enter(depth)?;
        let pickle = self.pickle;
        match pickle.global(callee)? {
            Global::Tensor { names_element } => self.add_tensor(arguments, names_element),
            Global::Wrapper | Global::Size => {
                self.visit(pickle.leading::<1>(arguments)?[0], depth + 1)
            }
            Global::WithAttributes => {
                let [function, _class, arguments] = pickle.leading(arguments)?;
                self.visit_result(function, arguments, depth + 1)
            }
            Global::Sparse => self.add_entry(Vec::new(), Err("PyTorch's sparse".into()), None),
            Global::Meta => {
                let shape = self.sizes(pickle.leading::<2>(arguments)?[1])?;
                self.add_entry(shape, Err("PyTorch's meta".into()), None)
            }
            Global::Dict | Global::Element(_) | Global::Ignored => Ok(()),
        }
    }

    fn sizes(&mut self, id: Id) -> Result<Vec<usize>> {
        let sizes = self.pickle.sequence(id)?;
        ensure!(
            sizes.len() <= MAX_AXES,
            Format,
            "a tensor has more axes than the limit of {MAX_AXES}"
        );
        self.count(size_of_val(sizes))?;
        sizes.iter().map(|&size| self.pickle.size(size)).collect()
    }

    fn add_tensor(&mut self, arguments: Id, names_element: bool) -> Result<()> {
        let pickle = self.pickle;
        let [storage, offset, shape, strides] = pickle.leading(arguments)?;
        let (storage, shape) = (pickle.storage(storage)?, self.sizes(shape)?);
        let element = match names_element {
            true => pickle.element(pickle.leading::<7>(arguments)?[6])?,
            false => storage.element,
        };
        let Some(dtype) = element.dtype else {
            return self.add_entry(shape, Err(format!("PyTorch's {}", element.name)), None);
        };
        let arrays = &mut self.contents.arrays;
        let Storage { key, bytes, .. } = storage;
        let array = *self.array_places.entry((key, bytes, element.name)).or_insert_with(|| {
            arrays.push(Array { key: key.to_owned(), dtype, bytes, unread_views: 0 });
            arrays.len() - 1
        });
        arrays[array].unread_views += 1;
        let flags = pickle.sequence(arguments)?.get(6 + usize::from(names_element));
        let view = View {
            array,
            offset: pickle.size(offset)?,
            strides: self.sizes(strides)?,
            is_negated: self.has_flag(flags, "neg")?,
            is_conjugated: self.has_flag(flags, "conj")?,
        };
        let (name, len) = (self.name(), bytes / dtype.size());
        let fits = shape.len() == view.strides.len() && end(&shape, &view) <= len;
        ensure!(
            fits,
            Format,
            "`{name}` reaches past the {len} elements of its storage; copy it again"
        );
        self.add_entry(shape, Ok(dtype), Some(view))
    }

    /// Whether a tensor's dict of flags, if it has one, sets this flag.
    fn has_flag(&self, flags: Option<&Id>, name: &str) -> Result<bool> {
        let objects = self.pickle.objects();
        let Some(&flags) = flags else { return Ok(false) };
        match &objects[flags] {
            // There are two flags, `neg` and `conj`.
            Object::Dict(items) if items.len() <= 4 => Ok(items.chunks(2).any(|pair| {
                self.pickle.text(pair[0]).is_ok_and(|key| key == name)
                    && matches!(objects[pair[1]], Object::Bool(true))
            })),
            Object::Ignored => Ok(false),
            _ => Err(damaged("a tensor has unknown flags")),
        }
    }

    fn add_entry(
        &mut self,
        shape: Vec<usize>,
        dtype: Result<DType, String>,
        view: Option<View>,
    ) -> Result<()> {
        let name = self.name();
        let is_new = !self.contents.entries.contains_key(&name);
        ensure!(is_new, Format, "two tensors have the path `{name}`");
        self.count(size_of::<Entry>() + size_of::<View>())?;
        let mut entry = Entry::new(&name, shape, dtype);
        if let Some(view) = view {
            let first = self.first_names.entry((view.clone(), entry.shape.clone()));
            entry.first_name.clone_from(first.or_insert_with(|| name.clone()));
            self.count(entry.first_name.len())?;
            self.contents.views.insert(name.clone(), view);
        }
        self.contents.entries.insert(name, entry);
        Ok(())
    }
}

/// Returns the position in its storage after a view's last element, saturating on overflow.
fn end(shape: &[usize], view: &View) -> usize {
    if byte_count(shape, 1) == 0 {
        return 0;
    }
    let reaches =
        shape.iter().zip(&view.strides).map(|(size, stride)| stride.saturating_mul(size - 1));
    reaches.fold(view.offset, usize::saturating_add).saturating_add(1)
}

/// Writes a number, a bool or a text in the form that Rust parses.
fn plain_text(object: &Object) -> Option<String> {
    match object {
        Object::Bool(value) => Some(value.to_string()),
        Object::Int(value) => Some(value.to_string()),
        Object::Float(value) => Some(format!("{value:?}")),
        Object::Text(text) => Some(text.clone()),
        _ => None,
    }
}
