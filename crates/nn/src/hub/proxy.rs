//! Which proxy an address is reached through, by the rules of Python's `httpx`.
//!
//! `ureq`'s own rules differ: it prefers `ALL_PROXY`, ignores the scheme, and doesn't take a domain in
//! `NO_PROXY` to cover its subdomains.

use std::env;
use std::net::IpAddr;

use overdub_core::{Error, ErrorKind, Result};
use ureq::Proxy;

use super::address::Origin;

/// The proxy for this origin, and the name of the variable that sets it.
pub(super) fn choose(origin: &Origin) -> Result<Option<(String, Proxy)>> {
    let exceptions = variable("no").map(|(_, list)| list.to_lowercase()).unwrap_or_default();
    if exceptions.split(',').any(|exception| covers(exception.trim(), origin)) {
        return Ok(None);
    }
    let Some((name, address)) = variable(origin.scheme).or_else(|| variable("all")) else {
        return Ok(None);
    };
    // Python leaves it to a SOCKS 5 proxy to look up the host, which may be unknown on this side.
    match Proxy::new(&address.trim().replacen("socks5://", "socks5h://", 1)) {
        Ok(proxy) => Ok(Some((name, proxy))),
        // The value isn't shown, since it may hold a password.
        Err(_) => Err(Error::new(
            ErrorKind::Invalid,
            format!("{name} isn't a proxy's address, such as http://HOST:PORT"),
        )),
    }
}

/// The name and value of `PREFIX_proxy`. Lower case wins, even when it is set to nothing.
fn variable(prefix: &str) -> Option<(String, String)> {
    let name = format!("{prefix}_proxy");
    let mut spellings = [name.clone(), name.to_uppercase()].into_iter();
    let (name, value) = spellings.find_map(|name| Some((name.clone(), env::var(name).ok()?)))?;
    (!value.is_empty()).then_some((name, value))
}

/// Whether one entry of `NO_PROXY` covers this origin.
fn covers(exception: &str, origin: &Origin) -> bool {
    if exception == "*" {
        return true;
    }
    let (scheme, rest) = exception.split_once("://").unwrap_or(("all", exception));
    let (pattern, port) = match rest.rsplit_once(':') {
        // The colons in an IPv6 address don't start a port.
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(port)),
        _ => (rest, None),
    };
    let covers_host = match ip_address(&origin.host) {
        Some(address) => network_contains(pattern, address).unwrap_or(false),
        None => {
            let domain = pattern.trim_start_matches(['*', '.']);
            origin.host == pattern || origin.host.ends_with(&format!(".{domain}"))
        }
    };
    covers_host
        && ["all", origin.scheme].contains(&scheme)
        && port.is_none_or(|port| port.parse() == Ok(origin.port))
}

fn ip_address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

/// Returns whether `network`, written `ADDRESS` or `ADDRESS/BITS`, contains the address. Returns
/// `None` if it has neither form.
fn network_contains(network: &str, address: IpAddr) -> Option<bool> {
    let Some((base, bits)) = network.split_once('/') else {
        return Some(ip_address(network)? == address);
    };
    let shared_bits = match (ip_address(base)?, address) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return Some(false),
    };
    Some(shared_bits >= bits.parse().ok()?)
}
