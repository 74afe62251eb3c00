//! Finding the driver, and then a set of libraries that fit it and each other.

mod advice;
mod files;
mod load;
mod places;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

pub(crate) use advice::expect_cudnn_supports;
use files::Candidate;
pub(crate) use load::{Cublas, Loaded};
use overdub_core::{Error, ErrorKind, Result, ensure};
use places::Machine;

use crate::bindings::{cuda, cudnn, nccl, nvrtc};
use crate::compiler::Compiler;

/// The CUDA that runs on the most machines, which is advised when nothing is known of this one.
const WIDEST: u32 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version {
    pub(crate) major: u32,
    pub(crate) minor: u32,
    pub(crate) patch: Option<u32>,
}

impl Version {
    pub(crate) const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch: Some(patch) }
    }

    /// Decodes a CUDA version number, such as 12040 for 12.4.
    fn of_cuda(number: u32) -> Self {
        Self { major: number / 1000, minor: number % 1000 / 10, patch: None }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)?;
        self.patch.iter().try_for_each(|patch| write!(f, ".{patch}"))
    }
}

/// The result of the search for one library.
#[derive(Clone, Debug)]
pub struct Report {
    /// `driver`, `NVRTC`, `cuBLAS` or `cuDNN`.
    pub name: &'static str,
    /// The file that was loaded, and its version. The driver's version is the newest CUDA that it
    /// supports.
    pub found: Option<(PathBuf, String)>,
    /// Why all or part of the library isn't used, with each file that was tried.
    pub problem: Option<String>,
    /// The command that installs it, if there is a problem.
    pub install: Option<String>,
}

/// A search's outcome.
pub(crate) struct Search<F> {
    name: &'static str,
    /// The loaded library, or the reason why none was loaded.
    outcome: Result<Loaded<F>, String>,
    pub(crate) install: Option<String>,
}

impl<F> Search<F> {
    /// Takes the first file that `load` accepts. `wanted` is the file name to report if there are
    /// no candidates.
    fn among<C>(
        (name, wanted, install): (&'static str, &str, Option<String>),
        candidates: &[C],
        path: impl Fn(&C) -> &Path,
        load: impl Fn(&C) -> Result<Loaded<F>>,
    ) -> Self {
        let mut tried = Vec::new();
        for candidate in candidates {
            match load(candidate) {
                Ok(loaded) => return Self { name, outcome: Ok(loaded), install },
                Err(error) => tried.push(format!(
                    "{} ({})",
                    path(candidate).display(),
                    error.without_location()
                )),
            }
        }
        let reason = match tried.is_empty() {
            true => format!("no {wanted} was found"),
            false => format!("tried {}", tried.join(", ")),
        };
        Self { name, outcome: Err(reason), install }
    }

    pub(crate) fn found(&self) -> Option<&Loaded<F>> {
        self.outcome.as_ref().ok()
    }

    /// Returns the library, or an error that says how to install it.
    pub(crate) fn needed(&self) -> Result<&Loaded<F>> {
        self.outcome.as_ref().map_err(|reason| {
            let advice = self
                .install
                .as_ref()
                .map_or("from NVIDIA".into(), |command| format!("with `{command}`"));
            Error::new(
                ErrorKind::Device,
                format!("it needs NVIDIA's {}, but {reason}; install that {advice}", self.name),
            )
        })
    }

    /// Builds the report of this search. `problem` describes anything that is wrong with a library
    /// that was found.
    pub(crate) fn report(&self, problem: impl FnOnce(&F) -> Option<String>) -> Report {
        let found = self.found().map(|library| (library.path.clone(), library.version.to_string()));
        let problem =
            self.outcome.as_ref().map_or_else(|why| Some(why.clone()), |library| problem(library));
        // Some libraries can't be opened without the driver, and reinstalling them wouldn't help.
        let is_at_fault = |why: &String| self.name == "driver" || !why.contains(files::DRIVER);
        let install = self.install.clone().filter(|_| problem.as_ref().is_some_and(is_at_fault));
        Report { name: self.name, found, problem, install }
    }
}

pub(crate) fn driver() -> &'static Search<cuda::Functions> {
    static DRIVER: LazyLock<Search<cuda::Functions>> = LazyLock::new(|| {
        let paths =
            Machine::this().driver_folders().into_iter().map(|folder| folder.join(files::DRIVER));
        let paths = Vec::from_iter(paths.filter(|path| path.symlink_metadata().is_ok()));
        let about = ("driver", files::DRIVER, advice::for_driver());
        Search::among(about, &paths, |path| path, |path| load::driver(path))
    });
    &DRIVER
}

