//! A seeded, deterministic simulation of the real webhook and controller logic.
//!
//! The watches, the Lease, admission and the controller run unchanged on
//! one thread with a virtual clock, against a small model of the API server, the scheduler and the
//! workload controllers.
//!
//! `SIM_SEED=7` runs one seed and prints what happened. `SIM_SEEDS=100000` runs more.

#![allow(clippy::unwrap_used, clippy::panic)]

mod api;
mod app;
mod application;
mod availability;
mod cloud;
mod config_sync;
mod deployment;
mod drain;
mod drought;
mod etcd;
mod evictions;
mod grid;
mod manifests;
mod members;
mod owners;
mod pools;
mod port;
mod processes;
mod promises;
mod requests;
mod rollout;
mod scenario;
mod surge;
mod watches;
mod world;

use world::Guard;

/// What went wrong first, if anything did, and all that happened.
type Run = (Result<(), String>, Vec<String>);

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

fn simulate<T>(future: impl Future<Output = T>) -> T {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(future)
}

fn run(seed: u64, guard: Guard) -> Run {
    simulate(scenario::run(seed, guard))
}

fn roll_out(seed: u64, guard: Guard) -> Run {
    let case = rollout::Case::draw(seed);
    let (with, without) = (simulate(case.play(Some(guard))), simulate(case.play(None)));
    (case.judge(&with, &without), with.trace)
}

fn live(seed: u64, guard: Guard) -> Run {
    let case = availability::Case::draw(seed);
    let (with, without) = (simulate(case.play(Some(guard))), simulate(case.play(None)));
    (case.judge(&with, &without), with.trace)
}

fn drain(seed: u64, guard: Guard) -> Run {
    simulate(drain::run(seed, guard))
}

fn drought(seed: u64, guard: Guard) -> Run {
    simulate(drought::run(seed, guard))
}

fn surge(seed: u64, guard: Guard) -> Run {
    simulate(surge::run(seed, guard))
}

fn grid(seed: u64, guard: Guard) -> Run {
    simulate(grid::run(seed, guard))
}

fn config_sync(seed: u64, guard: Guard) -> Run {
    simulate(config_sync::run(seed, guard))
}

fn check_seeds(run: fn(u64, Guard) -> Run) {
    check_part_of_seeds(run, 1);
}

/// Plays one in `parts` of the usual number of seeds, for a scenario whose seeds take longer.
fn check_part_of_seeds(run: fn(u64, Guard) -> Run, parts: u64) {
    if let Some(seed) = variable("SIM_SEED") {
        let (result, trace) = run(seed, Guard::Kept);
        println!("{}", trace.join("\n"));
        return result.unwrap();
    }
    let (start, seeds) = (variable("SIM_START").unwrap_or(0), variable("SIM_SEEDS").unwrap_or(24));
    let seeds = seeds.div_ceil(parts);
    let threads = std::thread::available_parallelism().unwrap().get();
    let failures: Vec<_> = std::thread::scope(|scope| {
        let failed = move |seed| {
            let result = std::panic::catch_unwind(|| run(seed, Guard::Kept).0)
                .unwrap_or(Err("panicked".into()));
            result
                .err()
                .map(|why| format!("SIM_SEED={seed}: {why}"))
                .inspect(|why| println!("{why}"))
        };
        let share = |first| {
            scope.spawn(move || {
                (start + first..start + seeds)
                    .step_by(threads)
                    .filter_map(failed)
                    .collect::<Vec<_>>()
            })
        };
        let running: Vec<_> = (0..threads as u64).map(share).collect();
        running.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(failures.is_empty(), "{} of {seeds} seeds failed", failures.len());
}

#[test]
fn caps_hold_counts_converge_and_writes_stop() {
    check_seeds(run);
}

#[test]
fn a_rollout_that_ends_without_a_spread_ends_with_one() {
    check_seeds(roll_out);
}

#[test]
fn a_pod_that_runs_without_a_spread_runs_with_one_at_most_one_wait_later() {
    check_seeds(live);
}

#[test]
fn a_fleet_waits_once_sends_one_probe_and_reopens_together() {
    check_part_of_seeds(drought, 4);
}

#[test]
fn no_pod_goes_undrained_and_none_stays_drained() {
    check_seeds(drain);
}

#[test]
fn no_extra_pod_stays_and_no_eviction_is_held_past_the_timeout() {
    check_seeds(surge);
}

#[test]
fn a_deployments_first_pods_get_into_shape_without_a_gap_through_crashes() {
    check_seeds(|seed, guard| simulate(surge::run_first_pods(seed, guard)));
}

#[test]
fn no_member_of_a_grid_goes_undrained_and_every_unit_settles() {
    check_seeds(grid);
}

#[test]
fn every_pod_ends_with_the_newest_settings() {
    check_seeds(config_sync);
}

#[test]
fn a_seed_always_takes_the_same_course() {
    for seed in 0..2 {
        for play in [run, roll_out, live, surge, drain, grid, config_sync] {
            assert_eq!(play(seed, Guard::Kept), play(seed, Guard::Kept), "seed {seed}");
        }
    }
}

/// The simulation can fail.
#[track_caller]
fn expect_fault(run: fn(u64, Guard) -> Run, guard: Guard, fault: &str) {
    let seed = (0..200).find(|seed| run(*seed, guard).0.is_err_and(|why| why.contains(fault)));
    assert!(seed.is_some(), "no seed finds that {fault}");
    println!("found by seed {}", seed.unwrap());
}

#[test]
fn with_slots_filled_strictly_in_order_a_rollout_hangs() {
    expect_fault(roll_out, Guard::Unrouted, "hangs");
}

#[test]
fn with_a_subset_reopened_in_place_of_a_probe_several_pods_wait_there() {
    expect_fault(live, Guard::NoProbe, "wait in the closed subset");
}

#[test]
fn without_the_conflict_guard_a_cap_is_exceeded() {
    expect_fault(run, Guard::Broken, "exceeds its cap");
}

#[test]
fn with_records_that_a_slow_create_outlives_a_cap_is_exceeded() {
    expect_fault(run, Guard::ShortRecords, "exceeds its cap");
}

#[test]
fn with_each_deletion_written_at_once_replacements_starve() {
    expect_fault(run, Guard::EagerDeletions, "starves");
}

#[test]
fn with_a_dead_watch_trusted_pods_pass_unplaced() {
    expect_fault(run, Guard::TrustedWatches, "passes unplaced");
}

#[test]
fn with_a_hooks_answer_unread_a_pod_goes_undrained() {
    expect_fault(drain, Guard::UnreadAnswers, "goes undrained");
    expect_fault(grid, Guard::UnreadAnswers, "goes undrained");
}

#[test]
fn with_a_replacement_trusted_too_soon_the_ready_pods_drop() {
    expect_fault(surge, Guard::HastyReadiness, "pods are available");
}
