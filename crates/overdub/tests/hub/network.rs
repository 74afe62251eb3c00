//! Stalls, breaks, busy servers, redirects, and processes that race.

use std::sync::{Barrier, Mutex, mpsc};

use crate::*;

#[test]
fn a_stalled_download_times_out_and_resumes() {
    let server = hub_with_storage(|request, _| match request.header("range") {
        None => Reply::file(request, WEIGHTS).stall_after(10),
        Some(_) => Reply::file(request, WEIGHTS),
    });
    let user = User::of(&server).with("HF_HUB_DOWNLOAD_TIMEOUT", "1");
    assert_eq!(user.fetch("weights.bin"), WEIGHTS);
    assert_eq!(server.take_ranges().last().unwrap(), "bytes=10-");
}

#[test]
fn a_request_for_metadata_times_out_and_is_repeated() {
    let server = Server::start(|request| match (&*request.method, request.repeats) {
        ("HEAD", 0) => Reply::silence(),
        _ => hub(request),
    });
    assert_eq!(User::of(&server).with("HF_HUB_ETAG_TIMEOUT", "1").fetch("config.json"), CONFIG);
}

#[test]
fn a_huge_timeout_is_accepted() {
    let user = User::of(&Server::start(hub)).with("HF_HUB_ETAG_TIMEOUT", "1500000000");
    assert_eq!(user.with("HF_HUB_DOWNLOAD_TIMEOUT", "9".repeat(30)).fetch("config.json"), CONFIG);
}

#[test]
fn a_download_goes_on_for_as_long_as_it_gains() {
    let cut = hub_with_storage(|request, _| Reply::file(request, WEIGHTS).cut_after(2));
    let unmarked = hub_with_storage(|request, _| {
        Reply::file(request, WEIGHTS).without("content-length").cut_after(2)
    });
    for server in [cut, unmarked] {
        assert_eq!(User::of(&server).fetch("weights.bin"), WEIGHTS);
        assert_eq!(server.take_ranges().len(), 12);
    }
}

#[test]
fn a_server_without_ranges_is_read_from_the_start() {
    for refuses in [false, true] {
        let server = hub_with_storage(move |request, earlier| match earlier {
            0 => Reply::new(200, WEIGHTS).cut_after(10),
            _ if refuses && request.header("range").is_some() => Reply::status(416),
            _ => Reply::new(200, WEIGHTS),
        });
        assert_eq!(User::of(&server).fetch("weights.bin"), WEIGHTS);
    }
}

#[test]
fn a_body_that_is_always_cut_short_is_an_error() {
    let user = User::of(&hub_with_storage(|_, _| Reply::new(200, WEIGHTS).cut_after(10)));
    assert_says(&user.fetch("weights.bin"), "broke off after 10 bytes");
    assert_says(&user.offline().fetch("weights.bin"), "isn't in the cache");
}

/// A user whose run was killed when it had stored the first 10 bytes of `contents`.
fn killed_during_download(contents: &'static str) -> User {
    let (sender, resuming) = mpsc::channel();
    let user = User::of(&hub_with_storage(move |request, earlier| {
        if earlier == 0 {
            return Reply::file(request, contents).cut_after(10);
        }
        sender.send(()).unwrap();
        Reply::silence()
    }));
    let mut run = user.start("me/net", "weights.bin");
    resuming.recv().unwrap();
    run.kill().and_then(|()| run.wait()).unwrap();
    user
}

#[test]
fn a_later_run_resumes_and_starts_again_if_it_inherited_damage() {
    let server = Server::start(hub);
    let cases =
        [(WEIGHTS, &["bytes=10-"][..]), ("THE WEIGHTS OF A NETWORK", &["bytes=10-", "all"])];
    for (first_answer, ranges) in cases {
        let user = killed_during_download(first_answer).with("HF_ENDPOINT", server.address());
        assert_eq!(user.fetch("weights.bin"), WEIGHTS);
        assert_eq!(server.take_ranges(), ranges);
        assert_eq!(user.list("blobs"), [WEIGHTS_SHA256]);
    }
}

