//! Calling a hook: finding the pods to call, and running the steps on each.

use std::sync::atomic::Ordering;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Service;
use serde_json::{Value, json};
use spread_core::{
    hook::{
        Captures, Command, Expectation, Flaw, Hook, HookContext, Judgement, Request, Round, Step,
        Variables, address,
    },
    objects::{Endpoint, Id},
    spread::stable_hash,
};
use spread_shared::cluster::{Client, Error, Query};

use super::credentials::{Credentials, named};
use crate::{calls, calls::http::Peer, context::Context};

/// How many of a Service's pods a hook with `everyPod` calls at once.
const CONCURRENT_PODS: usize = 4;

/// One attempt at a list of steps.
pub struct Call<'a> {
    pub hook: &'a Hook,
    pub steps: &'a [Step],
    /// The pod that the call is about. It must have been read afresh, since its address may be dialled.
    pub pod: &'a Endpoint,
    pub unit: &'a str,
    pub peers: &'a [Endpoint],
    /// The variables that the kind adds.
    pub more: &'a (dyn Fn(&str) -> Option<Result<Value, String>> + Sync),
}

/// Why an attempt stopped. It quotes nothing that was sent or received.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Failure {
    pub step: Option<usize>,
    pub status: Option<u16>,
    /// Whether the status or exit code was as expected, but the reply is not yet the awaited one.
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

/// A step with its variables filled in.
enum Action {
    Request(Box<Request>),
    Command(Command, Expectation),
}

impl Action {
    fn new(step: &Step, variables: Variables<'_>) -> Result<Self, Flaw> {
        Ok(match &step.exec {
            Some(exec) => {
                Self::Command(Command::new(exec, variables)?, Expectation::new(step, variables)?)
            }
            None => Self::Request(Box::new(Request::new(step, variables)?)),
        })
    }
}

