//! The steps of several spreads of one policy, whose subset `b` has no node.

use serde_json::{Value, json};

use super::world::{World, adaptive, pool};
use crate::{
    api::SubsetCondition,
    clock::Alarm,
    objects::Id,
    reconcile::Memory,
    rescheduling::{Cause::SubsetFailed, Lessons},
    spread::Spread,
    testing::at,
};

struct Fleet {
    worlds: Vec<World>,
    lessons: Lessons,
    /// How often a status has changed.
    writes: usize,
}

/// A workload of two pods, one of which runs in `a`.
fn workload(limits: &str, strategy: Value) -> World {
    let mut world = World::new(limits, strategy, "a", 2);
    world.run("p", "a");
    world
}

fn member() -> World {
    workload("50% -", adaptive()).under_a_policy()
}

impl Fleet {
    fn of(worlds: impl IntoIterator<Item = World>) -> Self {
        let mut fleet = Self { worlds: Vec::new(), lessons: Lessons::default(), writes: 0 };
        worlds.into_iter().for_each(|world| fleet.add(world, 0));
        fleet
    }

    /// The first workload's pod has waited until second 180, and its replacement runs.
    fn taught(size: usize) -> Self {
        let mut fleet = Self::of((0..size).map(|_| member()));
        fleet.worlds[0].pend("q", "b");
        fleet.settle(0);
        fleet.fail(0, 180);
        assert_eq!(fleet.states(), "c".repeat(size));
        fleet
    }

    fn add(&mut self, mut world: World, second: i64) {
        world.spread.id = Id::new(format!("team-{}", self.worlds.len()), "web");
        world.lessons = self.lessons.clone();
        world.step(second);
        self.worlds.push(world);
    }

    /// Takes a step of one spread, and then of each spread that the lessons wake.
    fn step(&mut self, workload: usize, second: i64) {
        self.step_alone(workload, second);
        self.pass_on(second);
    }

    fn step_alone(&mut self, workload: usize, second: i64) {
        let world = &mut self.worlds[workload];
        let before = world.spread.status.clone();
        world.lessons = self.lessons.clone();
        world.step(second);
        self.writes += usize::from(world.spread.status != before);
    }

    fn pass_on(&mut self, second: i64) {
        let spreads: Vec<Spread> = self.worlds.iter().map(|world| world.spread.clone()).collect();
        let (lessons, woken) = self.lessons.step(spreads.iter(), &Alarm::at(at(second)));
        self.lessons = lessons;
        for workload in (0..spreads.len()).filter(|&i| woken.contains(&&spreads[i].id)) {
            self.step_alone(workload, second);
        }
        if !woken.is_empty() {
            self.pass_on(second);
        }
    }

    /// Takes a step of every spread, and returns the states.
    fn settle(&mut self, second: i64) -> String {
        (0..self.worlds.len()).for_each(|workload| self.step(workload, second));
        self.states()
    }

    /// Lets only the clock of the lessons run, and returns the states.
    fn idle(&mut self, seconds: impl IntoIterator<Item = i64>) -> String {
        seconds.into_iter().for_each(|second| self.pass_on(second));
        self.states()
    }

    fn probe(&mut self, workload: usize, second: i64) {
        self.worlds[workload].probe("probe", "b");
        self.step(workload, second);
    }

    /// The wait of the workload's pending pod ends, and its replacement runs in `a`.
    fn fail(&mut self, workload: usize, second: i64) {
        self.step(workload, second);
        assert_eq!(self.pending(), 0);
        self.worlds[workload].run("fallen back", "a");
        self.step(workload, second);
    }

    fn add_node(&mut self, cpu: f64) {
        self.worlds.iter_mut().for_each(|world| world.nodes.push(pool("b", "b", cpu)));
    }

    fn remove_node(&mut self) {
        for world in &mut self.worlds {
            world.nodes.retain(|node| node.id.name != "b");
            world.pods.retain(|pod| pod.node.as_deref() != Some("b"));
        }
    }

    /// The state of `b` in each spread.
    fn states(&self) -> String {
        self.worlds.iter().map(|world| world.states().remove(1)).collect()
    }

    fn pending(&self) -> usize {
        self.worlds.iter().flat_map(|world| &world.pods).filter(|pod| pod.node.is_none()).count()
    }

