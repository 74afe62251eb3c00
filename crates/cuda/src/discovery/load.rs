//! Opens one library with its dependencies, and queries its version.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Deref;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::thread;

use libloading::Library;
use overdub_core::{Result, ensure};

use super::Version;
use super::files::{self, Candidate};
use crate::bindings::cublas::{MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL};
use crate::bindings::{call, cublas, cublaslt, cuda, cudnn, nccl, nvrtc, output};

/// A library's functions, with the open files that keep them valid.
pub(crate) struct Loaded<F> {
    functions: F,
    pub(crate) path: PathBuf,
    pub(crate) version: Version,
    /// The major version of the CUDA that it belongs to.
    pub(crate) cuda: u32,
    _files: Vec<Library>,
}

impl<F> Deref for Loaded<F> {
    type Target = F;

    fn deref(&self) -> &F {
        &self.functions
    }
}

fn expect_whole(lacking: Vec<&str>) -> Result<()> {
    ensure!(lacking.is_empty(), Device, "it lacks {}", lacking.join(", "));
    Ok(())
}

fn properties(get: impl Fn(c_int, *mut c_int) -> Result<()>) -> Result<Version> {
    let [major, minor, patch] = [MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL]
        .map(|property| output(|value| get(property, value)).map(c_int::cast_unsigned));
    Ok(Version { major: major?, minor: minor?, patch: Some(patch?) })
}

/// Loads and initialises the driver. Its version is the newest CUDA that it supports.
pub(super) fn driver(path: &Path) -> Result<Loaded<cuda::Functions>> {
    let file = files::open(path)?;
    // SAFETY: The file has the driver's name, and is kept open with its functions.
    let functions = unsafe { cuda::Functions::bind(&file) };
    // SAFETY: The call writes one integer.
    let version = output(|out| unsafe { call!(functions, cuDriverGetVersion(out)) })?;
    let version = Version::of_cuda(version.cast_unsigned());
    ensure!(version.major >= 9, Device, "it is for CUDA {version}, and 9 is the oldest that works");
    expect_whole(functions.lacking())?;
    // SAFETY: The call takes no pointer.
    unsafe { call!(functions, cuInit(0)) }?;
    Ok(Loaded { functions, path: path.into(), version, cuda: version.major, _files: vec![file] })
}

pub(super) fn nvrtc(candidate: &Candidate<'_>) -> Result<Loaded<nvrtc::Functions>> {
    let (path, file) = (candidate.path.clone(), files::open(&candidate.path)?);
    // SAFETY: The file has NVRTC's name, and is kept open with its functions.
    let functions = unsafe { nvrtc::Functions::bind(&file) };
    expect_whole(functions.lacking())?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: The call writes two integers.
    unsafe { call!(functions, nvrtcVersion(&raw mut major, &raw mut minor)) }?;
    let endings = [format!("{major}.{minor}"), format!("{major}{minor}")];
    let builtins =
        candidate.companion("nvrtc-builtins", endings.each_ref().map(|ending| &**ending))?;
    // Old versions of NVRTC open their builtins by an unversioned name. If making this alias fails,
    // they search the loader's path.
    let alias = (cfg!(unix) && major < 11)
        .then(|| candidate.unversioned_companion("nvrtc-builtins", &endings[0]).ok());
    let _files = [file, builtins].into_iter().chain(alias.flatten()).collect();
    let version =
        Version { major: major.cast_unsigned(), minor: minor.cast_unsigned(), patch: None };
    Ok(Loaded { functions, path, version, cuda: version.major, _files })
}

/// The functions of cuBLAS, with those of cuBLASLt if it can be used.
pub(crate) struct Cublas {
    main: cublas::Functions,
    pub(crate) lt: Option<cublaslt::Functions>,
}

impl Deref for Cublas {
    type Target = cublas::Functions;

    fn deref(&self) -> &cublas::Functions {
        &self.main
    }
}

pub(super) fn cublas(candidate: &Candidate<'_>) -> Result<Loaded<Cublas>> {
    // cuBLAS has been in two files since CUDA 10.1, when the minor version left its file name.
    let has_two = !candidate.endings[0].contains('.');
    let second = has_two.then(|| candidate.companion("cublasLt", candidate.endings)).transpose()?;
    let (path, file) = (candidate.path.clone(), files::open(&candidate.path)?);
    // SAFETY: The file has cuBLAS's name, and is kept open with its functions.
    let main = unsafe { cublas::Functions::bind(&file) };
    // SAFETY: The call writes one integer.
    let version =
        properties(|which, value| unsafe { call!(main, cublasGetProperty(which, value)) })?;
    // SAFETY: The file has cuBLASLt's name, and is kept open too. Its functions took other arguments
    // before CUDA 11.
    let lt = (second.as_ref().filter(|_| version.major >= 11))
        .map(|second| unsafe { cublaslt::Functions::bind(second) });
    let functions = Cublas { main, lt: lt.filter(|lt| lt.lacking().is_empty()) };
    let _files = [file].into_iter().chain(second).collect();
    Ok(Loaded { functions, path, version, cuda: version.major, _files })
}

