//! `kubectl spread`. Each command builds a report from the shared rules, and `output` prints it.

mod check;
mod clean;
mod cluster;
mod complete;
mod connect;
mod diff;
mod events;
mod explain;
mod files;
mod fleet;
mod output;
mod plan;
mod preview;
mod reference;
mod report;
mod status;
mod switch;

use std::{io, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};

use crate::switch::{SubsetArgs, Switch};

/// Shows, explains, previews and pauses WorkloadSpreads and SpreadPolicies.
///
/// It exits with 1 if a command fails or finds a mistake, and with 2 if it is used wrongly.
#[derive(Parser)]
#[command(name = "kubectl-spread", bin_name = "kubectl spread", version)]
struct Args {
    #[command(subcommand)]
    command: Command,

    /// Print for programs instead of people
    #[arg(short, long, global = true, value_name = "FORMAT")]
    output: Option<output::Format>,

    #[command(flatten, next_help_heading = "Options as in kubectl")]
    scope: connect::Scope,
}

#[derive(Subcommand)]
enum Command {
    /// Show the wanted and the actual pods of each subset, and who goes first on scale-in
    ///
    /// It also shows the progress of SpreadPolicies, Rebalancers, StatefulGrids and ConfigSyncs.
    Status(status::Args),
    /// Say why a pod is where it is, or why a workload has the spread that it has
    Explain(explain::Args),
    /// Show the pods and requests in each subset, what they save, and what holds the rest back
    Report(report::Args),
    /// List what was done to spreads and their workloads, oldest first
    Events(events::Args),
    /// Show the shape at each size, from files and without a cluster
    Plan(plan::Args),
    /// Validate files without a cluster
    Check(check::Args),
    /// Show what applying files would do to the cluster, and write nothing
    Diff(diff::Args),
    /// Let new pods start unplaced, and free those that are pending
    Pause(switch::Args),
    /// End a pause
    Resume(switch::Args),
    /// Send a subset's new and pending pods to its fallback, or to the other subsets
    Close(SubsetArgs),
    /// Let a subset that was closed by hand take pods again
    Open(SubsetArgs),
    /// Stop the moves of Rebalancers, while new pods are still placed
    Freeze(switch::Args),
    /// End a freeze
    Thaw(switch::Args),
    /// Remove our labels, annotations and deletion costs from pods
    Clean(clean::Args),
    /// Print a completion script for calling kubectl-spread directly
    ///
    /// For `kubectl spread`, put a link named kubectl_complete-spread to this program on your PATH.
    Completion { shell: clap_complete::Shell },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let result = match complete::requested() {
        Some(words) => complete::run(&words).await,
        None => run(Args::parse()).await,
    };
    result.unwrap_or_else(|error| {
        // A broken pipe is no failure. It happens under `| head`, when the reader has all that it
        // wanted.
        let cause = error.downcast_ref().map(io::Error::kind);
        if cause == Some(io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

async fn run(Args { command, scope, output }: Args) -> anyhow::Result<ExitCode> {
    let printer = output::Printer(output);
    match command {
        Command::Status(args) => args.run(&scope, printer).await?,
        Command::Explain(args) => args.run(&scope, printer).await?,
        Command::Report(args) => args.run(&scope, printer).await?,
        Command::Events(args) => args.run(&scope, printer).await?,
        Command::Plan(args) => args.run(&scope, printer)?,
        Command::Check(args) => return args.run(&scope, printer),
        Command::Diff(args) => args.run(&scope, printer).await?,
        Command::Pause(args) => return args.turn_on(Switch::Pause, &scope, printer).await,
        Command::Resume(args) => return args.turn_off(Switch::Pause, &scope, printer).await,
        Command::Close(SubsetArgs { subset, args }) => {
            return args.turn_on(Switch::Close(&subset), &scope, printer).await;
        }
        Command::Open(SubsetArgs { subset, args }) => {
            return args.turn_off(Switch::Close(&subset), &scope, printer).await;
        }
        Command::Freeze(args) => return args.turn_on(Switch::Freeze, &scope, printer).await,
        Command::Thaw(args) => return args.turn_off(Switch::Freeze, &scope, printer).await,
        Command::Clean(args) => return args.run(&scope, printer).await,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "kubectl-spread", &mut script);
            output::write(&String::from_utf8_lossy(&script))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
