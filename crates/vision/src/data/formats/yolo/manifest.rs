//! Ultralytics' `data.yaml`, which declares the classes' names and where each split's photos are.

use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};

use overdub_core::Result;
use overdub_toolkit::splits::Part;
use serde_json::Value;

use super::names::Names;
use crate::data::SPLIT_NAMES;
use crate::data::files::{File, Inventory, paths};
use crate::data::formats::recognise::text_of;
use crate::data::syntax::{json, text, yaml};
use crate::data::{Layout, OpenOptions};
use crate::malformed;

pub(in crate::data) struct Manifest {
    pub(in crate::data) file: File,
    pub(in crate::data) names: Names,
    pub(super) has_key_points: bool,
    /// Its `path`, which the entries are relative to.
    base: String,
    /// Each split's folders, lists and photos, as they are written.
    entries: Vec<(Part, String)>,
}

/// What one of a split's entries leads to.
pub(in crate::data) enum Place {
    Folder(PathBuf),
    /// Names of photos, and the file that has them.
    Names(File, Vec<String>),
}

impl Manifest {
    pub(in crate::data::formats) fn may_be(file: &Path) -> bool {
        ["yaml", "yml"].contains(&&*paths::extension(file))
    }

    /// Reads the manifests that the user named, or else all that there are. Other YAML files are
    /// ignored as settings.
    pub(in crate::data) fn all_in(
        inventory: &Inventory,
        options: &OpenOptions,
    ) -> Result<Vec<Self>> {
        let has_chosen = inventory.chosen.iter().any(|file| Self::may_be(file));
        let files = if has_chosen { &inventory.chosen } else { &inventory.documents };
        // For each folder, the position of its first manifest that has splits.
        let (mut manifests, mut declaring) = (Vec::<Self>::new(), HashMap::new());
        for file in files.iter().filter(|file| Self::may_be(file)) {
            let manifest = match Self::read(file, inventory, options) {
                Err(_) if options.layout.is_some_and(|layout| layout != Layout::Yolo) => None,
                read => read.map_err(|cause| malformed(cause).in_file(file))?,
            };
            let Some(manifest) = manifest else { continue };
            if manifest.has_splits() {
                let first = *declaring.entry(file.parent()).or_insert(manifests.len());
                if let Some(rival) = manifests
                    .get(first)
                    .filter(|first| first.targets(inventory) != manifest.targets(inventory))
                {
                    let advice = "give one of them in place of the folder";
                    let message = format!(
                        "it declares other splits than {} does; {advice}",
                        rival.file.display()
                    );
                    return Err(malformed(message).in_file(file));
                }
            }
            manifests.push(manifest);
        }
        Ok(manifests)
    }

    fn read(
        file: &File,
        inventory: &Inventory,
        options: &OpenOptions,
    ) -> Result<Option<Self>, String> {
        let text = text_of(file, inventory, options)?;
        let tree =
            yaml::parse(&text.content).map_err(|cause| text.problem.clone().unwrap_or(cause))?;
        let fields = HashMap::<_, _>::from_iter(
            tree.as_object().into_iter().flatten().map(|(key, value)| (key.to_lowercase(), value)),
        );
        let field = |key: &str| {
            fields.get(key).copied().filter(|value| *value != "null").unwrap_or(&Value::Null)
        };
        let is_path = |value: &Value| {
            value.as_str().is_some_and(|path| {
                path.contains(['/', '\\', '.']) || SPLIT_NAMES.exact(path).is_some()
            })
        };
        let has_paths = is_path(json::items(field("train")).first().unwrap_or(field("train")));
        let is_meant = inventory.chosen.contains(file) || paths::name(file).starts_with("data");
        if tree.is_null() && is_meant {
            return Err("it is empty".into());
        }
        if field("names").is_null()
            && !(has_paths
                && (is_meant
                    || !field("nc").is_null()
                    || ["val", "test"].into_iter().any(|key| is_path(field(key)))))
        {
            return Ok(None);
        }
        text.checked()?;
        let mut entries = Vec::new();
        for key in ["train", "training", "val", "valid", "validation", "test", "testing"] {
            let value = field(key);
            for entry in json::one_or_many(value).iter().filter(|entry| !entry.is_null()) {
                let path = entry
                    .as_str()
                    .ok_or_else(|| format!("`{key}` must be a path or a list of paths"))?;
                entries.extend(
                    SPLIT_NAMES
                        .exact(key)
                        .filter(|_| !path.trim().is_empty())
                        .map(|part| (part, path.trim().replace('\\', "/"))),
                );
            }
        }
        let base = json::text(field("path")).unwrap_or_default().replace('\\', "/");
        let (names, has_key_points) =
            (names(field("names"), field("nc"))?, !field("kpt_shape").is_null());
        Ok(Some(Self { file: file.clone(), names, has_key_points, base, entries }))
    }

    pub(in crate::data) fn has_splits(&self) -> bool {
        !self.entries.is_empty()
    }

