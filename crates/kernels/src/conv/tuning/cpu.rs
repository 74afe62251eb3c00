//! The CPU's tuning results, which hold for one release, CPU model, instruction set and thread
//! count.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};
use std::{env, fs};

use overdub_files::cache_folder;

use super::Winners;
use crate::conv::Algorithm;
use crate::{instruction_set, threads};

/// The winners for each thread count, or `None` if there was no cache folder to read them from.
static LOADED: RwLock<BTreeMap<usize, Option<Arc<Winners>>>> = RwLock::new(BTreeMap::new());

/// The winners for the present thread count.
pub fn winners() -> Arc<Winners> {
    let mut loaded = LOADED.write().unwrap_or_else(PoisonError::into_inner);
    Arc::clone(loaded.entry(threads::count()).or_default().get_or_insert_with(open))
}

/// The algorithm that tuning chose for a convolution, if it was tuned.
pub(in crate::conv) fn remembered(convolution: impl FnOnce() -> String) -> Option<Algorithm> {
    static BY_NAME: LazyLock<BTreeMap<String, Algorithm>> = LazyLock::new(|| {
        Algorithm::ALL.iter().map(|&algorithm| (algorithm.to_string(), algorithm)).collect()
    });
    let name = existing_winners()?.get(convolution)?;
    BY_NAME.get(&name).copied()
}

/// Returns the winners, or `None` if there is no cache folder. That check comes first because
/// identifying the CPU can start a process.
fn existing_winners() -> Option<Arc<Winners>> {
    let threads = threads::count();
    if let Some(winners) = LOADED.read().unwrap_or_else(PoisonError::into_inner).get(&threads) {
        return winners.clone();
    }
    let winners = cache_folder().is_some_and(|folder| folder.is_dir()).then(open);
    LOADED.write().unwrap_or_else(PoisonError::into_inner).entry(threads).or_insert(winners).clone()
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

fn open() -> Arc<Winners> {
    let (release, cpu) = (env!("CARGO_PKG_VERSION"), cpu_model());
    let (set, threads) = (instruction_set(), threads::count());
    let heading =
        format!("Overdub tuning, format 1; release {release}; {cpu}; {set}; {threads} threads");
    Arc::new(Winners::open("tuning-*.txt", heading))
}
