//! The hub's protocol: a HEAD for a file's metadata, a GET for its bytes, and what the answers mean.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use overdub_core::{Error, ErrorKind, Result, ensure};
use percent_encoding::percent_decode_str;
use ureq::http::{HeaderValue, Method, Request};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::address::{Address, Origin};
use super::contents::{Checksum, Metadata};
use super::failure::{Failure, Outcome};
use super::{is_commit, is_hash, proxy, settings};

pub(super) type Response = ureq::http::Response<Body>;

const MAX_REDIRECTS: usize = 20;
/// A host that hasn't accepted a connection within this time is unreachable, and not merely slow.
const MAX_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// One file of a model, at a branch, a tag or a commit.
#[derive(Clone, Copy)]
pub(super) struct RemoteFile<'a> {
    pub(super) model: &'a str,
    pub(super) revision: &'a str,
    pub(super) name: &'a str,
}

pub(super) struct Client {
    agent: Agent,
    endpoint: Address,
    /// An `Authorization` header's scheme and secret. They go to the endpoint's origin alone.
    credentials: Option<(&'static str, String)>,
    pub(super) metadata_timeout: Duration,
    pub(super) download_timeout: Duration,
}

impl Client {
    pub(super) fn from_environment() -> Result<Self> {
        // The value isn't shown, since it may hold a password.
        let bad_endpoint =
            || Error::new(ErrorKind::Invalid, "HF_ENDPOINT isn't an address, such as https://HOST");
        // A slash in a password would make the part before it look like the host.
        let (endpoint, user_info) = Address::parse(settings::endpoint().trim())
            .filter(|(endpoint, _)| !endpoint.to_url().contains('@'))
            .ok_or_else(bad_endpoint)?;
        let credentials = match user_info {
            Some(user_info) => Some(("Basic", basic_secret(&user_info))),
            None => settings::token()?.map(|token| ("Bearer", token)),
        };
        ensure!(
            credentials.as_ref().is_none_or(|(_, secret)| HeaderValue::from_str(secret).is_ok()),
            Invalid,
            "the access token holds a control character; copy it again"
        );
        // Redirects are followed here, because each hop has its own proxy and credentials.
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("overdub/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0);
        Ok(Self {
            agent: config.build().into(),
            endpoint,
            credentials,
            metadata_timeout: settings::timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: settings::timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }

    pub(super) fn origin(&self) -> &Origin {
        &self.endpoint.origin
    }

    /// Asks once for a file's commit, checksum and size.
    pub(super) fn metadata(&self, file: RemoteFile<'_>, timeout: Duration) -> Outcome<Metadata> {
        let (mut address, mut commit) = (self.address(file), None);
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(Method::HEAD, &address, timeout, 0, file)?;
            commit = header(&response, "x-repo-commit").map(str::to_owned).or(commit);
            let Some(next) = redirection(&response, &address)? else {
                return self.read_metadata(&response, commit, file);
            };
            // A renamed model redirects before it names a commit, and is followed. The redirect to a
            // storage server is not, because the ETags there aren't the files' checksums.
            let leads_to_storage = header(&response, "x-linked-etag").is_some()
                || (commit.is_some() && next.origin != address.origin);
            // A checksum that arrived unencrypted would prove nothing.
            let drops_encryption = address.origin.scheme == "https" && next.origin.scheme == "http";
            if leads_to_storage || drops_encryption {
                return self.read_metadata(&response, commit, file);
            }
            address = next;
        }
        Err(self.redirect_loop(file))
    }

    /// Asks once for a file's bytes from `start` on. The server may send them all instead.
    pub(super) fn contents(&self, file: RemoteFile<'_>, start: u64) -> Outcome<Response> {
        let mut address = self.address(file);
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(Method::GET, &address, self.download_timeout, start, file)?;
            match redirection(&response, &address)? {
                Some(next) => address = next,
                None => return Ok(response),
            }
        }
        Err(self.redirect_loop(file))
    }

    fn address(&self, RemoteFile { model, revision, name }: RemoteFile<'_>) -> Address {
        self.endpoint.child(&format!("{model}/resolve/{}/{name}", revision.replace('/', "%2F")))
    }

    /// Makes one request. A status that reports an error becomes a failure.
    fn send(
        &self,
        method: Method,
        address: &Address,
        timeout: Duration,
        start: u64,
        file: RemoteFile<'_>,
    ) -> Outcome<Response> {
        let mut request = Request::builder().method(method).uri(address.to_url());
        if let Some((scheme, secret)) = &self.credentials
            && address.origin == self.endpoint.origin
        {
            request = request.header("authorization", format!("{scheme} {secret}"));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let (variable, proxy) = proxy::choose(&address.origin)?.unzip();
        let route = variable.map_or(String::new(), |name| format!(" through the proxy in {name}"));
        let describe = |error: &dyn std::error::Error| {
            format!("`{}` couldn't be fetched from {}{route} ({error})", file.name, address.origin)
        };
        let request = request.body(()).map_err(|error| Failure::fatal(describe(&error)))?;
        let connect_timeout = Some(timeout.min(MAX_CONNECT_TIMEOUT));
        let request = (self.agent.configure_request(request))
            .proxy(proxy)
            .timeout_resolve(connect_timeout)
            .timeout_connect(connect_timeout)
            .timeout_per_write(Some(timeout))
            .timeout_recv_response(Some(timeout))
            .timeout_per_read(Some(timeout))
            .build();
        let response =
            self.agent.run(request).map_err(|error| Failure::Connection(describe(&error)))?;
        match response.status().as_u16() {
            ..400 => Ok(response),
            // The caller starts again when its range is refused.
            416 if start > 0 => Ok(response),
            _ => Err(self.refusal(&response, &address.origin, file)),
        }
    }

    fn read_metadata(
        &self,
        response: &Response,
        commit: Option<String>,
        RemoteFile { revision, name, .. }: RemoteFile<'_>,
    ) -> Outcome<Metadata> {
        let origin = self.origin();
        let Some(commit) = commit.filter(|commit| is_commit(commit)) else {
            return Err(Failure::fatal(format!(
                "the answer from {origin} for `{name}` names no commit, so it isn't the hub's; \
                 check HF_ENDPOINT, and whether the network shows a sign-in page"
            )));
        };
        if is_hash(revision) && !commit.eq_ignore_ascii_case(revision) {
            return Err(Failure::fatal(format!(
                "{origin} offers `{name}` from commit {commit}, and not from {revision}"
            )));
        }
        let etag = header(response, "x-linked-etag").or(header(response, "etag"));
        // A redirect's `Content-Length` is the length of its own body, and not of the file.
        let length = header(response, "content-length").filter(|_| response.status().is_success());
        let size = header(response, "x-linked-size").or(length).and_then(|size| size.parse().ok());
        // Some servers declare 0 in every answer to a HEAD.
        let size = size.filter(|&size| size > 0);
        Ok(Metadata { commit, checksum: etag.and_then(Checksum::parse), size })
    }

    /// Converts an error status from `origin` into a failure that advises the user.
    fn refusal(&self, response: &Response, origin: &Origin, file: RemoteFile<'_>) -> Failure {
        let RemoteFile { model, revision, name } = file;
        let status = response.status().as_u16();
        let mut detail = format!("status {status}");
        if let Some(message) = header(response, "x-error-message") {
            detail = format!("{detail}: {}", self.redacted(message));
        }
        let token_advice = match self.credentials {
            Some(_) => "check that your token is valid, and may read it",
            None => "set HF_TOKEN to a token that may read it",
        };
        let is_endpoint = origin == self.origin();
        match (status, header(response, "x-error-code")) {
            (_, Some("GatedRepo")) => Failure::fatal(format!(
                "the model is gated ({detail}); ask for access at https://huggingface.co/{model}, \
                 and {token_advice}"
            )),
            (_, Some("RevisionNotFound")) => Failure::fatal(format!(
                "{origin} has no revision `{revision}` of it ({detail}); check the revision, or \
                 delete the model's `refs` from the cache if they pin a commit that is gone"
            )),
            (408 | 429 | 500.., _) => Failure::Busy(
                format!("{origin} can't serve `{name}` now ({detail})"),
                requested_wait(response),
            ),
            // The hub answers alike for a private model and for one that doesn't exist.
            (_, Some("RepoNotFound")) | (401, _) if is_endpoint => Failure::fatal(format!(
                "{origin} shows no such model ({detail}); check the name, or if the model is \
                 private or gated, {token_advice}"
            )),
            (403, _) if is_endpoint => Failure::fatal(format!(
                "{origin} forbids `{name}` ({detail}); if the model is gated, ask for access on \
                 its page, and {token_advice}"
            )),
            (404, _) => Failure::NotFound(format!(
                "{origin} has no `{name}` for it ({detail}); check the name"
            )),
            _ => Failure::fatal(format!("{origin} refused to send `{name}` ({detail})")),
        }
    }

    /// Masks our secret in a server's message, which might quote the request.
    fn redacted(&self, text: &str) -> String {
        match &self.credentials {
            Some((_, secret)) => text.replace(secret, "***"),
            None => text.to_owned(),
        }
    }

    fn redirect_loop(&self, RemoteFile { name, .. }: RemoteFile<'_>) -> Failure {
        let origin = self.origin();
        Failure::fatal(format!("{origin} redirected `{name}` more than {MAX_REDIRECTS} times"))
    }
}

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// An address's `USER:PASSWORD`, as HTTP's Basic scheme sends it.
fn basic_secret(user_info: &str) -> String {
    let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
    BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&format!("{user}:{password}"))))
}

/// Returns the redirect target of the response to `address`, or `None` if it isn't a redirect.
fn redirection(response: &Response, address: &Address) -> Outcome<Option<Address>> {
    if !response.status().is_redirection() {
        return Ok(None);
    }
    match header(response, "location").and_then(|location| address.follow(location)) {
        Some(next) => Ok(Some(next)),
        None => Err(Failure::fatal(format!("{} redirects to no HTTP address", address.origin))),
    }
}

/// The wait in `Retry-After: 55`, or in the hub's own `RateLimit: "resolvers";r=0;t=55`.
fn requested_wait(response: &Response) -> Option<Duration> {
    let until_reset = || {
        let fields = Vec::from_iter(header(response, "ratelimit")?.split(';').map(str::trim));
        let is_used_up = fields.contains(&"r=0");
        fields.iter().find_map(|field| field.strip_prefix("t=")).filter(|_| is_used_up)
    };
    let seconds = until_reset().or(header(response, "retry-after"))?;
    seconds.parse().ok().map(Duration::from_secs)
}
