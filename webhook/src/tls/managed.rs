//! Keeping a certificate that the API server trusts: our own in a Secret, or one that is supplied.
//!
//! Every replica runs the same loop, and serves a certificate only once the webhook configurations
//! [trust](super::trust) it. Each write is guarded by `resourceVersion`, so replicas that start
//! together agree on whichever certificate was stored first.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use serde_json::{Value, json};
use spread_core::{objects::Id, timers::SCOPE_GRACE};
use spread_shared::cluster::{self, Client, Query, Write};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{
    Identity, Pair,
    bundle::{Bundle, Issuer},
    files::Files,
    trust::{Trust, own_entries},
};
use crate::configurations::{Configuration, replicas};

/// How long the API servers get to learn a new CA of our own before it is needed.
const OVERLAP: Duration = Duration::from_secs(60);
/// The same for a supplied certificate. It is shorter, because the old certificate may soon expire.
const RENEWAL_GRACE: Duration = Duration::from_secs(1);
/// How soon a deleted Secret is put back.
const POLL: Duration = Duration::from_secs(5);
/// The least time between two steps, which bounds a fight with another writer of the `caBundle`.
const PAUSE: Duration = Duration::from_millis(250);
/// The chart puts this annotation on the configurations while the certificate is supplied.
const SUPPLIED: &str = "workloadspread.io/certificate";

/// Where the certificate comes from.
pub enum Origin {
    Own,
    Supplied {
        /// The last usable pair that was in the files.
        pair: Arc<Mutex<Pair>>,
        renewed: Arc<Notify>,
        /// In PEM, or empty.
        ca: String,
    },
}

impl Origin {
    /// `ca` is in base64.
    pub fn supplied(files: Files, ca: &str) -> anyhow::Result<Self> {
        let ca = BASE64_STANDARD.decode(ca).context("--keep-ca-bundle is not in base64")?;
        let (pair, renewed) = (Arc::<Mutex<Pair>>::default(), Arc::<Notify>::default());
        let (latest, news) = (pair.clone(), renewed.clone());
        files.follow(move |read| {
            read.load()?;
            *latest.lock() = read.clone();
            news.notify_one();
            Ok(())
        })?;
        Ok(Self::Supplied { pair, renewed, ca: String::from_utf8_lossy(&ca).into() })
    }

    async fn renewal(&self) {
        match self {
            Self::Own => std::future::pending().await,
            Self::Supplied { renewed, .. } => renewed.notified().await,
        }
    }
}

pub struct Managed {
    client: Client,
    /// The webhook's Service. The Secret and the webhook configurations are named after it.
    id: Id,
    origin: Origin,
    issuer: Issuer,
    identity: Arc<Identity>,
    overlap: Duration,
    current: Option<Current>,
    /// The `caBundle` of each of our entries, as last read.
    ca_bundles: Vec<Value>,
    /// When those last changed, or when we last checked whether they may be pruned.
    prune_timer_started: Instant,
}

/// The bundle that this replica serves from.
struct Current {
    bundle: Bundle,
    /// Since when the configurations have trusted its CAs.
    trusted_since: Instant,
}

impl Managed {
    pub fn new(
        client: Client,
        id: Id,
        origin: Origin,
        lifetime: Duration,
        identity: Arc<Identity>,
    ) -> anyhow::Result<Self> {
        let (host, overlap) =
            (format!("{}.{}.svc", id.name, id.namespace), OVERLAP.min(lifetime / 10));
        let issuer = Issuer { host, lifetime: lifetime.try_into()? };
        Ok(Self {
            client,
            id,
            origin,
            issuer,
            identity,
            overlap,
            current: None,
            ca_bundles: Vec::new(),
            prune_timer_started: Instant::now(),
        })
    }

    /// Returns once there is a trusted certificate, and then keeps it so in the background.
    pub async fn start(mut self) {
        while !self.try_step().await {
            sleep(PAUSE).await;
        }
        let watch = |one: Configuration| self.client.watch::<Value>(&one.query().metadata());
        let mut changes = stream::select_all(Configuration::both(&self.id.name).map(watch));
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    Some(_) = changes.next() => {}
                    () = self.origin.renewal() => {}
                    () = sleep(POLL.min(self.overlap / 3)) => {}
                }
                while changes.next().now_or_never().flatten().is_some() {}
                self.try_step().await;
                sleep(PAUSE).await;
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
        // The configurations are read before the Secret. Otherwise we could overwrite a newer `caBundle`
        // with the CAs of an older Secret.
        let mut configurations = Vec::new();
        for configuration in Configuration::both(&self.id.name) {
            let found = configuration.read(&self.client).await;
            let Configuration { resource, id } = configuration;
            let found =
                found.with_context(|| format!("cannot read {} {}", resource.kind, id.name))?;
            configurations.extend(found.map(|found| (resource, id, found)));
        }
        let all = || configurations.iter().map(|(.., found)| found);
        let (bundle, trust) = match &self.origin {
            Origin::Own => {
                let takes_ours = |found: &&Value| {
                    found["metadata"]["annotations"][SUPPLIED].is_null()
                        && own_entries(found).next().is_some()
                };
                let bundle = self.advance_secret(all().find(takes_ours)).await;
                let bundle =
                    bundle.with_context(|| format!("cannot use the Secret {}", self.id))?;
                let trust = Trust::own(&bundle.trusted);
                (bundle, trust)
            }
            Origin::Supplied { pair, ca, .. } => {
                let serving = pair.lock().clone();
                let trust = Trust::supplied(&serving.cert, ca, &self.issuer.host);
                (Bundle { trusted: String::new(), serving, next: None }, trust)
            }
        };
        let entries = all().flat_map(own_entries);
        let found = Vec::from_iter(entries.map(|hook| hook["clientConfig"]["caBundle"].clone()));
        if self.ca_bundles != found {
            self.ca_bundles = found;
            self.prune_timer_started = Instant::now();
        }
        let has_foreign_cas =
            all().any(|found| trust.repairs(found, true) != trust.repairs(found, false));
        let may_prune = has_foreign_cas && self.may_prune().await;

