//! Calling a hook: finding the pod to dial and its credentials, and running the steps.

mod http;

use std::sync::atomic::{AtomicUsize, Ordering};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use kube::{Resource, core::ApiResource};
use serde_json::Value;
use spread_core::{
    api::marks,
    hook::{About, Hook, Request, Step, address},
    objects::{Endpoint, Id},
};
use spread_shared::cluster::{Client, Error};
use tokio::sync::Semaphore;

use self::http::{Line, Tls};
use super::Env;

/// Calls at once in the whole process, which also bounds the memory that replies take.
const CONCURRENT_CALLS: usize = 128;

/// Of a Service's pods, in one call to every one.
const CONCURRENT_PODS: usize = 4;

pub struct Caller {
    allow_loopback: bool,
    cluster_domain: String,
    calls: Semaphore,
    /// A Service's pods take turns, so that one that hangs is not the only one to be asked.
    turn: AtomicUsize,
}

impl Caller {
    pub fn new(allow_loopback: bool, cluster_domain: String) -> Self {
        Self {
            allow_loopback,
            cluster_domain,
            calls: Semaphore::new(CONCURRENT_CALLS),
            turn: AtomicUsize::new(0),
        }
    }
}

/// One attempt at a list of steps.
pub struct Call<'a> {
    pub hook: &'a Hook,
    pub steps: &'a [Step],
    /// Read afresh.
    pub pod: &'a Endpoint,
    pub unit: &'a str,
    pub peers: &'a [Endpoint],
    /// The variables that the kind adds.
    pub more: &'a (dyn Fn(&str) -> Option<Result<Value, String>> + Sync),
}

/// Why an attempt stopped. It holds nothing that was sent or received.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Failure {
    pub step: Option<usize>,
    pub status: Option<u16>,
    /// Whether the pod answered as expected, only not yet with the reply that is awaited.
    pub is_pending: bool,
    pub message: String,
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self { message, ..Self::default() }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        error.to_string().into()
    }
}

impl Call<'_> {
    pub async fn run(&self, env: &Env) -> Result<(), Failure> {
        let result = self.attempt(env).await;
        let outcome = result.as_ref().map_or_else(
            |failure| if failure.is_pending { "pending" } else { "failed" },
            |()| "ok",
        );
        env.metrics.hook_calls.get_or_create(&[("outcome", outcome)]).inc();
        result
    }

    async fn attempt(&self, env: &Env) -> Result<(), Failure> {
        let _permit = env.hooks.calls.acquire().await;
        let Self { hook, pod, unit, peers, .. } = *self;
        let about = About { hook, pod, unit, peers, cluster_domain: &env.hooks.cluster_domain };
        let mut runs = Vec::new();
        for line in self.lines(env).await? {
            runs.push(self.run_steps(env, about, line));
        }
        // One that fails keeps no other from being told.
        let results: Vec<_> = stream::iter(runs).buffered(CONCURRENT_PODS).collect().await;
        results.into_iter().collect()
    }

    async fn run_steps(&self, env: &Env, about: About<'_>, line: Line) -> Result<(), Failure> {
        for (i, step) in self.steps.iter().enumerate() {
            let failure = |status, why: String| Failure {
                step: Some(i),
                status,
                is_pending: false,
                message: format!("step {i}: {why}"),
            };
            let request = Request::new(step, &|name| {
                (self.more)(name).unwrap_or_else(|| about.variable(name))
            });
            let request =
                request.map_err(|(field, why)| failure(None, format!("{field}: {why}")))?;
            // A former leader's call could cross its successor's.
            env.client()?;
            let (status, reply) = line.send(&request).await.map_err(|why| failure(None, why))?;
            if !request.accepts(status, &reply) {
                // A refusal that was hoped to mean something else is still a refusal.
                let is_pending = request.expects(status) && status < 400;
                let why = if is_pending {
                    "the reply does not match yet".into()
                } else {
                    format!("the answer was HTTP {status}")
                };
                return Err(Failure { is_pending, ..failure(Some(status), why) });
            }
        }
        Ok(())
    }

    /// One to each pod that is called.
    async fn lines(&self, env: &Env) -> Result<Vec<Line>, Failure> {
        let (client, namespace) = (env.client()?, &self.pod.id.namespace);
        let mut called = match &self.hook.service {
            Some(service) => behind(client, &Id::new(namespace, service)).await?,
            None => vec![self.pod.clone()],
        };
        if self.hook.service.is_some() {
            // One that is unready for a moment would come back without having been told.
            called.retain(|pod| pod.is_ready() || self.hook.every_pod);
        }
        if !self.hook.every_pod && called.len() > 1 {
            // The pod that is being drained may stop answering.
            called.retain(|other| other.uid != self.pod.uid);
            let turn = env.hooks.turn.fetch_add(1, Ordering::Relaxed) % called.len();
            called = vec![called.swap_remove(turn)];
        }
        let addresses =
            called.iter().map(|pod| address(pod, &self.hook.port, env.hooks.allow_loopback));
        let addresses: Vec<_> = addresses.collect::<Result<_, _>>()?;
        let (mut trust, mut credentials) = (None, None);
        if let Some(tls) = &self.hook.tls {
            let trusted =
                named::<ConfigMap>(client, &Id::new(namespace, &tls.ca_config_map)).await?;
            let found = Tls::new(
                trusted["data"]["ca.crt"].as_str().unwrap_or_default(),
                tls.server_name.clone(),
            );
            trust = Some(found.ok_or_else(|| {
                format!("ConfigMap {} has no certificate in ca.crt", tls.ca_config_map)
            })?);
        }
        if let Some(name) = &self.hook.auth_secret {
            let secret = named::<Secret>(client, &Id::new(namespace, name)).await?;
            credentials =
                Some(authorization(&secret).map_err(|why| format!("Secret {name} {why}"))?);
        }
        let line =
            |address| Line { address, tls: trust.clone(), authorization: credentials.clone() };
        Ok(addresses.into_iter().map(line).collect())
    }
}

