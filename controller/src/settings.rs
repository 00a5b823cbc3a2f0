//! The flags that say what the reconcilers do.
//!
//! Each default is what the chart passes with its default values, and a test of the chart checks that.
//! The exceptions are `--enable` and `--disabled`: both need further rights, so the chart names the kinds.

use spread_core::{
    objects::TERMINATION_TAINTS,
    rebalancer::{DEFAULT_FIRST_PODS_SECONDS, budget::DEFAULT_MAX_MOVES},
    timers::NODE_WAIT,
};

#[derive(Clone, Debug, clap::Args)]
pub struct Settings {
    /// After a webhook outage, annotate workloads that are short of pods so that they retry at once
    #[arg(long, value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set)]
    pub retry_after_outage: bool,

    /// How long a pod may wait for a node, as for an autoscaler's, before its spread is not Ready
    #[arg(long, value_name = "SECONDS", default_value_t = NODE_WAIT.as_secs() as u32)]
    pub node_wait: u32,

    /// Serve only the kinds of --enable, beside the controller of spreads that has this Lease
    ///
    /// This process waits while that controller serves any of the same kinds, so that no object has two
    /// processes at work on it.
    #[arg(long, value_name = "LEASE", requires = "enable")]
    pub beside: Option<String>,

    /// Further kinds to serve
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    pub enable: Vec<Feature>,

    /// The kinds that no process serves. Their stored objects are marked as not Ready
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    pub disabled: Vec<Feature>,

    /// Replace a Deployment's misplaced first pods if its spread arrives within this time; 0 for never
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_FIRST_PODS_SECONDS)]
    pub first_pods: u32,

    /// The most pods that all Rebalancers together move at once
    #[arg(long, value_name = "COUNT", default_value_t = DEFAULT_MAX_MOVES, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_moves: u32,

    /// The keys of the taints that give notice of a node's end, and so start evacuations
    #[arg(long, value_name = "KEYS", value_delimiter = ',', default_values = TERMINATION_TAINTS)]
    pub termination_taints: Vec<String>,

    /// Let hooks call pods that have loopback addresses, as those of the sandbox do
    #[arg(long)]
    pub allow_loopback_hooks: bool,

    /// Let hooks run commands in pods. Only the chart's admission policy checks who writes them
    #[arg(long)]
    pub allow_exec_hooks: bool,

    /// The ClusterRole that grants Secrets. If a hook may not read one, its status says to bind this to --account
    #[arg(long, value_name = "NAME", requires = "account")]
    pub secrets_role: Option<String>,

    /// This process's service account
    #[arg(long, value_name = "NAMESPACE:NAME")]
    pub account: Option<String>,

    /// The cluster's DNS domain, for ${pod.fqdn} in hooks
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local")]
    pub cluster_domain: String,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Feature {
    Rebalancer,
    StatefulGrid,
    ConfigSync,
    SpreadPolicy,
}

impl Settings {
    pub fn serves_spreads(&self) -> bool {
        self.beside.is_none()
    }

    pub fn serves(&self, feature: Feature) -> bool {
        self.enable.contains(&feature)
    }

    /// Refuses a combination of flags that cannot work.
    pub fn validate(&self) -> anyhow::Result<()> {
        if !self.serves_spreads()
            && let Some(feature) = self.enable.iter().find(|feature| feature.needs_spreads())
        {
            let kind = feature.kind();
            anyhow::bail!(
                "a {kind} needs the controller of spreads; enable it there, without --beside"
            );
        }
        Ok(())
    }
}

impl Feature {
    pub fn kind(self) -> &'static str {
        match self {
            Self::Rebalancer => "Rebalancer",
            Self::StatefulGrid => "StatefulGrid",
            Self::ConfigSync => "ConfigSync",
            Self::SpreadPolicy => "SpreadPolicy",
        }
    }

    /// Whether this kind works from the caches of the controller of spreads.
    pub fn needs_spreads(self) -> bool {
        matches!(self, Self::Rebalancer | Self::SpreadPolicy)
    }
}