        let previous = self.current.as_ref();
        let unchanged = previous.filter(|old| old.bundle.trusted == bundle.trusted);
        let mut since = unchanged.map_or_else(Instant::now, |old| old.trusted_since);
        for (resource, id, found) in &configurations {
            let repairs = trust.repairs(found, may_prune);
            if !repairs.is_empty() {
                let patch = json!({"metadata": {"resourceVersion": found["metadata"]["resourceVersion"]}, "webhooks": repairs});
                let patched = self
                    .client
                    .write::<Value>(&Query::at(resource.clone(), id), Write::Patch(patch))
                    .await;
                patched.with_context(|| format!("cannot set the caBundle of {}", id.name))?;
                tracing::info!(configuration = id.name, "set the caBundle");
                since = Instant::now();
            }
        }
        if previous.is_none_or(|old| old.bundle.serving != bundle.serving) {
            // A replica that is starting gets no call before it is found ready, so it need wait less.
            sleep(if previous.is_some() { RENEWAL_GRACE } else { SCOPE_GRACE }).await;
            self.identity.set(&bundle.serving)?;
            tracing::info!("serving a new certificate");
        }
        self.current = Some(Current { bundle, trusted_since: since });
        Ok(())
    }

    /// Whether no replica can still need what others have put in the `caBundle`. A kubelet takes up to
    /// a minute and a half to hand its pods a renewed Secret, and a rollout can take any time.
    async fn may_prune(&mut self) -> bool {
        if self.prune_timer_started.elapsed() < self.overlap * 2 {
            return false;
        }
        self.prune_timer_started = Instant::now();
        let revision = |pod: &Value| pod["metadata"]["labels"]["pod-template-hash"].to_string();
        let pods = replicas(&self.client).await;
        pods.is_ok_and(|pods| BTreeSet::from_iter(pods.iter().map(revision)).len() <= 1)
    }

    /// `configuration` is any of ours that expects the webhook's own certificate.
    async fn advance_secret(&self, configuration: Option<&Value>) -> anyhow::Result<Bundle> {
        let query = Query::one::<Secret>(&self.id);
        // Without such a configuration, the chart was uninstalled or now supplies the certificate.
        // Helm then deletes the Secret and our right to it, so we must not restore it.
        if let (None, Some(Current { bundle, .. })) = (configuration, &self.current) {
            return Ok(bundle.clone());
        }
        let secret: Option<Value> = self.client.get(&query).await?;
        let decode = |(key, value): (&String, &Value)| {
            let bytes = BASE64_STANDARD.decode(value.as_str()?).ok()?;
            Some((key.clone(), String::from_utf8(bytes).ok()?))
        };
        let data = secret.iter().filter_map(|secret| secret["data"].as_object()).flatten();
        let data = data.filter_map(decode).collect();
        let stored = Bundle::read(&data);

        // A Secret that was emptied or deleted gets back what the replicas still serve.
        let ours = self.current.as_ref();
        let known = stored.clone().or_else(|| ours.map(|ours| ours.bundle.clone()));
        let is_known = ours.is_some_and(|ours| {
            Some(&ours.bundle) == known.as_ref() && ours.trusted_since.elapsed() >= self.overlap
        });
        let bundle = self.issuer.advance(known, is_known, Timestamp::now())?;
        if stored.as_ref() != Some(&bundle) {
            let mut secret = secret.unwrap_or_else(|| blank_secret(&self.id.name, configuration));
            let data =
                bundle.data().into_iter().map(|(key, pem)| (key, BASE64_STANDARD.encode(pem)));
            secret["data"] = data.collect();
            self.client.write::<Value>(&query, Write::store(secret)).await?;
        }
        Ok(bundle)
    }
}

/// An empty Secret with the Helm labels and annotations of the configuration. Helm refuses to install
/// over a Secret that lacks them.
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
