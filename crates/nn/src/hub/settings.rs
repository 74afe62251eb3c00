//! The environment variables that Hugging Face's clients share.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

use overdub_core::{Error, ErrorKind, Result};

/// A variable's value, unless it is unset or empty.
fn text(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

pub(super) fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// A variable's value as a path, with a leading `~` expanded.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub(super) fn cache_folder() -> Result<PathBuf> {
    path("HF_HUB_CACHE")
        .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(home()?.join("hub")))
        .ok_or_else(|| {
            Error::new(ErrorKind::Io, "there is no home folder for the cache; set HF_HOME")
        })
}

/// The variable that forbids the network, if one does.
pub(super) fn offline_switch() -> Option<&'static str> {
    let mut names = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter();
    names.find(|name| text(name).is_some()).filter(|name| is_on(name))
}

pub(super) fn endpoint() -> String {
    text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned())
}

pub(super) fn token() -> Result<Option<String>> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
    let token = match (text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")), file) {
        (Some(token), _) => token,
        (None, None) => return Ok(None),
        (None, Some(file)) => match fs::read_to_string(&file) {
            Ok(token) => token,
            // An unreadable token is ignored: in a shared cache, other users can't read the owner's
            // token.
            Err(error) if error.kind() != io::ErrorKind::InvalidData => return Ok(None),
            Err(error) => return Err(Error::from(error).in_file(file)),
        },
    };
    let token = token.replace(['\r', '\n', '\u{feff}'], "").trim().to_owned();
    Ok(Some(token).filter(|token| !token.is_empty()))
}

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// A variable's value as seconds. Zero means the default, as it does in Python.
pub(super) fn timeout(name: &str) -> Result<Duration> {
    /// A day is as good as for ever, and can be added to a clock without overflow.
    const MAX_SECONDS: f64 = 86_400.0;
    let Some(value) = text(name) else { return Ok(DEFAULT_TIMEOUT) };
    match value.trim().parse::<f64>() {
        Ok(0.0) => Ok(DEFAULT_TIMEOUT),
        Ok(seconds) if seconds > 0.0 => Ok(Duration::from_secs_f64(seconds.min(MAX_SECONDS))),
        _ => Err(Error::new(
            ErrorKind::Invalid,
            format!("{name} is `{value}`, which isn't a number of seconds"),
        )),
    }
}
