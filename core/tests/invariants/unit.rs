//! A grid's unit, its StatefulSet, and a store that is drained through a Service.

use std::collections::{BTreeMap, BTreeSet};

use proptest::{collection::vec, prelude::*};
use serde_json::json;
use spread_core::{
    drain::{Drain, DrainCause, DrainHook, DrainPhase, Facts, Next, UsedHooks, Work},
    grid::{self, Set, StatefulGridSpec, UnitMembers, UnitPhase, UnitSnapshot},
    objects::{Endpoint, Id, Phase, Pod},
};

use crate::{at, config};

#[derive(Clone, Debug)]
enum Step {
    /// A reconcile of the grid, and whether a call of the hook would pass.
    Reconcile(bool),
    /// A sync of the StatefulSet controller.
    Sync,
    Resize(u64),
    NewRevision,
    /// The user removes the hook, and asks for the size that the unit has.
    Revert,
    Start(u64),
    Restart(u64),
    Fail(u64),
    Evict(u64),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        12 => proptest::bool::weighted(0.7).prop_map(Step::Reconcile),
        4 => Just(Step::Sync),
        6 => (0..4u64).prop_map(Step::Start),
        2 => (0..=4u64).prop_map(Step::Resize),
        1 => prop_oneof![Just(Step::NewRevision), Just(Step::Revert)],
        2 => (0..4u64).prop_flat_map(|i| prop_oneof![Just(Step::Restart(i)), Just(Step::Fail(i)), Just(Step::Evict(i))]),
    ]
}

#[derive(Default)]
struct World {
    spec: StatefulGridSpec,
    wanted: u64,
    set: Set,
    pods: BTreeMap<u64, Endpoint>,
    serial: u64,
    /// The members that hold data.
    has_data: BTreeSet<u64>,
    /// The members that the store has been told to empty.
    is_leaving: BTreeSet<u64>,
    /// Whether a pod of an old revision that is down stays down.
    is_old_broken: bool,
    // What the controller keeps.
    drain: Option<Drain>,
    never_started: Vec<i32>,
    drained: Vec<String>,
    used: UsedHooks,
}

fn hook() -> Option<DrainHook> {
    let hook =
        json!({"port": 1, "service": "s", "steps": [{"path": "/"}], "undo": [{"path": "/"}]});
    serde_json::from_value(hook).unwrap()
}

impl World {
    fn take(&mut self, step: Step) {
        match step {
            Step::Reconcile(passes) => {
                self.resize();
                self.reconcile(passes);
            }
            Step::Sync => self.sync(),
            Step::Resize(size) => (self.wanted, self.spec.drain) = (size, hook()),
            Step::NewRevision => {
                self.set.update_revision.push('+');
                self.spec.drain = hook();
            }
            Step::Revert => (self.wanted, self.spec.drain) = (self.set.replicas, None),
            Step::Start(i) => {
                let Some(pod) = self.pods.get_mut(&i).filter(|_| i < self.set.replicas) else {
                    return;
                };
                let is_old =
                    !pod.labels.to_map().values().any(|hash| *hash == self.set.update_revision);
                if is_old && self.is_old_broken && pod.has_started {
                    return;
                }
                (pod.pod.phase, pod.pod.ready_since) = (Phase::Running, Some(at(0)));
                if !pod.has_started {
                    pod.has_started = true;
                    self.has_data.insert(i);
                    // The StatefulSet's status changes with it, which wakes the grid.
                    self.take(Step::Reconcile(false));
                }
            }
            Step::Restart(i) => {
                self.pods.entry(i).and_modify(|pod| pod.all_restarts += i32::from(pod.has_started));
            }
            Step::Fail(i) => drop(self.pods.entry(i).and_modify(|pod| pod.pod.ready_since = None)),
            Step::Evict(i) => drop(self.pods.remove(&i)),
        }
    }

    fn sync(&mut self) {
        let is_whole = |world: &Self, end| {
            (0..end).all(|i| world.pods.get(&i).is_some_and(|pod| pod.is_ready()))
        };
        for i in 0..self.set.replicas {
            if !self.pods.contains_key(&i) && (!self.set.is_ordered || is_whole(self, i)) {
                self.serial += 1;
                let labels =
                    [("controller-revision-hash".into(), self.set.update_revision.clone())];
                let (id, uid) = (Id::new("ns", format!("a-{i}")), self.serial.to_string());
                let pod = Pod {
                    id,
                    uid,
                    labels: spread_core::objects::Labels::from(labels).into(),
                    ..Pod::default()
                };
                self.pods.insert(i, Endpoint { pod, ..Endpoint::default() });
            }
        }
        if !self.set.is_ordered || is_whole(self, self.set.replicas) {
            self.pods.retain(|i, _| *i < self.set.replicas);
        }
        let count = |counts: &dyn Fn(&Endpoint) -> bool| {
            self.pods.values().filter(|pod| counts(pod)).count() as u64
        };
        let (pods, ready) = (count(&|_| true), count(&|pod| pod.is_ready()));
        let updated = count(&|pod| {
            pod.labels.to_map().values().any(|hash| *hash == self.set.update_revision)
        });
        self.set =
            Set { is_observed: true, pods, ready, available: ready, updated, ..self.set.clone() };
    }

    fn members(&self) -> Vec<Endpoint> {
        let pods = Vec::from_iter(self.pods.values());
        let stand_in = grid::stand_in(self.rules(&pods).unit, &Id::new("ns", "a"));
        self.pods.values().cloned().chain(stand_in).collect()
    }

