//! The hosts that a command names.

use super::field::Field;
use super::programs::{Arguments, Role};
use super::state::ShellState;
use super::{Limit, Reader, ShellEffect};
use crate::host::split_port;

const PROXY_VARIABLES: [&str; 6] = ["http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"];

/// A host as written. What `Host::parse` refuses is decided as an unknown host.
struct Target {
    scheme: String,
    host: String,
    port: Option<u16>,
}

impl Reader<'_> {
    pub(super) fn hosts(&mut self, program: &str, arguments: &Arguments, state: &ShellState) -> Result<(), Limit> {
        if arguments.is(|entry| &entry.listens) {
            return Ok(());
        }
        let scheme = arguments.entries.iter().rev().find_map(|entry| entry.scheme.as_deref()).unwrap_or("http");
        let mut targets = Vec::new();
        for (role, Field { text, .. }) in &arguments.values {
            match role {
                Role::Url | Role::Host => targets.extend(Target::parse(text, scheme)),
                Role::Link | Role::ReadOrLink => targets.extend(link(text)),
                Role::UrlList => targets.extend(Target::parse(super::UNKNOWN_HOST, scheme)),
                Role::CopyFrom | Role::CopyTo if is_remote(text) => targets.extend(Target::remote(text)),
                Role::Proxy => targets.extend(text.split(',').filter_map(|hop| Target::parse(hop, scheme))),
                Role::Route => targets.extend(route(text)),
                _ => {}
            }
        }
        if !targets.is_empty() {
            for name in PROXY_VARIABLES.into_iter().filter(|name| state.variables.contains_key(*name)) {
                let value = state.get(name).map_or_else(|| Field::unknown(name, false), |value| Field::join(&value));
                targets.extend(Target::parse(&value.text, "http"));
            }
        }
        // A range such as 20-25 is decided by its ends. Port 0 stands for one that is not known.
        let ports = arguments.all(Role::Port).flat_map(|ports| ports.text.split('-'));
        let ports: Vec<u16> = ports.map(|port| port.parse().unwrap_or_else(|_| default_port(port))).collect();
        for target in targets {
            let own = [target.port.unwrap_or_else(|| default_port(&target.scheme))];
            for &port in if target.port.is_some() || ports.is_empty() { &own[..] } else { &ports } {
                self.spend(target.host.len())?;
                let (host, scheme) = (target.host.clone(), target.scheme.clone());
                self.record_effect(ShellEffect::Connect { host, port, scheme, program: program.into() })?;
            }
        }
        Ok(())
    }

    /// Notes a redirection to `/dev/tcp/host/port` or `/dev/udp/host/port`, if it is one.
    pub(super) fn socket(&mut self, target: &Field) -> Result<bool, Limit> {
        let parts = target.text.strip_prefix("/dev/").and_then(|rest| rest.split_once('/'));
        let Some((scheme @ ("tcp" | "udp"), address)) = parts else { return Ok(false) };
        let (host, port) = address.split_once('/').unwrap_or((address, ""));
        let port = port.parse().unwrap_or_else(|_| default_port(port));
        self.record_effect(ShellEffect::Connect {
            host: host.into(),
            port,
            scheme: scheme.into(),
            program: "bash".into(),
        })?;
        Ok(true)
    }
}

impl Target {
    /// Reads a URL, or a bare `[user@]host[:port][/path]`.
    fn parse(text: &str, default_scheme: &str) -> Option<Self> {
        let text = text.trim();
        let (scheme, rest) = split_scheme(text).unwrap_or((default_scheme, text));
        // The `git+https` of pip and npm.
        let scheme = scheme.rsplit('+').next().unwrap_or(scheme).to_ascii_lowercase();
        if text.is_empty() || matches!(scheme.as_str(), "file" | "unix") {
            return None;
        }
        let authority = rest.trim_start_matches('/').split(['/', '?', '#']).next().unwrap_or("");
        // Clients disagree on whether a backslash ends the host, so it is left in, and the host is unknown.
        let address = if authority.contains('\\') { "\\" } else { authority.rsplit('@').next().unwrap_or("") };
        let (host, port) = split_port(address);
        let port = port.filter(|port| !port.is_empty()).map(|port| port.parse().unwrap_or(0));
        Some(Self { scheme, host: host.into(), port })
    }

