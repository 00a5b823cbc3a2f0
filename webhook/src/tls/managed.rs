//! A certificate that we keep ourselves, in a Secret and in the webhook configurations.
//!
//! Every replica runs the same loop. Each write is guarded by `resourceVersion`, so replicas that
//! start together agree on whichever certificate was stored first.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use kube::core::{ApiResource, GroupVersionKind};
use serde_json::{Value, json};
use spread_core::{json::items, objects::Id};
use spread_shared::cluster::{self, Client};
use tokio::time::{Instant, sleep};

use super::{
    Identity,
    bundle::{Bundle, Issuer},
};
use crate::configurations::Configuration;

/// How long the API servers get to learn a new CA before it is needed.
const OVERLAP: Duration = Duration::from_secs(60);
/// How soon an overwritten `caBundle` is repaired.
const POLL: Duration = Duration::from_secs(5);
/// How the chart begins the name of an entry whose `caBundle` it sets itself.
const SUPPLIED: &str = "supplied-ca.";
const CERT_MANAGER: &str = "cert-manager.io/inject-ca-from";

pub struct Managed {
    client: Client,
    /// The Service's. The Secret and the webhook configurations are named after it.
    id: Id,
    issuer: Issuer,
    identity: Arc<Identity>,
    overlap: Duration,
    /// What we serve from, and since when the configurations have trusted its CAs.
    current: Option<(Bundle, Instant)>,
}

impl Managed {
    pub fn new(
        client: Client,
        id: Id,
        lifetime: Duration,
        identity: Arc<Identity>,
    ) -> anyhow::Result<Self> {
        let (host, overlap) =
            (format!("{}.{}.svc", id.name, id.namespace), OVERLAP.min(lifetime / 10));
        let issuer = Issuer { host, lifetime: lifetime.try_into()? };
        Ok(Self { client, id, issuer, identity, overlap, current: None })
    }

    /// Returns once there is a trusted certificate, and then keeps it so in the background.
    pub async fn start(mut self) {
        while !self.try_step().await {
            sleep(Duration::from_millis(250)).await;
        }
        tokio::spawn(async move {
            loop {
                sleep(POLL.min(self.overlap / 3)).await;
                self.try_step().await;
            }
        });
    }

    async fn try_step(&mut self) -> bool {
        let result = self.step().await;
        if let Err(error) = &result
            && error.downcast_ref() != Some(&cluster::Error::Conflict)
        {
            tracing::warn!(error = format!("{error:#}"), "cannot maintain the certificate");
        }
        result.is_ok()
    }

    async fn step(&mut self) -> anyhow::Result<()> {
        // Before the Secret, so that we cannot overwrite a newer `caBundle` with an older one.
        let mut configurations = Vec::new();
        for configuration in Configuration::both(&self.id.name) {
            let found = configuration.read(&self.client).await;
            let Configuration { resource, id } = configuration;
            let found =
                found.with_context(|| format!("cannot read {} {}", resource.kind, id.name))?;
            configurations.extend(found.map(|found| (resource, id, found)));
        }
        let mut all = configurations.iter().map(|(.., found)| found);
        let ours = all.find(|found| own_entries(found).next().is_some());
        let bundle = self.advance_secret(ours).await;
        let bundle = bundle.with_context(|| format!("cannot use the Secret {}", self.id))?;

        let previous = self.current.as_ref();
        let unchanged = previous.filter(|(old, _)| old.trusted == bundle.trusted);
        let mut since = unchanged.map_or_else(Instant::now, |(_, since)| *since);
        let trusted = json!(BASE64_STANDARD.encode(&bundle.trusted));
        for (resource, id, found) in configurations {
            let repairs = repairs(&found, &trusted);
            if !repairs.is_empty() {
                let patch = json!({"metadata": {"resourceVersion": found["metadata"]["resourceVersion"]}, "webhooks": repairs});
                let patched = self.client.patch::<Value>(&resource, &id, &patch).await;
                patched.with_context(|| format!("cannot set the caBundle of {}", id.name))?;
                tracing::info!(configuration = id.name, "set the caBundle");
                since = Instant::now();
            }
        }
        if previous.is_none_or(|(old, _)| old.serving != bundle.serving) {
            self.identity.set(&bundle.serving)?;
            tracing::info!("serving a new certificate");
        }
        self.current = Some((bundle, since));
        Ok(())
    }

