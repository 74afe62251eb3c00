//! The folders that NVIDIA's libraries may be in, from the most deliberate choice to the least.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// When this variable is set, only its folders are searched for libraries. The driver is still
/// looked for in the loader's folders too.
pub(crate) const OVERRIDE: &str = "OVERDUB_CUDA_PATH";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum System {
    Linux,
    Windows,
}

impl System {
    pub(crate) const THIS: Self = if cfg!(windows) { Self::Windows } else { Self::Linux };

    /// Where libraries are within a toolkit or a conda environment.
    fn toolkit_folders(self) -> &'static [&'static str] {
        match self {
            Self::Linux => &["lib64", "lib"],
            Self::Windows => &["bin", "bin/x64", "bin/1*", "bin/1*/x64", "Library/bin"],
        }
    }

    /// Where packages are within a Python installation.
    fn site_folders(self) -> &'static [&'static str] {
        match self {
            Self::Linux => &["lib*/python3*/*-packages", "local/lib/python3*/*-packages"],
            Self::Windows => &["Lib/site-packages", "site-packages"],
        }
    }

    /// Where libraries are among those packages.
    fn wheel_folders(self) -> &'static [&'static str] {
        match self {
            Self::Linux => &["nvidia/*/lib"],
            Self::Windows => &["nvidia/*/bin", "nvidia/*/bin/x86_64", "torch/lib"],
        }
    }
}

/// The properties of the machine that the search depends on.
pub(crate) struct Machine<'a> {
    pub(crate) system: System,
    /// The root of the file system, which absolute paths on Linux start from.
    pub(crate) root: &'a Path,
    pub(crate) variable: &'a dyn Fn(&str) -> Option<OsString>,
}

/// Returns the folders that match any pattern in any of `roots`. A path component may have one `*`.
/// Its matches are listed with later names first, since those are usually newer versions.
fn within(roots: &[PathBuf], patterns: &[&str]) -> Vec<PathBuf> {
    let matching = |folder: PathBuf, part: &str| {
        let Some((start, end)) = part.split_once('*') else { return vec![folder.join(part)] };
        let names = fs::read_dir(&folder).into_iter().flatten().flatten();
        let mut names =
            Vec::from_iter(names.filter_map(|entry| entry.file_name().into_string().ok()));
        names.retain(|name| name.starts_with(start) && name.ends_with(end));
        names.sort_by(|a, b| (b.len(), b).cmp(&(a.len(), a)));
        names.iter().map(|name| folder.join(name)).collect()
    };
    let expand = |root: &PathBuf, pattern: &str| {
        pattern.split('/').fold(vec![root.clone()], |folders, part| {
            folders.into_iter().flat_map(|folder| matching(folder, part)).collect()
        })
    };
    roots
        .iter()
        .flat_map(|root| patterns.iter().flat_map(move |pattern| expand(root, pattern)))
        .collect()
}

/// Returns the folders that exist, without duplicates.
fn distinct(folders: Vec<PathBuf>) -> Vec<PathBuf> {
    let mut seen = std::collections::HashSet::new();
    let is_new = |folder: &PathBuf| {
        folder.is_dir() && folder.canonicalize().is_ok_and(|real| seen.insert(real))
    };
    folders.into_iter().filter(is_new).collect()
}

