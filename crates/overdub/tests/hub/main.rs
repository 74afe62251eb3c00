//! Downloads from a mock of huggingface.co on the loopback.
#![expect(clippy::disallowed_methods, reason = "the tests make their own files")]

mod access;
mod cache;
mod integrity;
mod mock;
mod network;
mod shards;
mod user;

use mock::{Reply, Request, Server};
use user::User;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// A small file, and its name as `git hash-object` gives it.
const CONFIG: &str = r#"{"layers": 2}"#;
const CONFIG_SHA1: &str = "56ba9283acfa5b9d205a78bef5e1cc2b1b00c022";

/// A file in Git LFS, and its name as `sha256sum` gives it.
const WEIGHTS: &str = "the weights of a network";
const WEIGHTS_SHA256: &str = "6abbc9904bf5e8dbb3ef1f662f637b7ea7ae4765ac55b9f3ad36358bfc84f7c9";
/// As long as `WEIGHTS`, with one bit flipped.
const DAMAGED: &str = "the weights of a netwosk";

const SIGN_IN_PAGE: &str = "\n<!DOCTYPE html><html><body>Sign in to use this network</body></html>";

/// What the hub answers for a model that has `config.json` and `weights.bin`.
fn hub(request: &Request) -> Reply {
    match request.file_name() {
        "config.json" => Reply::file(request, CONFIG)
            .with("x-repo-commit", COMMIT)
            .with("etag", format!("W/\"{CONFIG_SHA1}\"")),
        "weights.bin" => redirect_to_storage("/storage"),
        // A storage server's ETag looks like a SHA-256, but isn't the file's.
        "storage" => Reply::file(request, WEIGHTS).with("etag", "f".repeat(64)),
        _ => Reply::status(404).with("x-error-code", "EntryNotFound"),
    }
}

fn redirect_to_storage(location: &str) -> Reply {
    Reply::new(302, "Found")
        .with("location", location)
        .with("x-repo-commit", COMMIT)
        .with("x-linked-etag", format!("\"{WEIGHTS_SHA256}\""))
        .with("x-linked-size", WEIGHTS.len())
}

/// The hub, with `storage` in the place of its storage server. That is also told how many requests
/// it has had before.
fn hub_with_storage(storage: impl Fn(&Request, usize) -> Reply + Send + Sync + 'static) -> Server {
    Server::start(move |request| match request.file_name() {
        "storage" => storage(request, request.repeats),
        _ => hub(request),
    })
}

#[track_caller]
fn assert_says(output: &str, phrase: &str) {
    assert!(output.contains(phrase), "`{phrase}` isn't in: {output}");
}

/// The settings are environment variables, so [`User`] fetches in a process of its own. That process
/// runs this test, which then does the fetch instead.
#[test]
fn a_file_is_fetched_once_and_pins_its_model() {
    if user::fetch_if_asked() {
        return;
    }
    let server = Server::start(hub);
    let user = User::of(&server);
    assert_eq!(user.fetch("config.json"), CONFIG);
    assert_eq!(user.read("refs/main"), COMMIT);
    assert_eq!(server.take_requests()[0].target, "/me/net/resolve/main/config.json");

    assert_eq!(user.fetch("weights.bin"), WEIGHTS);
    assert_eq!(server.take_requests()[0].target, format!("/me/net/resolve/{COMMIT}/weights.bin"));

    assert_eq!(user.fetch("weights.bin"), WEIGHTS);
    assert_eq!(user.fetch_from(&format!("me/net@{COMMIT}"), "config.json"), CONFIG);
    let folder = user.path(&format!("snapshots/{COMMIT}"));
    assert_eq!(user.fetch_from(folder.to_str().unwrap(), "weights.bin"), WEIGHTS);
    assert!(server.take_requests().is_empty());
}

#[test]
fn a_wrong_name_or_setting_is_refused_without_a_request() {
    let server = Server::start(hub);
    let user = User::of(&server);
    user.write("my.safetensors", "");
    let file = user.path("my.safetensors");
    assert_says(&user.fetch_from(file.to_str().unwrap(), "config.json"), "it is a file");
    assert_says(&user.fetch_from("./missing", "config.json"), "neither a folder nor");
    assert_says(&user.fetch_from("me--net", "config.json"), "neither a folder nor");
    assert_says(&user.fetch("../config.json"), "isn't the name");
    assert_says(&user.offline().fetch("config.json"), "HF_HUB_OFFLINE is set");
    let impatient = user.with("HF_HUB_ETAG_TIMEOUT", "soon");
    assert_says(&impatient.fetch("config.json"), "isn't a number of seconds");
    assert!(server.take_requests().is_empty());
}