/// Searches for NCCL on the first call. Only a job with several ranks calls this.
pub(crate) fn nccl() -> &'static Search<nccl::Functions> {
    static NCCL: LazyLock<Search<nccl::Functions>> = LazyLock::new(|| {
        let toolkit = crate::toolkit();
        let cuda = toolkit.nvrtc.found().map_or(WIDEST, |library| library.cuda);
        let (wanted, install) =
            (files::name("nccl", "2", "2"), advice::for_library("nccl", cuda, 2));
        let candidates = files::candidates(&toolkit.folders, "nccl", files::NCCL);
        let about = ("NCCL", &*wanted, Some(install));
        Search::among(
            about,
            &candidates,
            |candidate| &candidate.path,
            |candidate| load::nccl(candidate, cuda),
        )
    });
    &NCCL
}

/// Libraries that all belong to one major version of CUDA.
pub(crate) struct Toolkit {
    pub(crate) folders: Vec<PathBuf>,
    pub(crate) nvrtc: Search<nvrtc::Functions>,
    pub(crate) cublas: Search<Cublas>,
    pub(crate) cudnn: Search<cudnn::Functions>,
}

/// The driver and GPUs that the libraries must support. Without a driver, libraries are still
/// found, so that they can be listed.
struct Needs {
    driver: Option<Version>,
    /// The compute capability of each GPU.
    generations: Vec<u32>,
}

impl Needs {
    fn expect_runs(&self, cuda: u32) -> Result<()> {
        if let Some(driver) = self.driver {
            ensure!(
                cuda <= driver.major,
                Device,
                "it is for CUDA {cuda}, but the driver runs only {driver}"
            );
        }
        Ok(())
    }

    /// Loads an NVRTC, and returns it with the number of GPUs that it can compile for.
    fn nvrtc(&self, candidate: &Candidate<'_>) -> Result<(Loaded<nvrtc::Functions>, usize)> {
        self.expect_runs(candidate.major)?;
        let nvrtc = load::nvrtc(candidate)?;
        let serves = |&generation| Compiler::new(&nvrtc, self.driver, generation).map(drop);
        let (served, refused): (Vec<_>, Vec<_>) =
            self.generations.iter().map(serves).partition(Result::is_ok);
        refused.into_iter().filter(|_| served.is_empty()).collect::<Result<()>>()?;
        Ok((nvrtc, served.len()))
    }

    /// Returns the major version of CUDA that a cuDNN belongs to. It fails if that cuDNN supports
    /// none of the GPUs.
    fn cuda_of_cudnn(&self, candidate: &Candidate<'_>) -> Result<u32> {
        let (version, cuda) = load::versions_of_cudnn(candidate)?;
        if let Some(&newest) = self.generations.iter().max() {
            expect_cudnn_supports(version, newest)?;
        }
        Ok(cuda)
    }

