//! Where programs take a secret: in an option, as an operand, or on their standard input.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::LazyLock;

use super::words::Word;
use crate::assignment::{Strength, has, is_secret_name, looks_generated, strength};

/// How an option gives its secret.
#[derive(Clone, Copy)]
enum Form {
    /// `-p X` or `-pX`.
    Value,
    /// Only `-pX`. Alone, the option asks for it.
    Attached,
    /// `-u user:X`, with this sign.
    After(char),
    Cookies,
}

/// Programs, a word that has to follow them if there is one, their options, and the form.
const OPTIONS: &[(&str, &str, &str, Form)] = &[
    (
        "mysql mysqldump mysqladmin mysqlimport mysqlshow mysqlcheck mysqlpump mysqlsh mariadb mariadb-dump",
        "",
        "-p",
        Form::Attached,
    ),
    ("7z 7za 7zr 7zz rar unrar", "", "-p -hp", Form::Attached),
    (
        "sshpass mongo mongosh mongodump mongorestore mongoexport mongoimport mongostat cqlsh cypher-shell",
        "",
        "-p",
        Form::Value,
    ),
    ("useradd usermod groupadd rabbitmqadmin beeline rdesktop evil-winrm wsk mc jf", "", "-p", Form::Value),
    ("docker podman buildah skopeo nerdctl helm oc az cf oras crane fly argocd", "login", "-p", Form::Value),
    ("redis-cli valkey-cli keydb-cli redis-benchmark", "", "-a", Form::Value),
    ("ldapsearch ldapadd ldapmodify ldapdelete ldapwhoami ldapcompare ldappasswd", "", "-w", Form::Value),
    ("ldappasswd slappasswd", "", "-s -a", Form::Value),
    ("zip unzip zipcloak sqlcmd bcp osql isql tsql ipmitool mosquitto_pub mosquitto_sub", "", "-P", Form::Value),
    ("ssh-keygen", "", "-N -P", Form::Value),
    ("plink pscp psftp", "", "-pw", Form::Value),
    ("twine", "upload", "-p", Form::Value),
    ("security", "", "-w -p -P", Form::Value),
    ("snmpwalk snmpget snmpset snmpbulkwalk", "", "-c -A -X", Form::Value),
    ("openssl", "", "-k -K -hmac", Form::Value),
    ("openssl", "", "-pass -passin -passout -password", Form::After(':')),
    ("keytool jarsigner", "", "-srcstorepass -deststorepass -new", Form::Value),
    ("influx", "", "-t", Form::Value),
    ("dotnet nuget", "push", "-k", Form::Value),
    ("gh", "secret", "-b --body", Form::Value),
    ("az aws", "secret SecureString", "--value", Form::Value),
    ("curl", "", "-u -U -E --user --proxy-user --cert", Form::After(':')),
    ("http https xh", "", "-a --auth", Form::After(':')),
    ("etcdctl skopeo podman buildah", "", "--user --creds --src-creds --dest-creds", Form::After(':')),
    ("ab", "", "-A -P", Form::After(':')),
    ("smbclient rpcclient smbget smbcacls net winexe", "", "-U --user", Form::After('%')),
    ("lftp", "", "-u", Form::After(',')),
    ("curl", "", "-b --cookie", Form::Cookies),
];

/// Programs, a word that has to follow them, and which operand after that is the secret.
const OPERANDS: &[(&str, &str, usize)] = &[
    ("vault bao", "login unseal", 1),
    ("redis-cli valkey-cli", "auth", 1),
    ("mysqladmin nmcli", "password", 1),
    ("rabbitmqctl", "add_user change_password authenticate_user", 2),
    ("htpasswd mosquitto_passwd", "-b -bc -cb -bB -Bb -Bbc -bcB -cbB -bBc", 3),
    ("htpasswd", "-nb -bn -nbB -Bbn -bnB -nBb", 2),
    ("wpa_passphrase", "", 2),
    ("ngrok", "authtoken add-authtoken", 1),
    ("wandb", "login", 1),
    ("cargo", "login", 1),
    ("mc", "set", 4),
    ("openssl", "passwd", 1),
];

