//! The model's state, and all that can happen next.

use spread_core::{api::WorkloadSpreadStatus, ledger::commit::Request, spread::Spread};

use crate::{
    cluster::{self, Create, ReplicaSet},
    controller::{self, Controller},
    memo::{Hashed, fingerprint},
    replica::{Call, Replica, Served, Surroundings},
};

/// The four rules of "Why a cap holds" in docs/architecture.md. The model takes one out by changing what
/// surrounds the step functions, which stay as they are.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub enum Rule {
    /// Without it, the webhook is told that its write is done before the write is sent.
    RecordBeforeAnswer,
    /// Without it, the API server takes a write of any version.
    WriteNamesVersion,
    /// Without it, the webhook's writes also replace the records of existing pods by counts.
    OnlyControllerDrops,
    /// Without it, a create can outlast its record.
    CreateHasEnded,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub enum Fault {
    Crash,
    Refusal,
    /// A pod is deleted, and a replica is called for that.
    Deletion,
    /// A pod is deleted without a call, as by a scale-in or while the webhook is down.
    UnseenDeletion,
    Edit,
    /// Nothing happens for longer than a record's lifetime, and the creates under way time out.
    Stall,
}

/// A number stands for a replica, unless it is named `create`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    OwnerActs,
    /// The replica's cache may first catch up, and it takes this many of the creates that were sent.
    ReplicaRuns {
        replica: usize,
        watches: bool,
        calls: usize,
    },
    LateWriteLands,
    Store {
        create: usize,
    },
    /// The controller's cache of pods may first catch up.
    Reconcile {
        watches: bool,
    },
    ReplicaCrashes {
        replica: usize,
        its_write_lands: bool,
    },
    ControllerCrashes,
    Refuse {
        create: usize,
    },
    Delete {
        create: usize,
        replica: Option<usize>,
    },
    Edit,
    Stall,
}

impl Action {
    pub fn fault(self) -> Option<Fault> {
        match self {
            Self::ReplicaCrashes { .. } | Self::ControllerCrashes => Some(Fault::Crash),
            Self::Refuse { .. } => Some(Fault::Refusal),
            Self::Delete { replica: None, .. } => Some(Fault::UnseenDeletion),
            Self::Delete { .. } => Some(Fault::Deletion),
            Self::Edit => Some(Fault::Edit),
            Self::Stall => Some(Fault::Stall),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Hash, PartialEq)]
pub struct World {
    pub spread: Hashed<Spread>,
    pub creates: Vec<Create>,
    owner: ReplicaSet,
    replicas: [Replica; 2],
    controller: Controller,
    stalls: u8,
    /// The faults that may yet happen, each once.
    pub faults: Vec<Fault>,
    pub without: Option<Rule>,
    /// Without [`Rule::RecordBeforeAnswer`], a write that is on its way, and the version that it names.
    late_write: Option<(u64, Hashed<WorkloadSpreadStatus>)>,
}

impl World {
    /// A spread that the controller has counted, and a workload that has just been scaled from 0.
    pub fn new(faults: &[Fault], without: Option<Rule>) -> Self {
        let (mut controller, uncounted) =
            (Controller::start(&[]), Hashed::new(cluster::spec(false)));
        let counted = controller.reconcile(&uncounted, &[], 0).unwrap();
        let spread = cluster::store(1, false, &counted);
        Self {
            creates: Vec::new(),
            owner: ReplicaSet::default(),
            replicas: [0, 1].map(|_| Replica::start(&spread, 0)),
            spread,
            controller,
            stalls: 0,
            faults: faults.into(),
            without,
            late_write: None,
        }
    }

    /// Some of these may turn out to change nothing.
    pub fn actions(&self) -> Vec<Action> {
        use Action::*;
        let mut all = vec![OwnerActs];
        let sent = self.creates.iter().filter(|create| **create == Create::Sent).count();
        for (replica, state) in self.replicas.iter().enumerate() {
            let is_idle = state.is_idle(self.stalls);
            for calls in usize::from(is_idle)..=sent {
                all.extend((state.cached != self.spread).then_some(ReplicaRuns {
                    replica,
                    watches: true,
                    calls,
                }));
                all.push(ReplicaRuns { replica, watches: false, calls });
            }
            all.extend((!is_idle).then_some(ReplicaCrashes { replica, its_write_lands: false }));
            if matches!(state.request(), Request::WriteStatus { .. }) {
                all.push(ReplicaCrashes { replica, its_write_lands: true });
            }
        }
        all.extend(self.late_write.is_some().then_some(LateWriteLands));
        for (create, state) in self.creates.iter().enumerate() {
            match state {
                Create::Admitted(_) => all.extend([Store { create }, Refuse { create }]),
                Create::Running(_) => {
                    all.extend([Some(0), Some(1), None].map(|replica| Delete { create, replica }))
                }
                _ => {}
            }
        }
        all.extend([true, false].map(|watches| Reconcile { watches }));
        all.extend([ControllerCrashes, Edit, Stall]);
        all.retain(|action| action.fault().is_none_or(|fault| self.faults.contains(&fault)));
        all
    }

