//! What every server needs around its work: flags, logs, probes, metrics and signals.

mod listen;
mod repeats;

use std::{
    io::{self, IsTerminal},
    net::SocketAddr,
    sync::Arc,
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use parking_lot::Mutex;
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::{
    net::TcpListener,
    runtime::{Builder, Handle},
    signal::unix::{SignalKind, signal},
};
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    prelude::*,
};

pub use listen::{ListenError, listen, parse_address};

/// The flags that both servers have.
#[derive(Clone, Debug, clap::Args)]
pub struct CommonArgs {
    /// Serve /healthz, /readyz and /metrics over plain HTTP on this address
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub admin_listen: Option<SocketAddr>,

    /// The least severe messages to log: error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,

    /// How to write logs
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn registry() -> Registry {
    Registry::with_prefix("workloadspread")
}

impl CommonArgs {
    pub fn init_logging(&self) {
        // Log only our own crates. kube logs whole responses, which can contain a pod's environment
        // variables.
        let ours = Targets::new().with_target("spread_", self.log_level);
        let logs = tracing_subscriber::fmt::layer().with_writer(io::stderr);
        let logs = match self.log_format {
            LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).boxed(),
            LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).boxed(),
        };
        let filtered = tracing_subscriber::registry().with(ours).with(repeats::Repeats::default());
        filtered.with(logs).init();
    }

    /// Starts the admin server, if its flag was given. `ready` returns the reason why the process
    /// is not ready, if there is any.
    pub async fn serve_admin(
        &self,
        registry: Registry,
        ready: impl Fn() -> Result<(), &'static str> + Clone + Send + Sync + 'static,
    ) -> Result<(), ListenError> {
        let Some(address) = self.admin_listen else { return Ok(()) };
        let flag = "--admin-listen";
        let failed = |cause| ListenError { flag, address, cause };
        let listener = listen(flag, address).await?.into_std().map_err(failed)?;
        let registry = Arc::new(registry);
        let unready = |why| (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n"));
        let readyz = move || async move { ready().map(|()| "ready\n").map_err(unready) };
        let metrics = move || async move {
            let mut text = String::new();
            let content_type =
                [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
            encode(&mut text, &registry)
                .map(|()| (content_type, text))
                .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
        };
        let router = Router::new()
            .route("/healthz", get(|| async { "ok\n" }))
            .route("/readyz", get(readyz))
            .route("/metrics", get(metrics));
        let side_runtime = side_runtime().map_err(failed)?;
        let listener = {
            let _there = side_runtime.enter();
            TcpListener::from_std(listener).map_err(failed)?
        };
        side_runtime.spawn(axum::serve(listener, router).into_future());
        Ok(())
    }
}

/// A runtime on a thread of its own, for the work that must continue however busy the process is:
/// the probes and the Lease.
pub fn side_runtime() -> io::Result<Handle> {
    static RUNTIME: Mutex<Option<Handle>> = Mutex::new(None);
    let mut started = RUNTIME.lock();
    if let Some(handle) = &*started {
        return Ok(handle.clone());
    }
    let runtime = Builder::new_current_thread().enable_io().enable_time().build()?;
    let handle = runtime.handle().clone();
    let run = move || runtime.block_on(std::future::pending::<()>());
    std::thread::Builder::new().name("side-runtime".into()).spawn(run)?;
    Ok(started.insert(handle).clone())
}

/// A future that ends on SIGTERM or SIGINT. The signals are caught from this call on.
pub fn shutdown_signal() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("shutting down");
    })
}

#[expect(deprecated, reason = "ring is what kube uses; a second provider would double the build")]
pub fn crypto() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