/// These take `user/password@database`.
const ORACLE: &str = "sqlplus expdp impdp rman sqlldr";
/// Whatever is piped into these is a secret.
const READERS: &str = "chpasswd passwd smbpasswd kinit su cryptsetup vncpasswd";
/// These ask for a secret on the terminal.
const PROMPTERS: &str =
    "sudo doas ssh scp sftp ssh-add ssh-keygen read gpg openssl mysql mariadb psql login ftp telnet";
/// After one of these, a secret's name is followed by its value.
const SETTERS: [&str; 7] = ["set", "config", "setenv", "setx", "env", "add", "put"];

/// Most words are none of these, and are spared the tables.
static PROGRAMS: LazyLock<HashSet<&str>> = LazyLock::new(|| {
    let lists = OPTIONS.iter().map(|(names, ..)| *names).chain(OPERANDS.iter().map(|(names, ..)| *names));
    lists.chain([ORACLE]).flat_map(|names| names.split(' ')).collect()
});

/// Whether the program is known to ask for a secret on the terminal.
pub fn may_prompt(program: &str) -> bool {
    has(READERS, program) || has(PROMPTERS, program)
}

pub fn secrets(text: &str, command: &[Word], feeder: &[Word], found: &mut Vec<Range<usize>>) {
    let words: Vec<_> = command.iter().map(|word| text.get(word.clone()).unwrap_or_default()).collect();
    let value_at = |at: usize| command.get(at).filter(|_| words.get(at).is_some_and(|it| is_operand(it))).cloned();
    let is_setter = |word: &&str| SETTERS.iter().any(|setter| setter.eq_ignore_ascii_case(word));
    for (at, word) in words.iter().enumerate() {
        let previous = words.iter().take(at).rev().take(2);
        let is_named = word.starts_with('-') || previous.into_iter().any(is_setter);
        let name = is_named.then(|| word.rsplit(':').next()).flatten().filter(|name| !name.contains(['=', ' ', '/']));
        let is_generated = || words.get(at + 1).is_some_and(|next| looks_generated(next.as_bytes()));
        match name.and_then(strength) {
            None => {}
            _ if is_openssl_source(words.get(at + 1)) => {}
            Some(Strength::Hint) if !is_generated() => {}
            Some(_) if !is_switch(word) => found.extend(value_at(at + 1)),
            _ => {}
        }
    }
    // A program can stand behind any wrapper, such as `sudo` or `docker exec`. Few commands have more words before it.
    for (at, word) in words.iter().enumerate().take(24) {
        let program = word.rsplit('/').next().unwrap_or_default();
        let is_name = (2..=20).contains(&program.len())
            && program.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it));
        if !is_name || !PROGRAMS.contains(program.to_ascii_lowercase().as_str()) {
            continue;
        }
        let (words, command) = (words.get(at + 1..).unwrap_or_default(), command.get(at + 1..).unwrap_or_default());
        of_program(text, program, words, command, found);
    }
    if (!feeder.is_empty() || words.contains(&"<<<")) && reads_secret(&words) {
        let piped =
            feeder.split_first().filter(|(first, _)| has("echo printf yes", text.get((*first).clone()).unwrap_or("")));
        let is_text =
            |word: &&Word| text.get((*word).clone()).is_some_and(|it| is_operand(it) && !it.starts_with("%s"));
        found.extend(piped.into_iter().flat_map(|(_, rest)| rest).filter(is_text).cloned());
        found.extend(words.iter().position(|word| *word == "<<<").and_then(|at| value_at(at + 1)));
    }
}

