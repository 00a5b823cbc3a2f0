//! The Deployment controller's rolling update, between two ReplicaSets.

use spread_core::objects::Kind;
use tokio::time::sleep;

use crate::{owners::Kubernetes, world::World};

pub const APP: &str = "web";

#[derive(Clone, Copy, Debug)]
pub struct Strategy {
    pub size: u64,
    pub surge: u64,
    pub unavailable: u64,
}

/// The numbers of the ReplicaSet that it rolls to, and of the other.
#[derive(Clone, Copy)]
pub struct Direction {
    pub new: u64,
    pub old: u64,
}

impl Strategy {
    /// Returns once every pod is new and available, and the old ones are gone.
    pub async fn roll(self, kubernetes: &Kubernetes, direction: Direction) {
        let changed = kubernetes.world.lock().changed.clone();
        let wants = Counts::of(&kubernetes.world.lock(), direction.new).wants;
        kubernetes.scale_revision(APP, direction.new, wants, true);
        loop {
            let woken = changed.notified();
            let lag = kubernetes.world.lock().delay(100);
            sleep(lag).await;
            let (new, old, pods) = {
                let world = kubernetes.world.lock();
                (
                    Counts::of(&world, direction.new),
                    Counts::of(&world, direction.old),
                    world.pods().count(),
                )
            };
            if new.available == self.size && pods as u64 == self.size {
                return;
            }
            let (up, down) = (self.scale_up(new, old), self.scale_down(new, old));
            if up > 0 {
                kubernetes.scale_revision(APP, direction.new, new.wants + up, false);
            } else if down > 0 {
                kubernetes.scale_revision(APP, direction.old, old.wants - down, false);
            }
            woken.await;
        }
    }

    pub fn least_available(self) -> u64 {
        self.size.saturating_sub(self.unavailable)
    }

    fn scale_up(self, new: Counts, old: Counts) -> u64 {
        (self.size + self.surge).saturating_sub(new.wants + old.wants).min(self.size - new.wants)
    }

    /// Unavailable pods go first, and then as many as can be spared.
    fn scale_down(self, new: Counts, old: Counts) -> u64 {
        let most = (old.wants + new.available).saturating_sub(self.least_available());
        let unhealthy = most.min(old.wants - old.available);
        let spare = (old.available + new.available).saturating_sub(self.least_available());
        (unhealthy + spare).min(old.wants)
    }
}

#[derive(Clone, Copy)]
struct Counts {
    wants: u64,
    available: u64,
}

impl Counts {
    fn of(world: &World, number: u64) -> Self {
        let wants = world
            .workload(&Kind::ReplicaSet, &format!("{APP}-{number}"))
            .map_or(0, |set| set.wants);
        let ready =
            world.active().filter(|pod| pod.is_ready() && pod.revision() == number.to_string());
        Self { wants, available: wants.min(ready.count() as u64) }
    }
}
