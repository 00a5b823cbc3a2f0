//! An HTTP server on the address of each pod of a namespace, for as long as that pod is active.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use axum::{
    Router,
    http::{HeaderMap, Method, StatusCode, Uri},
};
use futures::StreamExt;
use parking_lot::Mutex;
use serde_json::Value;
use spread_core::objects::Endpoint;
use spread_shared::cluster::{Client, Event, Query};
use tokio::{
    net::TcpListener,
    task::{AbortHandle, JoinSet},
};

use crate::{Namespace, RUNTIME, eventually};

#[derive(Clone, Debug)]
pub struct Call {
    /// The pod that was called.
    pub pod: String,
    pub ip: IpAddr,
    pub method: Method,
    /// With the query.
    pub path: String,
    pub headers: HeaderMap,
    pub body: String,
}

impl Call {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

/// A status and a body, or `None` for never. A redirect leads to `/elsewhere`.
pub type Reply = Option<(u16, String)>;

pub fn reply(status: u16, body: impl ToString) -> Reply {
    Some((status, body.to_string()))
}

/// What has happened so far.
#[derive(Clone, Debug, Default)]
pub struct Record {
    pub calls: Vec<Call>,
    /// The pods that had started and have gone, in order.
    pub gone: Vec<String>,
    /// Since the servers were started.
    pub fewest_ready: Option<usize>,
}

pub struct Servers {
    record: Arc<Mutex<Record>>,
    _tasks: JoinSet<()>,
}

type Handler = Arc<dyn Fn(&Call) -> Reply + Send + Sync>;

impl Servers {
    /// Returns once the pods that exist are served.
    pub fn start(
        ns: &Namespace<'_>,
        port: u16,
        handle: impl Fn(&Call) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let (record, handle, mut tasks) =
            (Arc::<Mutex<Record>>::default(), Arc::new(handle) as Handler, JoinSet::new());
        let (client, shared) = (Client::from(ns.api.0.clone()), record.clone());
        let mut events = client.try_watch::<Endpoint>(&Query::pods(&ns.name));
        let follow = async move {
            // By UID, each with whether it is ready.
            let (mut servers, mut pods) =
                (JoinSet::new(), HashMap::<String, (AbortHandle, bool)>::new());
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Applied(pod))
                        if pod.is_active()
                            && let Some(ip) = pod.ip =>
                    {
                        if !pods.contains_key(&pod.uid) {
                            let listener = TcpListener::bind((ip, port)).await.unwrap();
                            let serve = axum::serve(
                                listener,
                                router(pod.id.name.clone(), ip, handle.clone(), shared.clone()),
                            );
                            pods.insert(
                                pod.uid.clone(),
                                (servers.spawn(serve.into_future()), false),
                            );
                        }
                        pods.get_mut(&pod.uid).unwrap().1 = pod.is_ready();
                    }
                    Ok(Event::Applied(pod) | Event::Deleted(pod))
                        if let Some((server, _)) = pods.remove(&pod.uid) =>
                    {
                        server.abort();
                        shared.lock().gone.push(pod.id.name.clone());
                    }
                    Ok(Event::ListEnded) => shared.lock().fewest_ready = Some(usize::MAX),
                    _ => {}
                }
                let mut record = shared.lock();
                record.fewest_ready = record
                    .fewest_ready
                    .map(|fewest| fewest.min(pods.values().filter(|(_, ready)| *ready).count()));
            }
        };
        tasks.spawn_on(follow, RUNTIME.handle());
        eventually("the servers", || record.lock().fewest_ready.ok_or(String::new()));
        Self { record, _tasks: tasks }
    }

    pub fn record(&self) -> Record {
        self.record.lock().clone()
    }

    /// The calls so far whose path holds this text.
    pub fn calls(&self, path: &str) -> Vec<Call> {
        self.record.lock().calls.iter().filter(|call| call.path.contains(path)).cloned().collect()
    }

    /// Waits for this many more such calls, and returns the last.
    #[track_caller]
    pub fn await_calls(&self, path: &str, more: usize) -> Call {
        let wanted = self.calls(path).len() + more;
        eventually(&format!("{more} more calls of {path}"), || {
            self.calls(path).get(wanted - 1).cloned().ok_or(String::new())
        })
    }
}

fn router(pod: String, ip: IpAddr, handle: Handler, record: Arc<Mutex<Record>>) -> Router {
    Router::new().fallback(
        move |method: Method, uri: Uri, headers: HeaderMap, body: String| async move {
            let call = Call { pod, ip, method, path: uri.to_string(), headers, body };
            let answer = handle(&call);
            record.lock().calls.push(call);
            match answer {
                Some((status, body)) => {
                    (StatusCode::from_u16(status).unwrap(), [("location", "/elsewhere")], body)
                }
                None => std::future::pending().await,
            }
        },
    )
}