fn of_program(text: &str, program: &str, words: &[&str], places: &[Word], found: &mut Vec<Range<usize>>) {
    let after = |needed: &str| match needed {
        "" => Some(0),
        _ => words.iter().position(|word| has(needed, word)).map(|at| at + 1),
    };
    for (_, _, options, form) in
        OPTIONS.iter().filter(|(names, needed, ..)| has(names, program) && after(needed).is_some())
    {
        // Only an option's first use: a later one is the wrapped program's, as in `sshpass -p X ssh -p 22`.
        let given = options.split(' ').filter_map(|option| value_of(option, *form, words, places));
        for value in given {
            let spelled = text.get(value.clone()).unwrap_or_default();
            match form {
                Form::Value | Form::Attached => found.push(value),
                Form::After(_) if is_openssl_source(Some(&spelled)) && !spelled.starts_with("pass:") => {}
                Form::After(sign) => found.extend(spelled.find(*sign).map(|at| value.start + at + 1..value.end)),
                Form::Cookies => found.extend(cookie_values(text, value)),
            }
        }
    }
    for (_, needed, number) in OPERANDS.iter().filter(|(names, ..)| has(names, program)) {
        let operands = words.iter().zip(places).skip(after(needed).unwrap_or(words.len()));
        let operand = operands.filter(|(word, _)| is_operand(word)).nth(number - 1);
        found.extend(operand.filter(|(word, _)| !word.starts_with("username=")).map(|(_, place)| place.clone()));
    }
    if has(ORACLE, program)
        && let Some((login, place)) = words.iter().zip(places).find(|(word, _)| is_operand(word))
        && let Some((user, rest)) = login.split_once('/')
    {
        let start = place.start + user.len() + 1;
        found.push(start..start + rest.rfind('@').unwrap_or(rest.len()));
    }
}

fn value_of(option: &str, form: Form, words: &[&str], places: &[Word]) -> Option<Word> {
    let letter = option.strip_prefix('-').filter(|letter| letter.len() == 1);
    words.iter().zip(places).enumerate().find_map(|(at, (word, place))| {
        // As in `curl -su`. Other programs have long options with one dash.
        let ends_cluster = matches!(form, Form::After(_) | Form::Cookies)
            && word.strip_prefix('-').is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_alphabetic()))
            && letter.is_some_and(|letter| word.ends_with(letter));
        let rest = if ends_cluster { "" } else { word.strip_prefix(option)? };
        match (rest, form) {
            ("", Form::Attached) => None,
            ("", _) => places.get(at + 1).filter(|_| words.get(at + 1).is_some_and(|it| is_operand(it))).cloned(),
            _ if rest.starts_with('=') => Some(place.start + option.len() + 1..place.end),
            // A word of lowercase letters may be another option, such as `openssl -key`.
            (_, Form::Value) if rest.len() < 8 && rest.bytes().all(|byte| byte.is_ascii_lowercase()) => None,
            _ => (letter.is_some() || matches!(form, Form::Attached)).then(|| place.start + option.len()..place.end),
        }
    })
}

fn is_operand(word: &str) -> bool {
    !word.is_empty() && !word.starts_with(['-', '<', '>'])
}

/// An option that names a secret and takes no value.
fn is_switch(option: &str) -> bool {
    let first = option.trim_start_matches('-').split(['-', '_']).next().unwrap_or_default();
    option.starts_with('-') && has("no with without ask use show skip print reset stdin", first)
}

fn is_openssl_source(word: Option<&&str>) -> bool {
    word.and_then(|word| word.split_once(':')).is_some_and(|(source, _)| has("pass env file fd", source))
}

fn reads_secret(words: &[&str]) -> bool {
    let uses = |word: &str| words.contains(&word);
    let takes_input = |word: &&str| {
        let name = word.strip_suffix("-stdin").or(word.strip_suffix("-fd")).or(word.strip_prefix("--with-"));
        word.starts_with("--") && name.is_some_and(is_secret_name)
    };
    words.iter().take(4).any(|word| has(READERS, word.rsplit('/').next().unwrap_or_default()))
        || words.iter().any(takes_input)
        || (uses("sudo") && words.iter().any(|word| has("-S -kS -Sk -Sv --stdin", word) && *word != "-s"))
        || words.iter().take(4).skip(1).any(|word| has("login secret secrets", word))
}

/// The values in `a=1; b=2`.
pub fn cookie_values(text: &str, list: Range<usize>) -> Vec<Range<usize>> {
    let (mut values, mut at) = (Vec::new(), list.start);
    for cookie in text.get(list).unwrap_or_default().split(';') {
        if let Some((name, value)) = cookie.split_once('=') {
            let start = at + name.len() + 1;
            values.push(start..start + value.find(' ').unwrap_or(value.len()));
        }
        at += cookie.len() + 1;
    }
    values
}
