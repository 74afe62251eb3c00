//! Telling the folders that are splits from those that are classes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use overdub_toolkit::splits::Part;

use super::SPLIT_NAMES;
use super::files::{File, paths};

/// The folders that hold one split each.
#[derive(Clone, Default)]
pub(super) struct SplitFolders {
    parts: HashMap<PathBuf, Part>,
    /// The ones that may be classes instead, such as `toy train` beside `blood test`.
    doubtful: BTreeSet<PathBuf>,
}

impl SplitFolders {
    /// A folder is a split if it is named just as one, or if its name and that of a folder beside it
    /// differ only in the split, as `seg_train` and `seg_test` do.
    pub(super) fn of(root: &Path, photos: &[File]) -> Self {
        let mut children = HashMap::<&Path, BTreeSet<&Path>>::new();
        for photo in photos.iter().filter(|photo| photo.starts_with(root)) {
            for folder in photo.ancestors().skip(1).take_while(|folder| *folder != root) {
                if !children.entry(folder.parent().unwrap_or(root)).or_default().insert(folder) {
                    break;
                }
            }
        }
        let inside = |folder: &Path| {
            BTreeSet::from_iter(
                children.get(folder).into_iter().flatten().map(|child| paths::name(child)),
            )
        };
        let (mut found, mut paired) = (Self::default(), HashSet::new());
        for siblings in children.values() {
            let named = siblings.iter().filter_map(|&folder| {
                Some((folder, SPLIT_NAMES.with_rest(&folder.file_name()?.to_string_lossy())?))
            });
            let named = Vec::from_iter(named);
            // The splits that go with each rest of a name, and with each name of a folder inside.
            let mut parts_by_rest = HashMap::<_, BTreeSet<Part>>::new();
            let mut parts_by_child = HashMap::<_, BTreeSet<Part>>::new();
            for (folder, (part, rest)) in &named {
                parts_by_rest.entry(rest).or_default().insert(*part);
                inside(folder)
                    .into_iter()
                    .for_each(|child| _ = parts_by_child.entry(child).or_default().insert(*part));
            }
            let has_counterpart =
                parts_by_rest.values().flatten().collect::<BTreeSet<_>>().len() > 1;
            for (folder, (part, rest)) in &named {
                let children = inside(folder);
                let is_sure = parts_by_rest[rest].len() > 1
                    || children.iter().any(|child| parts_by_child[child].len() > 1)
                    || rest.is_empty()
                        && (children.len() > usize::from(*part == Part::Train)
                            || named.len() == siblings.len() && !has_counterpart);
                // A lone `train` is a vehicle, as beside `bus` and `car`.
                if is_sure || has_counterpart || rest.is_empty() && *part != Part::Train {
                    found.parts.insert(folder.to_path_buf(), *part);
                    found.doubtful.extend((!is_sure).then(|| folder.to_path_buf()));
                }
                if parts_by_rest[rest].len() > 1
                    || is_sure && *part != Part::Train && !children.is_empty()
                {
                    paired.insert(*folder);
                }
            }
        }
        found.resolve_nesting(&paired);
        found
    }

    /// Decides between a split's folder and another inside it. `paired` are the folders that surely are
    /// splits wherever they lie, such as `train` beside `test`.
    fn resolve_nesting(&mut self, paired: &HashSet<&Path>) {
        // A folder such as `training_data` only wraps the splits in it.
        for wrapper in paired.iter().flat_map(|folder| folder.ancestors().skip(1)) {
            if !paired.contains(wrapper) {
                self.parts.remove(wrapper);
            }
        }
        // Any other inner folder is a class, unless taking it for one would have it trained on.
        let all = self.parts.clone();
        self.parts.retain(|folder, part| {
            let mut outer = folder.ancestors().skip(1).filter_map(|outer| all.get(outer));
            outer.all(|outer| outer < part && paired.contains(&**folder))
        });
        self.doubtful.retain(|folder| self.parts.contains_key(folder));
    }

    /// Returns a copy without the doubtful folders that `is_class` accepts.
    pub(super) fn without(&self, is_class: impl Fn(&Path) -> bool) -> Self {
        let (mut kept, classes) =
            (self.clone(), self.doubtful.iter().filter(|folder| is_class(folder)));
        classes.for_each(|folder| _ = kept.parts.remove(folder));
        kept
    }

    pub(super) fn doubtful(&self) -> impl Iterator<Item = &Path> {
        self.doubtful.iter().map(PathBuf::as_path)
    }

    pub(super) fn contains(&self, folder: &Path) -> bool {
        self.parts.contains_key(folder)
    }

    pub(super) fn has_training(&self) -> bool {
        self.parts.values().any(|&part| part == Part::Train)
    }

    /// The split of the innermost folder around a file that has one.
    pub(super) fn part_of(&self, file: &Path) -> Option<Part> {
        file.ancestors()
            .filter(|_| !self.parts.is_empty())
            .find_map(|folder| self.parts.get(folder))
            .copied()
    }
}
