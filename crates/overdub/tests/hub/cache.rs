//! Caches that Python's client, or an earlier release, has written.

use crate::*;

fn in_snapshot(name: &str) -> String {
    format!("snapshots/{COMMIT}/{name}")
}

/// A user whose cache holds `weights.bin` as a plain file, under a commit or under `main`.
fn with_plain_file(server: &Server, snapshot: &str, contents: &str) -> User {
    let user = User::of(server);
    user.write(&format!("snapshots/{snapshot}/weights.bin"), contents);
    if snapshot != "main" {
        user.write("refs/main", snapshot);
    }
    user
}

#[test]
fn a_sound_plain_file_is_used_while_the_hub_cannot_vouch_for_it() {
    let answers = [(503, ""), (404, ""), (401, ""), (200, SIGN_IN_PAGE)];
    for (status, body) in answers {
        let server = Server::start(move |_| Reply::new(status, body));
        for snapshot in [COMMIT, "main"] {
            let user = with_plain_file(&server, snapshot, WEIGHTS);
            assert_eq!(user.offline().fetch("weights.bin"), WEIGHTS);
            assert_eq!(user.fetch("weights.bin"), WEIGHTS);
            assert_eq!(server.take_requests().len(), 1);
        }
    }
}

#[test]
#[cfg(unix)]
fn a_plain_file_is_checked_once_and_downloaded_only_if_it_is_wrong() {
    let server = Server::start(hub);
    for snapshot in [COMMIT, "main"] {
        for (contents, downloads) in [(WEIGHTS, 0), (DAMAGED, 1), ("the", 1), (SIGN_IN_PAGE, 1)] {
            let user = with_plain_file(&server, snapshot, contents);
            assert_eq!(user.fetch("weights.bin"), WEIGHTS);
            assert_eq!(server.take_ranges().len(), downloads);
            assert_eq!(user.list("snapshots"), [COMMIT]);
            assert_eq!(user.fetch("weights.bin"), WEIGHTS);
            assert!(server.take_requests().is_empty());
        }
    }
}

#[test]
fn pinning_one_file_does_not_hide_the_others_that_have_no_commit() {
    let user = with_plain_file(&Server::start(hub), "main", WEIGHTS);
    assert_eq!(user.fetch("config.json"), CONFIG);
    assert_eq!(user.offline().fetch("weights.bin"), WEIGHTS);
}

#[test]
fn a_plain_file_that_is_known_to_be_wrong_is_not_used_offline() {
    let server = hub_with_storage(|_, _| Reply::status(403));
    let user = with_plain_file(&server, "main", SIGN_IN_PAGE);
    assert_says(&user.offline().fetch("weights.bin"), "sign-in page");

    let user = with_plain_file(&server, COMMIT, DAMAGED);
    assert_says(&user.fetch("weights.bin"), "status 403");
    assert_says(&user.offline().fetch("weights.bin"), "isn't in the cache");
}

#[test]
#[cfg(unix)]
fn the_layout_is_pythons() {
    let user = User::of(&Server::start(hub));
    assert_eq!(user.fetch("config.json"), CONFIG);
    assert_eq!(user.fetch("onnx/weights.bin"), WEIGHTS);
    let target = |name| user.path(&in_snapshot(name)).read_link().unwrap().display().to_string();
    assert_eq!(target("config.json"), format!("../../blobs/{CONFIG_SHA1}"));
    assert_eq!(target("onnx/weights.bin"), format!("../../../blobs/{WEIGHTS_SHA256}"));
    assert_eq!(user.list("blobs").len(), 2);
}

#[test]
#[cfg(unix)]
fn a_blob_in_pythons_shared_store_is_used_until_it_is_damaged() -> std::io::Result<()> {
    use std::fs::create_dir_all;
    use std::os::unix::fs::symlink;

    let server = Server::start(hub);
    let user = User::of(&server);
    // The store names a file by its Xet hash, which isn't its SHA-256.
    let shared = format!("../blobs/ab/{}", "ab".repeat(32));
    user.write("refs/main", COMMIT);
    user.write(&shared, WEIGHTS);
    create_dir_all(user.path("blobs"))?;
    create_dir_all(user.path(&in_snapshot("")))?;
    symlink(format!("../{shared}"), user.path(&format!("blobs/{WEIGHTS_SHA256}")))?;
    symlink(format!("../../blobs/{WEIGHTS_SHA256}"), user.path(&in_snapshot("weights.bin")))?;
    assert_eq!(user.fetch("weights.bin"), WEIGHTS);
    assert!(server.take_requests().is_empty());

    user.write(&shared, DAMAGED);
    assert_says(&user.offline().fetch("weights.bin"), "no longer has its checksum");
    assert_eq!(user.fetch("weights.bin"), WEIGHTS);
    Ok(())
}

#[test]
fn without_links_a_snapshot_holds_the_file_itself() {
    let server = Server::start(hub);
    let user = User::of(&server).with("HF_HUB_DISABLE_SYMLINKS", "1");
    for downloads in [1, 0] {
        assert_eq!(user.fetch("weights.bin"), WEIGHTS);
        assert_eq!(server.take_ranges().len(), downloads);
        assert!(!user.path(&in_snapshot("weights.bin")).is_symlink());
        assert!(user.list("blobs").is_empty());
    }
}
