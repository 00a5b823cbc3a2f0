//! The benchmark. docs/performance.md has the method and the figures.

// As in the tests, a failed step should stop the run and say why.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod burst;
mod bystanders;
mod extensions;
mod footprint;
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

    /// Only time bursts, on this cluster, whatever serves WorkloadSpread there.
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
    /// Pods that no spread targets, and a spread beside a busy one
    Bystanders,
    /// Memory, and a settled cluster
    Footprint,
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
        burst::elsewhere(kubeconfig, args.pods, args.runs);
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
            Part::Footprint => footprint::measure(&mut report),
            Part::Grid => extensions::grid(&mut report),
            Part::Config => extensions::config(&mut report, args.runs),
            Part::IdleConfigs => extensions::idle_configs(&mut report),
        }
    }
    report.finish()
}
