//! Where what has been measured about this machine is kept.

use std::env;
use std::path::PathBuf;

/// `OVERDUB_CACHE_DIR`, or else `overdub` in the user's cache folder. It may not exist yet.
pub fn cache_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let users = || match env::consts::OS {
        "windows" => variable("LOCALAPPDATA"),
        "macos" => Some(variable("HOME")?.join("Library/Caches")),
        _ => variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache"))),
    };
    variable("OVERDUB_CACHE_DIR").or_else(|| Some(users()?.join("overdub")))
}
