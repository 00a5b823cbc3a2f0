//! The webhook replicas and the controllers, each of which can be killed at any await point.

use std::{collections::BTreeMap, future::ready, sync::Arc, time::Duration};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared as SharedFuture},
    stream,
};
use parking_lot::Mutex;
use spread_controller::{Change, Controller, Feature, lease::Lease};
use spread_core::{
    objects::{Kind, Pod},
    timers::LEASE_TIMEOUT,
};
use spread_shared::cluster::{CachedCluster, Event};
use spread_webhook::{Admission, Extras};
use tokio::{
    sync::oneshot,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use crate::{
    port::Port,
    world::{Guard, Shared, id},
};

pub const NODES: [&str; 5] = ["n0", "n1", "n2", "n3", "elsewhere"];

/// What the webhook allows itself of the API server's 10 s.
pub const ALLOWANCE: Duration = Duration::from_millis(8500);

pub struct Webhook {
    pub ledger: Arc<CachedCluster<Port>>,
    pub admission: Admission<Port>,
}

/// Dropping it kills the process.
struct Process {
    webhook: Option<Arc<Webhook>>,
    killed: SharedFuture<BoxFuture<'static, ()>>,
    _alive: oneshot::Sender<()>,
    _task: JoinSet<()>,
}

pub struct Processes {
    world: Shared,
    webhooks: usize,
    controllers: usize,
    /// By number, the webhooks first.
    running: Mutex<BTreeMap<usize, Process>>,
}

impl Processes {
    pub fn start(world: &Shared, webhooks: usize, controllers: usize) -> Self {
        let processes =
            Self { world: world.clone(), webhooks, controllers, running: Mutex::default() };
        processes.revive();
        processes
    }

    pub fn kill_one(&self) {
        let victim = self.world.lock().rng.usize(..self.webhooks + self.controllers);
        self.world.lock().log(format!("killed process {victim}"));
        self.running.lock().remove(&victim);
    }

    pub fn restart_all(&self) {
        self.running.lock().clear();
        self.revive();
    }

    pub fn revive(&self) {
        for number in 0..self.webhooks + self.controllers {
            self.running.lock().entry(number).or_insert_with(|| self.start_process(number));
        }
    }

    fn start_process(&self, number: usize) -> Process {
        let mut task = JoinSet::new();
        let webhook = if number < self.webhooks {
            Some(start_webhook(Port::new(&self.world, format!("webhook {number}")), &mut task))
        } else {
            task.spawn(run_controller(Port::new(&self.world, format!("controller {number}"))));
            None
        };
        let (alive, killed) = oneshot::channel();
        Process { webhook, killed: killed.map(drop).boxed().shared(), _alive: alive, _task: task }
    }

    /// Calls any replica, as the API server does. `None` if the call fails or times out.
    pub async fn call<T, F: Future<Output = T>>(
        &self,
        admit: impl FnOnce(Arc<Webhook>) -> F,
    ) -> Option<T> {
        let delay = self.world.lock().delay(100);
        sleep(delay).await;
        let (webhook, killed) = {
            let (running, number) =
                (self.running.lock(), self.world.lock().rng.choice(0..self.webhooks)?);
            let process = running.get(&number)?;
            // It opens its port after its first list.
            let webhook = process.webhook.clone().filter(|one| one.ledger.cache.is_synced())?;
            (webhook, process.killed.clone())
        };
        tokio::select! {
            biased;
            () = killed => None,
            answer = timeout(ALLOWANCE, admit(webhook)) => answer.ok(),
        }
    }
}

fn start_webhook(port: Port, task: &mut JoinSet<()>) -> Arc<Webhook> {
    let events = port.follow(|world| &mut world.stored.spreads);
    let ledger = Arc::new(CachedCluster::new(port));
    let (watched, metrics) =
        (ledger.clone(), spread_webhook::Metrics::register(&mut Default::default()));
    task.spawn(events.for_each(move |event| {
        watched.cache.apply(event);
        ready(())
    }));
    Arc::new(Webhook {
        admission: Admission::new(
            ledger.clone(),
            metrics,
            Extras { controller_lease: Some(id("lease")), ..Extras::default() },
        ),
        ledger,
    })
}

/// It exits when it loses the Lease, and is started again.
async fn run_controller(mut port: Port) {
    loop {
        let (mut leases, holder) = (port.clone(), port.world.lock().uid());
        (leases.patience, leases.term) = (LEASE_TIMEOUT, None);
        let mut lease = Lease::new(leases, id("lease"), holder.clone());
        port.term = Some(lease.term());
        port.world.lock().promises.terms.push(lease.term());

        lease.acquire(|| ()).await;
        port.world.lock().log(format!("{holder} leads"));
        port.world.lock().check_leaders();
        // It has only now begun to age the records.
        port.world.lock().last_write = Instant::now();
        tokio::select! {
            biased;
            () = lease.hold() => port.world.lock().log(format!("{holder} lost the Lease")),
            () = lead(port.clone()) => unreachable!("watches never end"),
        }
    }
}

async fn lead(port: Port) {
    let workloads = Kind::BUILT_IN.map(|kind| {
        let watched = kind.clone();
        let events = port.follow(move |world| world.workloads(&watched));
        events.map(move |event| Change::Workload(kind.clone(), event)).boxed()
    });
    let is_hasty = port.world.lock().guard == Guard::HastyReadiness;
    let seen = move |event: Event<Pod>| match event {
        Event::Applied(pod) if is_hasty && pod.node.is_some() => {
            Event::Applied(Pod { ready_since: Some(pod.created), ..pod })
        }
        event => event,
    };
    let others = [
        port.follow(|world| &mut world.stored.nodes).map(Change::Node).boxed(),
        port.follow(|world| &mut world.stored.spreads).map(Change::Spread).boxed(),
        port.follow(|world| &mut world.stored.pods).map(seen).map(Change::Pod).boxed(),
    ];
    let changes = stream::select_all(others.into_iter().chain(workloads));
    let features =
        Vec::from_iter(port.world.lock().application.as_ref().map(|_| Feature::Rebalancer));
    let mut controller = Controller::new(port, spread_controller::Metrics::default(), true);
    controller.enable(&features, &mut Default::default());
    controller.run(changes).await;
}
