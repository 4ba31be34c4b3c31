//! Roles that are limited to some agents, and the record of those who govern, through the admin listener's own service.

use std::net::Ipv4Addr;
use std::sync::Arc;

use http_body_util::BodyExt;
use sandgate::admin::Service;
use sandgate::jobs::Jobs;
use sandgate::net::Peer;
use sandgate_adapters::wire::{encode, full};
use sandgate_policies::Verdict;
use serde_json::{Value, json};

use crate::rig::{Reply, Rig, eventually};

const PEOPLE: [(&str, &str); 5] = [
    ("admin", "'admin'"),
    ("lead", "'team-lead', 'a', 'gpu', 'ops'"),
    ("member", "'a'"),
    ("approver", "'approver', 'ops'"),
    ("auditor", "'auditor'"),
];
const RULES: &str = r#"
    @id("ops") @approval("ops") forbid (principal, action == Action::"exec", resource) when { context.program == "deploy" };
    @id("dba") @approval("dba") forbid (principal, action == Action::"exec", resource) when { context.program == "migrate" };
    @id("tagged") permit (principal, action == Action::"manageProvider", resource) when { principal.hasTag("trusted") };
    @id("named") permit (principal == Agent::"spiffe://corp.test/chosen", action == Action::"manageProvider", resource);"#;

struct Company {
    rig: Rig,
    service: Service,
    _jobs: Jobs,
}

impl Company {
    /// It has the teams `a` and `b`, and the built-in roles unless `roles` has some.
    async fn new(roles: &str) -> Self {
        let token = |(name, groups)| {
            format!("admin.tokens.{name} = {{ value = {{ file = '{name}' }}, groups = [{groups}] }}\n")
        };
        let own_roles = if roles.is_empty() { "" } else { "admin.roles = 'roles.cedar'" };
        let settings = format!(
            "approvals.hold = '0s'\nadmin.listen = '127.0.0.1:0'\nadmin.longest_token = '1h'\n{}{own_roles}",
            PEOPLE.map(token).concat()
        );
        let tokens = PEOPLE.map(|(name, _)| (name, format!("{name:-<32}")));
        let mut files = vec![
            ("policies/teams.toml", "[a]\n[b]"),
            ("policies/organisation.toml", "groups = ['gpu']"),
            ("policies/own.cedar", RULES),
            ("roles.cedar", roles),
        ];
        files.extend(tokens.iter().map(|(name, token)| (*name, token.as_str())));
        let (rig, mut jobs) = (Rig::with_files(&settings, &files).await, Jobs::default());
        let service = Service::open(&rig.gateway, &mut jobs).await.unwrap();
        Self { rig, service, _jobs: jobs }
    }

    async fn send(&self, person: &str, method: &str, path: &str, body: Value) -> Reply {
        let request = http::Request::builder().method(method).uri(path).header("content-type", "application/json");
        let request = request.header("authorization", format!("Bearer {person:-<32}")).body(full(body.to_string()));
        let peer = Arc::new(Peer::at(Ipv4Addr::LOCALHOST.into()));
        let (head, body) = self.service.clone().handle(request.unwrap(), peer).await.into_parts();
        let text = String::from_utf8_lossy(&body.collect().await.unwrap().to_bytes()).into_owned();
        Reply { status: head.status.as_u16(), text }
    }

    async fn get(&self, person: &str, path: &str) -> Reply {
        self.rig.gateway.records.audit.flush().await.unwrap();
        self.send(person, "GET", path, Value::Null).await
    }

    /// One field of each item, a page of one at a time.
    async fn list(&self, person: &str, path: &str, field: &str) -> Vec<String> {
        let (mut found, mut after) = (Vec::new(), String::new());
        loop {
            let page = self.get(person, &format!("{path}limit=1{after}")).await.json();
            found.push(page["items"][0][field].as_str().unwrap().trim_start_matches("spiffe://corp.test/").to_owned());
            let Some(next) = page["next"].as_str() else { return found };
            after = format!("&after={}", encode(next));
        }
    }
}

