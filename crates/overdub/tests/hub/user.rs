//! A user with a cache and environment variables, who fetches files of the model `me/net`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::{env, fs};

use overdub::prelude::*;
use overdub::{checkpoint, hub};
use tempfile::TempDir;

use crate::{COMMIT, Server};

const MODEL_VARIABLE: &str = "OVERDUB_TEST_MODEL";
const FILE_VARIABLE: &str = "OVERDUB_TEST_FILE";

#[derive(Clone)]
pub(crate) struct User {
    home: Rc<TempDir>,
    variables: BTreeMap<&'static str, String>,
}

impl User {
    pub(crate) fn of(server: &Server) -> Self {
        let home = Rc::new(tempfile::tempdir().unwrap());
        Self { home, variables: BTreeMap::from([("HF_ENDPOINT", server.address())]) }
    }

    /// The same user and cache, with one more variable.
    pub(crate) fn with(&self, name: &'static str, value: impl Into<String>) -> Self {
        let mut user = self.clone();
        user.variables.insert(name, value.into());
        user
    }

    pub(crate) fn offline(&self) -> Self {
        self.with("HF_HUB_OFFLINE", "1")
    }

    /// The file's contents, or the error.
    pub(crate) fn fetch(&self, name: &str) -> String {
        self.fetch_from("me/net", name)
    }

    pub(crate) fn fetch_from(&self, model: &str, name: &str) -> String {
        output(self.start(model, name))
    }

    pub(crate) fn start(&self, model: &str, name: &str) -> Child {
        Command::new(env::current_exe().unwrap())
            .args(["--exact", "a_file_is_fetched_once_and_pins_its_model", "--nocapture"])
            .current_dir(self.home.path())
            .env_clear()
            .env("HF_HOME", self.home.path())
            .envs([(MODEL_VARIABLE, model), (FILE_VARIABLE, name)])
            .envs(&self.variables)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    /// A path in the model's part of the cache.
    pub(crate) fn path(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--me--net").join(path)
    }

    pub(crate) fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    pub(crate) fn write(&self, path: &str, contents: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), contents).unwrap();
    }

    /// The sorted names in one of the model's folders, which may be missing.
    pub(crate) fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten().map(Result::unwrap);
        let mut names =
            Vec::from_iter(entries.map(|entry| entry.file_name().into_string().unwrap()));
        names.sort();
        names
    }

    #[track_caller]
    pub(crate) fn assert_nothing_is_cached(&self) {
        for folder in ["refs", "blobs", "snapshots/main", &format!("snapshots/{COMMIT}")] {
            assert_eq!(self.list(folder), [""; 0], "in {folder}");
        }
    }
}

pub(crate) fn output(fetch: Child) -> String {
    String::from_utf8(fetch.wait_with_output().unwrap().stderr).unwrap()
}

/// In a process that [`User::start`] began, prints the file or the error, and returns true.
pub(crate) fn fetch_if_asked() -> bool {
    let (Ok(model), Ok(name)) = (env::var(MODEL_VARIABLE), env::var(FILE_VARIABLE)) else {
        return false;
    };
    let contents = hub::file(model, &name).and_then(|path| {
        if !name.ends_with(".safetensors") {
            return Ok(fs::read_to_string(path)?);
        }
        let layer = checkpoint::load(path, &overdub::nn::Linear::new(2, 1)?)?;
        let tensors = layer.tensors()?;
        Ok(format!(
            "{:?} {:?}",
            tensors["weight"].to_vec::<f32>()?,
            tensors["bias"].to_vec::<f32>()?
        ))
    });
    eprint!("{}", contents.unwrap_or_else(|error| error.to_string()));
    true
}