    /// Each of the splits' entries, with what it leads to, if anything.
    pub(in crate::data) fn places(
        &self,
        inventory: &Inventory,
        options: &OpenOptions,
    ) -> Result<Vec<(Part, String, Option<Place>)>> {
        let place = |(part, entry): &(Part, String)| {
            let place = match self.locate(entry, inventory) {
                _ if paths::is_photo_name(entry) => {
                    Place::Names(self.file.clone(), vec![entry.clone()])
                }
                None => return Ok((*part, entry.clone(), None)),
                Some(folder) if paths::extension(&folder) != "txt" => Place::Folder(folder),
                Some(list) => {
                    let text = text_of(&list, inventory, options).and_then(|text| text.checked());
                    let text = text.map_err(|cause| malformed(cause).in_file(&list))?;
                    Place::Names(
                        list.into(),
                        text::lines(&text).map(|(_, line)| line.to_owned()).collect(),
                    )
                }
            };
            Ok((*part, entry.clone(), Some(place)))
        };
        self.entries.iter().map(place).collect()
    }

    /// The folders of its photos and their labels that lie outside the data's root.
    pub(in crate::data) fn folders_outside(
        &self,
        inventory: &Inventory,
        options: &OpenOptions,
    ) -> Result<BTreeSet<PathBuf>> {
        let mut folders = BTreeSet::new();
        for place in self.places(inventory, options)?.into_iter().filter_map(|(.., place)| place) {
            match place {
                Place::Folder(folder) => _ = folders.insert(folder),
                Place::Names(list, names) => {
                    let finder = inventory.finder(&list);
                    let photos =
                        names.iter().filter_map(|name| Some(finder.find(name).ok()?.photo));
                    folders.extend(photos.filter_map(|photo| Some(photo.parent()?.to_owned())));
                }
            }
        }
        let labels = Vec::from_iter(folders.iter().filter_map(|folder| labels_for(folder)));
        folders.extend(labels);
        folders.retain(|folder| !inventory.holds(folder) && folder.is_dir());
        Ok(folders.iter().filter_map(|folder| folder.canonicalize().ok()).collect())
    }

    /// The keys of where its entries lead, which are the same for a copy with another machine's paths.
    fn targets(&self, inventory: &Inventory) -> BTreeSet<(Part, Option<String>)> {
        let target = |(part, entry): &(Part, String)| {
            (*part, self.locate(entry, inventory).map(|path| paths::key(&path)))
        };
        self.entries.iter().map(target).collect()
    }

    /// Finds what an entry refers to. It is relative to `path`, and is tried again without a
    /// leading `../`, as Roboflow needs. `path` is often on another machine, so ever shorter
    /// suffixes of the whole are also tried beside this file. What is inside a folder that the user
    /// gave is preferred.
    fn locate(&self, entry: &str, inventory: &Inventory) -> Option<PathBuf> {
        let home = self.file.parent()?;
        let bases = [home.join(&self.base), PathBuf::from(&self.base)];
        let bases = &bases[..1 + usize::from(!self.base.is_empty())];
        let mut paths = Vec::from_iter(bases.iter().flat_map(|base| {
            [Some(entry), entry.strip_prefix("../")]
                .into_iter()
                .flatten()
                .map(|entry| base.join(entry))
        }));
        let whole = Path::new(&self.base).join(entry).to_string_lossy().into_owned();
        let whole = paths::components(&whole);
        // The last part alone, such as `images`, might be another split's folder.
        let shortest = whole.len().min(
            if whole.last().is_some_and(|last| SPLIT_NAMES.mentioned_in(last).is_some()) {
                1
            } else {
                paths::components(entry).len().min(2)
            },
        );
        paths.extend((0..=whole.len() - shortest).map(|start| home.join(whole[start..].join("/"))));
        let inside = paths
            .iter()
            .find_map(|path| inventory.actual_path(path).map(|actual_path| (path, actual_path)));
        // A manifest that is named for part of its data adds no other part.
        let may_leave = inventory.holds(&self.file)
            && !inventory.root.is_file()
            && (inside.is_none() || inventory.chosen.contains(&self.file));
        let mut earlier =
            paths.iter().take_while(|path| inside.as_ref().is_none_or(|(found, _)| found != path));
        let outside = earlier.find(|path| may_leave && !inventory.holds(path) && path.exists());
        outside
            .and_then(|path| path.canonicalize().ok())
            .or(inside.map(|(_, actual_path)| actual_path))
    }
}

/// The last `images` of a path becomes `labels`.
fn labels_for(folder: &Path) -> Option<PathBuf> {
    let mut components = Vec::from_iter(folder.components());
    *components.iter_mut().rfind(|component| component.as_os_str() == "images")? =
        Component::Normal("labels".as_ref());
    Some(components.into_iter().collect())
}

/// `names` is a list, or a map from numbers. `nc` is their count.
fn names(names: &Value, count: &Value) -> Result<Names, String> {
    let named = |(number, name): (Option<usize>, &Value)| number.zip(json::text(name));
    let names: Option<Names> = match names {
        Value::Null => return Ok(Names::new()),
        Value::Array(list) => (0..).map(Some).zip(list).map(named).collect(),
        Value::Object(map) => {
            map.iter().map(|(number, name)| named((number.parse().ok(), name))).collect()
        }
        _ => None,
    };
    let names =
        names.ok_or("its `names` must be a list of names, or a map from numbers to names")?;
    match json::as_number(count) {
        Ok(count) if count as usize != names.len() => {
            Err(format!("its `nc` is {count}, but it has {} `names`; make them agree", names.len()))
        }
        _ => Ok(names),
    }
}