impl Machine<'_> {
    pub(crate) fn this() -> Machine<'static> {
        Machine { system: System::THIS, root: Path::new("/"), variable: &|name| env::var_os(name) }
    }

    /// Returns the paths that these environment variables list. Relative paths are left out, so
    /// that no code is loaded because of where the program was started.
    fn paths(&self, variables: &[&str]) -> Vec<PathBuf> {
        let values = Vec::from_iter(variables.iter().filter_map(|name| (self.variable)(name)));
        values.iter().flat_map(env::split_paths).filter(|path| path.is_absolute()).collect()
    }

    fn in_sites(&self, sites: &[PathBuf]) -> Vec<PathBuf> {
        within(sites, self.system.wheel_folders())
    }

    fn in_pythons(&self, pythons: &[PathBuf]) -> Vec<PathBuf> {
        self.in_sites(&within(pythons, self.system.site_folders()))
    }

    /// Returns the folders to search under `OVERRIDE`, if it is set. Each of its entries may be a
    /// folder of libraries, a toolkit, an environment, or the target of `pip install`.
    fn chosen(&self) -> Option<Vec<PathBuf>> {
        let value = (self.variable)(OVERRIDE).filter(|value| !value.is_empty())?;
        let inside = |root: PathBuf| {
            let root = &[root];
            let toolkit = within(root, self.system.toolkit_folders());
            [root.to_vec(), toolkit, self.in_sites(root), self.in_pythons(root)].concat()
        };
        let roots = env::split_paths(&value).filter_map(|path| std::path::absolute(path).ok());
        Some(roots.flat_map(inside).collect())
    }

    fn of_loader(&self) -> Vec<PathBuf> {
        if self.system == System::Windows {
            return [within(&self.paths(&["SystemRoot"]), &["System32"]), self.paths(&["PATH"])]
                .concat();
        }
        // Among its tables, the loader's cache has each library's whole path as a C string.
        let cache = fs::read(self.root.join("etc/ld.so.cache")).unwrap_or_default();
        let cached = cache.split(|&byte| byte == 0).filter_map(|text| {
            let (folder, name) = str::from_utf8(text).ok()?.strip_prefix('/')?.rsplit_once('/')?;
            (name.starts_with("libcu") || name.starts_with("libnvrtc"))
                .then(|| self.root.join(folder))
        });
        let usual = [
            "run/opengl-driver/lib",
            "usr/lib/wsl/lib",
            "usr/local/nvidia/lib64",
            "usr/lib64",
            "usr/lib/*-linux-gnu",
            "usr/lib",
        ];
        [self.paths(&["LD_LIBRARY_PATH"]), cached.collect(), within(&[self.root.into()], &usual)]
            .concat()
    }

    fn of_toolkits(&self) -> Vec<PathBuf> {
        let usual = match self.system {
            System::Linux => {
                within(&[self.root.into()], &["usr/local/cuda", "usr/local/cuda-*", "opt/cuda"])
            }
            System::Windows => within(
                &self.paths(&["ProgramFiles"]),
                &["NVIDIA GPU Computing Toolkit/CUDA/v*", "NVIDIA/CUDNN/v*"],
            ),
        };
        let roots = [self.paths(&["CUDA_HOME", "CUDA_PATH"]), usual, self.paths(&["CONDA_PREFIX"])];
        within(&roots.concat(), self.system.toolkit_folders())
    }

    fn of_wheels(&self) -> Vec<PathBuf> {
        let programs = self.paths(&["PATH"]);
        let pythons = [
            self.paths(&["VIRTUAL_ENV", "CONDA_PREFIX"]),
            within(&self.paths(&["HOME"]), &[".local"]),
            within(&self.paths(&["APPDATA"]), &["Python/Python3*"]),
            programs.iter().flat_map(|folder| folder.ancestors().take(2)).map(Into::into).collect(),
            within(&self.paths(&["PYENV_ROOT"]), &["versions/*"]),
            within(&self.paths(&["HOME"]), &[".pyenv/versions/*"]),
        ];
        [self.in_sites(&self.paths(&["PYTHONPATH"])), self.in_pythons(&pythons.concat())].concat()
    }

    pub(crate) fn driver_folders(&self) -> Vec<PathBuf> {
        distinct([self.chosen().unwrap_or_default(), self.of_loader()].concat())
    }

    pub(crate) fn library_folders(&self) -> Vec<PathBuf> {
        let usual = || [self.of_loader(), self.of_toolkits(), self.of_wheels()].concat();
        distinct(self.chosen().unwrap_or_else(usual))
    }
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "the tests make their own files")]
mod tests {
    use super::*;

