//! Making sandboxes. One for code has no network. Any other has its template's, which is all or nothing.

use async_trait::async_trait;
use http::{Method, StatusCode};
use sandgate_policies::{CreateSandbox, Operation};
use serde_json::{Value, json};

use super::execute::LANGUAGE;
use super::{SANDBOXES, disguised, finish, id_of, runtime};
use crate::drivers::provision::{self, Created, Provision};
use crate::wire::json::{self, Object, Reply, answer, is_present, text};
use crate::wire::rest::{JsonRequest, api_request};
use crate::wire::{Response, encode, scoped};
use crate::{Call, Caller, Intent, Link, Network, NewSandbox, Refusal};

pub const TEMPLATES: &str = "sandboxEnvironmentTemplates";
/// The template that stands for Google's default shell.
pub const SHELL: &str = "shell";
const SHELL_CATEGORY: &str = "DEFAULT_CONTAINER_CATEGORY_SHELL_SANDBOX";
const TEMPLATE: &str = "sandboxEnvironmentTemplate";

/// The SDK makes a template for each shell sandbox. It is given one that exists only here, and the create makes the real one.
pub fn shell_template(request: JsonRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    let (account, is_create) = (caller.account()?, request.head.method == Method::POST);
    request.only_or_accepted(&account, &[], &["displayName", "defaultContainerEnvironment"])?;
    let asked = camel_case(request.get_or_default("defaultContainerEnvironment")?)?;
    if is_create && asked != json!({"defaultContainerCategory": SHELL_CATEGORY}) {
        return Err(Refusal::forbidden("only the default shell's template can be made through the gateway"));
    }
    let template = json!({"name": format!("{}/{TEMPLATES}/{SHELL}", account.option("runtime")?), "state": "ACTIVE"});
    let reply = if is_create { json!({"done": true, "response": template}) } else { template };
    Ok(Call::new(Operation::Inspect, async move |_| Ok(json::response(StatusCode::OK, &reply))))
}

pub fn sandbox(mut request: JsonRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    let account = caller.account()?;
    request.only_or_accepted(&account, &[], &["spec", "displayName", "description", "ttl", TEMPLATE])?;
    let spec = camel_case(request.get("spec")?.unwrap_or(json!({})))?;
    let template = request.get::<String>(TEMPLATE)?.and_then(|name| name.rsplit('/').next().map(str::to_owned));
    let kinds: Vec<_> = spec.as_object().into_iter().flat_map(Object::keys).map(String::as_str).collect();
    let language = match (kinds.as_slice(), &template, text(&spec, "/codeExecutionEnvironment/codeLanguage")) {
        (["codeExecutionEnvironment"], None, None | Some("LANGUAGE_UNSPECIFIED" | "LANGUAGE_PYTHON")) => "python",
        (["codeExecutionEnvironment"], None, Some("LANGUAGE_JAVASCRIPT")) => "javascript",
        ([] | ["shellEnvironment"], Some(_), _) => "",
        _ => return Err(Refusal::forbidden("a sandbox must be for Python or JavaScript code, or a template's shell")),
    };
    let seconds =
        |ttl: String| ttl.strip_suffix('s')?.parse::<f64>().ok().filter(|it| *it >= 0.0).map(|it| it.ceil() as u64);
    let ttl = request.get("ttl")?.map(|ttl| seconds(ttl).ok_or_else(|| Refusal::invalid("ttl must be like 3600s")));
    let is_large = text(&spec, "/codeExecutionEnvironment/machineConfig") == Some("MACHINE_CONFIG_VCPU4_RAM4GIB");
    let create = CreateSandbox {
        template: template.clone().unwrap_or(language.into()),
        ttl_seconds: ttl.transpose()?,
        cpus: is_large.then_some(4),
        memory_mib: is_large.then_some(4096),
        ..CreateSandbox::default()
    };
    let is_open = template.is_some() && caller.new_network(None)?.hosts.is_none();
    let new = NewSandbox {
        template: create.template.clone(),
        home: account.options.get("home").map_or("/workspace", String::as_str).to_owned(),
        secrets: [(LANGUAGE.to_owned(), language.to_owned())].into(),
        network: Network { hosts: (!is_open).then(Vec::new), ..Network::default() },
        ..NewSandbox::default()
    };
    let network = (template.as_deref() == Some(SHELL)).then(|| json!({"internetAccess": is_open}));
    request.body.extend((!kinds.is_empty()).then(|| ("spec".into(), spec.clone())));
    let intent = Intent { operations: vec![Operation::CreateSandbox(create)], network, ..Intent::default() };
    Ok(provision::call(intent, new, Create { body: request.body, template, is_open }))
}

