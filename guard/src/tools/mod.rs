//! Leads a command's tools to the egress proxy over TLS, and to its CA those that ignore the usual variables: Java with
//! its build tools, and wget.
//!
//! All of it is for convenience. A tool that is not led there reaches nothing, so a failure here is no reason to stop.

mod relay;
mod truststore;

use std::path::{Path, PathBuf};
use std::process::Command;

use sandgate_guard_protocol::Launch;

pub use self::relay::Relay;
use crate::port::Port;
use crate::settings::replace;

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];

/// Sets the command's variables. The relay, if there is one, has to be served for as long as the command runs.
pub fn configure(command: &mut Command, launch: &Launch) -> Option<Relay> {
    let variable = |name: &str| launch.env.get(name).cloned().or_else(|| std::env::var(name).ok());
    let proxy = variable("https_proxy")?;
    let own_address = || proxy.strip_prefix("http://")?.strip_suffix(&format!("@{}", launch.gateway));
    let by_name = || Some(proxy.strip_prefix("https://")?.rsplit_once('@')?.0).filter(|it| it.starts_with("exec:"));
    let credential = own_address().or_else(by_name)?;
    let trust = variable("SSL_CERT_FILE").zip(launch.state.as_deref());
    let derived = |name, make: fn(&str) -> Option<Vec<u8>>| {
        trust.as_ref().and_then(|(bundle, state)| derive(bundle, &Path::new(state).join(name), make))
    };
    if variable("SYSTEM_WGETRC").is_none() {
        command.envs(derived("wgetrc", wgetrc).map(|file| ("SYSTEM_WGETRC", file)));
    }

    let has_java = |path: String| std::env::split_paths(&path).any(|directory| directory.join("java").exists());
    let java = variable("JAVA_HOME").or_else(|| variable("PATH").filter(|path| has_java(path.clone())));
    let relay = Relay::bind(Port::of(launch), java.as_ref().map(|_| credential)).ok()?;
    for name in PROXY_VARIABLES.into_iter().filter(|name| variable(name).as_ref() == Some(&proxy)) {
        command.env(name, format!("http://{credential}@{}", relay.address));
    }
    if java.is_none() {
        return Some(relay);
    }
    let (host, port) = (relay.address.ip(), relay.address.port());
    let mut options = format!(
        "-Dhttp.proxyHost={host} -Dhttp.proxyPort={port} -Dhttps.proxyHost={host} -Dhttps.proxyPort={port} \
         -Daether.connector.http.useSystemProperties=true -Daether.transport.apache.useSystemProperties=true"
    );
    if let Some(store) = derived("truststore", truststore::of_bundle) {
        options += &format!(" -Djavax.net.ssl.trustStore={}", store.display());
    }
    // The last value of a property counts, so the command's own come after. Gradle's daemon would outlive the relay.
    for (name, ours) in [("JAVA_TOOL_OPTIONS", options.as_str()), ("GRADLE_OPTS", "-Dorg.gradle.daemon=false")] {
        command.env(name, format!("{ours} {}", variable(name).unwrap_or_default()).trim_end());
    }
    Some(relay)
}

/// A file that is made once for each bundle of CA certificates.
fn derive(bundle: &str, stem: &Path, make: fn(&str) -> Option<Vec<u8>>) -> Option<PathBuf> {
    let found = std::fs::metadata(bundle).ok().filter(std::fs::Metadata::is_file)?;
    let mut name = std::hash::DefaultHasher::new();
    std::hash::Hash::hash(&(bundle, found.len(), found.modified().ok()), &mut name);
    let path = PathBuf::from(format!("{}-{:x}", stem.display(), std::hash::Hasher::finish(&name)));
    if !path.exists() {
        replace(&path, &make(bundle)?).ok()?;
    }
    Some(path)
}

/// wget reads `SSL_CERT_FILE` only if it was built with OpenSSL.
fn wgetrc(bundle: &str) -> Option<Vec<u8>> {
    Some(format!("{}\nca_certificate = {bundle}\n", std::fs::read_to_string("/etc/wgetrc").unwrap_or_default()).into())
}