fn path(name: &str, rest: &str) -> String {
    format!("/v1/agents/{}{rest}", encode(&format!("spiffe://corp.test/{name}")))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lead_reads_all_about_one_team_and_nothing_about_another() {
    let company = Company::new("").await;
    let rig = &company.rig;
    rig.member("fleet", &["b"]).await;
    company.send("admin", "PUT", &path("fleet/*", ""), json!({"groups": ["a"]})).await.json();
    let (own, other) = (rig.stranger("fleet/1").create().await, rig.member("fleet/moved", &["b"]).await.create().await);
    for line in ["deploy", "migrate", "echo"] {
        own.exec(&format!("{line} ours")).await;
        other.exec(&format!("{line} theirs")).await;
    }
    let theirs = rig.last_call().await.record.id;

    assert_eq!(company.list("lead", "/v1/agents?", "id").await, ["fleet/*"]);
    assert_eq!(company.list("lead", "/v1/sandboxes?", "owner").await, ["fleet/1"]);
    assert_eq!(
        company.list("lead", "/v1/audit/calls?action=exec&", "summary").await,
        ["echo ours", "migrate ours", "deploy ours"]
    );
    assert_eq!(company.list("lead", "/v1/approvals?", "summary").await, ["migrate ours", "deploy ours"]);
    assert_eq!(company.list("approver", "/v1/approvals?", "summary").await, ["deploy theirs", "deploy ours"]);
    assert_eq!(company.list("auditor", "/v1/approvals?", "summary").await.len(), 4);

    let timeline = format!("reports/timeline?sandbox={}", other.id);
    let searches = [&format!("calls?id={theirs}"), "calls?group=b", "calls?text=theirs", &timeline];
    let whole =
        ["exports/jsonl", "exports/csv", "exports/ocsf", "reports/overview", "reports/activity.html", "reports/access"];
    for route in searches.into_iter().chain(whole) {
        let shows_theirs = async |person| {
            let reply = company.get(person, &format!("/v1/audit/{route}")).await;
            assert_eq!(reply.status, 200, "{route}: {reply:?}");
            reply.text.contains("fleet/moved") || reply.text.contains("echo theirs")
        };
        assert_eq!([shows_theirs("auditor").await, shows_theirs("lead").await], [true, false], "{route}");
    }
    assert_eq!(company.get("lead", &format!("/v1/audit/calls/{theirs}/draft")).await.status, 404);
    for route in
        ["/v1/audit/exports/proof", "/v1/audit/reports/evidence", "/v1/audit/verification", &path("fleet/moved", "")]
    {
        assert_eq!(
            [company.get("lead", route).await.status, company.get("auditor", route).await.status],
            [403, 200],
            "{route}"
        );
    }
    for person in ["approver", "member"] {
        assert_eq!(company.get(person, "/v1/audit/calls").await.status, 403);
    }
    let trial = json!({"exec": "ls", "agent": "spiffe://corp.test/fleet/moved"});
    assert_eq!(company.send("lead", "POST", "/v1/policies/checks", trial).await.status, 403);

    let requests = company.list("approver", "/v1/approvals?", "id").await;
    for (request, status) in requests.iter().zip([403, 200]) {
        assert_eq!(
            company.send("lead", "POST", &format!("/v1/approvals/{request}/approve"), json!({})).await.status,
            status
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_is_checked_before_and_after() {
    let by_group = r#"permit (principal in Group::"admin", action, resource);
        permit (principal in Group::"team-lead", action == Action::"manageAgents", resource is Agent) when { resource.groups.contains("a") };"#;
    for roles in ["", by_group] {
        let company = Company::new(roles).await;
        let usual = json!({"groups": ["a"], "templates": ["base"], "expires": "2099-01-01T00:00:00Z"});
        company.send("admin", "PUT", &path("own", ""), usual.clone()).await.json();
        company.rig.member("other", &["b"]).await;
        for (name, change, refusal) in [
            ("own", json!({"groups": ["a", "gpu"]}), "manageAgents for the group gpu"),
            ("own", json!({"groups": ["b"]}), "as this change would leave it"),
            ("own", json!({"risk": "low"}), "lower its risk"),
            ("own", json!({"tags": {"trusted": "yes"}}), "change a tag"),
            ("own", json!({"templates": []}), "add to its templates"),
            ("own", json!({"expires": null}), "put off its expiry"),
            ("other", json!({}), "manageAgents for this agent"),
            ("*", json!({}), "enrol a new fleet"),
            ("chosen", json!({}), "register an id that"),
            ("own", json!({"risk": "high", "purpose": "new", "tags": {"cost-centre": "7"}}), ""),
            ("new", json!({}), ""),
        ] {
            let mut profile = usual.clone();
            profile.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
            let before = company.rig.gateway.records.registry.agents();
            for (method, rest) in [("POST", "/checks"), ("PUT", "")] {
                assert_eq!(company.rig.gateway.records.registry.agents(), before);
                let reply = company.send("lead", method, &path(name, rest), profile.clone()).await;
                assert!(
                    reply.status == if refusal.is_empty() { 200 } else { 403 } && reply.text.contains(refusal),
                    "{change}: {reply:?}"
                );
            }
            assert_eq!(company.rig.gateway.records.registry.agents() == before, !refusal.is_empty());
        }
        let misspelt = company.send("admin", "PUT", &path("own", ""), json!({"groups": ["A"]})).await;
        assert!(misspelt.status == 400 && misspelt.text.contains("did you mean `a`?"), "{misspelt:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_credential_is_limited_in_life_person_and_hosts() {
    let company = Company::new("").await;
    for (name, groups) in [("own", &["a"][..]), ("shared", &["a", "b"])] {
        company.rig.member(name, groups).await;
    }
    for (person, name, kind, asked, status) in [
        ("lead", "own", "/tokens", json!({"ttl_seconds": 3600}), 200),
        ("admin", "own", "/tokens", json!({"ttl_seconds": 3601}), 400),
        ("lead", "own", "/tokens", json!({"ttl_seconds": 60, "person": "ceo"}), 403),
        ("admin", "own", "/tokens", json!({"ttl_seconds": 60, "person": "ceo"}), 200),
        ("lead", "shared", "/tokens", json!({"ttl_seconds": 60}), 403),
        ("lead", "shared", "/suspend", json!({}), 200),
        ("lead", "own", "/certificates", json!({"ttl_seconds": 60}), 200),
        ("lead", "own", "/certificates", json!({"ttl_seconds": 60, "hosts": ["gateway.test"]}), 403),
    ] {
        assert_eq!(
            company.send(person, "POST", &path(name, kind), asked.clone()).await.status,
            status,
            "{person} {name} {asked}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_forbid_takes_agents_out_of_a_right_on_the_gateway() {
    let roles = r#"permit (principal in Group::"auditor", action, resource is Gateway);
        forbid (principal, action, resource is Agent) when { resource.groups.contains("b") };"#;
    let company = Company::new(roles).await;
    for team in ["a", "b"] {
        company.rig.member(team, &[team]).await;
    }
    assert_eq!(company.list("auditor", "/v1/agents?", "id").await, ["a"]);
    assert_eq!(company.get("auditor", "/v1/audit/exports/proof").await.status, 403);
}

#[tokio::test(flavor = "multi_thread")]
async fn sign_ins_exports_refused_reads_and_roles_are_on_record_and_people_are_reviewed() {
    let roles = r#"permit (principal in Group::"auditor", action in [Action::"readAudit", Action::"readRegistry", Action::"readPolicies"], resource);
        permit (principal in Group::"team-lead", action == Action::"suspendAgents", resource is Agent) when { resource.groups.contains("a") };"#;
    let company = Company::new(roles).await;
    let rig = &company.rig;
    for team in ["a", "b"] {
        rig.member(team, &[team]).await;
    }
    for _ in 0..3 {
        assert_eq!(company.get("member", "/v1/audit/calls").await.status, 403);
        assert_eq!(company.get("intruder", "/v1/audit/calls").await.status, 401);
    }
    company.get("auditor", "/v1/audit/exports/csv?group=a").await;
    company.send("auditor", "POST", "/auth/session", Value::Null).await.json();
    let told = async |action| -> Vec<_> {
        let records = rig.records(action).await.into_iter();
        records.map(|it| format!("{} {} {}", it.decision, it.person.unwrap_or_default(), it.summary)).collect()
    };
    let sign_ins = [
        "allow member by token, from 127.0.0.1",
        "deny  from 127.0.0.1",
        "allow auditor by token, from 127.0.0.1",
        "allow auditor a browser's session, by token, from 127.0.0.1",
    ];
    assert_eq!(told("signIn").await, sign_ins);
    assert_eq!(told("readAudit").await, ["deny member GET /v1/audit/calls"]);
    assert!(matches!(&told("exportAudit").await[..], [only] if only.starts_with("allow auditor csv, group a, until ")));

    let review = company.get("auditor", "/v1/audit/reports/access").await.json();
    let rights = |name: &str| {
        review["tables"][1]["rows"].as_array().unwrap().iter().find(|row| row[0] == name).unwrap()[5].clone()
    };
    assert_eq!(rights("auditor"), json!(["readRegistry", "readAudit", "readPolicies"]));
    assert_eq!([rights("lead"), rights("member")], [json!(["suspendAgents (1 of 2 agents)"]), json!([])]);

    rig.write("roles.cedar", "permit (");
    let has = async |verdict, text: &str| {
        let records = rig.records("loadRoles").await;
        records.iter().any(|it| it.decision == verdict && format!("{} {:?}", it.summary, it.reason).contains(text))
    };
    eventually("the refusal is on record", async || has(Verdict::Deny, "roles.cedar:1").await).await;
    rig.write("roles.cedar", r#"permit (principal == Person::"member", action, resource);"#);
    eventually("the change is on record", async || has(Verdict::Allow, r#"Person::"member""#).await).await;
    assert_eq!(company.get("member", "/v1/audit/calls").await.status, 200);
}