    /// `configuration` is one that takes its `caBundle` from us.
    async fn advance_secret(&self, configuration: Option<&Value>) -> anyhow::Result<Bundle> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Secret"));
        let secret: Option<Value> = self.client.get(&resource, &self.id).await?;
        // The release is gone or has another source, so Helm has deleted the Secret for good.
        if let (None, None, Some((bundle, _))) = (&secret, configuration, &self.current) {
            return Ok(bundle.clone());
        }
        let decode = |(key, value): (&String, &Value)| {
            let bytes = BASE64_STANDARD.decode(value.as_str()?).ok()?;
            Some((key.clone(), String::from_utf8(bytes).ok()?))
        };
        let data = secret.iter().filter_map(|secret| secret["data"].as_object()).flatten();
        let data = data.filter_map(decode).collect();
        let stored = Bundle::read(&data);

        // A Secret that was emptied or deleted gets back what the replicas still serve.
        let ours = self.current.as_ref();
        let known = stored.clone().or_else(|| ours.map(|(bundle, _)| bundle.clone()));
        let is_known = ours.is_some_and(|(bundle, since)| {
            Some(bundle) == known.as_ref() && since.elapsed() >= self.overlap
        });
        let bundle = self.issuer.advance(known, is_known, Timestamp::now())?;
        if stored.as_ref() != Some(&bundle) {
            let mut secret = secret.unwrap_or_else(|| blank_secret(&self.id.name, configuration));
            let data =
                bundle.data().into_iter().map(|(key, pem)| (key, BASE64_STANDARD.encode(pem)));
            secret["data"] = data.collect();
            self.client.store::<Value>(&resource, &self.id, &secret).await?;
        }
        Ok(bundle)
    }
}

/// A Secret of the configuration's Helm release, if it has one. Helm refuses to install over any other.
fn blank_secret(name: &str, configuration: Option<&Value>) -> Value {
    let copy = |field: &str, keys: &[&str]| -> Value {
        let value = |key| configuration?["metadata"][field].get(key).cloned();
        keys.iter().filter_map(|&key| Some((key, value(key)?))).collect()
    };
    let labels = copy("labels", &["app.kubernetes.io/managed-by"]);
    let annotations =
        copy("annotations", &["meta.helm.sh/release-name", "meta.helm.sh/release-namespace"]);
    json!({"metadata": {"name": name, "labels": labels, "annotations": annotations}})
}

/// The entries whose `caBundle` no other source keeps.
///
/// An upgrade to another source of certificates reaches the configurations while we still run. Nobody
/// would mend a supplied `caBundle` that we overwrote then.
fn own_entries(configuration: &Value) -> impl Iterator<Item = &Value> {
    let is_injected = configuration["metadata"]["annotations"][CERT_MANAGER].is_string();
    let is_supplied =
        |hook: &Value| hook["name"].as_str().is_some_and(|name| name.starts_with(SUPPLIED));
    items(&configuration["webhooks"]).filter(move |hook| !is_injected && !is_supplied(hook))
}

/// The entries that should trust our CAs and do not.
fn repairs(configuration: &Value, trusted: &Value) -> Vec<Value> {
    own_entries(configuration)
        .filter(|hook| hook["clientConfig"]["caBundle"] != *trusted)
        .map(|hook| json!({"name": hook["name"], "clientConfig": {"caBundle": trusted}}))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bundle_that_no_other_source_keeps_is_repaired() {
        let entry = |name, ca| json!({"name": name, "clientConfig": {"caBundle": ca}});
        let hooks = [entry("a", "old"), entry("b", "ours"), entry("supplied-ca.c", "theirs")];
        let mut configuration = json!({"webhooks": hooks});
        assert_eq!(repairs(&configuration, &json!("ours")), [entry("a", "ours")]);

        configuration["metadata"] = json!({"annotations": {CERT_MANAGER: "ns/name"}});
        assert!(repairs(&configuration, &json!("ours")).is_empty());
    }
}
