//! The libraries' file names, and how to open the files without crashing the process.
#![allow(unsafe_code)]

use std::error::Error as _;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use libloading::Library;
use overdub_core::{Error, ErrorKind, Result, ensure};
use tempfile::NamedTempFile;

use super::places::System;

/// The file names of one library, from the newest. Each entry has a major version, and the name's
/// ending on Linux and on Windows. The version is CUDA's, except that cuDNN and NCCL have their
/// own.
pub(super) type Names = [(u32, &'static str, &'static str)];

pub(super) const NVRTC: &Names = &[
    (13, "13", "130_0"),
    (12, "12", "120_0"),
    (11, "11.2", "112_0"),
    (11, "11.1", "111_0"),
    (11, "11.0", "110_0"),
    (10, "10.2", "102_0"),
    (10, "10.1", "101_0"),
    (10, "10.0", "100_0"),
    (9, "9.2", "92"),
    (9, "9.1", "91"),
    (9, "9.0", "90"),
];
pub(super) const CUBLAS: &Names = &[
    (13, "13", "13"),
    (12, "12", "12"),
    (11, "11", "11"),
    (10, "10", "10"),
    (10, "10.0", "100"),
    (9, "9.2", "92"),
    (9, "9.1", "91"),
    (9, "9.0", "90"),
];
pub(super) const CUDNN: &Names = &[(9, "9", "9"), (8, "8", "8"), (7, "7", "7")];
pub(super) const NCCL: &Names = &[(2, "2", "2")];

pub(super) const DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// Returns a library's file name on this system. Only versioned names are tried, since pip's wheels
/// have no others.
pub(super) fn name(stem: &str, linux: &str, windows: &str) -> String {
    match System::THIS {
        System::Linux => format!("lib{stem}.so.{linux}"),
        System::Windows => format!("{stem}64_{windows}.dll"),
    }
}

/// A library's file.
#[derive(Clone, Debug)]
pub(super) struct Candidate<'a> {
    pub(super) path: PathBuf,
    pub(super) major: u32,
    pub(super) endings: [&'static str; 2],
    /// All the folders that are searched.
    folders: &'a [PathBuf],
}

/// Returns the library's files that exist, ordered by folder and then from the newest.
pub(super) fn candidates<'a>(
    folders: &'a [PathBuf],
    stem: &str,
    names: &Names,
) -> Vec<Candidate<'a>> {
    let all = folders.iter().flat_map(|folder| {
        names.iter().map(move |&(major, linux, windows)| Candidate {
            path: folder.join(name(stem, linux, windows)),
            major,
            endings: [linux, windows],
            folders,
        })
    });
    all.filter(|candidate| candidate.path.symlink_metadata().is_ok()).collect()
}

impl Candidate<'_> {
    /// Opens a library that this one depends on, preferring a file in the same folder. Once it is
    /// open, the loader finds it by name, wherever this library would have looked.
    pub(super) fn companion(&self, stem: &str, [linux, windows]: [&str; 2]) -> Result<Library> {
        let name = name(stem, linux, windows);
        open(&self.find(&name)?).map_err(|error| error.in_part(name))
    }

    /// Makes a dependency loadable by its unversioned name, on Linux. The loader knows an open
    /// library by its soname, so this opens a copy whose soname is cut off before the version.
    pub(super) fn unversioned_companion(&self, stem: &str, version: &str) -> Result<Library> {
        let name = name(stem, version, version);
        let mut bytes = fs::read(self.find(&name)?)?;
        let whole = format!("{name}\0");
        let start = bytes.windows(whole.len()).position(|window| window == whole.as_bytes());
        let start = start.ok_or_else(|| Error::new(ErrorKind::Device, "it has no name inside"))?;
        bytes[start + name.len() - version.len() - 1] = 0;
        let mut copy = NamedTempFile::new()?;
        copy.write_all(&bytes)?;
        open(copy.path())
    }

    fn find(&self, name: &str) -> Result<PathBuf> {
        let folders =
            self.path.parent().into_iter().chain(self.folders.iter().map(|folder| &**folder));
        let path = folders.map(|folder| folder.join(name)).find(|path| path.exists());
        path.ok_or_else(|| Error::new(ErrorKind::Device, format!("it lacks {name}")))
    }
}

pub(super) fn open(path: &Path) -> Result<Library> {
    ensure!(!is_cut_short(path)?, Device, "the file is cut short");
    // SAFETY: This runs the library's initialisers, which is what it was installed for.
    unsafe { load(path) }.map_err(|error| {
        let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
        Error::new(ErrorKind::Device, cause.trim_start_matches(&format!("{}: ", path.display())))
    })
}

/// Opens a library and binds all its symbols at once, since a missing one would otherwise end the
/// process later.
#[cfg(unix)]
unsafe fn load(path: &Path) -> Result<Library, libloading::Error> {
    use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
    // SAFETY: The caller accepts that the library's initialisers run.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map(Into::into)
}

/// Opens a library, and looks for its dependencies in its own folder.
#[cfg(windows)]
unsafe fn load(path: &Path) -> Result<Library, libloading::Error> {
    use libloading::os::windows::{LOAD_WITH_ALTERED_SEARCH_PATH, Library};
    // SAFETY: The caller accepts that the library's initialisers run.
    unsafe { Library::load_with_flags(path, LOAD_WITH_ALTERED_SEARCH_PATH) }.map(Into::into)
}

/// Whether `path` is a 64-bit ELF file that ends before its table of sections does, as after a
/// broken download. The loader would map the missing part, and the process would die on touching
/// it.
fn is_cut_short(path: &Path) -> Result<bool> {
    let len = path.metadata()?.len();
    ensure!(path.is_file(), Device, "it isn't a file");
    let mut header = [0; 64];
    if File::open(path)?.read_exact(&mut header).is_err() || !header.starts_with(b"\x7fELF\x02\x01")
    {
        return Ok(false);
    }
    let number = |start: usize, bytes: usize| {
        header[start..start + bytes].iter().rfold(0, |high, &byte| high << 8 | u64::from(byte))
    };
    let (table, entry_bytes, entries) = (number(0x28, 8), number(0x3a, 2), number(0x3c, 2));
    Ok(table.saturating_add(entry_bytes * entries) > len)
}
