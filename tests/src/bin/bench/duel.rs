//! Timing one step of a workload's life beside its baseline, in one cluster.

use std::time::Duration;

use crate::{
    report::{Report, median},
    rig::{Rig, await_quiet, cpu_seconds, writes},
};

/// What a step cost. The writes that follow it belong to it.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub seconds: f64,
    pub status_writes: f64,
    pub pod_patches: f64,
}

impl Cost {
    pub fn of(rig: &Rig, step: impl FnOnce() -> Duration) -> Self {
        let before = await_quiet(|| writes(&rig.sandbox.api));
        let spent = rig.programs().map(|(name, pids)| (name, cpu_seconds(&pids), pids));
        let seconds = step().as_secs_f64();
        let spent =
            spent.map(|(name, then, pids)| format!("{name} {:.2}", cpu_seconds(&pids) - then));
        let after = await_quiet(|| writes(&rig.sandbox.api));
        let (status_writes, pod_patches) = (after.0 - before.0, after.1 - before.1);
        eprintln!(
            "  {seconds:.2} s, {status_writes} status writes, {pod_patches} pod patches; CPU seconds: {}",
            spent.join(", ")
        );
        Self { seconds, status_writes, pod_patches }
    }
}

/// The medians of one step.
pub struct Duel {
    pub what: &'static str,
    pub baseline: Cost,
    pub ours: Cost,
}

impl Duel {
    /// Has each side go first in turn. `steps` is told whether it is ours, and does one of each.
    pub fn run<const N: usize>(
        what: [&'static str; N],
        runs: u32,
        mut steps: impl FnMut(bool) -> [Cost; N],
    ) -> [Self; N] {
        let mut costs = [Vec::new(), Vec::new()];
        for run in 0..runs {
            for is_ours in [run % 2 == 1, run % 2 == 0] {
                eprintln!(
                    "{what:?}, run {}, {}",
                    run + 1,
                    if is_ours { "ours" } else { "baseline" }
                );
                costs[usize::from(is_ours)].push(steps(is_ours));
            }
        }
        std::array::from_fn(|step| {
            let [baseline, ours] = costs.each_ref().map(|all| {
                let of = |value: fn(&Cost) -> f64| median(all.iter().map(|run| value(&run[step])));
                Cost {
                    seconds: of(|cost| cost.seconds),
                    status_writes: of(|cost| cost.status_writes),
                    pod_patches: of(|cost| cost.pod_patches),
                }
            });
            Self { what: what[step], baseline, ours }
        })
    }

    pub fn at_most(&self, report: &mut Report, ratio: f64) {
        let Self { what, baseline, ours } = self;
        println!(
            "\n{what}: {:.2} s against {:.2} s, with {} status writes and {} pod patches.",
            ours.seconds, baseline.seconds, ours.status_writes, ours.pod_patches
        );
        report.at_most(
            &format!("{what}: time over the baseline's"),
            ours.seconds / baseline.seconds,
            ratio,
        );
    }
}
