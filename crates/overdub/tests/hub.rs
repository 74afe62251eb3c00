//! Downloads from a stand-in for huggingface.co on the loopback. The settings are environment
//! variables, so each fetch runs in a process of its own.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};
use std::{env, fs, thread};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const REQUEST: &str = "OVERDUB_TEST_FETCH";

/// The server's address, and each request that it gets.
fn serve() -> (String, Receiver<String>) {
    let (listener, (sender, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let address = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
            let reply = match request.split(' ').nth(1).unwrap().rsplit('/').next().unwrap() {
                "small" => "200 OK\r\nContent-Length: 2\r\n\r\n{}",
                "large" => "302 Found\r\nLocation: /blob\r\nContent-Length: 0\r\n\r\n",
                "blob" => "200 OK\r\nContent-Length: 7\r\n\r\nweights",
                "cut" => "200 OK\r\nContent-Length: 99\r\n\r\nwei",
                _ => "404 Not Found\r\nContent-Length: 0\r\n\r\n",
            };
            // As some mirrors do, it names the commit only to a HEAD.
            let (head, body) = reply.split_once("\r\n\r\n").unwrap();
            let rest = match request.starts_with("HEAD") {
                true => format!("X-Repo-Commit: {COMMIT}\r\n\r\n"),
                false => format!("\r\n{body}"),
            };
            sender.send(request).unwrap();
            stream
                .write_all(format!("HTTP/1.1 {head}\r\nConnection: close\r\n{rest}").as_bytes())
                .unwrap();
        }
    });
    (address, requests)
}

/// The file's contents, or the error.
fn fetch(home: &Path, address: &str, request: &str, settings: &[(&str, &str)]) -> String {
    let mut child = Command::new(env::current_exe().unwrap());
    child.arg("--nocapture").env_clear().current_dir(home).envs(settings.iter().copied());
    let output = child
        .env("HF_HOME", home)
        .env("HF_ENDPOINT", address)
        .env(REQUEST, request)
        .output()
        .unwrap();
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn files_are_fetched_once_into_the_standard_cache_and_never_in_part() -> std::io::Result<()> {
    if let Some((model, name)) = env::var(REQUEST).unwrap_or_default().split_once(' ') {
        match overdub::hub::file(model, name) {
            Ok(path) => eprint!("{}", fs::read_to_string(path)?),
            Err(error) => eprint!("{error}"),
        }
        return Ok(());
    }
    let (home, (address, requests)) = (tempfile::tempdir()?, serve());
    let fetch =
        |request: &str, settings: &[(&str, &str)]| fetch(home.path(), &address, request, settings);

    assert_eq!(fetch("me/net small", &[("HF_TOKEN", "secret")]), "{}");
    let first = requests.try_recv().unwrap();
    assert!(
        first.starts_with("HEAD /me/net/resolve/main/small ") && first.contains("Bearer secret"),
        "{first}"
    );
    assert_eq!(fetch("me/net large", &[]), "weights");
    assert!(requests.try_iter().all(|line| !line.contains("/main/")));
    let model = home.path().join("hub/models--me--net");
    assert_eq!(fs::read_to_string(model.join("refs/main"))?, COMMIT);

    assert!(fetch("me/net cut", &[]).starts_with("me/net: `cut` wasn't saved"));
    assert!(fetch("me/net absent", &[]).contains("status 404"));
    let snapshot = model.join("snapshots").join(COMMIT);
    assert_eq!(snapshot.read_dir()?.count(), 2);

    requests.try_iter().for_each(drop);
    assert_eq!(fetch("me/net large", &[]), "weights");
    assert_eq!(fetch(&format!("me/net@{COMMIT} small"), &[]), "{}");
    assert_eq!(fetch(&format!("{} large", snapshot.display()), &[]), "weights");
    let elsewhere = [("HF_HUB_OFFLINE", "1"), ("HF_HUB_CACHE", "empty")];
    assert!(fetch("me/net small", &elsewhere).contains("HF_HUB_OFFLINE is set"));
    assert!(fetch("me/net ../small", &[]).contains("isn't the name"));
    assert!(fetch("./missing small", &[]).contains("neither a folder nor"));
    assert!(requests.try_recv().is_err());
    Ok(())
}
