//! A model check of the ledger: every interleaving of two webhook replicas, a controller and a ReplicaSet
//! of four pods in two subsets. The processes take the product's own steps. docs/testing.md says what
//! the model leaves out.

// As in any test, a failed step should stop the run and say why.
#![allow(clippy::unwrap_used, clippy::panic)]

mod cluster;
mod controller;
mod memo;
mod promises;
mod replica;
mod world;

use stateright::{Checker, HasDiscoveries, Model, Property};

use crate::world::{
    Action,
    Fault::{self, Crash, Deletion, Edit, Refusal, Stall, UnseenDeletion},
    Rule, World,
};

const RANDOM_RUNS: usize = 2000;
const STEPS: usize = 80;
const CAPS_HOLD: &str = "no cap is exceeded";

struct Ledger {
    start: World,
    lag: Lag,
}

/// Which stale versions of the spread a replica may begin a batch with.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Lag {
    /// The one that it last saw.
    LastSeen,
    /// The very first. That makes for far fewer states.
    First,
}

impl Model for Ledger {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        vec![self.start.clone()]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        actions.extend(world.actions());
    }

    fn next_state(&self, world: &World, action: Action) -> Option<World> {
        let mut next = world.clone();
        next.take(action);
        if self.lag == Lag::First {
            next.forget_idle_caches(&self.start.spread);
        }
        (next != *world && !next.has_queued_create()).then_some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut all = vec![Property::always(CAPS_HOLD, |_, world| promises::keeps_caps(world))];
        if self.start.without.is_none() {
            all.extend([
                Property::always("no undercount", |_, world| promises::never_undercounts(world)),
                Property::always("it ends in shape", |_, world| promises::ends_in_shape(world)),
            ]);
        }
        all
    }
}

/// Each of the faults may happen once, at any moment.
fn check(faults: &[Fault], lag: Lag) {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let checker = Ledger { start: World::new(faults, None), lag }.checker().threads(threads);
    let checker =
        checker.symmetry_fn(World::in_order).finish_when(HasDiscoveries::Any).spawn_dfs().join();
    println!("{faults:?}, {lag:?}: {} states", checker.unique_state_count());
    checker.assert_properties();
}

const FAULTS: [Fault; 4] = [Crash, Refusal, UnseenDeletion, Edit];

#[test]
fn caps_hold_and_every_run_ends_in_shape_through_any_one_fault() {
    FAULTS.into_iter().for_each(|fault| check(&[fault], Lag::LastSeen));
}

#[test]
#[ignore = "slow: millions of states"]
fn caps_hold_and_every_run_ends_in_shape_through_any_two_faults() {
    for (i, first) in FAULTS.into_iter().enumerate() {
        FAULTS[..i].iter().for_each(|second| check(&[first, *second], Lag::First));
    }
}

/// `MODEL_FAULTS=Deletion` visits every state under the faults that it names. Without it, all faults
/// happen together, in runs that are drawn from too many states to visit.
#[test]
fn caps_hold_and_runs_end_in_shape_through_many_faults() {
    let mut faults = vec![Crash, Refusal, Deletion, UnseenDeletion, Edit, Stall];
    if let Ok(named) = std::env::var("MODEL_FAULTS") {
        faults.retain(|fault| named.split(',').any(|name| name == format!("{fault:?}")));
        assert_eq!(faults.len(), named.split(',').count(), "MODEL_FAULTS has an unknown name");
        return check(&faults, Lag::First);
    }
    for seed in 0..RANDOM_RUNS {
        let (mut world, mut run) = (World::new(&faults, None), Vec::new());
        for step in 0..STEPS {
            let (draw, mut actions) = (memo::fingerprint((seed, step)) as usize, world.actions());
            // Faults are made rare, or they would all be spent before the first pod.
            actions.retain(|action| action.fault().is_none() || draw.is_multiple_of(3));
            run.push(actions[draw / 3 % actions.len()]);
            world.take(run[step]);
            assert!(promises::keeps_caps(&world) && promises::never_undercounts(&world), "{run:?}");
        }
        assert!(promises::ends_in_shape(&world), "{run:?}");
    }
}

#[test]
fn a_cap_is_exceeded_without_any_one_of_the_four_rules() {
    for (rule, faults) in [
        (Rule::RecordBeforeAnswer, vec![]),
        (Rule::WriteNamesVersion, vec![]),
        (Rule::OnlyControllerDrops, vec![]),
        (Rule::CreateHasEnded, vec![Stall]),
    ] {
        let checker = Ledger { start: World::new(&faults, Some(rule)), lag: Lag::LastSeen }
            .checker()
            .spawn_bfs()
            .join();
        let run = checker.discovery(CAPS_HOLD).unwrap_or_else(|| panic!("{rule:?} is needless"));
        println!("Without {rule:?}: {:?}", run.into_actions());
    }
}
