//! The admission webhook: it admits, injects and records.
//!
//! A request passes from [`server`] (TLS) through `routes` (HTTP) to `admission`, which finds the
//! pod's spread with [`targets`] and has [`commit`] decide and record its place.

mod admission;
mod args;
mod body;
pub mod commit;
mod configurations;
mod metrics;
mod offline;
mod policies;
mod review;
mod routes;
mod scope;
pub mod server;
pub mod targets;
pub mod tls;
mod watched;
mod weight;

use std::{
    path::Path,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use futures::StreamExt;
use k8s_openapi::api::rbac::v1::RoleBinding;
use serde::de::IgnoredAny;
use spread_core::objects::Id;
use spread_shared::{
    cache::CachedCluster,
    cluster::{Client, Error, Query, Write},
    process,
};

use crate::{
    offline::Offline,
    scope::Narrowing,
    tls::{
        Identity, Pair,
        files::Files,
        managed::{Managed, Origin},
    },
};

pub use admission::{Admission, Extras};
pub use args::{Args, Feature};
pub use metrics::Metrics;
pub use policies::Policies;
pub use review::{Admitted, Request, Route};
pub use scope::Mode;

pub async fn run(args: Args) -> anyhow::Result<()> {
    let identity = Arc::new(Identity::default());
    let files =
        args.tls_cert.clone().zip(args.tls_key.clone()).map(|(cert, key)| Files { cert, key });
    let (is_supplied, served) = (files.is_some(), identity.clone());
    let ca = args.keep_ca_bundle.as_deref().filter(|_| args.manifests.is_none());
    let origin = match (files, ca) {
        (None, _) => Some(Origin::Own),
        (Some(files), Some(ca)) => Some(Origin::supplied(files, ca)?),
        (Some(files), None) => files.follow(move |pair| served.set(pair)).map(|()| None)?,
    };

    if let Some(folder) = &args.manifests {
        if !is_supplied {
            identity.set(&Pair::self_signed()?)?;
        }
        let (offline, cached) = Offline::load(folder)?;
        let extras = Extras { offline: Some(offline), ..Extras::default() };
        return serve(args, Arc::new(cached), identity, std::future::ready(extras)).await;
    }

    let client = Client::connect().await.context(
        "cannot reach a cluster; set KUBECONFIG, or use --manifests DIR to run without one",
    )?;
    let (service, lifetime) =
        (Id::new(client.namespace(), &args.service), Duration::from_secs(args.tls_lifetime.into()));
    let manage = |origin| Managed::new(client.clone(), service, origin, lifetime, identity.clone());
    let managed = origin.map(manage).transpose()?;
    let outage = args.outage_binding.as_ref().map(|name| Id::new(client.namespace(), name));
    let controller_lease = (!args.controller_lease.is_empty())
        .then(|| Id::new(client.namespace(), &args.controller_lease));
    let cached = Arc::new(CachedCluster::new(client));
    let (watched, mode, service) = (cached.clone(), args.scope, args.service.clone());
    let policies = args
        .enable
        .contains(&Feature::SpreadPolicy)
        .then(|| Arc::new(Policies::new(cached.clone())));
    let prepared = async move {
        if let Some(managed) = managed {
            managed.start().await;
        }
        let mut allow_list = Box::pin(watched.cluster.follow_allow_list());
        tokio::join!(allow_list.next(), watch_spreads(watched.clone()));
        tokio::spawn(allow_list.count());
        if let Some(binding) = outage {
            tokio::spawn(end_outage(watched.cluster.clone(), binding));
        }
        let narrowing = if mode == Mode::All {
            tokio::spawn(scope::widen(watched.cluster.clone(), service));
            None
        } else {
            Some(Narrowing::start(watched, &service, policies.clone()))
        };
        Extras { narrowing, policies, controller_lease, ..Extras::default() }
    };
    serve(args, cached, identity, prepared).await
}

/// Deletes the RoleBinding by which the controller turns on the switches of an outage.
///
/// If the controller died during an outage, the switches are still on, and one of them stops the API
/// server from calling us. A running controller makes the binding again at once if it still needs it.
async fn end_outage(client: Client, binding: Id) {
    let query = Query::one::<RoleBinding>(&binding);
    let deleted = client.write::<IgnoredAny>(&query, Write::Delete(None)).await;
    if let Err(error) = Error::optional(deleted) {
        tracing::warn!(%binding, %error, "cannot clear the switches of an outage");
    }
}

/// The routes of `--manifests`, for calling them without a socket. It needs a tokio runtime.
pub fn offline_router(folder: &Path) -> anyhow::Result<axum::Router> {
    let metrics = Metrics::register(&mut process::registry());
    let (offline, cached) = Offline::load(folder)?;
    let extras = Extras { offline: Some(offline), ..Extras::default() };
    let admission = Admission::new(Arc::new(cached), metrics.clone(), extras);
    Ok(routes::router(admission, metrics, || true))
}

/// Returns once the cache is filled, and then keeps it up to date in the background.
async fn watch_spreads(cached: Arc<CachedCluster>) {
    let mut events = cached.cluster.watch(&Query::spreads(""));
    while !cached.cache.is_synced()
        && let Some(event) = events.next().await
    {
        cached.cache.apply(event);
    }
    tokio::spawn(events.for_each(move |event| {
        cached.cache.apply(event);
        std::future::ready(())
    }));
}

async fn serve(
    args: Args,
    cached: Arc<CachedCluster>,
    identity: Arc<Identity>,
    prepared: impl Future<Output = Extras>,
) -> anyhow::Result<()> {
    let mut shutdown = pin!(process::shutdown_signal()?);
    let mut registry = process::registry();
    let metrics = Metrics::register(&mut registry);
    let help = "When the certificate expires";
    let expiry = identity.expiry.clone();
    registry.register("certificate_expiry_timestamp_seconds", help, expiry);
    let tls = identity.acceptor(args.tls_client_ca.as_deref())?;
    let serving = Arc::new(AtomicBool::new(false));
    let (is_serving, watched) = (serving.clone(), cached.clone());
    let ready = move || {
        is_serving.load(Ordering::Relaxed).then_some(()).ok_or("not serving admissions")?;
        watched.cache.is_current().then_some(()).ok_or("the watch of WorkloadSpreads is broken")
    };
    args.common.serve_admin(registry, ready.clone()).await?;

    // With an empty cache we would pass every pod as unrelated. So the port stays closed until the
    // cache is filled, and meanwhile the admission policy holds the pods of spreads.
    let extras = tokio::select! {
        extras = prepared => extras,
        () = &mut shutdown => return Ok(()),
    };
    let listener = process::listen("--listen", args.listen).await?;
    tracing::info!(address = %listener.local_addr()?, "serving admissions");
    serving.store(true, Ordering::Relaxed);

    let admission = Admission::new(cached, metrics.clone(), extras);
    let router = routes::router(admission, metrics, move || ready().is_ok());
    let shutdown = async move {
        shutdown.await;
        serving.store(false, Ordering::Relaxed);
        tokio::time::sleep(Duration::from_secs(args.shutdown_delay.into())).await;
    };
    server::serve(listener, tls, router, shutdown).await;
    Ok(())
}
