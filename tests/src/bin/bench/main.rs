//! The benchmark. docs/performance.md has the method and the figures.

// As in the tests, a failed step should stop the run and say why.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod burst;
mod bystanders;
mod duel;
mod extensions;
mod fleet;
mod footprint;
mod growth;
mod life;
mod nodes;
mod report;
mod rig;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

use crate::{burst::Variant, report::Report};

/// Measures workload-spread and its baselines on fresh sandboxes, and checks the targets.
#[derive(Parser)]
struct Args {
    /// The parts to run; all of them by default
    parts: Vec<Part>,

    /// Repetitions of the 1,000-pod burst. The larger parts get about half as many
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,

    /// Only time bursts, in turn on a sandbox and on this cluster, whatever serves WorkloadSpread there.
    /// It makes thousands of pods, in namespaces that it deletes afterwards
    #[arg(long, value_name = "FILE", conflicts_with = "parts")]
    kubeconfig: Option<PathBuf>,

    /// The size of a burst with --kubeconfig
    #[arg(long, default_value_t = 1000, requires = "kubeconfig")]
    pods: u64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// One Deployment from 0 to 1,000 pods
    Burst,
    /// The same to 10,000 pods
    Large,
    /// The same to 300 pods, at Kubernetes' default of 20 requests a second
    DefaultRate,
    /// One pod at a time
    OneCreate,
    /// A rollout of 1,000 pods
    Rollout,
    /// A scale-in, and deleting a namespace
    Shrink,
    /// A Job of 2,000 pods
    Job,
    /// The same, and one of 20,000
    LargeJob,
    /// An edit of the percentages of 3,000 pods
    RatioEdit,
    /// Pods in a namespace without spreads
    Outsiders,
    /// Pods that no spread targets, and a spread beside a busy one
    Bystanders,
    /// Nodes that join beside 1,000 spreads
    Nodes,
    /// Memory beside 50,000 pods in namespaces without spreads
    OtherPods,
    /// Memory for each of 100,000 pods of StatefulSets
    PerPod,
    /// Memory and sockets for 1,000 namespaces with a spread each, and their cost once settled
    Footprint,
    /// One policy for 2,000 workloads in 200 namespaces
    Fleet,
    /// kubectl spread report for the same
    Report,
    /// 1,000 Rebalancers in one namespace, and one workload's pods beside them
    Rebalancers,
    /// An edit of one of 100 policies, and 500 namespaces with a skipped workload
    Policies,
    /// The garbage collector's reads for 1,000 spreads in one namespace
    Owners,
    /// A grid of 200 units over 2,000 nodes
    Grid,
    /// One change of a configuration to 1,000 pods
    Config,
    /// 1,000 ConfigSyncs with nothing to do
    IdleConfigs,
}

fn main() -> std::process::ExitCode {
    let args = Args::parse();
    let mut report = Report::default();
    if let Some(kubeconfig) = &args.kubeconfig {
        burst::side_by_side(kubeconfig, args.pods, args.runs);
        return report.finish();
    }
    let parts = if args.parts.is_empty() { Part::value_variants() } else { &args.parts };
    for part in parts {
        match part {
            Part::Burst => burst::compare(&mut report, &Variant::ALL, 1_000, args.runs),
            Part::Large => {
                burst::compare(&mut report, &Variant::TARGETED, 10_000, args.runs.div_ceil(2))
            }
            Part::Bystanders => bystanders::measure(&mut report, args.runs.div_ceil(2)),
            Part::DefaultRate => burst::at_default_rate(&mut report),
            Part::OneCreate => bystanders::one_create(&mut report),
            Part::Rollout => life::rollout(&mut report, args.runs.div_ceil(2)),
            Part::Shrink => life::shrink(&mut report, args.runs.div_ceil(2)),
            Part::Job => life::job(&mut report, args.runs.div_ceil(2), false),
            Part::LargeJob => life::job(&mut report, 1, true),
            Part::RatioEdit => life::ratio_edit(&mut report),
            Part::Outsiders => bystanders::outsiders(&mut report, args.runs * 2),
            Part::Nodes => nodes::measure(&mut report),
            Part::OtherPods => footprint::beside_other_pods(&mut report),
            Part::PerPod => footprint::per_pod(&mut report),
            Part::Footprint => footprint::many_namespaces(&mut report),
            Part::Fleet => fleet::measure(&mut report),
            Part::Report => fleet::measure_report(&mut report),
            Part::Rebalancers => growth::rebalancers(&mut report),
            Part::Policies => growth::policies(&mut report),
            Part::Owners => growth::owners(&mut report),
            Part::Grid => extensions::grid(&mut report),
            Part::Config => extensions::config(&mut report, args.runs),
            Part::IdleConfigs => extensions::idle_configs(&mut report),
        }
    }
    report.finish()
}
