//! A create's `HostConfig`, which is where a container can be given its host.

use sandgate_policies::Operation;
use serde_json::Value;

use crate::wire::json::{Object, field, is_truthy, text_at};
use crate::{Account, Refusal, publish};

/// These can only limit a container, or matter only inside it.
const HARMLESS: [&str; 35] = [
    "AutoRemove",
    "BlkioDeviceReadBps",
    "BlkioDeviceReadIOps",
    "BlkioDeviceWriteBps",
    "BlkioDeviceWriteIOps",
    "BlkioWeight",
    "BlkioWeightDevice",
    "CapDrop",
    "ConsoleSize",
    "ContainerIDFile",
    "CpuCount",
    "CpuPercent",
    "CpuPeriod",
    "CpuQuota",
    "CpuShares",
    "CpusetCpus",
    "CpusetMems",
    "DnsOptions",
    "DnsSearch",
    "GroupAdd",
    "IOMaximumBandwidth",
    "IOMaximumIOps",
    "Init",
    "KernelMemory",
    "Memory",
    "MemoryReservation",
    "MemorySwap",
    "MemorySwappiness",
    "NanoCpus",
    "PidsLimit",
    "ReadonlyRootfs",
    "RestartPolicy",
    "ShmSize",
    "Tmpfs",
    "Ulimits",
];

/// These need policy's leave, except for the values beside them.
const GUARDED: [(&str, &[&str]); 27] = [
    ("Annotations", &[]),
    ("CapAdd", &[]),
    ("Cgroup", &[]),
    ("CgroupParent", &[]),
    ("CgroupnsMode", &["private"]),
    ("CpuRealtimePeriod", &[]),
    ("CpuRealtimeRuntime", &[]),
    ("DeviceCgroupRules", &[]),
    ("DeviceRequests", &[]),
    ("Devices", &[]),
    ("Dns", &[]),
    ("ExtraHosts", &[]),
    ("IpcMode", &["none", "private"]),
    ("Isolation", &["default"]),
    ("Links", &[]),
    ("NetworkMode", &["bridge", "default", "none"]),
    ("OomKillDisable", &[]),
    ("OomScoreAdj", &[]),
    ("PidMode", &[]),
    ("Privileged", &[]),
    ("Runtime", &[]),
    ("SecurityOpt", &["no-new-privileges", "no-new-privileges:true", "no-new-privileges=true"]),
    ("StorageOpt", &[]),
    ("Sysctls", &[]),
    ("UTSMode", &[]),
    ("UsernsMode", &[]),
    ("VolumesFrom", &[]),
];

const MOUNT: [&str; 6] = ["Consistency", "ReadOnly", "Source", "Target", "TmpfsOptions", "Type"];

/// What policy has to grant for this configuration.
pub fn needs(config: &mut Object, account: &Account) -> Result<Vec<Operation>, Refusal> {
    // An empty list of these lifts the engine's own.
    let lifts = |name: &str| matches!(name, "MaskedPaths" | "ReadonlyPaths");
    // Clients send every field that they know. The engine reads names in any letter case, so no zero may pass unread.
    config.retain(|name, value| {
        HARMLESS.contains(&name.as_str()) || is_nonzero(value) || lifts(name) && !value.is_null()
    });
    let (mut wanted, mut ports) = (Vec::new(), Vec::new());
    for (name, value) in config.iter().filter(|(name, _)| !HARMLESS.contains(&name.as_str())) {
        match (name.as_str(), GUARDED.iter().find(|(guarded, _)| guarded == name)) {
            (_, Some((_, usual))) => wanted.extend(guarded(name, value, usual)?),
            _ if lifts(name) => wanted.push(name.clone()),
            ("Binds", _) => {
                for bind in field::<Vec<String>>(config, name)?.unwrap_or_default() {
                    wanted.extend(bound(&bind)?);
                }
            }
            ("Mounts", _) => {
                for mount in field::<Vec<Object>>(config, name)?.unwrap_or_default() {
                    wanted.extend(mounted(&mount, account)?);
                }
            }
            ("LogConfig", _) => {
                let log = field::<Object>(config, name)?.unwrap_or_default();
                only(&log, "LogConfig.", &["Type", "Config"], account)?;
                let driver = field::<String>(&log, "Type")?.unwrap_or_default();
                // Other drivers send a container's output to an address, as the engine's default may with options.
                let is_default = driver.is_empty() && !log.get("Config").is_some_and(is_nonzero);
                if !is_default && !["json-file", "local", "none"].contains(&driver.as_str()) {
                    wanted.push(format!("LogConfig {driver}").trim_end().to_owned());
                }
            }
            ("PortBindings", _) => {
                for port in field::<Object>(config, name)?.unwrap_or_default().keys() {
                    let number = port.split('/').next().and_then(|number| number.parse().ok());
                    let port = number.ok_or_else(|| Refusal::invalid("a published port is not a number"))?;
                    ports.push(port);
                }
            }
            ("PublishAllPorts", _) => wanted.push(name.clone()),
            _ => account.unknown_field(&format!("HostConfig.{name}"))?,
        }
    }
    let routes = wanted.into_iter().map(|what| crate::account_wide(&format!("create with {what}")));
    Ok(routes.chain(publish(ports)).collect())
}

