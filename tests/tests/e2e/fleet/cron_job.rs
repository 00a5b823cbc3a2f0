//! A CronJob as a target.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{object, spread, with, workload},
};

use super::SANDBOX;

pub fn cron_job(parallelism: u64, template: Value) -> Value {
    let job = with(workload("Job", parallelism)["spec"].take(), json!({"template": template}));
    object(
        "CronJob",
        json!({"schedule": "* * * * *", "suspend": true, "jobTemplate": {"spec": job}}),
    )
}

#[test]
fn each_job_gets_the_whole_shape_and_leaves_nothing_behind() {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&cron_job(3, json!({})));
    assert_eq!(ns.apply(&spread("CronJob", "1 -")).unwrap(), "");
    ns.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
    for job in ["first", "second"] {
        ns.kubectl(&["create", "job", job, "--from=cronjob/web"]).unwrap();
    }
    ns.expect_shape("2/4");
    ns.expect("WorkloadSpread", "/status/shape", json!("a=2/2 b=4/4"));
    let shown = ns.kubectl(&["spread", "explain", "cronjob/web"]).unwrap();
    assert!(shown.contains("3 replicas of revision second"), "{shown}");

    for (job, left) in [("first", &["second"][..]), ("second", &[])] {
        let pods = ns.pods().into_iter().filter(|pod| pod.id.name.starts_with(job));
        pods.for_each(|pod| ns.finish(&pod.id.name, "Succeeded"));
        eventually_eq("the ledger", left, || {
            Vec::from_iter(ns.status().versioned_subset_statuses.into_keys())
        });
    }
    ns.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
}

#[test]
fn a_run_that_the_schedule_starts_gets_the_shape() {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&with(cron_job(3, json!({})), json!({"spec": {"schedule": "@every 1h"}})));
    ns.apply(&spread("CronJob", "1 -")).unwrap();
    // So one run is overdue, and the next is half an hour away.
    let last = Timestamp::now() - SignedDuration::from_mins(90);
    ns.patch_status("CronJob", "web", json!({"lastScheduleTime": format!("{last:.0}")}));
    ns.patch("CronJob", json!({"spec": {"suspend": false}}));
    ns.expect_shape("1/2");
    ns.expect("WorkloadSpread", "/status/shape", json!("a=1/1 b=2/2"));
}
