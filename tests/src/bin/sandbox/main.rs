//! The sandbox from the command line. The Makefile has a target for each command.

// As in the tests, a failed step should stop the run and say why.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod demo;
mod fixtures;
mod neighbours;
mod nodes;
mod upgrade;

use std::path::PathBuf;

use clap::Parser;
use spread_tests::{
    RUNTIME, Sandbox,
    sandbox::{Cluster, Options, built, tools},
};

/// A real Kubernetes control plane on loopback, with workload-spread installed.
#[derive(Parser)]
enum Command {
    /// Run the cluster until Ctrl-C
    Up {
        /// Leave out the chart and the scheduler, to measure another implementation with `bench`
        #[arg(long)]
        bare: bool,
    },
    /// Spread two example workloads, and scale them up and down
    Demo,
    /// Capture the AdmissionReviews in tests/fixtures again
    Fixtures,
    /// Install dist/ on the real nodes of tests/nodes/run.sh, and put it through a bad day
    Nodes {
        /// Only run the examples for the databases
        #[arg(long)]
        databases: bool,
    },
    /// Have the real Argo CD sync the chart, a policy and an application; see tests/neighbours.sh
    ArgoCd,
    /// Move pods beside the real HorizontalPodAutoscaler
    Hpa,
    /// Upgrade a release to this checkout under churn, and roll it back
    Upgrade {
        /// A folder with the release's `chart` and `bin`
        release: PathBuf,
        /// Only capture what it stores, in tests/released
        #[arg(long)]
        capture: bool,
    },
}

fn main() {
    match Command::parse() {
        Command::Up { bare: false } => up(&start()),
        Command::Up { bare: true } => up(&Cluster::start(false)),
        Command::Demo => demo::run(&start()),
        Command::Fixtures => fixtures::capture(&start()),
        Command::Nodes { databases: false } => nodes::run(),
        Command::Nodes { databases: true } => nodes::run_databases(),
        Command::ArgoCd => neighbours::argo_cd::run(),
        Command::Hpa => neighbours::hpa::run(),
        Command::Upgrade { release, capture: false } => upgrade::run(&release),
        Command::Upgrade { release, capture: true } => upgrade::capture(&release),
    }
}

fn start() -> Sandbox {
    tools();
    println!(
        "Starting etcd, the API server, the controller manager and the scheduler, and installing the chart"
    );
    Sandbox::start(Options::extended().replacing_first_pods())
}

fn up(sandbox: &Cluster) {
    println!("\nThe sandbox is ready. In another terminal:\n");
    println!("  export KUBECONFIG={}", sandbox.kubeconfig.display());
    println!(
        "  export PATH={}:{}:$PATH",
        tools().display(),
        built("kubectl-spread").parent().unwrap().display()
    );
    println!("  kubectl apply -f examples/three-zones.yaml");
    println!("  kubectl spread status\n");
    println!("Logs are in {}. Ctrl-C removes everything.", sandbox.processes.folder().display());
    RUNTIME.block_on(async { spread_shared::process::shutdown_signal().unwrap().await });
}
