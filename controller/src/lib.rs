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
mod election;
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
mod sweep;
mod unserved;
mod watches;

use std::{pin::pin, sync::atomic::Ordering, time::Duration};

use anyhow::Context as _;
use spread_core::{objects::Id, outage::LONGEST_HOLD};
use spread_shared::{
    cluster::Client,
    process::{self, CommonArgs},
};

use crate::{election::Candidate, rebalancer::farewell};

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
    /// Each namespace with spreads gets Roles without rules, named after it, which list their
    /// targets. An API server that has just started cannot read spreads yet, and holds pods by those lists.
    #[arg(long, value_name = "NAME", default_value = "workload-spread-hold")]
    pub hold_binding: String,

    /// How long pods are held while they do not reach the webhook, unless their spread is Fixed
    #[arg(long, value_name = "SECONDS", default_value_t = LONGEST_HOLD.as_secs() as u32)]
    pub max_hold: u32,

    /// The RoleBinding that lifts the hold, and the Role that it binds, in POD_NAMESPACE, or "" for none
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

    /// Only clean up after an uninstall: end the surges, free the pods that wait under our rules, and mark our objects
    #[arg(long, conflicts_with = "check")]
    pub sweep: bool,

    #[command(flatten)]
    pub settings: Settings,

    #[command(flatten)]
    pub common: CommonArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let shutdown = process::shutdown_signal()?;
    if let Some(seconds) = args.check {
        return tokio::select! {
            checked = check::run(&args.lease, Duration::from_secs(seconds.into())) => checked,
            () = shutdown => anyhow::bail!("stopped before the installation was seen to work"),
        };
    }
    args.settings.validate()?;
    let client = Client::connect().await.context("cannot reach a cluster; set KUBECONFIG")?;
    if args.sweep {
        return sweep::run(&client, &args.settings.disabled).await;
    }
    serve(&args, &client, shutdown).await
}

/// Stands by until this process is elected, and then leads until it loses the Lease or is stopped.
async fn serve(
    args: &Args,
    client: &Client,
    shutdown: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let mut shutdown = pin!(shutdown);
    let lease = Id::new(client.namespace(), &args.lease);
    let candidate = Candidate::connect(&lease, &args.settings).await?;
    let controller = prepare(args, client, &candidate).await?;
    let context = controller.context.clone();

    let mut election = candidate.compete();
    tokio::select! {
        () = election.won() => {}
        () = &mut shutdown => return Ok(()),
    }
    tokio::select! {
        biased;
        lost = election.lost() => return lost,
        () = shutdown => {}
        () = lead(args, client, controller) => anyhow::bail!("the watches ended"),
    }
    election.resign().await?;

    let has_replacements = context.store.read().pods.all().any(|pod| pod.replaces().is_some());
    if has_replacements {
        farewell::unless_succeeded(client, &lease).await.context("cannot delete replacements")?;
    }
    Ok(())
}

/// Makes a controller that can write only while the candidate leads, and serves its metrics and probes.
async fn prepare(
    args: &Args,
    client: &Client,
    candidate: &Candidate,
) -> anyhow::Result<Controller> {
    let term = candidate.term();
    let leader = client.clone().while_leading(move || term.is_running());
    let mut registry = process::registry();
    let controller =
        Controller::new(leader, Box::new(calls::Tcp), args.settings.clone(), &mut registry);

    // A standby counts as ready, or a rolling update would never get to stop the leader.
    let (is_standby, context) = (candidate.standby_flag(), controller.context.clone());
    let ready = move || {
        let is_ready = is_standby.load(Ordering::Relaxed) || context.is_synced();
        if is_ready { Ok(()) } else { Err("caches are not synced") }
    };
    args.common.serve_admin(registry, ready).await?;
    Ok(controller)
}

/// Does the leader's work. The watches start only here, so our caches are no older than the last leader's.
async fn lead(args: &Args, client: &Client, controller: Controller) {
    if !args.settings.serves_spreads() {
        return controller.run().await;
    }
    let context = controller.context.clone();
    let longest_hold = Duration::from_secs(args.max_hold.into());
    let mut tasks =
        coverage::start(context.clone(), client, &args.outage_binding, longest_hold).await;
    tasks.spawn(unserved::keep_marked(context.cluster().clone(), args.settings.disabled.clone()));
    if !args.hold_binding.is_empty() {
        tasks.spawn(spread::keep_roles(context, args.hold_binding.clone()));
    }
    controller.run().await;
}
