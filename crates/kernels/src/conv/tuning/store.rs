//! The file of remembered winners. Its heading names the format, the release, the CPU, the instruction
//! set and the thread count, and it has a line of `algorithm<TAB>key` for each winner.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{PoisonError, RwLock};
use std::{env, fs, io};

use overdub_files::{CacheFile, cache_folder};

use super::Key;
use crate::conv::Algorithm;
use crate::{instruction_set, threads};

type Winners = BTreeMap<Key, Algorithm>;

/// By thread count. Each file is read once, when it is first needed.
static LOADED: RwLock<BTreeMap<usize, Winners>> = RwLock::new(BTreeMap::new());

/// The winner for a key, which is only made if there are any winners.
pub(in crate::conv) fn remembered(key: impl Fn() -> Key) -> Option<Algorithm> {
    let find =
        |winners: &Winners| if winners.is_empty() { None } else { winners.get(&key()).copied() };
    let threads = threads::count();
    if let Some(winners) = LOADED.read().unwrap_or_else(PoisonError::into_inner).get(&threads) {
        return find(winners);
    }
    let folder = cache_folder().filter(|folder| folder.is_dir());
    let winners = folder.and_then(|_| read(&file())).unwrap_or_default();
    find(LOADED.write().unwrap_or_else(PoisonError::into_inner).entry(threads).or_insert(winners))
}

/// Makes this process and later ones use these algorithms, and returns the file that holds them.
///
/// It is in the [`cache_folder`]. Winners hold for this release, CPU model, instruction set and thread
/// count only.
pub fn remember(winners: impl IntoIterator<Item = (Key, Algorithm)>) -> io::Result<PathBuf> {
    let (file, mut loaded) = (file(), LOADED.write().unwrap_or_else(PoisonError::into_inner));
    let mut all = read(&file).unwrap_or_default();
    all.extend(winners);
    let lines = all.iter().map(|(key, algorithm)| format!("{algorithm}\t{key}\n"));
    let path = file.write(String::from_iter(lines).as_bytes())?;
    loaded.insert(threads::count(), all);
    Ok(path.to_owned())
}

fn cpu_model() -> String {
    let text = match env::consts::OS {
        "windows" => env::var("PROCESSOR_IDENTIFIER").ok(),
        "macos" => {
            let output = std::process::Command::new("/usr/sbin/sysctl")
                .args(["-n", "machdep.cpu.brand_string"])
                .output();
            output.ok().and_then(|output| String::from_utf8(output.stdout).ok())
        }
        _ => fs::read_to_string("/proc/cpuinfo").ok().map(|all| {
            let names = ["model", "cpu family", "CPU implementer", "CPU part"];
            let first_cpu = all.lines().take_while(|line| !line.is_empty());
            first_cpu
                .filter(|line| names.iter().any(|name| line.starts_with(name)))
                .collect::<Vec<_>>()
                .join(",")
        }),
    };
    text.unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
}

fn file() -> CacheFile {
    let (release, cpu, set, threads) =
        (env!("CARGO_PKG_VERSION"), cpu_model(), instruction_set(), threads::count());
    CacheFile::new(
        "tuning-*.txt",
        format!("Overdub tuning, format 1; release {release}; {cpu}; {set}; {threads} threads"),
    )
}

fn read(file: &CacheFile) -> Option<Winners> {
    let entry = |line: &str| {
        let (name, key) = line.split_once('\t')?;
        Some((
            Key(key.to_owned()),
            *Algorithm::ALL.iter().find(|algorithm| algorithm.to_string() == name)?,
        ))
    };
    String::from_utf8(file.read()?).ok()?.lines().map(entry).collect()
}
