//! What must be true of every state.

use std::{collections::HashSet, sync::LazyLock};

use parking_lot::RwLock;
use spread_core::{api::SubsetStatus, objects::UNVERSIONED};

use crate::{
    cluster::{self, CAPS, Place, SIZE},
    memo::fingerprint,
    world::{Action, World},
};

/// A run that needs more stalls than this to come to rest is taken never to do so.
const MOST_STALLS: usize = 3;

fn pods_in(world: &World, subset: usize) -> impl Iterator<Item = Place> {
    let running = world.creates.iter().filter_map(|create| create.running());
    running.filter(move |place| place.subset == Some(subset))
}

fn entry(world: &World, subset: usize) -> Option<&SubsetStatus> {
    world.spread.status.versioned_subset_statuses.get(UNVERSIONED)?.get(subset)
}

/// An edit moves no pod, so a subset may keep those that the earlier spec placed within its cap.
fn allowed(world: &World, subset: usize) -> usize {
    let earlier = pods_in(world, subset).filter(|place| !place.is_by_edit).count();
    CAPS[usize::from(cluster::is_edited(&world.spread))][subset].max(earlier.min(CAPS[0][subset]))
}

pub fn keeps_caps(world: &World) -> bool {
    (0..2).all(|subset| pods_in(world, subset).count() <= allowed(world, subset))
}

pub fn never_undercounts(world: &World) -> bool {
    let held = |subset| entry(world, subset).map_or(0, SubsetStatus::occupancy);
    (0..2).all(|subset| pods_in(world, subset).count() as u64 <= held(subset))
}

/// Whether every pod runs, the first subset is full, and the ledger has exact counts and no record.
fn is_in_shape(world: &World) -> bool {
    let pods = [0, 1].map(|subset| pods_in(world, subset).count());
    let counted = [0, 1].map(|subset| entry(world, subset).map_or(0, |one| one.counted() as usize));
    pods == [allowed(world, 0), SIZE - allowed(world, 0)]
        && counted == pods
        && world.spread.is_counted()
        && world.spread.status.record_keys().next().is_none()
}

/// Whether the run ends in shape if no further fault happens, and everyone takes turns. Time passes only
/// when the turns go round in circles.
///
/// Every state at which some run comes to rest is itself checked, so this covers each order of turns.
pub fn ends_in_shape(world: &World) -> bool {
    static GOOD: LazyLock<RwLock<HashSet<u64>>> = LazyLock::new(RwLock::default);
    let (mut world, mut visited, mut stalls) = (world.clone(), Vec::new(), 0);
    world.faults.clear();
    loop {
        let here = fingerprint(&world);
        let is_stuck = visited.contains(&here);
        if GOOD.read().contains(&here) || (is_stuck && is_in_shape(&world)) {
            GOOD.write().extend(visited);
            return true;
        }
        if is_stuck && stalls == MOST_STALLS {
            return false;
        } else if is_stuck {
            stalls += 1;
            world.take(Action::Stall);
        }
        visited.push(here);
        for action in world.actions() {
            world.take(action);
        }
    }
}