/// The running pods that a Service selects, if any is ready. Its own addresses could lead anywhere.
pub async fn behind(client: &Client, service: &Id) -> Result<Vec<Endpoint>, Failure> {
    let manifest = named::<Service>(client, service).await?;
    let selector = manifest["spec"]["selector"].as_object().into_iter().flatten();
    let selector: Vec<_> =
        selector.filter_map(|(key, value)| Some(format!("{key}={}", value.as_str()?))).collect();
    if selector.is_empty() {
        return Err(format!("Service {} has no selector", service.name).into());
    }
    let mut pods: Vec<Endpoint> =
        client.list(&Client::pod_resource(), &service.namespace, &selector.join(",")).await?;
    pods.retain(|pod| pod.is_ready() || (pod.is_active() && pod.has_started));
    if !pods.iter().any(|pod| pod.is_ready()) {
        Err(format!("Service {} selects no ready pod", service.name).into())
    } else {
        Ok(pods)
    }
}

async fn named<K: Resource<DynamicType = ()>>(client: &Client, id: &Id) -> Result<Value, Failure> {
    let found = client.get(&ApiResource::erase::<K>(&()), id).await?;
    Ok(found.ok_or_else(|| format!("{} {} does not exist", K::kind(&()), id.name))?)
}

fn authorization(secret: &Value) -> Result<::http::HeaderValue, String> {
    if secret["metadata"]["labels"][marks::HOOK_AUTH] != "true" {
        return Err(format!("lacks the label {}: \"true\"", marks::HOOK_AUTH));
    }
    let field = |key: &str| {
        let text =
            String::from_utf8(BASE64_STANDARD.decode(secret["data"][key].as_str()?).ok()?).ok()?;
        // As `echo` and most editors leave it.
        Some(text.trim_end_matches(['\r', '\n']).to_owned())
    };
    let header = match (field("username").zip(field("password")), field("token")) {
        (Some((username, password)), _) => {
            format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{password}")))
        }
        (None, Some(token)) => format!("Bearer {token}"),
        (None, None) => return Err("needs the keys username and password, or token".into()),
    };
    header.try_into().map_err(|_| "has a token that is not one line of text".into())
}