impl Call<'_> {
    pub async fn run(&self, context: &Context) -> Result<(), Failure> {
        let result = self.attempt(context).await;
        let outcome = match &result {
            Ok(()) => "ok",
            Err(failure) if failure.is_pending => "pending",
            Err(_) => "failed",
        };
        context.metrics.hook_calls.get_or_create(&[("outcome", outcome)]).inc();
        result
    }

    async fn attempt(&self, context: &Context) -> Result<(), Failure> {
        let _permit = context.hooks.calls.acquire().await;
        let called = self.pods_to_call(context).await?;
        let credentials =
            Credentials::read(context, &self.pod.id.namespace, self.hook, self.steps).await?;
        let mut runs = Vec::new();
        for pod in &called {
            runs.push(self.run_steps(context, pod, &credentials));
        }
        // Every pod is called, even if the steps fail on another.
        let results: Vec<_> = stream::iter(runs).buffered(CONCURRENT_PODS).collect().await;
        results.into_iter().collect()
    }

    async fn run_steps(
        &self,
        context: &Context,
        called: &Endpoint,
        credentials: &Credentials,
    ) -> Result<(), Failure> {
        let Self { hook, pod, unit, peers, .. } = *self;
        let about = HookContext {
            hook,
            pod,
            unit,
            peers,
            cluster_domain: &context.settings.cluster_domain,
        };
        let changes = (self.more)("changes").and_then(Result::ok).unwrap_or_default();
        let mut captures = Captures::new();
        for (i, step) in self.steps.iter().enumerate() {
            for round in Round::all(step, &changes) {
                let failure = |status, why: String| {
                    let key = round.key.map(|key| format!(", for {key}")).unwrap_or_default();
                    Failure {
                        step: Some(i),
                        status,
                        is_pending: false,
                        message: format!("step {i}{key}: {why}"),
                    }
                };
                let action = Action::new(step, &|name| {
                    let added =
                        round.variable(name, &captures).or_else(|| credentials.variable(name));
                    added.or_else(|| (self.more)(name)).unwrap_or_else(|| about.variable(name))
                });
                let action = action.map_err(|flaw| failure(None, flaw.to_string()))?;
                let taken = self.take(context, called, credentials, &action).await;
                match taken.map_err(|why| failure(None, why))? {
                    (_, Judgement::Passed(found)) => captures.extend(found),
                    (_, Judgement::Done) => return Ok(()),
                    (status, Judgement::Pending(why)) => {
                        return Err(Failure { is_pending: true, ..failure(status, why) });
                    }
                    (status, Judgement::Failed(why)) => return Err(failure(status, why)),
                }
            }
        }
        Ok(())
    }

    /// Sends the request or runs the command, and judges the answer. For a request, it also returns the
    /// HTTP status.
    async fn take(
        &self,
        context: &Context,
        called: &Endpoint,
        credentials: &Credentials,
        action: &Action,
    ) -> Result<(Option<u16>, Judgement), String> {
        let (cluster, hook) = (context.cluster(), json!([self.pod.id.namespace, self.steps]));
        let hook = stable_hash(&hook.to_string());
        // If we are no longer the leader, our call could interleave with the new leader's calls.
        cluster.check_leadership().map_err(|error| error.to_string())?;
        match action {
            Action::Command(..) if !context.settings.allow_exec_hooks => {
                Err("commands are off; set the chart's hooks.allowExec".into())
            }
            Action::Command(command, expectation) => {
                let (code, output) = calls::exec(cluster.kube(), &called.id, command).await?;
                Ok((None, calls::judge(hook, expectation, code, output).await))
            }
            Action::Request(request) => {
                let address =
                    address(called, &self.hook.port, context.settings.allow_loopback_hooks)?;
                let peer = Peer {
                    address,
                    tls: credentials.tls.clone(),
                    authorization: credentials.authorization.clone(),
                };
                let (status, reply) = context.hooks.network.call(&peer, request).await?;
                let judgement = calls::judge(hook, request.expectation(), status.into(), reply);
                Ok((Some(status), judgement.await))
            }
        }
    }

    async fn pods_to_call(&self, context: &Context) -> Result<Vec<Endpoint>, Failure> {
        let (cluster, namespace) = (context.cluster(), &self.pod.id.namespace);
        let mut called = match &self.hook.service {
            Some(service) => behind(cluster, &Id::new(namespace, service)).await?,
            None => vec![self.pod.clone()],
        };
        if self.hook.service.is_some() {
            // `everyPod` includes unready pods. A pod that is unready for a moment would otherwise come
            // back without having been called.
            called.retain(|pod| pod.is_ready() || self.hook.every_pod);
        }
        if !self.hook.every_pod && called.len() > 1 {
            // The pod that is being drained may stop answering.
            called.retain(|other| other.uid != self.pod.uid);
            let next = context.hooks.rotation.fetch_add(1, Ordering::Relaxed) % called.len();
            called = vec![called.swap_remove(next)];
        }
        Ok(called)
    }
}

/// The running pods that a Service selects. Fails if none is ready. The Service's own addresses are not
/// used, since they could lead anywhere.
pub async fn behind(cluster: &Client, service: &Id) -> Result<Vec<Endpoint>, Failure> {
    let selector = named::<Service>(cluster, service).await?.spec.and_then(|spec| spec.selector);
    let selector: Vec<_> =
        selector.iter().flatten().map(|(key, value)| format!("{key}={value}")).collect();
    if selector.is_empty() {
        return Err(format!("Service {} has no selector", service.name).into());
    }
    let mut pods: Vec<Endpoint> =
        cluster.list(&Query::pods(&service.namespace).labelled(selector.join(","))).await?;
    pods.retain(|pod| pod.is_ready() || (pod.is_active() && pod.has_started));
    if !pods.iter().any(|pod| pod.is_ready()) {
        return Err(format!("Service {} selects no ready pod", service.name).into());
    }
    Ok(pods)
}