    /// Creates the `folders`, and returns those that are searched for the libraries and for the
    /// driver.
    fn searched(system: System, variables: &[(&str, &str)], folders: &[&str]) -> [Vec<String>; 2] {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        folders
            .iter()
            .chain(&["etc"])
            .for_each(|folder| fs::create_dir_all(root.join(folder)).unwrap());
        fs::write(
            root.join("etc/ld.so.cache"),
            b"\xff\0libcudnn.so.9\0/cached/libcudnn.so.9\0/c/libc.so\0",
        )
        .unwrap();
        let variable = |name: &str| {
            let (_, paths) = variables.iter().find(|(variable, _)| *variable == name)?;
            let whole =
                |folder: &str| if folder == "." { folder.into() } else { root.join(folder) };
            env::join_paths(paths.split(' ').map(whole)).ok()
        };
        let machine = Machine { system, root, variable: &variable };
        let short =
            |path: PathBuf| path.strip_prefix(root).unwrap().to_str().unwrap().replace('\\', "/");
        [machine.library_folders(), machine.driver_folders()]
            .map(|all| all.into_iter().map(short).collect())
    }

    #[test]
    fn linux_has_the_loader_then_toolkits_then_conda_then_pip() {
        let variables = [
            ("LD_LIBRARY_PATH", ". own own"),
            ("CUDA_HOME", "toolkit"),
            ("CONDA_PREFIX", "conda"),
            ("VIRTUAL_ENV", "venv"),
            ("HOME", "home"),
            ("PATH", "usr/bin"),
        ];
        let expected = [
            "own",
            "cached",
            "toolkit/lib64",
            "usr/local/cuda-12.4/lib64",
            "usr/local/cuda-9.2/lib64",
            "conda/lib",
            "venv/lib/python3.12/site-packages/nvidia/cudnn/lib",
            "venv/lib/python3.12/site-packages/nvidia/cu13/lib",
            "conda/lib/python3.9/site-packages/nvidia/cublas/lib",
            "home/.local/lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib",
            "usr/local/lib/python3.11/dist-packages/nvidia/cudnn/lib",
        ];
        let [libraries, driver] =
            searched(System::Linux, &variables, &[&expected[..], &["c"]].concat());
        assert_eq!(libraries, expected);
        assert_eq!(driver, expected[..2]);
    }

    #[test]
    fn windows_has_its_own_folders() {
        let variables = [
            ("SystemRoot", "Windows"),
            ("PATH", "Python"),
            ("ProgramFiles", "Programs"),
            ("CONDA_PREFIX", "conda"),
        ];
        let expected = [
            "Windows/System32",
            "Python",
            "Programs/NVIDIA GPU Computing Toolkit/CUDA/v13.0/bin",
            "Programs/NVIDIA GPU Computing Toolkit/CUDA/v13.0/bin/x64",
            "Programs/NVIDIA/CUDNN/v9.8/bin",
            "Programs/NVIDIA/CUDNN/v9.8/bin/12.8",
            "conda/Library/bin",
            "Python/Lib/site-packages/nvidia/cudnn/bin",
            "Python/Lib/site-packages/torch/lib",
        ];
        assert_eq!(searched(System::Windows, &variables, &expected)[0], expected);
    }

    #[test]
    fn the_override_replaces_all_but_the_drivers_places() {
        let variables = [(OVERRIDE, "target absent"), ("LD_LIBRARY_PATH", "own")];
        let [libraries, driver] =
            searched(System::Linux, &variables, &["own", "target/nvidia/cudnn/lib"]);
        assert_eq!(libraries, ["target", "target/nvidia/cudnn/lib"]);
        assert_eq!(driver, ["target", "target/nvidia/cudnn/lib", "own"]);
    }
}
