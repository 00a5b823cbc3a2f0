//! The kinds that can be enabled beside the WorkloadSpread.

use clap::ValueEnum;
use prometheus_client::registry::Registry;
use spread_core::{objects::TERMINATION_TAINTS, rebalancer::budget::DEFAULT_MAX_MOVES};

use crate::{
    cluster::Resources,
    config_sync::ConfigSyncer,
    dispatch::Controller,
    extension::{self, Operator},
    fleet::PolicyReporter,
    grid::GridOperator,
    rebalancer::{Leftovers, Mover},
    spread,
};

#[derive(Clone, Debug, clap::Args)]
pub struct ExtensionArgs {
    /// Further kinds to serve
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    pub(crate) enable: Vec<Feature>,

    /// The most pods that all Rebalancers together move at once
    #[arg(long, value_name = "COUNT", default_value_t = DEFAULT_MAX_MOVES, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) max_moves: u32,

    /// The keys of the taints that give notice of a node's end, and so start evacuations
    #[arg(long, value_name = "KEYS", value_delimiter = ',', default_values = TERMINATION_TAINTS)]
    pub(crate) termination_taints: Vec<String>,

    /// Let hooks call pods that have loopback addresses, as those of the sandbox do
    #[arg(long)]
    pub(crate) allow_loopback_hooks: bool,

    /// Let hooks run commands in pods. Only the chart's admission policy checks who writes them
    #[arg(long)]
    pub(crate) allow_exec_hooks: bool,

    /// The ClusterRole that a status says to bind to --account, when a hook may not read its Secret
    #[arg(long, value_name = "NAME", requires = "account")]
    pub(crate) secrets_role: Option<String>,

    /// This process's service account
    #[arg(long, value_name = "NAMESPACE:NAME")]
    pub(crate) account: Option<String>,

    /// The cluster's DNS domain, for ${pod.fqdn} in hooks
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local")]
    pub(crate) cluster_domain: String,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Feature {
    Rebalancer,
    StatefulGrid,
    ConfigSync,
    SpreadPolicy,
}

impl Feature {
    pub(crate) fn kind(self) -> &'static str {
        match self {
            Self::Rebalancer => Mover::KIND,
            Self::StatefulGrid => GridOperator::KIND,
            Self::ConfigSync => ConfigSyncer::KIND,
            Self::SpreadPolicy => PolicyReporter::KIND,
        }
    }
}

impl<C: Resources> Controller<C> {
    /// Serves these kinds too, and registers the gauges of every kind. It is called once.
    pub fn enable(&mut self, features: &[Feature], registry: &mut Registry) {
        let mut gauges = spread::gauges(self.context.clone());
        self.tasks.spawn(self.context.queues.leftovers.serve(Leftovers(self.context.clone())));
        self.context.fleet.set_rebalancing(features.contains(&Feature::Rebalancer));
        if !features.is_empty() {
            self.context.metrics.register_extensions(registry);
        }
        for feature in Feature::value_variants().iter().filter(|one| features.contains(one)) {
            let serve = match feature {
                Feature::Rebalancer => extension::serve::<Mover, C>,
                Feature::StatefulGrid => extension::serve::<GridOperator, C>,
                Feature::ConfigSync => extension::serve::<ConfigSyncer, C>,
                Feature::SpreadPolicy => extension::serve::<PolicyReporter, C>,
            };
            gauges.other_kinds.push(serve(self.context.clone(), registry, &mut self.tasks));
        }
        registry.register_collector(Box::new(gauges));
    }
}
