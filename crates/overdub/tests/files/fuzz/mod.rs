//! Gives each of our parsers changed copies of sound files. It may read or refuse one, but never panic.
//!
//! The changes are the same at every run. With `OVERDUB_FUZZ_SECONDS`, each test makes new ones for that
//! long. The file that a test is reading is in `target/tmp/fuzz`, so it outlasts a crash.

mod change;
mod labels;
mod models;
mod protobuf;
mod tensors;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs};

use fastrand::Rng;
use overdub::Result;

/// A sound file, and its path in the test's folder.
type Seed = (&'static str, Vec<u8>);

/// A test's own folder, with nothing in it.
fn folder(test: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fuzz").join(test);
    _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// Has `read` read `rounds` files, each a seed that has been through `change`. Seeds with different
/// paths lie in the folder together, and one at a time is changed.
fn fuzz(
    folder: &Path,
    seeds: &[Seed],
    rounds: usize,
    change: impl Fn(&mut Rng, &[u8]) -> Vec<u8>,
    read: impl Fn(&Path) -> Result<()>,
) {
    let put = |name: &str, bytes: &[u8]| {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, bytes)).unwrap();
        path
    };
    let paths = Vec::from_iter(seeds.iter().map(|(name, bytes)| put(name, bytes)));
    let time = env::var("OVERDUB_FUZZ_SECONDS")
        .map(|seconds| Duration::from_secs(seconds.parse().unwrap()));
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let (mut random, start) = (Rng::with_seed(time.as_ref().map_or(0, |_| now())), Instant::now());
    let (mut accepted, mut refused, mut panics) = (0, 0, BTreeMap::new());
    for round in (0..).take_while(|&n| time.as_ref().map_or(n < rounds, |&t| start.elapsed() < t)) {
        let (chosen, rounds_of_change) = (random.usize(..seeds.len()), [1, 1, 2, 3][round % 4]);
        let (name, sound) = &seeds[chosen];
        let changed =
            (0..rounds_of_change).fold(sound.clone(), |bytes, _| change(&mut random, &bytes));
        put(name, &changed);
        match catch_unwind(AssertUnwindSafe(|| read(&paths[chosen]))) {
            Ok(Ok(())) => accepted += 1,
            Ok(Err(_)) => refused += 1,
            Err(panic) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
                panics.entry(text.replace(char::is_numeric, "")).or_insert_with(|| {
                    let copy = folder.with_extension(format!("panic-{round}"));
                    fs::write(&copy, &changed).map(|()| copy).unwrap()
                });
            }
        }
        put(name, sound);
    }
    println!("{}: {accepted} files were read, and {refused} refused", folder.display());
    assert!(panics.is_empty(), "{panics:#?}");
    assert!(accepted > 0 && refused > 0, "the changes are too mild or too harsh to tell anything");
}