#[test]
fn processes_that_race_share_one_download() {
    const PROCESSES: usize = 4;
    let all_have_asked = Barrier::new(PROCESSES);
    let server = Server::start(move |request| {
        if request.method == "HEAD" {
            all_have_asked.wait();
        }
        hub(request).cut_after(8)
    });
    let user = User::of(&server).with("HF_HUB_ETAG_TIMEOUT", "600");
    let runs = [(); PROCESSES].map(|()| user.start("me/net", "weights.bin"));
    assert_eq!(runs.map(user::output), [WEIGHTS; PROCESSES]);
    assert_eq!(server.take_ranges(), ["all", "bytes=8-", "bytes=16-"]);
}

#[test]
fn a_process_that_hangs_in_a_download_does_not_hold_up_the_others() {
    let (sender, has_lock) = mpsc::channel();
    let (release, released) = mpsc::channel::<()>();
    let released = Mutex::new(released);
    let user = User::of(&hub_with_storage(move |request, earlier| {
        if earlier == 0 {
            sender.send(()).unwrap();
            released.lock().unwrap().recv().unwrap();
        }
        Reply::file(request, WEIGHTS)
    }));
    let hanging = user.with("HF_HUB_DOWNLOAD_TIMEOUT", "600").start("me/net", "weights.bin");
    has_lock.recv().unwrap();
    assert_eq!(user.with("HF_HUB_DOWNLOAD_TIMEOUT", "0.3").fetch("weights.bin"), WEIGHTS);
    release.send(()).unwrap();
    assert_eq!(user::output(hanging), WEIGHTS);
    assert_eq!(user.list("blobs"), [WEIGHTS_SHA256]);
}

#[test]
fn a_busy_server_is_asked_again() {
    for status in [408, 429, 500, 502, 503, 504] {
        let server = Server::start(move |request| match request.repeats {
            0 => Reply::status(status).with("retry-after", 0),
            _ => hub(request),
        });
        assert_eq!(User::of(&server).fetch("weights.bin"), WEIGHTS);
    }
    let names_no_wait = hub_with_storage(|request, earlier| match earlier {
        0 => Reply::status(503),
        _ => hub(request),
    });
    assert_eq!(User::of(&names_no_wait).fetch("weights.bin"), WEIGHTS);
}

#[test]
fn retries_and_waits_are_bounded() {
    let cases = [
        ("retry-after", "0", 6, "status 429); try again later"),
        ("retry-after", "3600", 1, "try again in 3600 s"),
        ("ratelimit", "\"resolvers\";r=0;t=900", 1, "try again in 900 s"),
    ];
    for (header, value, requests, message) in cases {
        let server = Server::start(move |_| Reply::status(429).with(header, value));
        assert_says(&User::of(&server).fetch("config.json"), message);
        assert_eq!(server.take_requests().len(), requests);
    }
    let circle = Server::start(|request| Reply::status(307).with("location", &request.target));
    assert_says(&User::of(&circle).fetch("config.json"), "more than 20 times");
}

#[test]
fn a_renamed_model_is_followed_and_pinned() {
    let server = Server::start(|request| match request.target.strip_prefix("/me/net/") {
        Some(rest) => Reply::status(307).with("location", format!("/us/network/{rest}")),
        None => hub(request),
    });
    for (name, contents) in [("config.json", CONFIG), ("weights.bin", WEIGHTS)] {
        let user = User::of(&server);
        assert_eq!(user.fetch(name), contents);
        assert_eq!(user.read("refs/main"), COMMIT);
        assert_eq!(user.list("snapshots"), [COMMIT]);
    }
}

#[test]
fn a_redirect_may_be_relative() {
    let cases = [
        ("storage", format!("/me/net/resolve/{COMMIT}/storage")),
        ("../../storage", "/me/net/storage".to_owned()),
        ("//HOST/far?next=http://far/storage", "/far?next=http://far/storage".to_owned()),
    ];
    for (location, target) in cases {
        let server = Server::start(move |request| match request.file_name() {
            "weights.bin" => {
                redirect_to_storage(&location.replace("HOST", request.header("host").unwrap()))
            }
            _ => hub(request),
        });
        assert_eq!(User::of(&server).fetch("weights.bin"), WEIGHTS);
        assert_eq!(server.take_requests().last().unwrap().target, target);
    }
}
