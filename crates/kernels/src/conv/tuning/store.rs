//! The file of remembered winners.
//!
//! It is text: a line that names the format, the release, the CPU, the instruction set and the thread
//! count; a line of `algorithm<TAB>key` for each winner; and a checksum of all that. A file whose
//! first or last line isn't as expected is ignored whole.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::path::PathBuf;
use std::sync::{PoisonError, RwLock};
use std::{env, fs, io};

use super::Key;
use crate::conv::Algorithm;
use crate::{cache_folder, instruction_set, threads};

/// A file this large isn't one of ours.
const MAX_BYTES: u64 = 16 << 20;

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
    let file = cache_folder().filter(|folder| folder.is_dir()).map(File::within);
    let winners = file.and_then(|file| file.read()).unwrap_or_default();
    find(LOADED.write().unwrap_or_else(PoisonError::into_inner).entry(threads).or_insert(winners))
}

/// Makes this process and later ones use these algorithms, and returns the file that holds them.
///
/// It is in the [`cache_folder`]. Winners hold for this release, CPU model, instruction set and thread
/// count only.
pub fn remember(winners: impl IntoIterator<Item = (Key, Algorithm)>) -> io::Result<PathBuf> {
    let folder = cache_folder()
        .ok_or_else(|| io::Error::other("there is no cache folder; set OVERDUB_CACHE_DIR"))?;
    let file = File::within(folder.clone());
    let mut loaded = LOADED.write().unwrap_or_else(PoisonError::into_inner);
    let mut all = file.read().unwrap_or_default();
    all.extend(winners);
    fs::create_dir_all(&folder).and_then(|()| file.write(&all)).map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("{}: {error}; set OVERDUB_CACHE_DIR to another folder", folder.display()),
        )
    })?;
    loaded.insert(threads::count(), all);
    Ok(file.path)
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

/// FNV-1a, which unlike the standard hasher is the same in every release of Rust.
fn checksum(text: &str) -> String {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3);
    format!("{:016x}", text.bytes().fold(0xCBF2_9CE4_8422_2325, step))
}

struct File {
    path: PathBuf,
    heading: String,
}

impl File {
    fn within(folder: PathBuf) -> Self {
        let (release, cpu, set, threads) =
            (env!("CARGO_PKG_VERSION"), cpu_model(), instruction_set(), threads::count());
        let heading = format!(
            "Overdub tuning, format 1; release {release}; {cpu}; {set}; {threads} threads\n"
        );
        Self { path: folder.join(format!("tuning-{}.txt", checksum(&heading))), heading }
    }

    fn read(&self) -> Option<Winners> {
        self.path.metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_BYTES)?;
        let text = fs::read_to_string(&self.path).ok()?;
        let (body, last) = text.split_at(text.trim_end().rfind('\n')? + 1);
        let entries =
            body.strip_prefix(&self.heading).filter(|_| last.trim_end() == checksum(body))?;
        let entry = |line: &str| {
            let (name, key) = line.split_once('\t')?;
            Some((
                Key(key.to_owned()),
                *Algorithm::ALL.iter().find(|algorithm| algorithm.to_string() == name)?,
            ))
        };
        entries.lines().map(entry).collect()
    }

    fn write(&self, winners: &Winners) -> io::Result<()> {
        let mut body = self.heading.clone();
        for (key, algorithm) in winners {
            _ = writeln!(body, "{algorithm}\t{key}");
        }
        let draft = self.path.with_extension(format!("{}.partial", std::process::id()));
        let written = fs::write(&draft, format!("{body}{}\n", checksum(&body)));
        written
            .and_then(|()| fs::rename(&draft, &self.path))
            .inspect_err(|_| _ = fs::remove_file(&draft))
    }
}
