//! Calling a hook: finding the pod to dial and its credentials, and running the steps.

use std::sync::atomic::Ordering;

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use spread_core::{
    api::marks,
    hook::{Hook, HookContext, Request, Step, address},
    objects::{Endpoint, Id},
};
use spread_shared::cluster::{Error, Query};

use crate::{
    cluster::{
        self, Resources,
        http::{Peer, Tls},
    },
    context::Context,
};

/// Of a Service's pods, in one call to every one.
const CONCURRENT_PODS: usize = 4;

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
    pub async fn run(&self, context: &Context<impl Resources>) -> Result<(), Failure> {
        let result = self.attempt(context).await;
        let outcome = match &result {
            Ok(()) => "ok",
            Err(failure) if failure.is_pending => "pending",
            Err(_) => "failed",
        };
        context.metrics.hook_calls.get_or_create(&[("outcome", outcome)]).inc();
        result
    }

    async fn attempt(&self, context: &Context<impl Resources>) -> Result<(), Failure> {
        let _permit = context.hooks.calls.acquire().await;
        let Self { hook, pod, unit, peers, .. } = *self;
        let variables =
            HookContext { hook, pod, unit, peers, cluster_domain: &context.hooks.cluster_domain };
        let mut runs = Vec::new();
        for peer in self.peers_to_call(context).await? {
            runs.push(self.run_steps(context, variables, peer));
        }
        // One that fails keeps no other from being told.
        let results: Vec<_> = stream::iter(runs).buffered(CONCURRENT_PODS).collect().await;
        results.into_iter().collect()
    }

    async fn run_steps(
        &self,
        context: &Context<impl Resources>,
        variables: HookContext<'_>,
        peer: Peer,
    ) -> Result<(), Failure> {
        for (i, step) in self.steps.iter().enumerate() {
            let failure = |status, why: String| Failure {
                step: Some(i),
                status,
                is_pending: false,
                message: format!("step {i}: {why}"),
            };
            let request = Request::new(step, &|name| {
                (self.more)(name).unwrap_or_else(|| variables.variable(name))
            });
            let request =
                request.map_err(|(field, why)| failure(None, format!("{field}: {why}")))?;

            let (status, reply) =
                context.cluster().call(&peer, &request).await.map_err(|why| failure(None, why))?;
            if !request.accepts(status, &reply) {
                // A refusal that was hoped to mean something else is still a refusal.
                let is_pending = request.expects(status) && status < 400;
                let why = match is_pending {
                    true => "the reply does not match yet".into(),
                    false => format!("the answer was HTTP {status}"),
                };
                return Err(Failure { is_pending, ..failure(Some(status), why) });
            }
        }
        Ok(())
    }

    /// One to each pod that is called.
    async fn peers_to_call(&self, context: &Context<impl Resources>) -> Result<Vec<Peer>, Failure> {
        let (cluster, namespace) = (context.cluster(), &self.pod.id.namespace);
        let mut called = match &self.hook.service {
            Some(service) => behind(cluster, &Id::new(namespace, service)).await?,
            None => vec![self.pod.clone()],
        };
        if self.hook.service.is_some() {
            // One that is unready for a moment would come back without having been told.
            called.retain(|pod| pod.is_ready() || self.hook.every_pod);
        }
        if !self.hook.every_pod && called.len() > 1 {
            // The pod that is being drained may stop answering.
            called.retain(|other| other.uid != self.pod.uid);
            let next = context.hooks.rotation.fetch_add(1, Ordering::Relaxed) % called.len();
            called = vec![called.swap_remove(next)];
        }
        let addresses =
            called.iter().map(|pod| address(pod, &self.hook.port, context.hooks.allow_loopback));
        let addresses: Vec<_> = addresses.collect::<Result<_, _>>()?;
        let (mut trust, mut credentials) = (None, None);
        if let Some(tls) = &self.hook.tls {
            let trusted =
                named::<ConfigMap>(cluster, &Id::new(namespace, &tls.ca_config_map)).await?;
            let certificates = trusted.data.as_ref().and_then(|data| data.get("ca.crt"));
            let found = certificates.and_then(|pem| Tls::new(pem, tls.server_name.clone()));
            let lack = || format!("ConfigMap {} has no certificate in ca.crt", tls.ca_config_map);
            trust = Some(found.ok_or_else(lack)?);
        }
        if let Some(name) = &self.hook.auth_secret {
            let secret = named::<Secret>(cluster, &Id::new(namespace, name)).await?;
            credentials =
                Some(authorization(&secret).map_err(|why| format!("Secret {name} {why}"))?);
        }
        let peer =
            |address| Peer { address, tls: trust.clone(), authorization: credentials.clone() };
        Ok(addresses.into_iter().map(peer).collect())
    }
}

/// The running pods that a Service selects, if any is ready. Its own addresses could lead anywhere.
pub async fn behind(cluster: &impl Resources, service: &Id) -> Result<Vec<Endpoint>, Failure> {
    let selector = named::<Service>(cluster, service).await?.spec.and_then(|spec| spec.selector);
    let selector: Vec<_> =
        selector.iter().flatten().map(|(key, value)| format!("{key}={value}")).collect();
    if selector.is_empty() {
        return Err(format!("Service {} has no selector", service.name).into());
    }
    let mut pods: Vec<Endpoint> =
        cluster.list(&cluster::pods(&service.namespace).labelled(selector.join(","))).await?;
    pods.retain(|pod| pod.is_ready() || (pod.is_active() && pod.has_started));
    if !pods.iter().any(|pod| pod.is_ready()) {
        return Err(format!("Service {} selects no ready pod", service.name).into());
    }
    Ok(pods)
}

async fn named<K: Resource<DynamicType = ()> + DeserializeOwned>(
    cluster: &impl Resources,
    id: &Id,
) -> Result<K, Failure> {
    let found = cluster.get(&Query::one::<K>(id)).await?;
    Ok(found.ok_or_else(|| format!("{} {} does not exist", K::kind(&()), id.name))?)
}

fn authorization(secret: &Secret) -> Result<http::HeaderValue, String> {
    if secret.labels().get(marks::HOOK_AUTH).is_none_or(|value| value != "true") {
        return Err(format!("lacks the label {}: \"true\"", marks::HOOK_AUTH));
    }
    let field = |key: &str| {
        let text = str::from_utf8(&secret.data.as_ref()?.get(key)?.0).ok()?;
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
