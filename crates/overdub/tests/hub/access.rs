//! Tokens, gated models and proxies.

use crate::*;

/// The `Authorization` header with which this user fetches a file.
fn authorization(user: &User, server: &Server) -> Option<String> {
    assert_says(&user.fetch("absent"), "status 404");
    server.take_requests()[0].header("authorization").map(str::to_owned)
}

#[test]
fn the_token_is_looked_for_where_python_looks() {
    let server = Server::start(hub);
    let user = User::of(&server);
    assert_eq!(authorization(&user, &server), None);
    user.write("../../token", "home\n");
    assert_eq!(authorization(&user, &server).unwrap(), "Bearer home");
    user.write("../../elsewhere", " path\r\n");
    let user = user.with("HF_TOKEN_PATH", "elsewhere");
    assert_eq!(authorization(&user, &server).unwrap(), "Bearer path");
    let user = user.with("HUGGING_FACE_HUB_TOKEN", "older");
    assert_eq!(authorization(&user, &server).unwrap(), "Bearer older");
    let user = user.with("HF_TOKEN", "newer");
    assert_eq!(authorization(&user, &server).unwrap(), "Bearer newer");
    assert_eq!(authorization(&user.with("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), &server), None);

    // The password and its encoding are the example in RFC 7617.
    let mirror = server.address().replace("//", "//Aladdin:open%20sesame@");
    let basic = authorization(&user.with("HF_ENDPOINT", mirror), &server);
    assert_eq!(basic.unwrap(), "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==");
}

#[test]
fn credentials_do_not_follow_a_redirect_to_another_port_or_host() {
    let other_port = Server::start(hub).address();
    for elsewhere in [other_port, "http://localhost:PORT".to_owned()] {
        // As the proxy too, this server sees the requests to every origin.
        let server = Server::start(move |request| {
            let (_, port) = request.header("host").unwrap().split_once(':').unwrap();
            let origin = elsewhere.replace("PORT", port);
            match request.target.strip_prefix("/me/net/") {
                Some(rest) => Reply::status(307).with("location", format!("{origin}/us/{rest}")),
                None => hub(request),
            }
        });
        let with_password = server.address().replace("//", "//me:secret@");
        for (name, value) in [("HF_TOKEN", "secret"), ("HF_ENDPOINT", &with_password)] {
            let user = User::of(&server).with("HTTP_PROXY", server.address()).with(name, value);
            assert_eq!(user.fetch("weights.bin"), WEIGHTS);
            for request in server.take_requests() {
                let is_for_endpoint = request.target.starts_with("/me/net/");
                assert_eq!(
                    request.header("authorization").is_some(),
                    is_for_endpoint,
                    "{request:?}"
                );
            }
        }
    }
}

#[test]
fn no_message_shows_a_secret() {
    let server = Server::start(|request| {
        let quote = format!("{:?} is invalid", request.header("authorization"));
        Reply::status(401).with("x-error-message", quote)
    });
    let host = format!("127.0.0.1:{}", server.port);
    let cases = [
        ("HF_TOKEN", "secret".to_owned(), "check that your token is valid"),
        ("HF_TOKEN", "secret\u{7}".to_owned(), "control character"),
        ("HF_ENDPOINT", format!("http://me:secret@{host}"), "status 401"),
        ("HF_ENDPOINT", format!("http://{host}/secret@{host}"), "HF_ENDPOINT isn't an address"),
        ("HF_ENDPOINT", format!("me:secret@{host}"), "HF_ENDPOINT isn't an address"),
        ("HTTP_PROXY", format!("http://me:secret@{host}"), "status 401"),
        ("HTTP_PROXY", format!("gopher://me:secret@{host}"), "HTTP_PROXY isn't a proxy's address"),
    ];
    for (name, value, cause) in cases {
        let message = User::of(&server).with(name, value).fetch("config.json");
        assert_says(&message, cause);
        assert!(!message.contains("secret"), "{message}");
    }
}

#[test]
fn a_refusal_gives_its_cause_and_is_not_retried() {
    let cases = [
        (401, "GatedRepo", "the model is gated"),
        (403, "GatedRepo", "ask for access at https://huggingface.co/me/net"),
        (403, "", "if the model is gated"),
        (401, "RepoNotFound", "no such model"),
        (404, "RevisionNotFound", "no revision `main`"),
        (404, "EntryNotFound", "has no `config.json`"),
    ];
    for (status, code, cause) in cases {
        let server = Server::start(move |_| Reply::status(status).with("x-error-code", code));
        assert_says(&User::of(&server).fetch("config.json"), cause);
        assert_eq!(server.take_requests().len(), 1);
    }
}

/// The expected routes are those of `httpx`, through which Python's client makes its requests.
#[test]
fn the_proxy_is_chosen_as_in_python() {
    // Each server says its own name when it is asked for a file.
    let [direct, first, second] = ["direct", "first", "second"].map(|name| {
        Server::start(move |_| Reply::status(404).with("x-error-message", format!("<{name}>")))
    });
    let (http, other) = (&*first.address(), &*second.address());
    let socks = &*other.replace("http", "socks5");
    let by_name = &*direct.address().replace("127.0.0.1", "localhost");
    let by_subdomain = &*direct.address().replace("127.0.0.1", "hub.localhost");
    let with_port = &*format!("127.0.0.1:{}", direct.port);
    let cases: [(&[(&'static str, &str)], &str); 13] = [
        (&[("HTTP_PROXY", http), ("ALL_PROXY", socks)], "<first>"),
        (&[("HTTP_PROXY", &http["http://".len()..])], "<first>"),
        (&[("ALL_PROXY", socks), ("HF_ENDPOINT", by_name)], "<second>"),
        (&[("HTTPS_PROXY", http)], "<direct>"),
        (&[("HTTP_PROXY", http), ("http_proxy", other)], "<second>"),
        (&[("HTTP_PROXY", http), ("http_proxy", "")], "<direct>"),
        (&[("ALL_PROXY", http), ("NO_PROXY", "*")], "<direct>"),
        (&[("ALL_PROXY", http), ("NO_PROXY", "example.com, 127.0.0.0/8")], "<direct>"),
        (&[("ALL_PROXY", http), ("NO_PROXY", "128.0.0.0/8,127.0.0.1:1,::1")], "<first>"),
        (&[("ALL_PROXY", http), ("no_proxy", with_port)], "<direct>"),
        (&[("ALL_PROXY", http), ("NO_PROXY", "LOCALHOST"), ("HF_ENDPOINT", by_name)], "<direct>"),
        (
            &[("ALL_PROXY", http), ("NO_PROXY", "host,.localhost"), ("HF_ENDPOINT", by_name)],
            "<first>",
        ),
        (
            &[("ALL_PROXY", http), ("NO_PROXY", "b.localhost"), ("HF_ENDPOINT", by_subdomain)],
            "<first>",
        ),
    ];
    for (variables, route) in cases {
        let user =
            variables.iter().fold(User::of(&direct), |user, (name, value)| user.with(name, *value));
        let message = user.fetch("config.json");
        assert!(message.contains(route), "{variables:?}: {message}");
    }
}

#[test]
fn a_redirect_to_https_takes_the_proxy_for_https() {
    let proxy = Server::start(|_| Reply::status(400));
    let server = Server::start(|request| {
        redirect_to_storage(&format!(
            "https://{}/storage?signature=secret",
            request.header("host").unwrap()
        ))
    });
    let user = User::of(&server).with("HTTPS_PROXY", proxy.address().replace("//", "//me:secret@"));
    // The mock speaks no TLS, so the download fails once the tunnel is open.
    let message = user.with("HF_HUB_DOWNLOAD_TIMEOUT", "0.2").fetch("weights.bin");
    assert_says(&message, "through the proxy in HTTPS_PROXY");
    assert!(!message.contains("secret"), "{message}");
    assert_eq!(proxy.take_requests()[0].target, format!("127.0.0.1:{}", server.port));
}