/// Loads NCCL, which contains its own CUDA runtime and so needs no other file. NCCL doesn't report
/// that runtime's version, so we assume `cuda`. One that is too new for the driver fails when the
/// ranks connect.
pub(super) fn nccl(candidate: &Candidate<'_>, cuda: u32) -> Result<Loaded<nccl::Functions>> {
    let (path, file) = (candidate.path.clone(), files::open(&candidate.path)?);
    // SAFETY: The file has NCCL's name, and is kept open with its functions.
    let functions = unsafe { nccl::Functions::bind(&file) };
    expect_whole(functions.lacking())?;
    // SAFETY: The call writes one integer.
    let code = output(|out| unsafe { call!(functions, ncclGetVersion(out)) })?.cast_unsigned();
    // Up to 2.8, the minor version had one digit.
    let major = if code < 10_000 { 1000 } else { 10_000 };
    let version =
        Version { major: code / major, minor: code % major / 100, patch: Some(code % 100) };
    Ok(Loaded { functions, path, version, cuda, _files: vec![file] })
}

/// The sub-libraries of cuDNN 9, each after its dependencies.
const FULL_PARTS: &[&str] =
    &["graph", "ops", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled"];
/// Those of its JIT install, which has only the graph API and compiles every kernel at run time.
const JIT_PARTS: &[&str] = &["graph", "engines_runtime_compiled"];

/// Returns the sub-libraries that cuDNN's main file forwards to, each after its dependencies. The
/// first list is required, and only some releases have those in the second.
fn parts(candidate: &Candidate<'_>) -> (&'static [&'static str], &'static [&'static str]) {
    let is_full = |name: &&str| !JIT_PARTS.contains(name) && is_beside(candidate, name);
    match candidate.major {
        7 => (&[], &[]),
        8 => (&["ops_infer", "ops_train", "cnn_infer", "cnn_train"], &[]),
        _ if FULL_PARTS.iter().any(is_full) => (FULL_PARTS, &["engines_tensor_ir", "ext"]),
        _ => (JIT_PARTS, &["engines_tensor_ir"]),
    }
}

/// Whether a sub-library is in the same folder as cuDNN's main file.
fn is_beside(candidate: &Candidate<'_>, name: &str) -> bool {
    let [linux, windows] = candidate.endings;
    candidate.path.with_file_name(files::name(&format!("cudnn_{name}"), linux, windows)).exists()
}

fn part(candidate: &Candidate<'_>, name: &str) -> Result<Library> {
    candidate.companion(&format!("cudnn_{name}"), candidate.endings)
}

/// Returns a cuDNN's version, and the major version of CUDA that it was built for.
fn versions(functions: &cudnn::Functions) -> Result<(Version, u32)> {
    // SAFETY: The call writes one integer.
    let version =
        properties(|which, value| unsafe { call!(functions, cudnnGetProperty(which, value)) })?;
    // SAFETY: The call takes no arguments.
    let cuda = unsafe { functions.cudnnGetCudartVersion.get()?() };
    Ok((version, Version::of_cuda(cuda as u32).major))
}

/// Returns a cuDNN's version and its CUDA's, which its name doesn't show. Only the one file that
/// reports them is opened. It is closed again, since another build's sub-libraries have the same
/// names.
pub(super) fn versions_of_cudnn(candidate: &Candidate<'_>) -> Result<(Version, u32)> {
    let file = match parts(candidate).0.first() {
        Some(first) => part(candidate, first),
        None => files::open(&candidate.path),
    }?;
    // SAFETY: The file is a part of cuDNN, and outlives the call.
    let functions = unsafe { cudnn::Functions::bind(&file) };
    // The file can't be unloaded while a thread that has called it is alive, so a short-lived
    // thread makes the call.
    thread::scope(|scope| {
        let asking = thread::Builder::new().spawn_scoped(scope, || versions(&functions))?;
        asking.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}

/// Loads cuDNN. Its main file ends the process if it can't open a sub-library, so all of those are
/// opened first.
pub(super) fn cudnn(candidate: &Candidate<'_>) -> Result<Loaded<cudnn::Functions>> {
    let (needed, others) = parts(candidate);
    let names = needed.iter().chain(others.iter().filter(|name| is_beside(candidate, name)));
    let mut all = names.map(|name| part(candidate, name)).collect::<Result<Vec<_>>>()?;
    let (path, file) = (candidate.path.clone(), files::open(&candidate.path)?);
    // The JIT install's main file still exports the legacy API, which would end the process. Its
    // first part exports just the functions that work.
    let exporter = if needed == JIT_PARTS { &all[0] } else { &file };
    // SAFETY: The file is cuDNN's, and is kept open with its functions.
    let functions = unsafe { cudnn::Functions::bind(exporter) };
    let checks = [
        functions.cudnnOpsInferVersionCheck,
        functions.cudnnOpsTrainVersionCheck,
        functions.cudnnCnnInferVersionCheck,
        functions.cudnnCnnTrainVersionCheck,
        functions.cudnnOpsVersionCheck,
        functions.cudnnCnnVersionCheck,
    ];
    // SAFETY: These functions take no arguments.
    let mut statuses = checks.iter().filter_map(|check| Some(unsafe { check.get().ok()?() }));
    ensure!(
        statuses.all(|status| status == cudnn::CUDNN_STATUS_SUCCESS),
        Device,
        "its parts are of different versions"
    );
    let (version, cuda) = versions(&functions)?;
    all.push(file);
    all.reverse();
    Ok(Loaded { functions, path, version, cuda, _files: all })
}
