//! Finding a backbone by its name or its folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use overdub_core::{Error, ErrorKind, Result, ensure};
use overdub_nn::checkpoint::Reader;
use overdub_nn::hub;
use serde::Deserialize;

use super::{Architecture, Backbone};

/// Each architecture with its short name, timm's name for it, and the tag of its default weights.
const KNOWN: [(Architecture, &str, &str, &str); 5] = [
    (Architecture::Resnet18, "resnet18", "resnet18", "a1_in1k"),
    (Architecture::Resnet34, "resnet34", "resnet34", "a1_in1k"),
    (Architecture::Resnet50, "resnet50", "resnet50", "a1_in1k"),
    (Architecture::Mobilenetv3Large, "mobilenetv3", "mobilenetv3_large_100", "ra_in1k"),
    (Architecture::Mobilenetv3Small, "mobilenetv3-small", "mobilenetv3_small_100", "lamb_in1k"),
];

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
/// How soon a request to stop is noticed during a download.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A model in timm's format, on the hub or in a folder.
#[derive(Debug)]
pub struct Pretrained {
    name: PathBuf,

    stop: Arc<AtomicBool>,
}

/// The fields that we read from timm's `config.json`.
#[derive(Deserialize)]
struct Config {
    architecture: String,
    pretrained_cfg: Option<Colours>,
}

#[derive(Deserialize)]
struct Colours {
    mean: [f32; 3],
    std: [f32; 3],
}

impl Pretrained {
    /// Takes a short name such as `resnet18`, a name on the hub, or a folder. The default is ResNet-18.
    /// Once `stop` is set, a download is no longer waited for.
    pub fn new(name: Option<&Path>, stop: &Arc<AtomicBool>) -> Self {
        let name = name.unwrap_or(Path::new(KNOWN[0].1));
        let known = KNOWN.iter().find(|(_, short, full, _)| {
            !name.is_dir() && [short, full].iter().any(|known| name == Path::new(known))
        });
        let name =
            known.map_or(name.to_owned(), |(_, _, full, tag)| format!("timm/{full}.{tag}").into());
        Self { name, stop: Arc::clone(stop) }
    }

    /// The files that the backbone is read from, if it is a local folder.
    pub fn local_files(&self) -> Vec<PathBuf> {
        let find = |name| self.name.is_dir().then(|| hub::file(&self.name, name).ok())?;
        let mut files = Vec::from_iter([CONFIG, WEIGHTS].into_iter().filter_map(find));
        if let Some(reader) = find(WEIGHTS).and_then(|weights| Reader::open(weights).ok()) {
            files.extend(reader.files().into_iter().map(Path::to_owned));
        }
        files
    }

    /// Which architecture this is. Nothing is downloaded if the name alone says so.
    pub fn architecture(&self) -> Result<Architecture> {
        let name = self
            .name
            .to_str()
            .filter(|_| !self.name.is_dir())
            .and_then(|name| name.strip_prefix("timm/"));
        match name.and_then(|name| name.split(['.', '@']).next()) {
            Some(name) => self.architecture_named(name),
            None => self.architecture_named(&self.config()?.architecture),
        }
    }

    /// Reads the backbone, and downloads it first if need be.
    pub fn load(&self) -> Result<Backbone> {
        self.architecture()?;
        let Config { architecture, pretrained_cfg } = self.config()?;
        let backbone = self
            .architecture_named(&architecture)?
            .backbone(Some(Reader::open(self.file(WEIGHTS)?)?))?;
        match pretrained_cfg {
            Some(Colours { mean, std }) => backbone.with_colour_statistics(mean, std),
            None => Ok(backbone),
        }
    }

    fn architecture_named(&self, name: &str) -> Result<Architecture> {
        let found = KNOWN.iter().find(|(_, _, full, _)| *full == name);
        found
            .map(|(architecture, ..)| *architecture)
            .ok_or_else(|| self.unsupported(format_args!("it is a {name}")))
    }

    fn unsupported(&self, cause: impl std::fmt::Display) -> Error {
        let names = KNOWN.map(|(_, name, ..)| name).join(", ");
        malformed(format!("{cause}; a backbone must be one of timm's {names}")).in_file(&self.name)
    }

    fn config(&self) -> Result<Config> {
        let path = self.file(CONFIG)?;
        let text =
            std::fs::read_to_string(&path).map_err(|error| Error::from(error).in_file(&path))?;
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
            self.unsupported(format_args!("its config.json isn't timm's ({error})"))
        })
    }

    fn file(&self, name: &'static str) -> Result<PathBuf> {
        if self.name.is_file() {
            let advice =
                format!("give a folder that holds it as {WEIGHTS}, beside timm's {CONFIG}");
            return Err(
                malformed(format!("a backbone isn't one file; {advice}")).in_file(&self.name)
            );
        }
        self.fetch(name).map_err(|error| match error.kind() {
            ErrorKind::Io => Error::new(ErrorKind::Io, format!(
                "{error}. Without a download, give --backbone a folder with its {CONFIG} and {WEIGHTS}, or use --from-scratch"
            )),
            _ => error,
        })
    }

    /// Downloads a file. A read from the network can't be interrupted, so it runs on a separate
    /// thread, which is abandoned if the user asks to stop.
    fn fetch(&self, name: &'static str) -> Result<PathBuf> {
        let (model, (sender, receiver)) = (self.name.clone(), mpsc::channel());
        thread::Builder::new().spawn(move || sender.send(hub::file(model, name)))?;
        loop {
            match receiver.recv_timeout(POLL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => {
                    let goes_on = !self.stop.load(Ordering::Relaxed);
                    ensure!(goes_on, Interrupted, "training was stopped during a download");
                }
                answer => return answer.map_err(|error| Error::new(ErrorKind::Io, error))?,
            }
        }
    }
}

fn malformed(message: String) -> Error {
    Error::new(ErrorKind::Format, message)
}