    fn condition(&self, workload: usize, type_: &str) -> &SubsetCondition {
        self.worlds[workload].spread.status.subset_statuses[1].condition(type_).unwrap()
    }
}

#[test]
fn one_wait_closes_an_empty_pool_for_the_policys_spreads_and_no_others() {
    let mut of_another_policy = member();
    of_another_policy.edit(|layout| layout.origin.as_mut().unwrap().grant.policy = "other".into());
    let mut paused = member();
    paused.edit(|layout| layout.is_paused = true);
    let mut fleet = Fleet::of([
        member(),
        workload("10% -", adaptive()).under_a_policy(),
        workload("50% -", adaptive()),
        workload("50% -", json!({"type": "Fixed"})).under_a_policy(),
        of_another_policy,
        paused,
    ]);
    fleet.worlds[0].pend("early", "b");
    fleet.settle(0);
    fleet.worlds[1].pend("late", "b");
    assert_eq!((fleet.settle(179), fleet.pending()), ("oooooo".into(), 2));
    fleet.step(0, 180);
    assert_eq!((fleet.settle(180), fleet.pending()), ("ccoooo".into(), 0));

    let [own, learned] = [0, 1].map(|i| fleet.condition(i, SubsetCondition::SCHEDULABLE));
    assert_eq!([&own.reason, &learned.reason], ["PodUnschedulable", "LearnedFromPolicy"]);
    assert!(learned.message.contains("web in namespace team-0"), "{}", learned.message);
}

#[test]
fn a_workload_that_comes_later_neither_waits_nor_puts_off_the_probe() {
    let mut fleet = Fleet::taught(1);
    let mut late = member();
    late.pend("q", "b");
    fleet.add(late, 400);
    assert_eq!((fleet.states(), fleet.pending()), ("cc".into(), 0));
    fleet.worlds[1].run("r", "a");
    assert_eq!([479, 480].map(|second| fleet.settle(second)), ["cc", "ch"]);
}

#[test]
fn a_wait_in_a_full_pool_teaches_once_the_last_node_goes_unless_room_came_meanwhile() {
    for (gains_room, expected) in [(false, "cc"), (true, "ho")] {
        let mut fleet = Fleet::of([member(), member()]);
        fleet.add_node(4.0);
        fleet.worlds[0].pend("q", "b");
        fleet.settle(0);
        fleet.fail(0, 180);
        assert_eq!(fleet.settle(181), "co");
        if gains_room {
            fleet.worlds[0].nodes.push(pool("second", "b", 4.0));
            fleet.settle(190);
            fleet.worlds[0].nodes.pop();
        }
        fleet.remove_node();
        assert_eq!(fleet.settle(200), expected);
    }
}

#[test]
fn a_pod_that_fits_nowhere_or_had_a_short_wait_teaches_nothing() {
    let (mut too_large, mut job) = (member(), member());
    too_large.template["spec"]["containers"][0]["resources"]["requests"]["cpu"] = json!(64);
    job.manifest = json!({"spec": {"activeDeadlineSeconds": 60}});
    for world in [too_large, job] {
        let mut fleet = Fleet::of([world, member()]);
        fleet.worlds[0].pend("q", "b");
        assert_eq!([0, 180].map(|second| fleet.settle(second)), ["oo", "co"]);
    }
}

#[test]
fn the_offers_add_up_until_one_spread_sends_the_probe_and_the_rest_are_not_written() {
    let mut fleet = Fleet::taught(8);
    fleet.writes = 0;
    assert_eq!(fleet.idle([479]), "cccccccc");
    assert_eq!(fleet.idle(480..=484), "chhhcccc");
    fleet.probe(2, 485);
    assert_eq!(fleet.idle(485..665), "ccpccccc");
    fleet.fail(2, 665);
    assert_eq!(fleet.idle(665..965), "cccccccc");
    // Three offers, two that are taken back, and three changes of the workload that probed.
    assert_eq!(fleet.writes, 8);
}

#[test]
fn a_workload_whose_pod_failed_leaves_a_period_to_the_others_and_then_the_writes_stop() {
    let mut fleet = Fleet::taught(3);
    assert_eq!(fleet.idle(480..780), "chh");
    assert_eq!(fleet.idle([780]), "hhh");
    fleet.writes = 0;
    assert_eq!((fleet.settle(9000), fleet.writes), ("hhh".into(), 0));

    // Of those that have failed, the first to do so is first again.
    let mut fleet = Fleet::taught(2);
    fleet.idle([480]);
    fleet.probe(1, 480);
    fleet.fail(1, 660);
    assert_eq!([959, 960, 1259, 1260].map(|second| fleet.idle([second])), ["cc", "hc", "hc", "hh"]);
}

