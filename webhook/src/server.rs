//! Accepting TLS connections, and draining them on shutdown.

use std::{pin::pin, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::{GracefulShutdown, Watcher},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

/// The longest that the API server waits for a webhook by default.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the API server's 90 s, so that it never reuses a connection that we are closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// How much a connection buffers, and so the most that it keeps of a body that still waits for room.
const READ_AHEAD: usize = 32 << 10;

pub async fn serve(
    listener: TcpListener,
    tls: TlsAcceptor,
    router: Router,
    shutdown: impl Future<Output = ()>,
) {
    let connections = GracefulShutdown::new();
    let mut shutdown = pin!(shutdown);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut shutdown => break,
        };
        match accepted {
            Ok((stream, peer)) => {
                let served = connection(stream, tls.clone(), router.clone(), connections.watcher());
                tokio::spawn(async move {
                    if let Err(error) = served.await {
                        tracing::debug!(%peer, %error, "connection failed");
                    }
                });
            }
            Err(error) => {
                // The process is most likely out of file descriptors, until some connections close.
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    if timeout(CALL_TIMEOUT, connections.shutdown()).await.is_err() {
        tracing::warn!("gave up on the connections that were still busy");
    }
}

async fn connection(
    stream: TcpStream,
    tls: TlsAcceptor,
    router: Router,
    drain: Watcher,
) -> anyhow::Result<()> {
    stream.set_nodelay(true)?;
    let stream = timeout(CALL_TIMEOUT, tls.accept(stream)).await??;
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .max_buf_size(READ_AHEAD)
        .header_read_timeout(IDLE_TIMEOUT)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    Ok(drain.watch(connection).await?)
}
