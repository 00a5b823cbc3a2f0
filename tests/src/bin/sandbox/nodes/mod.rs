//! The release's own files on real nodes. Each step goes on with what the one before has left.

mod cluster;
mod databases;
mod faults;
mod install;
mod moves;
mod upgrades;

use std::time::Instant;

use cluster::Cluster;

pub fn run() {
    let cluster = Cluster::connect();
    let step = |name: &str, run: fn(&Cluster)| {
        println!("{name}");
        let started = Instant::now();
        run(&cluster);
        println!("  ok, {:.0?}", started.elapsed());
    };
    step("The release's files are whole, and its image is the Dockerfile's", install::files);
    step("The README's Install block, under restricted Pod Security", install::readme);
    step("A rolling restart and an upgrade, under churn", upgrades::under_churn);
    step("A hook on a real pod address", upgrades::hook);
    step("A single replica moves, and its Service answers throughout", moves::single_replica);
    step("The node of a single replica is drained, with us and without", moves::drains);
    step("Redis, PostgreSQL and etcd, from their examples", databases::all);
    step("The loss of the leading controller's node", faults::node_loss);
    step("A cold start", faults::cold_start);
    step("A supplied certificate, the host's network and an assigned user", upgrades::platform);
    step("Uninstalling in mid-move, and installing again with Helm 3 and 4", install::again);
    step("The plain manifest", install::plain_manifest);
}

pub fn run_databases() {
    let cluster = Cluster::connect();
    install::readme(&cluster);
    cluster.upgrade("--set configSync.enabled=true,statefulGrid.enabled=true,hooks.allowExec=true");
    databases::all(&cluster);
    println!("The examples for the databases pass");
}
