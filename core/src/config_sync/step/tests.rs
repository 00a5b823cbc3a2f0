use serde_json::{Value, from_value, json};

use super::*;
use crate::{api::marks, objects::Id, testing::at};

/// A ConfigSync without a canary, and its one ready pod, which mounts the copy.
struct World {
    sync: ConfigSync,
    source: StoredConfigMap,
    copy: Option<StoredConfigMap>,
    pod: Endpoint,
    now: i64,
}

fn config_map(version: &str, data: Value) -> StoredConfigMap {
    let metadata = json!({"name": "source", "uid": "s", "resourceVersion": version});
    from_value(json!({"metadata": metadata, "data": data})).unwrap()
}

impl World {
    fn synced() -> Self {
        let spec = json!({"configMap": "source", "selector": {}, "restartKeys": ["heap"],
            "canary": {"pods": 0}, "hook": {"steps": [{"path": "/"}]}});
        let mut sync = ConfigSync::new("app", from_value(spec).unwrap());
        sync.metadata.uid = Some("u".into());
        let mut pod = Endpoint { proven_copies: vec!["app-proven".into()], ..Endpoint::default() };
        (pod.pod.id, pod.pod.ready_since) = (Id::new("ns", "web"), Some(at(0)));
        let source = config_map("1", json!({"a": "1", "heap": "1"}));
        let mut world = Self { sync, source, copy: None, pod, now: 0 };
        assert_eq!(world.reconcile(), "Syncing NoRestartNeeded");
        assert_eq!(world.reconcile(), "Syncing NoRestartNeeded", "the copy is not marked proven");
        assert_eq!(world.reconcile(), "Synced NoRestartNeeded +Synced");
        world
    }

    fn with_step<T>(&self, use_step: impl FnOnce(&Step<'_>) -> T) -> T {
        let (source, config) = read_source(&self.sync, Some(&self.source)).unwrap();
        let observed = Observed {
            sync: &self.sync,
            config: &config.with_copy(&self.sync, self.copy.as_ref()),
            source,
            copy: self.copy.as_ref(),
            pods: &[Arc::new(self.pod.clone())],
            under_way: &HashSet::new(),
            failures: &HashMap::new(),
        };
        use_step(&Step::new(observed, at(self.now)))
    }

    /// Carries out one step, and returns its reasons and events.
    fn reconcile(&mut self) -> String {
        self.now += 10;
        let (mut copy, mut pod) = (None, self.pod.clone());
        let report = self.with_step(|step| {
            let config = step.observed.config;
            if !step.wave.pods.is_empty() {
                let patch = config.push(&pod, &Default::default(), at(self.now), false).after;
                pod.annotations = from_value(patch["metadata"]["annotations"].clone()).unwrap();
            }
            let state = match step.copy.clone() {
                CopyPlan::UpToDate => CopyState::UpToDate,
                CopyPlan::NameTaken => CopyState::Failed("taken".into()),
                CopyPlan::Create(mut manifest) | CopyPlan::Replace(mut manifest) => {
                    manifest["metadata"]["resourceVersion"] = json!("1");
                    copy = Some(from_value(manifest).unwrap());
                    CopyState::Updating
                }
            };
            step.report(&state, None)
        });
        (self.copy, self.pod) = (copy.or(self.copy.take()), pod);
        self.store(report)
    }

    fn store(&mut self, report: Report) -> String {
        let (previous, verdicts) = (self.status().conditions, report.verdicts());
        let conditions = verdicts.iter().map(|one| one.condition(&previous, 1, at(self.now)));
        self.sync.status =
            Some(ConfigSyncStatus { conditions: conditions.collect(), ..report.status });
        let reasons = verdicts.iter().map(|verdict| verdict.reason.to_string());
        let events = report.events.iter().map(|event| format!("+{}", event.reason));
        Vec::from_iter(reasons.chain(events)).join(" ")
    }

    fn status(&self) -> ConfigSyncStatus {
        self.sync.status.clone().unwrap_or_default()
    }
}

#[test]
fn synced_is_announced_once_and_only_a_pushed_parameter_moves_the_config_map_version() {
    let mut world = World::synced();
    world.source = config_map("2", json!({"a": "1", "heap": "1"}));
    assert_eq!(world.reconcile(), "Synced NoRestartNeeded");
    assert_eq!(world.status().config_map_version.as_deref(), Some("1"));
    world.source = config_map("3", json!({"a": "2", "heap": "1"}));
    assert_eq!(world.reconcile(), "Syncing NoRestartNeeded");
    assert_eq!(world.status().config_map_version.as_deref(), Some("3"));
}

#[test]
fn a_source_that_cannot_be_read_leaves_restart_required_as_it_was() {
    let mut world = World::synced();
    world.source = config_map("2", json!({"a": "1", "heap": "2"}));
    assert_eq!(world.reconcile(), "Syncing RestartKeysChanged +RestartRequired");
    let before = world.status();

    let mut with_file = world.sync.clone();
    with_file.spec.file = Some(from_value(json!({"key": "absent", "format": "Space"})).unwrap());
    let missing = read_source(&world.sync, None).unwrap_err();
    let invalid = read_source(&with_file, Some(&world.source)).unwrap_err();
    for (why, reason) in [(missing, "ConfigMapNotFound"), (invalid, "InvalidFile")] {
        world.now += 10;
        let report = Report::unreadable(&world.sync, 1, why);
        assert_eq!(world.store(report), format!("{reason} RestartKeysChanged"));
        assert_eq!(world.status().conditions[1], before.conditions[1]);
        assert_eq!(world.status().proven, before.proven);
    }
    assert_eq!(world.reconcile(), "Synced RestartKeysChanged +Synced", "no second warning");
}

#[test]
fn a_copy_that_is_someone_elses_matters_only_if_a_pod_mounts_it() {
    let mut world = World::synced();
    world.copy.as_mut().unwrap().metadata.labels =
        from_value(json!({marks::CONFIG_SYNC: "other"})).unwrap();
    assert_eq!(world.reconcile(), "CopyFailed NoRestartNeeded");
    world.pod.proven_copies.clear();
    assert_eq!(world.reconcile(), "Synced NoRestartNeeded +Synced");
}

#[test]
fn a_restart_waits_for_the_copy_and_for_the_proof_and_then_keeps_the_sync_unready() {
    let mut world = World::synced();
    world.with_step(|step| {
        assert!(step.may_restart(&CopyState::UpToDate) && !step.may_restart(&CopyState::Updating));
        let rollout = Verdict::no(SyncReason::Restarting, "");
        assert_eq!(step.report(&CopyState::UpToDate, Some(rollout.clone())).ready, rollout);
    });
    world.source = config_map("2", json!({"a": "2", "heap": "2"}));
    world.with_step(|step| {
        assert_eq!(step.copy, CopyPlan::UpToDate, "the copy takes no untried version");
        assert!(!step.may_restart(&CopyState::UpToDate));
    });
}
