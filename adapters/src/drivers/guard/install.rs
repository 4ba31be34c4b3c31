//! Finds the guard in a sandbox, or puts it there, and tries it.

use std::sync::OnceLock;

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use sandgate_guard_protocol::{Installed, Presence, Probe};

use super::{Guest, Inside, Job};
use crate::{Ran, Refusal};

const SCRIPT: &str = include_str!("install.sh");
/// The script's exit code when the sandbox has no guard yet.
const NOT_THERE: i32 = 3;
const WHO: &str = r#"PATH=/usr/bin:/bin; printf '%s\n' "$(id -u)" "$HOME" "$PWD""#;

/// A fork, a restore or an image may have it already, and is then spared the upload.
pub async fn by_shell<G: Guest + ?Sized>(
    guest: &G,
    inside: &Inside<'_>,
    program: &'static [u8],
) -> Result<Presence, Refusal> {
    // A gateway has one guard for its whole life.
    static HASH: OnceLock<String> = OnceLock::new();
    let hash = HASH.get_or_init(|| hex::encode(digest(&SHA256, program)));
    let script = |input: &'static [u8]| {
        let argv = ["/bin/sh", "-c", SCRIPT, "sh", hash, &input.len().to_string(), guest.set_up_script()]
            .map(String::from)
            .into();
        guest.run(inside, Job { argv, input: Bytes::from_static(input), as_root: true })
    };
    let find_or_store = async {
        let found = script(&[]).await?;
        if found.exit_code == NOT_THERE { script(program).await } else { Ok(found) }
    };
    let default_user = async {
        if !guest.offers_root() {
            return Ok(None);
        }
        guest
            .run(inside, Job { argv: ["/bin/sh", "-c", WHO].map(String::from).into(), ..Job::default() })
            .await
            .map(Some)
    };
    let (ran, default_user) = futures_util::try_join!(find_or_store, default_user)?;

    let [installer, _, _, path, state, _] = ran.stdout.lines().collect::<Vec<_>>()[..] else {
        return Ok(missing(&ran));
    };
    let default_user = default_user.as_ref().unwrap_or(&ran);
    let [user, home, directory, ..] = default_user.stdout.lines().collect::<Vec<_>>()[..] else {
        return Ok(missing(default_user));
    };
    let user = (installer == "0" && user != "0").then(|| user.to_owned());
    Ok(presence(&ran, [path, state, home, directory], user))
}

/// `probed` is a run that ended with the guard's `probe`. `paths` are its own, its state's, the home and where
/// commands start.
pub fn presence(probed: &Ran, paths: [&str; 4], user: Option<String>) -> Presence {
    let probe = probed.stdout.lines().last().and_then(|line| serde_json::from_str(line).ok());
    let Some(Probe { mechanism, keeps_setuid }) = probe.filter(|_| probed.exit_code == 0) else {
        return missing(probed);
    };
    let [path, state, home, directory] = paths.map(String::from);
    Presence::Ready(Installed { path, state, mechanism, keeps_setuid, user, home, directory })
}

/// Whether a program in a provider's account of a command is the guard.
pub fn is_guard(path: &str) -> bool {
    path.ends_with("/sandgate-guard") || (path.contains("/.sandgate") && path.ends_with("/guard"))
}

pub(super) fn complaint(ran: &Ran) -> String {
    let said = if ran.stderr.trim().is_empty() { &ran.stdout } else { &ran.stderr };
    format!("{:.300}", said.trim().lines().last().unwrap_or("nothing was printed").replace(char::is_control, " "))
}

fn missing(ran: &Ran) -> Presence {
    Presence::Missing { why: format!("installing it ended with {} ({})", ran.exit_code, complaint(ran)) }
}
