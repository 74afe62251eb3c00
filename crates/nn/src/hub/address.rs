//! HTTP addresses. They never hold a password, and print as their origin alone, since the query of a
//! signed address is a secret too.

use std::fmt::{self, Display};

use ureq::http::Uri;

#[derive(Clone)]
pub(super) struct Address {
    pub(super) origin: Origin,
    /// The path, which starts with a slash and includes the query.
    path: String,
}

/// The part of an address that decides who may be given credentials.
#[derive(Clone, PartialEq)]
pub(super) struct Origin {
    pub(super) scheme: &'static str,
    /// The host in lower case. An IPv6 address keeps its brackets.
    pub(super) host: String,
    pub(super) port: u16,
}

const DEFAULT_PORTS: [(&str, u16); 2] = [("http", 80), ("https", 443)];

impl Address {
    /// Parses an absolute URL, and returns it with any `USER:PASSWORD` split off.
    pub(super) fn parse(text: &str) -> Option<(Self, Option<String>)> {
        let uri: Uri = text.parse().ok()?;
        let (scheme, default_port) =
            DEFAULT_PORTS.into_iter().find(|(scheme, _)| uri.scheme_str() == Some(scheme))?;
        let (authority, host) = (uri.authority()?.as_str(), uri.host()?);
        let (user_info, host_and_port) = authority.rsplit_once('@').unwrap_or(("", authority));
        let port = match host_and_port.strip_prefix(host)? {
            "" => default_port,
            _ => uri.port_u16()?,
        };
        let query = uri.query().map_or(String::new(), |query| format!("?{query}"));
        let address = Self {
            origin: Origin { scheme, host: host.to_ascii_lowercase(), port },
            path: format!("{}{query}", uri.path()),
        };
        Some((address, (!user_info.is_empty()).then(|| user_info.to_owned())))
    }

    /// The address of something in the folder that this one names.
    pub(super) fn child(&self, path: &str) -> Self {
        let path = format!("{}/{path}", self.path.trim_end_matches('/'));
        Self { origin: self.origin.clone(), path }
    }

    /// Resolves the `Location` header of a response, relative to this address.
    pub(super) fn follow(&self, location: &str) -> Option<Self> {
        let origin = &self.origin;
        let has_scheme = location.split(['/', '?']).next().is_some_and(|start| start.contains(':'));
        let absolute = if has_scheme {
            location.to_owned()
        } else if location.starts_with("//") {
            format!("{}:{location}", origin.scheme)
        } else if location.starts_with('/') {
            format!("{origin}{location}")
        } else {
            let (mut folder, mut rest) = (parent(self.path.split('?').next()?), location);
            while let Some(below) = rest.strip_prefix("../") {
                (folder, rest) = (parent(folder), below);
            }
            format!("{origin}{folder}/{}", rest.trim_start_matches("./"))
        };
        Some(Self::parse(&absolute)?.0)
    }

    /// Returns the full URL. Use it only in requests, never in messages, since it may hold a
    /// secret.
    pub(super) fn to_url(&self) -> String {
        format!("{}{}", self.origin, self.path)
    }
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { scheme, host, port } = self;
        if DEFAULT_PORTS.contains(&(scheme, *port)) {
            write!(f, "{scheme}://{host}")
        } else {
            write!(f, "{scheme}://{host}:{port}")
        }
    }
}
