//! Answers that aren't the file, and must not be cached.

use crate::*;

#[track_caller]
fn assert_refused(server: &Server, name: &str, cause: &str) {
    let user = User::of(server);
    assert_says(&user.fetch(name), cause);
    user.assert_nothing_is_cached();
}

#[test]
fn a_download_with_the_wrong_checksum_is_refused() {
    let server = hub_with_storage(|request, _| Reply::file(request, DAMAGED));
    assert_refused(&server, "weights.bin", "it is damaged");
    let server = Server::start(|request| match &*request.method {
        "GET" => Reply::new(200, CONFIG.replace('2', "3")),
        _ => hub(request),
    });
    assert_refused(&server, "config.json", "it is damaged");
}

#[test]
fn a_download_of_the_wrong_size_is_refused() {
    let short = hub_with_storage(|_, _| Reply::new(200, &WEIGHTS[..5]));
    assert_refused(&short, "weights.bin", "it has 5 bytes, where the hub declares 24");
    let long =
        hub_with_storage(|_, _| Reply::new(200, WEIGHTS.repeat(9)).without("content-length"));
    assert_refused(&long, "weights.bin", "where the hub declares 24");
}

#[test]
fn a_sign_in_page_is_refused() {
    let page = || Reply::new(200, SIGN_IN_PAGE).with("content-type", "text/html");
    assert_refused(&Server::start(move |_| page()), "config.json", "sign-in page");
    assert_refused(&hub_with_storage(move |_, _| page()), "weights.bin", "sign-in page");

    let portal = Server::start(move |_| page()).address();
    let redirecting = Server::start(move |_| Reply::status(302).with("location", &portal));
    assert_refused(&redirecting, "config.json", "sign-in page");

    let mirror = Server::start(move |_| page().with("x-repo-commit", COMMIT));
    assert_refused(&mirror, "config.json", "sign-in page");
}

#[test]
fn a_commit_that_is_a_path_or_is_not_the_one_asked_for_is_refused() {
    let server = Server::start(|request| hub(request).with("x-repo-commit", "../../escaped"));
    assert_refused(&server, "config.json", "names no commit");

    let user = User::of(&Server::start(hub));
    assert_says(
        &user.fetch_from(&format!("me/net@{}", "a".repeat(40)), "config.json"),
        "and not from",
    );
    user.assert_nothing_is_cached();
}

#[test]
fn a_mirror_without_checksums_is_held_to_the_size() {
    let mirror = |request: &Request| hub(request).with("etag", "\"../5f3-abc\"");
    assert_eq!(User::of(&Server::start(mirror)).fetch("config.json"), CONFIG);

    let short = Server::start(move |request| match &*request.method {
        "GET" => Reply::new(200, "{}"),
        _ => mirror(request),
    });
    assert_refused(&short, "config.json", "it has 2 bytes");

    let sizeless = Server::start(move |request| mirror(request).without("content-length"));
    assert_refused(&sizeless, "config.json", "neither a checksum nor a size");
}
