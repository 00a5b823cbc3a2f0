//! The controller: it recounts, adopts, ranks and reschedules.
//!
//! Watches feed the `store`, and the [`Controller`] tells the `runtime` which objects a change
//! concerns. A reconciler takes a snapshot, asks `spread_core` for a plan, and carries it out through
//! the client. Each kind has a folder: `spread`, `fleet`, `rebalancer`, `grid` and `config_sync`.
//! These use `context`, which does not use them, and `kinds` starts them.

mod calls;
mod check;
mod config_sync;
mod context;
mod coverage;
mod dispatch;
mod events;
mod extension;
mod fleet;
mod gauges;
mod grid;
mod kinds;
pub mod lease;
mod metrics;
mod namespaces;
mod queues;
mod rebalancer;
mod runtime;
mod settings;
mod spread;
mod store;
mod watches;

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context as _;
use spread_core::{objects::Id, outage::LONGEST_HOLD, timers::LEASE_TIMEOUT};
use spread_shared::{
    cluster::Client,
    process::{self, CommonArgs},
};
use tokio::sync::oneshot;

use crate::{lease::Lease, rebalancer::farewell};

pub use calls::{Network, Reply, http::Peer};
pub use dispatch::Controller;
pub use settings::{Feature, Settings};

/// Controller that counts, adopts, ranks and reschedules the pods of each WorkloadSpread.
///
/// It finds its cluster through KUBECONFIG or the pod's service account. Replicas elect a leader.
#[derive(Clone, Debug, clap::Parser)]
#[command(name = "spread-controller", version)]
pub struct Args {
    /// The Lease that replicas compete for, in POD_NAMESPACE
    #[arg(long, value_name = "NAME", default_value = "workload-spread-controller")]
    pub lease: String,

    /// The binding of the admission policy that holds pods while the webhook is down, or "" for none
    ///
    /// Each namespace with spreads gets a Role of this name and without rules, which lists their
    /// targets. By it, pods are held also while an API server that has just started cannot read them.
    #[arg(long, value_name = "NAME", default_value = "workload-spread-hold")]
    pub hold_binding: String,

    /// How long pods are held while they do not reach the webhook, unless their spread is Fixed
    #[arg(long, value_name = "SECONDS", default_value_t = LONGEST_HOLD.as_secs() as u32)]
    pub max_hold: u32,

    /// The RoleBinding that ends that hold, and its Role, in POD_NAMESPACE, or "" for none
    ///
    /// The chart's admission policies and webhook configurations ask whether it exists. It also stops
    /// the calls to a webhook that hangs.
    #[arg(long, value_name = "NAME", default_value = "workload-spread-outage")]
    pub outage_binding: String,

    /// Only check the installation, waiting this long for it to work
    ///
    /// It works once the API server calls the webhook, a spread can be applied, and a controller
    /// renews the Lease, unless --lease is "". Only dry runs are made, in POD_NAMESPACE.
    #[arg(long, value_name = "SECONDS")]
    pub check: Option<u32>,

    /// Only end the surges that are under way, so that no extra pod stays, as after an uninstall
    #[arg(long, conflicts_with = "check")]
    pub remove_replacements: bool,

    #[command(flatten)]
    pub settings: Settings,

    #[command(flatten)]
    pub common: CommonArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut shutdown = pin!(process::shutdown_signal()?);
    if let Some(seconds) = args.check {
        return tokio::select! {
            checked = check::run(&args.lease, Duration::from_secs(seconds.into())) => checked,
            () = shutdown => anyhow::bail!("stopped before the installation was seen to work"),
        };
    }
    let (settings, serves_spreads) = (&args.settings, args.settings.serves_spreads());
    if let Some(feature) = settings.enable.iter().find(|one| one.needs_spreads() && !serves_spreads)
    {
        let kind = feature.kind();
        anyhow::bail!(
            "a {kind} needs the controller of spreads; enable it there, without --beside"
        );
    }
    let kinds: Vec<_> = settings.enable.iter().map(|one| one.kind()).collect();
    let client = Client::connect().await.context("cannot reach a cluster; set KUBECONFIG")?;
    if args.remove_replacements {
        return farewell::remove_replacements(&client).await.context("cannot delete replacements");
    }
    // With a thread and connections of its own, so that no reconcile can keep it waiting.
    let side_runtime = process::side_runtime()?;
    let leases = side_runtime.spawn(Client::connect_with_patience(LEASE_TIMEOUT)).await??;
    let id = |name| Id::new(client.namespace(), name);
    let named = |name| Lease::new(leases.clone(), id(name), lease::identity(), kinds.clone());
    let (mut lease, mut neighbour) = (named(&args.lease), settings.beside.as_ref().map(named));
    let lease_id = id(&args.lease);

    let (mut registry, term) = (process::registry(), lease.term());
    let leader = client.clone().while_leading(move || term.is_running());
    let controller = Controller::new(leader, Box::new(calls::Tcp), args.settings, &mut registry);
    let context = controller.context.clone();

    // A standby is ready, or a rolling update would never get to stop the leader.
    let standby = Arc::new(AtomicBool::new(false));
    let (is_standby, watched) = (standby.clone(), context.clone());
    let ready = move || {
        let is_ready = is_standby.load(Ordering::Relaxed) || watched.is_synced();
        if is_ready { Ok(()) } else { Err("caches are not synced") }
    };
    args.common.serve_admin(registry, ready).await?;

    let ((elected, is_elected), (resign, must_resign)) =
        (oneshot::channel(), oneshot::channel::<()>());
    let mut election = side_runtime.spawn(async move {
        let serve = async {
            if let Some(neighbour) = &mut neighbour {
                standby.store(true, Ordering::Relaxed);
                neighbour.await_no_rival().await;
            }
            lease.acquire(|| standby.store(true, Ordering::Relaxed)).await;
            standby.store(false, Ordering::Relaxed);
            let _ = elected.send(());
            let rival = async {
                match &mut neighbour {
                    Some(neighbour) => neighbour.await_rival().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                () = lease.hold() => format!("lost the Lease {}", args.lease),
                () = rival => "the controller of spreads serves the same kinds now".into(),
            }
        };
        tokio::select! {
            why = serve => anyhow::bail!(why),
            _ = must_resign => lease.release().await.context("cannot give up the Lease"),
        }
    });
    tokio::select! {
        _ = is_elected => {}
        () = &mut shutdown => return Ok(()),
    }
    // The watches start only now, so our caches are no older than the last leader's.
    let lead = async {
        if !serves_spreads {
            return controller.run().await;
        }
        let hold = Duration::from_secs(args.max_hold.into());
        let mut tasks = coverage::start(context.clone(), &client, &args.outage_binding, hold).await;
        if !args.hold_binding.is_empty() {
            tasks.spawn(spread::keep_roles(context.clone(), args.hold_binding));
        }
        controller.run().await
    };
    tokio::select! {
        biased;
        lost = &mut election => return lost?,
        () = shutdown => {}
        () = lead => anyhow::bail!("the watches ended"),
    }
    drop(resign);
    election.await??;
    if context.store.read().pods.all().any(|pod| pod.replaces().is_some()) {
        farewell::unless_succeeded(&client, &lease_id)
            .await
            .context("cannot delete replacements")?;
    }
    Ok(())
}
