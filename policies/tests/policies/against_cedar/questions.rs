//! Random questions, each also written out in Cedar's JSON by this file and with none of the engine's code.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cedar_policy::{Context, Entities, EntityUid, Request};
use rand::prelude::*;
use sandgate_policies::{
    Access, Agent, Auth, Connect, CreateSandbox, Exec, ExecCause, Operation, Question, Risk, Sandbox,
};
use serde_json::{Value, json};

const AGENTS: [&str; 2] = ["spiffe://test/a", "spiffe://test/b"];
/// A host and port, the domains that it is in, and whether the list `ok` covers it.
const HOSTS: [(&str, u16, &[&str], bool); 8] = [
    ("ok.test", 80, &["ok.test", "test"], true),
    ("wild.test", 443, &["wild.test", "test"], false),
    ("a.b.wild.test", 8080, &["a.b.wild.test", "b.wild.test", "wild.test", "test"], true),
    ("tls.test", 443, &["tls.test", "test"], true),
    ("tls.test", 80, &["tls.test", "test"], false),
    ("other.example", 443, &["other.example", "example"], false),
    ("192.0.2.7", 443, &[], true),
    ("192.0.2.200", 80, &[], false),
];

pub struct Case {
    pub question: Question,
    pub request: Request,
    pub entities: Entities,
}

/// An operation, its own part of the context, and its resource unless that is the sandbox.
struct Subject {
    operation: Operation,
    context: Value,
    resource: Option<Value>,
}

pub fn random(rng: &mut StdRng, action: &str) -> Case {
    let agents = AGENTS.map(|id| agent(rng, id));
    let (caller, owner) = (agents.choose(rng).unwrap().clone(), agents.choose(rng).unwrap().clone());
    let sandbox = Sandbox {
        id: pick(rng, ["one", "two"]).into(),
        owner: owner.id.clone(),
        template: pick(rng, ["base", "other"]).into(),
        tags: tags(rng),
        home: "/home/user".into(),
        marks: some_of(rng, ["tainted", "seen"]),
    };
    let mut question = Question {
        person: pick(rng, [None, Some("ada"), Some("bob")]).map(Into::into),
        provider: pick(rng, ["e2b", "modal"]).into(),
        account: pick(rng, ["main", "spare"]).into(),
        sandbox: Some(Arc::new(sandbox.clone())),
        owner: Some(owner),
        now: pick(rng, ["2029-12-31T23:59:59Z", "2030-01-01T00:00:00Z"]).parse().unwrap(),
        source_ip: pick(rng, ["192.0.2.1", "2001:db8::1"]).parse().unwrap(),
        auth: pick(rng, [Auth::X509, Auth::Jwt, Auth::StandIn]),
        approved: rng.random(),
        guarded: rng.random(),
        ..Question::new(caller, Vec::new())
    };
    let Subject { operation, mut context, resource } = subject(rng, action, &question, &sandbox);
    question.operations.push(operation);

    context["now"] = json!({ "__extn": { "fn": "datetime", "arg": question.now } });
    context["source_ip"] = json!({ "__extn": { "fn": "ip", "arg": question.source_ip } });
    context["auth"] = json!(question.auth);
    context["approved"] = json!(question.approved);
    context["person"] = json!(question.person.as_deref().unwrap_or(""));
    context["guarded"] = json!(question.guarded);
    let mut entities: Vec<_> = agents.iter().map(|agent| agent_entity(agent)).collect();
    entities.push(sandbox_entity(&question, &sandbox));
    entities.extend(resource);
    let uids = [uid("Agent", &question.agent.id), uid("Action", action), entities.last().unwrap()["uid"].clone()];
    let [principal, action, resource] = uids.map(|uid| EntityUid::from_json(uid).unwrap());
    let context = Context::from_json_value(context, None).unwrap();
    Case {
        question,
        request: Request::new(principal, action, resource, context, None).unwrap(),
        entities: Entities::from_json_value(entities.into(), None).unwrap(),
    }
}