/// Whether a field holds anything but Go's zero.
pub fn is_nonzero(value: &Value) -> bool {
    is_truthy(value) && *value != 0
}

/// The field's name, followed by each of its values that is text.
fn guarded(name: &str, value: &Value, usual: &[&str]) -> Result<Vec<String>, Refusal> {
    let mut wanted = Vec::new();
    for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
        match value {
            Value::String(text) if usual.contains(&text.as_str()) => {}
            Value::String(text) => wanted.push(format!("{name} {text}")),
            Value::Object(device) if name == "Devices" => {
                let known = ["CgroupPermissions", "PathInContainer", "PathOnHost"];
                if !device.keys().all(|key| known.contains(&key.as_str())) {
                    return Err(Refusal::invalid("a device has a field that is unknown to this gateway"));
                }
                wanted.push(format!("Devices {}", host_path(text_at(value, "/PathOnHost"))?));
            }
            _ => wanted.push(name.to_owned()),
        }
    }
    Ok(wanted)
}

/// `SOURCE:TARGET[:OPTIONS]`. A target alone is a new volume of the container's own.
fn bound(bind: &str) -> Result<Option<String>, Refusal> {
    let (source, options) = match bind.split(':').collect::<Vec<_>>().as_slice() {
        [_] => return Ok(None),
        [source, _] | [source, _, "rw"] => (*source, ""),
        [source, _, options] => (*source, *options),
        _ => return Err(Refusal::invalid("a bind is not SOURCE:TARGET[:OPTIONS]")),
    };
    // Other options relabel the host's files, or share mounts with it.
    share(source.starts_with('/'), source, options == "ro").map(Some)
}

fn mounted(mount: &Object, account: &Account) -> Result<Option<String>, Refusal> {
    only(mount, "Mounts.", &MOUNT, account)?;
    let (source, read_only) = (field::<String>(mount, "Source")?.unwrap_or_default(), field(mount, "ReadOnly")?);
    match field::<String>(mount, "Type")?.unwrap_or_default().as_str() {
        "tmpfs" => Ok(None),
        "volume" if source.is_empty() => Ok(None),
        kind @ ("bind" | "volume") => share(kind == "bind", &source, read_only == Some(true)).map(Some),
        kind => account.unknown_field(&format!("Mounts.Type={kind}")).map(|()| None),
    }
}

fn share(is_bind: bool, source: &str, read_only: bool) -> Result<String, Refusal> {
    let access = if read_only { "read-only " } else { "" };
    Ok(if is_bind { format!("{access}bind {}", host_path(source)?) } else { format!("{access}volume {source}") })
}

/// In the one spelling that rules are written for.
fn host_path(path: &str) -> Result<String, Refusal> {
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    if !path.starts_with('/') || parts.contains(&"..") {
        return Err(Refusal::invalid("a path on the host has to be absolute, with no `..`"));
    }
    Ok(format!("/{}", parts.join("/")))
}

/// Even a zero counts here: `readonly` would overwrite `ReadOnly`.
fn only(object: &Object, prefix: &str, known: &[&str], account: &Account) -> Result<(), Refusal> {
    let mut unknown = object.iter().filter(|(name, value)| !known.contains(&name.as_str()) && !value.is_null());
    unknown.try_for_each(|(name, _)| account.unknown_field(&format!("{prefix}{name}")))
}