struct Create {
    body: Object,
    template: Option<String>,
    is_open: bool,
}

#[async_trait]
impl Provision for Create {
    type Reply = Reply;

    async fn create(&mut self, link: &dyn Link) -> Result<Created<Reply>, Refusal> {
        if let Some(template) = &self.template {
            let name = match template.as_str() {
                SHELL => own_template(link, self.is_open).await?,
                _ => checked_template(link, template, self.is_open).await?,
            };
            self.body.insert(TEMPLATE.into(), name.into());
        }
        let path = format!("{}/{SANDBOXES}", runtime(link.account())?);
        let create = api_request(link, Method::POST, &path, Some(self.body.clone().into()))?;
        let mut reply = Reply::open(link.send(create).await?, &[]).await?;
        let Some(operation) = &mut reply.value else { return Ok(Created::Declined(reply.close())) };
        finish(link, operation).await?;
        Created::one(operation.get("response").and_then(id_of).map(str::to_owned), reply)
    }

    async fn answer(&self, _: &dyn Link, reply: Reply, _: &str) -> Result<Response, Refusal> {
        Ok(disguised(reply))
    }

    async fn delete(&self, link: &dyn Link, id: &str) -> Result<(), Refusal> {
        let path = format!("{}/{SANDBOXES}/{}", runtime(link.account())?, encode(id));
        provision::deleted(link.send(api_request(link, Method::DELETE, &path, None)?).await?).await
    }
}

/// The name of this agent's template for a shell, which is made once.
async fn own_template(link: &dyn Link, is_open: bool) -> Result<String, Refusal> {
    let (runtime, key) = (runtime(link.account())?, format!("template:{}", scoped(link.agent(), [u8::from(is_open)])));
    if let Some(claim) = link.sandboxes().lookup_name(&key).await?
        && let Some(template) = fetch(link, &claim.value).await?
        && (is_open || is_closed(&template))
    {
        return name_of(&template);
    }
    let template = json!({
        "displayName": "sandgate-shell",
        "defaultContainerEnvironment": {"defaultContainerCategory": SHELL_CATEGORY},
        "egressControlConfig": {"internetAccess": is_open},
    });
    let create = api_request(link, Method::POST, &format!("{runtime}/{TEMPLATES}"), Some(template))?;
    let mut operation = answer(link.send(create).await?).await?;
    finish(link, &mut operation).await?;
    let made = operation.get("response").unwrap_or(&Value::Null);
    link.sandboxes().claim_name(&key, id_of(made).unwrap_or_default()).await?;
    name_of(made)
}

/// The name of a template of the operator's.
async fn checked_template(link: &dyn Link, id: &str, may_be_open: bool) -> Result<String, Refusal> {
    let template = fetch(link, id).await?.ok_or_else(|| Refusal::invalid(format!("there is no template {id:.100}")))?;
    if !may_be_open && !is_closed(&template) {
        link.account().gap("network", "this template does not turn the network off, and Google takes no allowlist")?;
    }
    name_of(&template)
}

async fn fetch(link: &dyn Link, id: &str) -> Result<Option<Value>, Refusal> {
    if id.is_empty() || !id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) {
        return Ok(None);
    }
    let reply = link
        .send(api_request(link, Method::GET, &format!("{}/{TEMPLATES}/{id}", runtime(link.account())?), None)?)
        .await?;
    if reply.status() == StatusCode::NOT_FOUND { Ok(None) } else { answer(reply).await.map(Some) }
}

/// It says what egress it has, and has none. JSON from protobuf leaves a false out.
fn is_closed(template: &Value) -> bool {
    let egress = template.get("egressControlConfig").and_then(Value::as_object);
    egress.is_some_and(|egress| egress.values().all(|value| !is_present(value) || *value == false))
}

fn name_of(template: &Value) -> Result<String, Refusal> {
    text(template, "/name").map(str::to_owned).ok_or_else(|| Refusal::failed("the provider's template has no name"))
}

/// Google reads a field by either spelling, and its SDK sends both kinds.
fn camel_case(value: Value) -> Result<Value, Refusal> {
    let Value::Object(fields) = value else { return Ok(value) };
    let mut renamed = Object::new();
    for (name, value) in fields {
        let capital =
            |word: &str| word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect();
        let words =
            name.split('_').enumerate().map(|(index, word)| if index == 0 { word.to_owned() } else { capital(word) });
        if renamed.insert(words.collect(), camel_case(value)?).is_some() {
            return Err(Refusal::invalid(format!("the field {name:.50} is given in two spellings")));
        }
    }
    Ok(renamed.into())
}