    /// Returns the major version of CUDA whose NVRTC supports the most GPUs. Ties go to one that
    /// has cuBLAS, then to one that has cuDNN, and then to the first.
    fn best_cuda(&self, [nvrtc, cublas, cudnn]: [&[Candidate<'_>]; 3]) -> Option<u32> {
        let usable = Vec::from_iter(
            nvrtc
                .iter()
                .filter_map(|candidate| Some((candidate.major, self.nvrtc(candidate).ok()?.1))),
        );
        // Querying a cuDNN's version takes time, so it is done only if there is a choice to make.
        let is_choice = usable.iter().any(|(major, _)| *major != usable[0].0);
        let cudnn = cudnn
            .iter()
            .filter(|_| is_choice)
            .filter_map(|candidate| self.cuda_of_cudnn(candidate).ok());
        let cudnn = Vec::from_iter(cudnn);
        let worth = |&&(major, served): &&(u32, usize)| {
            (
                served,
                cublas.iter().any(|candidate| candidate.major == major),
                cudnn.contains(&major),
            )
        };
        usable.iter().rev().max_by_key(worth).map(|(major, _)| *major)
    }
}

impl Toolkit {
    /// Finds and loads the libraries for GPUs of these compute capabilities.
    pub(crate) fn find(generations: Vec<u32>) -> Self {
        let needs = Needs { driver: driver().found().map(|library| library.version), generations };
        let folders = Machine::this().library_folders();
        let [nvrtcs, cublases, cudnns] =
            [("nvrtc", files::NVRTC), ("cublas", files::CUBLAS), ("cudnn", files::CUDNN)]
                .map(|(stem, names)| files::candidates(&folders, stem, names));
        let oldest = needs.generations.iter().min().map_or(u32::MAX, |&generation| generation);
        let newest =
            advice::newest_cuda(needs.driver.map_or(u32::MAX, |version| version.major), oldest);
        let cuda = (needs.best_cuda([&nvrtcs, &cublases, &cudnns]))
            .or_else(|| {
                cublases
                    .iter()
                    .map(|candidate| candidate.major)
                    .find(|&candidate| candidate <= newest)
            })
            .unwrap_or(if needs.driver.is_some() { newest } else { WIDEST });

        let expect_fits = |found_cuda: u32| {
            needs.expect_runs(found_cuda)?;
            ensure!(found_cuda == cuda, Device, "it is for CUDA {found_cuda}, not {cuda}");
            Ok(())
        };
        let minor =
            needs.driver.filter(|version| version.major == cuda).map_or(2, |version| version.minor);
        let install = |package| Some(advice::for_library(package, cuda, minor));
        let [nvrtc, cublas, cudnn] =
            ["nvrtc", "cublas", "cudnn"].map(|stem| files::name(stem, "*", "*"));
        let nvrtc = Search::among(
            ("NVRTC", &nvrtc, install("cuda-nvrtc")),
            &nvrtcs,
            |candidate| &candidate.path,
            |candidate| {
                let (loaded, _) = needs.nvrtc(candidate)?;
                expect_fits(loaded.cuda).map(|()| loaded)
            },
        );
        let cublas = Search::among(
            ("cuBLAS", &cublas, install("cublas")),
            &cublases,
            |candidate| &candidate.path,
            |candidate| {
                expect_fits(candidate.major)?;
                load::cublas(candidate)
            },
        );
        let cudnn = Search::among(
            ("cuDNN", &cudnn, Some(advice::for_cudnn(cuda, minor, oldest))),
            &cudnns,
            |candidate| &candidate.path,
            |candidate| {
                expect_fits(needs.cuda_of_cudnn(candidate)?)?;
                // From version 8, cuDNN opens cuBLAS by name at its first convolution, and ends the
                // process if it can't.
                ensure!(candidate.major < 8 || cublas.found().is_some(), Device, "it needs cuBLAS");
                let loaded = load::cudnn(candidate)?;
                expect_fits(loaded.cuda).map(|()| loaded)
            },
        );
        Self { nvrtc, cublas, cudnn, folders }
    }
}

#[cfg(test)]
pub(crate) fn cudnn_in(folder: &Path) -> Result<Loaded<cudnn::Functions>> {
    load::cudnn(&files::candidates(&[folder.into()], "cudnn", files::CUDNN)[0])
}

#[cfg(test)]
pub(crate) fn cublas_in(folder: &Path) -> Result<Loaded<Cublas>> {
    load::cublas(&files::candidates(&[folder.into()], "cublas", files::CUBLAS)[0])
}

#[cfg(test)]
pub(crate) fn nvrtc_in(folder: &Path) -> Result<Loaded<nvrtc::Functions>> {
    load::nvrtc(&files::candidates(&[folder.into()], "nvrtc", files::NVRTC)[0])
}

#[test]
#[ignore = "needs what tools/get-cuda downloads"]
fn nvidias_own_nccl_loads() {
    let folders = [crate::bindings::headers::downloaded("nccl-cuda11").join("nvidia/nccl/lib")];
    let loaded = load::nccl(&files::candidates(&folders, "nccl", files::NCCL)[0], 11).unwrap();
    assert_eq!(loaded.version.to_string(), "2.13.4");
}