    fn rules<'a>(&'a self, pods: &'a [&'a Endpoint]) -> UnitMembers<'a> {
        let Self { spec, set, wanted, .. } = self;
        let mut members = UnitMembers::new(
            UnitSnapshot { spec, set, wanted: *wanted, is_updating: true, pods },
            at(0),
        );
        members.never_started = &self.never_started;
        members
    }

    fn resize(&mut self) {
        let members = self.members();
        let pods = Vec::from_iter(&members);
        self.never_started =
            grid::never_started(&self.never_started, &self.set, &pods, self.set.replicas);
        let replicas = self.rules(&pods).replicas(self.drain.as_ref());
        self.never_started = grid::never_started(&self.never_started, &self.set, &pods, replicas);
        let lost = self.has_data.range(replicas..).next();
        assert_eq!(lost, None, "a member goes with its data, in {:?}", self.drain);
        self.set.is_observed &= replicas == self.set.replicas;
        self.set.replicas = replicas;
    }

    fn reconcile(&mut self, passes: bool) {
        let members = self.members();
        let pods = Vec::from_iter(&members);
        let (rules, mut is_calling) = (self.rules(&pods), true);
        match self.drain.clone() {
            None => self.drain = rules.start(&self.drained).unwrap_or_default(),
            Some(drain) if let Some(successor) = rules.successor(&drain) => {
                if drain.is_ended_by(&successor) {
                    drain.remember(&mut self.drained, self.used.of(&drain.pod));
                }
                self.drain = Some(successor)
            }
            Some(drain) => {
                let (is_wanted, is_replaced) = (rules.is_wanted(&drain), rules.is_replaced(&drain));
                let may_remove = self.set.is_observed
                    && (drain.cause == Some(DrainCause::Update) || rules.is_scaled_away(&drain));
                let hook = drain.hook(self.spec.drain.as_ref(), self.used.of(&drain.pod));
                let hook = hook.map(|hook| hook.into_owned());
                let pod = members.iter().find(|pod| pod.id.name == drain.pod);
                let next = drain.next(Facts { hook: hook.as_ref(), pod, is_wanted, is_replaced });
                is_calling = is_wanted && drain.phase == DrainPhase::Draining;
                self.drain = self.carry_out(drain, next, pod, passes, may_remove);
            }
        }
        let (hook, drains) = (self.spec.drain.as_ref(), Vec::from_iter(&self.drain));
        self.used = self.used.next(hook, &drains, &self.drained, is_calling);
    }

    fn carry_out(
        &mut self,
        mut drain: Drain,
        next: Next,
        pod: Option<&Endpoint>,
        passes: bool,
        may_remove: bool,
    ) -> Option<Drain> {
        let member: u64 = drain.pod["a-".len()..].parse().unwrap();
        match next {
            Next::Enter(phase) => drain.enter(phase, pod, at(0)),
            Next::Call(Work::Steps) => {
                self.assert_carried(&drain, pod.unwrap());
                self.is_leaving.insert(member);
                if passes {
                    self.has_data.remove(&member);
                    drain.enter(DrainPhase::Drained, pod, at(0));
                }
            }
            Next::Call(Work::Undo) if passes => {
                self.is_leaving.remove(&member);
                self.has_data.extend((member < self.set.replicas).then_some(member));
                drain.undone = true;
            }
            Next::Prepare => drain.phase = DrainPhase::Removing,
            Next::Remove if may_remove => drop(self.pods.remove(&member)),
            Next::Finish => {
                drain.remember(&mut self.drained, self.used.of(&drain.pod));
                return None;
            }
            Next::Call(Work::Undo) | Next::Remove | Next::Wait => {}
        }
        Some(drain)
    }

    fn assert_carried(&self, drain: &Drain, pod: &Endpoint) {
        let is_shrinking = drain.cause == Some(DrainCause::ScaleDown);
        let rest = 0..if is_shrinking { self.wanted } else { self.set.replicas };
        let is_down =
            |i| self.pods.get(&i).is_none_or(|other| other.has_started && !other.is_ready());
        let is_scaled_away = pod.ordinal() >= Some(self.set.replicas);
        let is_judged = pod.is_ready() && !is_scaled_away && (is_shrinking || self.set.is_observed);
        assert!(
            !(is_judged && rest.into_iter().any(is_down)),
            "{} is drained beside a pod that is down",
            drain.pod
        );
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn no_member_goes_with_its_data_and_none_stays_drained(is_ordered: bool, is_old_broken: bool, steps in vec(step(), 0..300)) {
        let (spec, set) = (StatefulGridSpec { drain: hook(), ..Default::default() }, Set { is_ordered, ..Set::default() });
        let mut world = World { spec, set, wanted: 3, ..World::default() };
        steps.into_iter().for_each(|step| world.take(step));
        // Without a hook the StatefulSet updates its pods itself.
        let (is_reverted, revision) = (world.spec.drain.is_none(), world.set.update_revision.clone());
        world.pods.retain(|_, pod| !is_reverted || pod.labels.to_map().values().any(|hash| *hash == revision));
        world.is_old_broken = is_old_broken;
        for _ in 0..200 {
            [Step::Sync].into_iter().chain((0..4).map(Step::Start)).for_each(|step| world.take(step));
            [Step::Sync, Step::Reconcile(true)].into_iter().for_each(|step| world.take(step));
        }
        prop_assert_eq!((world.set.phase(world.wanted), &world.drain), (UnitPhase::Ready, &None));
        prop_assert_eq!(world.is_leaving.range(..world.wanted).next(), None, "it stays drained");
    }
}
