//! This process's part in the leader election, from standing by to resigning.
//!
//! The election runs on a thread and on connections of its own, so that no reconcile can keep a
//! renewal of the Lease waiting.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use anyhow::Context as _;
use spread_core::{objects::Id, timers::LEASE_TIMEOUT};
use spread_shared::{cluster::Client, process};
use tokio::{runtime::Handle, sync::oneshot, task::JoinHandle};

use crate::{
    lease::{self, Lease, Term},
    settings::Settings,
};

/// A process that has not yet begun to compete.
pub struct Candidate {
    runtime: Handle,
    name: String,
    lease: Lease,
    /// With `--beside`, the Lease of the controller of spreads. We only read it.
    neighbour: Option<Lease>,
    is_standby: Arc<AtomicBool>,
}

/// The running election. Dropping it resigns, without waiting for that write.
pub struct Election {
    elected: oneshot::Receiver<()>,
    /// The task resigns when this is dropped.
    stay: oneshot::Sender<()>,
    task: JoinHandle<anyhow::Result<()>>,
}

impl Candidate {
    pub async fn connect(id: &Id, settings: &Settings) -> anyhow::Result<Self> {
        let runtime = process::side_runtime()?;
        let client = runtime.spawn(Client::connect_with_patience(LEASE_TIMEOUT)).await??;
        let kinds: Vec<_> = settings.enable.iter().map(|feature| feature.kind()).collect();
        let named = |name: &String| {
            let id = Id::new(&id.namespace, name);
            Lease::new(client.clone(), id, lease::identity(), kinds.clone())
        };
        Ok(Self {
            runtime,
            name: id.name.clone(),
            lease: named(&id.name),
            neighbour: settings.beside.as_ref().map(named),
            is_standby: Arc::default(),
        })
    }

    pub fn term(&self) -> Term {
        self.lease.term()
    }

    /// A flag that is set while this process waits for another process to stop leading.
    pub fn standby_flag(&self) -> Arc<AtomicBool> {
        self.is_standby.clone()
    }

    pub fn compete(mut self) -> Election {
        let (announce, elected) = oneshot::channel();
        let (stay, must_resign) = oneshot::channel();
        let task = self.runtime.clone().spawn(async move {
            tokio::select! {
                why = self.win_and_lead(announce) => anyhow::bail!(why),
                _ = must_resign => self.lease.resign().await.context("cannot give up the Lease"),
            }
        });
        Election { elected, stay, task }
    }

    /// Returns why this process may no longer lead.
    async fn win_and_lead(&mut self, announce: oneshot::Sender<()>) -> String {
        let Self { name, lease, neighbour, is_standby, .. } = self;
        if let Some(neighbour) = neighbour {
            is_standby.store(true, Ordering::Relaxed);
            neighbour.await_no_rival().await;
        }
        lease.acquire(|| is_standby.store(true, Ordering::Relaxed)).await;
        is_standby.store(false, Ordering::Relaxed);
        let _ = announce.send(());
        let rival = async {
            match neighbour {
                Some(neighbour) => neighbour.await_rival().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = lease.keep() => format!("lost the Lease {name}"),
            () = rival => "the controller of spreads serves the same kinds now".into(),
        }
    }
}

impl Election {
    /// Returns once this process leads. Await it to its end only once.
    pub async fn won(&mut self) {
        let _ = (&mut self.elected).await;
    }

    /// Returns once this process may no longer lead, with the cause as its error.
    pub async fn lost(&mut self) -> anyhow::Result<()> {
        (&mut self.task).await?
    }

    /// Gives the Lease up, and waits for that write.
    pub async fn resign(self) -> anyhow::Result<()> {
        drop(self.stay);
        self.task.await?
    }
}
