//! One process's unreliable connection to the API server, and its own wrong clock.

use std::{convert::Infallible, time::Duration};

use axum::body::Body;
use http::{Method, Request, Response};
use jiff::SignedDuration;
use serde_json::Value;
use spread_core::timers::REQUEST_TIMEOUT;
use spread_shared::cluster::Client;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    api::{Answer, Call, Failure, failure},
    cloud,
    etcd::{PODS, SPREADS},
    watches,
    world::{Guard, Shared, World},
};

#[derive(Clone)]
pub struct Port {
    pub world: Shared,
    pub patience: Duration,
    name: String,
    skew: SignedDuration,
}

impl Port {
    pub fn new(world: &Shared, name: String) -> Self {
        let mut locked = world.lock();
        let is_off =
            locked.faults && locked.guard != Guard::ShortRecords && locked.application.is_none();
        let skew = SignedDuration::from_secs(if is_off { locked.rng.i64(-3600..3600) } else { 0 });
        Self { world: world.clone(), patience: REQUEST_TIMEOUT, name, skew }
    }

    /// The product's own client, with this port where its connections would be.
    pub fn client(&self) -> Client {
        let (port, world, skew) = (self.clone(), self.world.clone(), self.skew);
        let service = tower::service_fn(move |request| port.clone().serve(request));
        Client::from(kube::Client::new(service, "ns")).with_clock(move || world.lock().now() + skew)
    }

    async fn serve(
        self,
        request: Request<kube::client::Body>,
    ) -> Result<Response<Body>, Infallible> {
        let (request, body) = request.into_parts();
        let call = Call::new(&request, &body.collect_bytes().await.unwrap());
        let body = match call.params.contains_key("watch") {
            true => (self.send(|_| Ok(Instant::now())).await)
                .map(|opened| watches::open(self.world, &call, opened)),
            false => self.call(call).await.map(Body::from),
        };
        Ok(match body {
            Ok(body) => Response::new(body),
            Err((status, why)) => Response::builder().status(status).body(why.into()).unwrap(),
        })
    }

    async fn call(&self, call: Call) -> Answer {
        // A settled cluster is quiet: it gets no write, and no list of pods.
        let is_work = match call.method {
            Method::GET => call.plural == PODS && call.name.is_empty(),
            _ => !call.is_dry() && call.plural != "leases",
        };
        let is_eager = {
            let mut world = self.world.lock();
            if is_work {
                world.last_work = Instant::now();
            }
            world.check_removals(&call);
            world.guard == Guard::EagerDeletions && world.adds_records(&call)
        };
        if is_eager {
            self.send(|_| Ok(())).await?;
        }
        match (&call.method, &*call.plural) {
            (_, "selfsubjectreviews") => Err(failure(404, "not found")),
            (&Method::POST | &Method::PATCH, "events") => {
                self.world
                    .lock()
                    .log(format!("event {}: {}", call.body["reason"], call.body["note"]));
                Ok(call.body.to_string())
            }
            (&Method::POST, PODS) if call.name.is_empty() => self.create_pod(call).await,
            _ => {
                let sender = self.name.clone();
                self.send(move |world| world.answer(&sender, call)).await
            }
        }
    }

    async fn create_pod(&self, call: Call) -> Answer {
        if call.is_dry() {
            let refusal = cloud::refusal(&call.body);
            return self
                .send(|_| refusal.map_or(Ok("{}".into()), |why| Err(failure(403, &why))))
                .await;
        }
        let api = self.send(|world| Ok(world.api.clone().unwrap())).await?;
        self.await_answer(api.create_replacement(call.body)).await
    }

    /// A request can be slow or lost on its way there or back.
    async fn send<T: Send + 'static>(
        &self,
        handle: impl FnOnce(&mut World) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let (world, sent) = (self.world.clone(), Instant::now());
        let travel = async move |world: &Shared| {
            let (delay, is_lost) = {
                let mut world = world.lock();
                let worst = if world.fault(12) { 25_000 } else { 300 };
                (world.delay(worst) + world.round_trip / 2, world.fault(40))
            };
            sleep(delay).await;
            let arrives = !is_lost && world.lock().is_up_since(sent);
            arrives.then_some(()).ok_or_else(|| failure(502, "lost"))
        };
        let served = async move {
            travel(&world).await?;
            let result = handle(&mut world.lock());
            travel(&world).await.and(result)
        };
        self.await_answer(served).await
    }

    /// A request takes effect even if its sender has given up or crashed meanwhile.
    async fn await_answer<T: Send + 'static>(
        &self,
        served: impl Future<Output = Result<T, Failure>> + Send + 'static,
    ) -> Result<T, Failure> {
        let answer = timeout(self.patience, tokio::spawn(served)).await;
        answer.map_err(|_| failure(504, "timed out"))?.unwrap()
    }
}

impl World {
    fn adds_records(&self, call: &Call) -> bool {
        let records = |spread: &Value| -> usize {
            let revisions = spread["status"]["versionedSubsetStatuses"].as_object();
            let entries = revisions.into_iter().flatten().filter_map(|(_, all)| all.as_array());
            entries
                .flatten()
                .filter_map(|entry| Some(entry["creatingPods"].as_object()?.len()))
                .sum()
        };
        self.stored.get(SPREADS, &call.name).is_some_and(|old| records(&call.body) > records(old))
    }
}
