//! The Rebalancer, the StatefulGrid and the ConfigSync. A kind that is not enabled costs nothing.
//!
//! The `supervisor` gives each object a task, which takes one `turn` after another. The kinds share
//! the `hook` and the `drain` engine.

mod config_sync;
mod drain;
mod gauges;
mod grid;
mod hook;
mod hub;
mod rebalancer;
mod removal;
mod supervisor;
mod turn;

use std::sync::Arc;

use prometheus_client::registry::Registry;
use spread_shared::cluster::{Client, Error};
use tokio::task::JoinSet;

pub(crate) use self::supervisor::Stored;
use self::supervisor::{Operator, Supervisor};
use crate::{gauges::Conditions, live::Live, reconcile::Context};

#[derive(Clone, Debug, clap::Args)]
pub struct ExtensionArgs {
    /// Further kinds to serve
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    enable: Vec<Feature>,

    /// Let hooks call pods that have loopback addresses, as those of the sandbox do
    #[arg(long)]
    allow_loopback_hooks: bool,

    /// The cluster's DNS domain, for ${pod.fqdn} in hooks
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local")]
    cluster_domain: String,
}

impl ExtensionArgs {
    pub(crate) fn kinds(&self) -> Vec<&'static str> {
        let kind = |feature: &Feature| match feature {
            Feature::Rebalancer => rebalancer::Mover::KIND,
            Feature::StatefulGrid => grid::Keeper::KIND,
            Feature::ConfigSync => config_sync::Syncer::KIND,
        };
        self.enable.iter().map(kind).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Feature {
    Rebalancer,
    StatefulGrid,
    ConfigSync,
}

/// What every task shares.
struct Env {
    core: Arc<Context<Live>>,
    hooks: hook::Caller,
    hubs: config_sync::Hubs,
    metrics: gauges::Counters,
}

impl Env {
    /// The client, for as long as we lead.
    fn client(&self) -> Result<&Client, Error> {
        self.core.ledger.cluster.leader()
    }
}

/// The enabled kinds. They wait for the core's caches, and so for the Lease. Dropping it stops them.
pub fn start(
    args: ExtensionArgs,
    core: Arc<Context<Live>>,
    registry: &mut Registry,
    conditions: &mut Vec<Conditions>,
) -> JoinSet<()> {
    fn spawn<O: Operator>(
        env: &Arc<Env>,
        registry: &mut Registry,
        tasks: &mut JoinSet<()>,
    ) -> Conditions {
        let supervisor = Supervisor::<O>::new(env.clone());
        let gauges = supervisor.gauges();
        let conditions = (O::KIND, gauges.conditions());
        registry.register_collector(Box::new(gauges));
        tasks.spawn(supervisor.run());
        conditions
    }

    let mut tasks = JoinSet::new();
    if args.enable.is_empty() {
        return tasks;
    }
    let hooks = hook::Caller::new(args.allow_loopback_hooks, args.cluster_domain);
    let env = Arc::new(Env {
        core,
        hooks,
        hubs: Default::default(),
        metrics: gauges::Counters::register(registry),
    });
    if args.enable.contains(&Feature::Rebalancer) {
        conditions.push(spawn::<rebalancer::Mover>(&env, registry, &mut tasks));
    }
    if args.enable.contains(&Feature::StatefulGrid) {
        conditions.push(spawn::<grid::Keeper>(&env, registry, &mut tasks));
    }
    if args.enable.contains(&Feature::ConfigSync) {
        conditions.push(spawn::<config_sync::Syncer>(&env, registry, &mut tasks));
    }
    tasks
}