#[test]
fn of_two_probes_at_once_the_second_is_made_again() {
    let mut fleet = Fleet::taught(3);
    fleet.idle(480..=482);
    fleet.worlds[1].probe("second", "b");
    fleet.worlds[2].probe("first", "b");
    assert_eq!((fleet.idle([483]), fleet.pending()), ("cpc".into(), 1));
}

#[test]
fn a_probe_that_never_ends_holds_up_the_others_for_a_wait_and_a_period() {
    let mut fleet = Fleet::taught(3);
    fleet.idle([480]);
    fleet.worlds[1].probe("gated", "b");
    fleet.worlds[1].pods.last_mut().unwrap().unschedulable = None;
    assert_eq!([480, 959, 960].map(|second| fleet.settle(second)), ["cpc", "cpc", "cph"]);
}

#[test]
fn a_new_leader_finds_the_lesson_in_the_statuses() {
    let mut fleet = Fleet::taught(3);
    fleet.idle([480]);
    fleet.probe(1, 480);
    fleet.worlds[1].pods.last_mut().unwrap().created = at(480);
    (fleet.lessons, fleet.writes) = (Lessons::default(), 0);
    for workload in 0..3 {
        fleet.worlds[workload].memory = Memory::default();
        fleet.step_alone(workload, 600);
    }
    assert_eq!((fleet.settle(600), fleet.writes), ("cpc".into(), 0));
}

#[test]
fn a_probe_that_gets_a_node_reopens_the_subset_for_all() {
    let mut fleet = Fleet::taught(3);
    // The node is too small for this workload, but its own pod would get a larger one.
    fleet.worlds[2].template["spec"]["containers"][0]["resources"]["requests"]["cpu"] = json!(3);
    fleet.idle([480]);
    fleet.probe(1, 480);
    fleet.add_node(2.0);
    assert_eq!(fleet.settle(500), "hph");
    fleet.worlds[1].run("probe", "b");
    fleet.step(1, 501);
    assert_eq!(fleet.states(), "ooo");
    fleet.remove_node();
    assert_eq!(fleet.settle(600), "ooo");
}

#[test]
fn a_pod_that_is_too_large_for_the_pool_closes_it_for_the_others_only_once() {
    let mut fleet = Fleet::taught(2);
    fleet.worlds[0].template["spec"]["containers"][0]["resources"]["requests"]["cpu"] = json!(3);
    fleet.idle([480]);
    fleet.probe(1, 480);
    fleet.add_node(2.0);
    fleet.worlds[1].run("probe", "b");
    assert_eq!(fleet.settle(500), "ho");
    assert_eq!(fleet.condition(0, SubsetCondition::SHARED).reason, "PodDoesNotFit");

    fleet.remove_node();
    fleet.probe(0, 600);
    fleet.fail(0, 780);
    assert_eq!(fleet.settle(781), "co");
}

#[test]
fn a_spread_that_closed_for_its_own_reasons_is_not_reopened_by_another() {
    let mut fleet = Fleet::of([member(), member(), member()]);
    fleet.worlds[2].refused.insert(1, "violates PodSecurity".into());
    fleet.worlds[0].pend("q", "b");
    assert_eq!(fleet.settle(0), "ooc");
    fleet.worlds[2].refused.clear();
    fleet.fail(0, 180);
    fleet.idle([480]);
    fleet.probe(1, 480);
    fleet.add_node(4.0);
    fleet.worlds[1].run("probe", "b");
    fleet.step(1, 500);
    assert_eq!(fleet.settle(500), "ooh");
}

#[test]
fn a_pod_that_fails_where_the_pool_has_nodes_closes_it_only_for_its_workload() {
    let mut fleet = Fleet::of([member(), member()]);
    fleet.add_node(4.0);
    fleet.worlds[0].pend("q", "b");
    fleet.settle(0);
    assert_eq!(fleet.worlds[0].step(180), [SubsetFailed]);
    fleet.worlds[1].run("q", "b");
    assert_eq!(fleet.settle(181), "co");
}
