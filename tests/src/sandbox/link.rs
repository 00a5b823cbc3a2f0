//! The network between our processes and the API server, which can be long, forgetful or cut.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::free_port;
use crate::RUNTIME;

pub struct Link {
    pub port: u16,
    state: Arc<State>,
    _tasks: JoinSet<()>,
}

#[derive(Default)]
struct State {
    one_way_millis: AtomicU64,
    /// A connection carries data only while this is what it was when the connection was made.
    era: AtomicU64,
    is_cut: AtomicBool,
}

impl Link {
    pub(super) fn to(server_port: u16) -> Self {
        let (port, state, mut tasks) = (free_port(), Arc::<State>::default(), JoinSet::new());
        let listener = RUNTIME.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
        let shared = state.clone();
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                if !shared.is_cut.load(Ordering::Relaxed) {
                    connections.spawn(connect(client, server_port, shared.clone()));
                }
            }
        };
        tasks.spawn_on(accept, RUNTIME.handle());
        Self { port, state, _tasks: tasks }
    }

    pub fn set_round_trip(&self, time: Duration) {
        self.state.one_way_millis.store(time.as_millis() as u64 / 2, Ordering::Relaxed);
    }

    /// The open connections stay open and carry nothing, as when a firewall has forgotten them.
    pub fn forget_connections(&self) {
        self.state.era.fetch_add(1, Ordering::Relaxed);
    }

    /// While it is cut, new connections are closed at once.
    pub fn set_cut(&self, is_cut: bool) {
        self.state.is_cut.store(is_cut, Ordering::Relaxed);
    }
}

async fn connect(client: TcpStream, server_port: u16, state: Arc<State>) -> io::Result<()> {
    let era = state.era.load(Ordering::Relaxed);
    let server = TcpStream::connect(("127.0.0.1", server_port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) =
        (client.into_split(), server.into_split());
    let (there, back) =
        (carry(from_client, to_server, &state, era), carry(from_server, to_client, &state, era));
    tokio::try_join!(there, back).map(drop)
}

async fn carry(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    state: &State,
    era: u64,
) -> io::Result<()> {
    let (sent, mut travelling) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 32 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            let delay = Duration::from_millis(state.one_way_millis.load(Ordering::Relaxed));
            drop(sent.send((Instant::now() + delay, buffer[..length].to_vec())));
        }
        Ok(())
    };
    let write = async {
        loop {
            let arrived = travelling.recv().await;
            if state.era.load(Ordering::Relaxed) != era {
                std::future::pending::<()>().await;
            }
            let Some((at, bytes)) = arrived else { return to.shutdown().await };
            sleep_until(at).await;
            to.write_all(&bytes).await?;
        }
    };
    tokio::try_join!(read, write).map(drop)
}
