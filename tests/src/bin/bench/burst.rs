//! One Deployment scaled from 0, with every pod in a capped subset.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use serde_json::json;
use spread_tests::{Namespace, eventually_eq, manifests::spread, sandbox::Api};

use crate::{
    duel::Cost,
    report::{Report, median},
    rig::{Rig, await_quiet, exempt_namespace, scale_up, shape, writes},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Variant {
    NoWebhook,
    FixedPatch,
    Counts,
    Percentages,
    TwoReplicas,
}

impl Variant {
    /// The baseline, and the variants that have targets.
    pub const TARGETED: [Self; 3] = [Self::FixedPatch, Self::Counts, Self::Percentages];
    pub const ALL: [Self; 5] =
        [Self::NoWebhook, Self::FixedPatch, Self::Counts, Self::Percentages, Self::TwoReplicas];

    fn name(self) -> &'static str {
        match self {
            Self::NoWebhook => "No webhook",
            Self::FixedPatch => "Fixed patch",
            Self::Counts => "Counts",
            Self::Percentages => "Percentages",
            Self::TwoReplicas => "Counts, two replicas",
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Sample {
    seconds: f64,
    status_writes: f64,
    pod_patches: f64,
    misplaced: f64,
    largest_kib: f64,
}

type Samples = BTreeMap<Variant, Vec<Sample>>;

pub fn compare(report: &mut Report, variants: &[Variant], pods: u64, runs: u32) {
    let mut samples = Samples::new();
    for run in 0..runs as usize {
        let rig = Rig::start();
        let (sandbox, product) = (&rig.sandbox, &rig.sandbox.product);
        // A cluster slows down as it fills, so each variant gets each place in the order.
        for variant in variants.iter().copied().cycle().skip(run).take(variants.len()) {
            eprintln!("{pods} pods, run {}, {}", run + 1, variant.name());
            let sample = if matches!(variant, Variant::NoWebhook | Variant::FixedPatch) {
                // The baselines do not pay for our controller's watch.
                product.stop_controller();
                let ns = if variant == Variant::NoWebhook {
                    exempt_namespace(&sandbox.api)
                } else {
                    rig.fixed_patch_namespace()
                };
                Sample {
                    seconds: Cost::of(&rig, || scale_up(&ns, pods)).seconds,
                    ..Sample::default()
                }
            } else {
                product
                    .scale_webhooks(sandbox, if variant == Variant::TwoReplicas { 2 } else { 1 });
                if product.controllers().is_empty() {
                    product.start_controller(sandbox);
                }
                let mut sample = Sample::default();
                Cost::of(&rig, || {
                    sample = spread_burst(&rig.namespace(), variant, pods);
                    Duration::from_secs_f64(sample.seconds)
                });
                sample
            };
            samples.entry(variant).or_default().push(sample);
        }
    }

    print(&samples, pods, Variant::FixedPatch);
    for &variant in variants.iter().filter(|variant| **variant >= Variant::Counts) {
        let replicas = if variant == Variant::TwoReplicas { 2 } else { 1 };
        let (all, what) =
            (&samples[&variant], format!("{pods} pods, {}", variant.name().to_lowercase()));
        report.at_most(
            &format!("{what}: time over the fixed patch's"),
            seconds(all) / seconds(&samples[&Variant::FixedPatch]),
            if replicas == 2 { 1.35 } else { 1.25 },
        );
        report.at_most(
            &format!("{what}: status writes"),
            median(all.iter().map(|s| s.status_writes)),
            (replicas * pods * 60 / 1000) as f64,
        );
        report.at_most(
            &format!("{what}: pod patches and misplaced pods"),
            all.iter().map(|s| s.pod_patches + s.misplaced).sum(),
            0.0,
        );
    }
}

/// The controller manager's limit sets the pace.
pub fn at_default_rate(report: &mut Report) {
    let rig = Rig::start();
    rig.sandbox.use_default_rate();
    let baseline = scale_up(&exempt_namespace(&rig.sandbox.api), 300).as_secs_f64();
    // The limit allows a burst of 30, which the baseline had and has used up.
    std::thread::sleep(Duration::from_secs(2));
    let Sample { seconds, status_writes, pod_patches, misplaced, .. } =
        spread_burst(&rig.namespace(), Variant::Counts, 300);
    println!(
        "\nAt 20 requests a second 300 pods take {seconds:.1} s and {status_writes} status writes, \
         and {baseline:.1} s with no webhook."
    );
    report.at_most("At 20 a second: time over no webhook's", seconds / baseline, 1.05);
    report.at_most("At 20 a second: status writes", status_writes, 60.0);
    report.at_most("At 20 a second: pod patches and misplaced pods", pod_patches + misplaced, 0.0);
}

pub fn side_by_side(kubeconfig: &Path, pods: u64, runs: u32) {
    let (theirs, rig) = (Api::connect(kubeconfig), Rig::start());
    let mut sides = [&theirs, &rig.sandbox.api].map(|api| (api, Samples::new()));
    let mut namespaces = Vec::new();
    for _ in 0..runs {
        for (api, samples) in &mut sides {
            let (exempt, ns) = (exempt_namespace(api), Namespace::labelled(api, json!({})));
            eprintln!("measuring in the namespaces {} and {}", exempt.name, ns.name);
            let baseline =
                Sample { seconds: scale_up(&exempt, pods).as_secs_f64(), ..Sample::default() };
            samples.entry(Variant::NoWebhook).or_default().push(baseline);
            samples.entry(Variant::Counts).or_default().push(spread_burst(
                &ns,
                Variant::Counts,
                pods,
            ));
            namespaces.extend([exempt, ns]);
        }
    }
    for (side, (_, samples)) in ["That cluster", "The sandbox"].into_iter().zip(&sides) {
        println!("\n{side}:");
        print(samples, pods, Variant::NoWebhook);
    }
    // Only now, since deleting is as much work as creating.
    for ns in namespaces {
        ns.api.delete(&format!("/api/v1/namespaces/{}", ns.name)).unwrap();
    }
}

fn spread_burst(ns: &Namespace<'_>, variant: Variant, pods: u64) -> Sample {
    let wanted = [pods * 4 / 10, pods * 3 / 10, pods - pods * 4 / 10 - pods * 3 / 10];
    let counts = wanted.map(|count| count.to_string()).join(" ");
    let writes = || writes(ns.api);
    let before = writes();
    ns.create(&spread(
        "Deployment",
        if variant == Variant::Percentages { "40% 30% 30%" } else { &counts },
    ));

    let (stop, stopped) = mpsc::channel::<()>();
    let (took, largest) = std::thread::scope(|scope| {
        let largest = scope.spawn(move || {
            let mut largest = 0;
            while stopped.recv_timeout(Duration::from_millis(500)) == Err(RecvTimeoutError::Timeout)
            {
                largest =
                    largest.max(ns.api.text(&ns.path("WorkloadSpread", "web")).unwrap().len());
            }
            largest
        });
        let took = scale_up(ns, pods);
        drop(stop);
        (took, largest.join().unwrap())
    });

    // The writes that follow a burst belong to it.
    eventually_eq("the counted pods", pods, || {
        ns.status().subset_statuses.iter().map(|entry| entry.counted()).sum::<u64>()
    });
    let last = await_quiet(writes);
    let in_place: u64 = shape(ns).into_iter().zip(wanted).map(|(has, wants)| has.min(wants)).sum();
    Sample {
        seconds: took.as_secs_f64(),
        status_writes: last.0 - before.0,
        pod_patches: last.1 - before.1,
        misplaced: (pods - in_place) as f64,
        largest_kib: largest as f64 / 1024.0,
    }
}

fn seconds(samples: &[Sample]) -> f64 {
    median(samples.iter().map(|sample| sample.seconds))
}

fn print(samples: &Samples, pods: u64, baseline: Variant) {
    println!(
        "\n| {pods} pods | Median | Range | Over \"{}\" | Status writes | Pod patches | Misplaced | Largest spread |",
        baseline.name()
    );
    println!("|---|---|---|---|---|---|---|---|");
    for (variant, all) in samples {
        let most = |value: fn(&Sample) -> f64| all.iter().map(value).fold(f64::MIN, f64::max);
        let (fastest, slowest) = (-most(|s| -s.seconds), most(|s| s.seconds));
        let ratio = seconds(all) / seconds(&samples[&baseline]);
        print!(
            "| {} | {:.2} s | {fastest:.2}–{slowest:.2} | {ratio:.2} ",
            variant.name(),
            seconds(all)
        );
        if *variant < Variant::Counts {
            println!("| | | | |");
        } else {
            let writes = median(all.iter().map(|s| s.status_writes));
            println!(
                "| {writes} | {} | {} | {:.0} KiB |",
                most(|s| s.pod_patches),
                most(|s| s.misplaced),
                most(|s| s.largest_kib)
            );
        }
    }
}
