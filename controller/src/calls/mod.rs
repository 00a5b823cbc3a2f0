//! The calls that a hook makes to a pod: HTTP requests, and commands.

mod exec;
pub mod http;
mod matching;

use futures::{FutureExt, future::BoxFuture};
use spread_core::hook::Request;

use self::http::Peer;

pub use self::{exec::run as exec, matching::judge};

/// The status and the body of an HTTP reply. An error quotes neither the request nor the reply.
pub type Reply = Result<(u16, String), String>;

/// The network between us and the pods. The simulation has one of its own.
pub trait Network: Send + Sync {
    fn call<'a>(&'a self, peer: &'a Peer, request: &'a Request) -> BoxFuture<'a, Reply>;
}

pub struct Tcp;

impl Network for Tcp {
    fn call<'a>(&'a self, peer: &'a Peer, request: &'a Request) -> BoxFuture<'a, Reply> {
        peer.send(request).boxed()
    }
}
