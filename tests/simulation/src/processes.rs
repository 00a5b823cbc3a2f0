//! The webhook replicas and the controllers, each of which can be killed at any await point.

use std::{collections::BTreeMap, future::ready, sync::Arc, time::Duration};

use clap::Parser;
use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared as SharedFuture},
};
use parking_lot::Mutex;
use spread_controller::{Args, Controller, lease::Lease};
use spread_core::timers::LEASE_TIMEOUT;
use spread_shared::{cache::CachedCluster, cluster::Query};
use spread_webhook::{Admission, Extras, Policies};
use tokio::{
    sync::oneshot,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use crate::{
    application::Pods,
    port::Port,
    world::{Shared, id},
};

pub const NODES: [&str; 5] = ["n0", "n1", "n2", "n3", "elsewhere"];

/// What the webhook allows itself of the API server's 10 s.
pub const ALLOWANCE: Duration = Duration::from_millis(8500);

pub struct Webhook {
    pub ledger: Arc<CachedCluster>,
    pub admission: Admission,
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
    let ledger = Arc::new(CachedCluster::new(port.client()));
    let events = ledger.cluster.watch(&Query::spreads(""));
    let (watched, metrics) =
        (ledger.clone(), spread_webhook::Metrics::register(&mut Default::default()));
    task.spawn(events.for_each(move |event| {
        watched.cache.apply(event);
        ready(())
    }));
    let has_policies = port.world.lock().enabled.contains("spread-policy");
    let extras = Extras {
        controller_lease: Some(id("lease")),
        policies: has_policies.then(|| Arc::new(Policies::new(ledger.clone()))),
        new_key: || format!("k{:08x}", fastrand::u32(..)),
        ..Extras::default()
    };
    Arc::new(Webhook { admission: Admission::new(ledger.clone(), metrics, extras), ledger })
}

/// It exits when it loses the Lease, and is started again.
async fn run_controller(port: Port) {
    let world = &port.world;
    let enabled = world.lock().enabled;
    let flags = ["spread-controller", "--enable", enabled];
    let mut settings = Args::parse_from(&flags[..if enabled.is_empty() { 1 } else { 3 }]).settings;
    settings.first_pods *= u32::from(world.lock().replaces_first_pods);
    loop {
        let (mut impatient, holder) = (port.clone(), world.lock().uid());
        impatient.patience = LEASE_TIMEOUT;
        let mut lease = Lease::new(impatient.client(), id("lease"), holder.clone(), Vec::new());
        let term = lease.term();
        world.lock().promises.terms.push(term.clone());

        lease.acquire(|| ()).await;
        world.lock().log(format!("{holder} leads"));
        world.lock().check_leaders();
        // It has only now begun to age the records.
        world.lock().last_work = Instant::now();
        let client = port.client().while_leading(move || term.is_running());
        let pods = Box::new(Pods(world.clone()));
        let controller = Controller::new(client, pods, settings.clone(), &mut Default::default());
        tokio::select! {
            biased;
            () = lease.keep() => world.lock().log(format!("{holder} lost the Lease")),
            () = controller.run() => unreachable!("watches never end"),
        }
    }
}
