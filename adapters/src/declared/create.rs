//! The route that makes a sandbox, and the network rules that it carries.

use async_trait::async_trait;
use http::request::Parts;
use sandgate_policies::Operation;
use serde_json::{Value, json};

use super::Declared;
use super::call::Forward;
use super::definition::Action;
use super::reading::Reading;
use crate::drivers::firewall::{Firewall, Rules};
use crate::drivers::provision::{self, Created, Provision};
use crate::wire::Response;
use crate::wire::json::{self, Reply};
use crate::{Account, Call, Caller, Intent, Link, Network, NetworkRequest, NewSandbox, Refusal};

pub fn call(
    mut forward: Forward,
    operations: Vec<Operation>,
    mut sandbox: NewSandbox,
    caller: &dyn Caller,
) -> Result<Call, Refusal> {
    let reading = &mut forward.reading;
    let mut intent = Intent::from(operations);
    if reading.route.fields.contains_key("allowed_hosts") {
        let rules = Rules::for_new(AllowedHosts, Some(reading.get("allowed_hosts")?), caller)?;
        if let Some(hosts) = &rules.rendered {
            reading.put("allowed_hosts", hosts.clone());
            intent = rules.intent(intent.operations);
        }
        sandbox.network = rules.network;
    } else {
        caller.new_network(Some(NetworkRequest::default()))?.unenforced(&*caller.account()?)?;
    }
    sandbox.template = reading.get("template")?.unwrap_or("default".into());
    sandbox.env = reading.env()?;
    let Forward { adapter, reading, head, .. } = forward;
    Ok(provision::call(intent, sandbox, Create { adapter, reading, head }))
}

/// A list of the only hosts that a sandbox may reach. Without it, the network is open.
struct AllowedHosts;

impl Firewall for AllowedHosts {
    type Settings = Option<Vec<String>>;
    type Rendered = Option<Value>;

    fn parse(&self, hosts: Self::Settings, _: &Account) -> Result<NetworkRequest, Refusal> {
        Ok(NetworkRequest {
            only: hosts.map(|hosts| NetworkRequest::patterns(&hosts)).transpose()?,
            except: Vec::new(),
        })
    }

    fn render(&self, network: &Network, account: &Account) -> Result<Option<Value>, Refusal> {
        Ok(network.firewall(account)?.map(|hosts| json!(hosts)))
    }

    fn record(hosts: &Option<Value>) -> Value {
        json!({"allowed_hosts": hosts})
    }
}

struct Create {
    adapter: Declared,
    reading: Reading,
    head: Parts,
}

#[async_trait]
impl Provision for Create {
    type Reply = Reply;

    async fn create(&mut self, link: &dyn Link) -> Result<Created<Reply>, Refusal> {
        let reply = Reply::open(self.send(link, self.reading.clone()).await?, &[]).await?;
        let Some(made) = &reply.value else { return Ok(Created::Declined(reply.close())) };
        let id = self.reading.route.fields.get("sandbox").and_then(|place| place.find(made.as_object()?)?.as_str());
        Created::one(id.map(str::to_owned), reply)
    }

    async fn answer(&self, _: &dyn Link, reply: Reply, _: &str) -> Result<Response, Refusal> {
        Ok(reply.edited(|made| json::hide(made, &self.reading.route.hide)))
    }

    async fn delete(&self, link: &dyn Link, id: &str) -> Result<(), Refusal> {
        let mut routes = self.adapter.1.iter().filter(|route| route.action == Action::DeleteSandbox);
        let delete = routes.find_map(|route| Reading::about(route.clone(), id));
        let delete =
            delete.ok_or_else(|| Refusal::failed("the adapter has no route that deletes a sandbox by its id"))?;
        provision::deleted(self.send(link, delete).await?).await
    }
}

impl Create {
    async fn send(&self, link: &dyn Link, reading: Reading) -> Result<Response, Refusal> {
        let mut forward =
            Forward { adapter: self.adapter.clone(), reading, head: self.head.clone(), upload: None, archive: None };
        forward.exchange(link).await
    }
}