fn subject(rng: &mut StdRng, action: &str, question: &Question, sandbox: &Sandbox) -> Subject {
    let (operation, context) = match action {
        "createSandbox" => return create(rng, question),
        "connect" => return connect(rng, sandbox),
        "manageProvider" => {
            let route = pick(rng, ["GET /templates", "POST /volumes"]);
            let attributes = json!({ "provider": question.provider, "account": question.account });
            let resource = Some(entity("Provider", &question.provider, attributes, Vec::new()));
            let operation = Operation::ManageProvider { route: route.into(), own: None };
            return Subject { operation, context: json!({ "route": route, "own": "" }), resource };
        }
        "exec" => exec(rng),
        "runCode" => {
            let (language, code) = (pick(rng, ["python", "r"]), pick(rng, ["import os", "1"]));
            let operation = Operation::RunCode { language: language.into(), code: code.into() };
            (operation, json!({ "language": language, "code": code }))
        }
        "sendInput" => {
            let bytes = pick(rng, [1, 100]);
            (Operation::SendInput { bytes }, json!({ "bytes": bytes }))
        }
        "readFile" => file(rng, Access::Read),
        "writeFile" => file(rng, Access::Write),
        "deleteFile" => file(rng, Access::Delete),
        "listFiles" => file(rng, Access::List),
        "exposePort" => {
            let port = pick(rng, [80, 443, 8080]);
            (Operation::ExposePort { port }, json!({ "port": port }))
        }
        "manageSandbox" => {
            let verb = pick(rng, ["pause", "resume"]);
            (Operation::ManageSandbox { verb: verb.into() }, json!({ "verb": verb }))
        }
        "snapshot" => (Operation::Snapshot, json!({})),
        "deleteSandbox" => (Operation::DeleteSandbox, json!({})),
        "inspect" => (Operation::Inspect, json!({})),
        _ => panic!("the differential test has no questions for {action}"),
    };
    Subject { operation, context, resource: None }
}

fn create(rng: &mut StdRng, question: &Question) -> Subject {
    let [ttl_seconds, cpus, memory_mib] = [(); 3].map(|()| pick(rng, [None, Some(2), Some(512)]));
    let create = CreateSandbox {
        template: pick(rng, ["base", "other"]).into(),
        template_owner: rng.random::<bool>().then(|| pick(rng, AGENTS).into()),
        ttl_seconds,
        cpus,
        memory_mib,
        gpu: pick(rng, [None, Some("any".into())]),
        gpu_count: None,
        region: pick(rng, [None, Some("eu".into())]),
        env_names: some_of(rng, ["A", "B"]),
        wants_internet: rng.random(),
    };
    let context = json!({
        "ttl_seconds": ttl_seconds.unwrap_or(0), "cpus": cpus.unwrap_or(0), "memory_mib": memory_mib.unwrap_or(0),
        "gpu": create.gpu.as_deref().unwrap_or(""), "region": create.region.as_deref().unwrap_or(""),
        "env_names": create.env_names, "wants_internet": create.wants_internet,
    });
    let mut attributes = json!({ "name": create.template, "provider": question.provider, "account": question.account });
    if let Some(owner) = &create.template_owner {
        attributes["owner"] = reference("Agent", owner);
    }
    let resource = Some(entity("Template", &create.template, attributes, Vec::new()));
    Subject { operation: Operation::CreateSandbox(create), context, resource }
}

fn exec(rng: &mut StdRng) -> (Operation, Value) {
    let (program, flags) = (pick(rng, ["a", "b", "c"]), some_of(rng, ["-x", "-y"]));
    let (user, cwd, interactive) = (pick(rng, ["root", "user"]), pick(rng, ["/srv", "/tmp"]), rng.random());
    let line = flags.iter().fold(program.to_owned(), |line, flag| format!("{line} {flag}"));
    let exec = Exec { user: Some(user.into()), cwd: Some(cwd.into()), interactive, ..Exec::line(&line) };
    let context = json!({
        "line": line, "command": line, "program": program, "flags": flags, "user": user, "cwd": cwd,
        "interactive": interactive, "stage": "command",
    });
    (Operation::Exec(exec), context)
}