    /// Reads a URL, or the `[user@]host:path` of scp, rsync and git.
    fn remote(text: &str) -> Option<Self> {
        if text.contains("://") {
            return Self::parse(text, "ssh");
        }
        let (address, path) = text.split_once("]:").or_else(|| text.split_once(':'))?;
        let host = address.rsplit('@').next()?.trim_start_matches('[');
        Some(Self { scheme: if path.starts_with(':') { "rsync" } else { "ssh" }.into(), host: host.into(), port: None })
    }
}

fn split_scheme(text: &str) -> Option<(&str, &str)> {
    let is_scheme = |scheme: &str| scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte));
    text.split_once(":/").filter(|(scheme, _)| is_scheme(scheme))
}

/// Whether a word of scp or rsync is on another machine: it has a colon before any slash.
pub fn is_remote(text: &str) -> bool {
    text.split_once(':').is_some_and(|(host, _)| !host.is_empty() && !host.contains('/'))
}

/// The host in a word that may as well be a package, a branch or a path.
fn link(text: &str) -> Option<Target> {
    if let Some((before, _)) = text.split_once("://") {
        // The URL may follow a name, as in `name@https://…` or `name @ git+https://…`.
        let start = before.rfind(|c: char| !c.is_ascii_alphanumeric() && c != '+').map_or(0, |at| at + 1);
        return Target::parse(text.get(start..).unwrap_or(text), "https");
    }
    let (host, _) = text.split_once(':').filter(|_| is_remote(text))?;
    let forge = match host {
        "github" => "github.com",
        "gitlab" => "gitlab.com",
        "bitbucket" => "bitbucket.org",
        // A refspec such as `v1.2:main` has the same form as `host:path`, but a host ends in a letter or is an address.
        _ => {
            let is_name =
                host.rsplit_once('.').is_some_and(|(_, top)| top.len() > 1 && top.chars().all(char::is_alphabetic));
            let is_host = is_name
                || host.parse::<std::net::Ipv4Addr>().is_ok()
                || (host.contains('@') && !host.ends_with("@npm"));
            return Target::remote(text).filter(|_| is_host);
        }
    };
    Target::parse(forge, "https")
}

/// Where `--resolve host:port:address`, `--connect-to a:port:host:port` or `-L port:host:port` really leads.
fn route(text: &str) -> Vec<Target> {
    let mut in_brackets = false;
    let is_separator = |c: char| {
        in_brackets = (in_brackets || c == '[') && c != ']';
        !in_brackets && (c == ':' || c == ',')
    };
    let parts: Vec<_> = text.split(is_separator).collect();
    let port_at = |at: usize| parts.get(at).and_then(|part| part.parse::<u16>().ok());
    let first_port = (0..parts.len()).find_map(port_at);
    let first_host = usize::from(parts.len() > 2);
    let hosts =
        parts.iter().enumerate().skip(first_host).filter(|(at, host)| !host.is_empty() && port_at(*at).is_none());
    hosts
        .map(|(at, host)| Target { scheme: "tcp".into(), host: (*host).into(), port: port_at(at + 1).or(first_port) })
        .collect()
}

fn default_port(scheme: &str) -> u16 {
    match scheme {
        "http" | "ws" => 80,
        "https" | "wss" => 443,
        "ssh" | "scp" | "sftp" => 22,
        "ftp" => 21,
        "ftps" => 990,
        "telnet" => 23,
        "smtp" => 25,
        "rsync" => 873,
        "git" => 9418,
        _ if scheme.starts_with("socks") => 1080,
        _ => 0,
    }
}
