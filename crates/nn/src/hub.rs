//! Pretrained weights by name, from huggingface.co or from a local folder.
//!
//! ```no_run
//! use overdub::checkpoint::Reader;
//!
//! let weights = Reader::open(overdub::hub::file("timm/resnet18.a1_in1k", "model.safetensors")?)?;
//! assert_eq!(weights.shape("fc.weight"), Some(&[1000, 512][..]));
//! # Ok::<(), overdub::Error>(())
//! ```
//!
//! Files go to the cache that Hugging Face's own clients use, so each is downloaded once for all of
//! them. One that is there is used without asking whether a newer exists. Servers are trusted as the
//! system trusts them.
//!
//! | Variable | Effect |
//! |---|---|
//! | `HF_HUB_CACHE` | The cache's folder. The default is `hub` in `HF_HOME`. |
//! | `HF_HOME` | The default is `huggingface` in `XDG_CACHE_HOME`, or else in `~/.cache`. |
//! | `HF_HUB_OFFLINE` | If it is 1, only the cache is used. |
//! | `HF_ENDPOINT` | A mirror's address. |
//! | `HF_TOKEN` | An access token. The default is the file `token` in `HF_HOME`. |
//! | `HF_HUB_DISABLE_PROGRESS_BARS` | If it is 1, a terminal shows no progress. |
//! | `HTTPS_PROXY`, `NO_PROXY`, `SSL_CERT_FILE` | As usual. |

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use indicatif::{ProgressBar, ProgressStyle};
use overdub_core::{Error, ErrorKind, Result, ensure};
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

/// The path of one file of a model, which is downloaded if need be.
///
/// `model` is a folder if there is one of that name. Otherwise it is `OWNER/NAME`, with `@REVISION`
/// after it for a branch, tag or commit other than `main`.
pub fn file(model: impl AsRef<Path>, name: &str) -> Result<PathBuf> {
    let model = model.as_ref();
    let find = || {
        if model.is_dir() {
            ensure!(model.join(name).is_file(), Io, "the folder has no file `{name}`");
            return Ok(model.join(name));
        }
        let text = model.to_string_lossy();
        let (repository, revision) = text.split_once('@').unwrap_or((&text, "main"));
        let is_name =
            repository.split('/').count() <= 2 && is_plain(repository) && is_plain(revision);
        ensure!(
            is_name,
            Invalid,
            "it is neither a folder nor a model's name, such as timm/resnet18.a1_in1k"
        );
        ensure!(is_plain(name), Invalid, "`{name}` isn't the name of a model's file");
        let folder = cache()?.join(format!("models--{}", repository.replace('/', "--")));
        let request = Request { repository, revision, name, folder };
        request.cached().map_or_else(|| request.download(), Ok)
    };
    find().map_err(|error| error.in_file(model))
}

/// Whether it is safe in an address, and stays inside a folder that it is joined to.
fn is_plain(path: &str) -> bool {
    let is_part = |part: &str| {
        part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && !part.trim_matches('.').is_empty()
    };
    path.split('/').all(is_part)
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    setting(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn folder_setting(name: &str) -> Option<PathBuf> {
    let folder = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    folder
        .strip_prefix("~")
        .ok()
        .and_then(|rest| Some(env::home_dir()?.join(rest)))
        .or(Some(folder))
}

fn home() -> Option<PathBuf> {
    let caches =
        || folder_setting("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    folder_setting("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

fn cache() -> Result<PathBuf> {
    let folder = folder_setting("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));
    folder.ok_or_else(|| failure("there is no home folder for the cache; set HF_HOME"))
}

fn failure(message: impl Display) -> Error {
    Error::new(ErrorKind::Io, message)
}

/// In `folder`, `refs/REVISION` holds a commit's name, and `snapshots/COMMIT` holds its files.
struct Request<'a> {
    repository: &'a str,
    revision: &'a str,
    name: &'a str,
    folder: PathBuf,
}

impl Request<'_> {
    fn reference(&self) -> PathBuf {
        self.folder.join("refs").join(self.revision)
    }

    /// The commit that the revision stood for at the last download, so that a model's files all match.
    fn known_commit(&self) -> String {
        let known = fs::read_to_string(self.reference()).ok().map(|text| text.trim().to_owned());
        known.filter(|commit| is_plain(commit)).unwrap_or_else(|| self.revision.to_owned())
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(self.name)
    }

    fn cached(&self) -> Option<PathBuf> {
        Some(self.snapshot(&self.known_commit())).filter(|path| path.is_file())
    }

    fn download(&self) -> Result<PathBuf> {
        let name = self.name;
        ensure!(
            !is_on("HF_HUB_OFFLINE"),
            Io,
            "`{name}` isn't in the cache, and HF_HUB_OFFLINE is set"
        );
        // The commit is named by the first answer to a HEAD, which for a large file is a redirection.
        let first = self.ask(&self.known_commit(), false)?;
        let commit = first.headers().get("x-repo-commit").and_then(|commit| commit.to_str().ok());
        let commit = commit
            .filter(|commit| is_plain(commit))
            .map_or_else(|| self.known_commit(), str::to_owned);
        let body = self.ask(&commit, true)?.into_body();

        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}  {eta} left");
        let bar = match body.content_length().filter(|_| !is_on("HF_HUB_DISABLE_PROGRESS_BARS")) {
            Some(len) => ProgressBar::new(len)
                .with_style(style.map_err(failure)?)
                .with_message(name.to_owned()),
            None => ProgressBar::hidden(),
        };
        let (target, saved) = (self.snapshot(&commit), |error| {
            failure(format!("`{name}` wasn't saved ({error}); try again"))
        });
        store(&target, bar.wrap_read(body.into_reader())).map_err(saved)?;
        if commit != self.revision {
            store(&self.reference(), commit.as_bytes()).map_err(saved)?;
        }
        Ok(target)
    }

    fn ask(&self, revision: &str, wants_body: bool) -> Result<Response<Body>> {
        let (Self { repository, name, .. }, patience) = (self, Some(Duration::from_secs(300)));
        let endpoint =
            setting("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .max_redirects(if wants_body { 10 } else { 0 })
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_recv_response(patience);
        let address = format!(
            "{}/{repository}/resolve/{}/{name}",
            endpoint.trim_end_matches('/'),
            revision.replace('/', "%2F")
        );
        let agent = Agent::from(config.build());
        let mut request = if wants_body { agent.get(address) } else { agent.head(address) };
        if let Some(token) =
            setting("HF_TOKEN").or_else(|| fs::read_to_string(home()?.join("token")).ok())
        {
            request = request.header("Authorization", format!("Bearer {}", token.trim()));
        }
        request.call().map_err(|error| match error {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => failure(format!(
                "{endpoint} has no `{name}` for it (status {status}); check the name, or set HF_TOKEN if the model is private"
            )),
            error => failure(format!("`{name}` couldn't be fetched from {endpoint} ({error}); check the connection, or give a folder")),
        })
    }
}

fn store(path: &Path, contents: impl io::Read) -> Result<()> {
    Ok(overdub_files::write_to_cache(path, contents)?)
}