    pub fn take(&mut self, action: Action) {
        self.faults.retain(|fault| Some(*fault) != action.fault());
        match action {
            Action::OwnerActs => self.owner.act(&mut self.creates),
            Action::ReplicaRuns { replica, watches, calls } => {
                if watches {
                    self.replicas[replica].cached = self.spread.clone();
                }
                let sent =
                    self.creates.iter_mut().enumerate().filter(|(_, one)| **one == Create::Sent);
                for (number, create) in sent.take(calls) {
                    *create = Create::Called(replica);
                    self.replicas[replica].queue.push(Call::Create(number));
                }
                self.run(replica);
            }
            Action::LateWriteLands => {
                if let Some((version, status)) = self.late_write.take() {
                    self.write(version, &status);
                }
            }
            Action::Store { create } => {
                if let Create::Admitted(place) = self.creates[create] {
                    self.creates[create] = Create::Running(place);
                }
            }
            Action::Reconcile { watches } => {
                if watches {
                    self.controller.watch_pods(&self.creates, self.stalls);
                }
                let status = self.controller.reconcile(&self.spread, &self.creates, self.stalls);
                status.inspect(|status| _ = self.write(self.spread.version.0, status));
            }
            Action::ReplicaCrashes { replica, its_write_lands } => {
                if its_write_lands {
                    self.serve(replica);
                }
                self.fail(|create| create == Create::Called(replica));
                self.replicas[replica] = Replica::start(&self.spread, self.stalls);
            }
            Action::ControllerCrashes => self.controller = Controller::start(&self.creates),
            Action::Refuse { create } => self.creates[create] = Create::Failed,
            Action::Delete { create, replica } => {
                let place = std::mem::replace(&mut self.creates[create], Create::Deleted).running();
                if let Some((replica, place)) = replica.zip(place) {
                    self.replicas[replica].queue.push(Call::Delete(create, place));
                }
            }
            Action::Edit => {
                let status = Hashed::new(self.spread.status.clone());
                self.spread = cluster::store(self.next_version(), true, &status);
            }
            Action::Stall => {
                self.stalls += 1;
                self.replicas.iter_mut().for_each(|replica| replica.waited = 0);
                if self.without != Some(Rule::CreateHasEnded) {
                    self.fail(Create::is_under_way);
                }
            }
        }
    }

    /// Merges the states that differ only in how far the cache of an idle replica lags. That cache is then
    /// as stale as it can be, unless it catches up.
    pub fn forget_idle_caches(&mut self, first: &Hashed<Spread>) {
        let idle = self.replicas.iter_mut().filter(|replica| replica.is_idle(self.stalls));
        idle.for_each(|replica| replica.cached = first.clone());
        if self.spread != *first && self.replicas.iter().all(|replica| replica.cached == *first) {
            self.spread = cluster::renumber(self.next_version(), &self.spread);
        }
    }

    /// Whether a create waits in a queue. It could as well reach the replica when that takes it.
    pub fn has_queued_create(&self) -> bool {
        self.replicas.iter().flat_map(|one| &one.queue).any(|call| matches!(call, Call::Create(_)))
    }

    /// The same world for any order of the replicas, which are alike.
    pub fn in_order(&self) -> Self {
        let mut world = self.clone();
        if fingerprint(&self.replicas[0]) > fingerprint(&self.replicas[1]) {
            world.replicas.reverse();
            for create in &mut world.creates {
                if let Create::Called(replica) = create {
                    *replica = 1 - *replica;
                }
            }
        }
        world
    }

    /// Only the replicas remember versions, so a number that neither of them has seen can be used again.
    fn next_version(&self) -> u64 {
        self.replicas.iter().map(|replica| replica.cached.version.0).fold(0, u64::max) + 1
    }

    fn fail(&mut self, is_affected: impl Fn(Create) -> bool) {
        let affected = self.creates.iter_mut().filter(|create| is_affected(**create));
        affected.for_each(|create| *create = Create::Failed);
    }

    fn run(&mut self, replica: usize) {
        let (served, called) = (self.serve(replica), Create::Called(replica));
        let awaited = (0..self.creates.len()).filter(|i| self.creates[*i] == called).collect();
        let surroundings = Surroundings { owner: self.owner.status, awaited, stalls: self.stalls };
        let answers;
        (self.replicas[replica], answers) = self.replicas[replica].run(served, surroundings);
        for (create, place) in answers {
            if self.creates[create] == called {
                self.creates[create] = place.map_or(Create::Failed, Create::Admitted);
            }
        }
    }

    /// The API server serves the replica's request.
    fn serve(&mut self, replica: usize) -> Served {
        let replica = &self.replicas[replica];
        match (replica.request(), replica.draft()) {
            (Request::ReadSpread, _) => Served::Spread(self.spread.clone()),
            (Request::ListPods { .. }, _) => Served::Pods(controller::stored(&self.creates)),
            (Request::WriteStatus { base, .. }, Some(status)) => match self.without {
                Some(Rule::RecordBeforeAnswer) if self.late_write.is_none() => {
                    self.late_write = Some((base.version.0, status));
                    Served::Written(replica.cached.clone())
                }
                Some(Rule::WriteNamesVersion) => self.write(self.spread.version.0, &status),
                Some(Rule::OnlyControllerDrops) => {
                    self.write(base.version.0, &self.counted(&status))
                }
                _ => self.write(base.version.0, &status),
            },
            _ => Served::Nothing,
        }
    }

    fn write(&mut self, version: u64, status: &Hashed<WorkloadSpreadStatus>) -> Served {
        if version != self.spread.version.0 {
            return Served::Conflict;
        }
        self.spread = cluster::store(self.next_version(), cluster::is_edited(&self.spread), status);
        Served::Written(self.spread.clone())
    }

    /// The status with a count in place of each record whose pod exists.
    fn counted(&self, status: &WorkloadSpreadStatus) -> Hashed<WorkloadSpreadStatus> {
        let mut status = status.clone();
        for entry in status.versioned_subset_statuses.values_mut().flatten() {
            for pod in cluster::pods(&self.creates) {
                entry.replicas += i32::from(entry.creating_pods.remove(pod.record_key()).is_some());
            }
        }
        Hashed::new(status)
    }
}