fn file(rng: &mut StdRng, access: Access) -> (Operation, Value) {
    let paths = [("/etc/hosts", "/etc/hosts"), ("a.key", "/home/user/a.key"), ("/etc/../tmp/note", "/tmp/note")];
    let ((written, path), bytes) = (pick(rng, paths), pick(rng, [None, Some(100)]));
    let operation = Operation::File { access, path: written.into(), user: None, base: None, bytes };
    (operation, json!({ "path": path, "bytes": bytes.unwrap_or(0), "computed": false, "stage": "call", "program": "" }))
}

fn connect(rng: &mut StdRng, sandbox: &Sandbox) -> Subject {
    let (host, port, domains, is_listed) = pick(rng, HOSTS);
    let (scheme, method) = (pick(rng, ["http", "https"]), pick(rng, ["GET", "POST"]));
    let (path, query, programs) = (pick(rng, ["/a/b", "/c"]), pick(rng, ["x=1", "x=2"]), some_of(rng, ["pip", "git"]));
    let context = json!({
        "port": port, "scheme": scheme, "method": method, "path": path, "query": query, "programs": programs,
        "stage": "proxy", "sandbox": reference("Sandbox", &sandbox.id),
    });
    let connect = Connect {
        host: host.into(),
        port,
        scheme: Some(scheme.into()),
        method: Some(method.into()),
        path: Some(format!("{path}?{query}")),
        exec: Some(ExecCause { id: String::new(), programs }),
    };
    let parents = domains.iter().map(|domain| uid("Domain", domain)).chain(is_listed.then(|| uid("Allowlist", "ok")));
    let resource = Some(entity("Host", host, json!({}), parents.collect()));
    Subject { operation: Operation::Connect(connect), context, resource }
}

fn agent(rng: &mut StdRng, id: &str) -> Arc<Agent> {
    Arc::new(Agent {
        id: id.into(),
        owner: pick(rng, ["ops", "lab"]).into(),
        groups: some_of(rng, ["g", "h"]),
        risk: pick(rng, [Risk::Low, Risk::Medium, Risk::High]),
        tags: tags(rng),
    })
}

fn agent_entity(agent: &Agent) -> Value {
    let groups = agent.groups.iter().map(|group| uid("Group", group)).collect();
    let mut entity = entity("Agent", &agent.id, json!({ "owner": agent.owner, "risk": agent.risk }), groups);
    entity["tags"] = json!(agent.tags);
    entity
}

fn sandbox_entity(question: &Question, sandbox: &Sandbox) -> Value {
    let attributes = json!({
        "owner": reference("Agent", &sandbox.owner), "provider": question.provider, "account": question.account,
        "template": sandbox.template, "marks": sandbox.marks,
    });
    let mut entity = entity("Sandbox", &sandbox.id, attributes, Vec::new());
    entity["tags"] = json!(sandbox.tags);
    entity
}

fn entity(kind: &str, id: &str, attributes: Value, parents: Vec<Value>) -> Value {
    json!({ "uid": uid(kind, id), "attrs": attributes, "parents": parents })
}

fn uid(kind: &str, id: &str) -> Value {
    json!({ "type": kind, "id": id })
}

fn reference(kind: &str, id: &str) -> Value {
    json!({ "__entity": uid(kind, id) })
}

fn tags(rng: &mut StdRng) -> BTreeMap<String, String> {
    let (name, value) = pick(rng, [("env", "prod"), ("env", "test"), ("team", "prod")]);
    BTreeMap::from([(name.into(), value.into())])
}

fn some_of<const N: usize>(rng: &mut StdRng, all: [&str; N]) -> BTreeSet<String> {
    all.into_iter().filter(|_| rng.random()).map(Into::into).collect()
}

fn pick<T: Clone, const N: usize>(rng: &mut StdRng, choices: [T; N]) -> T {
    choices.choose(rng).unwrap().clone()
}
